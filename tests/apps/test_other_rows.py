"""A report's files hold no value that only a row has which it does not explain."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from xgboost import XGBClassifier

import xai_torch as xt
from tests.commands import run
from tests.costs import brief_training
from xai_torch.apps.disclosure import _Column
from xai_torch.data.features import Feature

pytestmark = pytest.mark.filterwarnings("ignore")
# Of each number, its first digits.
PLANTED = re.compile(r"(?i)zq\w+|(?<![\d.])(?:98,?7[0-9]|987\.[67]|-?43[12]\.?\d|7,?654)|2041-0")


def people(count=200):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "income": random.normal(50, 10, count),
            "debt": random.integers(0, 3000, count),
            "town": random.choice(["Ayr", "Bath", "Cork", "Deal"], count),
            "since": pd.Timestamp("2020") + pd.to_timedelta(random.integers(0, 900, count), "D"),
        }
    )
    table.loc[20, "income"], table.loc[21, "income"] = 987.654321, -431.98765
    table.loc[22, "debt"], table.loc[23, "since"] = 7_654_321, pd.Timestamp("2041-03-17")
    table.loc[24:25, "town"] = "Zqville", "Zqburg"
    return table


def leaks(folder):
    """A picture's text is in the page too, and the script and the digests are only noise."""
    found = []
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        text = path.read_bytes().decode(errors="replace")
        if "tensorboard" in path.parts:
            text = " ".join(re.findall(r"(?m)^    [ -~]{12,}", text))
        text = re.sub(r'(?s)<script>.*?</script>|[0-9a-f]{64}| (d|transform)="[^"]*"', "", text)
        # The surrogate's cells and calls are counts.
        text = re.sub(r'"cells":\[[^]]*]|"evaluations": \d+', "", text)
        found += [text[max(0, m.start() - 60) : m.end() + 20] for m in PLANTED.finditer(text)]
    return found


MODELS = {
    "a rare level": lambda t: 9 * t["town"].isin(["Zqville"]) + (t["town"] == "Ayr") - 4.0,
    "the greatest number": lambda t: 8.0 * (t["income"] >= 987.654321) - 4,
    "the least number": lambda t: 8.0 * (t["income"] <= -431.98765) - 4,
    "a whole number": lambda t: 8.0 * (t["debt"] >= 7_654_321) - 4,
    "a date": lambda t: 8.0 * (t["since"] >= "2041-03-17") - 4,
}


@pytest.mark.parametrize(
    "cause", [pytest.param(one, marks=[pytest.mark.long] * (k > 0)) for k, one in enumerate(MODELS)]
)
def test_a_recourse_that_only_one_other_row_shows_is_not_spelt_out(cause, tmp_path):
    table = people()
    report = xt.explain(MODELS[cause], table, rows=table[:1], output="logit", methods=["reasons"])
    report.save(tmp_path)
    assert leaks(tmp_path) == []
    assert "other values in" in report.reason_table["recourse"][0]
    (record,) = json.loads((tmp_path / "results.json").read_text())["contrast"]
    assert record["values"].count("(withheld)") == 1
    assert any(
        "other values in" in text.get_text() for text in xt.plot(report[0].contrast).axes[0].texts
    )
    # The user's own result is whole.
    assert MODELS[cause](report.contrast.counterfactuals)[0] > 0


@pytest.mark.long
def test_rows_that_also_test_the_model_count_once(tmp_path):
    table, model = people(), MODELS["a rare level"]
    table.loc[30:31, "town"] = "Zqville"
    labelled = table, model(table) > 0
    options = {"calibration": labelled, "test": labelled, "methods": ["reasons"]}
    xt.explain(model, table, rows=table[:1], output="logit", **options).save(tmp_path)
    assert leaks(tmp_path) == []


@pytest.mark.long
@pytest.mark.parametrize("whole", [False, True])
def test_a_threshold_that_is_a_row_s_value_is_rounded_and_the_claims_hold(whole, tmp_path):
    # XGBoost splits at the rows' own values.
    values = np.random.default_rng(0).uniform(1e5, 9e5, (150, 2))
    table = pd.DataFrame(values.round(0 if whole else 1), columns=["a", "b"])
    table = table.astype(int) if whole else table
    model = XGBClassifier(n_estimators=10, max_depth=2).fit(table, table["a"] + table["b"] > 1e6)
    report = xt.explain(model, table, rows=table[:12], methods=["reasons"])
    report.save(tmp_path)
    text = (tmp_path / "results.json").read_text() + str(report)
    numbers = np.array(list(map(float, re.findall(r"\d{6}\.?\d*", text))))
    assert not np.isclose(numbers[:, None], table[12:].to_numpy().ravel(), 0, 0.5).any()
    decisions = model.predict(table)
    assert report.contrast.found.all()
    assert (model.predict(report.contrast.counterfactuals) != decisions[:12]).all()
    for i, reason in enumerate(report.widened.to_frame()["reason"]):
        query = reason.replace(", ", " and ")
        met = table.eval(query)
        assert met[i] and not report.contrast.counterfactuals.eval(query)[i]
        assert met.mean() == pytest.approx(float(report.widened.coverage[i]))


@pytest.mark.long
@brief_training()
def test_a_whole_report_in_python(tmp_path):
    table, unseen = people(300), people(200)[::-1]
    notes = [f"call zq{i} about it" for i in range(300)]
    table, unseen = (one.assign(note=notes[: len(one)]) for one in (table, unseen))
    table.loc[:3, "note"] = "nothing to report here"

    def model(t):
        told = t["note"].str.contains("zq7")
        return (t["income"] - 50) / 9 + t["debt"] / 2000 + 3 * told - 2 * (t["town"] == "Bath") - 1

    y = model(unseen) + np.random.default_rng(1).logistic(size=200) > 0
    for name, players in {"alone": None, "groups": {"money": ["income", "debt"]}}.items():
        options = {"calibration": (unseen, y), "cohorts": ["town", "since"], "players": players}
        xt.explain(model, table, rows=table[:4], output="logit", **options).save(tmp_path / name)
    assert leaks(tmp_path) == []


@pytest.mark.long
@pytest.mark.parametrize("has_classes", [True, False])
@brief_training()
def test_a_whole_report_of_the_command(has_classes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = people(400).assign(key=[f"{'k' if i < 4 else 'zq'}{i}" for i in range(400)])
    table.loc[26, "town"] = "ZQVILLE "
    y = table["income"] + table["debt"].clip(0, 3000) / 100 + 9 * (table["town"] == "Ayr")
    table.assign(y=y > 67 if has_classes else y).to_csv("t.csv", index=False)
    assert run("explain t.csv --label y --id key --cohorts town income --rows 0 1 2 3") == 0
    assert leaks("xai-report") == []
    # The methods see only the training rows.
    page = Path("xai-report/report.html").read_text()
    checks = re.search(r'(?s)<section id="checks">.*?</section>', page)[0]
    for text in (capsys.readouterr().out, checks):
        assert re.search(r"the (training data|\d+ training rows)", text)
        assert not re.search(r"(?i)\bthe data\b", text)


def test_one_large_level_does_not_make_the_repeated_names_beside_it_known():
    levels = ("none", "Ann Lee", *(f"person {i}" for i in range(34)))
    codes = np.repeat(np.arange(36.0), [360, 6, *[1] * 34])
    column = _Column(Feature("referrer", levels), codes, codes[:0])
    assert column.rare_levels() == list(range(1, 36))
