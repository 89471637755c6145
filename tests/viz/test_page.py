"""The report, in a real browser."""

import json
import os
import re
import shutil

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import xai_torch as xt
from tests.costs import brief_training
from tests.samples import loan_risk, loans

HOSTILE = {
    "age": "<script>window.hacked=1</script>",
    "debt": "$x^2$ & _debt/{0}",
    "income": "收入" + "long" * 20,
}
LEVEL, LABEL = '<img src=x onerror="window.hacked=1">', "<b>bad</b> {}"


@pytest.fixture(scope="module")
@brief_training()
def saved(tmp_path_factory):
    def disguised(frame):
        return frame.rename(columns=HOSTILE).replace({"housing": {"rent": LEVEL}})

    def model(frame):
        return loan_risk(
            frame.rename(columns={v: k for k, v in HOSTILE.items()}).replace(
                {"housing": {LEVEL: "rent"}}
            )
        )

    (data, _), (unseen, y) = loans(), loans(seed=1)
    report = xt.explain(
        model,
        disguised(data),
        rows=disguised(data[data["housing"] == "rent"][:2]),
        calibration=(disguised(unseen), np.where(y == "bad", LABEL, "good")),
        rules=f"`{HOSTILE['age']}` >= 18",
        output="logit",
        classes=["good", LABEL],
    )
    return report, report.save(tmp_path_factory.mktemp("report"))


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
def page(browser, saved):
    page = browser.new_page()
    problems = []
    page.on(
        "request",
        lambda request: (
            request.url.startswith(("data:", saved[1].as_uri())) or problems.append(request)
        ),
    )
    page.on("console", problems.append)
    page.goto(saved[1].as_uri())
    yield page
    page.close()
    assert not problems


def test_the_page_goes_from_the_model_to_the_rows_to_the_checks(page, saved):
    report = saved[0]
    headings = ["What the model does overall", "Explained rows", "What was assumed and checked"]
    assert page.locator("h2").all_inner_texts() == headings
    assert f"R² {report.surrogate.fidelity:.3f}" in page.locator("#overall").inner_text()
    assert page.locator("#overall svg").count() >= 7
    assert page.locator("article").count() == len(report) == 2
    for i, article in enumerate(page.locator("article").all()):
        assert (
            f"Decision: {report.reasons.predicted_class[i]}" in article.locator("h3").inner_text()
        )
        assert f"{report.calibrated.prediction[i]:.3f}" in article.inner_text()
        assert article.locator(".reason li").count() == len(report.widened.ranges()[i])
        assert article.locator(".contrast li").count() == report.contrast.mask[i].sum() > 0
        assert (
            f"{report.shapley.values[i].max():+.3f}" in article.locator("svg").first.text_content()
        )
    assert "steps outside the rules" in page.locator("#checks").inner_text()
    page.get_by_role("link", name="Assumed and checked").click()
    assert page.locator("#checks h2").bounding_box()["y"] < page.viewport_size["height"]


def test_users_words_stay_words(page):
    assert page.evaluate("window.hacked") is None
    assert page.locator("script, img, b b").count() == 0
    page.locator("summary").first.click()
    for text in (*HOSTILE.values(), LEVEL):
        assert text in page.locator("details").first.inner_text()
    assert HOSTILE["debt"] in page.locator("#overall svg").first.text_content()


@pytest.mark.parametrize("width", [340, 768, 1400])
def test_nothing_overflows_and_plots_stay_legible(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    clipped = page.evaluate(
        """[...document.querySelectorAll('svg text')].filter(text => {
            const a = text.getBoundingClientRect();
            const b = text.ownerSVGElement.getBoundingClientRect();
            return a.left < b.left - 3 || a.right > b.right + 3
                || a.top < b.top - 3 || a.bottom > b.bottom + 3;
        }).map(text => text.textContent)"""
    )
    assert clipped == []
    assert min(svg.bounding_box()["width"] for svg in page.locator("svg").all()) > 280


def test_tensorboard_has_the_same_findings(saved):
    report, path = saved
    events = EventAccumulator(str(path.parent / "tensorboard")).Reload()
    tags = events.Tags()
    assert events.Scalars("surrogate/fidelity")[0].value == pytest.approx(report.surrogate.fidelity)
    shares = [
        events.Scalars(tag)[0].value for tag in tags["scalars"] if tag.startswith("importance/")
    ]
    assert shares == pytest.approx(list(report.surrogate.importance().values()), abs=1e-6)
    assert all(tag.count("/") == 1 for tag in tags["scalars"] + tags["images"])
    assert sum(tag.startswith("rows_") for tag in tags["images"]) == 10
    words = events.Tensors(next(tag for tag in tags["tensors"] if tag.startswith("rows_00")))[0]
    assert words.tensor_proto.string_val[0].decode().splitlines() == [
        f"    {line}" for line in str(report[0]).splitlines()
    ]


def test_every_result_can_be_plotted(saved):
    report = saved[0]
    local = [
        report.reasons,
        report.widened,
        report.contrast,
        report.shapley,
        report.comparison,
        report.calibrated,
    ]
    local.append(report.surrogate.explain(report.surrogate.schema.decode(report.shapley.rows)))
    for result in [
        report,
        report[0],
        report.screening,
        report.surrogate,
        *local,
        *(r[0] for r in local),
    ]:
        figure = xt.plot(result)
        figure.canvas.draw()
        assert all(axes.has_data() or axes.texts for axes in figure.axes)
    bars = xt.plot(report.shapley[0]).axes[0].patches
    assert [bar.get_width() for bar in bars] == sorted(
        report.shapley.values[0].tolist(), key=lambda v: -abs(v)
    )
    with pytest.raises(xt.InputError, match="not a str"):
        xt.plot("report")


def test_a_page_of_groups_names_them_and_their_columns(tmp_path):
    data, _ = loans()
    report = xt.explain(
        lambda frame: frame["debt"] * frame["married"] - 0.5,
        data,
        rows=data[data["married"] & (data["debt"] > 0.9)][:1],
        players={"person": ["age", "income"], "money": ["debt", "married"]},
        methods=["reasons", "shapley"],
        output="logit",
    )
    html = report.save(tmp_path).read_text()
    assert "<dt>money</dt><dd>married, debt</dd>" in html
    assert re.search(r"<li>money \(\w+ = [^<]*\) <span>\(now (True|0\.9)", html)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [player["name"] for player in results["players"]] == report.shapley.feature_names
    assert results["shapley"][0]["values"] == report.shapley.values[0].tolist()
    dots = xt.plot(report.shapley, kind="beeswarm").axes[0]
    assert dots.get_yticklabels()[0].get_text() == "money"


def test_a_page_of_regions_has_their_reason_and_lists_no_pixels(tmp_path):
    images = torch.rand(50, 4, 4, generator=torch.Generator().manual_seed(0))
    report = xt.explain(
        lambda x: x[:, :2].mean((1, 2)) - 0.2,
        images,
        rows=images[:1],
        players=xt.Players.mask(torch.arange(4)[:, None] // 2, ["top", "bottom"]),
        baseline=0.0,
        methods=["reasons", "shapley"],
        output="logit",
    )
    html = report.save(tmp_path).read_text()
    assert "<li>top</li>" in html
    assert "At the baseline, " in html
    assert "All values of this row" not in html
