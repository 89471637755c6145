"""A row's difficulty: how large a regressor's error on it is likely to be, learned from others.

Residuals are divided by it, as in normalised conformal prediction (Papadopoulos et al., 2008). Any
difficulty keeps the coverage, if the rows that it was learned from give no residuals.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special
from torch import Tensor

from xai_torch.calibration.conformal import rows_needed
from xai_torch.core.game import Game
from xai_torch.devices import to_device
from xai_torch.errors import InputError
from xai_torch.models.wrapping import box_for

Numbers = NDArray[np.float64]
# The most rows that each kind learns from. It never takes more than half.
MAX_LEARNING_ROWS = {"auto": 2500, "forest": 10_000}
_MIN_ROWS = 200
# Each factor is a multiple of the mean error, and this keeps it above 0.
_FLOOR = 0.05
_KNOTS, _ROWS_PER_KNOT = 10, 25
_TREES, _MAX_FOREST_FEATURES, _MAX_SPLIT_FEATURES = 40, 200, 12
# The chance that one test takes errors of one size for unequal ones.
_FALSE_ALARM = 0.005
# scikit-learn's trees read float32.
_LARGEST_CELL = 1e30


def min_rows(confidence: float) -> int:
    """The fewest rows of which `"auto"` sets half aside. The rest have a few beyond each end."""
    return max(_MIN_ROWS, 5 * rows_needed(confidence))


class Curve(NamedTuple):
    """A broken line through knots, which is level beyond the outer ones."""

    knots: Tensor
    heights: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        right = torch.searchsorted(self.knots, x.contiguous()).clamp(1, len(self.knots) - 1)
        share = (x - self.knots[right - 1]) / (self.knots[right] - self.knots[right - 1])
        return torch.lerp(self.heights[right - 1], self.heights[right], share.clamp(0, 1))


@dataclass(frozen=True)
class Difficulty:
    """The product of a curve over the prediction and a forest over the features. One may be absent.

    Attributes:
        centre: The residual from which errors are measured.
    """

    curve: Curve | None
    forest: Game | None
    centre: float = 0.0

    def __call__(self, rows: Tensor, predictions: Tensor) -> Tensor:
        """`[n]` positive numbers."""
        difficulty = torch.ones_like(predictions)
        if self.curve is not None:
            difficulty = self.curve(predictions) + _FLOOR
        if self.forest is not None:
            factors = self.forest.using().evaluate(_cells(rows))[:, 0]
            difficulty = difficulty * (factors + _FLOOR)
        return difficulty


def error_forest(rows: Tensor, residuals: Tensor) -> Difficulty:
    """`difficulty="forest"`: a random forest of the errors, whether or not they differ."""
    from sklearn.ensemble import RandomForestRegressor  # It takes a second to import

    if not len(rows):
        raise InputError(
            'difficulty="forest" sets half of the calibration rows aside, and there is only one.'
        )
    errors = residuals.abs()
    cells = _cells(rows).cpu().numpy()
    forest = RandomForestRegressor(_TREES, min_samples_leaf=25, random_state=0)
    forest.fit(cells, (errors / errors.mean()).nan_to_num(1.0).cpu().numpy())
    return Difficulty(None, Game(box_for(forest, cells, device=rows.device)))


def learned_difficulty(
    rows: Tensor | None, predictions: Tensor, residuals: Tensor, rounding: float
) -> Difficulty | None:
    """`difficulty="auto"`: each factor that the errors show beyond chance, or None if neither.

    Args:
        rows: None where the features are the elements of an image or a sequence.
        rounding: Errors up to this size are none.
    """
    centre = float(np.median(residuals.cpu().numpy()))
    errors = (residuals - centre).abs().cpu().numpy()
    # One wild label must not widen the intervals of all rows like it.
    errors = errors.clip(max=np.quantile(errors, 0.99))
    if errors.max() <= rounding:
        return None
    errors = errors / errors.mean()
    curve = _error_curve(predictions, errors)
    if curve is not None:
        errors = errors / (curve(predictions).cpu().numpy() + _FLOOR)
    forest = None
    if rows is not None and rows.shape[1] <= _MAX_FOREST_FEATURES:
        forest = _error_trees(rows, errors)
    return None if curve is None and forest is None else Difficulty(curve, forest, centre)


def ranges_of(values: Numbers, most: int, min_size: int) -> NDArray[np.intp]:
    """`[n]` a range's number for each value. Ranges are about equally full, and split no ties."""
    ordered, n = np.sort(values), len(values)
    count = max(1, min(most, n // min_size))
    quantiles = ordered[np.arange(1, count) * n // count - 1]
    starts, stops = ordered.searchsorted(quantiles), ordered.searchsorted(quantiles, "right")
    # A value that fills a range gets one to itself.
    cuts = np.union1d(stops, starts[stops - starts >= n // count])
    edges: list[float] = []
    taken = 0
    for cut in cuts.tolist():
        if min(cut - taken, n - cut) >= min_size:
            edges.append(ordered[cut - 1])
            taken = cut
    return np.searchsorted(edges, values)


def _error_curve(predictions: Tensor, errors: Numbers) -> Curve | None:
    """The mean error in each range of the prediction."""
    values = predictions.cpu().numpy()
    ranges = ranges_of(values, _KNOTS, _ROWS_PER_KNOT)
    sizes = np.bincount(ranges)
    if len(sizes) < 2:
        return None
    # A trend is found in fewer rows, and the Kruskal-Wallis test finds any other shape.
    trend = 2 * special.ndtr(-abs(_z_score(values, errors)))
    if min(trend, _kruskal_wallis(ranges, errors)) > _FALSE_ALARM:
        return None
    knots = np.array([np.median(values[ranges == i]) for i in range(len(sizes))])
    heights = np.bincount(ranges, errors) / sizes
    return Curve(to_device(knots, predictions), to_device(heights, predictions))


def _error_trees(rows: Tensor, errors: Numbers) -> Game | None:
    """A random forest, if it ranks the errors of its out-of-bag rows."""
    from sklearn.ensemble import RandomForestRegressor  # It takes a second to import

    cells = _cells(rows).cpu().numpy()
    tried = min(math.ceil(0.8 * cells.shape[1]), _MAX_SPLIT_FEATURES)
    forest = RandomForestRegressor(
        _TREES, min_samples_leaf=15, max_features=tried, oob_score=True, random_state=0
    ).fit(cells, errors)
    if special.ndtr(-_z_score(forest.oob_prediction_, errors)) > _FALSE_ALARM:
        return None
    return Game(box_for(forest, cells, device=rows.device))


def _z_score(guesses: Numbers, errors: Numbers) -> float:
    """Their correlation, in the standard errors that it has under independence."""
    from scipy.stats import rankdata  # It is slow to import

    ranks = rankdata(guesses)
    # The errors' ranks show a change in the usual error, and their sizes one in the tail alone.
    with np.errstate(invalid="ignore", divide="ignore"):
        both = np.nan_to_num(np.atleast_2d(np.corrcoef([ranks, rankdata(errors), errors]))[0, 1:])
    return float(both[np.abs(both).argmax()]) * math.sqrt(len(errors) - 1)


def _kruskal_wallis(ranges: NDArray[np.intp], errors: Numbers) -> float:
    """The p-value of errors being alike in all ranges."""
    from scipy.stats import kruskal  # It is slow to import

    if np.ptp(errors) == 0:
        return 1.0
    return float(kruskal(*(errors[ranges == i] for i in range(ranges.max() + 1))).pvalue)


def _cells(rows: Tensor) -> Tensor:
    return rows.double().clamp(-_LARGEST_CELL, _LARGEST_CELL)
