"""The error of sampled Shapley values, and how well each game recovers known contributions."""

from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import comb

import xai_torch as xt
from scripts.reproduction.teachers import Lines, trained
from trainers.experiment import Split

_ROWS, _SEEDS, _TRUE_BUDGET = 6, 5, 100_000


@cache
def _net(d: int) -> tuple[xt.BlackBox, pd.DataFrame]:
    """A ReLU net that has learnt a sum of single features, products and waves."""
    random = np.random.default_rng(d)
    x = random.normal(size=(5000, d))
    y = pd.Series(
        x @ random.normal(size=d)
        + (x * np.roll(x, 1, 1))[:, ::2].sum(1)
        + np.sin(2 * x[:, ::3]).sum(1)
    )
    table = pd.DataFrame(x).add_prefix("x")
    return xt.wrap(trained("mlp", Split(table, y, table, y, None)), table, output="value"), table


def planted_cnf(d: int, count: int, size: int, seed: int = 0) -> list[list[int]]:
    """Random clauses, all of which a hidden coalition obeys."""
    random = np.random.default_rng(seed)
    hidden, clauses = random.choice([-1, 1], d), list[list[int]]()
    while len(clauses) < count:
        features, signs = random.choice(d, size, replace=False), random.choice([-1, 1], size)
        if (signs == hidden[features]).any():
            clauses.append(((features + 1) * signs).tolist())
    return clauses


def errors() -> Lines:
    yield ["Features", "Rules", "Budget", "Design", "Relative error", "Within two standard errors"]
    cases: list[tuple[int, str, list[list[int]], int, str]] = [
        (12, "none", [], 1024, "auto"),
        (50, "none", [], 2048, "auto"),
        (50, "none", [], 2048, "flips"),
        (50, "10 of two literals", planted_cnf(50, 10, 2), 2048, "auto"),
        (50, "50 of two literals", planted_cnf(50, 50, 2), 2048, "auto"),
        (14, "30 of three literals", planted_cnf(14, 30, 3), 2048, "gibbs"),
        (30, "60 of three literals", planted_cnf(30, 60, 3), 2048, "auto"),
        (30, "60 of three literals", planted_cnf(30, 60, 3), 2048, "gibbs"),
    ]
    for d, name, clauses, budget, design in cases:
        box, table = _net(d)
        options: dict[str, Any] = {"rules": xt.Rules.from_cnf(clauses), "background": table[-32:]}
        truth = (
            xt.LogicSHAP(box, table, **options, budget=_TRUE_BUDGET, random_state=99)
            .explain(table[:_ROWS])
            .values
        )
        explainers = (
            xt.LogicSHAP(box, table, **options, budget=budget, design=design, random_state=s)
            for s in range(_SEEDS)
        )
        runs = [explainer.explain(table[:_ROWS]) for explainer in explainers]
        error = np.mean([run.recovery(truth).relative_error for run in runs])
        covered = np.mean(
            [
                ((run.values - truth).abs() <= 2 * run.stderr)[truth != 0].double().mean()
                for run in runs
            ]
        )
        yield [d, name, f"{budget:,}", f"`{runs[0].design}`", f"{error:.1%}", f"{covered:.0%}"]


def recovery() -> Lines:
    yield ["`value`", "Relative error", "Rank correlation", "Change under noise"]
    d, random = 6, np.random.default_rng(0)
    covariance, slopes = (
        0.7 ** np.abs(np.subtract.outer(range(d), range(d))),
        np.array([3, 0, -2, 1, 0, 2.0]),
    )
    data = random.multivariate_normal(np.zeros(d), covariance, 5000)
    rows, truth = random.multivariate_normal(np.zeros(d), covariance, 50), np.zeros((50, d))
    for known in map(np.array, product([False, True], repeat=d)):
        v = rows[:, known] @ np.linalg.solve(
            covariance[known][:, known], covariance[known] @ slopes
        )
        truth += v[:, None] * np.where(known, 1, -1) / (d * comb(d - 1, known.sum() - known))
    for value in ("marginal", "knn", "kernel", "gaussian", "copula"):
        shap = xt.LogicSHAP(lambda x: x @ slopes, data, value=value)
        found, change = (
            shap.explain(rows).recovery(truth).mean(),
            shap.robustness(rows).relative_change.mean(),
        )
        yield [
            f"`{value}`",
            f"{found.relative_error:.1%}",
            f"{found.rank_correlation:.2f}",
            f"{change:.1%}",
        ]
