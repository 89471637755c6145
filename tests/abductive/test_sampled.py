import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import xai_torch as xt
from tests.oracles.reasons import Domain, deletions
from tests.samples import Recorder, binary_points
from xai_torch.abductive.oracles import clopper_pearson


def test_bounds_are_clopper_pearson():
    for hits, draws in ((0, 9), (9, 9), (180, 192), (1, 2048)):
        expected = binomtest(hits, draws).proportion_ci(0.98)
        np.testing.assert_allclose(
            torch.cat(clopper_pearson(torch.tensor([[hits, draws]]), 0.01)),
            expected,
            atol=1e-9,
        )


@pytest.mark.parametrize("distribution", ["marginals", "uniform"])
@pytest.mark.parametrize(
    ("load", "tree"),
    [(load_breast_cancer, DecisionTreeClassifier), (load_diabetes, DecisionTreeRegressor)],
)
def test_sampled_claims_hold_against_the_exact_ones(load, tree, distribution):
    X, y = load(return_X_y=True)
    model, rows = tree(max_depth=5, random_state=0).fit(X, y), X[::8]
    oracle = xt.PAXp(model, X, distribution=distribution)
    hidden, output = (
        (model.predict_proba, "probability")
        if hasattr(model, "classes_")
        else (model.predict, "value")
    )
    reasons = xt.PAXp(hidden, X, output=output, distribution=distribution).explain(rows)
    assert not reasons.exact.any()
    assert (reasons.precision >= 0.95).all()
    assert (oracle.precision(rows, reasons.mask) < reasons.precision).double().mean() <= 0.05
    assert reasons.mask.sum() - oracle.explain(rows).mask.sum() <= 1.5 * len(rows)
    proved = np.flatnonzero(reasons.minimality == "local")
    assert len(proved) > len(rows) / 4
    for i in proved:
        for smaller in deletions(reasons.mask[i].numpy()):
            assert oracle.precision(rows[i : i + 1], smaller) < 0.95


def test_a_deletion_too_close_to_call_is_kept_and_not_called_minimal():
    data = np.arange(100.0)[:, None]
    reason = xt.PAXp(lambda x: 95.5 - x[:, 0] - 1, data, output="logit").explain(data[:1])[0]
    assert (reason.mask.tolist(), reason.minimality, float(reason.precision)) == ([True], "none", 1)


def test_rules_condition_the_precision_and_keep_impossible_rows_from_the_model():
    points = pd.DataFrame(binary_points(3), columns=["pregnant", "male", "old"])
    data = points[points["pregnant"] + points["male"] < 2]
    model = Recorder(lambda f: 0.5 - f["male"])
    paxp = xt.PAXp(model, data, output="logit", rules="not (pregnant and male)")
    row, mask = data[data["pregnant"] == 1][:1], np.array([True, False, False])
    assert paxp.precision(row, mask) > 0.999
    assert all((table["pregnant"] + table["male"] < 2).all() for table in model.tables)
    domain = Domain(data, lambda f: f["male"].to_numpy())
    expected = domain.precision(
        row.iloc[0], mask & False, possible=(domain.points.iloc[:, :2].sum(axis=1) < 2).to_numpy()
    )
    assert expected - 0.02 < paxp.precision(row, mask & False) < expected + 0.005
    assert paxp.explain(row).mask.sum() == 1
    with pytest.raises(xt.InputError, match=r"Row 3 breaks the rule `not \(pregnant and male\)`"):
        paxp.explain(points)


def test_the_default_tolerance_is_a_quarter_of_the_spread():
    data = np.random.default_rng(0).normal(size=(300, 2))
    reasons = xt.PAXp(lambda x: 10 * x[:, 0] + x[:, 1] / 10, data, output="value").explain(data[:3])
    assert reasons.tolerance == pytest.approx(np.std(data @ [10, 0.1]) / 4)
    assert reasons.mask.tolist() == [[True, False]] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say which with output="),
        ({"output": "logit", "delta": 1}, "Sampling cannot prove"),
        ({"output": "logit", "delta": 0}, r"delta must be a number in \(0, 1\]"),
        ({"output": "logit", "tolerance": 1}, "for regressors"),
        ({"output": "logit", "rules": "known(x0)"}, "cannot honour"),
        ({"output": "logit", "rules": "x0 > 5"}, "Every row of the data breaks a rule"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(xt.InputError, match=message):
        xt.PAXp(lambda x: x[:, 0], binary_points(2) / 2, **options)
