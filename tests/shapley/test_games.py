from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.oracles import shapley as oracle
from tests.samples import Recorder, loan_risk, loans
from xai_torch.distributions.conditional import ConditionalNormal, Sampler

SLOPES = np.array([3.0, 0.0, -2.0, 1.0])
COVARIANCE = 0.6 ** np.abs(np.subtract.outer(range(4), range(4))) * np.outer(
    [1, 2, 3, 4], [1, 2, 3, 4]
)
NORMAL = np.random.default_rng(0).multivariate_normal([5, -3, 0, 1], COVARIANCE, 20_000)


def coalitions(d):
    return [np.array([s >> j & 1 for j in range(d)], bool) for s in range(2**d)]


def linear_gaussian(row):
    mean, covariance = NORMAL.mean(0), np.cov(NORMAL.T)
    v = [
        (row - mean)[k] @ np.linalg.solve(covariance[k][:, k], covariance[k] @ SLOPES)
        for k in coalitions(4)
    ]
    return oracle.under_rules(v, 4)[1]


@pytest.mark.parametrize(
    ("value", "bend", "unbend"),
    [
        ("gaussian", np.positive, np.positive),
        ("copula", np.positive, np.positive),
        ("copula", np.exp, np.log),
    ],
)
def test_normal_games_match_the_closed_form(value, bend, unbend):
    result = xt.LogicSHAP(lambda x: unbend(x) @ SLOPES, bend(NORMAL), value=value).explain(
        bend(NORMAL[:10])
    )
    truth = np.array([linear_gaussian(row) for row in NORMAL[:10]])
    assert result.recovery(truth)["relative_error"].mean() < (1e-6 if value == "gaussian" else 0.02)
    assert "ignores can get credit" in str(result)


def test_the_gaussian_game_has_the_conditional_variance():
    result = xt.LogicSHAP(
        lambda x: x[:, 1] ** 2, NORMAL[:, :2], value="gaussian", background=4000
    ).explain([[6, -3]])
    # Given x0 = 6, x1 has the mean -1.8 and the variance 2.56.
    truth = oracle.under_rules([9 + 4, 1.8**2 + 2.56, 9, 9], 2)[1]
    np.testing.assert_allclose(result.values[0], truth, atol=0.25)


@pytest.mark.parametrize("kind", ["gaussian", "copula", "sampler"])
def test_one_call_of_sample_gives_each_row_an_independent_conditional_draw(kind):
    data = torch.tensor(NORMAL[:, :2])
    schema = xt.wrap(lambda x: x.sum(1), data).schema
    distribution = ConditionalNormal(schema, data, data, is_copula=kind == "copula")
    if kind == "sampler":
        distribution = Sampler(schema, lambda x, _, noise: 1.2 * x[:, None, :1] - 9 + 1.6 * noise)
    x = torch.tensor([[6.0, 0.0], [4.0, 0.0]]).repeat(500, 1)
    mask = torch.tensor([True, False]).expand_as(x)
    drawn = distribution.sample(x, mask, torch.Generator().manual_seed(0))[:, 1].reshape(-1, 2)
    np.testing.assert_allclose(drawn.mean(0), [-1.8, -4.2], atol=0.25)
    np.testing.assert_allclose(drawn.T.cov(), 2.56 * np.eye(2), atol=0.5)


def naive_neighbours(frame, row, weigh):
    squares = pd.DataFrame(index=frame.index)
    for name, column in frame.items():
        is_number = column.dtype.kind in "if"
        apart = (
            ((column - row[name]) / column.std(ddof=0)) ** 2
            if is_number
            else 1.0 * (column != row[name])
        )
        squares[name] = apart.mask(
            column.isna() | pd.isna(row[name]), 1.0 * (column.isna() != pd.isna(row[name]))
        )
    v = [
        np.average(
            loan_risk(frame),
            weights=weigh(squares.loc[:, known].sum(axis=1).to_numpy(), known.sum()),
        )
        for known in coalitions(5)
    ]
    return [*v[:-1], loan_risk(frame)[row.name]], v[-1]


@pytest.mark.parametrize(
    ("options", "weigh"),
    [
        ({"value": "knn"}, lambda d, _: d.round(9) <= np.sort(d.round(9))[49]),
        ({"value": "knn", "neighbours": 1}, lambda d, _: d.round(9) <= d.round(9).min()),
        (
            {"value": "kernel", "bandwidth": 0.5},
            lambda d, size: np.exp(-d / (2 * 0.25 * max(size, 1))),
        ),
    ],
    ids=["knn", "nearest", "kernel"],
)
def test_neighbour_games_match_a_naive_loop_with_ties_and_missing_values(options, weigh):
    frame = loans(150)[0].round({"debt": 1})
    rows = pd.concat([frame[:2], frame[frame["income"].isna()][:1]])
    explainer = xt.LogicSHAP(loan_risk, frame, **options)
    result, ends = explainer.explain(rows), explainer.check_ends(rows)
    for i, (_, row) in enumerate(rows.iterrows()):
        v, unpinned = naive_neighbours(frame, row, weigh)
        np.testing.assert_allclose(result.values[i], oracle.under_rules(v, 5)[1], atol=1e-10)
        expected = {
            "empty": v[0],
            "data_mean": v[0],
            "full": unpinned,
            "prediction": v[-1],
        }
        assert ends.loc[i, list(expected)].to_dict() == pytest.approx(expected)
    assert "neighbours missed that by up to" in str(result)


