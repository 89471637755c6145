"""A level, a zero or a missing value in one column limits what another can be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from xai_torch.devices import to_device
from xai_torch.rules.conditions import value_text
from xai_torch.rules.tie import (
    MAX_EXCEPTIONS,
    MIN_CONTRAST,
    Column,
    Flags,
    Floats,
    Indices,
    Tie,
    best_pairs,
    is_beyond_luck,
    surprise_needed,
    with_value,
)

_MAX_LEVELS, _FEW_NUMBERS = 100, 12
_MAX_STATES, _MAX_WORK = 3000, 2 * 10**10
_MIN_SPIKE, _MIN_STRENGTH, _MIN_BLANKS = 0.02, 0.001, 5
# Two levels that merely never meet are a fact only if this share of mixed rows would have both.
_MIN_EXCLUSION, _MIN_UNSEEN = 0.01, 0.25
OTHER, MISSING = -2, -1


@dataclass(frozen=True, eq=False)
class States:
    """A column's states: each of `values`, then any other value, then a missing one.

    Attributes:
        stand_ins: Values that a mended row may take, the most common first.
        is_number: Whether the nearest of those is taken, and "any other value" can be ruled out.
    """

    values: Floats
    stand_ins: Floats
    is_number: bool

    def __len__(self) -> int:
        return len(self.values) + 2

    def of(self, cells: Tensor) -> Tensor:
        values = to_device(np.append(self.values, math.inf), cells)
        cells = cells.double().contiguous()
        places = torch.searchsorted(values, cells).clamp(max=len(self.values))
        states = torch.where(values[places] == cells, places, len(self.values))
        return torch.where(cells.isnan(), len(self.values) + 1, states)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Limits(Tie):
    """`forbidden[s, t]` says that no row has the first feature in state s and the second in t.

    Attributes:
        shared: The state of each feature that comes exactly with the other's, if that is all.
        formulas: Those that give a value to a feature that may no longer be missing.
    """

    states: tuple[States, States]
    forbidden: Flags
    shared: tuple[str, str] | None = None
    formulas: tuple[Tie, ...] = ()

    @property
    def is_about_missing(self) -> bool:
        """Whether a state of one feature leaves the other no value."""
        tables = self.forbidden.T, self.forbidden
        return any(
            table[:, : MISSING if states.is_number else OTHER].all(1).any()
            for table, states in zip(tables, self.states, strict=True)
        )

    def holds(self, rows: Tensor) -> Tensor:
        first, second = (self.states[k].of(rows[..., self.features[k]]) for k in range(2))
        return ~to_device(self.forbidden, rows)[first, second]

    def _proposed(self, rows: Tensor, j: int) -> Tensor:
        side = self.features.index(j)
        mending, other = self.states[side], self.states[1 - side]
        options = to_device(np.append(mending.stand_ins, np.nan), rows)
        forbidden = to_device(self.forbidden if side else self.forbidden.T, rows)[
            :, mending.of(options)
        ]
        present = rows[..., j]
        # A missing value is the last resort, and only where the tie leaves nothing else.
        costs = torch.arange(len(options), device=rows.device).double()
        if mending.is_number:
            distances = (options - present[..., None]).abs().nan_to_num(torch.finfo().max)
            costs = torch.where(present[..., None].isnan(), costs, distances)
        is_out = forbidden[other.of(rows[..., self.features[1 - side]])]
        nearest = options[torch.where(is_out, math.inf, costs).argmin(-1)]
        for formula in self.formulas:
            if j in formula.features:
                filled = formula.mended(with_value(rows, j, nearest), j)
                nearest = torch.where(present.isnan(), filled, nearest)
        return torch.where(self.holds(rows), present, nearest)


class _Coded:
    """A column with the state of each row."""

    def __init__(self, column: Column, gaps: Flags) -> None:
        self.column = column
        self.states = _states(column, gaps)
        self.codes = self.states.of(torch.from_numpy(column.cells)).numpy()
        # The far corners of two ordered scales are empty by mere correlation.
        self.is_scale = column.is_number and len(self.states.values) > 2


def _states(column: Column, gaps: Flags) -> States:
    distinct, counts = column.distinct, column.counts
    by_count = np.argsort(-counts, kind="stable")
    if not column.is_number or (len(distinct) <= _FEW_NUMBERS and not column.feature.datetime):
        common = distinct[by_count[:_MAX_LEVELS]]
        return States(np.sort(common), common, column.is_number)
    middle = distinct[np.searchsorted(counts.cumsum(), counts.sum() / 2)]
    # An amount that is often none at all, which may also be written as -1 or 999.
    top = by_count[0]
    stands_out = counts[top] >= 3 * counts[by_count[1]] if len(distinct) > 1 else False
    is_none = distinct[top] == 0 or (top in (0, len(distinct) - 1) and stands_out)
    is_spike = is_none and counts[top] >= _MIN_SPIKE * counts.sum() and not column.feature.datetime
    special = {top} if is_spike else set()
    # However rare, so is an end or a zero with which another column is left blank.
    for code in {0, len(distinct) - 1, *np.flatnonzero(distinct == 0)}:
        blanks = gaps[column.codes == code].mean(0)
        if counts[code] >= _MIN_BLANKS and (blanks >= 1 - MAX_EXCEPTIONS).any():
            special.add(code)
    around = [distinct[max(code - 1, 0) : code + 2] for code in sorted(special)]
    return States(distinct[sorted(special)], np.concatenate([[middle], *around]), True)


def find_limits(columns: list[Column]) -> Iterator[Limits]:
    few = (one for one in columns if one.is_number or len(one.distinct) <= 2 * _MAX_LEVELS)
    gaps = np.array([~one.is_present for one in columns if 0.1 < one.is_present.mean() < 1], bool)
    gaps = gaps.reshape(len(gaps), len(columns[0].cells) if columns else 0).T
    coded = [_Coded(column, gaps) for column in few if len(column.distinct)]
    coded = [one for one in coded if (one.codes != one.codes[0]).any()]
    # In a wide table, the columns with the fewest states are kept.
    coded.sort(key=lambda one: len(one.states))
    totals = accumulate(len(one.states) for one in coded)
    coded = [one for one, total in zip(coded, totals, strict=True) if total <= _MAX_STATES]
    coded.sort(key=lambda one: one.column.position)
    if len(coded) < 2:
        return
    surprise = surprise_needed(sum(len(np.unique(one.codes)) for one in coded) ** 2 / 2)
    for first, second in best_pairs(_screen(coded)):
        tie = _fit(coded[first], coded[second], surprise)
        if tie is not None:
            yield tie


def _screen(coded: list[_Coded]) -> Floats:
    """For each pair, how many mixed rows would be in pairs of states that the rows hardly have."""
    *starts, width = accumulate((len(one.states) for one in coded), initial=0)
    codes = np.stack([one.codes[: _MAX_WORK // width**2] for one in coded], 1) + starts
    indicators = np.zeros((len(codes), width), np.float32)
    np.put_along_axis(indicators, codes, 1, axis=1)
    counts = indicators.T @ indicators
    expected = np.outer(counts.diagonal(), counts.diagonal() / len(codes))
    lacking = expected * (counts * MIN_CONTRAST / 2 <= expected)
    scores = np.add.reduceat(np.add.reduceat(lacking, starts, axis=0), starts, axis=1)
    return np.triu(scores - _MIN_BLANKS, 1)


def _fit(first: _Coded, second: _Coded, surprise: float) -> Limits | None:
    shape = len(first.states), len(second.states)
    pairs = first.codes * shape[1] + second.codes
    counts = np.bincount(pairs, minlength=math.prod(shape)).reshape(shape)
    forward = _implied(counts, first.states, second.states, surprise)
    backward = _implied(counts.T, second.states, first.states, surprise)
    forbidden = forward | backward.T
    if not (first.is_scale or second.is_scale):
        forbidden[:MISSING, :MISSING] |= _exclusions(counts[:MISSING, :MISSING], surprise)
    forbidden[:OTHER, :OTHER] |= _never_seen(counts[:OTHER, :OTHER], surprise)
    # A rare or unseen level leaves the tie open.
    forbidden[OTHER] &= first.states.is_number
    forbidden[:, OTHER] &= second.states.is_number
    if not forbidden.any() or counts[forbidden].sum() > MAX_EXCEPTIONS * counts.sum():
        return None
    text, is_backward, shared = _text(first, second, counts, forbidden)
    if is_backward:
        first, second, forbidden = second, first, forbidden.T
    return Limits(
        features=(first.column.position, second.column.position),
        kind="implies",
        text=text,
        states=(first.states, second.states),
        forbidden=forbidden,
        shared=shared,
    )


def _expected(counts: Indices) -> Floats:
    return np.outer(counts.sum(1), counts.sum(0) / max(counts.sum(), 1))


def _implied(counts: Indices, premises: States, conclusions: States, surprise: float) -> Flags:
    """What is ruled out by the states of the first column that leave the second only one."""
    forbidden = np.zeros(counts.shape, bool)
    known = counts[:, :MISSING]
    is_usual = np.arange(known.shape[1]) == known.argmax(1)[:, None]
    is_blank = np.arange(len(counts)) == len(counts) - 1
    is_settled = _are_empty(known, ~is_usual, surprise, is_blank)
    if not conclusions.is_number:
        is_settled &= ~is_usual[:, -1]
    forbidden[:, :MISSING] = is_settled[:, None] & ~is_usual

    is_value = np.arange(counts.shape[1]) < counts.shape[1] - 1
    forbidden[_are_empty(counts, is_value[None], surprise, True), :MISSING] = True
    forbidden[OTHER] &= premises.is_number
    # A rare level that does go with the premise is no error.
    forbidden &= counts * MIN_CONTRAST / 4 <= _expected(counts)
    return forbidden


def _are_empty(counts: Indices, chosen: Flags, surprise: float, of_blanks: Flags | bool) -> Flags:
    """For each line of the counts, whether its chosen cells are all but empty, and not by luck.

    Args:
        of_blanks: Whether it would be a fact about missing values, for which few rows are enough.
    """
    observed, expected = (counts * chosen).sum(1), (_expected(counts) * chosen).sum(1)
    is_rare = is_beyond_luck(observed, expected, surprise)
    is_rare &= expected >= _MIN_STRENGTH * counts.sum()
    is_few_enough = of_blanks & (expected >= 0.9 * _MIN_BLANKS)
    is_rare |= is_few_enough & is_beyond_luck(observed, expected, surprise, counts.sum(1))
    # A strong correlation also leaves few exceptions, but more than errors in a table do.
    allowed = np.minimum(MAX_EXCEPTIONS * counts.sum(1), expected / (2 * MIN_CONTRAST))
    return np.asarray(is_rare & (observed <= allowed))


def _exclusions(counts: Indices, surprise: float) -> Flags:
    expected = _expected(counts)
    is_rare: Flags = is_beyond_luck(counts, expected, surprise)
    is_large = expected >= _MIN_EXCLUSION * counts.sum()
    return np.asarray(is_rare & is_large & (counts <= MAX_EXCEPTIONS * expected))


def _never_seen(counts: Indices, surprise: float) -> Flags:
    """The empty pairs of states, if all others are well filled, as months and seasons are.

    A mere correlation thins out towards its empty corners, so more rows would fill some.
    """
    expected = _expected(counts)
    is_empty = counts <= MAX_EXCEPTIONS * expected
    is_thin = ~is_empty & (counts < np.maximum(0.75 * expected, _MIN_BLANKS))
    is_out: Flags = is_empty & (expected >= _MIN_BLANKS)
    lacking = expected[is_out].sum()
    is_sound = is_beyond_luck(counts[is_out].sum(), lacking, surprise + is_out.sum())
    return is_out & (is_sound and lacking >= _MIN_UNSEEN * counts.sum() and not is_thin.any())


def _text(
    first: _Coded, second: _Coded, counts: Indices, forbidden: Flags
) -> tuple[str, bool, tuple[str, str] | None]:
    """Its main implication in words, whether the premise is on the second column, and `shared`."""
    views = [(first, second, counts, forbidden), (second, first, counts.T, forbidden.T)]
    options = []
    for premises, conclusions, table, is_out in views:
        is_out = is_out & (_expected(table) > 0)
        weights = (_expected(table) * is_out).sum(1)
        for state in np.flatnonzero(weights):
            is_left = ~is_out[state] & (table[state] > MAX_EXCEPTIONS * table[state].sum())
            is_left[MISSING] &= not is_left[:MISSING].any()
            is_single = is_left.sum() == 1
            named = is_left.argmax() if is_single else (table.sum(0) * is_out[state]).argmax()
            premise = _state_text(premises, int(state), True)
            conclusion = _state_text(conclusions, int(named), bool(is_single))
            if not (premise and conclusion):
                continue
            is_said = np.zeros_like(is_out)
            is_said[state] = is_single or np.arange(len(is_left)) == named
            rest = is_out & ~is_said
            others = np.flatnonzero(table[:MISSING].sum(1))
            text, shared = f"if {premise}, {conclusion}", None
            if is_single and rest[:, named].any() and is_out[others[others != state], named].all():
                text = f"{premise} exactly when {conclusion}"
                rest[:, named] = False
                shared = None if rest.any() else (premise, conclusion)
            text += ", among other limits" if rest.any() else ""
            is_plain = is_single and " is not " not in premise + conclusion
            options.append((is_plain, weights[state], text, premises is second, shared))
    if not options:
        names = first.column.name, second.column.name
        return "some values of {} never occur with some of {}".format(*names), False, None
    # Where it holds both ways, the earlier column is likely the cause.
    return max(options, key=lambda one: (one[0], one[1] * (0.9 if one[3] else 1)))[2:]


def _state_text(coded: _Coded, state: int, is_in: bool) -> str:
    """Empty for a level that may not be listed."""
    feature, values = coded.column.feature, coded.states.values
    if state > len(values) or not len(values):
        is_in, value = is_in == (state > len(values)), "missing"
    elif state == len(values):
        if not coded.states.is_number:
            return ""
        is_in, value = not is_in, " or ".join(value_text(feature, code) for code in values.tolist())
    else:
        code = float(values[state])
        level, value = feature.decode(code), value_text(feature, code)
        # A yes or a no names nobody, even in a column that is called "phone".
        is_listed = feature.levels is None or level in feature.listed_levels
        if not (is_listed or value.lower() in ("yes", "no")):
            return ""
        value = f"'{value}'" if isinstance(level, str) else value
    return f"{coded.column.name} {'is' if is_in else 'is not'} {value}"
