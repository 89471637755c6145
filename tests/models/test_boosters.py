from dataclasses import replace

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from scipy.special import expit

import xai_torch as xt
from tests.models.libraries import assert_same_as_library, edgy_rows, mixed_table
from xai_torch.models.lowering import tree_readers

pytestmark = pytest.mark.filterwarnings("error:.*runs on the host")

FRAME, SCORE = mixed_table(0)
FRAME = FRAME.astype({"town": "category", "zone": "category"})
NUMBERS = FRAME.iloc[:, :4].to_numpy()
TARGETS = {
    "two": (SCORE > 0) * 1,
    "three": np.digitize(SCORE, [-1, 1]),
    "value": SCORE,
    "positive": np.exp(SCORE / 3),
    "share": expit(SCORE),
    "targets": np.column_stack([SCORE, 5 + SCORE**2]),
}
XGBOOST = [
    ("two", {}),
    ("two", {"base_score": 0.2, "missing": -999}),
    ("two", {"missing": 0}),
    ("two", {"objective": "binary:hinge"}),
    ("two", {"booster": "dart", "rate_drop": 0.5}),
    ("two", {"max_cat_to_onehot": 20}),
    ("three", {}),
    ("three", {"objective": "multi:softmax"}),
    ("three", {"num_parallel_tree": 3, "subsample": 0.7}),
    ("three", {"multi_strategy": "multi_output_tree"}),
    *(
        ("value", {"objective": f"reg:{name}"})
        for name in ("squarederror", "absoluteerror", "pseudohubererror")
    ),
    ("value", {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.8]}),
    ("value", {"grow_policy": "lossguide", "max_leaves": 9, "gamma": 3}),
    *(
        ("positive", {"objective": name})
        for name in ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox")
    ),
    ("positive", {"objective": "reg:squaredlogerror"}),
    ("share", {"objective": "reg:logistic"}),
    ("targets", {}),
    ("targets", {"multi_strategy": "multi_output_tree"}),
]
LIGHTGBM = [
    ("two", {}),
    ("two", {"zero_as_missing": True}),
    ("two", {"use_missing": False}),
    ("two", {"sigmoid": 2.5}),
    ("two", {"objective": "cross_entropy"}),
    ("two", {"boosting_type": "dart"}),
    ("two", {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}),
    ("three", {}),
    ("three", {"objective": "multiclassova", "sigmoid": 0.5}),
    ("three", {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}),
    *(("value", {"objective": name}) for name in ("l2", "l1", "huber", "fair", "quantile", "mape")),
    ("value", {"reg_sqrt": True}),
    ("value", {"zero_as_missing": True}),
    ("value", {"min_child_samples": 1000}),
    *(("positive", {"objective": name}) for name in ("poisson", "gamma", "tweedie")),
    *(("share", {"objective": name}) for name in ("cross_entropy", "cross_entropy_lambda")),
]


def xgboost(target, **options):
    kind = xgb.XGBClassifier if target in ("two", "three") else xgb.XGBRegressor
    return kind(
        **{"n_estimators": 6, "max_depth": 4, "enable_categorical": True, "n_jobs": 1, **options}
    )


