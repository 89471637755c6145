"""CatBoost's CTRs: statistics of the target for each level, or each combination of levels.

A table of counts is stored under the hash of its *elements*, which are levels and tests. That hash
is linear in each element, so the levels that the data lacks can be solved for.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.models.lowering.diagrams import TOO_MANY_LEVELS
from xai_torch.models.lowering.heads import NoTensorForm

Array = NDArray[Any]
_MULTIPLIER, _MODULUS = 0x4906BA494954CB65, 2**64
_MOST_COMBINATIONS = 2**23
# What CatBoost's types of CTR give: the share of the classes above one, that of one class, the mean
# of a binarised or a plain target, and two frequencies.
KINDS = ("above", "class", "mean", "mean", "frequency", "frequency")
_OUTCOMES = np.array([0, 1])


class Element(NamedTuple):
    """An input's level, or else whether it is `above` a number, or `equals` a level's hash."""

    input: int
    above: float | None = None
    equals: int | None = None

    @property
    def is_level(self) -> bool:
        return self.above is None and self.equals is None


@dataclass(frozen=True, eq=False)
class Counts:
    """The training rows of each combination.

    Attributes:
        keys: The combinations' hashes.
        counts: `[keys + 1, any]`, such as one for each class. The last line is for any other key.
        total: The denominator of a frequency.
    """

    elements: tuple[Element, ...]
    kind: str
    keys: "pd.Index[int]"
    counts: Array
    total: int

    def values(self, levels: Mapping[int, Array]) -> list[Array]:
        """What each element may be, from the hashes of each input's levels."""
        return [levels[one.input] if one.is_level else _OUTCOMES for one in self.elements]

    def places(self, values: Sequence[Array]) -> Array:
        """`[*values]` the line of `counts` for each combination of the elements' values."""
        keys = _hashes(values)
        return self.keys.get_indexer(keys.ravel()).reshape(keys.shape)  # type: ignore[arg-type]

    def further_levels(self, levels: Mapping[int, Array]) -> dict[int, Array]:
        """The hashes that, put in one element, give a key that no combination of `levels` has."""
        values = self.values(levels)
        is_left = np.ones(len(self.counts), bool)
        is_left[self.places(values)] = False
        keys, found = self.keys.to_numpy()[is_left[:-1]], {}
        for i, element in enumerate(self.elements if len(keys) else ()):
            if element.is_level:
                others = _hashes([*values[:i], _OUTCOMES[:1], *values[i + 1 :]])
                _require_few(others.size * len(keys))
                inverse = _power(i - len(values) - 1)
                solved = np.subtract.outer(keys, others).ravel() * inverse
                # A wrong guess has all of its 64 bits.
                found[element.input] = np.unique(solved[solved == solved.astype(np.int32)])
        return found


class Ctr(NamedTuple):
    """`constants` are the prior's numerator and denominator, and then a shift and a scale."""

    counts: Counts
    target_class: int
    borders: Array
    constants: Array

    def goes_right(self) -> Array:
        """`[borders, keys + 1]`, in float32 as CatBoost computes it."""
        kind, counts = self.counts.kind, self.counts.counts
        total = counts.sum(1)
        if kind == "frequency":
            part, total = total, np.full(len(counts), self.counts.total)
        elif kind == "above":
            part = counts[:, self.target_class + 1 :].sum(1)
        elif kind == "class":
            part = counts[:, self.target_class]
        else:
            part, total = counts.T
        prior, weight, shift, scale = self.constants
        share = (part.astype(np.float32) + prior) / (total.astype(np.float32) + weight)
        return np.asarray(np.less.outer(self.borders, (share + shift) * scale))


def _hashes(values: Sequence[Array]) -> Array:
    _require_few(math.prod(map(len, values)))
    keys = np.zeros((), np.int64)
    for i, part in enumerate(values):
        keys = np.add.outer(keys, part * _power(len(values) + 1 - i))
    return keys


def _power(exponent: int) -> np.int64:
    return np.uint64(pow(_MULTIPLIER, exponent, _MODULUS)).view(np.int64)


def _require_few(combinations: int) -> None:
    if combinations > _MOST_COMBINATIONS:
        raise NoTensorForm(TOO_MANY_LEVELS)
