"""Whether a model knows the labels of some rows better than it could without having been trained on them.

Beating a model that is cross-validated on the rows proves nothing: one that was trained on far more rows does so
honestly. But what it knows honestly, it can teach. So a student learns from the model's answers on mixtures of half of
the rows, and is scored on the other half. Labels that were learnt by heart cannot be taught that way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import spatial, stats

from xai_torch.errors import InputError, ModelError
from xai_torch.sampling.draws import stream

Numbers = NDArray[np.float64]
Predict = Callable[[Numbers], tuple[Numbers, Numbers]]
"""From encoded rows to those of them that the rules allow, and the model's probabilities or values for these."""

_MIN_ROWS, _MAX_ROWS, _MIXTURES, _NEIGHBOURS = 50, 2000, 10_000, 5
_TREES, _MAX_SPLIT_FEATURES = 30, 16
# Of the reference's loss, the share that an honest model keeps where it has nothing to teach.
_HONEST_SHARE = 0.6
# A model whose student has less than this share of the loss that the labels alone give knows more than these rows.
_TAUGHT_SHARE = 0.5
_STANDARD_ERRORS = 2.5


class Evidence(NamedTuple):
    """The mean squared error of the model, and the least of any model that never saw the scored rows."""

    loss: float
    reference: float


def memorisation(
    rows: Numbers, is_category: NDArray[np.bool_], truth: Numbers, predicted: Numbers, predict: Predict
) -> Evidence | None:
    """Evidence that the model was trained on the rows, or None.

    Args:
        rows: `[n, d]` encoded.
        is_category: `[d]`.
        truth, predicted: `[n, outputs]` the labels, one-hot for classes, and the model's answers.
        predict: Asks the model about further rows.
    """
    random = stream(0, "memorisation")
    # Copies of a row would be on both sides of a split.
    distinct = np.unique(np.nan_to_num(np.column_stack([rows, truth]), nan=-np.inf), axis=0, return_index=True)[1]
    chosen = random.permutation(distinct)[:_MAX_ROWS]
    rows, truth, losses = rows[chosen], truth[chosen], _losses(predicted[chosen], truth[chosen])
    if len(rows) < _MIN_ROWS:
        return None
    untaught = _cross_validated(rows, truth, lambda half: (rows[half], truth[half]))
    if losses.mean() >= _HONEST_SHARE * untaught.mean():
        return None
    try:
        taught = _cross_validated(rows, truth, lambda half: predict(_mixtures(rows[half], is_category, random)))
    except (InputError, ModelError):
        # The explainers say what is wrong with a model that fails on mixtures.
        return None
    gain = min(1.0, taught.mean() / untaught.mean())
    if gain < _TAUGHT_SHARE:
        return None
    reference = min(taught, untaught, key=np.mean)
    # The more the student gained, the more it may have left unlearnt.
    share = _HONEST_SHARE * gain**2
    # A model with that share of the reference's mistakes has that share of their variance.
    error = np.sqrt(max(share * reference.var(), losses.var()) / len(rows))
    if share * reference.mean() - losses.mean() <= _STANDARD_ERRORS * error:
        return None
    return Evidence(float(losses.mean()), float(reference.mean()))


def _losses(predicted: Numbers, truth: Numbers) -> Numbers:
    losses: Numbers = ((predicted - truth) ** 2).sum(1)
    return losses


def _cross_validated(rows: Numbers, truth: Numbers, examples: Callable[[slice], tuple[Numbers, Numbers]]) -> Numbers:
    """Each row's loss under a forest or a linear model, whichever is better, fitted to the other half's examples."""
    # scikit-learn takes a second to import
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.linear_model import Ridge

    halves, width = (slice(0, None, 2), slice(1, None, 2)), rows.shape[1]
    forest = ExtraTreesRegressor(
        _TREES, min_samples_leaf=2, max_features=min(width, _MAX_SPLIT_FEATURES), random_state=0
    )
    learners, scaled = (forest, Ridge()), _scaler(rows)
    predictions = np.empty((len(learners), *truth.shape))
    for seen, held_out in (halves, halves[::-1]):
        inputs, targets = examples(seen)
        for learner, predicted in zip(learners, predictions, strict=True):
            learner.fit(scaled(inputs), targets[:, 0] if targets.shape[1] == 1 else targets)
            predicted[held_out] = learner.predict(scaled(rows[held_out])).reshape(-1, truth.shape[1])
    return min((_losses(predicted, truth) for predicted in predictions), key=np.mean)


def _scaler(rows: Numbers) -> Callable[[Numbers], Numbers]:
    """Standardises the columns, with a missing value below all others."""
    present = np.ma.masked_invalid(rows)
    centre, spread = present.mean(0).filled(0), present.std(0).filled(0)
    spread[spread == 0] = 1
    below = (present.min(0).filled(0) - centre) / spread - 1
    return lambda cells: np.where(np.isnan(cells), below, (cells - centre) / spread)


def _mixtures(rows: Numbers, is_category: NDArray[np.bool_], random: Any) -> Numbers:
    """The rows, and rows whose every cell comes from one of two: near neighbours for half of them, else any two."""
    ranks = stats.rankdata(np.nan_to_num(rows, nan=-np.inf), axis=0) / len(rows)
    # The codes of levels have no order, so numbers say more about who is near.
    ranks[:, is_category] /= 2
    neighbours = spatial.KDTree(ranks).query(ranks, _NEIGHBOURS + 1)[1][:, 1:]
    first = random.integers(len(rows), size=_MIXTURES)
    near = neighbours[first, random.integers(_NEIGHBOURS, size=_MIXTURES)]
    second = np.where(random.random(_MIXTURES) < 0.5, near, random.integers(len(rows), size=_MIXTURES))
    mixed = np.where(random.random((_MIXTURES, rows.shape[1])) < 0.5, rows[first], rows[second])
    return np.concatenate([rows, mixed])
