"""An explainer whose model has changed answers as a new explainer of that model does."""

import argparse
import copy
from types import SimpleNamespace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from sklearn import ensemble, linear_model, model_selection, neighbors, neural_network, tree
from torch import nn

import xai_torch as xt
from tests.explainers import assert_same
from tests.samples import Recorder, loans, on_raw_frame

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(120, 3)), columns=list("abc"))
FIRST, SECOND = 2 * X["a"], 8 * X["b"] - X["c"]
NOISY = SECOND + RANDOM.normal(size=120)

REGRESSORS = {
    "linear": linear_model.LinearRegression,
    "tree": lambda: tree.DecisionTreeRegressor(max_depth=3),
    "forest": lambda: ensemble.RandomForestRegressor(20, max_depth=2, random_state=0),
    "histogram": lambda: ensemble.HistGradientBoostingRegressor(max_iter=5),
    "search": lambda: model_selection.GridSearchCV(linear_model.Ridge(), {"alpha": [1]}, cv=2),
    "host": neighbors.KNeighborsRegressor,
    "xgboost": lambda: xgboost.XGBRegressor(n_estimators=3),
    "lightgbm": lambda: lightgbm.LGBMRegressor(n_estimators=3, verbose=-1),
}


def assert_explains(explainer, predict):
    result = explainer.explain(X[:4])
    np.testing.assert_allclose(result.predictions, predict(X[:4]), 1e-5, 1e-5)
    np.testing.assert_allclose(
        result.base_values + result.values.sum(1), predict(X[:4]), 1e-5, 1e-5
    )


@pytest.mark.parametrize("make", REGRESSORS.values(), ids=REGRESSORS)
def test_a_box_and_an_explainer_follow_a_refit(make):
    model = make().fit(X, FIRST)
    box, explainer = xt.wrap(model, X), xt.LogicSHAP(model, X)
    assert_explains(explainer, model.predict)
    model.fit(X, SECOND)
    assert_explains(explainer, model.predict)
    np.testing.assert_allclose(box.predict(X), model.predict(X), 1e-5, 1e-5)


def test_every_method_follows_a_refitted_pipeline_that_knows_other_levels(method):
    frame, y = loans(200)
    model = on_raw_frame(linear_model.LogisticRegression(), frame, y)
    explainer = method.build(model, frame, y)
    before = explainer.explain(frame[:2])
    more = pd.concat([frame, frame[:20].assign(housing="boat")])
    model.fit(more, np.where(more["debt"] > 0.5, "bad", "good"))
    after = explainer.explain(frame[:2])
    assert_same(after, method.build(model, frame, y).explain(frame[:2]))
    assert str(after) != str(before)


def edited_weights():
    model = linear_model.LinearRegression().fit(X, FIRST)
    return model, lambda: model.coef_.fill(3)


def edited_leaves():
    model = tree.DecisionTreeRegressor(max_depth=2).fit(X, FIRST)
    return model, lambda: np.negative(model.tree_.value, out=model.tree_.value)


def partial_fit():
    model = neural_network.MLPRegressor(
        hidden_layer_sizes=4, learning_rate_init=0.1, random_state=0
    )
    return model.partial_fit(X, FIRST), lambda: model.partial_fit(X, SECOND)


def warm_start():
    model = ensemble.RandomForestRegressor(20, max_depth=2, warm_start=True, random_state=0).fit(
        X, FIRST
    )
    return model, lambda: model.set_params(n_estimators=25).fit(X, SECOND)


def xgboost_loaded():
    model, other = (
        xgboost.XGBRegressor(n_estimators=3, base_score=0).fit(X, y) for y in (FIRST, SECOND)
    )
    return model, lambda: model.get_booster().load_model(other.get_booster().save_raw())


def lightgbm_updated():
    model = lightgbm.train(
        {"verbose": -1}, lightgbm.Dataset(X, FIRST), 2, keep_training_booster=True
    )
    return model, model.update


@pytest.mark.parametrize(
    "make",
    [edited_weights, edited_leaves, partial_fit, warm_start, xgboost_loaded, lightgbm_updated],
)
def test_a_change_in_place_is_followed(make):
    model, change = make()
    explainer, before = xt.LogicSHAP(model, X), model.predict(X)
    explainer.explain(X[:1])
    change()
    assert not np.allclose(model.predict(X), before)
    assert_explains(explainer, model.predict)


