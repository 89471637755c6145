"""What `PAXp.explain`, `widen` and `enumerate` return."""

from dataclasses import dataclass
from itertools import repeat
from typing import Any

import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.abductive.range_words import describe_interval, describe_range
from xai_torch.abductive.ranges import Ranges
from xai_torch.core.explanation import Explanation
from xai_torch.errors import printable
from xai_torch.rules.conditions import describe_exactly
from xai_torch.wording import counted, percent_at_least

_PRINTED_SETS = 10
_UNPROVED = {
    "none": "some of these may not be needed",
    "local": "a smaller part of these may be enough",
    "subset": "other features may give a shorter reason",
}
_DRAWN = {
    "marginals": "rows drawn feature by feature",
    "uniform": "rows drawn feature by feature, uniformly",
    "weights": "rows drawn feature by feature, by the given weights",
    "words": "the ways to hide other words",
}


@dataclass(frozen=True, eq=False, repr=False)
class Reasons(Explanation):
    """For each row, features whose values are enough for the model's decision.

    Attributes:
        mask: `[n, d]` the features in each reason.
        precision: `[n]` the chance of the same decision with those fixed; a lower bound unless `exact`.
        exact: `[n]`.
        minimality: `[n]` what was proved: `"none"`, `"local"` (no one feature can go), `"subset"` or `"minimum"`.
        out_of_budget: `[n]` whether a larger budget might prove more.
        confidence: The chance that a row's claims are true; 1 unless they were sampled.
        distribution: `"marginals"`, `"uniform"` or `"weights"`; for a text, `"words"`.
        tolerance: For a regressor, how far a prediction may move and still count as the same.
        low, high, gaps, levels: From `widen`, what each masked feature may be; see `ranges`.
        unbounded: `[n, d]` from `widen`, the masked features that grew to all their values, and so go unsaid.
        coverage: `[n]` from `widen`, the share of the data that each reason applies to.
        data_precision: `[n]` from `widen`, the share with the same decision among the rows of the data that meet the
            reason and obey the rules. NaN if there are none.
        data_rows: `[n]` from `widen`, how many such rows there are.
    """

    _weights = "mask"

    mask: Tensor
    precision: Tensor
    exact: Tensor
    minimality: NDArray[Any]
    out_of_budget: Tensor
    delta: float
    confidence: float
    distribution: str
    tolerance: float | None
    _origin: str
    low: Tensor | None = None
    high: Tensor | None = None
    gaps: Tensor | None = None
    levels: Tensor | None = None
    unbounded: Tensor | None = None
    coverage: Tensor | None = None
    data_precision: Tensor | None = None
    data_rows: Tensor | None = None
    _innermost: Tensor | None = None

    def ranges(self) -> list[dict[str, dict[str, Any]]]:
        """For each row and kept feature, `missing` and either `levels`, or `low` and `high`, which are included."""
        found = []
        for row in self:
            cells = zip(
                self.schema.features, row._ranges().conditions(0), row._stated.tolist(), strict=True
            )
            found.append(
                {
                    feature.name: {"low": own.low, "high": own.high, "missing": own.gap}
                    if own.has_numbers
                    else {
                        "levels": list(map(feature.decode, sorted(own.levels))),
                        "missing": own.gap,
                    }
                    for feature, own, kept in cells
                    if kept
                }
            )
        return found

    @property
    def _stated(self) -> Tensor:
        return self.mask if self.unbounded is None else self.mask & ~self.unbounded

    def _ranges(self) -> Ranges:
        batch = self._as_batch()
        if batch.low is None or batch.high is None or batch.gaps is None or batch.levels is None:
            return Ranges.at(self.schema, batch.rows)
        return Ranges(self.schema, batch.low, batch.high, batch.gaps, batch.levels)

    def _describe(self) -> str:
        conditions, claim = wording(self)
        lines = (
            [f"Enough on its own: {', '.join(conditions)}", claim]
            if conditions
            else [
                f"No {'word' if self.distribution == 'words' else 'feature'} is needed: the model {claim}"
            ]
        )
        return "\n  ".join([*lines, *_remarks(self)])

    def _frame(self) -> pd.DataFrame:
        numbers = {
            "size": self._stated.sum(1),
            "precision": self.precision,
            "exact": self.exact,
            "coverage": self.coverage,
            "data_precision": self.data_precision,
        }
        return pd.DataFrame(
            {
                "row": range(len(self)),
                "predicted_class": self.predicted_class,
                "reason": [", ".join(wording(row)[0]) for row in self],
                **{
                    name: column.cpu().numpy()
                    for name, column in numbers.items()
                    if column is not None
                },
                "minimality": self.minimality,
            }
        )


