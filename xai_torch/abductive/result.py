"""What `PAXp.explain`, `widen` and `enumerate` return."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any

import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.core.explanation import Explanation
from xai_torch.data.feature_box import Regions
from xai_torch.data.infinities import decoded_number
from xai_torch.data.schema import Schema
from xai_torch.errors import listing, printable
from xai_torch.models.roles import class_name
from xai_torch.rules.conditions import (
    describe_box,
    describe_exactly,
    describe_player,
    number_text,
    player_label,
)
from xai_torch.wording import counted, percent_at_least

_PRINTED_SETS, _PRINTED_REGIONS = 10, 12
_USUAL_RISK = 0.05
_INTERVAL_DIGITS = 3
_UNPROVED = {
    "none": "some of these may not be needed",
    "local": "a smaller part of these may be enough",
    "subset": "other features may give a shorter reason",
}
_TEXT_UNITS = {"words": "word", "sentences": "sentence"}
_DRAWN = {
    "marginals": "rows drawn feature by feature",
    "uniform": "rows drawn feature by feature, uniformly",
    "weights": "rows drawn feature by feature, by the given weights",
    "rows": "inputs completed from one of the data's {:,}",
    "joint": "rows like the data's that meet it",
    "baseline": "rows drawn within the ranges, with the rest at the baseline",
    "custom": "inputs completed by the given distribution",
    "words": "the ways to hide other words",
    "sentences": "the ways to hide other sentences",
}


@dataclass(frozen=True)
class Origin:
    """The `target` of the explainer that found a reason, and a digest of its model and settings."""

    target: Any
    digest: str


@dataclass(frozen=True, eq=False, repr=False)
class Reasons(Explanation):
    """For each row, players whose values are enough for the model's decision: a PAXp or an AXp.

    Attributes:
        mask: `[n, players]` those in each reason.
        precision: `[n]` the chance of the same decision with those fixed.
        exact: `[n]` whether the precision is exact, and not a lower bound.
        minimality: `[n]` what was proved: `"none"`, `"local"` (no one player can go), `"subset"`
            or `"minimum"`.
        out_of_budget: `[n]` whether a larger budget might prove more.
        confidence: The chance that a row's claims are true; 1 unless they were sampled.
        distribution: What absent players became: `"marginals"`, `"uniform"`, `"weights"`,
            `"rows"`, `"joint"`, `"baseline"` or `"custom"`; for a text, `"words"` or
            `"sentences"`.
        tolerance: For a regressor, how far a prediction may move and still count as the same.
            `[n]` if the rows' targets have different ones.
        radius: How near to the row's values a proof keeps the free numbers, if that was set.
        background_rows: With `"rows"`, how many real inputs the absent players came from.
        low, high, missing, levels: From `widen`, what each kept feature may be; see `ranges`.
        unbounded: `[n, features]` from `widen`, those that grew to all values.
        coverage: `[n]` from `widen`, the share of the data that each reason applies to.
        data_precision: `[n]` from `widen`, the share with the same decision among the rows of the
            data that meet the reason and obey the rules. NaN if there are none.
        data_rows: `[n]` from `widen`, how many such rows there are.

    Example:
        >>> reasons = xt.PAXp(model, X).explain(X[:3])
        >>> bool((reasons.precision >= 0.95).all()), len(reasons.to_frame())
        (True, 3)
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
    tolerance: float | Tensor | None
    _origin: NDArray[Any]
    radius: float | dict[str, float] | None = None
    background_rows: int | None = None
    low: Tensor | None = None
    high: Tensor | None = None
    missing: Tensor | None = None
    levels: Tensor | None = None
    unbounded: Tensor | None = None
    coverage: Tensor | None = None
    data_precision: Tensor | None = None
    data_rows: Tensor | None = None
    _innermost: Tensor | None = None
    _role: str = ""

    def ranges(self) -> list[dict[str, dict[str, Any]]]:
        """List what each reason requires of the features, also of those in a group.

        Returns:
            For each row, a dict by feature of `missing` and either `levels`, or `low` and `high`,
            which are included. Before `widen`, these are the row's values.
        """
        regions = self._regions()
        found = []
        for row, stated in enumerate(self._as_batch()._stated_features.cpu()):
            region = regions.region(row)
            ranges: dict[str, dict[str, Any]] = {}
            for j in stated.nonzero()[:, 0].tolist():
                feature, box = self.schema.features[j], region[j]
                values: dict[str, Any] = {
                    "low": decoded_number(box.low),
                    "high": decoded_number(box.high),
                }
                if not box.has_numbers:
                    values = {"levels": list(map(feature.decode, box.codes))}
                ranges[feature.name] = {**values, "missing": box.missing}
            found.append(ranges)
        return found

    @property
    def _stated_features(self) -> Tensor:
        kept = self.players.expand(self.mask)
        return kept if self.unbounded is None else kept & ~self.unbounded

    @property
    def _stated(self) -> Tensor:
        """A player with any values goes unsaid only where that is the same as being absent."""
        if self.distribution not in ("marginals", "uniform", "weights", "joint"):
            return self.mask
        stated = self.players.any(self._stated_features)
        if self.distribution == "marginals" and not self.players.is_identity:
            stated = stated | (self.players.sum(self.players.expand(self.mask).long()) > 1)
        return stated

    def _regions(self) -> Regions:
        batch = self._as_batch()
        if batch.low is None or batch.high is None or batch.missing is None or batch.levels is None:
            return Regions.at(self.schema, batch.rows)
        return Regions(self.schema, batch.low, batch.high, batch.missing, batch.levels)

    def _describe(self) -> str:
        conditions, claim = wording(self)
        unit = _TEXT_UNITS.get(self.distribution, "feature")
        lines = [f"No {unit} is needed: the model {claim}"]
        if conditions:
            lines = [f"Enough on its own: {listed(conditions, self.schema)}", claim]
        if not self.mask.all() and (caution := too_few_inputs(self)):
            lines.append(caution)
        if self.coverage is not None:
            lines.append(coverage_wording(self))
        if self.out_of_budget:
            doubts = [_UNPROVED.get(str(self.minimality))]
            if self.minimality == "none" and len(conditions) == 1:
                doubts = ["it may not be needed"]
            if self.coverage is not None:
                doubts.append("the ranges may not be the widest")
            lines.append(f"the budget ran out, so {', and '.join(filter(None, doubts))}")
        return "\n  ".join(lines)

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
                **{name: one.cpu().numpy() for name, one in numbers.items() if one is not None},
                "minimality": self.minimality,
            }
        )


