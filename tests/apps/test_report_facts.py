"""A report's quality, cohorts, ids and fingerprints, and what its files may hold."""

import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression

import xai_torch as xt
from tests.commands import run
from xai_torch.viz import intervals, summary, tables

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(900, 3)), columns=["a", "b", "c"])
X["flag"] = RANDOM.integers(0, 2, 900)
SCORE = X @ [2, -1, 0, 1.5] + RANDOM.normal(size=900)
Y = np.where(SCORE > 1, "yes", "no")
TABLE = X.assign(region=np.where(X["a"] > 0, "north", "south"), key=[f"k{i}" for i in range(900)])
MODEL = LogisticRegression().fit(X[:400], Y[:400])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def findings(model, y=Y, **options):
    options = {"calibration": (TABLE[400:], y[400:]), "rows": TABLE[:2], **options}
    options.setdefault("methods", ["shapley", "calibration"])
    return xt.explain(model, TABLE[:400], check_labels=False, **options)._findings


def test_quality_and_cohorts_are_those_of_scikit_learn():
    found = findings(MODEL, cutoff=0.3, cohorts=["region", "flag"], ids="key", scale="raw")
    assert [row.name for row in found.rows] == ["k0", "k1"]
    truth, stated = Y[400:] == "yes", MODEL.predict_proba(X[400:])[:, 1]
    expected = {
        "accuracy": metrics.accuracy_score(truth, stated >= 0.3),
        "auc": metrics.roc_auc_score(truth, stated),
        "log_loss": metrics.log_loss(truth, stated),
    }
    assert found.quality.measures == pytest.approx(expected)
    assert (found.quality.confusion == metrics.confusion_matrix(truth, stated >= 0.3)).all()

    region, flag = found.cohorts
    north, is_north = region.groups.iloc[0], (TABLE["region"] == "north").to_numpy()
    members = is_north[400:]
    assert north["auc"] == pytest.approx(metrics.roc_auc_score(truth[members], stated[members]))
    assert north["true_positive_rate"] == pytest.approx((stated >= 0.3)[members & truth].mean())
    assert north["observed"] == pytest.approx(truth[members].mean())
    assert north["calibrated"] == pytest.approx(north["observed"], abs=0.05)
    assert region.player is None and flag.player == 3
    effects = (X[:400] - X[:400].mean()) * MODEL.coef_[0]
    np.testing.assert_allclose(region.effects[0], effects[is_north[:400]].mean(), atol=0.1)
    np.testing.assert_allclose(found.effects.sizes, effects.abs().mean(), rtol=0.08)
    zero, one = (MODEL.predict_proba(X[:400].assign(flag=k))[:, 1] >= 0.3 for k in (0, 1))
    assert flag.changed == pytest.approx((zero != one).mean() / 2, abs=0.03)


def test_a_regressor_s_errors_and_each_cohort_s_coverage():
    model = LinearRegression().fit(X[:400], SCORE[:400])
    y = SCORE + 3 * (TABLE["region"] == "north") * RANDOM.normal(size=900)
    found = findings(model, y, cohorts=["region", "c"], difficulty=None, methods=["calibration"])
    errors = model.predict(X[400:]) - y[400:]
    assert found.quality.measures["rmse"] == pytest.approx(np.sqrt((errors**2).mean()))
    assert found.quality.measures["bias"] == pytest.approx(errors.mean())
    north, south = found.cohorts[0].groups["coverage"]
    assert north < 0.86 and south > 0.97
    assert found.cohorts[1].groups["rows"].to_numpy() == pytest.approx([100] * 4, abs=3)


def test_fingerprints_follow_the_model_and_the_data():
    def prints(model, data):
        report = xt.explain(model, data, rows=X[:1], methods=["reasons"])
        return list(report._findings.provenance.fingerprints.values())

    model, data = prints(MODEL, X[:50])
    assert prints(LogisticRegression().fit(X[:400], Y[:400]), X[:50].copy()) == [model, data]
    other_model, other_data = prints(LogisticRegression().fit(X, Y), X[1:51])
    assert other_model != model and other_data != data


