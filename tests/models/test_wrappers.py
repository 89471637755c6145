"""Calibrated, voting and target-transformed models against scikit-learn's own answers."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost as xgb
from catboost import CatBoostClassifier
from sklearn import ensemble, linear_model, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.models.libraries import assert_same_as_library, edgy_rows, mixed_table
from tests.oracles.shapley import marginal_values, under_rules

pytestmark = pytest.mark.filterwarnings(
    "error:.*runs on the host", "ignore::sklearn.exceptions.ConvergenceWarning"
)
long = pytest.mark.long

X = np.random.default_rng(0).normal(size=(300, 3))
SCORE = X[:, 0] + X[:, 1] * X[:, 2] + np.random.default_rng(1).normal(size=300) / 2
TWO, THREE, AMOUNT = (SCORE > 0) * 1, np.digitize(SCORE, [-0.5, 0.5]), np.exp(SCORE / 2)
MEMBERS = {
    "forest": lambda: ensemble.RandomForestClassifier(5, max_depth=4, random_state=0),
    "booster": lambda: ensemble.GradientBoostingClassifier(n_estimators=8, random_state=0),
    "margins": LinearSVC,
    "xgboost": lambda: xgb.XGBClassifier(n_estimators=30),
    "lightgbm": lambda: lgb.LGBMClassifier(n_estimators=8, verbose=-1),
    "catboost": lambda: CatBoostClassifier(8, verbose=0, allow_writing_files=False),
    "tree": lambda: DecisionTreeClassifier(max_depth=4, random_state=0),
    "huber": lambda: linear_model.SGDClassifier("modified_huber", random_state=0),
    "bayes": GaussianNB,
    "net": lambda: MLPClassifier(4, max_iter=20, random_state=0),
}


def trees():
    return ensemble.GradientBoostingRegressor(n_estimators=8, random_state=0)


def vote(*names, **options):
    members = [(name, MEMBERS[name]()) for name in names]
    return ensemble.VotingClassifier(members, voting="soft", **options)


def assert_converted(model, table=X, tolerance=1e-9):
    box = xt.wrap(model, table)
    assert_same_as_library(box, model, edgy_rows(box, table, 300), tolerance)
    return box


@pytest.mark.parametrize(
    ("member", "method", "classes", "is_ensemble"),
    [
        pytest.param(*case, marks=[] if i % 23 == 0 and i < 72 else long)
        for i, case in enumerate(
            (member, method, classes, is_ensemble)
            for member in MEMBERS
            for method in ("sigmoid", "isotonic", "temperature")
            for classes, is_ensemble in ((2, False), (3, True), (2, True))
        )
    ],
)
def test_calibrated(member, method, classes, is_ensemble):
    model = CalibratedClassifierCV(MEMBERS[member](), method=method, cv=2, ensemble=is_ensemble)
    model.fit(X, TWO if classes == 2 else THREE)
    box = xt.wrap(model, X)
    rows = edgy_rows(box, X, 300)
    theirs = model.predict_proba(rows)
    assert not box.on_host and box.output == "probability"
    # XGBoost rounds to float32, and a calibration may be steep.
    tolerance = 1e-3 if member == "xgboost" else 1e-9
    np.testing.assert_allclose(box.predict_proba(rows), theirs, 0, tolerance)
    is_clear = np.diff(np.sort(theirs))[:, -1] > 2 * tolerance
    assert (box.predict(rows) == model.predict(rows))[is_clear].all()


def target(regressor=None, **options):
    regressor = trees() if regressor is None else regressor
    return TransformedTargetRegressor(regressor, check_inverse=False, **options)


TRANSFORMERS = [
    preprocessing.StandardScaler(),
    preprocessing.PowerTransformer(),
    preprocessing.PowerTransformer("box-cox"),
    preprocessing.QuantileTransformer(n_quantiles=50, output_distribution="normal"),
    preprocessing.QuantileTransformer(n_quantiles=50),
    make_pipeline(preprocessing.FunctionTransformer(np.log, np.exp), preprocessing.MinMaxScaler()),
]


@pytest.mark.parametrize(
    "model",
    [
        target(func=np.log1p, inverse_func=np.expm1),
        target(linear_model.Ridge(), func=np.log10, inverse_func=lambda y: 10**y),
        *(
            pytest.param(model, marks=long)
            for model in [
                target(),
                target(func=np.sqrt, inverse_func=np.square),
                target(func=lambda y: 1 - y / 1000, inverse_func=lambda y: (1 - y) * 1000),
                *(target(transformer=transformer) for transformer in TRANSFORMERS),
            ]
        ),
    ],
)
def test_transformed_target(model):
    assert_converted(model.fit(X, AMOUNT), tolerance=1e-7)


@long
@pytest.mark.parametrize("regressor", [linear_model.Ridge(), ensemble.RandomForestRegressor(3)])
def test_several_transformed_targets(regressor):
    model = target(regressor, transformer=preprocessing.StandardScaler())
    assert_converted(model.fit(X, np.column_stack([AMOUNT, 100 * SCORE])))


def test_wrappers_nest_and_have_steps_of_their_own():
    frame, score = mixed_table(0)
    frame = frame[["huge", "tiny", "town", "zone"]]

    def steps(encoder):
        numbers = make_pipeline(SimpleImputer(), preprocessing.StandardScaler())
        return make_column_transformer((encoder, ["town", "zone"]), (numbers, ["tiny", "huge"]))

    linear = make_pipeline(steps(preprocessing.OneHotEncoder(handle_unknown="ignore")), LinearSVC())
    members = [
        ("linear", CalibratedClassifierCV(linear, cv=2)),
        ("unused", "drop"),
        ("forest", make_pipeline(steps(preprocessing.OrdinalEncoder()), MEMBERS["forest"]())),
    ]
    voting = ensemble.VotingClassifier(members, voting="soft", weights=[1, 5, 2])
    model = FixedThresholdClassifier(voting, threshold=0.3).fit(frame, score > 0)
    box = assert_converted(model, frame)
    assert box.cutoff == 0.3
    # One member takes any level, and the other does not.
    with pytest.raises(xt.InputError, match="elsewhere"):
        box.predict(frame[:1].assign(town="elsewhere"))


@long
def test_calibrated_catboost_with_levels_that_the_data_lacks():
    frame, score = mixed_table(0)
    frame = frame.fillna({"town": "none"})
    booster = CatBoostClassifier(20, cat_features=("town", "zone"), max_ctr_complexity=3)
    booster.set_params(verbose=0, allow_writing_files=False)
    model = CalibratedClassifierCV(booster, cv=3).fit(frame, score > 0)
    assert_same_as_library(xt.wrap(model, frame[frame["town"] < "c"]), model, frame, 1e-9)


SUMS = {
    "forests": (vote("forest", "tree", weights=[2, 1]), TWO),
    "regressors": (
        ensemble.VotingRegressor([("a", trees()), ("b", ensemble.ExtraTreesRegressor(3))]),
        SCORE,
    ),
    "scaled": (target(transformer=preprocessing.RobustScaler()), AMOUNT),
}
CURVES = {
    "logarithm": (target(func=np.log, inverse_func=np.exp), AMOUNT),
    "calibrated": (CalibratedClassifierCV(MEMBERS["forest"](), cv=2, ensemble=False), TWO),
    "mixed": (vote("forest", "booster", "bayes"), THREE),
}


@pytest.mark.parametrize(
    "name",
    ["forests", *(pytest.param(name, marks=long) for name in [*SUMS, *CURVES][1:])],
)
def test_values_are_read_from_the_trees_only_where_they_add_up(name):
    model, y = (SUMS | CURVES)[name]
    model.fit(X, y)
    is_classifier = hasattr(model, "classes_")
    function = (lambda rows: model.predict_proba(rows)[:, 1]) if is_classifier else model.predict
    result = xt.LogicSHAP(model, X[:30], target=1 if is_classifier else None).explain(X[40:41])
    expected = under_rules(marginal_values(function, X[40], X[:30]), 3)[0]
    np.testing.assert_allclose(result.values[0], expected, atol=1e-9)
    assert ("read from the trees" in " ".join(result.notes)) == (name in SUMS)


@long
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
@pytest.mark.parametrize("member", ["forest", "booster", "margins", "tree"])
def test_proofs_hold_through_a_calibration_and_a_threshold(member, method):
    table = np.round(X)
    frozen = FrozenEstimator(MEMBERS[member]().fit(table[:150], TWO[:150]))
    calibrated = CalibratedClassifierCV(frozen, method=method).fit(table[150:], TWO[150:])
    model = FixedThresholdClassifier(FrozenEstimator(calibrated), threshold=0.6).fit(table, TWO)
    reasons = xt.PAXp(model, table, delta=1).explain(table[:20])
    axes = [np.arange(column.min(), column.max() + 1) for column in table.T]
    everything = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
    for row, mask in zip(table, reasons.mask.numpy(), strict=False):
        assert len(set(model.predict(np.where(mask, row, everything)))) == 1
        for j in np.flatnonzero(mask):
            fewer = mask & (np.arange(3) != j)
            assert len(set(model.predict(np.where(fewer, row, everything)))) == 2


def test_an_average_of_curves_gets_no_proof():
    model = CalibratedClassifierCV(MEMBERS["booster"](), cv=2).fit(X, TWO)
    with pytest.raises(xt.InputError, match="Proofs"):
        xt.PAXp(model, X, delta=1).explain(X[:1])


@pytest.mark.parametrize(
    "model",
    [
        CalibratedClassifierCV(vote("forest", "bayes"), method="isotonic", cv=2),
        pytest.param(CalibratedClassifierCV(LinearSVC(), cv=2, ensemble=False), marks=long),
        pytest.param(TunedThresholdClassifierCV(vote("forest", "tree"), cv=2), marks=long),
    ],
)
def test_a_bundle_holds_the_whole_model(model, tmp_path, device):
    explainer = xt.LogicSHAP(model.fit(X, TWO), X[:20])
    xt.save(explainer, tmp_path / "bundle")
    loaded = xt.load(tmp_path / "bundle", device=device).explain(X[:3])
    torch.testing.assert_close(loaded.values.cpu(), explainer.explain(X[:3]).values)


@long
def test_gradients_pass_through_calibrated_linear_models():
    model = CalibratedClassifierCV(LinearSVC(), cv=2).fit(X, TWO)
    assert xt.IntegratedGradients(model, X).explain(X[:3]).residual.abs().max() < 1e-3


@pytest.mark.parametrize(
    ("model", "y", "cause"),
    [
        (vote("tree", "bayes").set_params(voting="hard"), TWO, "VotingClassifier has no"),
        (CalibratedClassifierCV(KNeighborsClassifier(), cv=2), TWO, "KNeighborsClassifier has no"),
        # It is an exponential on all the rows of the data, but not on every mixture of them.
        (target(func=np.log, inverse_func=lambda y: np.exp(y).clip(max=15)), AMOUNT, "inverse"),
    ],
)
def test_what_stays_on_the_host_says_why(model, y, cause):
    box = xt.wrap(model.fit(pd.DataFrame(X), y), pd.DataFrame(X))
    assert box.on_host and cause in box.notes[-1]
