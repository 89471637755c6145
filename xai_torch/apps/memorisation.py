"""Whether a model knows some rows' labels better than it could without training on them.

Beating a model that is cross-validated on the rows proves nothing: one that was trained on far
more rows does so honestly. The question is how much of the cross-validated loss is noise, which
nothing honest removes. Two things bound that: how well a student copies the model, and how fast
students improve with more to learn from.

It is a heuristic. Its constants keep honest models clear of it, and so it misses mild overfit.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import spatial, stats

from xai_torch.data.infinities import is_infinite
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError, ModelError

Numbers = NDArray[np.float64]
Examples = tuple[Numbers, Numbers]
"""`[n, d]` encoded rows and their `[n, outputs]` targets."""

HALVES = (slice(0, None, 2), slice(1, None, 2))
_MIXTURES, _NEIGHBOURS = 10_000, 5
MOST_CALLS = len(HALVES) * _MIXTURES
_TREES, _MAX_SPLIT_FEATURES = 30, 16
_INVERSE_TEMPERATURES = (1, 2, 4)
_MIN_ROWS, _MIN_CLASS_ROWS, _MAX_ROWS, _COMPARED_ROWS = 50, 10, 2000, 1000
# Of the labels' variance. A task that a student solves this well is easy, or has a leak.
_MIN_NOISE = 0.03
# Of the student's loss: the most that is asked of an honest model, and the least of a classifier.
_MAX_SHARE, _MIN_CLASSIFIER_SHARE = 0.7, 0.1
# Margins for too high an estimate of the noise, and for a student that is worse on real rows.
_NOISE_SHARE, _COPY_MARGIN = 0.6, 1.3
_STANDARD_ERRORS = 2


class Scored(NamedTuple):
    """`losses` are `[n]` squared errors on the labelled rows. `answers` are for further rows."""

    losses: Numbers
    answers: Numbers


def scored(
    candidates: Sequence[tuple[Numbers, Numbers]], truth: Numbers, has_classes: bool
) -> Scored:
    """The best of several pairs of predictions, for the labelled rows and for further ones.

    Probabilities may be sharpened first, so that a forest's caution neither hides nor feigns what
    it knows.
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

    features = min(rows.shape[1], _MAX_SPLIT_FEATURES)
    outputs = truth.shape[1]
    scaled = _scaler(rows)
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
            found = student.predict(scaled(asked)).reshape(-1, outputs)
            predicted[half], rest = np.split(found, [len(rows[half])])
            answers.append(rest)
        candidates.append((predicted, np.concatenate(answers)))
    return scored(candidates, truth, has_classes)


def mixtures(rows: Numbers, is_category: NDArray[np.bool_], random: Any) -> Numbers:
    """The rows, and mixtures of two: of near neighbours for half of them, else of any two."""
    ranks = stats.rankdata(np.nan_to_num(rows, nan=-np.inf), axis=0) / len(rows)
    # The codes of levels have no order, so numbers say more about who is near.
    ranks[:, is_category] /= 2
    neighbours = spatial.KDTree(ranks).query(ranks, _NEIGHBOURS + 1)[1][:, 1:]
    first = random.integers(len(rows), size=_MIXTURES)
    near = neighbours[first, random.integers(_NEIGHBOURS, size=_MIXTURES)]
    is_near = random.random(_MIXTURES) < 0.5
    second = np.where(is_near, near, random.integers(len(rows), size=_MIXTURES))
    mixed = np.where(random.random((_MIXTURES, rows.shape[1])) < 0.5, rows[first], rows[second])
    return np.concatenate([rows, mixed])


def _sharpened(probabilities: Numbers, power: int) -> Numbers:
    weights = probabilities.clip(1e-9, 1) ** power
    shares: Numbers = weights / weights.sum(1, keepdims=True)
    return shares


def _scaler(rows: Numbers) -> Callable[[Numbers], Numbers]:
    """Standardises the columns, with infinities at the ends and a missing value below those."""
    present = np.ma.masked_where(np.isnan(rows) | is_infinite(rows), rows)
    centre, spread = present.mean(0).filled(0), present.std(0).filled(0)
    spread[spread == 0] = 1
    low, high = ((end.filled(0) - centre) / spread for end in (present.min(0), present.max(0)))

    def scaled(cells: Numbers) -> Numbers:
        ends = np.where(cells < 0, low - 0.5, high + 0.5)
        standard = np.where(is_infinite(cells), ends, (cells - centre) / spread)
        return np.asarray(np.where(np.isnan(cells), low - 1, standard))

    return scaled


