import numpy as np
import pytest
import torch

from tests.oracles.calibration import venn_abers
from tests.samples import exact, golden
from xai_torch.calibration.calibrators import ThresholdCalibrator
from xai_torch.calibration.conformal import ConformalIntervals, interval_ranks, rows_needed
from xai_torch.calibration.venn_abers import VennAbers


def queries(kind):
    return [(case, query) for case in golden("calibration") if case["kind"] == kind for query in case["queries"]]


def tensor(values):
    return torch.tensor(exact(values), dtype=torch.float64)


def assert_equal(actual, query, keys):
    np.testing.assert_allclose(actual, [exact(query["expect"][key]) for key in keys], atol=1e-12, rtol=0)


@pytest.mark.parametrize(("case", "query"), queries("venn_abers"))
def test_golden_venn_abers(case, query):
    scores, labels, score = tensor(case["scores"]), torch.tensor(case["labels"]), tensor([[query["score"]]])
    copies = query.get("copies", 1)
    copied = VennAbers([(scores.repeat(copies), labels.repeat(copies))], query.get("test_weight", 1))(score)[0, 0]
    assert_equal(copied, query, ["p0", "p", "p1"])
    if copies > 1:
        point = VennAbers([(scores, labels)])(score)[0, 0, 1]
        assert_equal(point - copied, query, ["weight_high", "weight", "weight_low"])


@pytest.mark.parametrize(("case", "query"), queries("cps"))
def test_golden_predictive_systems(case, query):
    confidence = round(exact(query["hi"]) - exact(query["lo"]), 12)
    residuals = tensor(case["alphas"]) * exact(query.get("sigma", "1"))
    for copies in (1, 4, 5):
        system = ConformalIntervals([residuals.repeat(copies)], confidence, copies)
        assert_equal(system(tensor([query["y_hat"]]))[0, 0], query, ["low", "median", "high"])
    assert_equal(interval_ranks(len(residuals), confidence), query, ["rank_low", "rank_high"])


@pytest.mark.parametrize(("case", "query"), queries("threshold"))
def test_golden_thresholded_regression(case, query):
    predictions, y = tensor(["0"] * 4 + case["va_y_hat"]), tensor(case["alphas"] + case["va_y"])
    calibrator = ThresholdCalibrator([predictions[None, :, None]], y, 1, 0, exact(query["t"]), torch.arange(8) < 4)
    raw = tensor([[query["y_hat"]]])
    assert_equal(calibrator(raw, torch.tensor([0]))[0, 0], query, ["p0", "p", "p1"])
    assert_equal(calibrator.probability(raw)[0], query, ["cdf"])


def test_tables_equal_isotonic_regression_refitted_for_each_score():
    random = np.random.default_rng(0)
    for _ in range(40):
        count, weight = random.integers(1, 80), int(random.integers(1, 4))
        scores = random.integers(random.integers(1, 30), size=count) * 1.0
        labels = random.random(count) < random.choice([scores / 30, 1 - scores / 30, scores * 0, scores * 0 + 1])
        asked = random.integers(-2, 62, 12) / 2
        tables = VennAbers([(torch.from_numpy(scores), torch.from_numpy(labels))], weight)
        expected = [venn_abers(scores, labels, score, weight) for score in asked]
        np.testing.assert_allclose(tables(torch.from_numpy(asked)[:, None])[:, 0], expected, atol=1e-12)


def test_rows_needed_is_where_the_interval_turns_finite():
    assert [rows_needed(confidence) for confidence in (0.8, 0.9, 0.95, 0.99)] == [9, 19, 39, 199]
    assert (interval_ranks(19, 0.9), interval_ranks(18, 0.9)) == ((1, 19), (0, 19))
