"""Screening pairs."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import combinations
from typing import Any

import numpy as np
import shapiq
from interpret.utils import measure_interactions
from sklearn.metrics import roc_auc_score
from torch import nn

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, first_to_reach, named
from scripts.benchmarks.samples import Array, OnArrays, mlp
from trainers.synthetic import FUNCTIONS

_PAIRS = list(combinations(range(10), 2))
_NEARLY = 0.01

Scorer = Callable[[nn.Module, Array, int], Any]


def screening(setting: Setting) -> Iterator[Race]:
    """Each side takes the fewest rows that bring it within 0.01 of the best AUROC both reach."""
    tables = [function.table(20_000, 0).to_numpy() for function in FUNCTIONS.values()]
    cases = [(mlp(xy[:, :-1], xy[:, -1], 2000).to(setting.device), xy[:, :-1]) for xy in tables]
    truths = [
        [(f"x{i + 1}", f"x{j + 1}") in function.pairs for i, j in _PAIRS]
        for function in FUNCTIONS.values()
    ]

    def scores(scorer: Scorer, rows: int) -> list[Any]:
        return [scorer(net, x, rows) for net, x in cases]

    def auroc(found: list[Any]) -> float:
        return float(np.mean(list(map(roc_auc_score, truths, found))))

    def agreement(sizes: list[int], ours: Any, theirs: Any) -> str:
        finding = f"AUROC {auroc(ours):.3f} from {sizes[0]:,} rows; "
        finding += f"the peer's {auroc(theirs):.3f} from {sizes[1]:,}"
        return agreed(auroc(ours) > auroc(theirs) - _NEARLY, finding)

    quality = cache(lambda scorer, rows: auroc(scores(scorer, rows)))
    doubling = [2**k for k in range(2, 15)]
    for peer, scorer, ladder in (
        (named("interpret-core", "FAST"), _fast, doubling[6:]),
        (named("shapiq"), _shapiq, doubling[:4]),
    ):
        level = (
            min(max(quality(scorer, rows) for rows in ladder), quality(_secants, 2048)) - _NEARLY
        )
        sizes = [
            first_to_reach(level, partial(quality, side), steps)
            for side, steps in ((_secants, doubling), (scorer, ladder))
        ]
        sides = partial(scores, _secants, sizes[0]), partial(scores, scorer, sizes[1])
        yield Race(
            "Pair screening, MLPs of F1 to F10, at equal AUROC",
            peer,
            *sides,
            partial(agreement, sizes),
            4,
            20,
        )


def _secants(net: nn.Module, x: Array, rows: int) -> Any:
    pairs = [(f"x{i}", f"x{j}") for i, j in _PAIRS]
    return xt.MetaANOVA(net, x[: max(rows, 256)], samples=rows).score(pairs).cpu()


def _fast(net: nn.Module, x: Array, rows: int) -> Any:
    """The main effects come from least squares on hinges, far quicker than from boosting."""
    x, y = x[:rows], OnArrays(net)(x[:rows])
    hinges = np.maximum(
        x[..., None] - np.quantile(x, np.linspace(0, 0.875, 8), axis=0).T, 0
    ).reshape(rows, -1)
    hinges -= hinges.mean(0)
    additive = y.mean() + hinges @ np.linalg.solve(hinges.T @ hinges, hinges.T @ y)
    strengths = dict(
        measure_interactions(
            x, y, init_score=additive, feature_types=["continuous"] * 10, objective="rmse"
        )
    )
    return [strengths[pair] for pair in _PAIRS]


def _shapiq(net: nn.Module, x: Array, rows: int) -> Any:
    explainer = shapiq.TabularExplainer(
        OnArrays(net), x[-256:], index="SII", sample_size=4, random_state=0
    )
    found = [explainer.explain(row, budget=256) for row in x[:rows]]
    return np.square([[values[pair] for pair in _PAIRS] for values in found]).mean(0)
