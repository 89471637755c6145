from itertools import product

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xgboost as xgb
from sklearn import ensemble, linear_model, naive_bayes, neural_network, tree
from sklearn import preprocessing as pre
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union

import xai_torch as xt
from tests.costs import long
from tests.models.libraries import assert_same_as_library, edgy_rows, mixed_table
from tests.samples import Recorder, loans

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning",
    "ignore:X does not have valid feature names",
    "ignore:Found unknown categories",
    "error:.*runs on the host",
)

NUMBERS, CATEGORIES = ["huge", "tiny", "steps", "marked"], ["town", "zone"]
FOR_NUMBERS = [
    [SimpleImputer(), pre.StandardScaler()],
    [
        pre.StandardScaler(with_mean=False),
        SimpleImputer(strategy="median", add_indicator=True),
        pre.RobustScaler(),
    ],
    [pre.MinMaxScaler((-2, 1), clip=True), SimpleImputer(strategy="constant", fill_value=-1)],
    [SimpleImputer(), SimpleImputer(missing_values=-999, add_indicator=True), pre.MaxAbsScaler()],
    [
        make_union(SimpleImputer(strategy="most_frequent"), MissingIndicator(features="all")),
        pre.MinMaxScaler(),
    ],
    [
        SimpleImputer(),
        SimpleImputer(missing_values=0),
        pre.StandardScaler(),
        SelectKBest(f_regression, k=3),
    ],
    [SimpleImputer(strategy="constant", fill_value=0)],
]
FOR_CATEGORIES = [
    [pre.OneHotEncoder(handle_unknown="ignore")],
    [pre.OneHotEncoder(drop="first", sparse_output=False)],
    [
        pre.OneHotEncoder(max_categories=4, handle_unknown="infrequent_if_exist"),
        pre.StandardScaler(with_mean=False),
    ],
    [SimpleImputer(strategy="most_frequent"), pre.OrdinalEncoder(), pre.StandardScaler()],
    [
        pre.OrdinalEncoder(
            handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
        )
    ],
    [pre.TargetEncoder()],
]
HEADS = [
    tree.DecisionTreeRegressor(random_state=0),
    ensemble.RandomForestClassifier(5, random_state=0),
    ensemble.GradientBoostingRegressor(n_estimators=6, random_state=0),
    ensemble.HistGradientBoostingClassifier(max_iter=6),
    xgb.XGBRegressor(n_estimators=6, n_jobs=1),
    lgb.LGBMClassifier(n_estimators=6, verbose=-1, n_jobs=1),
    linear_model.Ridge(),
    neural_network.MLPClassifier((4,), max_iter=5, random_state=0),
    naive_bayes.GaussianNB(),
]


def random_pipeline(head, seed):
    """The seeds meet every step; some give sparse matrices, some frames."""
    numbers, categories = (
        make_pipeline(*map(clone, choices[seed % len(choices)]))
        for choices in (FOR_NUMBERS, FOR_CATEGORIES)
    )
    needs_dense = isinstance(head, naive_bayes.GaussianNB | ensemble.HistGradientBoostingClassifier)
    steps = make_column_transformer(
        (categories, CATEGORIES),
        (numbers, NUMBERS),
        remainder="passthrough",
        sparse_threshold=1.0 - needs_dense,
    )
    if seed % len(FOR_CATEGORIES) in (1, 4):
        steps.set_output(transform="pandas")
    return make_pipeline(steps, clone(head))


