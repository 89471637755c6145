import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    path = (
        os.environ.get("XAI_TORCH_BROWSER")
        or shutil.which("chromium")
        or shutil.which("google-chrome")
    )
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "no Chromium on PATH or in XAI_TORCH_BROWSER"
        )
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def opened(browser):
    """Opens pages, and fails on any request, error or message of theirs."""
    problems, contexts = [], []

    def open_page(path, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(10_000)
        own = ("data:", path.as_uri())
        page.on("request", lambda request: request.url.startswith(own) or problems.append(request))
        page.on("console", problems.append)
        page.on("pageerror", problems.append)
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems
