"""The report, in a real browser."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import xai_torch as xt
from tests.costs import brief_training, long
from tests.samples import loan_risk, loans

HOSTILE = {
    "age": "<script>window.hacked=1</script>",
    "debt": "$x^2$ & _debt/{0}",
    "income": "收入" + "long" * 20,
}
LEVEL, LABEL = '<img src=x onerror="window.hacked=1">', "<b>bad</b> {}"
IDS = ["007", "</script><b>second", "third '\"\\"]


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
        rows=disguised(data[data["housing"] == "rent"][:3]),
        ids=IDS,
        cohorts=["housing"],
        calibration=(disguised(unseen), np.where(y == "bad", LABEL, "good")),
        rules=f"`{HOSTILE['age']}` >= 18",
        output="logit",
        classes=["good", LABEL],
    )
    return report, report.save(tmp_path_factory.mktemp("report"))


@pytest.fixture
def page(opened, saved):
    return opened(saved[1])


def listed(page):
    return page.locator("#list tbody th").all_inner_texts()


def what_if(page, **values):
    """The page's number for the open row with these values, and its sentence."""
    box = page.locator("#cards .chosen .what-if")
    box.get_by_role("button", name="Reset").click()
    box.locator("details").evaluate("details => { details.open = true }")
    for name, value in values.items():
        label = box.locator("label").filter(has=page.get_by_text(name, exact=True))
        if label.locator("select").count():
            label.locator("select").select_option(label=str(value))
        else:
            label.locator("input").fill("" if pd.isna(value) else str(value))
    output = box.locator("output")
    return float(output.get_attribute("data-score")), output.inner_text()


def test_without_scripts_the_page_reads_in_full(opened, saved):
    report, path = saved
    page = opened(path, java_script_enabled=False)
    first = page.locator("#summary").inner_text()
    assert not re.search(r"(?i)surrogate|shapley|screening|\bterm|log-odds|--\w|[a-z]=[(\[]", first)
    assert f"right {report._findings.quality.measures['accuracy']:.1%} of" in first
    assert "checks passed" in first and HOSTILE["debt"] in first
    assert f"R² {report._findings.surrogate.fidelity:.3f}" in page.locator("#overall").inner_text()
    assert page.locator("#overall svg:visible").count() >= 2 * len(report.shapley.feature_names)
    assert page.locator("input:visible, select:visible, button:visible").count() == 0
    assert listed(page) == IDS
    for i, article in enumerate(page.locator("article").all()):
        text = article.inner_text()
        assert f"Decision: {report.reasons.predicted_class[i]}" in text
        assert f"{report.calibrated.prediction[i]:.3f}" in text
        assert article.locator(".reason li").count() == len(report.widened.ranges()[i])
        assert article.locator(".contrast li").count() == report.contrast.mask[i].sum() > 0
        steps = [float(step) for step in article.locator(".waterfall b").all_inner_texts()]
        values = sorted(report.shapley.values[i].tolist(), key=lambda value: -abs(value))
        assert steps[1:-1] == pytest.approx(values, abs=6e-4)
    assert "steps outside the rules" in page.locator("#checks").inner_text()
    assert "Not the model" in page.locator("#contents").inner_text()
    tops = (report.shapley.values, report.calibrated.feature_weights)
    same = int((tops[0].abs().argmax(1) == tops[1].abs().argmax(1)).sum())
    assert f"Their largest is the feature with the largest Shapley value in {same} of 3" in (
        page.locator("#rows").inner_text()
    )
    for term, share in report._findings.surrogate.importance().items():
        if len(term) == 2:
            pattern = re.escape(" × ".join(term)) + r" \(?([\d.]+%)"
            found = re.findall(pattern, page.locator("main").inner_text() + str(report))
            assert set(found) <= {f"{share:.1%}"}


def test_rows_are_searched_filtered_and_sorted_and_words_stay_words(page, saved):
    report = saved[0]
    page.locator("#overall .enlivened").first.wait_for()
    page.get_by_label("Search").fill(IDS[1].upper())
    assert listed(page) == IDS[1:2] and IDS[1] in page.locator("article:visible h3").inner_text()
    page.get_by_label("Search").fill(f"{HOSTILE['age']} = {report[2].row[0]:.0f}")
    assert listed(page) == IDS[2:]
    page.get_by_label("Search").fill("no such row")
    assert listed(page) == [] and page.locator("article:visible").count() == 0
    page.get_by_label("Search").fill("")
    page.get_by_label("Decision").select_option(label=report[0].decision)
    assert listed(page) == [row.name for row in report if row.decision == report[0].decision]
    page.get_by_label("Decision").select_option(index=0)
    rising = [row.name for row in sorted(report, key=lambda row: row.prediction)]
    for order in (rising, rising[::-1]):
        page.locator('[data-sort="shown"] button').click()
        assert listed(page) == order
    page.get_by_label("Output from").fill(str(max(row.prediction for row in report) - 1e-9))
    assert listed(page) == rising[-1:]

    assert HOSTILE["debt"] in page.locator("#overall .chart").first.text_content()
    page.get_by_label("Show").select_option(label="housing")
    page.locator(".chosen .chart").get_by_text("<img").first.wait_for()
    page.locator("#overall .chosen .chart .mark-symbol path").last.dispatch_event("pointermove")
    assert page.evaluate("window.hacked") is None
    assert page.locator("img, b b").count() == 0 and page.locator("script").count() == 3


