"""What `predict` returns is found out, and named rightly wherever a result is shown."""

import itertools
import json
import pickle
import warnings

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import torch
import xgboost
from scipy.special import expit, softmax
from sklearn import (
    cluster,
    ensemble,
    linear_model,
    multioutput,
    neighbors,
    neural_network,
    svm,
    tree,
)
from sklearn.base import BaseEstimator
from statsmodels.miscmodels.ordinal_model import OrderedModel

import xai_torch as xt

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(160, 3)), columns=list("abc"))
SCORE = (X.a + X.b / 2 + RANDOM.normal(size=160)).to_numpy()
TWO, THREE = (SCORE > 0) * 1, np.digitize(SCORE, [-0.6, 0.6])
NAMES = np.array(["low", "mid", "top"])
LABELS = (X > 0).to_numpy(int)
CATBOOST = {"iterations": 4, "depth": 2, "verbose": 0, "allow_writing_files": False}
LGBM = {"n_estimators": 6, "verbose": -1}


def assert_adds_up(model, expected, quantity, data=X, **options):
    result = xt.LogicSHAP(model, data, background=8, **options).explain(data[:3])
    np.testing.assert_allclose(result.base_values + result.values.sum(1), expected[:3], atol=1e-5)
    assert f"Contributions to {quantity}, from" in str(result[0])


def logistic_loss(y, margins):
    if margins.ndim == 1:
        return expit(margins) - y, expit(margins) * expit(-margins)
    shares = softmax(margins, 1)
    return shares - np.eye(3)[y.astype(int)], shares * (1 - shares)


