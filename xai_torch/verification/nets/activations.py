"""Activation functions, and lines that enclose them on an interval."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xai_torch.devices import sent

# Far more than the rounding of a few steps in float64.
OWN_ROUNDING = 2.0**-44
_KNOTS, _FARTHEST = 2**17, 1e15
# A smaller change between the slopes of two cells may be rounding.
_LEAST_BEND = 1e-9
_NARROW = 1e-2
_STEP = 1e-4


class Relaxation(NamedTuple):
    """`lower_slope * z + lower_offset <= f(z) <= upper_slope * z + upper_offset`."""

    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor


@dataclass(frozen=True)
class Rectifier:
    """`z` above 0, and `leak * z` below: ReLU and its kin. No `leak` is above 1."""

    leak: Tensor

    def __call__(self, z: Tensor) -> Tensor:
        return z.maximum(self.leak * z)

    def slope(self, z: Tensor) -> Tensor:
        return self.leak + (z > 0) * (1 - self.leak)

    def is_loose(self, low: Tensor, high: Tensor) -> Tensor:
        """Where it is not a line on the interval."""
        return (low < 0) & (high > 0)

    def split_point(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.zeros_like(low)

    def image(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        left, right = self(low), self(high)
        return left.minimum(right).minimum(self(low.relu().minimum(high))), left.maximum(right)

    def relaxed(self, low: Tensor, high: Tensor) -> Relaxation:
        """The chord above, and below it the side that leaves less room (Zhang et al., 2018)."""
        below, above = (-low).relu(), high.relu()
        share = above / (below + above).clamp(min=torch.finfo(low.dtype).tiny)
        bend = 1 - self.leak
        offset = bend * below * share * (1 + OWN_ROUNDING)
        return Relaxation(
            self.slope(above - below), torch.zeros_like(low), self.leak + bend * share, offset
        )

    def to(self, device: torch.device) -> Self:
        return replace(self, leak=sent(self.leak, device))


@dataclass(frozen=True)
class Curve:
    """Any smooth function, through the broken line that joins its values at many knots.

    Attributes:
        pieces: For each convex or concave stretch: 1 or -1, its knots, and its cells' slopes
            times that sign, which rise.
        error: How far the broken line is from the function, for each unit of `1 + |f|`.
        slack: How far a piece's slopes are from rising.
    """

    name: str
    function: Callable[[Tensor], Tensor]
    start: float
    stop: float
    pieces: tuple[tuple[float, Tensor, Tensor], ...]
    error: float
    slack: float

    @classmethod
    def of(
        cls,
        name: str,
        function: Callable[[Tensor], Tensor],
        start: float = -_FARTHEST,
        stop: float = _FARTHEST,
    ) -> Self:
        """Outside `start` to `stop`, its bounds are NaN."""
        knots = np.sinh(np.linspace(math.asinh(start), math.asinh(stop), _KNOTS))
        # The kinks of functions such as ELU and hardswish become knots.
        for kink in (-3.0, 0.0, 3.0):
            if start < kink < stop:
                knots[np.abs(knots - kink).argmin()] = kink
        values = function(torch.from_numpy(knots)).numpy()
        middles = function(torch.from_numpy(knots[:-1] / 2 + knots[1:] / 2)).numpy()
        # A convex cell is nowhere more than twice as far from its chord as in its middle.
        error = 4 * np.abs(middles - values[:-1] / 2 - values[1:] / 2) / (1 + np.abs(middles))
        slopes = np.diff(values) / np.diff(knots)
        bends = np.diff(slopes)
        bent = np.flatnonzero(np.abs(bends) > _LEAST_BEND)
        turns = bent[np.diff(np.sign(bends[bent]), prepend=0) != 0]
        signs = np.sign(bends[turns]).tolist() or [1.0]
        pieces, slack = [], 0.0
        edges = pairwise([0, *turns[1:].tolist(), len(slopes) - 1])
        for sign, (first, last) in zip(signs, edges, strict=True):
            own = sign * slopes[first : last + 1]
            rising = np.maximum.accumulate(own)
            slack = max(slack, float((rising - own).max()))
            pieces.append(
                (sign, torch.from_numpy(knots[first : last + 2]), torch.from_numpy(rising))
            )
        return cls(
            name, function, start, stop, tuple(pieces), float(error.max()) + OWN_ROUNDING, slack
        )

    def __call__(self, z: Tensor) -> Tensor:
        return self.function(z)

    def slope(self, z: Tensor) -> Tensor:
        return (self(z + _STEP) - self(z - _STEP)) / (2 * _STEP)

    def is_loose(self, low: Tensor, high: Tensor) -> Tensor:
        return high - low > _NARROW

    def split_point(self, low: Tensor, high: Tensor) -> Tensor:
        """Halfway on a scale that is finest near 0, where activations bend."""
        return (low.asinh() / 2 + high.asinh() / 2).sinh().clamp(low, high)

    def image(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return self._offsets(low, high, torch.zeros_like(low))

    def relaxed(self, low: Tensor, high: Tensor) -> Relaxation:
        """Two lines parallel to the chord."""
        slope = (self(high) - self(low)) / (high - low).clamp(min=OWN_ROUNDING)
        least, greatest = self._offsets(low, high, slope)
        return Relaxation(slope, least, slope, greatest)

    def to(self, device: torch.device) -> Self:
        pieces = ((sign, sent(z, device), sent(slopes, device)) for sign, z, slopes in self.pieces)
        return replace(self, pieces=tuple(pieces))

    def _offsets(self, low: Tensor, high: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """The extremes of `f(z) - slope * z` lie at the ends, or where a piece has that slope."""
        turns = [
            knots[torch.searchsorted(slopes, (sign * slope).contiguous())].clamp(low, high)
            for sign, knots, slopes in self.pieces
        ]
        z = torch.stack([low, high, *turns])
        values, line = self(z), slope * z
        size = 1 + values.abs().amax(0) + line.abs().amax(0)
        error = 2 * self.error * size + self.slack * (high - low)
        error = error.masked_fill((low < self.start) | (high > self.stop), torch.nan)
        return (values - line).amin(0) - error, (values - line).amax(0) + error


Activation: TypeAlias = Rectifier | Curve