# By default each head meets every other seed's steps, and the widths of float take turns.
@pytest.mark.parametrize(
    ("head", "seed", "dtype"),
    [
        (long if (place + seed + 2 * width) % 4 else pytest.param)(head, seed, dtype)
        for place, head in enumerate(HEADS)
        for seed in range(len(FOR_NUMBERS))
        for width, dtype in enumerate([np.float64, np.float32])
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "fit") else None,
)
def test_a_random_pipeline_equals_its_library(head, seed, dtype):
    frame, score = mixed_table(seed)
    frame = frame.astype(dict.fromkeys(NUMBERS, dtype))
    model = random_pipeline(head, seed).fit(frame, score > 0 if is_classifier(head) else score)
    box = xt.wrap(model, frame)
    assert box.schema.names == list(frame)
    rows = edgy_rows(box, frame, 1500)
    if seed % len(FOR_CATEGORIES) not in (1, 3):
        rows.loc[::9, "town"], rows.loc[::11, "zone"] = "elsewhere", 5
    is_tree = not isinstance(
        head, linear_model.Ridge | neural_network.MLPClassifier | naive_bayes.GaussianNB
    )
    is_single = isinstance(head, xgb.XGBRegressor) or (dtype is np.float32 and not is_tree)
    # A constant column gives naive Bayes log-likelihoods near -1e9, whose rounding the library
    # itself suffers.
    assert_same_as_library(
        box, model, rows, 1e-5 if is_single else 1e-6 if head is HEADS[-1] else 1e-11
    )


@pytest.mark.parametrize(
    "scaler", [pre.StandardScaler(), pre.MinMaxScaler(), pre.RobustScaler()], ids=str
)
@pytest.mark.parametrize("head", [HEADS[0], HEADS[4]], ids=["sklearn", "xgboost"])
def test_scaled_digits_that_sit_on_thresholds_reach_their_own_leaves(scaler, head):
    X, y = load_digits(return_X_y=True)
    model = make_pipeline(clone(scaler), clone(head)).fit(X[:300], y[:300])
    assert_same_as_library(xt.wrap(model, X[:300]), model, X, 1e-5)


@pytest.mark.parametrize(
    "head", [tree.DecisionTreeClassifier(max_depth=5), xgb.XGBClassifier(n_estimators=1)]
)
def test_a_tree_behind_steps_has_exact_precision_over_the_original_columns(head):
    random = np.random.default_rng(0)
    values = {
        "size": [-2.0, 0.0, 1.0, 3.0, np.nan],
        "dose": [-1.0, 0.0, 2.0],
        "town": ["a", "b", "c"],
    }
    frame = pd.DataFrame({name: random.choice(choices, 300) for name, choices in values.items()})
    y = (
        (frame["size"] == 0)
        ^ (frame["town"] == "b")
        ^ (frame["dose"] * frame["size"].fillna(1) > 1)
    )
    steps = make_column_transformer(
        (pre.OneHotEncoder(handle_unknown="ignore"), ["town"]),
        (SimpleImputer(), ["size"]),
        (make_pipeline(SimpleImputer(missing_values=0), pre.StandardScaler()), ["dose"]),
        sparse_threshold=1,
    )
    model = make_pipeline(steps, head).fit(frame, y * 1)
    paxp, rows = xt.PAXp(model, frame), frame[:12].assign(town=["a", "b", "new"] * 4)
    assert paxp.explain(rows).exact.all()

    points = pd.DataFrame(product(*values.values()), columns=list(values))
    shares = [
        points[name].map(frame[name].value_counts(normalize=True, dropna=False)) for name in values
    ]
    for mask in product([False, True], repeat=3):
        fixed = [name for name, kept in zip(values, mask, strict=True) if kept]
        agree = [
            model.predict(points.assign(**rows.loc[i, fixed])) == model.predict(rows)[i]
            for i in range(12)
        ]
        np.testing.assert_allclose(
            paxp.precision(rows, list(mask)), np.array(agree) @ np.prod(shares, 0), atol=1e-12
        )


def loan_steps(**options):
    numbers = make_pipeline(SimpleImputer(), pre.StandardScaler())
    return make_column_transformer(
        (pre.OneHotEncoder(**options), ["housing"]), (numbers, ["age", "income", "debt"])
    )


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, lambda frame: pa.Table.from_pandas(frame, preserve_index=False)]
)
def test_frames_of_other_libraries_give_the_same(convert):
    frame, y = loans()
    model = make_pipeline(loan_steps(), ensemble.RandomForestClassifier(4)).fit(frame, y)
    for table in (convert(frame), convert(frame.iloc[:, ::-1])):
        box = xt.wrap(model, table)
        assert not box.on_host
        np.testing.assert_allclose(box.predict_proba(table), model.predict_proba(frame))


