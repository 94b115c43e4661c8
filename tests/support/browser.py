"""The machine's own Chromium, headless, with nothing of its own to fetch."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
]


@contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "chromium is not on PATH; install Debian's package"
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program, args=_FLAGS)) as browser,
    ):
        yield browser


def enter_token(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Use token").click()
