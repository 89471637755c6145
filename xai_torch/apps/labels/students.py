"""Reference models for labelled rows. Each learns from examples of one half of them, and is scored on the other."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import spatial, stats

Numbers = NDArray[np.float64]
Examples = tuple[Numbers, Numbers]
"""`[n, d]` encoded rows and their `[n, outputs]` targets."""

HALVES = (slice(0, None, 2), slice(1, None, 2))
_MIXTURES, _NEIGHBOURS = 10_000, 5
_TREES, _MAX_SPLIT_FEATURES = 30, 16
_INVERSE_TEMPERATURES = (1, 2, 4)


class Scored(NamedTuple):
    """`losses` are `[n]` squared errors on the labelled rows, and `answers` are for further rows."""

    losses: Numbers
    answers: Numbers


def scored(
    candidates: Sequence[tuple[Numbers, Numbers]], truth: Numbers, has_classes: bool
) -> Scored:
    """The best of several pairs of predictions, for the labelled rows and for further ones.

    Probabilities may be sharpened first, so that a forest's caution neither hides nor feigns what it knows.
    """
    if has_classes:
        candidates = [
            (_sharpened(predicted, power), _sharpened(answers, power))
            for predicted, answers in candidates
            for power in _INVERSE_TEMPERATURES
        ]
    options = [
        Scored(squared_errors(predicted, truth), answers) for predicted, answers in candidates
    ]
    return min(options, key=lambda option: option.losses.mean())


def squared_errors(predicted: Numbers, truth: Numbers) -> Numbers:
    errors: Numbers = ((predicted - truth) ** 2).sum(1)
    return errors


def cross_validated(
    rows: Numbers,
    truth: Numbers,
    has_classes: bool,
    examples: Sequence[Examples],
    further: Sequence[Numbers] = (),
) -> Scored:
    """The better of a forest and a linear model.

    Args:
        examples: For each of `HALVES`, what the student of the other half's labels learns from.
        further: For each of `HALVES`, more rows to answer along with it.
    """
    # scikit-learn takes a second to import
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.linear_model import Ridge

    features, outputs, scaled = (
        min(rows.shape[1], _MAX_SPLIT_FEATURES),
        truth.shape[1],
        _scaler(rows),
    )
    candidates = []
    for student in (
        ExtraTreesRegressor(_TREES, min_samples_leaf=2, max_features=features, random_state=0),
        Ridge(),
    ):
        predicted, answers = np.empty(truth.shape), []
        for number, half in enumerate(HALVES):
            inputs, targets = examples[1 - number]
            student.fit(scaled(inputs), targets[:, 0] if outputs == 1 else targets)
            asked = np.concatenate([rows[half], *further[number : number + 1]])
            predicted[half], rest = np.split(
                student.predict(scaled(asked)).reshape(-1, outputs), [len(rows[half])]
            )
            answers.append(rest)
        candidates.append((predicted, np.concatenate(answers)))
    return scored(candidates, truth, has_classes)


def mixtures(rows: Numbers, is_category: NDArray[np.bool_], random: Any) -> Numbers:
    """The rows, and rows whose every cell comes from one of two: near neighbours for half of them, else any two."""
    ranks = stats.rankdata(np.nan_to_num(rows, nan=-np.inf), axis=0) / len(rows)
    # The codes of levels have no order, so numbers say more about who is near.
    ranks[:, is_category] /= 2
    neighbours = spatial.KDTree(ranks).query(ranks, _NEIGHBOURS + 1)[1][:, 1:]
    first = random.integers(len(rows), size=_MIXTURES)
    near = neighbours[first, random.integers(_NEIGHBOURS, size=_MIXTURES)]
    second = np.where(
        random.random(_MIXTURES) < 0.5, near, random.integers(len(rows), size=_MIXTURES)
    )
    mixed = np.where(random.random((_MIXTURES, rows.shape[1])) < 0.5, rows[first], rows[second])
    return np.concatenate([rows, mixed])


def _sharpened(probabilities: Numbers, power: int) -> Numbers:
    weights = probabilities.clip(1e-9, 1) ** power
    shares: Numbers = weights / weights.sum(1, keepdims=True)
    return shares


def _scaler(rows: Numbers) -> Callable[[Numbers], Numbers]:
    """Standardises the columns, with a missing value below all others."""
    present = np.ma.masked_invalid(rows)
    centre, spread = present.mean(0).filled(0), present.std(0).filled(0)
    spread[spread == 0] = 1
    below = (present.min(0).filled(0) - centre) / spread - 1
    return lambda cells: np.where(np.isnan(cells), below, (cells - centre) / spread)
