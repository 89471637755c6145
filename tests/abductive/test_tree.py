from itertools import product

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.samples import binary_points, exact, golden

CASES = golden("reasons")["cases"]


def classify(node, point):
    return classify(node[1 + int(point[node[0]])], point) if isinstance(node, list) else node


@pytest.mark.parametrize("distribution", ["marginals", "uniform"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_golden_precision_and_reasons(case, distribution):
    points, row = binary_points(len(case["row"])), np.array([case["row"]])
    model = DecisionTreeClassifier(random_state=0).fit(
        points, [classify(case["tree"], point) for point in points]
    )
    precision = xt.PAXp(model, points, distribution=distribution).precision(
        row.repeat(len(points), 0), points > 0
    )
    np.testing.assert_allclose(precision, exact(case["precision"]), atol=1e-12)
    kinds = {"local": "locally_minimal", "subset": "subset_minimal", "minimum": "minimum"}
    by_delta = {"1.0": dict.fromkeys(kinds.values(), case["axps"]), **case["by_delta"]}
    for (delta, expected), (search, kind) in product(by_delta.items(), kinds.items()):
        reason = xt.PAXp(
            model, points, delta=float(delta), distribution=distribution, search=search
        ).explain(row)[0]
        assert reason.mask.nonzero()[:, 0].tolist() in expected[kind]
        assert (reason.predicted_class, bool(reason.exact)) == (case["predicted"], True)
        assert reason.minimality == ("subset" if (delta, search) == ("1.0", "local") else search)
    listed = xt.PAXp(model, points).enumerate(row)
    for found, expected in ((listed.axps, case["axps"]), (listed.cxps, case["cxps"])):
        assert found == [tuple(f"x{j}" for j in players) for players in expected]


def test_a_proof_covers_values_that_have_no_mass_but_not_those_outside_the_range():
    grid = np.array(list(product([0.1, 0.5, 0.9, 2.0], [0.0, 1.0])))
    model = DecisionTreeClassifier().fit(grid, (grid[:, 1] == 1) & np.isin(grid[:, 0], [0.1, 0.9]))
    row = np.array([[0.1, 1.0]])
    straddling, narrow = grid[np.isin(grid[:, 0], [0.1, 0.9])], np.array([[0.1, 0.0], [0.2, 1.0]])
    assert xt.PAXp(model, straddling, delta=0.999).explain(row).mask.tolist() == [[False, True]]
    assert xt.PAXp(model, straddling, delta=1).explain(row).mask.tolist() == [[True, True]]
    assert xt.PAXp(model, narrow, delta=1).explain(row).mask.tolist() == [[False, True]]
    assert xt.PAXp(model, narrow, delta=1).explain(np.array([[0.9, 1.0]])).mask.tolist() == [
        [True, True]
    ]


def test_uniform_numbers_weigh_by_length():
    data = np.array([[0.5], [1.5], [1.6], [10.5]])
    model = DecisionTreeClassifier().fit(data, [0, 1, 1, 1])
    assert xt.PAXp(model, data, distribution="uniform").precision(
        data[1:2], [False]
    ) == pytest.approx(0.95, abs=1e-7)


def test_more_than_64_features():
    data = np.vstack([np.ones(70), 1 - np.eye(70)])
    model = DecisionTreeClassifier().fit(data, data.all(1))
    assert xt.PAXp(model, data, delta=1).explain(data[:2]).mask.sum(1).tolist() == [70, 1]


def test_an_empty_reason_is_put_in_words():
    points = binary_points(5)
    reason = xt.PAXp(DecisionTreeClassifier().fit(points, points.all(1)), points).explain(points)[0]
    assert 'No feature is needed: the model gives "False" for at least 96.8% of rows' in str(reason)
