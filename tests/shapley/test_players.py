"""Groups, regions, baselines, distributions and targets, against the game's definition."""

from itertools import product

import numpy as np
import pytest
import torch
from lightgbm import LGBMClassifier
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.oracles import shapley as oracle
from tests.samples import Recorder
from xai_torch import devices
from xai_torch.shapley import patterns

DATA = np.random.default_rng(0).normal(size=(400, 7)) + np.linspace(0, 1, 400)[:, None]
GROUPS = {"a": ["x0", "x3"], "b": ["x2", "x5", "x6"]}
IDS = np.array([0, 1, 2, 0, 3, 2, 2])


def score(x):
    return x[:, 0] * x[:, 1] * x[:, 2] + np.sin(x[:, 3] * x[:, 4]) + x[:, 0] * x[:, 5] * x[:, 6]


def masks(ids=IDS):
    return [(s >> ids & 1).astype(bool) for s in range(2 ** (ids.max() + 1))]


def brute_force(model, rows, background, possible=lambda x: np.ones(len(x), bool), cnf=()):
    values = []
    for row in rows:
        inputs = [np.where(mask, row, background) for mask in masks()]
        v = [model(x[possible(x)]).mean() for x in inputs]
        values.append(oracle.under_rules(v, 4, cnf)[1])
    return np.array(values)


def test_groups_play_as_one_and_are_not_sums_of_their_columns():
    result = xt.LogicSHAP(score, DATA[:30], players=GROUPS).explain(DATA[:3])
    np.testing.assert_allclose(result.values, brute_force(score, DATA[:3], DATA[:30]), atol=1e-12)
    columns = xt.LogicSHAP(score, DATA[:30]).explain(DATA[:3]).values
    assert (result.players.sum(columns) - result.values).abs().max() > 0.01
    assert result.feature_names == result.to_shap().feature_names == ["a", "x1", "b", "x4"]
    assert result.to_frame()["value"].tolist() == result.values.flatten().tolist()
    assert torch.equal(result.to_input(), result.values[:, IDS])
    assert f"a (x0 = {DATA[0, 0]:.7g}, x3 = {DATA[0, 3]:.7g})" in str(result)


@pytest.mark.parametrize("known", ["known(a) -> known(b)", "known(x3) -> known(x6)"])
def test_value_rules_name_columns_and_membership_rules_players(known):
    data = DATA[DATA[:, 0] < DATA[:, 1] + 1][:40]
    rows = data[data[:, 0].argsort()[15:18]]
    shap = xt.LogicSHAP(score, data, players=GROUPS, rules=["x0 < x1 + 1", known])
    truth = brute_force(score, rows, data, lambda x: x[:, 0] < x[:, 1] + 1, [[-1, 3]])
    comparison = shap.compare(rows)
    np.testing.assert_allclose(comparison.ruled.values, truth, atol=1e-12)
    np.testing.assert_allclose(
        comparison.ordinary.values, brute_force(score, rows, data), atol=1e-12
    )
    assert comparison.rule_features == [["a", "x1"], ["a", "b"]]
    assert len(comparison.to_frame()) == 12
    staged = shap.two_stage(rows, top_rows=1)
    np.testing.assert_allclose(staged.values[staged.refined], truth[staged.refined], atol=1e-12)
    assert staged.refined.sum() == 4
    np.testing.assert_allclose(shap.check_ends(rows)["full"], score(rows))
    assert shap.robustness(rows, noise=1e-6, repeats=1)["relative_change"].max() < 1e-3


