"""An error says whether the model fails on the user's own table, or only on ours."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import xai_torch as xt

A = np.random.default_rng(0).integers(0, 50, 400).astype(float)
X = pd.DataFrame({"a": A, "b": A + 1}, index=pd.date_range("2020", periods=400))
X.attrs["week"] = pd.Timestamp("2020")


def weekday(table):
    return table.assign(a=table.attrs.get("week").day_of_week)


@pytest.mark.parametrize(
    "model",
    [
        lambda table: weekday(table)["a"],
        make_pipeline(FunctionTransformer(weekday), Ridge()).fit(X, A),
    ],
    ids=["function", "pipeline"],
)
def test_a_failure_on_rebuilt_rows_alone_is_our_fault(model):
    with pytest.raises(xt.ModelError, match=r"AttributeError.*fault lies with xai_torch.*attrs"):
        xt.wrap(model, X)


def test_nan_on_rebuilt_rows_alone_is_our_fault():
    with pytest.raises(xt.ModelError, match=r"returned NaN.*fault lies with xai_torch.*`attrs`"):
        table = X.copy()
        table.attrs["rate"] = 2.0
        xt.wrap(lambda rows: rows["a"] * rows.attrs.get("rate", np.nan), table)


def test_the_column_that_changed_is_named():
    def model(table):
        assert table["at"].dt.nanosecond.any()
        return table["at"].dt.day

    with pytest.raises(xt.ModelError, match=r"fault lies with xai_torch.*change in 'at'"):
        xt.wrap(model, pd.DataFrame({"at": pd.to_datetime(10**18 + np.arange(80))}))


@pytest.mark.parametrize(
    ("model", "table"),
    [
        (lambda table: table["c"], X),
        (Ridge().fit(np.eye(3), [1, 2, 3]), X.to_numpy()),
        (torch.nn.Linear(3, 1), torch.ones(9, 2)),
    ],
    ids=["function", "estimator", "module"],
)
def test_a_failure_on_the_user_s_table_too_is_not(model, table):
    with pytest.raises(xt.ModelError, match="on `data` as you gave it too") as caught:
        xt.wrap(model, table)
    assert "xai_torch" not in str(caught.value)


def test_a_model_of_the_whole_table_is_told_from_a_broken_one():
    with pytest.raises(xt.ModelError, match="answers `data` as a whole"):
        xt.wrap(lambda table: table["a"].to_numpy() + A, X)


def test_a_failure_on_a_masked_input_shows_that_input():
    def model(table):
        if (table["a"] > table["b"]).any():
            raise ValueError("a exceeds b")
        return table["a"]

    with pytest.raises(xt.ModelError, match=r"a exceeds b.*xai_torch made it") as caught:
        xt.LogicSHAP(model, X).explain(X[:1])
    a, b = str(caught.value).partition("this row: a=")[2].partition(". If")[0].split(", b=")
    assert float(a) > float(b)


def test_a_failure_on_many_rows_names_a_batch_size_that_works():
    def model(table):
        assert len(table) <= 300
        return table["a"]

    with pytest.raises(xt.ModelError, match="batch_size=200"):
        xt.wrap(model, X).predict(X)


@pytest.mark.parametrize("arguments", ["--help", "explain"])
def test_a_closed_pipe_prints_no_traceback(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "xai_torch", arguments]
    streams = {"stdout": writer, "stderr": subprocess.PIPE if arguments == "--help" else writer}
    run = subprocess.run(command, **streams, env=os.environ | {"PYTHONUNBUFFERED": ""}, check=False)
    os.close(writer)
    assert (run.returncode, run.stderr) == ((0, b"") if arguments == "--help" else (2, None))


@pytest.mark.parametrize(
    ("model", "cause", "other"),
    [
        (lambda table: table["a"] + np.arange(len(table)), "a row's place", "dropout|BatchNorm"),
        (lambda table: table["a"] - table["a"].mean(), "the other rows", "dropout|index"),
        (lambda table: np.random.default_rng().random(len(table)), "random draw", "index"),
    ],
)
def test_answers_that_differ_are_put_down_to_their_own_cause(model, cause, other):
    with pytest.raises(xt.ModelError, match=cause) as caught:
        xt.wrap(model, X.reset_index(drop=True))
    assert not any(word in str(caught.value) for word in other.split("|"))
