"""An additive model as a `Solver`: each feature takes the value at which its term is worst."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from xai_torch.distributions.draws import to_device
from xai_torch.models.additive import Additive
from xai_torch.rules.conditions import Condition
from xai_torch.rules.regions import Region
from xai_torch.verification.cases import Attempt
from xai_torch.verification.goal import Threat

_Array = NDArray[np.float64]
# Float32 steps may move a sum by about this share of its terms.
_BLUR = 1e-6


class WorstCase:
    is_worst = True

    def __init__(self, model: Additive) -> None:
        self.model, self._bias = model, model.bias.cpu().numpy()
        self.features, self.link = model.features, model.link
        self.worst, self._candidates = (
            lru_cache(2**16)(self._worst),
            lru_cache(2**14)(self._candidates_of),
        )

    def attempt(self, region: Region, threat: Threat, budget: int) -> Attempt:
        box, total, size = list(region), float(self._bias @ threat.direction), 0.0
        for j in self.features:
            box[j], _, term = self.worst(j, region[j], threat.direction)
            total, size = total + term, size + abs(term)
        excess, blur = total - threat.limit, _BLUR * size
        return Attempt(None, True) if excess < -blur else Attempt(tuple(box), excess > blur)

    def _worst(
        self, j: int, own: Condition, direction: tuple[float, ...]
    ) -> tuple[Condition, float, float]:
        """The value with the greatest term, as a condition and as a code, and that term."""
        points, terms, middles = self._candidates(j, own)
        gains, inner = terms @ direction, middles @ direction
        if len(inner):
            # A parabola through the ends and the middle of a piece may peak inside it.
            (low, high), (left, right) = (
                (part[: len(inner)], part[1 : len(inner) + 1]) for part in (points, gains)
            )
            bend = left - 2 * inner + right
            with np.errstate(all="ignore"):
                peak = np.where(bend < 0, (left - right) / (4 * bend) + 0.5, 0.0)
            peaks = (low + peak * (high - low))[(peak > 0) & (peak < 1)]
            if len(
                peaks := np.concatenate([np.floor(peaks), np.ceil(peaks)]) if own.whole else peaks
            ):
                points, gains = (
                    np.append(points, peaks),
                    np.append(gains, self._terms(j, peaks) @ direction),
                )
        code = float(points[best := gains.argmax()])
        if np.isnan(code) or own.levels:
            return (
                Condition(gap=True) if np.isnan(code) else Condition(levels=frozenset([int(code)])),
                code,
                gains[best],
            )
        return Condition(code, code), code, gains[best]

    def _candidates_of(self, j: int, own: Condition) -> tuple[_Array, _Array, _Array]:
        """Values, their terms, and the terms midway between the numbers among them."""
        numbers = (
            np.clip([own.low, own.high, *self.model.kinks[j]], own.low, own.high)
            if own.has_numbers
            else np.zeros(0)
        )
        numbers = np.unique([np.floor(numbers), np.ceil(numbers)] if own.whole else numbers)
        points = np.array([*numbers, *sorted(own.levels), *[np.nan] * own.gap])
        terms = self._terms(j, np.append(points, numbers[:-1] / 2 + numbers[1:] / 2))
        return points, terms[: len(points)], terms[len(points) :]

    def _terms(self, j: int, points: _Array) -> _Array:
        return self.model.term(j, to_device(points, self.model.bias)).cpu().numpy()
