"""Group bisection against testing every pair."""

from typing import Any

import numpy as np
import pandas as pd

import xai_torch as xt
from scripts.reproduction.teachers import LONG_RUN, Lines, trained
from trainers.experiment import Split

_SAMPLES = 1000


def _planted(features: int, pairs: int) -> tuple[pd.DataFrame, Any, set[tuple[str, ...]]]:
    """A table, a function of all its features with some random products, and those pairs."""
    random = np.random.default_rng(0)
    everyone = np.transpose(np.triu_indices(features, 1))
    first, second = random.choice(everyone, pairs, replace=False).T

    def function(table: pd.DataFrame) -> Any:
        x = table.to_numpy()
        return x.sum(1) + 3 * (x[:, first] * x[:, second]).sum(1)

    table = pd.DataFrame(random.uniform(-1, 1, (30_000, features))).add_prefix("x")
    return table, function, {(f"x{i}", f"x{j}") for i, j in zip(first, second, strict=True)}


def _screened(model: Any, table: pd.DataFrame, search: str) -> tuple[set[tuple[str, ...]], str]:
    screening = xt.MetaANOVA(
        model, table, samples=_SAMPLES, pair_search=search, progress=False
    ).screen()
    return {
        term for term in screening.terms if len(term) == 2
    }, f"{screening.evaluations / _SAMPLES:,.0f}"


def bisection() -> Lines:
    yield [
        "Model",
        "Pairs to find",
        "Found",
        "Others kept",
        "Evaluations a sample",
        'With `pair_search="direct"`',
    ]
    table, function, wanted = _planted(300, 50)
    found, cost = _screened(function, table, "groups")
    yield [
        "A function of 300 features",
        "50 planted",
        len(found & wanted),
        len(found - wanted),
        cost,
        "not run",
    ]
    table, function, _ = _planted(100, 30)
    y = pd.Series(function(table))
    net = trained("mlp", Split(table, y, table, y, None), LONG_RUN)
    (wanted, direct_cost), (found, cost) = (
        _screened(net, table, search) for search in ("direct", "groups")
    )
    to_find = f"{len(wanted)} that direct tests keep"
    yield [
        "An MLP of 100 features",
        to_find,
        len(found & wanted),
        len(found - wanted),
        cost,
        direct_cost,
    ]
