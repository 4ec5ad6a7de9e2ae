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


def resize(browser, width, height):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def fits(browser, width, height=800):
    """Whether the page needs no scrolling sideways at that width."""
    resize(browser, width, height)
    return browser.execute_script("return document.documentElement.scrollWidth") <= width


def in_view(browser, selector):
    """Whether the middle of each of those shows, with no scrolling and under nothing else."""
    script = """
    const all = [...document.querySelectorAll(arguments[0])];
    return all.length > 0 && all.every(each => {
      const { x, y, width, height } = each.getBoundingClientRect();
      return each.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    })"""
    return browser.execute_script(script, selector)
