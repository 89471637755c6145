from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import xai_torch as xt
from tests.oracles.reasons import Domain, deletions
from tests.samples import binary_points, exact, golden

CASES = golden("reasons")["cases"]


def classify(node, point):
    return classify(node[1 + int(point[node[0]])], point) if isinstance(node, list) else node


@pytest.mark.parametrize("distribution", ["marginals", "uniform"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_golden_precision_and_reasons(case, distribution):
    points, row = binary_points(len(case["row"])), np.array([case["row"]])
    model = DecisionTreeClassifier(random_state=0).fit(points, [classify(case["tree"], point) for point in points])
    precision = xt.PAXp(model, points, distribution=distribution).precision(row.repeat(len(points), 0), points > 0)
    np.testing.assert_allclose(precision, exact(case["precision"]), atol=1e-12)
    for delta, expected in {"1.0": {"locally_minimal": case["axps"]}, **case["by_delta"]}.items():
        reason = xt.PAXp(model, points, delta=float(delta), distribution=distribution).explain(row)[0]
        assert reason.mask.nonzero()[:, 0].tolist() in expected["locally_minimal"]
        assert (reason.predicted_class, bool(reason.exact)) == (case["predicted"], True)
        assert reason.minimality == ("subset" if delta == "1.0" else "local")


def random_case(seed):
    """Skewed whole numbers, gaps and a category, under a random tree of each kind."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({name: random.binomial(2, random.uniform(0.3, 0.7), 200) * 1.0 for name in "abcd"})
    frame.loc[random.random(200) < 0.15, "b"] = np.nan
    frame["e"] = pd.Categorical(random.choice([7, 2, 5], 200, p=[0.6, 0.3, 0.1]))
    frame.loc[random.random(200) < 0.1, "e"] = np.nan
    y = (frame["a"] + frame["b"].fillna(3) * (frame["e"] == 7) + random.integers(2, size=200)) % 3
    model, labels = [
        (DecisionTreeClassifier(max_leaf_nodes=25, random_state=seed), y),
        (DecisionTreeRegressor(max_leaf_nodes=25, random_state=seed), y),
        (HistGradientBoostingClassifier(max_iter=1, learning_rate=1, min_samples_leaf=4), y > 0),
    ][seed % 3]
    return frame, model.fit(frame, labels), 0.4 if seed % 3 == 1 else None


@pytest.mark.parametrize("seed", range(9))
def test_precision_is_that_of_brute_force(seed):
    frame, model, tolerance = random_case(seed)
    masks = np.array(list(product([False, True], repeat=5)))
    for distribution in ("marginals", "uniform"):
        domain = Domain(frame, model.predict, uniform=distribution == "uniform")
        paxp = xt.PAXp(model, frame, distribution=distribution, tolerance=tolerance)
        for i in (0, int(frame["b"].isna().argmax()), int(frame["e"].isna().argmax())):
            expected = [domain.precision(frame.iloc[i], mask, tolerance) for mask in masks]
            np.testing.assert_allclose(paxp.precision(frame.iloc[[i] * 32], masks), expected, atol=1e-12)


@pytest.mark.parametrize("seed", range(9))
def test_reasons_are_enough_and_lose_that_with_any_feature(seed):
    frame, model, tolerance = random_case(seed)
    domain = Domain(frame, model.predict)
    for delta in (0.7, 0.95, 1):
        reasons = xt.PAXp(model, frame, delta=delta, tolerance=tolerance).explain(frame[:12])
        for (_, row), mask in zip(frame[:12].iterrows(), reasons.mask.numpy(), strict=True):
            enough = [
                domain.forces(row, m, tolerance) if delta == 1 else domain.precision(row, m, tolerance) >= delta - 1e-12
                for m in [mask, *deletions(mask)]
            ]
            assert enough == [True] + [False] * mask.sum()


def test_a_proof_covers_values_that_have_no_mass_but_not_those_outside_the_range():
    grid = np.array(list(product([0.1, 0.5, 0.9, 2.0], [0.0, 1.0])))
    model = DecisionTreeClassifier().fit(grid, (grid[:, 1] == 1) & np.isin(grid[:, 0], [0.1, 0.9]))
    row = np.array([[0.1, 1.0]])
    straddling, narrow = grid[np.isin(grid[:, 0], [0.1, 0.9])], np.array([[0.1, 0.0], [0.2, 1.0]])
    assert xt.PAXp(model, straddling, delta=0.999).explain(row).mask.tolist() == [[False, True]]
    assert xt.PAXp(model, straddling, delta=1).explain(row).mask.tolist() == [[True, True]]
    assert xt.PAXp(model, narrow, delta=1).explain(row).mask.tolist() == [[False, True]]
    assert xt.PAXp(model, narrow, delta=1).explain(np.array([[0.9, 1.0]])).mask.tolist() == [[True, True]]


def test_uniform_numbers_weigh_by_length():
    data = np.array([[0.5], [1.5], [1.6], [10.5]])
    model = DecisionTreeClassifier().fit(data, [0, 1, 1, 1])
    assert xt.PAXp(model, data, distribution="uniform").precision(data[1:2], [False]) == pytest.approx(0.95, abs=1e-7)


def test_more_than_64_features():
    data = np.vstack([np.ones(70), 1 - np.eye(70)])
    model = DecisionTreeClassifier().fit(data, data.all(1))
    assert xt.PAXp(model, data, delta=1).explain(data[:2]).mask.sum(1).tolist() == [70, 1]


def test_an_empty_reason_is_put_in_words():
    points = binary_points(5)
    reason = xt.PAXp(DecisionTreeClassifier().fit(points, points.all(1)), points).explain(points)[0]
    assert 'No feature is needed: the model gives "False" for at least 96.8% of rows' in str(reason)
