"""A model gets back the container, the labels, the dtypes and the objects that the user gave."""

import datetime
import zlib
from decimal import Decimal
from fractions import Fraction

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost as xgb
from sklearn.feature_extraction import DictVectorizer
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVR

import xai_torch as xt
from tests.samples import Recorder

RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(size=(2, 80))
K = RANDOM.integers(0, 9, 80)
Y = A + B * (K > 4) + K / 3
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(40 * K, "D")
CENTS = [Decimal(f"{number:.2f}") for number in B]
NUMBERS = pd.DataFrame({"a": A, "b": B, "k": K})
DICTS = [
    {"a": a, "side": "uv"[k % 2]} | ({"k": k} if k > 3 else {})
    for a, k in zip(A.tolist(), K.tolist(), strict=True)
]


def beside(values, dtype=None):
    return pd.DataFrame({"a": A, "v": pd.Series(values, dtype=dtype)})


def holey(values):
    return [None if i % 7 == 3 else value for i, value in enumerate(values)]


def labelled(labels):
    return NUMBERS.set_axis(labels, axis=1)


LEVELS = pd.MultiIndex.from_tuples([("a", "x"), ("a", "y"), ("b", "x")], names=["p", "q"])
TABLES = {
    "boolean": beside(holey(K > 4), "boolean"),
    "Int8": beside(holey(K), "Int8"),
    "arrow flags": beside(holey(K > 4), "bool[pyarrow]"),
    "arrow decimals": beside(CENTS, pd.ArrowDtype(pa.decimal128(8, 2))),
    "arrow times": beside(holey(DAYS), "timestamp[us][pyarrow]"),
    "arrow durations": beside(pd.to_timedelta(K, "h"), "duration[s][pyarrow]"),
    "decimals": beside(holey(CENTS)),
    "polars decimals": pl.DataFrame({"a": A, "v": CENTS}),
    "fractions": beside([Fraction(k, 7) for k in K.tolist()]),
    "flag objects": beside(holey((K > 4).tolist()), object),
    "integer objects": beside(holey(K.tolist()), object),
    "durations": beside([datetime.timedelta(hours=k) for k in K.tolist()], object),
    "periods": beside(holey(DAYS.to_period("Q")), "period[Q]"),
    "numeric text": beside([f"{number:.3f}" for number in B]),
    "sparse columns": beside(K * (K > 4), pd.SparseDtype(int, 0)),
    "integer labels": labelled([5, 1, 3]),
    "tuple labels": labelled(LEVELS.to_flat_index()),
    "MultiIndex": labelled(LEVELS),
    "time labels": labelled(pd.date_range("2020", periods=3)),
    "recarray": NUMBERS.to_records(index=False),
    "structured": np.array(
        [(a, "no" * k) for a, k in zip(A, K, strict=True)], [("a", "f4"), ("word", "U20")]
    ),
    "dicts": DICTS,
    "Series": NUMBERS["a"],
    "Polars Series": pl.Series("a", A),
    "vector": K,
    "list": A.tolist(),
}


def form_of(table):
    if isinstance(table, pd.DataFrame):
        return list(table.columns), table.columns.names, list(table.dtypes)
    return type(table), getattr(table, "schema", None), getattr(table, "dtype", None)


def spelt(cell):
    """With its type, but without what equal values of that type may differ in."""
    if isinstance(cell, dict):
        return sorted((key, spelt(value)) for key, value in cell.items())
    if isinstance(cell, list | tuple):
        return list(map(spelt, cell))
    if isinstance(cell, datetime.timedelta):
        return "duration", cell.total_seconds()
    return ("decimal", float(cell) + 0) if isinstance(cell, Decimal) else repr(cell)


def checksum(table):
    """A model that any change of a cell's value or type would move."""
    if isinstance(table, pd.DataFrame):
        table = table.astype(object).to_numpy()
    rows = table.rows() if isinstance(table, pl.DataFrame) else table
    rows = rows.tolist() if hasattr(rows, "tolist") else list(rows)
    return np.array([zlib.crc32(repr(spelt(row)).encode()) % 1000 for row in rows], float)


