"""Pages and plots of columns with JavaScript's own names, long levels, or mostly one value."""

import re

import numpy as np
import pandas as pd
import pytest
import vl_convert
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import xai_torch as xt
from tests.costs import brief_training
from tests.viz.test_plain_page import written
from xai_torch.apps.effects import _domain, _dots
from xai_torch.data.features import Feature
from xai_torch.viz import figures, rendering

SEXES = ["Female", "Male", "WOMAN OR MAN UNKNOWN"]


def people(count=1200):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"sex": random.choice(SEXES, count), "idle": random.normal(size=count)})
    table["loss"] = np.where(random.random(count) < 0.04, random.uniform(1000, 3000, count), 0.0)
    return table.assign(age=random.uniform(20, 70, count))


def model(table):
    is_male = table["sex"] == "Male"
    triple = (table["age"] > 45) * is_male * (table["loss"] > 0)
    return table["loss"] / 100 * is_male + table["age"] / 5 + 12 * triple + table["idle"] / 300


@pytest.fixture(scope="module")
@brief_training()
def report():
    table = people()
    return xt.explain(model, table, rows=table[:9], output="value", methods=["anova", "shapley"])


@pytest.mark.long
@brief_training()
def test_every_name_of_a_javascript_object_is_plain_text(opened, browser, tmp_path):
    names = browser.new_page().evaluate("Object.getOwnPropertyNames(Object.prototype)")
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(600, len(names))), columns=names)
    table["constructor"] = random.choice(names, 600)
    table["valueOf"] = random.choice(["constructor", "constructor ", "__proto__"], 600)

    def logits(frame):
        numbers, is_first = frame.select_dtypes("number"), frame["constructor"] < "c"
        score = numbers.sum(axis=1) * (0.5 + is_first) + 2 * (frame["valueOf"] == "__proto__")
        return np.c_[score, -score, frame["__proto__"] * frame["toString"]]

    options = {"output": "logit", "classes": names[:3], "methods": ["anova", "shapley"]}
    rows = table.drop_duplicates("constructor")
    report = xt.explain(logits, table, rows=rows, ids=names, cohorts=["constructor"], **options)
    path = report.save(tmp_path)
    plain = opened(path, java_script_enabled=False).locator("svg text").all_text_contents()
    assert set(names) <= set(plain) and not re.search(r"\[object|native code", " ".join(plain))

    page = opened(path)
    page.locator('[aria-label="Interaction map"] .chart').wait_for()
    for name in names:
        page.get_by_label("Show").select_option(label=name)
        chart = page.locator('.chosen [aria-label^="Dependence"] .chart')
        chart.wait_for()
        words = set(chart.locator("text").all_text_contents())
        assert name in words or name == "valueOf"
        if name == "constructor":
            assert chart.locator(".mark-symbol").last.locator("path").count() == len(names)
        page.get_by_label("Search").fill(name)
        assert page.locator("#list tbody th").first.inner_text() == name
    assert not re.search(r"\[object|native code", page.locator("main").text_content())


def test_a_chart_takes_the_word_constructor():
    spec = figures.bars("", "__proto__", ["constructor", "toString"], [1, -1]).spec
    words = re.findall(r">([^<]+)</text>", vl_convert.vegalite_to_svg(spec))
    assert {"constructor", "toString", "__proto__"} <= set(words)


@pytest.mark.long
def test_a_pair_has_one_number_in_every_plot_and_in_tensorboard(report, tmp_path):
    share = report.surrogate.importance()["sex", "loss"]
    screened = dict(zip(report.screening.candidates, report.screening.scores.tolist(), strict=True))
    assert abs(screened["sex", "loss"] - share) > 0.005
    for kind in ("interactions", "matrix"):
        assert xt.plot(report, kind=kind).axes[0].images[0].get_array().max() == share
    titles = [text.get_text() for part in xt.plot(report).subfigs for text in part.texts]
    assert titles and not any(title.startswith("Strongest") for title in titles)
    report.save(tmp_path)
    run = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    tags = [tag for tag in run.Tags()["scalars"] if re.search(r"\d_sex[^a-z]+x?[^a-z]*loss$", tag)]
    assert [run.Scalars(tag)[0].value for tag in tags] == [pytest.approx(share)]


