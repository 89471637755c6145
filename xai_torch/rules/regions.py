"""Rules on a whole region of rows, by interval arithmetic, so that a proof can set the impossible ones aside."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

from xai_torch.rules.conditions import Condition
from xai_torch.rules.formulas import ARITHMETIC, COMPARISONS, CONNECTIVES, Formula

Region: TypeAlias = tuple[Condition, ...]
"""The rows that meet one condition for each feature."""


class _Numbers(NamedTuple):
    ranges: list[tuple[float, float]]
    may_be_missing: bool


def truth_range(formula: Formula, region: Region) -> tuple[float, float]:
    """Bounds on a formula's truth. They meet once each of its tests is settled."""
    if formula.kind not in CONNECTIVES:
        truths = _test_truths(formula, region)
        return min(truths), max(truths)
    lows, highs = zip(*(truth_range(part, region) for part in formula.parts), strict=True)
    return _joined(formula.kind, lows, highs), _joined(formula.kind, highs, lows)


def open_tests(formula: Formula, region: Region) -> list[Formula]:
    """The tests that a region leaves open, plain ones first."""
    return sorted(
        (test for test in formula.tests() if len(_test_truths(test, region)) > 1),
        key=lambda t: not t.is_plain,
    )


def split(test: Formula, region: Region, depth: int) -> list[Region]:
    """Parts of a region that come closer to settling a test. Its features take turns by `depth`."""
    choices = [
        (j, pieces) for j in sorted(test.features) if len(pieces := _pieces(test, region, j)) > 1
    ]
    feature, pieces = choices[depth % len(choices)]
    return [replaced(region, feature, piece) for piece in pieces]


def replaced(region: Region, feature: int, condition: Condition) -> Region:
    return (*region[:feature], condition, *region[feature + 1 :])


def without(region: Region, box: Region, features: Sequence[int]) -> Iterator[Region]:
    """The parts of a region that lie outside a box in one of these features."""
    for j in features:
        if region[j] != box[j]:
            yield from (replaced(region, j, piece) for piece in region[j].outside(box[j]))
            region = replaced(region, j, box[j])


def _pieces(test: Formula, region: Region, feature: int) -> list[Condition]:
    own = region[feature]
    if own.gap:
        return [Condition(gap=True), *own.outside(Condition(gap=True))]
    if own.levels:
        levels = sorted(own.levels)
        if test.is_plain:
            truths = [
                _test_truths(test, replaced(region, feature, Condition(levels=frozenset([c]))))
                for c in levels
            ]
            part = Condition(
                levels=frozenset(
                    c for c, truth in zip(levels, truths, strict=True) if truth == truths[0]
                )
            )
        else:
            part = Condition(levels=frozenset(levels[: (len(levels) + 1) // 2]))
    elif test.is_plain and test.constants and own.holds(test.constants[0]):
        part = own.between(test.constants[0], test.constants[0])
        part = own.between(own.low, test.constants[0]) if part.is_empty else part
    else:
        part = own.between(
            own.low,
            max(own.low, min(own.low / 2 + own.high / 2, math.nextafter(own.high, -math.inf))),
        )
    return [part, *own.outside(part)]


def _joined(kind: str, same: Sequence[float], opposite: Sequence[float]) -> float:
    """One bound of a connective, from the same bounds of its parts and from their opposite ones."""
    if kind in ("all", "any"):
        return min(same) if kind == "all" else max(same)
    if kind in ("negate", "implies"):
        return max([1 - opposite[0], *same[1:]])
    if kind == "iff":
        return max(min(same), 1 - max(opposite))
    at_most_one = ((opposite.count(1) <= 1) + (sum(truth > 0 for truth in opposite) <= 1)) / 2
    return at_most_one if kind == "at_most_one" else min(at_most_one, max(same))


def _test_truths(test: Formula, region: Region) -> set[float]:
    parts = [_numbers(part, region) for part in test.parts]
    if test.kind == "missing":
        return {
            truth for truth, may in ((0.0, parts[0].ranges), (1.0, parts[0].may_be_missing)) if may
        }
    truths = {0.5} if parts[0].may_be_missing or parts[1].may_be_missing else set()
    for (a, b), (c, d) in product(parts[0].ranges, parts[1].ranges):
        signs = [sign for sign, may in ((-1, a < d), (0, a <= d and c <= b), (1, b > c)) if may]
        truths |= {float(COMPARISONS[test.kind](sign, 0)) for sign in signs}
    return truths


def _numbers(formula: Formula, region: Region) -> _Numbers:
    if formula.kind == "constant":
        return _Numbers([(formula.value, formula.value)], False)
    if formula.kind == "code":
        own = region[formula.value]
        return _Numbers(
            [(own.low, own.high)] if own.has_numbers else [(code, code) for code in own.levels],
            own.gap,
        )
    first, *rest = (_numbers(part, region) for part in formula.parts)
    if formula.kind == "lookup":
        values = formula.value()
        return _Numbers(
            [(values[int(code)],) * 2 for code, _ in first.ranges], first.may_be_missing
        )
    if formula.kind == "minus":
        return _Numbers([(-high, -low) for low, high in first.ranges], first.may_be_missing)
    may_be_missing = first.may_be_missing or rest[0].may_be_missing
    left, right = ([end for ends in part.ranges for end in ends] for part in (first, rest[0]))
    if not (left and right) or (formula.kind == "divide" and not any(right)):
        return _Numbers([], True)
    if not (formula.kind == "divide" and min(right) <= 0 <= max(right)):
        ends = [
            ARITHMETIC[formula.kind](a, b)
            for a in (min(left), max(left))
            for b in (min(right), max(right))
        ]
        if all(map(math.isfinite, ends)):
            return _Numbers([(min(ends), max(ends))], may_be_missing)
        if len(set(left)) == len(set(right)) == 1:
            return _Numbers([], True)
    return _Numbers([(-math.inf, math.inf)], True)