@pytest.mark.parametrize(
    ("options", "design"),
    [
        ({}, "permutations"),
        ({"background": 300, "budget": 100}, "paired"),
        ({"background": 300, "budget": 200, "design": "flips"}, "flips"),
    ],
)
def test_sampled_values_of_groups_are_within_their_error(options, design):
    data = np.random.default_rng(1).normal(size=(300, 16))
    players = xt.Players.mask(np.arange(16) % 8)
    model = Recorder(lambda x: score(x) + score(x[:, ::-1]))
    truth = xt.LogicSHAP(model, data, players=players, background=data).explain(data[:3])
    box = xt.wrap(model, data)
    model.tables.clear()
    result = xt.LogicSHAP(box, data, players=players, **options).explain(data[:3])
    assert (truth.design, result.design) == ("enumeration", design)
    assert ((result.values - truth.values).abs() <= 4 * result.stderr).all()
    assert result.stderr.norm() < 0.5 * truth.values.norm()
    # Not even the pilot splits a group.
    asked = np.unique(np.vstack(model.tables)[:, [0, 8]], axis=0)
    assert set(map(tuple, asked)) <= set(map(tuple, data[:, [0, 8]]))


@pytest.fixture(scope="module")
def booster():
    model = LGBMClassifier(n_estimators=10, num_leaves=12, min_child_samples=5, verbose=-1)
    return model.fit(DATA, score(DATA) > 0.3)


@pytest.mark.parametrize("is_host", [True, False], ids=["kernels", "tensors"])
@pytest.mark.parametrize("slots", [-1, 32], ids=["walks", "patterns"])
def test_trees_stay_exact_for_groups_and_a_baseline(booster, slots, is_host, monkeypatch):
    box = xt.wrap(booster, DATA)
    monkeypatch.setattr(patterns, "_MOST_SLOTS", slots)
    monkeypatch.setattr(devices, "is_host", lambda device: is_host)
    for options, background in [({"background": DATA[:50]}, DATA[:50]), ({"baseline": 0.5}, 0.5)]:
        result = xt.LogicSHAP(box, DATA, players=GROUPS, **options).explain(DATA[-3:])
        truth = brute_force(
            lambda x: booster.predict(x, raw_score=True), DATA[-3:], np.atleast_2d(background)
        )
        assert result.design == "trees"
        np.testing.assert_allclose(result.values, truth, atol=1e-10)


def test_a_boosters_leaf_masks_give_groups_what_calling_it_does(booster, monkeypatch):
    def explained():
        return xt.LogicSHAP(booster, DATA, players=GROUPS, scale="probability").explain(DATA[:3])

    read = explained()
    monkeypatch.setattr("xai_torch.shapley.estimators._MOST_CELLS", 0)
    assert read.design == "permutations"
    torch.testing.assert_close(read.values, explained().values)


@pytest.mark.parametrize("value", ["knn", "kernel", "gaussian"])
def test_conditional_games_condition_on_whole_groups(value):
    slopes, row = np.arange(7.0), DATA[0]
    mean, covariance = DATA.mean(0), np.cov(DATA.T)
    v = []
    for known in masks():
        squares = np.square((DATA - row) / DATA.std(0))[:, known].sum(1)
        if value == "gaussian":
            shift = np.linalg.solve(covariance[known][:, known], (row - mean)[known])
            v.append(slopes @ (mean + covariance[:, known] @ shift))
        elif value == "knn":
            v.append((DATA @ slopes)[squares <= np.sort(squares)[49]].mean())
        else:
            weights = np.exp(-squares / (2 * 0.25**2 * max(known.sum(), 1)))
            v.append(np.average(DATA @ slopes, weights=weights))
    v[-1] = row @ slopes
    shap = xt.LogicSHAP(lambda x: x @ slopes, DATA, players=GROUPS, value=value)
    np.testing.assert_allclose(
        shap.explain(DATA[:1]).values[0], oracle.under_rules(v, 4)[1], atol=1e-6
    )


def test_the_copula_game_of_groups_is_the_gaussian_one_of_their_normal_scores():
    random, slopes = np.random.default_rng(1), np.arange(7.0)
    covariance = 0.7 ** np.abs(np.subtract.outer(range(7), range(7)))
    scores = random.multivariate_normal(np.zeros(7), covariance, 20_000)
    row = np.array([1.0, -0.5, 0.3, -1.0, 0.8, 1.2, -0.4])
    v = [row[k] @ np.linalg.solve(covariance[k][:, k], covariance[k] @ slopes) for k in masks()]
    shap = xt.LogicSHAP(
        lambda x: np.log(x) @ slopes, np.exp(scores), players=GROUPS, value="copula"
    )
    values = shap.explain(np.exp(row[None])).values[0]
    np.testing.assert_allclose(values, oracle.under_rules(v, 4)[1], atol=0.15)