def test_a_bare_xgboost_booster_agrees_with_its_own_predict_as_it_grows():
    train, other = xgboost.DMatrix(X, FIRST), xgboost.DMatrix(X, -FIRST)
    booster = xgboost.train(
        {}, train, 20, evals=[(other, "other")], early_stopping_rounds=3, verbose_eval=False
    )
    assert booster.best_iteration + 1 < booster.num_boosted_rounds()
    explainer = xt.LogicSHAP(booster, X)
    for _ in range(2):
        assert_explains(explainer, lambda rows: booster.predict(xgboost.DMatrix(rows)))
        booster.update(train, booster.num_boosted_rounds())


class Service:
    def __init__(self, model):
        self.model = model

    def score(self, table):
        return self.model.predict(table)


def fitted(y):
    return linear_model.LinearRegression().fit(X, y)


def through(reach):
    def make():
        model = fitted(FIRST)
        return reach(model), lambda: model.fit(X, SECOND)

    return make


def through_a_dict(model):
    models = {"live": model}
    return lambda table: models["live"].predict(table)


def through_a_helper(model):
    def helper(table):
        return model.predict(table)

    return lambda table: 1.0 * helper(table)


def through_a_namespace(model):
    state = SimpleNamespace(model=model)
    return lambda table: state.model.predict(table)


def rebound_name():
    names = {"model": fitted(FIRST)}
    return eval("lambda table: model.predict(table)", names), lambda: names.update(
        model=fitted(SECOND)
    )


def own_weights(weights):
    def change():
        weights[:] = weights[[1, 0, 2]] * 4

    return lambda table: table.to_numpy() @ np.asarray(weights), change


FUNCTIONS = {
    "method": through(lambda model: model.predict),
    "closure": through(lambda model: lambda table: model.predict(table)),
    "dict": through(through_a_dict),
    "helper": through(through_a_helper),
    "namespace": through(through_a_namespace),
    "service": through(lambda model: Service(model).score),
    "rebound name": rebound_name,
    "array": lambda: own_weights(np.array([2.0, 0, 0])),
    "tensor": lambda: own_weights(torch.tensor([2.0, 0, 0])),
}


@pytest.mark.parametrize("make", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_calibrator_follows_what_a_function_refers_to(make):
    function, change = make()
    explainer = xt.CalibratedExplainer(function, X, NOISY, "regression")
    before = explainer.explain(X[:2]).prediction_interval.diff()
    change()
    after = explainer.explain(X[:2])
    assert_same(after, xt.CalibratedExplainer(function, X, NOISY, "regression").explain(X[:2]))
    assert (after.prediction_interval.diff() < before / 2).all()


def test_a_function_that_logs_its_calls_is_not_taken_to_have_changed():
    function = Recorder(lambda table: 8 * table["b"])
    explainer = xt.CalibratedExplainer(function, X, NOISY, "regression")
    for _ in range(3):
        function.tables = []
        explainer.explain(X[:1])
        # Calibrating again would send all of the calibration rows.
        assert function.tables
        assert not any(table.equals(X) for table in function.tables)


IMAGES = torch.from_numpy(RANDOM.normal(size=(120, 1, 2, 3))).float()
LABELS = (IMAGES.flatten(1)[:, 0] > 0).long()


def bottleneck():
    return xt.ConceptBottleneck(
        nn.Sequential(nn.Flatten(), nn.Linear(6, 3), nn.Tanh()), nn.Linear(3, 2), list("abc")
    )


def train(module, parameters):
    optimizer = torch.optim.SGD(parameters, 2.0)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(IMAGES), LABELS).backward()
        optimizer.step()


def test_every_method_follows_a_concept_model_s_encoder_and_head(method):
    model = bottleneck()
    explainer = method.build(model, IMAGES, LABELS, output="logit")
    explainer.explain(IMAGES[:2])
    train(model, model.parameters())
    fresh = method.build(copy.deepcopy(model), IMAGES, LABELS, output="logit")
    assert_same(explainer.explain(IMAGES[:2]), fresh.explain(IMAGES[:2]))


def test_a_table_of_concepts_serves_a_new_head_but_no_new_encoder():
    model = bottleneck()
    table = model.concept_table(IMAGES)
    explainer = xt.LogicSHAP(model, table)
    train(model, model.head.parameters())
    assert_same(explainer.explain(IMAGES[:2]), xt.LogicSHAP(model, IMAGES).explain(IMAGES[:2]))
    train(model, model.encoder.parameters())
    with pytest.raises(xt.InputError, match="encoder has changed"):
        explainer.explain(IMAGES[:2])