def wording(reason: Reasons) -> tuple[list[str], str]:
    """One row's conditions, and what they are claimed to do."""
    conditions, is_whole_row = _conditions(reason)
    outcome = f'"{printable(class_name(reason._role, reason.predicted_class))}"'
    if reason.tolerance is not None:
        outcome = _describe_interval(float(reason.predicted_class), float(reason.tolerance))
    is_baseline = reason.distribution == "baseline"
    if reason.delta == 1 and not is_baseline:
        near = ""
        if isinstance(reason.radius, dict):
            near = " and within their radius"
        elif reason.radius is not None:
            near = f" and within {reason.radius:g} of their own"
        others = f"whatever values in the data's range{near} the other features take"
        return conditions, f"gives {outcome} {others} (proved)"
    if is_whole_row:
        whole = "text" if reason.distribution in _TEXT_UNITS else "row"
        cause = "no shorter reason was shown to be enough"
        return conditions, f"gives {outcome}; this is the whole {whole}, as {cause}"
    if is_baseline and (reason.coverage is None or not conditions):
        rest = "the rest" if conditions else "everything"
        return conditions, f"gives {outcome} with {rest} at the baseline (exact)"
    precision = float(reason.precision)
    share = "100%" if precision == 1 else f"at least {percent_at_least(precision)}"
    basis = "exact" if reason.exact else "proved"
    if not reason.exact and reason.confidence < 1:
        basis = f"{reason.confidence * 100:.12g}% confidence"
    drawn = _DRAWN[reason.distribution].format(reason.background_rows)
    if reason.distribution == "marginals" and not reason.players.is_identity:
        drawn = "rows drawn group by group"
    anyway = "" if conditions else " anyway"
    return conditions, f"gives {outcome} for {share} of {drawn}{anyway} ({basis})"


def listed(conditions: list[str], schema: Schema) -> str:
    """All of a table's. Those of an image or a sequence can be hundreds, and a plot shows them."""
    return ", ".join(conditions) if schema.axes is None else listing(conditions, _PRINTED_REGIONS)


def too_few_inputs(reasons: Reasons) -> str | None:
    """A caution if a reason could pass all the real inputs behind it, and yet often fail others."""
    count, delta = reasons.background_rows, reasons.delta
    if count is None or delta == 1 or delta**count <= _USUAL_RISK:
        return None
    needed = math.ceil(math.log(_USUAL_RISK) / math.log(delta))
    return (
        f"little is known beyond the data's {counted(count, 'input')}: showing "
        f"{percent_at_least(delta)} for new ones takes at least {needed:,}"
    )


