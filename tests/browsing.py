"""A real headless browser's helpers. `conftest.py` has the fixture."""

import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

CHROMIUM_OFFLINE = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
FIREFOX_OFFLINE = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,",
}


def start_browser(name, downloads):
    """The browser has its folder of `downloads`, and the `errors` that scripts have thrown."""
    driver = shutil.which({"chromium": "chromedriver", "firefox": "geckodriver"}[name])
    if not driver:
        pytest.skip(f"These tests of the pages need {name} and its driver.")
    browser = (_chromium if name == "chromium" else _firefox)(driver, str(downloads))
    browser.downloads, browser.errors = downloads, []
    browser.script.add_javascript_error_handler(lambda error: browser.errors.append(error.text))
    return browser


def _chromium(driver, downloads):
    options = webdriver.ChromeOptions()
    options.enable_bidi = True
    for argument in CHROMIUM_OFFLINE + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(argument)
    browser = webdriver.Chrome(options, webdriver.ChromeService(driver))
    saving = {"behavior": "allow", "downloadPath": downloads}
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", saving)
    return browser


def _firefox(driver, downloads):
    options = webdriver.FirefoxOptions()
    options.enable_bidi = True
    options.add_argument("--headless")
    conda_binary = Path(driver).parent / "FirefoxApp/firefox"  # Its `firefox` is only a script.
    if conda_binary.exists():
        options.binary_location = str(conda_binary)
    saving = {"folderList": 2, "dir": downloads, "alwaysOpenPanel": False}
    preferences = {f"browser.download.{name}": value for name, value in saving.items()}
    for name, value in (FIREFOX_OFFLINE | preferences).items():
        options.set_preference(name, value)
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


def select(browser, selector):
    return browser.find_elements("css selector", selector)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
    return browser.execute_script(script, selector)


def until(browser, condition):
    return WebDriverWait(browser, 60, 0.05).until(lambda _: condition())


def resize(browser, width, height):
    size = {"width": width, "height": height}
    browser.browsing_context.set_viewport(context=browser.current_window_handle, viewport=size)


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
