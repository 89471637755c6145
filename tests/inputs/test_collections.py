"""Cells that hold several values, and a model that reads a frame's index."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import xai_torch as xt
from tests.explainers import assert_same

RANDOM = np.random.default_rng(0)
A = RANDOM.normal(size=30)
# The first rows are as long as each other, as those of a table would be.
TOKENS = [RANDOM.choice(list("abcdefg"), 2 if i < 10 else i % 5, False).tolist() for i in range(30)]
SIZES = np.array(list(map(len, TOKENS)), float)
KINDS = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "array": lambda tokens: np.array(tokens, "U1"),
    "dict": lambda tokens: dict.fromkeys(tokens, 1),
    "nested": lambda tokens: [[token, 1] for token in tokens],
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_a_collection_is_one_feature_and_reaches_the_model_as_it_was(make, tmp_path):
    frame = pd.DataFrame({"a": A, "tags": list(map(make, TOKENS))})

    def function(table):
        assert set(map(type, table["tags"])) == {type(make([]))}
        return table["a"] + table["tags"].map(len)

    explainer = xt.LogicSHAP(function, frame)
    rows = pd.DataFrame({"a": [1.0], "tags": [make(list("uvwxyz"))]})
    result = explainer.explain(rows)
    np.testing.assert_allclose(result.values[0], [1 - A.mean(), 6 - SIZES.mean()])
    assert "tags = [" in str(result)
    assert_same(xt.load(xt.save(explainer, tmp_path), function).explain(rows), result)


@pytest.mark.parametrize(
    ("step", "table"),
    [
        (FeatureHasher(16, input_type="string"), TOKENS),
        (FeatureHasher(16, input_type="pair"), [[(one, 0.5) for one in row] for row in TOKENS]),
        (CountVectorizer(analyzer=list), pd.Series(TOKENS)),
        (CountVectorizer(analyzer=list), pl.Series(TOKENS)),
        (DictVectorizer(), [{"a": a, "tags": tags} for a, tags in zip(A, TOKENS, strict=True)]),
    ],
)
def test_pipelines_of_tokens(step, table):
    model = make_pipeline(step, Ridge()).fit(table, A + SIZES)
    result = xt.LogicSHAP(model, table).explain(table[:2])
    np.testing.assert_allclose(result.base_values, model.predict(table).mean())
    np.testing.assert_allclose(result.base_values + result.values.sum(1), model.predict(table[:2]))


DAYS = pd.date_range("2020-01-01", periods=30, freq="11D", name="day")


def test_an_index_that_a_pipeline_reads_is_a_feature(tmp_path):
    frame = pd.DataFrame({"a": A}, DAYS)
    months = FunctionTransformer(lambda table: np.c_[table["a"], table.index.month])
    model = make_pipeline(months, Ridge()).fit(frame, A + DAYS.month)
    explainer = xt.LogicSHAP(model, frame)
    result, cells = explainer.explain(frame[-3:]), months.transform(frame)
    assert result.feature_names == ["a", "day"]
    np.testing.assert_allclose(result.values, (cells - cells.mean(0))[-3:] * model[-1].coef_)
    assert_same(xt.load(xt.save(explainer, tmp_path), model).explain(frame[-3:]), result)
    assert_same(explainer.explain(frame[-3:].reset_index()), result)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(30),
        pd.Index([f"id {i}" for i in range(30)], name="a"),
        pd.MultiIndex.from_arrays([DAYS, np.arange(30) % 3]),
    ],
)
def test_a_function_may_look_rows_up_by_their_index(index):
    frame, sizes = pd.DataFrame({"a": A}, index), pd.Series(SIZES, index.get_level_values(0))
    explainer = xt.LogicSHAP(lambda x: x["a"] + sizes[x.index.get_level_values(0)].values, frame)
    values = explainer.explain(frame[-3:]).values[:, :2]
    np.testing.assert_allclose(values, np.c_[A - A.mean(), SIZES - SIZES.mean()][-3:], atol=1e-12)