class Subject(NamedTuple):
    """The model under test.

    Attributes:
        predict: From encoded rows to those that the rules allow, and the model's probabilities or
            values for these.
        is_category: `[d]`.
        is_fitted: It is known to have been fitted to labels. A function may instead be what made
            them.
        fits_leaves: Whether it is a booster whose leaves were fitted to the rows. It is asked only
            if that matters.
    """

    predict: Callable[[Numbers], Examples]
    is_category: NDArray[np.bool_]
    has_classes: bool
    is_fitted: bool
    fits_leaves: Callable[[], bool]


class Evidence(NamedTuple):
    """The model's mean squared error, and the least of any student that never saw the rows."""

    loss: float
    reference: float


def memorisation(
    model: Subject, rows: Numbers, truth: Numbers, predicted: Numbers
) -> Evidence | None:
    """Evidence that the model was trained on the rows, or None.

    Args:
        rows: `[n, d]` encoded.
        truth, predicted: `[n, outputs]` the labels, one-hot for classes, and the model's answers.
    """
    random = stream(0, "memorisation")
    # Copies of a row would be on both sides of a split.
    labelled = np.nan_to_num(np.column_stack([rows, truth]), nan=-np.inf)
    distinct = np.unique(labelled, axis=0, return_index=True)[1]
    chosen = random.permutation(distinct)[:_MAX_ROWS]
    rows, truth, predicted = rows[chosen], truth[chosen], predicted[chosen]
    if len(rows) < max(_MIN_ROWS, _MIN_CLASS_ROWS * truth.shape[1]):
        return None
    least = _MIN_NOISE * truth.var(0).sum()
    halves = [(rows[half], truth[half]) for half in HALVES]
    untaught = cross_validated(rows, truth, model.has_classes, halves).losses
    losses = scored([(predicted, predicted)], truth, model.has_classes).losses
    if untaught.mean() <= least or not _is_below(losses, untaught, 1):
        return None
    if model.fits_leaves():
        return Evidence(float(squared_errors(predicted, truth).mean()), float(untaught.mean()))
    if not _is_below(losses, untaught, _MAX_SHARE):
        return None

    try:
        examples = [
            model.predict(mixtures(rows[half], model.is_category, random)) for half in HALVES
        ]
    except (InputError, ModelError):
        # The explainers say what is wrong with a model that fails on mixtures.
        return None
    compared = [inputs[-_COMPARED_ROWS:] for inputs, _ in examples]
    taught, copied = cross_validated(rows, truth, model.has_classes, examples, compared)
    reference = min(taught, untaught, key=np.mean)
    if reference.mean() <= least:
        return None

    # What the student fails to copy may be true knowledge. The rest of its loss is noise.
    answers = np.concatenate([outputs[-_COMPARED_ROWS:] for _, outputs in examples])
    sharpened = scored([(predicted, answers)], truth, model.has_classes).answers
    copy_error = squared_errors(copied, sharpened).mean()
    share = _NOISE_SHARE * (1 - _COPY_MARGIN * copy_error / reference.mean())
    if model.is_fitted:
        # Where a teacher and more rows help little, most of the loss is noise too.
        # A step is four times the rows, so the model may have had 64 times as many.
        gain = reference.mean() / untaught.mean()
        step = min(1.0, untaught.mean() / _loss_from_a_quarter(rows, truth, model.has_classes))
        floor = _MIN_CLASSIFIER_SHARE if model.has_classes else 0
        share = max(share, _MAX_SHARE * gain * step**3, floor)
    if not _is_below(losses, reference, share):
        return None
    return Evidence(float(squared_errors(predicted, truth).mean()), float(reference.mean()))


def _loss_from_a_quarter(rows: Numbers, truth: Numbers, has_classes: bool) -> float:
    """The cross-validated loss of students that learn from a quarter of the labelled rows."""
    losses = []
    for start in range(4):
        examples = [(rows[half][start::4], truth[half][start::4]) for half in HALVES]
        losses.append(cross_validated(rows, truth, has_classes, examples).losses)
    return float(np.mean(losses))


def _is_below(losses: Numbers, reference: Numbers, share: float) -> bool:
    """Whether the mean loss is less than a share of the reference's, beyond chance."""
    # A model with that share of the reference's mistakes has that share of their variance.
    error = np.sqrt(max(share * reference.var(), losses.var()) / len(losses))
    return bool(share * reference.mean() - losses.mean() > _STANDARD_ERRORS * error)