def test_an_object_array_with_positional_columns():
    frame, y = loans()
    X = frame.to_numpy()
    steps = make_column_transformer(
        (pre.OneHotEncoder(), [2]), (SimpleImputer(), slice(0, 2)), remainder="passthrough"
    )
    model = make_pipeline(steps, HEADS[1]).fit(X, y)
    assert_same_as_library(xt.wrap(model, X), model, X)


def test_any_other_step_runs_on_the_host_with_the_original_dtypes():
    frame, y = loans()
    frame["housing"] = frame["housing"].astype("category")
    seen = Recorder(lambda table: table)
    # A column that the steps dropped would arrive as missing values.
    steps = loan_steps().set_params(remainder="passthrough")
    model = make_pipeline(
        pre.FunctionTransformer(seen), steps, PCA(3), linear_model.LogisticRegression()
    )
    box = xt.wrap(model.fit(frame, y), frame)
    assert box.on_host
    assert "runs on the host" in box.notes[-1]
    assert "FunctionTransformer, PCA" in box.notes[-1]
    xt.LogicSHAP(box, frame, background=5).explain(frame[:1])
    assert all(table.dtypes.equals(frame.dtypes) for table in seen.tables)


@pytest.mark.parametrize(
    ("around", "on_host"),
    [
        (lambda model: model, False),
        (lambda model: GridSearchCV(model, {"logisticregression__C": [1]}, cv=2), False),
        (lambda model: CalibratedClassifierCV(model, cv=2), False),
        (lambda model: ensemble.VotingClassifier([("only", model)], voting="soft"), False),
        (lambda model: ensemble.VotingClassifier([("only", model)]), True),
        (lambda model: make_pipeline(model[0], PCA(2), model[1]), True),
    ],
)
def test_the_encoders_say_which_columns_are_categories_and_their_levels(around, on_host):
    frame, y = loans()
    frame["zone"] = np.resize([70, 3, 12], len(frame))
    steps = make_column_transformer(
        (pre.OneHotEncoder(), ["housing", "zone"]), ("passthrough", ["debt"])
    )
    model = around(make_pipeline(steps, linear_model.LogisticRegression())).fit(frame, y)
    box = xt.wrap(model, frame[:1])
    assert box.on_host == on_host
    assert box.schema.features[-1].levels == (3, 12, 70)
    np.testing.assert_array_equal(box.predict(frame), model.predict(frame))
    # A hard vote has no probabilities.
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(box.predict_proba(frame), model.predict_proba(frame))
    with pytest.raises(xt.InputError, match=r"'zone' has the value 4.*3, 12, 70"):
        box.predict(frame.assign(zone=4))


def test_a_level_in_the_data_that_the_model_refuses_is_named():
    frame, y = loans()
    model = make_pipeline(loan_steps(), linear_model.LogisticRegression()).fit(frame, y)
    with pytest.raises(xt.InputError, match=r"'housing' has the value 'boat'.*free, own, rent"):
        xt.wrap(model, frame.assign(housing="boat"))


def test_a_gap_is_refused_only_where_the_model_refuses_it():
    frame, y = loans()
    steps = make_column_transformer(
        (pre.OneHotEncoder(), ["housing"]),
        (SimpleImputer(), ["income"]),
        (pre.StandardScaler(), ["debt"]),
    )
    model = make_pipeline(steps, linear_model.LogisticRegression()).fit(frame, y)
    box = xt.wrap(model, frame)
    assert_same_as_library(box, model, frame.assign(income=np.nan, age=np.nan))
    for name in ("housing", "debt"):
        with pytest.raises(xt.InputError, match=f"'{name}' is missing in row 0"):
            box.predict(frame.assign(**{name: np.nan}))


def test_a_mark_that_an_imputer_replaces_is_a_level():
    frame, y = loans()
    frame["housing"] = frame["housing"].mask(frame["age"] > 70, "?")
    text = make_pipeline(
        SimpleImputer(missing_values="?", strategy="most_frequent"), pre.OneHotEncoder()
    )
    model = make_pipeline(make_column_transformer((text, ["housing"])), HEADS[1]).fit(frame, y)
    assert_same_as_library(xt.wrap(model, frame), model, frame)


