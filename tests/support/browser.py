"""Headless Chromium, driven by Selenium and restricted to the loopback address."""

import os
from contextlib import contextmanager

from selenium import webdriver

from tests.support.requirements import find_program

_CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--window-size=1500,1100",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def start_chromium():
    """Yield a WebDriver that records the browser's console log."""
    options = webdriver.ChromeOptions()
    options.binary_location = find_program("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in _CHROMIUM_FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(find_program("chromedriver"))) as browser:
        browser.implicitly_wait(30)
        yield browser


def log_in(browser, url, name, password):
    """Submit the console's login form and wait for the case list."""
    browser.get(url)
    browser.find_element("name", "name").send_keys(name)
    browser.find_element("name", "password").send_keys(password + "\n")
    browser.find_element("id", "cases")
