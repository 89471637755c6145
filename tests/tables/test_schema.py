import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import xai_torch as xt
from tests.samples import Recorder, loans
from xai_torch.data.inference import MAX_FEATURES
from xai_torch.data.schema import infer_schema


def every_dtype():
    return pd.DataFrame(
        {
            "float": [0.5, np.nan, -1e9],
            "single": np.array([0.1, 0.2, 0.3], np.float32),
            "int": [3, 1, 2],
            "nullable": pd.array([1, None, 3], "Int64"),
            "bool": [True, False, True],
            "maybe": pd.array([True, None, False], "boolean"),
            "text": pd.array(["b", None, "a"], "string"),
            "object": pd.Series(["x", None, "None"], dtype=object),
            "ordered": pd.Categorical(["low", "high", None], ["low", "mid", "high"], ordered=True),
            7: [1.0, 2.0, 3.0],
        }
    )


def test_a_frame_comes_back_with_its_values_and_dtypes():
    frame = every_dtype()
    schema = infer_schema(frame)
    rows = schema.encode(frame)
    assert rows.dtype == torch.float64
    assert rows[0].tolist() == [0.5, float(np.float32(0.1)), 3, 1, 1, 1, 1, 1, 0, 1]
    pd.testing.assert_frame_equal(schema.decode(rows), frame)


def test_columns_are_matched_by_name():
    frame, _ = loans(20)
    schema = infer_schema(frame)
    shuffled = frame[frame.columns[::-1]].assign(extra=1)
    torch.testing.assert_close(schema.encode(shuffled), schema.encode(frame), equal_nan=True)
    torch.testing.assert_close(
        schema.encode(frame.iloc[3]), schema.encode(frame)[3:4], equal_nan=True
    )


def test_an_integer_column_neither_truncates_nor_hides_a_gap():
    schema = infer_schema(pd.DataFrame({"n": [1, 2]}))
    np.testing.assert_equal(
        schema.decode(torch.tensor([[1.5], [torch.nan]]))["n"].to_numpy(), [1.5, np.nan]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.drop(columns=["age", "debt"]), "lacks these columns: 'age', 'debt'"),
        (lambda f: pd.concat([f, f["age"]], axis=1), "more than once: 'age'"),
        (lambda f: f.assign(housing="boat"), "'housing' has the value 'boat'.*free, own, rent"),
        (lambda f: f.assign(age="old"), "'age' holds numbers, but row 0 has 'old'"),
        (lambda f: f.assign(debt=np.inf), "'debt' holds numbers, but row 0 has inf"),
        (lambda f: np.zeros((2, 3)), "3 columns, but the model has 5"),
        (lambda f: np.zeros(5), r"shape \[rows, columns\]"),
        (lambda f: "loans.csv", "not a str"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(change, message):
    frame, _ = loans(50)
    with pytest.raises(xt.InputError, match=message):
        infer_schema(frame).encode(change(frame))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((0, 2)), "0 rows"),
        (np.zeros((1, MAX_FEATURES + 1)), "the limit is 2,000"),
        (
            pd.DataFrame({"id": [f"n{i}" for i in range(10_001)]}),
            "'id' has 10,001 different values",
        ),
        ((torch.zeros(2, 1), torch.zeros(3, 1)), "differ in their rows"),
    ],
)
def test_data_past_a_limit_is_refused(data, message):
    with pytest.raises(xt.InputError, match=message):
        infer_schema(data)


def test_a_function_gets_the_kind_of_table_it_was_wrapped_with():
    frame = pl.DataFrame({"size": [1.5, 2.5, None], "colour": ["red", None, "blue"]})
    model = Recorder(lambda table: table["size"].fill_null(0))
    assert xt.wrap(model, frame).predict(frame).tolist() == [1.5, 2.5, 0]
    assert model.tables[-1].equals(frame)


def test_a_number_column_can_be_a_category_and_keeps_its_values():
    data = np.array([[30, 1], [10, 2], [20, 3]])
    for table in (data, torch.from_numpy(data)):
        box = xt.wrap(lambda x: x[:, 0] * 1.0, table, categorical=["x0"])
        assert box.schema.encode(table)[:, 0].tolist() == [2, 0, 1]
        assert box.predict(table).tolist() == [30, 10, 20]
