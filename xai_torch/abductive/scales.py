"""The values that a counterfactual may give an ordered column, and which of them to try."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.data.features import LARGE
from xai_torch.data.frames import FrameLayout
from xai_torch.data.infinities import is_infinite
from xai_torch.data.schema import Schema

_FEW_VALUES, _ROWS_A_VALUE = 16, 4
_MOST_DECIMALS = 4
# Beyond these, every float is a round number, so a column's decimals cannot be told.
_FLOAT32_DIGITS, _FLOAT64_DIGITS = 2**20, 2**45
_CHANGE_DIGITS = 4


def level_positions(schema: Schema, j: int) -> list[float] | None:
    """The place of each of a category's codes in its order; None if it has no order."""
    feature = schema.features[j]
    if isinstance(schema.layout, FrameLayout):
        names = [column.name for column in schema.columns]
        dtype = dict(zip(names, schema.layout.dtypes, strict=False)).get(feature.name)
        if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
            places = {level: float(place) for place, level in enumerate(dtype.categories)}
            return [places.get(level, math.nan) for level in feature.all_levels]
    return feature.level_numbers


class Scale:
    """One column of numbers, or of levels in an order.

    A number is a multiple of the data's own step, such as a cent or a day. Where the data has
    none, a change is rounded to four digits.

    Args:
        distinct: The column's values in the data, in order.
        count: The data's rows.
        thresholds: Where the model's answer can change, if that is known.

    Attributes:
        is_listed: Whether the column takes only the values of `grid`.
        grid: The values to try, in their order.
    """

    def __init__(
        self, schema: Schema, j: int, distinct: Tensor, count: int, thresholds: Sequence[float] = ()
    ) -> None:
        feature = schema.features[j]
        self._is_float32 = feature.float32
        self._places = None
        if feature.levels is not None:
            self._places = distinct.new_tensor([*(level_positions(schema, j) or ()), math.nan])
            distinct = distinct[~self.position(distinct).isnan()]
            distinct = distinct[self.position(distinct).argsort()]
        has_few = len(distinct) <= min(_FEW_VALUES, count / _ROWS_A_VALUE)
        self.is_listed = feature.is_discrete or has_few
        if not self.is_listed:
            distinct = distinct[~is_infinite(distinct)]
        self._step = _step_of(distinct.cpu().numpy(), feature.whole, feature.float32)
        self.grid = distinct
        if len(thresholds) and len(distinct) and not self.is_listed:
            self.grid = self._beside(distinct.new_tensor(thresholds), distinct[0], distinct[-1])

    def position(self, codes: Tensor) -> Tensor:
        """A number itself, and for a level its place in the order."""
        if self._places is None:
            return codes
        return self._places[codes.nan_to_num(-1).long()]

    def step(self, change: Tensor) -> tuple[Tensor, Tensor]:
        """The step for changes of these sizes, as a numerator and a power of ten under it."""
        if self._step is not None:
            return torch.full_like(change, self._step[0]), torch.full_like(change, self._step[1])
        exponent = change.abs().log10().floor().clamp(-290, 290) - (_CHANGE_DIGITS - 1)
        return 10 ** exponent.clamp(min=0), 10 ** (-exponent).clamp(min=0)

    def multiple(self, counts: Tensor, step: tuple[Tensor, Tensor]) -> Tensor:
        """The value at so many steps from 0, as the column would hold it."""
        return self._stored(counts * step[0] / step[1])

    def rounded(self, values: Tensor, starts: Tensor) -> Tensor:
        """The nearest value that the column takes, for changes from `starts`."""
        if self.is_listed:
            return self.neighbours(values)[0]
        step = self.step(values - starts)
        return self.multiple((values * step[1] / step[0]).round(), step)

    def neighbours(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The nearer and the further of the column's values beside each; without a step, itself."""
        if self.is_listed and len(self.grid):
            after = torch.searchsorted(self.grid, values.contiguous())
            lower = self.grid[(after - 1).clamp(min=0)]
            upper = self.grid[after.clamp(max=len(self.grid) - 1)]
        elif self._step is not None:
            lower, upper = self._steps_around(values)
        else:
            lower = upper = self._stored(values)
        is_lower = values - lower < upper - values
        return lower.where(is_lower, upper), upper.where(is_lower, lower)

    def _steps_around(self, values: Tensor) -> list[Tensor]:
        """The last multiple of the step that is not above each value, and the next."""
        step = self.step(values)
        below = (values * step[1] / step[0]).floor()
        return [self.multiple(below, step), self.multiple(below + 1, step)]

    def _stored(self, values: Tensor) -> Tensor:
        return values.float().double() if self._is_float32 else values

    def _beside(self, thresholds: Tensor, least: Tensor, greatest: Tensor) -> Tensor:
        """The values next to each threshold, on both of its sides."""
        if self._step is None:
            gaps = torch.cat([least[None], thresholds, greatest[None]]).diff().abs() / 1000
            sides = [thresholds - gaps[:-1], thresholds + gaps[1:]]
        else:
            sides = self._steps_around(thresholds)
        values: Tensor = torch.unique(self._stored(torch.cat(sides)).clamp(least, greatest))
        return values


def _step_of(values: np.ndarray, is_whole: bool, is_float32: bool) -> tuple[int, int] | None:
    """The greatest decimal fraction that divides all values, as in `Scale.step`."""
    largest = np.abs(values).max(initial=0)
    if is_whole and largest >= LARGE:
        return 1, 1
    for decimals in range(_MOST_DECIMALS + 1):
        scale = 10**decimals
        if not is_whole and largest * scale > (_FLOAT32_DIGITS if is_float32 else _FLOAT64_DIGITS):
            break
        counts = np.round(values * scale)
        again = (counts / scale).astype(np.float32 if is_float32 else np.float64)
        if (again == values).all():
            # A handful of values may share a factor by chance.
            factor = np.gcd.reduce(counts.astype(np.int64)) if len(values) > _FEW_VALUES else 1
            return max(int(factor), 1), scale
    return None
