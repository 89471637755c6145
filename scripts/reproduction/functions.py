"""Experiments on F1 to F10, whose interactions are known."""

from functools import cache
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import xai_torch as xt
from scripts.reproduction.teachers import LONG_RUN, Lines, timed_surrogate, trained
from scripts.reproduction.teachers import NAMES as TEACHERS
from trainers.experiment import Experiment, Split
from trainers.synthetic import FUNCTIONS, NAMES

_PAIRS = list(combinations(NAMES, 2))
_MODELS = {"function": "True function", **TEACHERS}
_NOTABLE_SHARE = 1e-3


@cache
def _split(name: str) -> Split:
    return Experiment(data=name).split()


@cache
def _box(name: str, kind: str) -> xt.BlackBox:
    split = _split(name)
    return xt.wrap(
        _Formula(name) if kind == "function" else trained(kind, split, LONG_RUN), split.X
    )


class _Formula(torch.nn.Module):
    """As a module, a function gets tensors, and autograd can follow it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.forward = FUNCTIONS[name]


def _anova(name: str, kind: str, **options: Any) -> xt.MetaANOVA:
    return xt.MetaANOVA(_box(name, kind), _split(name).X, progress=False, **options)


@cache
def _is_notable(name: str) -> Any:
    return _anova(name, "function", samples=50_000).score(_PAIRS).numpy() >= _NOTABLE_SHARE


def _mean_aurocs(kind: str, **options: Any) -> str:
    """Over all pairs, and without the true pairs that carry under 0.1% of the variance."""
    results = []
    for name, function in FUNCTIONS.items():
        scores = _anova(name, kind, **options).score(_PAIRS).numpy()
        is_true = np.array([pair in function.pairs for pair in _PAIRS])
        counted = ~is_true | _is_notable(name)
        results.append(
            [roc_auc_score(is_true, scores), roc_auc_score(is_true[counted], scores[counted])]
        )
    return "{:.3f} ({:.3f})".format(*np.mean(results, 0))


def auroc() -> Lines:
    yield ["`estimator`", *_MODELS.values()]
    for estimator in ("secant", "central", "autograd"):
        has_none = ("forest", "xgboost") if estimator == "autograd" else ()
        cells = [
            "no gradients" if kind in has_none else _mean_aurocs(kind, estimator=estimator)
            for kind in _MODELS
        ]
        yield [f"`{estimator}`", *cells]


def steps() -> Lines:
    yield ["`step`", *_MODELS.values()]
    for step in (0.01, 0.03, 0.1, 0.3, 1):
        yield [
            f"{step:g}",
            *(_mean_aurocs(kind, estimator="central", step=step) for kind in _MODELS),
        ]


def taus() -> Lines:
    total = sum(len(function.pairs) for function in FUNCTIONS.values())
    yield ["Rule", f"True pairs kept, of {total}", "False pairs kept"]
    rules: dict[str, dict[str, Any]] = {"`variance`": {}}
    rules |= {
        f"`relative`, `tau={tau}`": {"selection": "relative", "tau": tau}
        for tau in (0.01, 0.03, 0.1, 0.3)
    }
    for rule, options in rules.items():
        terms = {name: _anova(name, "mlp", **options).screen().terms for name in FUNCTIONS}
        are_true = [
            term in FUNCTIONS[name].pairs
            for name in terms
            for term in terms[name]
            if len(term) == 2
        ]
        yield [rule, sum(are_true), len(are_true) - sum(are_true)]


def orders() -> Lines:
    yield ["`max_order`", "Mean R²", "Least R²", "Mean terms", "Most CPU-seconds"]
    for order in (1, 2, 3, 4, None):
        nims, seconds = zip(
            *(timed_surrogate(_box(name, "mlp"), _split(name), order) for name in FUNCTIONS),
            strict=True,
        )
        fidelities = [nim.fidelity for nim in nims]
        terms = fmean(len(nim.terms) for nim in nims)
        yield [
            order or "Default",
            f"{fmean(fidelities):.4f}",
            f"{min(fidelities):.4f}",
            round(terms),
            f"{max(seconds):.1f}",
        ]