@pytest.mark.parametrize("name", ["linear", "host"])
def test_a_bundle_holds_the_present_fit(name, tmp_path):
    model = REGRESSORS[name]().fit(X, FIRST)
    explainer = xt.LogicSHAP(model, X)
    model.fit(X, SECOND)
    assert_explains(xt.load(xt.save(explainer, tmp_path), model), model.predict)


def test_a_loaded_explainer_follows_the_model_that_it_calls(tmp_path):
    model = neighbors.KNeighborsRegressor().fit(X, FIRST)
    loaded = xt.load(xt.save(xt.CalibratedExplainer(model, X, NOISY), tmp_path), model)
    model.fit(X, SECOND)
    assert_same(loaded.explain(X[:2]), xt.CalibratedExplainer(model, X, NOISY).explain(X[:2]))


def test_a_refit_on_other_columns_is_refused_with_the_cause():
    model = fitted(FIRST)
    explainer = xt.LogicSHAP(model, X)
    model.fit(X.assign(d=1.0), SECOND)
    with pytest.raises(xt.InputError, match=r"has changed.*'d'"):
        explainer.explain(X[:1])


OFFSET, STEP = 0.0, 0


class Stretching(nn.Module):
    stretch = 1.0

    @property
    def offset(self):
        return OFFSET

    def stretched(self, units):
        return units * self.stretch + self.offset

    def training_step(self):
        return STEP


class Tempered(Stretching):
    """Its answers rest on plain attributes of several kinds, and it keeps notes as it runs."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(6, 3), nn.LeakyReLU(0.1))
        self.last = nn.Linear(3, 2)
        self.temperature, self.mask, self.options = 1.0, np.ones(3, "f"), {"shift": 0.0}
        self.config = argparse.Namespace(head=SimpleNamespace(gain=1.0))
        self.bend, self.unlisted = torch.tanh, [nn.LeakyReLU(1.0)]
        self.sizes, self.calls = [], 0

    def forward(self, x):
        self.sizes.append(len(x))
        self.calls += 1
        self.kept = self.hidden(x)
        units = self.bend(self.kept * torch.tensor(self.mask, device=x.device))
        units = self.stretched(self.unlisted[0](units + self.options["shift"]))
        return self.last(units) * self.config.head.gain / self.temperature


EDITS = [
    lambda net: setattr(net, "temperature", 0.3),
    lambda net: setattr(net.hidden[2], "negative_slope", 0.9),
    lambda net: net.mask.put(0, -2),
    lambda net: net.options.update(shift=-0.5),
    lambda net: setattr(net.config.head, "gain", -2.0),
    lambda net: setattr(net, "bend", torch.relu),
    lambda net: setattr(net.unlisted[0], "negative_slope", -1.0),
    lambda net: setattr(Stretching, "stretch", -Stretching.stretch),
    lambda net: globals().update(OFFSET=0.5 - OFFSET),
]


def assert_follows_edits(net, box):
    def built(box):
        return xt.CalibratedExplainer(box, IMAGES, LABELS)

    explainer = built(box)
    for edit in EDITS:
        before = explainer.explain(IMAGES[:2]).model_prediction
        edit(net)
        expected = net(IMAGES).softmax(1).detach()
        np.testing.assert_allclose(box.predict_proba(IMAGES), expected, atol=1e-5)
        after = explainer.explain(IMAGES[:2])
        assert not after.model_prediction.equal(before)
        assert_same(after, built(box).explain(IMAGES[:2]))


@pytest.mark.parametrize("layer", [None, "hidden"])
def test_a_module_s_plain_attributes_are_followed(layer):
    net = Tempered()
    assert_follows_edits(net, xt.wrap(net, IMAGES, output="logit", layer=layer))


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_a_copy_on_another_device_follows_plain_attributes(is_wrapped_first, accelerator):
    net = Tempered()
    model = xt.wrap(net, IMAGES) if is_wrapped_first else net
    assert_follows_edits(net, xt.wrap(model, IMAGES, output="logit", device=accelerator))


@pytest.mark.parametrize("layer", [None, "hidden"])
def test_a_module_s_own_notes_its_flags_and_its_explainer_are_no_change(layer):
    net = Tempered()
    box = xt.wrap(net, IMAGES, output="logit", layer=layer)
    net.explainer = xt.CalibratedExplainer(box, IMAGES, LABELS)
    net.explainer.explain(IMAGES[:1])
    game = net.explainer._game
    net.eval()(IMAGES)
    globals().update(STEP=STEP + 1)
    net.explainer.explain(IMAGES[:1])
    assert net.explainer._game is game
