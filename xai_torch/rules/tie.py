"""What all ties share: their interface, the columns that they are sought in, the test for luck."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.features import Feature
from xai_torch.errors import printable

# The share of rows that may break a tie, since real tables are dirty.
MAX_EXCEPTIONS = 0.01
# Each finder checks this many of its best candidates, which bounds its work on a wide table.
MAX_CANDIDATES = 300
# The chance that a finder reports something in a table of independent columns.
_FALSE_ALARMS = 0.001
# Independent columns must break a tie this many times as often as the rows do.
MIN_CONTRAST = 20
_MAX_DECIMALS = 6

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False, kw_only=True)
class Tie(ABC):
    """A relation between columns that nearly every row of a table keeps.

    Attributes:
        features: The positions of its columns. The one that follows from the others is last.
        kind: `"determines"`, `"order"`, `"sum"`, `"product"` or `"implies"`.
        text: A short description, which lists no level that could identify someone.
        determined: Those of `features` whose value follows from the others.
        strength: The share of rows mixed column by column that break it.
        exceptions: The share of the table's rows that break it.
    """

    features: tuple[int, ...]
    kind: str
    text: str
    determined: tuple[int, ...] = ()
    strength: float = 0.0
    exceptions: float = 0.0

    @property
    def is_formula(self) -> bool:
        return self.kind in ("sum", "product")

    @abstractmethod
    def holds(self, rows: Tensor) -> Tensor:
        """`[...]` from `[..., d]`. True where a missing value or an unseen level leaves it open."""

    def mended(self, rows: Tensor, j: int, origins: Tensor | None = None) -> Tensor:
        """`[...]` the value of feature `j` nearest to its own with which the tie holds.

        It is the present value where there is none. A formula gives its own value, also to a row
        that is within its tolerance. The value is NaN if the tie wants it missing.

        Args:
            origins: `[..., d]` the rows before they were changed. A formula with noise then keeps
                the residual of each one that is within its tolerance.
        """
        rows = rows.double()
        proposed = self._proposed(rows, j)
        return torch.where(self.holds(with_value(rows, j, proposed)), proposed, rows[..., j])

    @abstractmethod
    def _proposed(self, rows: Tensor, j: int) -> Tensor:
        """`[...]` the value for `mended` to try."""

    def __repr__(self) -> str:
        return f"Tie({self.text})"


def with_value(rows: Tensor, j: int, values: Tensor) -> Tensor:
    changed = rows.clone()
    changed[..., j] = values
    return changed


class Column:
    """One column of the rows that ties are sought in. `codes` index `distinct`, or are -1."""

    def __init__(self, position: int, feature: Feature, cells: Floats) -> None:
        self.position, self.feature, self.cells = position, feature, cells
        self.name = printable(feature.name)
        self.is_present = ~np.isnan(cells)
        self.distinct, codes, self.counts = np.unique(
            cells[self.is_present], return_inverse=True, return_counts=True
        )
        self.codes = np.full(len(cells), -1)
        self.codes[self.is_present] = codes
        self.is_number = not feature.is_discrete
        # Higher codes are levels that the schema has not seen.
        self.code_limit = math.inf if feature.levels is None else len(feature.levels)

    @cached_property
    def decimals(self) -> int | None:
        """How many the values are written with; None if they are not rounded."""
        values = self.distinct[:: max(1, len(self.distinct) // 500)]
        dtype = np.float32 if self.feature.float32 else np.float64
        for decimals in range(_MAX_DECIMALS + 1):
            if (values.round(decimals).astype(dtype) == values).all():
                return decimals
        return None


def surprise_needed(tries: float) -> float:
    """The negative log of a chance that none of so many tries is likely to reach."""
    return math.log(max(tries, 1) / _FALSE_ALARMS)


def is_beyond_luck(observed: Any, expected: Any, surprise: float, among: Any = None) -> Any:
    """Whether far fewer rows break a pattern than independent columns would have.

    The chance of so few is bounded as that of a Poisson count (Chernoff), or of a binomial one if
    they are `among` so many rows. That lets a few rows prove a pattern of rare values.
    """
    ratio = np.maximum(observed, 1e-9) / np.maximum(expected, 1e-9)
    others = expected - observed
    if among is not None:
        kept = np.maximum(among - observed, 1e-9)
        others = kept * np.log(kept / np.maximum(among - expected, 1e-9))
    is_rare = others + observed * np.log(ratio) > surprise
    return is_rare & (observed * MIN_CONTRAST <= expected)


def best_pairs(scores: NDArray[Any]) -> list[tuple[int, int]]:
    """The places of the highest positive scores of a matrix, best first."""
    first, second = np.nonzero(scores > 0)
    order = np.argsort(-scores[first, second], kind="stable")[:MAX_CANDIDATES]
    return list(zip(first[order].tolist(), second[order].tolist(), strict=True))


def screened_rows(width: int, most: int) -> int:
    """How many rows a pass over all pairs of so many columns can afford."""
    return int(np.clip(10**8 // max(width, 1) ** 2, 100, most))
