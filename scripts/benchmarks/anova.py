"""Screening pairs."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from interpret.utils import measure_interactions
from sklearn.metrics import roc_auc_score
from torch import nn

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, named
from scripts.benchmarks.samples import Array, OnArrays, mlp, table
from trainers.synthetic import FUNCTIONS

_ROWS, _MANY_FEATURES = 20_000, 50
Scores = dict[tuple[int, ...], float]


class _Case(NamedTuple):
    net: nn.Module
    x: Array
    true_pairs: set[tuple[int, ...]]


def screening(setting: Setting) -> Iterator[Race]:
    """Ours is the whole default `screen()`, from the net and its data. FAST gets the same."""
    functions = []
    for function in FUNCTIONS.values():
        xy = function.table(_ROWS, 0).to_numpy()
        net = mlp(xy[:, :-1], xy[:, -1], 2000).to(setting.device)
        pairs = {tuple(int(name[1:]) - 1 for name in pair) for pair in function.pairs}
        functions.append(_Case(net, xy[:, :-1], pairs))
    x, y = table(_ROWS, _MANY_FEATURES)
    planted = {tuple(sorted((j, (j - 1) % x.shape[1]))) for j in range(0, x.shape[1], 2)}
    wide = [_Case(mlp(x, y, 2000).to(setting.device), x, planted)]
    for job, cases, options in (
        ("MLPs of F1 to F10", functions, {}),
        (f"an MLP of {_MANY_FEATURES} features", wide, {}),
        (
            "the ten with `samples=32, max_order=2`",
            functions,
            {"samples": 32, "max_order": 2},
        ),
    ):
        yield Race(
            f"Pair screening, {job}, with set-up",
            named("interpret-core", "FAST"),
            partial(_each, partial(_screened, options), cases),
            partial(_each, _fast, cases),
            partial(_agreement, cases),
            floor=0 if options else 2,
            goal=0 if options else 10,
        )


def _each(score: Callable[[_Case], Scores], cases: list[_Case]) -> list[Scores]:
    return list(map(score, cases))


def _screened(options: dict[str, Any], case: _Case) -> Scores:
    found = xt.MetaANOVA(case.net, case.x, progress=False, **options).screen()
    terms = [tuple(int(name[1:]) for name in term) for term in found.candidates]
    return dict(zip(terms, found.scores.tolist(), strict=True))


def _fast(case: _Case) -> Scores:
    """FAST ranks the pairs in what the main effects leave."""
    x, y = case.x, OnArrays(case.net)(case.x)
    options = {"feature_types": ["continuous"] * x.shape[1], "objective": "rmse"}
    return dict(measure_interactions(x, y, init_score=_main_effects(x, y), **options))


def _main_effects(x: Array, y: Array) -> Any:
    """By least squares on eight hinges a feature, which is far quicker than interpret's EBM."""
    knots = np.quantile(x, np.linspace(0, 0.875, 8), axis=0).T
    hinges = np.maximum(x[..., None] - knots, 0).reshape(len(x), -1)
    hinges -= hinges.mean(0)
    return y.mean() + hinges @ np.linalg.solve(hinges.T @ hinges, hinges.T @ y)


def _agreement(cases: list[_Case], ours: list[Scores], theirs: list[Scores]) -> str:
    mine, other = (np.mean(list(map(_auroc, cases, side))) for side in (ours, theirs))
    return agreed(mine >= other, f"AUROC {mine:.3f}; the peer's {other:.3f}")


def _auroc(case: _Case, scores: Scores) -> float:
    """A pair that was ruled out without a score of its own counts as 0."""
    pairs = list(combinations(range(case.x.shape[1]), 2))
    truth = [pair in case.true_pairs for pair in pairs]
    return float(roc_auc_score(truth, [scores.get(pair, 0.0) for pair in pairs]))
