"""Pages without scripts: of many rows or features, and of texts and images."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LinearRegression, LogisticRegression

import xai_torch as xt
from tests.costs import brief_training
from xai_torch.viz import page as page_module
from xai_torch.viz import rendering

RANDOM = np.random.default_rng(0)


def written(report, folder):
    """The page alone, which is quicker than all of `save`."""
    findings = report._findings
    path = folder / "page.html"
    path.write_text(page_module.render(findings, rendering.ReportCharts(findings)))
    return path


def test_without_scripts_every_row_has_its_results_and_few_are_printed(opened, tmp_path):
    table = pd.DataFrame(RANDOM.normal(size=(60, 2)).round(2), columns=["<i>a", "b"])
    model = LogisticRegression().fit(table, table.sum(axis=1) > 0)
    report = xt.explain(model, table, rows="all", methods=["shapley", "reasons"])
    page = opened(written(report, tmp_path), java_script_enabled=False)
    for i in (50, 59):
        text = page.locator(f"#row-{i}").inner_text()
        assert f"Decision: {model.predict(table)[i]}" in text
        for name, value in zip(table, report.shapley.values[i].tolist(), strict=True):
            shown = re.search(rf"{name} = {table[name][i]:g} \((\S+)\)", text)[1]
            assert float(shown) == pytest.approx(value, abs=6e-4)
        assert f"Reason: {report.widened.to_frame()['reason'][i]}." in text
        assert f"with {report.contrast.to_frame()['changes'][i]}." in text
    page.emulate_media(media="print")
    assert page.locator("article:visible").count() == 50 and page.locator("#row-50").is_hidden()
    assert "are not printed" in page.locator("#rows").inner_text()


@pytest.mark.long
@brief_training()
def test_a_feature_that_is_not_drawn_has_tables(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "DRAWN_FEATURES", 1)
    monkeypatch.setattr(page_module, "SCRIPTED_FEATURES", 2)
    table = pd.DataFrame(RANDOM.integers(0, 5, (600, 3)), columns=list("abc"))
    model = LinearRegression().fit(table, table @ [3, 2, 1])
    path = written(xt.explain(model, table, rows=table[:1], methods=["shapley", "anova"]), tmp_path)
    page = opened(path, java_script_enabled=False)
    for player, slope in ((1, 2), (2, 1)):
        expected = slope * (np.arange(5) - table.iloc[:, player].mean())
        dependence, shape = page.locator(f"#feature-{player} table").all()
        for line in (dependence.locator("tbody tr").nth(1), shape):
            values = list(map(float, line.locator("td").all_inner_texts()))
            assert values == pytest.approx(expected, abs=0.25)
    page = opened(path)
    page.get_by_label("Show").select_option(label="b")
    page.locator("#feature-1 .chart").nth(1).wait_for()
    assert page.locator("#feature-1 table:visible").count() == 0
    page.get_by_label("Show").select_option(label="c")
    assert page.locator("#feature-2 table:visible").count() == 2


def praise(texts):
    """Its words interact, so that Shapley values cannot say what hiding one does."""
    logits = [
        4 * (("good" in words or "fine" in words) != ("not" in words)) + 0.1 * len(words) - 3
        for words in map(str.split, texts)
    ]
    chances = 1 / (1 + np.exp(-np.array(logits)))
    return np.c_[1 - chances, chances]


def answer(page):
    text = page.locator("output span:visible").inner_text()
    return float(re.findall(r"\d\.\d{3}", text)[-1]), text


@pytest.mark.parametrize("filler", ["", pytest.param("abcdefghijkl", marks=pytest.mark.long)])
def test_a_text_s_words_are_switched_off_and_it_has_a_table_of_reasons(opened, tmp_path, filler):
    words = ["good", "and", "fine", *filler]
    report = xt.explain_text(praise, " ".join(words))
    page = opened(report.save(tmp_path), java_script_enabled=False)
    for word, decision in (("good", "Decision: 1"), ("fine", "The decision becomes 0")):
        page.get_by_label(word, exact=True).check()
        words.remove(word)
        score, sentence = answer(page)
        assert score == pytest.approx(praise([" ".join(words)])[0, 1], abs=5e-4)
        assert sentence.endswith(decision)
    singles = page.locator(".switches dd").all_text_contents()
    one_less = praise([" ".join(["good", "fine", *filler])])[0, 1]
    assert len(singles) == (7 if filler else 0) and all(f"→ {one_less:.3f}" in s for s in singles)
    page.get_by_role("button", name="Reset").click()
    assert "→" not in answer(page)[1]
    (line,) = pd.read_csv(tmp_path / "reasons.csv").to_dict("records")
    assert {line["reason_1"], line["reason_2"]} == {"good", "fine"} and line["decision"] == 1
    assert line["recourse"] == 'Would be "0" without: good, fine'
    assert page.locator(".contrast li").all_inner_texts() == ["good", "fine"]


@pytest.mark.long
@pytest.mark.parametrize("baseline", [None, 0.0])
def test_an_image_s_regions_are_switched_off(opened, tmp_path, baseline):
    images = torch.rand(30, 1, 8, 8, generator=torch.Generator().manual_seed(0))

    def model(x):
        return 30 * x[:, 0, :4].mean((1, 2)) * x[:, 0, 4:, :4].mean((1, 2)) - 7

    options = {"players": xt.Players.patches(4), "baseline": baseline, "output": "logit"}
    report = xt.explain(model, images, rows=images[:1], methods=["shapley", "reasons"], **options)
    page = opened(report.save(tmp_path))
    hidden = images[:1].clone()
    hidden[..., :4] = images.mean(0)[..., :4] if baseline is None else baseline
    for player in (0, 2):
        page.get_by_label(report.shapley.feature_names[player]).check()
    assert answer(page)[0] == pytest.approx(float(model(hidden).sigmoid()), abs=5e-4)
    assert page.locator(".what-if svg").is_visible()
    assert pd.read_csv(tmp_path / "reasons.csv")["recourse"][0].startswith("Would be")
    # The page's recourse shows nothing of the images that it was copied from.
    assert page.get_by_text("other values inside the outline").is_visible()
    assert report[0].contrast.witnesses.equal(report[0].row)
    assert not report.contrast.witnesses.equal(report.contrast.rows)


def test_a_text_with_a_small_budget_has_its_reason_checked_and_its_pairs_errors_shown():
    report = xt.explain_text(praise, "not good a b c d e f g h", budget=96)
    findings = report._findings
    assert any("32 fresh draws" in check.finding for check in findings.checks)
    name, share, error = re.search(r"(\w+ × \w+) +(\S+%) ± (\S+%)", str(report)).groups()
    labels = [label.get_text() for label in xt.plot(report).axes[-1].get_yticklabels()]
    assert f"{name} ({share} ± {error})" in [" ".join(label.split()) for label in labels]


@pytest.mark.long
def test_rows_are_found_by_id_and_by_a_missing_cohort_and_all_are_listed_on_paper(opened, tmp_path):
    table = pd.DataFrame(RANDOM.normal(size=(30, 2)).round(2), columns=["a", "b"])
    model = LinearRegression().fit(table, table.sum(axis=1))
    # These ids are alike in float32.
    table = table.assign(Key=2**25 + table.index, deck=["A", "B", None] * 10)
    report = xt.explain(model, table, rows="all", ids="Key", cohorts="deck", methods=["shapley"])
    page = opened(written(report, tmp_path))
    names, key = page.locator("#list tbody th"), 2**25 + 1
    for query, is_wanted in [
        ("deck is missing", table["deck"].isna()),
        ("a > 1 or b < 0", (table["a"] > 1) | (table["b"] < 0)),
        ("deck = (missing)", table["deck"].isna()),
        (f"deck is not missing, Key <= {key + 2}", table.index.isin([0, 1, 3])),
        *((f"{name} {key}", table["Key"] == key) for name in ("Key =", "key", "Row", "id is")),
    ]:
        page.get_by_label("Search").fill(query)
        assert names.all_inner_texts() == table["Key"][is_wanted].astype(str).tolist()[:10]
    page.get_by_label("Search").fill("")
    page.get_by_role("button", name="Next").click()
    page.evaluate("""addEventListener("beforeprint", () => {
        window.onPaper = document.querySelectorAll("#list tbody tr").length })""")
    page.pdf()
    assert page.evaluate("window.onPaper") == 30
    assert page.locator("#count").inner_text() == "11 to 20 of 30"


@pytest.mark.long
def test_a_page_says_that_sparse_reasons_were_not_checked(tmp_path):
    table = sparse.random(60, 5000, density=0.002, format="csr", random_state=0)
    model = LogisticRegression().fit(table, np.arange(60) % 2)
    page = written(xt.explain(model, table, rows=table[:1]), tmp_path).read_text()
    assert "reasons were not checked" in page.partition("Left out")[2]
