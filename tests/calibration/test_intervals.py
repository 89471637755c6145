"""A regressor's default intervals: as wide as each row needs, and within the labels' range."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import xai_torch as xt
from tests.commands import run
from xai_torch.apps.checks import check_reliability
from xai_torch.io.bundles.format import read_contents, write_contents

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0, 1, (6000, 3))
NOISE = RANDOM.normal(size=6000)
PRICES = 10 * X[:, 0] + 3 * X[:, 0] ** 2 * NOISE - 20
COUNTS = RANDOM.poisson(8 * X[:, 0] ** 3)
BOTH = pytest.mark.parametrize("build", [xt.CalibratedExplainer, xt.FastCalibratedExplainer])


def price(x):
    return 10 * x[:, 0] - 20


def count(x):
    """The best line, which is negative for a fifth of the rows."""
    return 7.2 * x[:, 0] - 1.6


def calibrated(model, y, rows=1000, build=xt.CalibratedExplainer, **options):
    return build(model, X[:rows], y[:rows], "regression", **options)


def inside(explainer, y):
    low, high = explainer.explain(X[2000:]).prediction_interval.numpy().T
    return (low <= y[2000:]) & (y[2000:] <= high)


@BOTH
def test_each_fifth_of_the_predictions_is_covered(build):
    fifths = pd.qcut(X[2000:, 0], 5, labels=False)
    plain, adapted = (
        pd.Series(inside(calibrated(price, PRICES, build=build, **options), PRICES)).groupby(fifths)
        for options in ({"difficulty": None}, {})
    )
    assert plain.mean().min() < 0.72
    assert adapted.mean().min() > 0.83 and 0.87 < adapted.mean().mean() < 0.93


def test_errors_that_are_large_at_both_ends_are_found_in_an_image():
    images = torch.tensor(X).reshape(-1, 1, 1, 3)
    y = price(X) + (0.1 + np.abs(X[:, 0] - 0.5)) * NOISE
    explainer = xt.CalibratedExplainer(
        lambda x: price(x[:, 0, 0]), images[:900], y[:900], "regression"
    )
    widths = explainer.reliability(images[900:], y[900:]).by_range["width"]
    assert min(widths[0], widths[4]) > 2 * widths[2]


def test_the_rows_that_teach_the_difficulty_do_not_calibrate_it():
    # A forest of many useless columns knows its own rows' errors, and would make them look small.
    wide = np.column_stack([X, RANDOM.normal(size=(6000, 12))])
    y = price(X) + np.where(X[:, 1] > 0.5, 3, 1) * NOISE
    shares = [
        xt.CalibratedExplainer(price, wide[at : at + 500], y[at : at + 500], "regression")
        .reliability(wide[4000:], y[4000:])
        .coverage
        for at in range(0, 4000, 500)
    ]
    assert 0.885 < np.mean(shares) < 0.92


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (price(X) + NOISE, {}),
        (price(X), {}),
        (PRICES, {"rows": 199}),
        (PRICES, {"rows": 900, "confidence": 0.99}),
    ],
    ids=["equal errors", "no errors", "few rows", "few for the confidence"],
)
def test_without_a_need_or_enough_rows_all_rows_give_one_width(y, options):
    rows, tail = options.get("rows", 1000), (1 - options.get("confidence", 0.9)) / 2
    residuals = np.sort((y - price(X))[:rows])
    rank = int(tail * (rows + 1) + 1e-9)
    found = calibrated(price, y, **options).explain(X[-5:]).prediction_interval
    np.testing.assert_allclose(found, price(X[-5:])[:, None] + residuals[[rank - 1, -rank]])


def test_difficulty_moves_no_prediction_and_no_weight():
    y = price(X) + (0.2 + 3 * X[:, 1]) * np.exp(NOISE)
    plain, adapted = calibrated(price, y, difficulty=None), calibrated(price, y)
    for name in "prediction", "feature_weights":
        found, expected = (getattr(one.explain(X[-20:]), name) for one in (adapted, plain))
        torch.testing.assert_close(found, expected)
    lines = adapted.alternatives(X[-20:]).to_frame().query("feature == 'x1'")
    assert lines["change"].abs().max() < 1e-9
    widths = lines["prediction_high"] - lines["prediction_low"]
    assert widths.max() > 1.5 * widths.min()


@BOTH
def test_a_count_is_never_negative_and_loses_no_coverage(build):
    free, kept = (calibrated(count, COUNTS, build=build, bounds=one) for one in (None, "auto"))
    result = kept.explain(X[2000:])
    assert free.explain(X[2000:]).prediction.min() < 0
    assert result.prediction_interval.min() == 0 == result.prediction.min()
    assert inside(kept, COUNTS).mean() >= max(0.9, inside(free, COUNTS).mean())
    assert "kept at or above 0" in " ".join(result.notes)


@pytest.mark.parametrize("difficulty", ["auto", None])
@pytest.mark.parametrize("kind", ["count", "share", "biased"])
def test_a_prediction_beyond_a_bound_keeps_a_whole_interval(kind, difficulty):
    shares = 1 / (1 + np.exp(6 - 12 * X[:, 0] + 0.3 * NOISE))
    model, y, top = {
        "count": (
            lambda x: 100 * x[:, 0] - 25 - 200 * (x[:, 0] < 0.03),
            100 * shares // 1 + 1,
            np.inf,
        ),
        "share": (lambda x: 1.4 * x[:, 0] - 0.2 + (x[:, 0] > 0.97), shares, 1),
        "biased": (lambda x: 100 * x[:, 0] - 30, (100 * X[:, 0] + 2 * np.abs(NOISE)) // 1, np.inf),
    }[kind]
    explainer = calibrated(model, y, difficulty=difficulty)
    low, high = explainer.explain(X[2000:]).prediction_interval.numpy().T
    is_beyond = (model(X[2000:]) < 0) | (model(X[2000:]) > top)
    assert (high > low).all()
    assert inside(explainer, y)[is_beyond].mean() > 0.85
    if kind == "biased":
        # The bias alone puts these rows below 0, and they still differ from each other.
        assert (high - low).max() < 6
    ranges = explainer.reliability(X[2000:], y[2000:]).by_range
    assert ranges["low"].min() == 0 and ranges["high"].max() <= top


def test_the_zeros_of_a_rare_count_are_not_missed_by_a_hair():
    y = COUNTS * (X[:, 1] < 0.15)
    explainer = calibrated(lambda x: 1.2 * x[:, 0] ** 3, y, 2000)
    assert inside(explainer, y)[y[2000:] == 0].all()
    assert check_reliability(explainer.reliability(X[2000:], y[2000:])).passed


@pytest.mark.parametrize(("rows", "is_bounded"), [(19, False), (20, True), (45, True)])
def test_few_counts_or_shares_show_a_bound_that_the_errors_reach(rows, is_bounded):
    for model, y in (count, COUNTS), (lambda x: count(x) / 20, COUNTS / 20):
        low = calibrated(model, y, rows).explain(X[-200:]).prediction_interval.min()
        assert low == 0 if is_bounded else low < 0


@pytest.mark.parametrize("top", [1, 100])
def test_shares_and_their_alternatives_stay_between_their_ends(top):
    y = top * (1.4 * X[:, 0] - 0.2 + 0.15 * NOISE).clip(0, 1)
    explainer = calibrated(lambda x: top * (1.2 * x[:, 0] - 0.1), y)
    ends = explainer.explain(X[-200:]).prediction_interval
    lines = explainer.alternatives(X[-200:]).to_frame()
    assert (ends.min(), ends.max()) == (0, top)
    assert lines["prediction_low"].min() == 0
    assert lines["prediction_high"].max() == pytest.approx(top)


@pytest.mark.parametrize(("rows", "rounded"), [(1000, False), (30, True)])
def test_labels_that_only_happen_to_be_positive_set_no_bound(rows, rounded):
    y = 30 + price(X) + NOISE
    explainer = calibrated(lambda x: 30 + price(x), y.round() if rounded else y, rows)
    low, high = explainer.explain(np.array([[-2.0, 0, 0], [20, 0, 0]])).prediction_interval.T
    assert low[0] < -10 < high[0] and low[1] < 210 < high[1]


def test_given_bounds_are_kept_and_checked():
    stars = (1 + 4 * X[:, 0] + NOISE).clip(1, 5)
    explainer = calibrated(lambda x: 1 + 4 * x[:, 0], stars, bounds=(1, 5))
    ends = explainer.explain(X[-200:]).prediction_interval
    assert (ends.min(), ends.max()) == (1, 5)
    for bounds, cause in [((2, None), "outside bounds"), ((5, 1), "such as"), ("count", "such as")]:
        with pytest.raises(xt.InputError, match=cause):
            calibrated(price, stars, bounds=bounds)
    with pytest.raises(xt.InputError, match="for a regressor's value"):
        calibrated(price, stars, bounds=(1, 5), threshold=3)
    with pytest.raises(xt.InputError, match="takes no `difficulty`"):
        calibrated(price, stars, build=xt.FastCalibratedExplainer, difficulty="forest", threshold=3)


def test_coverage_by_range_is_counted_and_checked():
    explainer = calibrated(price, PRICES, difficulty=None)
    result = explainer.reliability(X[2000:], PRICES[2000:])
    fifths = pd.qcut(X[2000:, 0], 5, labels=False)
    expected = pd.Series(inside(explainer, PRICES)).groupby(fifths).mean()
    np.testing.assert_allclose(result.by_range["coverage"], expected)
    assert result.by_range["rows"].tolist() == [800] * 5
    check = check_reliability(result)
    assert not check.passed and f"it holds only {expected[4]:.0%}" in check.finding
    assert check_reliability(calibrated(price, PRICES).reliability()).passed


def test_equal_predictions_stay_in_one_range():
    def steps(x):
        return 1.0 * (x[:, 0] > 0.1) + (x[:, 0] > 0.95)

    ranges = calibrated(steps, steps(X) + NOISE).reliability().by_range
    assert ranges["low"].tolist() == ranges["high"].tolist() == [0, 1, 2]


@BOTH
def test_a_bundle_keeps_its_intervals_and_an_earlier_one_its_constant_width(build, tmp_path):
    def intervals(explainer):
        return explainer.explain(X[-50:]).prediction_interval

    adapted = calibrated(count, COUNTS, build=build)
    loaded = xt.load(xt.save(adapted, tmp_path), count)
    torch.testing.assert_close(intervals(loaded), intervals(adapted))

    plain = calibrated(count, COUNTS, build=build, difficulty=None, bounds=None)
    contents = read_contents(xt.save(plain, tmp_path))
    del contents.manifest["options"]["bounds"], contents.manifest["options"]["difficulty"]
    write_contents(tmp_path, contents)
    torch.testing.assert_close(intervals(xt.load(tmp_path, count)), intervals(plain))


def test_the_report_and_the_command_adapt_and_show_the_ranges(tmp_path, monkeypatch):
    held_out = {"calibration": (X[:600], PRICES[:600]), "test": (X[2000:], PRICES[2000:])}
    options = {"methods": ["calibration"], "output": "value", "check_labels": False, **held_out}
    plain = xt.explain(price, X[:100], difficulty=None, **options)
    assert np.ptp(plain.reliability.by_range["width"]) < 1e-9

    monkeypatch.chdir(tmp_path)
    pd.DataFrame(X[:2000]).add_prefix("x").assign(y=PRICES[:2000]).to_csv("t.csv", index=False)
    assert run("explain t.csv --label y --teacher tree --methods calibration --rows 0") == 0
    record = json.loads((tmp_path / "xai-report/results.json").read_text())
    first, *_, last = record["reliability"]["by_range"]
    assert last["width"] > 3 * first["width"]
    assert "Coverage by range" in (tmp_path / "xai-report/report.html").read_text()