def test_a_users_sampler_is_the_game_and_sees_only_what_is_known():
    def copies(rows, known, noise):
        """Both features are one number."""
        assert torch.equal(rows.isnan(), ~known)
        shared = rows.nanmean(1)[:, None]
        return torch.where(shared.isnan(), noise[:, 0] - noise[:, 0].mean(), shared)[
            ..., None
        ].expand(-1, -1, 2)

    result = xt.LogicSHAP(lambda x: x[:, 0], NORMAL[:, :2], value=copies).explain([[3.0, 3.0]])
    np.testing.assert_allclose(result.values[0], [1.5, 1.5])


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (lambda rows, known, noise: noise, r"must return \[rows, draws, features\]"),
        (lambda rows, known, noise: noise.expand(len(rows), -1, -1), "for 'housing'"),
    ],
)
def test_a_samplers_mistake_is_named(sampler, message):
    with pytest.raises(xt.InputError, match=message):
        xt.LogicSHAP(loan_risk, loans()[0], value=sampler).explain(loans()[0][:1])


def anything(rows, known, noise):
    return (noise > 0).double().expand(len(rows), -1, -1)


@pytest.mark.parametrize(
    "value", ["marginal", "knn", "kernel", "gaussian", "copula", "abductive", anything]
)
def test_no_game_asks_about_an_impossible_row(value):
    data = np.random.default_rng(0).integers(4, size=(200, 3))
    data = data[data[:, 0] >= data[:, 1]]
    model = Recorder(lambda x: x[:, 0] * x[:, 1] + x[:, 2])
    rules = "x0 >= x1\nknown(x2) -> known(x0)"
    result = xt.LogicSHAP(model, data, rules=rules, value=value, output="value").explain(data[:5])
    assert all((table[:, 0] >= table[:, 1]).all() for table in model.tables)
    if value != "abductive":
        np.testing.assert_allclose(result.predictions, data[:5, 0] * data[:5, 1] + data[:5, 2])
    # Scaling may at most double a raw value or take it to 0.
    total, size = result.predictions - result.base_values, result.raw_values.abs().sum(1)
    raw_total = result.raw_values.sum(1)
    torch.testing.assert_close(
        result.values.sum(1), total.clamp(raw_total - size, raw_total + size)
    )


@pytest.mark.parametrize("rules", [None, "x0 <= x1 + 1"])
@pytest.mark.parametrize("seed", range(5))
def test_the_abductive_game_agrees_with_brute_force(seed, rules):
    points, random = np.array(list(product(range(3), repeat=4))), np.random.default_rng(seed)
    tree = DecisionTreeClassifier(max_depth=3, random_state=0).fit(
        points, random.integers(3, size=len(points))
    )
    possible = points[(points[:, 0] <= points[:, 1] + 1) | (rules is None)]
    rows, classes = possible[random.integers(len(possible), size=4)], tree.predict(possible)
    truth = []
    for row, decision in zip(rows, tree.predict(rows), strict=True):
        v = [
            1.0 * (classes[(possible == row)[:, known].all(1)] == decision).all()
            for known in coalitions(4)
        ]
        truth.append(oracle.under_rules(v, 4)[1])
    for model in (tree, lambda x: tree.predict_proba(x)):
        result = xt.LogicSHAP(model, points, value="abductive", rules=rules).explain(rows)
        np.testing.assert_allclose(result.values, truth, atol=1e-12)
        assert result.target.tolist() == tree.predict(rows).tolist()


def test_the_abductive_game_gives_nothing_to_a_copy_and_refuses_what_it_cannot_decide():
    data = NORMAL[:500, [0, 0, 1]]
    tree = DecisionTreeClassifier(max_depth=1).fit(data * [1, 0, 1], data[:, 0] > 5)
    np.testing.assert_array_equal(
        xt.LogicSHAP(tree, data, value="abductive").explain(data[:2]).values, [[1, 0, 0]] * 2
    )
    with pytest.raises(xt.InputError, match="'x0' is continuous"):
        xt.LogicSHAP(lambda x: x, data, value="abductive")


@pytest.mark.parametrize("value", ["gaussian", "copula"])
def test_missing_values_in_the_data_do_not_weaken_its_correlations(value):
    holed = np.where(np.random.default_rng(1).random(NORMAL.shape) < 0.3, np.nan, NORMAL)
    explainer = xt.LogicSHAP(
        lambda x: np.nan_to_num(x) @ SLOPES, holed, value=value, background=NORMAL[:100]
    )
    truth = np.array([linear_gaussian(row) for row in NORMAL[:10]])
    assert explainer.explain(NORMAL[:10]).recovery(truth)["relative_error"].mean() < 0.04


def test_correlations_that_contradict_each_other_still_give_values():
    x, nan = NORMAL[:90, 0], np.full(90, np.nan)
    data = np.vstack([np.c_[x, x, nan], np.c_[nan, x, x], np.c_[x, nan, 10 - x]])
    result = xt.LogicSHAP(lambda x: np.nansum(x, 1), data, value="gaussian").explain([[6, 6, 6]])
    assert result.values.abs().max() < 10


def test_as_many_neighbours_as_rows_are_warned_of():
    with pytest.warns(UserWarning, match="takes in all 40 rows"):
        xt.LogicSHAP(lambda x: x @ SLOPES, NORMAL[:40], value="knn")


def test_the_abductive_game_takes_a_row_outside_the_data_and_only_the_data_s_ids():
    data = torch.cartesian_prod(torch.tensor([0, 7]), torch.tensor([0, 1]), torch.tensor([5]))

    def model(ids):
        return 1.0 * ((ids[:, 0] == 3) | (ids[:, 1] + ids[:, 2] > 6))

    rows = torch.tensor([[0, 1, 5], [7, 1, 6]])
    result = xt.LogicSHAP(model, data, value="abductive", output="value").explain(rows)
    np.testing.assert_allclose(result.values, [[0, 0, 0], [0, 0.5, 0.5]], atol=1e-12)
