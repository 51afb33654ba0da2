"""Headless Chromium, from PATH, and the steps that the console's tests share."""

import shutil
import subprocess
from contextlib import contextmanager
from urllib.parse import parse_qsl

from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, _NAMES)), None)

_QUIET_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Every request to anywhere but loopback fails, and the failure is logged.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET_FLAGS)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def address(page):
    """The parameters in the fragment of the page's URL."""
    return dict(parse_qsl(page.evaluate("location.hash.slice(1)")))


def downloaded(page, control):
    """The file that a click on `control` saves."""
    with page.expect_download() as download:
        control.click()
    return download.value.path()


def choose_file(page, control, contents, name="request.json"):
    with page.expect_file_chooser() as chooser:
        control.click()
    chooser.value.set_files({"name": name, "mimeType": "", "buffer": contents})


def enter_key(page, key):
    page.get_by_label("API key or admin key").fill(key)
    page.keyboard.press("Enter")


def curl(page, folder=None):
    """The output of the curl command that the page shows, run in `folder`."""
    command = page.locator(".curl").text_content()
    return subprocess.check_output(command, shell=True, stderr=subprocess.DEVNULL, cwd=folder)


def forgive(errors, *causes):
    """Removes the browser's reports of requests that were meant to fail. There must be some."""
    expected = [error for error in errors if any(cause in error for cause in causes)]
    assert expected
    errors[:] = [error for error in errors if error not in expected]