def test_a_sampler_is_told_which_columns_the_known_groups_have():
    def around_the_known(rows, known, noise):
        centres = rows.nansum(1)
        return (centres[:, None] + ~known)[:, None].expand(-1, len(noise), -1)

    row = DATA[0]
    v = [score(np.where(known, row, row[known].sum() + 1)[None])[0] for known in masks()]
    shap = xt.LogicSHAP(score, DATA, players=GROUPS, value=around_the_known, background=2)
    values = shap.explain(DATA[:1]).values[0]
    np.testing.assert_allclose(values, oracle.under_rules(v, 4)[1], atol=1e-12)


def test_the_abductive_game_releases_whole_groups():
    points = np.array(list(product(range(2), repeat=7)))
    labels = np.random.default_rng(0).random(len(points)) < 0.2 + 0.6 * points[:, 0]
    tree = DecisionTreeClassifier(max_depth=4, random_state=0).fit(points, labels)
    decisions, rows = tree.predict(points), points[::25]
    truth = []
    for row, decision in zip(rows, tree.predict(rows), strict=True):
        v = [(decisions[(points == row)[:, known].all(1)] == decision).all() for known in masks()]
        truth.append(oracle.under_rules(np.array(v, float), 4)[1])
    for model in (tree, lambda x: tree.predict_proba(x)):
        result = xt.LogicSHAP(model, points, players=GROUPS, value="abductive").explain(rows)
        np.testing.assert_allclose(result.values, truth, atol=1e-12)


class Picture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        weight = torch.randn(3 * 16 * 16, 4, generator=torch.Generator().manual_seed(0))
        self.weight = torch.nn.Parameter(weight / 50)
        self.calls = []

    def forward(self, images):
        assert (images.dtype, images.shape[1:]) == (torch.float32, (3, 16, 16))
        self.calls.append(len(images))
        return (images.flatten(1) @ self.weight).tanh().prod(1)


IMAGES = torch.rand(12, 3, 16, 16, generator=torch.Generator().manual_seed(1))
QUADRANTS = torch.arange(16)[:, None] // 8 * 2 + torch.arange(16) // 8


@pytest.mark.parametrize("baseline", [0.25, "mean"])
def test_regions_of_an_image_cost_a_call_for_each_coalition_and_have_gradients(baseline):
    model = Picture()
    shap = xt.LogicSHAP(model, IMAGES, players=xt.Players.mask(QUADRANTS), baseline=baseline)
    model.calls.clear()
    result = shap.explain(IMAGES[:1], differentiable=True)
    # One more is the image's own prediction.
    assert sum(model.calls) == 2**4 + 1
    absent = IMAGES.mean(0) if baseline == "mean" else torch.tensor(baseline)
    v = model(
        torch.stack([torch.where(s >> QUADRANTS & 1 > 0, IMAGES[0], absent) for s in range(16)])
    )
    weights = np.array([oracle.under_rules(line, 4)[1] for line in np.eye(16)])
    truth = v.double() @ torch.from_numpy(weights)
    torch.testing.assert_close(result.values[0], truth, atol=1e-6, rtol=0)
    gradients = [torch.autograd.grad(x[2], model.weight)[0] for x in (result.values[0], truth)]
    torch.testing.assert_close(*gradients)
    assert result.to_input().shape == (1, 3, 16, 16)
    assert "from the baseline" in str(result)


def test_a_blurred_baseline_is_each_images_own():
    model, players = Picture(), xt.Players.mask(QUADRANTS)
    flat = torch.linspace(0, 1, 3).view(3, 1, 1, 1).expand(-1, 3, 16, 16)
    result = xt.LogicSHAP(model, IMAGES, players=players, baseline="blur").explain(flat)
    torch.testing.assert_close(result.base_values.float(), model(flat))
    assert result.values.abs().max() < 1e-6


