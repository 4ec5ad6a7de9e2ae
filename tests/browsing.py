"""A real headless browser's helpers. `conftest.py` has the fixture."""

from selenium.webdriver.support.wait import WebDriverWait

OFFLINE = [
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


def select(browser, selector):
    return browser.find_elements("css selector", selector)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
    return browser.execute_script(script, selector)


def until(browser, condition):
    return WebDriverWait(browser, 60, 0.05).until(lambda _: condition())


def fits(browser, width):
    """Whether the page needs no scrolling sideways at that width."""
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    return browser.execute_script("return document.documentElement.scrollWidth") <= width
