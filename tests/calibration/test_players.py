"""Calibrated weights of groups and under a baseline, against calibrators called directly."""

import numpy as np
import pytest
import torch

import xai_torch as xt

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 4))
X[:, 1] = X[:, 0] + 0.2 * X[:, 1]
X[:, 2:] = X[:, 2:].round().clip(-1, 1)
GROUPS = {"twins": ["x0", "x1"], "steps": ["x2", "x3"]}


def logit(x):
    return 3 * (x[:, 0] - x[:, 1]) + x[:, 0] + x[:, 2] * x[:, 3] + x[:, 2]


Y = RANDOM.random(600) < 1 / (1 + np.exp(-logit(X)))


def calibrated(rows):
    return xt.VennAbers(logit(X), Y)(logit(rows)).point.numpy()


def weight(row, columns, samples):
    return calibrated(row[None])[0] - calibrated(np.where(columns, samples, row)).mean()


def test_a_groups_columns_come_together_from_the_calibration_rows():
    result = xt.CalibratedExplainer(logit, X, Y, output="logit", players=GROUPS).explain(X[:5])
    found = result.feature_weights.numpy()
    np.testing.assert_allclose(found[:, 1], [weight(row, [0, 0, 1, 1], X) for row in X[:5]])
    # 600 combinations are sampled.
    expected = [weight(row, [1, 1, 0, 0], X) for row in X[:5]]
    np.testing.assert_allclose(found[:, 0], expected, atol=0.005)


def test_a_baseline_replaces_the_calibration_rows_values():
    baseline = np.array([1.0, -1.0, 1.0, 0.0])
    explainer = xt.CalibratedExplainer(logit, X, Y, output="logit", baseline=baseline)
    expected = [[weight(row, one, baseline[None]) for one in np.eye(4)] for row in X[:3]]
    np.testing.assert_allclose(explainer.explain(X[:3]).feature_weights, expected, atol=1e-12)
    with pytest.raises(xt.InputError, match='Use method="local"'):
        xt.CalibratedExplainer(logit, X, Y, output="logit", baseline=0, method="factual")


def test_factual_conditions_name_a_group_by_its_values():
    options = {"output": "logit", "players": {"steps": ["x2", "x3"]}, "method": "factual"}
    row = np.array([[5.0, 5.0, 1.0, -1.0]])
    conditions = xt.CalibratedExplainer(logit, X, Y, **options).explain(row).conditions[0]
    assert conditions[0].startswith("x0 > ")
    assert conditions[2] == "steps (x2 = 1, x3 = -1)"


@pytest.mark.parametrize("build", [xt.CalibratedExplainer, xt.FastCalibratedExplainer])
@pytest.mark.parametrize("output", ["value", "multilabel_logit"])
def test_each_output_is_calibrated_on_its_own_labels(build, output):
    def two(x):
        return np.stack([logit(x), 5 * x[:, 3]], 1)

    y = two(X) + np.random.default_rng(1).normal(size=(600, 2)) * [1, 4]
    y = y if output == "value" else (y > 0).astype(int)
    result = build(two, X, y, output=output).explain(X[:3], target=[1, 0, 1])
    for target, rows in ((0, [1]), (1, [0, 2])):
        expected = build(two, X, y[:, target], output=output, target=target).explain(X[rows])
        torch.testing.assert_close(result[rows].prediction_interval, expected.prediction_interval)
        torch.testing.assert_close(result[rows].feature_weights, expected.feature_weights)
    with pytest.raises(xt.InputError, match="labels of one target alone"):
        build(two, X, y[:, 0], output=output).explain(X[:3], target=1)