@pytest.mark.long
def test_a_pair_is_drawn_beyond_the_zeros_and_at_no_row_s_own_value(report):
    figure = rendering.ReportCharts(report._findings).pairs["sex", "loss"]
    cells = pd.DataFrame(figure.spec["layer"][0]["data"]["values"])
    male = cells[cells["y"] == "Male"].astype({"x": float}).set_index("x")["effect"]
    assert len(male) >= 5 and male.index.min() == 0 and male.index.max() > 2400
    assert male.iloc[-1] > male.iloc[0] + 10
    assert not np.isclose(male.index[1:].to_numpy()[:, None], people()["loss"], 0, 0.01).any()


@pytest.mark.parametrize(("count", "others"), [(400, 11), (400, 19), (5000, 20)])
def test_the_few_other_values_get_dots_of_their_own(count, others):
    codes = np.r_[np.zeros(count - others), np.linspace(1000.5, 2000.5, others)]
    feature = Feature("loss")
    dots = _dots(feature, _domain(feature, codes), codes, codes / 100, 5)
    places = dots["value"][dots["value"] > 0]
    assert len(places) >= 2 and places.min() > 1000


@pytest.mark.long
def test_no_name_is_cut_off_in_a_wide_font_and_a_missing_shape_says_why(report, opened, tmp_path):
    page = opened(written(report, tmp_path), java_script_enabled=False)
    for font in ("Liberation Sans", "DejaVu Sans"):
        cut = page.evaluate(
            """(font) => [...document.querySelectorAll(".role-axis-label text")].filter((text) => {
                text.style.fontFamily = font;
                const left = (node) => node.getBoundingClientRect().left;
                return text.textContent && left(text) < left(text.ownerSVGElement);
            }).map((text) => text.textContent)""",
            font,
        )
        assert cut == []
    assert "so small that the surrogate leaves it out" in page.locator("#feature-1").inner_text()


@pytest.mark.long
def test_a_whole_value_or_word_wins_over_a_part_of_one(report, opened, tmp_path):
    page, sexes = opened(written(report, tmp_path)), people()["sex"][:9]
    for query, wanted in [("male", SEXES[1:2]), ("mal", SEXES[:2]), ("or man", SEXES[2:])]:
        page.get_by_label("Search").fill(query)
        found = page.locator("#list tbody th").all_inner_texts()
        assert found and found == [str(i) for i in sexes.index[sexes.isin(wanted)]]


@pytest.mark.long
def test_a_recourse_is_no_disagreement_and_a_failed_check_is_called_that(opened, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["a", "b"])
    rows = pd.DataFrame({"a": [1.5, 1.6], "b": [0.0, 0.1]})
    options = {"rows": rows, "output": "logit", "methods": ["shapley", "reasons"], "fixed": ["a"]}
    report = xt.explain(lambda t: t["a"] + t["b"], table, **options)
    assert report.contrast.mask[:, 1].all()
    checks = report._findings.checks
    checks.append(type(checks[0])(False, "Planted."))
    page = opened(written(report, tmp_path))
    page.get_by_label("Methods disagree").check()
    assert page.locator("#list tbody th").count() == 0
    assert page.locator("#checks .failed").all_inner_texts() == ["Failed"]


@pytest.mark.long
def test_thirteen_cohorts_fit_on_paper(opened, tmp_path):
    table = people().assign(job=[f"Machine operator {i % 14}" for i in range(1200)])
    options = {"output": "value", "methods": ["shapley"], "cohorts": "job"}
    options["calibration"] = table, table["age"] * 1e4
    report = xt.explain(model, table, rows=table[:2], **options)
    # The width of A4 inside its margins.
    page = opened(written(report, tmp_path), viewport={"width": 690, "height": 900})
    page.emulate_media(media="print")
    assert len(set(page.locator("#cohorts thead th").all_inner_texts())) == 1 + 13
    assert page.evaluate("document.documentElement.scrollWidth") <= 690