@pytest.mark.parametrize("y", [TWO, THREE], ids=["two", "three"])
@pytest.mark.parametrize("linear", [False, True], ids=["converted", "on the host"])
def test_a_custom_loss_gives_margins(y, linear):
    model = lightgbm.LGBMClassifier(objective=logistic_loss, linear_tree=linear, **LGBM)
    margins = model.fit(X, NAMES[y]).predict(X, raw_score=True)
    margins = np.c_[-margins, margins] if margins.ndim == 1 else margins
    box = xt.wrap(model, X)
    assert box.on_host == linear
    np.testing.assert_array_equal(box.predict(X), NAMES[margins.argmax(1)])
    assert_adds_up(box, margins[:, 1], "the margin of mid", target="mid")


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_a_bare_booster_with_a_custom_loss_gives_what_the_user_says(library):
    def loss(margins, data):
        return logistic_loss(data.get_label(), margins)

    if library == "lightgbm":
        booster = lightgbm.train({"objective": loss, "verbose": -1}, lightgbm.Dataset(X, TWO), 4)
        margins = booster.predict(X)
        assert_adds_up(booster, margins, "the raw score")
    else:
        booster = xgboost.train({}, xgboost.DMatrix(X, TWO), 4, obj=loss)
        margins = booster.predict(xgboost.DMatrix(X))
    box = xt.wrap(booster, X, output="logit", classes=["no", "yes"])
    assert not box.on_host
    np.testing.assert_allclose(box.predict_proba(X)[:, 1], expit(margins), atol=1e-6)
    if library == "xgboost":
        booster.update(xgboost.DMatrix(X, TWO), 4, fobj=loss)
        margins = booster.predict(xgboost.DMatrix(X))
        np.testing.assert_allclose(box.predict_proba(X)[:, 1], expit(margins), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "method", "quantity"),
    [
        (xgboost.XGBRanker(n_estimators=3), "predict", "the ranking score"),
        (lightgbm.LGBMRanker(**LGBM), "predict", "the ranking score"),
        (
            xgboost.XGBRegressor(n_estimators=3, objective="survival:cox"),
            "predict",
            "the hazard ratio",
        ),
        (
            catboost.CatBoostRegressor(loss_function="Cox", **CATBOOST),
            "predict",
            "the log hazard ratio",
        ),
        (lightgbm.LGBMRegressor(**LGBM), "predict", "the prediction"),
        (neighbors.KernelDensity(), "score_samples", "the log-density"),
        (svm.OneClassSVM(), "decision_function", "the anomaly score (higher means inlier)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_score_has_its_own_name(model, method, quantity):
    groups = {"group": [40] * 4} if "rank" in quantity else {}
    assert_adds_up(model.fit(X, THREE + 1, **groups), getattr(model, method)(X), quantity)


def test_an_outlier_is_called_one_in_results_and_the_report(tmp_path):
    model, rows = svm.OneClassSVM(nu=0.2).fit(X), X[:1] * 0 + [6, 0, 0]
    labelled = X[:80], np.where(X[:80].abs().max(axis=1) > 1.5, -1, 1)
    report = xt.explain(
        model,
        X,
        rows=rows,
        target="outlier",
        methods=["shapley", "reasons", "calibration"],
        calibration=labelled,
        check_labels=False,
    )
    np.testing.assert_allclose(report.shapley.predictions, -model.decision_function(rows))
    assert report.reasons.predicted_class.tolist() == [-1]
    name = "the anomaly score (higher means outlier)"
    assert 'gives "outlier"' in str(report.reasons)
    assert 'Would be "inlier"' in str(report.contrast)
    assert f"Decision: outlier.  For the model, {name} is" in str(report[0])
    assert "calibrated P(outlier)" in str(report[0])
    assert "an outlier detector" in str(report)
    assert name in str(pickle.loads(pickle.dumps(report.shapley)))
    assert name in xt.plot(report.shapley[0]).axes[0].get_xlabel().replace("\n", " ")
    page = report.save(tmp_path).read_text()
    assert name in page
    assert "log-odds" not in page + str(report)
    record = json.loads((tmp_path / "results.json").read_text())
    assert record["rows"][0]["quantity"] == record["shapley"][0]["quantity"] == name


def test_a_class_with_an_infinite_logit_is_explained_by_its_probability():
    model = catboost.CatBoostClassifier(loss_function="MultiClass", classes_count=4, **CATBOOST)
    with warnings.catch_warnings(action="ignore"):
        box = xt.wrap(model.fit(X, TWO), X)
    np.testing.assert_allclose(box.predict_proba(X), model.predict_proba(X), atol=1e-9)


def test_a_cluster_is_called_one():
    model = cluster.KMeans(3, n_init=1, random_state=0).fit(X)
    assert_adds_up(model, model.predict(X) == 2, "the indicator of cluster 2", target=2)
    assert f'gives "cluster {model.labels_[0]}"' in str(xt.PAXp(model, X).explain(X[:1]))


@pytest.mark.parametrize("y", [THREE, THREE + 3 * (X.c > 1)], ids=["three", "six"])
def test_the_margins_of_pairs_of_classes_become_those_of_classes(y):
    model = svm.SVC(decision_function_shape="ovo").fit(X, y)
    expected = svm.SVC(decision_function_shape="ovr").fit(X, y).decision_function(X)
    assert_adds_up(model, expected[:, 1], "the margin of 1", target=1)


def test_only_calibration_makes_a_probability_of_a_margin():
    model = svm.LinearSVC().fit(X, TWO)
    squashed = expit(model.decision_function(X))
    assert_adds_up(model, squashed, "the sigmoid of the margin of 1", scale="probability")
    with pytest.raises(xt.InputError, match="margins and no probabilities"):
        xt.wrap(model, X).predict_proba(X)


WITHOUT_PROBABILITIES = {
    "the margin of 1": lambda: svm.LinearSVC().fit(X, TWO),
    "the indicator of 1": lambda: ensemble.VotingClassifier([("svm", svm.LinearSVC())]).fit(X, TWO),
}


@pytest.mark.parametrize("quantity", WITHOUT_PROBABILITIES)
def test_only_a_calibrated_number_is_called_a_probability(quantity, tmp_path):
    model = WITHOUT_PROBABILITIES[quantity]()
    methods = ["shapley", "calibration"]
    report = xt.explain(model, X, rows=X[:1], calibration=(X, TWO), methods=methods)
    assert f"{quantity} is" in str(report) and "calibrated P(1)" in str(report)
    assert "P(" not in str(report).replace("calibrated P(", "")
    reliability = xt.CalibratedExplainer(model, X, TWO).reliability()
    assert reliability.error_before is None and set(reliability.to_frame().stage) == {"after"}
    loaded = xt.load(xt.save(xt.LogicSHAP(model, X, background=4), tmp_path), model)
    assert quantity in str(loaded.explain(X[:1]))


@pytest.mark.parametrize(
    "model",
    [
        ensemble.RandomForestClassifier(4, random_state=0),
        xgboost.XGBClassifier(n_estimators=3),
        neural_network.MLPClassifier(4, solver="lbfgs", tol=1, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_several_labels_a_row_stay_on_the_fast_path(model):
    box = xt.wrap(model.fit(X, LABELS), X)
    stated = model.predict_proba(X)
    stated = stated[1][:, 1] if isinstance(stated, list) else stated[:, 1]
    assert not box.on_host
    assert_adds_up(box, stated, "P(label 1)", target=1, scale="probability")
    decided = ["label 1" if one else "not label 1" for one in model.predict(X[:2])[:, 1]]
    for reason, name in zip(xt.PAXp(box, X, target=1).explain(X[:2]), decided, strict=True):
        assert f'gives "{name}"' in str(reason)


@pytest.mark.parametrize(
    "model",
    [
        tree.DecisionTreeClassifier(max_depth=4, random_state=0),
        ensemble.RandomForestClassifier(3, max_depth=3, random_state=0),
        xgboost.XGBClassifier(n_estimators=3, max_depth=2),
        linear_model.RidgeClassifier(),
        pytest.param(
            catboost.CatBoostClassifier(loss_function="MultiLogloss", **CATBOOST),
            marks=pytest.mark.long,
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_the_exact_algorithms_read_the_label_that_is_asked_for(model, tmp_path):
    grid = (X * 1.5).round().clip(-2, 2)
    box = xt.wrap(model.fit(grid, (grid + grid.to_numpy()[:, [1, 2, 0]] > 0).astype(int)), grid)
    shapley = xt.LogicSHAP(box, grid, background=grid[:9], target=0)
    xt.save(shapley, tmp_path / "bundle")
    for label in (1, 2):
        as_function = xt.LogicSHAP(
            lambda table, j=label: box(box.schema.encode(table))[:, j], grid, background=grid[:9]
        )
        for explainer in (shapley, xt.load(tmp_path / "bundle")):
            found = explainer.explain(grid[:3], target=label).values
            np.testing.assert_allclose(found, as_function.explain(grid[:3]).values, atol=1e-9)
        every = pd.DataFrame(
            itertools.product(range(-2, 3), repeat=3), columns=list(X), dtype=float
        )
        decided = model.predict(every)[:, label]
        reasons = xt.PAXp(box, grid, delta=1, target=label).explain(every[::9])
        assert not reasons.mask.all()
        for row, mask in zip(every.index[::9], reasons.mask.numpy(), strict=True):
            is_alike = (every.loc[:, mask] == every.loc[row, mask]).all(axis=1)
            assert (decided[is_alike] == decided[row]).all()


def test_a_label_that_never_occurs_has_no_probability():
    model = ensemble.RandomForestClassifier(3, random_state=0).fit(X, LABELS * [1, 0, 1])
    probabilities = xt.wrap(model, X).predict_proba(X)
    np.testing.assert_array_equal(probabilities[:, 1], 0)
    np.testing.assert_allclose(probabilities[:, 2], model.predict_proba(X)[2][:, 1])


def test_several_outputs_of_several_classes_have_a_label_for_each_pair():
    model = multioutput.MultiOutputClassifier(linear_model.LogisticRegression())
    model.fit(X, np.c_[NAMES[TWO], NAMES[THREE]])
    target = "output 1 = top"
    assert_adds_up(model, model.predict_proba(X)[1][:, 2], f"P({target})", target=target)
    np.testing.assert_array_equal(xt.wrap(model, X).predict(X), model.predict(X))


def test_one_of_several_regression_outputs_is_named_in_the_report():
    model = linear_model.Ridge().fit(X, np.c_[SCORE, X.c])
    report = xt.explain(model, X, rows=X[:1], target=1, methods=["shapley"])
    assert str(report[0]).startswith(f"Output 1: {model.predict(X[:1])[0, 1]:.4g}")


FRAME = X.assign(
    zone=np.tile([10, 25, 70, 25], 40),
    town=np.tile(list("uvwxy"), 32),
    two=TWO,
    three=THREE * 10,
    word=NAMES[THREE],
    answer=np.where(TWO, "yes", "no"),
    score=SCORE,
)
WITH_ONES = sm.add_constant(X)
BINOMIAL = sm.families.Binomial()
STATSMODELS = {
    "Logit": (lambda: sm.Logit(TWO, WITH_ONES), [0, 1]),
    "Probit of an array": (lambda: sm.Probit(TWO, WITH_ONES.to_numpy()), [0, 1]),
    "binomial GLM": (lambda: sm.GLM(TWO, WITH_ONES, BINOMIAL), [0, 1]),
    "binomial GLM of shares": (lambda: sm.GLM(expit(SCORE), WITH_ONES, BINOMIAL), None),
    "Poisson GLM": (lambda: sm.GLM(THREE, WITH_ONES, sm.families.Poisson()), None),
    "MNLogit": (lambda: sm.MNLogit(FRAME.word, WITH_ONES), list(NAMES)),
    "OLS of 0s and 1s": (lambda: sm.OLS(TWO, WITH_ONES), None),
    "ordered": (lambda: OrderedModel(FRAME.three, X), [0, 10, 20]),
    "logit formula": (lambda: smf.logit("two ~ a * b + town + C(zone)", FRAME), [0, 1]),
    # statsmodels predicts the first level of a text.
    "GLM of a text": (lambda: smf.glm("answer ~ a + b", FRAME, family=BINOMIAL), ["yes", "no"]),
    "mnlogit formula": (lambda: smf.mnlogit("three ~ a + np.exp(c)", FRAME), [0, 10, 20]),
    "ols formula": (lambda: smf.ols("score ~ I(a ** 2) + town", FRAME), None),
}


@pytest.mark.parametrize("name", STATSMODELS)
@pytest.mark.filterwarnings("ignore")
def test_statsmodels_gives_probabilities_where_its_model_has_classes(name):
    make, classes = STATSMODELS[name]
    results = make().fit(disp=0)
    table = FRAME.assign(const=1.0).iloc[:, ::-1]
    own = table if hasattr(results.model, "formula") else results.model.data.orig_exog
    table = own if "array" in name else table
    expected = np.asarray(results.predict(own))
    box = xt.wrap(results, table)
    assert not {"two", "three", "word", "answer", "score"} & set(box.schema.names)
    if classes is None:
        assert_adds_up(box, expected, "the prediction", table)
    else:
        assert box.classes.tolist() == classes
        last = expected.reshape(len(X), -1)[:, -1]
        assert_adds_up(box, last, f"P({classes[-1]})", table, target=classes[-1])


@pytest.mark.parametrize("name", ["Logit", "MNLogit", "GLM of a text"])
def test_statsmodels_keeps_its_columns_and_classes_without_its_data(name):
    results = STATSMODELS[name][0]().fit(disp=0)
    table = FRAME.assign(const=1.0).iloc[:, ::-1]
    before = xt.wrap(results, table)
    expected = before.predict_proba(table)
    results.remove_data()
    after = xt.wrap(results, table)
    assert after.classes.tolist() == before.classes.tolist()
    np.testing.assert_allclose(after.predict_proba(table), expected)


@pytest.mark.long
def test_a_formula_s_categories_take_no_value_in_between():
    results = STATSMODELS["logit formula"][0]().fit(disp=0)
    contrast = xt.PAXp(results, FRAME).contrast(FRAME[:2])
    assert set(contrast.counterfactuals.zone) <= {10, 25, 70}


def test_a_cox_model_gives_its_log_hazard_ratio():
    results = sm.PHReg(np.exp(SCORE), X).fit()
    assert_adds_up(results, X.to_numpy() @ results.params, "the log hazard ratio")


def sigmoid(x):
    return expit(x)


class KerasLike:
    def __init__(self, activation, width):
        self.activation, self.width, self.layers = activation, width, [self]

    def predict(self, x, batch_size=None, verbose="auto"):
        assert verbose == 0
        return self.activation(np.asarray(x).reshape(len(x), -1)[:, : self.width])


@pytest.mark.parametrize(
    ("activation", "width", "output"),
    [
        (sigmoid, 1, "probability"),
        (sigmoid, 3, "multilabel"),
        (lambda x: softmax(x, 1), 3, "probability"),
        (lambda x: x, 1, "value"),
    ],
)
@pytest.mark.parametrize("table", [X, X.to_numpy()[:, :, None]], ids=["frame", "windows"])
def test_a_keras_model_is_read_by_its_last_layer_and_its_numbers(activation, width, output, table):
    model = KerasLike(activation, width)
    box = xt.wrap(model, table)
    assert box.output == output
    box.outputs.require_known_kind()
    np.testing.assert_allclose(box(box.schema.encode(table)), model.predict(table, verbose=0))


class Share:
    def predict(self, table):
        return expit(table["a"])


class EstimatedShare(Share, BaseEstimator):
    def fit(self):
        return self

    def __sklearn_is_fitted__(self):
        return True


@pytest.mark.parametrize("model", [Share(), EstimatedShare()], ids=["object", "estimator"])
def test_one_number_between_0_and_1_is_asked_about(model):
    with pytest.raises(xt.InputError, match="output='probability'"):
        xt.explain(model, X)
    box = xt.wrap(model, X, output="probability")
    np.testing.assert_allclose(box.predict_proba(X)[:, 1], model.predict(X))


class Arrays:
    def predict(self, x):
        return x.astype(float).sum(1)


def test_an_object_that_takes_no_tensor_gets_an_array():
    rows = torch.tensor(X.to_numpy())
    np.testing.assert_allclose(xt.wrap(Arrays(), rows).predict(rows), rows.sum(1))


class Words:
    """One class is so rare that no probe row has it."""

    def predict(self, table):
        return np.array(["tall", "short", "giant"])[self._scores(table).argmax(1)]

    def _scores(self, table):
        return np.c_[table["a"], -table["a"], table["b"] - 50]


class ScoredWords(Words):
    def predict_proba(self, table):
        return softmax(self._scores(table), 1)


@pytest.mark.parametrize("model", [Words(), ScoredWords()], ids=["labels", "probabilities"])
def test_classes_that_a_model_does_not_state_are_found(model):
    table = pd.concat([X] * 4, ignore_index=True)
    table.loc[1, "b"] = 99.0
    box = xt.wrap(model, table)
    np.testing.assert_array_equal(box.predict(table), model.predict(table))
    if isinstance(model, ScoredWords):
        assert box.classes.tolist() == ["tall", "short", "giant"]
        np.testing.assert_allclose(box.predict_proba(table), model.predict_proba(table))


@pytest.mark.long
@pytest.mark.parametrize(
    ("make", "target"),
    [
        (lambda: svm.OneClassSVM().fit(X), None),
        (lambda: neighbors.KernelDensity().fit(X), None),
        (lambda: neighbors.KNeighborsClassifier().fit(X, LABELS), 1),
        (lambda: sm.Logit(TWO, X).fit(disp=0), None),
        (ScoredWords, None),
    ],
    ids=["outliers", "density", "labels", "statsmodels", "found classes"],
)
def test_a_bundle_keeps_what_was_found(make, target, tmp_path):
    model = make()
    explainer = xt.LogicSHAP(model, X, background=4, target=target)
    xt.save(explainer, tmp_path / "bundle")
    loaded = xt.load(tmp_path / "bundle", model=model)
    assert str(loaded.explain(X[:2])) == str(explainer.explain(X[:2]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: cluster.DBSCAN().fit(X), "no answer for a new row"),
        (lambda: neighbors.LocalOutlierFactor().fit(X), "novelty=True"),
        (lambda: cluster.FeatureAgglomeration().fit(X), "`model.transform`"),
        (lambda: sm.Logit(TWO, X), r"what its `fit\(\)` returns"),
        (lambda: sm.Logit(TWO, WITH_ONES).fit(disp=0), "table lacks: 'const'"),
        (lambda: svm.SVC, "is a class"),
    ],
)
def test_what_cannot_predict_is_refused_with_the_way_out(model, message):
    with pytest.raises(xt.InputError, match=message):
        xt.wrap(model(), X)