def _conditions(reason: Reasons) -> tuple[list[str], bool]:
    """One for each stated player, and whether they are just the whole row."""
    schema, players = reason.schema, reason.players
    stated = reason._stated.nonzero()[:, 0].tolist()
    is_whole_row = bool(reason.mask.all())
    codes = reason.rows.tolist()
    conditions = []
    if reason._innermost is None:
        for player in stated:
            values = [codes[j] for j in players.features[player]]
            conditions.append(describe_player(schema, players, player, values, describe_exactly))
        return conditions, is_whole_row
    # Other draws may fall between the data's values, so there a bound must stay near where it is.
    digits = 9 if reason.distribution in ("uniform", "weights") and reason.delta < 1 else 4
    columns = schema.features, reason._regions().region(0), codes, reason._innermost.tolist()
    texts = [describe_box(*cells, digits) for cells in zip(*columns, strict=True)]
    is_whole_row &= texts == list(map(describe_exactly, schema.features, codes))
    is_stated = reason._stated_features.tolist()
    for player in stated:
        parts = [texts[j] for j in players.features[player] if is_stated[j] and texts[j]]
        label = player_label(schema, players, player, parts)
        conditions.append(label if parts else f"{label} as it is (whatever its value)")
    return conditions, is_whole_row


def coverage_wording(reason: Reasons) -> str:
    """What one widened reason does on the data, to follow "It"."""
    assert reason.coverage is not None
    assert reason.data_precision is not None and reason.data_rows is not None
    share, count = float(reason.coverage), int(reason.data_rows)
    if not count:
        possible = "possible " if share else ""
        return f"applies to no {possible}row of the data, so it was tested on draws alone"
    held = percent_at_least(float(reason.data_precision))
    if not reason._stated.any():
        return f"holds for {held} of the data's {counted(count, 'row')}"
    size = "under 0.1%" if share < 0.001 else "over 99.9%" if 0.999 < share < 1 else f"{share:.1%}"
    rows = "the one such row" if count == 1 else f"{held} of {count:,} such rows"
    return f"applies to {size} of the data, and holds for {rows}"


def _describe_interval(centre: float, tolerance: float) -> str:
    """`152.1 ± 12.4`, which holds all of the exact interval."""
    if tolerance == 0:
        return number_text(centre)
    shown = near(centre, tolerance)
    width = Decimal(repr(tolerance)) + abs(shown - Decimal(repr(centre)))
    return f"{shown:,f} ± {Context(_INTERVAL_DIGITS, ROUND_CEILING).normalize(width):,f}"


def near(value: float, distance: float) -> Decimal:
    """`value`, rounded where `distance` has its third digit, but not before the decimal point."""
    exponent = min(0, Decimal(repr(distance)).adjusted() + 1 - _INTERVAL_DIGITS)
    return Decimal(f"{value:z.{-exponent}f}")


@dataclass(frozen=True, repr=False)
class Enumeration:
    """One row's minimal reasons (AXps) and minimal contrasts (CXps), shortest first.

    Attributes:
        axps: Sets of players that force the decision.
        cxps: Sets whose release can change it.
        complete: Whether there are no others. If there may be, more may belong in `in_any`.
        in_any, in_all: The players in some AXp, and in every one.
    """

    axps: list[tuple[str, ...]]
    cxps: list[tuple[str, ...]]
    complete: bool
    in_any: tuple[str, ...]
    in_all: tuple[str, ...]

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the sets.

        Returns:
            A line for each, with its `kind` (`"axp"` or `"cxp"`), `features` and `size`.
        """
        lines = [("axp", names, len(names)) for names in self.axps]
        lines += [("cxp", names, len(names)) for names in self.cxps]
        return pd.DataFrame(lines, columns=["kind", "features", "size"])

    def __repr__(self) -> str:
        lines = []
        for noun, sets in (("minimal reason", self.axps), ("minimal contrast", self.cxps)):
            lines.append(f"{counted(len(sets), noun)}{'' if self.complete else ' so far'}")
            lines += [f"  {', '.join(names) or 'no feature'}" for names in sets[:_PRINTED_SETS]]
            if len(sets) > _PRINTED_SETS:
                lines.append(f"  ... and {len(sets) - _PRINTED_SETS:,} more")
        lines.append(f"In every reason: {', '.join(self.in_all) or 'none'}")
        lines.append(f"In some: {', '.join(self.in_any) or 'none'}")
        if not self.complete:
            lines.append("The limit or the budget ran out, so there may be more.")
        return "\n".join(map(printable, lines))