def test_columns_that_the_model_never_reads_may_be_absent_or_identifiers():
    frame, y = loans(10_100)
    frame["name"] = [f"n{i}" for i in range(len(frame))]
    model = make_pipeline(loan_steps(), linear_model.LogisticRegression()).fit(frame, y)
    box = xt.wrap(model, frame.drop(columns="married"))
    assert box.schema.names == ["age", "income", "housing", "debt"]
    assert_same_as_library(box, model, frame)


@pytest.mark.parametrize(
    "head", [HEADS[1], linear_model.LogisticRegression(), naive_bayes.BernoulliNB()], ids=str
)
@pytest.mark.parametrize("drop_first", [False, True])
def test_one_hot_columns_are_one_feature(head, drop_first):
    frame, y = loans()
    spread = pd.get_dummies(frame[["debt", "housing", "married"]], drop_first=drop_first)
    model = clone(head).fit(spread, y)
    box = xt.wrap(
        model, spread, one_hot={"housing": [name for name in spread if name.startswith("housing")]}
    )
    assert box.schema.names == ["debt", "married", "housing"]
    assert_same_as_library(box, model, spread)
    pd.testing.assert_frame_equal(box.schema.decode(box.schema.encode(spread)), spread)


def test_an_estimator_takes_tensors_as_data():
    X = torch.from_numpy(np.random.default_rng(0).normal(size=(60, 3))).float()
    model = make_pipeline(pre.StandardScaler(), HEADS[0]).fit(X.numpy(), X[:, 0].numpy())
    box = xt.wrap(model, X)
    assert not box.on_host
    np.testing.assert_allclose(box.predict(X), model.predict(X.numpy()))


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.Table.from_pandas, pd.DataFrame.convert_dtypes]
)
@pytest.mark.parametrize("last", [[], [PCA(3)]], ids=["lowered", "host"])
def test_a_pipeline_that_met_pandas_treats_the_nulls_of_other_frames_as_gaps(convert, last):
    frame, y = loans()
    frame["housing"] = frame["housing"].mask(frame["age"] > 60)
    text = make_pipeline(
        SimpleImputer(strategy="most_frequent"), pre.OneHotEncoder(handle_unknown="ignore")
    )
    numbers = make_pipeline(SimpleImputer(), pre.StandardScaler())
    steps = make_column_transformer(
        (text, ["housing"]), (numbers, ["income", "age"]), remainder="passthrough"
    )
    model = make_pipeline(steps, *last, linear_model.LogisticRegression()).fit(frame, y)
    box = xt.wrap(model, convert(frame))
    assert box.on_host == bool(last)
    np.testing.assert_allclose(box.predict_proba(convert(frame)), model.predict_proba(frame))


def test_a_pipeline_that_met_polars_keeps_getting_it():
    frame, y = loans()
    frame = pl.from_pandas(frame.assign(housing=frame["housing"].mask(frame["age"] > 60)))
    knows_null = make_column_transformer((pre.OneHotEncoder(), ["housing"]))
    for step in (
        knows_null,
        pre.FunctionTransformer(lambda table: table.select(pl.col("debt") * 2)),
    ):
        model = make_pipeline(step, linear_model.LogisticRegression()).fit(frame, y)
        np.testing.assert_allclose(
            xt.wrap(model, frame).predict_proba(frame), model.predict_proba(frame)
        )


def test_a_column_in_a_spelling_that_the_encoder_ignores_is_named():
    frame, y = loans()
    steps = make_column_transformer((pre.OneHotEncoder(handle_unknown="ignore"), ["housing"]))
    model = make_pipeline(steps, linear_model.LogisticRegression()).fit(frame, y)
    assert not any("never met" in note for note in xt.wrap(model, frame).notes)
    with pytest.warns(UserWarning, match="100% of the rows, column 'housing'.*knows 'free', 'own'"):
        assert "never met" in xt.wrap(model, frame.assign(housing=frame["housing"] + "s")).notes[0]