def test_the_keyboard_and_clicks_lead_through_the_page(page, saved):
    page.get_by_label("Search").focus()
    page.keyboard.type("third")
    page.keyboard.press("Enter")
    assert page.evaluate("document.activeElement.id") == "row-2"
    while page.evaluate("document.activeElement.type") != "range":
        page.keyboard.press("Tab")
        assert page.evaluate("Boolean(document.activeElement.closest('#row-2'))")
    page.keyboard.press("End")
    assert "→ about" in page.locator("#row-2 output").inner_text()

    names = saved[0].shapley.feature_names
    page.locator("#overall .chart").first.get_by_text("housing").click()
    assert page.locator(f"#feature-{names.index('housing')}").is_visible()
    page.locator('[aria-label="Interaction map"] .chart .mark-rect.role-mark path').first.click()
    assert page.evaluate("document.activeElement.id") == "pair-0"
    page.locator("#pair-0 h4 a").first.press("Enter")
    assert page.evaluate("document.activeElement.id").startswith("feature-")


def test_the_surrogate_s_what_if_is_its_change_in_python(page, saved):
    report = saved[0]
    row = report.surrogate.schema.decode(report.shapley.rows[:1])
    own = float(report.shapley.predictions[0])
    assert "surrogate, not the model" in page.locator(".chosen .what-if").inner_text()
    assert what_if(page)[0] == pytest.approx(own)
    for change in ({HOSTILE["debt"]: 0.37}, {HOSTILE["age"]: 65, "housing": "own"}):
        before, after = report.surrogate.predict(pd.concat([row, row.assign(**change)]))[:, 0]
        expected = (torch.tensor(own).logit() + after - before).sigmoid()
        assert abs(expected - own) > 0.02
        assert what_if(page, **change)[0] == pytest.approx(float(expected), abs=2e-3)
    # Beyond the data the tables are flat, which says nothing of the model.
    ages = loans()[0]["age"]
    for age in (ages.max() + 1, ages.min() - 1):
        score, sentence = what_if(page, **{HOSTILE["age"]: age})
        assert np.isnan(score) and sentence.startswith("No estimate")
    slider = page.locator(".chosen").get_by_label(f"{HOSTILE['age']}, as a slider")
    for key in ("End", "Home"):
        slider.press(key)
        assert "→ about" in page.locator(".chosen output").inner_text()


def test_what_if_gives_the_model_s_answer_for_a_recourse_and_no_flat_estimate(page, saved):
    report = saved[0]
    disguise = {new: old for old, new in HOSTILE.items()}
    for i, row in enumerate(report):
        page.locator("#list").get_by_role("link", name=IDS[i]).click()
        changed = row.contrast.counterfactuals
        change = changed.loc[0, row.contrast.mask.tolist()].to_dict()
        logit = loan_risk(
            changed.rename(columns=disguise).astype({"housing": str}).replace(LEVEL, "rent")
        )
        score, sentence = what_if(page, **change)
        assert score == pytest.approx(1 / (1 + np.exp(-np.asarray(logit)[0])))
        assert sentence.endswith(f"The decision becomes {row.contrast.counterfactual_class}")
        assert "about" not in sentence
    debt = HOSTILE["debt"]
    assert re.search("would likely|too close", what_if(page, **{debt: 0.01})[1])
    # Halving finds the border, where any error could turn the decision.
    low, high = 0.0, 1.0
    field = page.locator(".chosen .what-if label").filter(has_text=debt).locator("input")
    output = page.locator(".chosen output")
    for _ in range(9):
        field.fill(str(middle := (low + high) / 2))
        is_above = float(output.get_attribute("data-score")) > 0.5
        low, high = (low, middle) if is_above else (middle, high)
    assert output.inner_text().endswith("too close to call")


