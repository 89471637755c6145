"""The report's check of calibration passes sound runs, and fails planted faults."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax

import xai_torch as xt
from xai_torch.apps.checks import check_reliability
from xai_torch.calibration.conformal import ValueCalibrator
from xai_torch.calibration.venn_abers import ClassCalibrator

pytestmark = pytest.mark.filterwarnings("ignore:No calibration row is of the class")


def classified(classes, sharpness, count, seed=0):
    """Exact logits, and labels drawn from them."""
    random = np.random.default_rng(seed)
    logits = sharpness * random.normal(size=(count, classes))
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(1)


def measured(count, seed=0):
    random = np.random.default_rng(seed)
    predictions = 3 * random.normal(size=(count, 1))
    return predictions, predictions[:, 0] + random.standard_t(4, count)


def reliability(scores, y, calibration_rows, **options):
    options = {"output": "value" if y.dtype == float else "logit", **options}
    explainer = xt.CalibratedExplainer(
        lambda x: x, scores[:calibration_rows], y[:calibration_rows], **options
    )
    if calibration_rows == len(y):
        return explainer.reliability()
    return explainer.reliability(scores[calibration_rows:], y[calibration_rows:])


def plant(monkeypatch, calibrator, fault):
    sound = calibrator.forward
    monkeypatch.setattr(calibrator, "forward", lambda *arguments: fault(sound(*arguments)))


@pytest.mark.parametrize(("calibration_rows", "count"), [(200, 2200), (360, 360), (1500, 1700)])
def test_sound_runs_pass(calibration_rows, count):
    for seed in range(3):
        predictions, values = measured(count, seed)
        results = [
            reliability(*classified(2, 1, count, seed), calibration_rows),
            reliability(*classified(10, 8, count, seed), calibration_rows),
            reliability(predictions, values, calibration_rows),
            reliability(predictions, values, calibration_rows, threshold=1),
            reliability(predictions.round(), values.round(), calibration_rows),
            reliability(predictions, predictions[:, 0], calibration_rows),
        ]
        assert [check_reliability(result).passed for result in results] == [True] * 6


@pytest.mark.parametrize("classes", [3, 10, 100])
def test_two_hundred_rows_do_not_spoil_an_exact_model(classes):
    logits, y = classified(classes, 20, 2200)
    result = reliability(logits, y, 200)
    assert result.error_after < 0.045
    assert check_reliability(result).passed
    shares = (
        softmax(logits[200:], 1),
        xt.VennAbers(logits[:200], y[:200])(logits[200:]).point.numpy(),
    )
    before, after = (
        np.square(stated - np.eye(classes)[y[200:]]).sum(1).mean() for stated in shares
    )
    assert after < before + 0.01


@pytest.mark.parametrize("count", [360, 720])
def test_a_drained_top_class_fails(count, monkeypatch):
    logits, y = classified(10, 20, count)
    assert not check_reliability(
        replace(reliability(logits, y, 360), error_before=0.027, error_after=0.127)
    ).passed
    plant(monkeypatch, ClassCalibrator, lambda triples: 0.88 * triples)
    check = check_reliability(reliability(logits, y, 360))
    assert not check.passed
    assert "The error is more than chance explains" in check.finding


@pytest.mark.parametrize(("classes", "sharpness"), [(2, 1), (2, 5), (10, 2), (100, 4)])
@pytest.mark.parametrize("count", [200, 400, 2200])
def test_an_error_that_rises_by_a_tenth_fails_on_any_model(classes, sharpness, count):
    result = reliability(*classified(classes, sharpness, count), 200)
    assert check_reliability(result).passed
    assert not check_reliability(replace(result, error_before=0.027, error_after=0.127)).passed


def test_a_calibrator_that_flattens_every_row_to_the_base_rate_fails(monkeypatch):
    plant(monkeypatch, ClassCalibrator, lambda triples: torch.full_like(triples, 0.5))
    result = reliability(*classified(2, 1, 1000), 500)
    assert result.error_after < result.error_limit
    assert "Calibration raises the mean squared error" in check_reliability(result).finding


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda triples: triples[..., 1:2] + 0.7 * (triples - triples[..., 1:2]), "interval holds"),
        (lambda triples: triples[..., 1:2] + 2.0 * (triples - triples[..., 1:2]), "interval holds"),
        (lambda triples: triples + 0.8, "interval holds"),
        (lambda triples: triples + torch.tensor([0, 1.0, 0]), "raises the mean absolute error"),
    ],
    ids=["narrow", "wide", "shifted", "wrong median"],
)
def test_a_faulty_regression_interval_fails(fault, words, monkeypatch):
    plant(monkeypatch, ValueCalibrator, fault)
    check = check_reliability(reliability(*measured(2000), 1000))
    assert not check.passed
    assert words in check.finding.split("median width")[1]


def test_a_thresholds_probability_fails_after_a_shift():
    predictions, values = measured(2000)
    values[1000:] += 1.5
    assert not check_reliability(reliability(predictions, values, 1000, threshold=0)).passed