class Copies(xt.Distribution):
    """Absent features take the mean of the present ones, plus noise."""

    def sample(self, x, mask, generator):
        mean = (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
        return mean + torch.randn(x.shape, generator=generator, dtype=x.dtype)


@pytest.mark.parametrize("keyword", ["value", "distribution"])
def test_a_users_distribution_is_the_game(keyword):
    options = {keyword: Copies(), "players": GROUPS, "background": 2000}
    result = xt.LogicSHAP(lambda x: x[:, 1] ** 2, DATA, **options).explain(DATA[:1])
    row = DATA[0]
    v = [row[1] ** 2 if k[1] else 1 + (row[k].sum() / max(k.sum(), 1)) ** 2 for k in masks()]
    error = result.values[0].numpy() - oracle.under_rules(v, 4)[1]
    assert (abs(error) < 4 * result.stderr[0].numpy()).all()
    assert result.stderr.max() < 0.05
    assert "draws from Copies" in str(result)


@pytest.mark.parametrize(
    ("output", "width"), [("logit", 1), ("logit", 3), ("value", 3), ("multilabel_logit", 3)]
)
def test_each_row_can_have_its_own_target(output, width):
    def explainer(**options):
        return xt.LogicSHAP(
            lambda x: np.c_[score(x), x[:, 0], x[:, 1] ** 2][:, :width].squeeze(
                1 if width == 1 else ()
            ),
            DATA,
            output=output,
            budget=28,
            **options,
        )

    result = explainer(target=1).explain(DATA[:3], target=[0, 1, 0])
    assert result.target.tolist() == [0, 1, 0]
    for target, rows in [(0, [0, 2]), (1, [1])]:
        alone = explainer(target=target).explain(DATA[rows])
        torch.testing.assert_close(result[rows].values, alone.values)
        assert result[rows].predicted_class.tolist() == alone.predicted_class.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": 0, "value": "knn"}, "`value` and `baseline` both"),
        ({"baseline": 0, "background": DATA}, "`baseline` and a table as `background` both"),
        ({"value": Copies(), "distribution": Copies()}, "`value` and `distribution` both"),
        ({"distribution": "gaussian"}, "Name another game with `value=`"),
        ({"value": Copies}, "Pass an instance"),
        ({"baseline": 9, "rules": "x0 < 8"}, "baseline breaks the rule `x0 < 8`"),
        ({"players": GROUPS, "rules": xt.Rules.from_cnf([[5]])}, "has the literal 5"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(xt.InputError, match=message):
        xt.LogicSHAP(score, DATA, **options)


def test_a_baseline_has_no_ends_to_check():
    with pytest.raises(xt.InputError, match="nothing is sampled"):
        xt.LogicSHAP(score, DATA, baseline=0).check_ends(DATA[:1])


def test_a_chart_never_averages_a_regressors_different_outputs():
    data = DATA[:30, :2]
    box = xt.wrap(lambda x: x * [1, 1000], data, output="value")
    values = xt.LogicSHAP(box, data).explain(data[:3], target=[1, 0, 0])
    calibrated = xt.CalibratedExplainer(box, data, box.predict(data) + DATA[:30, 2:4], target=0)
    results = [
        values,
        xt.PAXp(box, data).explain(data[:3], target=[1, 0, 0]),
        calibrated.explain(data[:3], target=[1, 0, 0]),
    ]
    for result, kind in [*((result, None) for result in results), (values, "beeswarm")]:
        with pytest.raises(xt.InputError, match=r"result\[result.target == 0\]"):
            xt.plot(result, kind=kind)
    assert xt.plot(values[values.target == 0]).axes
    for output in ("logit", "multilabel_logit"):
        shap = xt.LogicSHAP(lambda x: x, data, output=output)
        assert xt.plot(shap.explain(data[:3], target=[1, 0, 0])).axes
