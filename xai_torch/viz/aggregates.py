"""What a report knows beyond its explained rows. None of it holds another row's own values."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

OTHER, MISSING = "(others)", "(missing)"


@dataclass(frozen=True, eq=False)
class Quality:
    """How the model does on labelled rows.

    Attributes:
        measures: Those that apply of `accuracy`, `auc` and `log_loss`, or of `r2`, `rmse`, `mae`,
            `bias` and `spearman`.
        guess: The accuracy, or the mean absolute error, of the best constant answer.
        confusion: `[true class, decided class]` numbers of rows.
    """

    rows: int
    measures: dict[str, float]
    guess: float | None = None
    confusion: NDArray[np.int64] | None = None


@dataclass(frozen=True, eq=False)
class Effects:
    """Shapley values over many rows.

    Attributes:
        sizes: `[players]` the mean absolute value.
        is_sample: Whether the rows stand for the data, or are the explained ones.
        rows_a_dot: The fewest rows that a dot is the mean of.
        dots: For each player with an effect, a line a dot: its `shapley` value, and either
            the feature's `value` and its `rank` from 0 to 1, or a `level`.
    """

    quantity: str
    rows: int
    sizes: NDArray[np.float64]
    is_sample: bool
    rows_a_dot: int = 1
    dots: dict[int, pd.DataFrame] = field(default_factory=dict)

    @property
    def order(self) -> list[int]:
        """The players that have any effect, the strongest first."""
        return [int(j) for j in np.argsort(-self.sizes, kind="stable") if self.sizes[j] > 0]


@dataclass(frozen=True, eq=False)
class Cohorts:
    """The results for each value, or range of values, of one column.

    Attributes:
        quantity, target: What is averaged, and the class that rates are of.
        groups: A line for each cohort, with the figures that could be measured. A figure's 95%
            interval is in the columns with its name and `_low` or `_high`.
        effects: `[cohorts, players]` mean Shapley values, over as many rows as `explained` in
            `groups` says; NaN for too few.
        margins: Half the widths of their 95% intervals.
        player: The column's own, or None if the model does not read it.
        changed: The share of decisions that change when the column gets another row's value. For
            a regressor, the mean absolute change.
        left_out: The cohorts that have rows, but too few for any figure.
    """

    column: str
    quantity: str
    target: str
    groups: pd.DataFrame
    effects: NDArray[np.float64] | None
    margins: NDArray[np.float64] | None
    player: int | None
    changed: float | None
    left_out: list[str]


@dataclass(frozen=True, eq=False)
class Domain:
    """What may be shown of one feature's values.

    Attributes:
        levels: The codes of a category's levels that identify nobody.
        span: A number's usual range, rounded outward.
        places: The rising numbers that a knot may be shown as. None is a few rows' own value.
        ends: The least and the greatest number. They limit what is shown, and are never written.
    """

    levels: list[int]
    span: tuple[float, float] | None
    has_missing: bool
    places: NDArray[np.float64] = field(default_factory=lambda: np.zeros(1))
    ends: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class Provenance:
    """When and with what a report was made, and SHA-256 digests of what it is about."""

    date: str
    versions: dict[str, str]
    fingerprints: dict[str, str]


@dataclass(frozen=True, eq=False)
class WhatIf:
    """What a page needs to answer for a changed row, as plain values.

    Attributes:
        source: `"model"` or `"surrogate"`.
        outputs: `[rows, width]` the model's own raw outputs on the explained rows.
        targets: `[rows]` the class or output that is shown.
        recourses: For each row its recourse's `changes` and the model's `raw` outputs, or None.
    """

    source: str
    engine: dict[str, Any]
    reading: dict[str, Any]
    outputs: list[list[float]]
    targets: list[int]
    recourses: list[dict[str, Any] | None]


@dataclass(frozen=True, eq=False)
class Switches:
    """The model's own answers for one input with some of its players hidden.

    Attributes:
        hiding: What happens to a hidden player, as in `it is then deleted`.
        names: By player. The first `combined` are hidden in all combinations, the others alone.
        hidden, scores, decisions: For each variant. The first hides nothing.
    """

    hiding: str
    names: dict[int, str]
    combined: int
    hidden: list[list[int]]
    scores: list[float]
    decisions: list[Any] | None