def test_comparisons_and_the_disagreement_filter_find_their_rows_and_are_printed(page, saved):
    ages, age = [float(row.row[0]) for row in saved[0]], HOSTILE["age"]
    middle = sorted(ages)[1]
    for query, holds in [
        (f"{age} > {middle}", lambda one: one > middle),
        (f'{age}<={middle} and housing = "{LEVEL}"', lambda one: one <= middle),
        ("housing != own", lambda one: True),
        (f"{min(ages)} < {age} <= {middle}", lambda one: one == middle),
        (f"{middle} <= {age} <= 200 or missing", lambda one: one >= middle),
        (f"housing is own or {LEVEL}, {age} < {middle}", lambda one: one < middle),
        ("housing is own or free", lambda one: False),
        ("housing is any level but own or 2 rare values, or missing", lambda one: True),
        (f"housing is any level but {LEVEL}", lambda one: False),
        (f"person ({age} is not missing, {age} = {middle})", lambda one: one == middle),
    ]:
        page.get_by_label("Search").fill(query)
        assert listed(page) == [name for name, one in zip(IDS, ages, strict=True) if holds(one)]
        assert "plain text" not in page.locator("#count").inner_text()
    for i, name in enumerate(IDS):
        reason = page.locator(f"#row-{i} .reason li").all_text_contents()
        page.get_by_label("Search").fill(", ".join(reason))
        assert name in listed(page)
    rows = list(saved[0])
    quantity, score = rows[0].quantity, sorted(row.prediction for row in rows)[1]
    for query, holds in [
        (f"decision = {rows[0].decision}", lambda row: row.decision == rows[0].decision),
        (f"{quantity} > {score}", lambda row: row.prediction > score),
        (f"{IDS[0]}, {IDS[2]}", lambda row: row.name != IDS[1]),
    ]:
        page.get_by_label("Search").fill(query)
        assert listed(page) == [row.name for row in rows if holds(row)]
    page.get_by_label("Search").fill("height > 2")
    assert "searched for as plain text" in page.locator("#count").inner_text()
    page.get_by_label("Search").fill("")
    texts = page.locator("article").all_text_contents()
    page.get_by_label("Methods disagree").check()
    assert listed(page) == [n for n, t in zip(IDS, texts, strict=True) if "methods differ" in t]
    page.get_by_label("Methods disagree").uncheck()
    page.get_by_label("Search").fill("third")
    page.emulate_media(media="print")
    assert page.locator("article:visible").count() == 1
    assert "Searched for: third" in page.locator("#rows").inner_text()


def test_a_phone_and_a_printer_get_all_of_it(page, saved):
    page.set_viewport_size({"width": 340, "height": 700})
    page.wait_for_function(
        """() => [...document.querySelectorAll('[data-spec]')].filter(one => one.clientWidth)
            .every(one => one.querySelector('.chart > svg')?.getAttribute('width') <= 340)"""
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    clipped = page.evaluate(
        """[...document.querySelectorAll('.chart text')].filter(text => {
            const a = text.getBoundingClientRect();
            const b = text.ownerSVGElement.getBoundingClientRect();
            return a.left < b.left - 3 || a.right > b.right + 3;
        }).map(text => text.textContent)"""
    )
    assert clipped == []
    # A heading of the list is never broken inside a word.
    lines = page.evaluate(
        """[...document.querySelectorAll('#list thead button')].map(button => {
            const range = document.createRange();
            range.selectNodeContents(button);
            return [range.getClientRects().length, button.scrollWidth <= button.clientWidth];
        })"""
    )
    assert lines and all(line == [1, True] for line in lines)
    assert page.locator("article:visible").count() == 1
    page.emulate_media(media="print")
    assert page.locator("article:visible").count() == len(saved[0])
    assert page.locator("#overall svg:visible").count() == page.locator("[data-spec] > svg").count()
    assert page.locator("input:visible, select:visible, .pager button:visible").count() == 0


@pytest.mark.long
def test_a_notebook_shows_the_page(opened, saved, tmp_path):
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{saved[0]._repr_html_()}")
    frame = opened(tmp_path / "notebook.html").frame_locator("iframe")
    frame.locator("#list").get_by_role("link", name=IDS[2]).click()
    assert IDS[2] in frame.locator("article:visible h3").inner_text()


def mixed_table(count=400):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(count, 2)).round(2), columns=["a", "b"])
    table["kind"] = pd.Categorical(random.choice(["x", "y", "z"], count))
    score = table["a"] + table["b"] * (table["kind"] == "y") + (table["kind"] == "z")
    return table.assign(b=table["b"].mask(random.random(count) < 0.1)), score


def coded(model, *steps):
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    return make_pipeline(encoder, *steps, model)