def totals(result):
    return result.base_values + result.values.sum(1)


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_function_gets_its_own_kind_of_table_also_from_a_bundle(table, tmp_path):
    function = Recorder(checksum)
    explainer = xt.LogicSHAP(function, table[:60], background=2)
    for one in (explainer, xt.load(xt.save(explainer, tmp_path), function)):
        function.tables.clear()
        result = one.explain(table[60:])
        np.testing.assert_allclose(totals(result), checksum(table[60:]), atol=1e-9)
        assert all(form_of(seen) == form_of(table) for seen in function.tables)
        assert not any(result.caution)


BOOSTER, LIGHT = xgb.XGBRegressor(n_estimators=3), lgb.LGBMRegressor(n_estimators=3, verbose=-1)
ESTIMATORS = [
    (BOOSTER, "boolean"),
    (LIGHT, "boolean"),
    (BOOSTER, "MultiIndex"),
    (BOOSTER, "time labels"),
    (Ridge(), "fractions"),
    (Ridge(), "tuple labels"),
]


@pytest.mark.parametrize(("model", "name"), ESTIMATORS)
def test_an_estimator_stays_converted(model, name):
    table = TABLES[name]
    box = xt.wrap(model.fit(table, Y), table[:60])
    assert not box.on_host
    np.testing.assert_allclose(box.predict(table), model.predict(table), atol=1e-5)


@pytest.mark.parametrize("model", [Ridge(), SVR()], ids=["converted", "host"])
def test_text_that_an_estimator_casts_is_a_number_whatever_its_spelling(model):
    table = beside([str(3 * i) for i in range(80)])
    result = xt.LogicSHAP(model.fit(table, Y), table[:60], background=2).explain(table[60:])
    np.testing.assert_allclose(totals(result), model.predict(table[60:]))
    assert not any(result.caution)


def test_codes_that_look_like_numbers_stay_levels():
    for codes in (["02134", "10001"] * 40, [f"1.{i}" for i in range(80)]):
        assert xt.wrap(checksum, beside(codes)).schema.features[1].levels is not None


def test_periods_are_ordered_and_written_as_periods():
    table = beside(pd.period_range("2020-01", periods=80, freq="M"))
    paxp = xt.PAXp(lambda rows: rows["v"].dt.year - 2022.5, table, delta=0.99, output="logit")
    assert "v <= 2022-12" in str(paxp.widen(paxp.explain(table[:1])))


def test_a_dict_may_have_a_key_that_the_data_lacks_if_the_vectorizer_says_what_it_reads():
    rows = [row | {"late": 2.0 * (i % 3)} if i >= 60 else row for i, row in enumerate(DICTS)]
    model = make_pipeline(DictVectorizer(), Ridge()).fit(rows, Y)
    asked = [row | {"never met": 1} for row in rows[60:]]
    result = xt.LogicSHAP(model, rows[:60], background=2).explain(asked)
    np.testing.assert_allclose(totals(result), model.predict(asked))
    with pytest.raises(xt.InputError, match="No dict in `data` has the keys 'late'"):
        xt.wrap(lambda dicts: model.predict(dicts), rows[:60]).predict(rows[60:])


def test_one_column_for_an_estimator():
    column = NUMBERS["a"]
    isotonic = IsotonicRegression().fit(column, Y)
    np.testing.assert_allclose(xt.wrap(isotonic, column).predict(column), isotonic.predict(column))
    ridge = Ridge().fit(NUMBERS[["a"]], Y)
    box = xt.wrap(ridge, column)
    np.testing.assert_allclose(box.predict(column), ridge.predict(NUMBERS[["a"]]))
    assert len(box.predict(NUMBERS[["a"]].iloc[3])) == 1


class Windows:
    def predict(self, windows):
        assert windows.dtype == np.float32
        return 2 * windows[:, 1, 0]


@pytest.mark.parametrize(
    "model", [Windows(), make_pipeline(FunctionTransformer(lambda x: x.mean(2)), Ridge())]
)
def test_an_array_keeps_its_axes(model):
    windows = np.random.default_rng(1).normal(size=(80, 3, 2)).astype(np.float32)
    model = model.fit(windows, Y) if hasattr(model, "fit") else model
    result = xt.LogicSHAP(model, windows, background=2).explain(windows[:3])
    np.testing.assert_allclose(totals(result), model.predict(windows[:3]), atol=1e-5)