def test_the_page_holds_no_value_of_a_row_that_it_does_not_explain():
    table = X[["a", "b"]].assign(town=RANDOM.choice(["Ayr", "Bath"], 900))
    table.loc[5, ["a", "town"]] = 987.654321, "Secretville"

    def model(frame):
        return np.tanh(frame["a"]) * frame["b"] + (frame["town"] == "Ayr")

    report = xt.explain(model, table, rows=table[:1], output="value", methods=["anova", "shapley"])
    page = report.save("out").read_text()
    assert "Secretville" not in page and "Bath" in page and "987.6" not in page
    data = re.search(r'id="data">(.*?)</script>', page)[1]
    numbers = set(map(float, re.findall(r"-?\d+\.\d{7,}", data)))
    assert numbers & set(table[["a", "b"]].to_numpy().ravel()) == set(table.loc[0, ["a", "b"]])
    dots = report._findings.effects.dots[1]
    assert len(dots) == 400 // 15 * 3 and not dots["value"].isin(table["b"]).any()


def test_the_command_names_rows_and_breaks_down_a_dropped_column():
    TABLE[:60].assign(key=[f"{i:04}" for i in range(60)], y=Y[:60]).to_csv("t.csv", index=False)
    flags = "--teacher tree --methods shapley --id KEY --cohorts region --drop region --rows all"
    assert run(f"explain t.csv --label y {flags}") == 0
    results = json.loads(Path("xai-report/results.json").read_text())
    assert [(row["row"], row["id"]) for row in results["rows"]] == [
        (i, f"{i:04}") for i in range(60)
    ]
    assert [feature["name"] for feature in results["features"]] == list(X)
    assert [group["cohort"] for group in results["cohorts"][0]["groups"]] == ["north", "south"]
    assert results["quality"]["measures"]["accuracy"] == results["model"]["test_score"]["value"]
    digest = hashlib.sha256(Path("t.csv").read_bytes()).hexdigest()
    assert results["provenance"]["fingerprints"]["data file"] == digest
    for mistake in ("--rows 1 all", "--rows some", "--id y", "--id nope", "--cohorts nope"):
        assert run(f"explain t.csv --label y {mistake}") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": "nope"}, "'nope', which is no column of `rows`"),
        ({"ids": ["one"]}, "1 names for 2 rows"),
        ({"ids": 3}, "takes a column's name"),
        ({"cohorts": ["key"]}, "makes no cohorts"),
        ({"cohorts": "region", "rows": X[:1]}, "no column of `rows`"),
        ({"embed_model": True, "output": "logit", "model": lambda t: t["a"]}, "cannot hold this"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(xt.InputError, match=message):
        findings(**{"model": MODEL, **options})


def test_no_knot_is_a_rare_value_however_close_its_neighbours_are():
    random = np.random.default_rng(1)
    # In close pairs, so that rounding by the gaps would keep every digit.
    fares = (random.uniform(5, 90, 100).round(4)[:, None] + [0, 0.0001]).ravel().round(4)
    table = pd.DataFrame({"fare": [*fares, *[7.7333] * 40], "b": random.integers(0, 2, 240)})
    report = xt.explain(
        lambda t: np.sqrt(t["fare"]) * (1 + t["b"]),
        table,
        rows=table[:1],
        output="value",
        methods=["anova"],
    )
    data = json.loads(re.search(r'id="data">(.*?)</script>', report.save("out").read_text())[1])
    axes = [axis["knots"] for axis in data["what_if"]["engine"]["axes"] if axis["feature"] == 0]
    places = re.findall(r'"(?:value|x|y)": "?([\d.]+)', json.dumps(data["specs"]))
    for shown in (set(np.concatenate(axes)), set(map(float, places))):
        assert len(shown) > 10 and shown & set(table["fare"]) <= {fares[0], 7.7333}


def test_a_cohort_s_rate_needs_five_rows_of_its_class():
    def team(rows):
        is_few = rows.index.isin(400 + np.flatnonzero(Y[400:] == "yes")[:4])
        return rows.assign(team=np.where(is_few | (Y[rows.index] == "no"), "few", "rest"))

    found = xt.explain(
        MODEL,
        team(TABLE[:400]),
        rows=team(TABLE[:1]),
        calibration=(team(TABLE[400:]), Y[400:]),
        cohorts="team",
        methods=["calibration"],
    )._findings
    few = found.cohorts[0].groups.set_index("cohort").loc["few"]
    assert np.isnan([few.get("auc", np.nan), few["true_positive_rate"]]).all()
    called = MODEL.predict(X[400:][Y[400:] == "no"]) == "yes"
    assert few["false_positive_rate"] == pytest.approx(called.mean())


def test_the_first_screen_finds_a_trend_among_ties_and_owns_up_to_a_weak_model():
    found = findings(MODEL, methods=["shapley"])
    assert summary.weakness(found) == ""
    weak = replace(found.quality, rows=79, measures={"accuracy": 0.747}, guess=0.734)
    assert "barely better than guessing" in summary.weakness(replace(found, quality=weak))
    values = np.repeat([0.0, 1, 2, 4], [55, 18, 2, 3])
    falling = np.repeat([0.015, 0.015, 0, -0.2], [55, 18, 2, 3]) + np.resize([0.003, -0.003], 78)
    ramp = np.linspace(-1, 1.3, 78)
    for x, y, words in [(values, falling, "tend to lower"), (ramp, ramp**2, "no steady trend")]:
        found.effects.dots[0] = pd.DataFrame({"value": x, "shapley": y})
        assert words in summary.trend(found, 0)


@pytest.mark.long
def test_the_page_names_the_part_of_a_file_that_it_counts():
    TABLE[:100].drop(columns="key").assign(y=Y[:100]).to_csv("t.csv", index=False)
    Path("c.yaml").write_text("rows: 3\nmethods: reasons\ncohorts: region\n")
    assert run("explain t.csv --label y --teacher tree --config c.yaml") == 0
    page = Path("xai-report/report.html").read_text()
    split = re.search(r"(\d+) training rows, (\d+) calibration rows, (\d+) test rows", page)
    assert sum(map(int, split.groups())) == 100
    assert f"% of the {split[1]} training rows, and holds" in page
    for name, size in [("Training rows", split[1]), ("Test rows with known answers", split[3])]:
        counts = re.search(rf"{name}</th><td>(\d+)</td><td>(\d+)<", page).groups()
        assert sum(map(int, counts)) == int(size)

    joblib.dump(LogisticRegression().fit(X[100:], Y[100:]), "m.joblib")
    flags = "--model m.joblib --trust --check-labels false"
    assert run(f"explain t.csv --label y --config c.yaml {flags}") == 0
    page = Path("xai-report/report.html").read_text()
    counts = re.search(r"(\w+ rows) with known answers</th><td>(\d+)</td><td>(\d+)<", page)
    assert f"{int(counts[2]) + int(counts[3])} {counts[1].lower()}," in page


@pytest.mark.long
def test_large_tables_get_one_place_for_a_knot(monkeypatch):
    monkeypatch.setattr("xai_torch.viz.what_if._MOST_REFINED_CELLS", 0)
    report = xt.explain(lambda t: 2 * t["a"], X, rows=X[:1], output="value", methods=["anova"])
    engine = report._findings.what_if.engine
    (axis,) = (axis for axis in engine["axes"] if axis["feature"] == 0)
    assert not np.isin(axis["knots"], X["a"][1:]).any()
    low, high = np.interp([-1, 1], axis["knots"], engine["cells"][: len(axis["knots"])])
    assert (high - low) * engine["unit"] == pytest.approx(4, abs=0.1)


def test_a_small_cohort_s_intervals_are_wide_and_agree_with_scipy():
    table = TABLE.assign(team=np.where(TABLE.index % 25 == 0, "few", "rest"))
    options = {"calibration": (table[400:], Y[400:]), "cohorts": "team", "rows": table[:1]}
    found = xt.explain(MODEL, table[:400], methods=["shapley"], scale="raw", **options)._findings
    (cohorts,) = found.cohorts
    few, rest = cohorts.groups.to_dict("records")
    right = int((MODEL.predict(X[400::25]) == Y[400::25]).sum())
    wilson = stats.binomtest(right, 20).proportion_ci(method="wilson")
    assert (few["accuracy_low"], few["accuracy_high"]) == pytest.approx(wilson, abs=1e-3)
    student = stats.ttest_1samp(MODEL.predict_proba(X[:400:25])[:, 1], 0).confidence_interval()
    assert (few["mean_low"], few["mean_high"]) == pytest.approx(student)
    low, high = stats.ttest_1samp(X["a"][:400:25] * MODEL.coef_[0, 0], 0).confidence_interval()
    assert cohorts.margins[0, 0] == pytest.approx((high - low) / 2, rel=1e-4)
    assert few["auc_high"] - few["auc_low"] > 3 * (rest["auc_high"] - rest["auc_low"])
    cell = dict(tables.cohort_view(found, cohorts)["figures"].lines)["Accuracy"][0]
    assert cell.interval == f"{few['accuracy_low']:.1%} to {few['accuracy_high']:.1%}"


@pytest.mark.long
def test_intervals_cover_the_truth_in_about_95_of_100_small_cohorts():
    random, hits = np.random.default_rng(0), []
    for _ in range(300):
        signal, noise = random.normal(size=(2, 30))
        area = (signal[:10, None] + 1 > signal[10:]).mean()
        cases = [
            (intervals.of_auc(area, [10, 20]), stats.norm.cdf(0.5**0.5)),
            (intervals.of_ratio(noise**2), 1),
            (intervals.of_ratio(noise**2, (signal + noise) ** 2), 0.5),
            (intervals.of_median(noise), 0),
        ]
        hits.append([low <= truth <= high for (low, high), truth in cases])
    assert np.mean(hits, 0) == pytest.approx(0.95, abs=0.04)


@pytest.mark.parametrize(
    ("curve", "words"),
    [
        ([-9, -9, -9, -8, 9, 0, 2, 2, 4, 14, 4, -3], "no steady trend"),
        ([-9, -9, -9, -9, -9, 3, 3, 4, 5, 6, 9, 0], "no steady trend"),
        ([-9, -8, -6, -7, -2, 0, 2, 5, 4, 8, 9, 8], "higher values tend to"),
    ],
)
def test_a_direction_is_claimed_only_for_a_nearly_monotone_effect(curve, words):
    found = findings(MODEL, methods=["shapley"], calibration=None, scale="raw")
    for sign in (1, -1):
        dots = {"value": np.arange(72.0), "shapley": sign * np.repeat(curve, 6)}
        found.effects.dots[0] = pd.DataFrame(dots)
        assert words in summary.trend(found, 0)


def test_with_all_rows_a_cohort_s_means_are_those_of_all_its_rows():
    options = {"methods": ["shapley"], "scale": "raw", "baseline": "mean"}
    report = xt.explain(MODEL, TABLE, rows="all", cohorts="region", **options)
    (cohorts,) = report._findings.cohorts
    groups = pd.DataFrame(report.shapley.values.numpy()).groupby(TABLE["region"])
    order = cohorts.groups["cohort"]
    assert cohorts.effects == pytest.approx(groups.mean().loc[order].to_numpy())
    name, cells = tables.cohort_view(report._findings, cohorts)["effects"].lines[0]
    assert name == "Rows averaged"
    assert [cell.text for cell in cells] == [f"all {n}" for n in groups.size()[order]]


def test_a_cohort_s_sample_is_stated_and_not_skewed_by_another_column_s_small_cohorts():
    table = TABLE.assign(top=X["a"].rank(ascending=False).clip(upper=161) // 20)
    table["top"] = table["top"].astype(str)
    options = {"methods": ["shapley"], "scale": "raw", "baseline": "mean", "rows": table[:1]}
    alone, beside = (
        xt.explain(MODEL, table, cohorts=columns, **options)._findings
        for columns in (["flag"], ["flag", "top"])
    )
    assert beside.cohorts[0].effects == pytest.approx(alone.cohorts[0].effects)
    cells = tables.cohort_view(beside, beside.cohorts[0])["effects"].lines[0][1]
    used, sizes = np.array([cell.text.split(" of ") for cell in cells], int).T
    assert (used.sum(), sizes.sum()) == (400, 900)


def test_a_cohort_s_interval_holds_the_error_that_its_rows_share():
    errors = np.full((1000, 1), 0.5)
    assert intervals.with_errors(np.zeros(1), errors) == pytest.approx([0.98], abs=1e-3)


@pytest.mark.parametrize("share", [0.01, 0.03])
def test_a_cohort_s_interval_allows_for_large_values_that_its_sample_missed(share):
    random = np.random.default_rng(0)
    small, large = (
        random.normal(0, 0.01, (rows, 2000)) + (random.random((rows, 2000)) < rate)
        for rows, rate in ((100, share), (300, 0.05))
    )
    misses = np.abs(small.mean(0) - share)
    assert (misses <= intervals.group_margins([small, large])[0]).mean() > 0.93


@pytest.mark.parametrize(
    "counts", [[30, 60, 15], pytest.param([10, 20, 30] * 4, marks=pytest.mark.long)]
)
def test_the_interval_of_many_classes_auc_is_as_wide_as_its_spread(counts):
    random, truth = np.random.default_rng(0), np.repeat(range(len(counts)), counts)
    is_own, areas = np.eye(len(counts), dtype=bool)[truth], []
    for _ in range(300):
        ranks = stats.rankdata(softmax(random.normal(1.5 * is_own), 1), axis=0)
        wins = (ranks * is_own).sum(0) / counts - (np.array(counts) + 1) / 2
        areas.append(np.mean(wins / (len(truth) - np.array(counts))))
    low, high = intervals.of_auc(np.mean(areas), counts)
    assert 0.9 < (high - low) / (2 * 1.96 * np.std(areas)) < 1.5


def test_an_effect_without_a_trend_is_given_its_peak_and_its_trough():
    found = findings(MODEL, methods=["shapley"], calibration=None)
    ages = np.repeat(np.arange(20.0, 80, 5), 6)
    found.effects.dots[0] = pd.DataFrame({"value": ages, "shapley": -np.abs(ages - 55)})
    assert summary.trend(found, 0) == "no steady trend; highest near 55, lowest near 20"


def test_a_level_of_most_rows_is_shown_beside_many_rare_ones():
    towns = ["capital"] * 360 + ["Ann's farm"] * 6 + [f"farm {i}" for i in range(34)]
    table = X[:400].assign(town=towns)

    def model(rows):
        return rows["a"] + (rows["town"] == "capital")

    report = xt.explain(model, table, rows=table[:1], output="value", methods=["shapley"])
    found = report._findings
    assert set(found.effects.dots[4]["level"]) == {"capital", "(others)"}


def test_a_cohort_of_few_rows_is_said_to_be_left_out_and_keeps_its_name_in_other_rows():
    table = TABLE.assign(team=["few"] * 3 + ["rest"] * 891 + ["few"] * 5 + ["one"])
    options = {"rows": table[-7:], "cohorts": "team", "methods": ["shapley"]}
    found = xt.explain(MODEL, table[:400], **options)._findings
    assert found.cohorts[0].left_out == ["(others)"]
    assert [row.cohorts[0] for row in found.rows] == ["rest", *["few"] * 5, "(others)"]


@pytest.mark.parametrize(("shift", "passes"), [(0, True), (5, False)])
def test_a_model_s_quality_is_checked_wherever_there_are_labels(shift, passes):
    model = LinearRegression().fit(X[:400], SCORE[:400] + shift)
    checks = findings(model, SCORE, methods=["shapley"]).checks
    (check,) = (one for one in checks if "R²" in one.finding)
    assert f"{model.score(X[400:], SCORE[400:]):.3f}" in check.finding
    assert check.passed == passes


@pytest.mark.long
def test_the_command_averages_a_cohort_over_all_rows_of_the_file():
    TABLE[:200].drop(columns="key").assign(y=Y[:200]).to_csv("t.csv", index=False)
    flags = "--rows all --cohorts region --methods shapley --budget 64"
    assert run(f"explain t.csv --label y --teacher tree {flags}") == 0
    record = json.loads(Path("xai-report/results.json").read_text())
    values = pd.DataFrame([row["values"] for row in record["shapley"]])
    (cohorts,) = record["cohorts"]
    for group, means in zip(cohorts["groups"], cohorts["effects"], strict=True):
        own = values[TABLE["region"][:200] == group["cohort"]]
        assert group["explained"] == len(own) > group["rows"]
        assert means == pytest.approx(own.mean().tolist(), abs=1e-5)
