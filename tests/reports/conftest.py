"""The report in headless Chromium. Every test also fails on a console error or a request."""

import os
import shutil
from importlib.util import find_spec

import pytest

from tests.reports.pages import MARKUP, SMALL_TILES, page_of, varied

if find_spec("playwright"):
    from playwright.sync_api import expect, sync_playwright

# Playwright's own limits, of 5 and 30 seconds, are too short for a busy machine.
PATIENCE_MS = 90_000
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not (chromium and find_spec("playwright")):
        pytest.skip("These tests need `chromium` on PATH, and `scripts/install browser`.")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=QUIET, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def show(browser, tmp_path):
    path, complaints = tmp_path / "report.html", []
    page = browser.new_page(viewport={"width": 1300, "height": 900}, offline=True)
    page.set_default_timeout(PATIENCE_MS)
    page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
    page.on("pageerror", lambda error: complaints.append(error.stack))
    page.on("request", lambda asked: asked.url == path.as_uri() or complaints.append(asked.url))

    def show(html):
        path.write_text(html, "utf-8")
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert complaints == []


@pytest.fixture
def page(show):
    return show(page_of(varied(), SMALL_TILES, title=MARKUP))