def wording(reason: Reasons) -> tuple[list[str], str]:
    """One row's conditions, and what they are claimed to do."""
    texts = list(map(describe_exactly, reason.schema.features, reason.rows.tolist()))
    is_whole_row = bool(reason.mask.all())
    if reason._innermost is not None:
        columns = reason._ranges().conditions(0), reason.rows.tolist(), reason._innermost.tolist()
        # Other draws may fall between the data's values, so there a bound must stay near where it is.
        digits = 9 if reason.distribution != "marginals" and reason.delta < 1 else 4
        ranges = list(map(describe_range, reason.schema.features, *columns, repeat(digits)))
        texts, is_whole_row = ranges, is_whole_row and ranges == texts
    conditions = [
        text for text, kept in zip(texts, reason._stated.tolist(), strict=True) if kept and text
    ]
    outcome = f'"{printable(reason.predicted_class)}"'
    if reason.tolerance is not None:
        outcome = describe_interval(float(reason.predicted_class), reason.tolerance)
    if reason.delta == 1:
        return (
            conditions,
            f"gives {outcome} whatever values in the data's range the other features take (proved)",
        )
    if is_whole_row:
        whole = "text" if reason.distribution == "words" else "row"
        return (
            conditions,
            f"gives {outcome}; this is the whole {whole}, as no shorter reason was shown to be enough",
        )
    share = (
        "100%" if reason.precision == 1 else f"at least {percent_at_least(float(reason.precision))}"
    )
    basis = (
        "exact"
        if reason.exact
        else "proved"
        if reason.confidence == 1
        else f"{reason.confidence * 100:.12g}% confidence"
    )
    drawn = _DRAWN[reason.distribution]
    return (
        conditions,
        f"gives {outcome} for {share} of {drawn}{'' if conditions else ' anyway'} ({basis})",
    )


def coverage_wording(reason: Reasons) -> str:
    """What one widened reason does on the data, to follow "It"."""
    assert (
        reason.coverage is not None
        and reason.data_precision is not None
        and reason.data_rows is not None
    )
    share, count = float(reason.coverage), int(reason.data_rows)
    if not count:
        return f"applies to no {'possible ' if share else ''}row of the data, so it was tested on draws alone"
    held = percent_at_least(float(reason.data_precision))
    if not reason._stated.any():
        return f"holds for {held} of the data's {counted(count, 'row')}"
    size = "under 0.1%" if share < 0.001 else "over 99.9%" if 0.999 < share < 1 else f"{share:.1%}"
    rows = "the one such row" if count == 1 else f"{held} of {count:,} such rows"
    return f"applies to {size} of the data, and holds for {rows}"


def _remarks(reason: Reasons) -> list[str]:
    lines = [coverage_wording(reason)] if reason.coverage is not None else []
    if reason.out_of_budget:
        wider = None if reason.coverage is None else "the ranges may not be the widest"
        lines.append(
            f"the budget ran out, so {', and '.join(filter(None, [_UNPROVED.get(str(reason.minimality)), wider]))}"
        )
    return lines


@dataclass(frozen=True, repr=False)
class Enumeration:
    """One row's minimal reasons and minimal contrasts, shortest first.

    Attributes:
        axps: Sets of features that force the decision.
        cxps: Sets whose release can change it.
        complete: Whether there are no others. If there may be, more features may belong in `in_any`.
        in_any, in_all: The features in some AXp, and in every one.
    """

    axps: list[tuple[str, ...]]
    cxps: list[tuple[str, ...]]
    complete: bool
    in_any: tuple[str, ...]
    in_all: tuple[str, ...]

    def to_frame(self) -> pd.DataFrame:
        sets = [("axp", own, len(own)) for own in self.axps] + [
            ("cxp", own, len(own)) for own in self.cxps
        ]
        return pd.DataFrame(sets, columns=["kind", "features", "size"])

    def __repr__(self) -> str:
        lines = []
        for noun, sets in (("minimal reason", self.axps), ("minimal contrast", self.cxps)):
            lines.append(f"{counted(len(sets), noun)}{'' if self.complete else ' so far'}")
            lines += [f"  {', '.join(own) or 'no feature'}" for own in sets[:_PRINTED_SETS]]
            lines += [f"  ... and {len(sets) - _PRINTED_SETS:,} more"] * (len(sets) > _PRINTED_SETS)
        lines += [
            f"In every reason: {', '.join(self.in_all) or 'none'}",
            f"In some: {', '.join(self.in_any) or 'none'}",
        ]
        if not self.complete:
            lines.append("The limit or the budget ran out, so there may be more.")
        return "\n".join(map(printable, lines))