def lightgbm(target, **options):
    kind = lgb.LGBMClassifier if target in ("two", "three") else lgb.LGBMRegressor
    small = {"n_estimators": 6, "min_child_samples": 5, "min_data_per_group": 5, "cat_smooth": 1}
    return kind(**{**small, "verbose": -1, "n_jobs": 1, **options})


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("table", [FRAME, NUMBERS], ids=["frame", "array"])
@pytest.mark.parametrize(
    ("make", "target", "options"),
    [*((xgboost, *case) for case in XGBOOST), *((lightgbm, *case) for case in LIGHTGBM)],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_wrapper_and_its_booster_equal_their_library(make, target, options, table):
    if "multi_strategy" in options and table is FRAME:
        table = FRAME.iloc[:, :4]
    model = make(target, **options).fit(table, TARGETS[target])
    box, tolerance = xt.wrap(model, table), 3e-6 if make is xgboost else 1e-12
    rows = edgy_rows(box, table, 1500)
    assert_same_as_library(box, model, rows, tolerance)
    # A bare booster does not store the wrapper's `missing`, nor that cross-entropy was used to
    # classify.
    if "missing" not in options and (target, options.get("objective")) != ("two", "cross_entropy"):
        bare = xt.wrap(model.get_booster() if make is xgboost else model.booster_, table)
        assert_same_as_library(bare, model, rows, tolerance)


def test_raw_logits_keep_the_wrapper_s_decisions():
    model = xgboost("two", objective="binary:logitraw").fit(FRAME, TARGETS["two"])
    box = xt.wrap(model, FRAME)
    np.testing.assert_array_equal(box.predict(FRAME), model.predict(FRAME))
    margins = model.predict(FRAME, output_margin=True)
    np.testing.assert_allclose(
        xt.wrap(model.get_booster(), FRAME).predict_proba(FRAME)[:, 1], expit(margins), 1e-5
    )


def test_rankers_give_their_scores():
    for model in (xgb.XGBRanker(n_estimators=3), lgb.LGBMRanker(n_estimators=3, verbose=-1)):
        model.fit(FRAME.iloc[:, :4], TARGETS["three"], group=[100] * 4)
        assert_same_as_library(xt.wrap(model, FRAME), model, FRAME.iloc[:, :4], 3e-6)


@pytest.mark.filterwarnings("ignore:.*eval_set")
@pytest.mark.parametrize("target", ["two", "three", "value"])
def test_early_stopping_keeps_the_best_rounds(target):
    y, many = (
        TARGETS[target],
        {"n_estimators": 200, "learning_rate": 0.9, "early_stopping_rounds": 5},
    )
    first, second = (
        make(target, **many).fit(FRAME[:200], y[:200], eval_set=[(FRAME[200:], y[200:])])
        for make in (xgboost, lightgbm)
    )
    assert first.best_iteration + 1 < first.get_booster().num_boosted_rounds()
    for model, given in ((first, first), (second, second), (second, second.booster_)):
        assert_same_as_library(xt.wrap(given, FRAME), model, FRAME, 1e-5)
    # A bare booster's own `predict` uses every round.
    theirs = first.get_booster().predict(
        xgb.DMatrix(FRAME, enable_categorical=True), output_margin=True
    )
    bare = xt.wrap(first.get_booster(), FRAME)
    assert not bare.on_host
    np.testing.assert_allclose(bare(bare.schema.encode(FRAME)).squeeze(1), theirs, atol=1e-4)


@pytest.mark.parametrize("make", [xgboost, lightgbm])
@pytest.mark.parametrize("towns", ["abcdefg", "abcdefé"])
def test_names_and_categories_are_matched_however_the_table_lists_them(make, towns):
    frame = FRAME.rename(columns={"huge": "huge sum"})
    frame["town"] = (
        frame["town"].cat.rename_categories(list(towns)).cat.reorder_categories(sorted(towns))
    )
    model = make("two").fit(frame, TARGETS["two"])
    booster = model.get_booster() if make is xgboost else model.booster_
    others = [frame.iloc[:, ::-1].assign(extra=0)]
    if towns.isascii() or make is lightgbm:
        others.append(frame.assign(town=frame["town"].cat.reorder_categories(sorted(towns)[::-1])))
        others.append(frame.astype({"town": "str", "zone": int}))
    for other in others:
        box = xt.wrap(booster, other)
        assert not box.on_host
        assert box.schema.names == list(frame)
        np.testing.assert_allclose(box.predict_proba(other), model.predict_proba(frame), atol=1e-6)


def test_an_unseen_category_goes_as_in_the_library():
    rows = FRAME.assign(town=pd.Categorical(["new"] * len(FRAME)))
    model = lightgbm("value").fit(FRAME, SCORE)
    assert_same_as_library(xt.wrap(model, FRAME), model, rows)
    with pytest.raises(xt.InputError, match=r"'town' has the value 'new'.*a, b, c"):
        xt.wrap(xgboost("value").fit(FRAME, SCORE), FRAME).predict(rows)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_integer_categories_in_an_array_are_known_even_where_the_data_lacks_them():
    X = np.column_stack([NUMBERS, FRAME["town"].cat.codes.replace(-1, np.nan)])
    first = lightgbm("value").fit(X, SCORE, categorical_feature=[4])
    second = xgboost("value", feature_types=list("qqqqc")).fit(X, SCORE)
    for model in (first, second):
        box = xt.wrap(model, X[X[:, 4] == 0])
        assert box.schema.features[4].kind == "categorical"
        assert_same_as_library(box, model, np.vstack([X, X + np.array([0, 0, 0, 0, 4])]), 3e-6)


@pytest.mark.parametrize(
    "model",
    [lightgbm("two", linear_tree=True), xgb.XGBClassifier(booster="gblinear", n_estimators=3)],
    ids=["lgb", "xgb"],
)
def test_linear_boosters_run_on_the_host_and_say_so(model):
    X = FRAME[["tiny", "steps"]]
    model.fit(X, TARGETS["two"])
    for given in (model, model.booster_ if hasattr(model, "booster_") else model.get_booster()):
        box = xt.wrap(given, X)
        assert (box.on_host, box.output) == (True, "logit")
        assert "runs on the host" in box.notes[-1]
        np.testing.assert_allclose(box.predict_proba(X), model.predict_proba(X), atol=1e-6)


class Cautious(lgb.LGBMClassifier):
    def predict(self, X, **options):
        return super().predict(X, **options) if options else self.predict_proba(X)[:, 1] > 0.7


def noisy_classes():
    random = np.random.default_rng(0)
    rows = random.normal(size=(400, 3))
    return rows, rows[:, 0] + random.normal(size=400) > 0


def test_a_booster_with_its_own_cutoff_keeps_it():
    rows, y = noisy_classes()
    model = Cautious(n_estimators=20, verbose=-1).fit(rows, y)
    with pytest.warns(UserWarning, match="rule of its own"):
        box = xt.wrap(model, rows)
    assert box.predict(rows).tolist() == model.predict(rows).tolist()


@pytest.mark.parametrize("border", [-0.02, 0.02])
def test_a_conversion_that_decides_at_another_score_is_caught(border, monkeypatch):
    rows, y = noisy_classes()
    read = tree_readers.read_lightgbm
    monkeypatch.setattr(
        tree_readers, "read_lightgbm", lambda *given: replace(read(*given), border=border)
    )
    with pytest.warns(UserWarning, match="rule of its own"):
        assert xt.wrap(lgb.LGBMClassifier(n_estimators=20, verbose=-1).fit(rows, y), rows).on_host
