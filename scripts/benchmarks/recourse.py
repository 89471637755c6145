"""Recourse on Adult, beside DiCE, with default settings and the set-up in the time."""

import io
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from typing import Any

import dice_ml
import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, named
from xai_torch import InputError

_DATA_ROWS, _ROWS, _PEER_ROWS = 20_000, 1000, 25
_FIXED = ["age", "race", "sex", "native_country"]


def recourse(setting: Setting) -> Iterator[Race]:
    path = setting.data / "adult.csv"
    if not path.is_file():
        raise InputError(f"{path} is not there. Name its folder with --data.")
    # DiCE takes no missing values.
    table = pd.read_csv(path).drop(columns=["split", "fnlwgt"]).dropna()
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), object))
    X, y = table.drop(columns="income"), (table["income"] == ">50K").astype(int)
    data, labels, others = X[:_DATA_ROWS], y[:_DATA_ROWS], X[_DATA_ROWS:]
    heads = {
        "a histogram booster": HistGradientBoostingClassifier(random_state=0),
        "a forest of depth 10": RandomForestClassifier(max_depth=10, random_state=0),
    }
    for name, head in heads.items():
        encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        texts = make_column_selector(dtype_exclude="number")
        steps = make_column_transformer((encoder, texts), remainder="passthrough")
        model = make_pipeline(steps, head).fit(data, labels)
        rows = others[model.predict(others) == 0][:_ROWS]
        yield Race(
            f"Recourse, Adult, {name}, {_ROWS:,} rows, with set-up",
            named("dice-ml", "random"),
            partial(_ours, model, data, rows, setting.device),
            partial(_theirs, model, data.assign(income=labels), rows[:_PEER_ROWS]),
            partial(_agreement, model, data, rows[:_PEER_ROWS]),
            50,
            500,
            peer_share=_PEER_ROWS / _ROWS,
        )


def _ours(model: Any, data: pd.DataFrame, rows: pd.DataFrame, device: str) -> pd.DataFrame:
    paxp = xt.PAXp(xt.wrap(model, data, device=device), data)
    return paxp.contrast(rows, fixed=_FIXED).counterfactuals


def _theirs(model: Any, table: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The row itself where it finds none."""
    numbers = list(rows.select_dtypes("number"))
    explainer = dice_ml.Dice(
        dice_ml.Data(dataframe=table, continuous_features=numbers, outcome_name="income"),
        dice_ml.Model(model=model, backend="sklearn"),
        method="random",
    )
    free = [name for name in rows if name not in _FIXED]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        found = explainer.generate_counterfactuals(rows, total_CFs=1, features_to_vary=free)
    parts = []
    for i, one in enumerate(found.cf_examples_list):
        options = [one.final_cfs_df_sparse, one.final_cfs_df, rows[i : i + 1]]
        parts.append(next(part for part in options if part is not None and len(part))[:1])
    return pd.concat(parts)[list(rows)].astype(rows.dtypes)


def _agreement(
    model: Any, data: pd.DataFrame, rows: pd.DataFrame, ours: pd.DataFrame, theirs: pd.DataFrame
) -> str:
    valid, figures = [], []
    for changed in (ours[: len(rows)], theirs):
        changed = changed.set_axis(rows.index)
        is_valid = (model.predict(changed) == 1) & (changed[_FIXED] == rows[_FIXED]).all(axis=1)
        valid.append(is_valid.mean())
        figures.append(_figures(data, rows[is_valid], changed[is_valid]))
    plausible, sizes, distances = zip(*figures, strict=True)
    return agreed(
        valid[0] >= valid[1],
        f"Ours, then the peer's: valid {valid[0]:.0%}, {valid[1]:.0%}; plausible "
        f"{plausible[0]:.0%}, {plausible[1]:.0%}; changes {sizes[0]:.2f}, {sizes[1]:.2f}; "
        f"distance {distances[0]:.2f}, {distances[1]:.2f}",
    )


def _figures(
    data: pd.DataFrame, rows: pd.DataFrame, changed: pd.DataFrame
) -> tuple[float, float, float]:
    """The plausible share, the mean number of changes, and the mean distance."""
    is_plausible = np.ones(len(rows), bool)
    for pair in (["education", "education_num"], ["marital_status", "relationship"]):
        seen = pd.MultiIndex.from_frame(data[pair])
        is_plausible &= pd.MultiIndex.from_frame(changed[pair]).isin(seen)
    is_plausible &= ((changed["capital_gain"] == 0) | (changed["capital_loss"] == 0)).to_numpy()
    differs = changed != rows
    numbers = list(data.select_dtypes("number"))
    moves = (changed[numbers] - rows[numbers]).abs() / data[numbers].std()
    distances = moves.sum(axis=1) + differs.drop(columns=numbers).sum(axis=1)
    return float(is_plausible.mean()), differs.sum(axis=1).mean(), distances.mean()
