"""Takes screenshots of reports. It needs Chromium on PATH, or in XAI_TORCH_BROWSER."""

import io
import os
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

_WIDTH = 1100


def _of_audit(page: Page) -> None:
    page.locator('[aria-label="Interaction map"] .chart').wait_for()
    _save(page, "report.png", "#summary", "#facts")
    _save(page, "report-overall.png", "#overall", "#pair-0")
    _save(page, "report-cohorts.png", "#cohorts", "#cohorts")
    page.get_by_label("Decision").select_option("refused")
    page.get_by_label("Search").fill("L-204")
    page.locator(".chosen .what-if").get_by_label("debt", exact=True).fill("9000")
    _save(page, "report-row.png", "#rows", "#cards")


def _of_demo(page: Page) -> None:
    _save(page, "report-demo.png", "#summary", "#summary")


# For a page of the manual, the folder of the report that it writes, and what is taken of that.
SCREENSHOTS = {"report": ("audit", _of_audit), "command-line": ("xai-report", _of_demo)}


def take_screenshots(name: str) -> None:
    """Save pictures of the report that a page's example wrote, both in the working folder."""
    folder, take = SCREENSHOTS[name]
    chromium = os.environ.get("XAI_TORCH_BROWSER") or shutil.which("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": _WIDTH, "height": 800})
        page.goto(Path(folder, "report.html").resolve().as_uri())
        take(page)


def _save(page: Page, name: str, first: str, last: str) -> None:
    """The part of the page from the top of one element to the bottom of another."""
    page.evaluate("scrollTo(0, 0)")
    top, bottom = (page.locator(selector).bounding_box() for selector in (first, last))
    assert top is not None and bottom is not None
    whole = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")
    part = whole.crop((0, int(top["y"]) - 8, _WIDTH, int(bottom["y"] + bottom["height"]) + 16))
    part.save(name)