BOOSTER = HistGradientBoostingClassifier(max_iter=15)
FOREST = coded(RandomForestClassifier(10, max_depth=5, random_state=0))
KINDS = [
    (BOOSTER, 2, {"cutoff": 0.3, "target": 0}),
    long(BOOSTER, 3, {}),
    long(coded(LogisticRegression(), SimpleImputer(add_indicator=True), StandardScaler()), 3, {}),
    long(
        coded(
            MLPClassifier((8, 8), learning_rate_init=0.1, tol=0.1, random_state=0), SimpleImputer()
        ),
        2,
        {},
    ),
    long(FOREST, 2, {"target": 0}),
    long(FOREST, 3, {}),
    long(FOREST, 3, {"target": 1}),
    long(HistGradientBoostingRegressor(max_iter=15, loss="poisson"), 0, {}),
]


def by_surrogate(report, box, row, changed, target):
    """The model's own answer, moved as far as the surrogate's is."""
    shift = (report.surrogate.predict(changed) - report.surrogate.predict(row))[0]
    if box.classes is None:
        return box.predict(row)[0] + float(shift)
    own = torch.tensor(box.predict_proba(row)[0])
    if box.output == "probability":
        return float((own[target] + shift[target if len(shift) > 1 else 0]).clamp(0, 1))
    if len(shift) == 1:
        return float((own[target].logit() + shift).sigmoid())
    return float((own.log() + shift).softmax(0)[target])


@pytest.mark.parametrize("embeds", [True, pytest.param(False, marks=pytest.mark.long)])
@pytest.mark.parametrize(("model", "classes", "options"), KINDS)
def test_what_if_answers_are_the_model_s(opened, tmp_path, model, classes, options, embeds):
    table, score = mixed_table()
    model.fit(table, pd.qcut(score, classes, labels=False) if classes else np.exp(score / 2))
    methods = ["shapley"] if embeds else ["anova"]
    report = xt.explain(
        model, table, rows=table[:1], methods=methods, embed_model=embeds, **options
    )
    page = opened(report.save(tmp_path))
    assert ("The model itself" in page.locator("#contents").inner_text()) == embeds
    box = xt.wrap(model, table, cutoff=options.get("cutoff"))
    target = options.get("target", 1 if classes == 2 else report[0].decision)
    for change in ({"a": -1.5, "kind": "x"}, {"a": 1.2, "kind": "z"}, {"b": np.nan, "kind": "y"}):
        row = table[:1].assign(**change).astype(table.dtypes)
        expected = model.predict_proba(row)[0, target] if classes else model.predict(row)[0]
        if not embeds:
            expected = by_surrogate(report, box, table[:1], row, target)
        found, sentence = what_if(page, **change)
        assert found == pytest.approx(expected, abs=1e-9 if embeds else 5e-3)
        assert not (classes and embeds) or sentence.endswith(f" {box.predict(row)[0]}")


@pytest.mark.long
def test_an_exact_what_if_has_the_digits_of_the_recourse(opened, tmp_path):
    table, score = mixed_table()
    table = table[["a"]].assign(c=table["a"].to_numpy()[::-1])
    model = HistGradientBoostingRegressor(max_iter=15).fit(table, 400_000 + 54_321 * score)
    report = xt.explain(model, table, rows=table[:1], methods=["reasons"], embed_model=True)
    page = opened(report.save(tmp_path))
    stated = re.search(r"Would be (\S+)", page.locator(".contrast").inner_text())[1]
    change = report.contrast.counterfactuals.loc[0].to_dict()
    assert what_if(page, **change)[1].endswith(f"→ {stated}")
    expected = model.predict(table[:1].assign(a=-0.123))[0]
    assert what_if(page, a=-0.123)[1].endswith(f"→ {expected:,.0f}")


@pytest.mark.long
def test_five_thousand_rows_fit_and_the_last_can_be_opened(opened, tmp_path):
    table, score = mixed_table(5000)
    model = DecisionTreeClassifier(max_depth=4).fit(table[["a", "b"]], score > 0)
    table = table.assign(id=[f"case-{i}" for i in range(5000)])
    report = xt.explain(
        model, table, rows="all", ids="id", cohorts="kind", methods=["shapley", "reasons"]
    )
    path = report.save(tmp_path)
    assert len(report) == 5000 and path.stat().st_size < 15e6
    page = opened(path)
    page.get_by_role("button", name="Next").click()
    assert listed(page) == [f"case-{i}" for i in range(10, 20)]
    page.locator('[data-filter="cohort-0"]').select_option("y")
    assert f"of {(table['kind'] == 'y').sum():,} that" in page.locator("#count").inner_text()
    page.locator('[data-filter="cohort-0"]').select_option(index=0)
    page.get_by_label("Search").fill("case-4999")
    assert f"{report[4999].prediction:.3f}" in page.locator("#row-4999").inner_text()
    text = opened(path, java_script_enabled=False).locator("#rows").inner_text()
    assert text.count("Decision: ") == 5000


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
    assert sum(tag.startswith("rows_") for tag in tags["images"]) == 2 * len(report)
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
    assert "at the baseline." in html
    assert "All values of this row" not in html
