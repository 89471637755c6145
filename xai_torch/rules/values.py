"""Rules on values bound to a schema: their truth on rows and, by interval arithmetic, on regions.

Truth is 1, 0, or 1/2 for unknown, as with SQL's NULL.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.data.conversion import as_table
from xai_torch.data.feature_box import FeatureBox, Region, below
from xai_torch.data.features import Feature
from xai_torch.data.inference import Hints
from xai_torch.data.layouts import Table
from xai_torch.data.schema import Schema, infer_schema
from xai_torch.devices import to_device
from xai_torch.errors import ROW, InputError, ModelError, cell_error, listing
from xai_torch.models.box import BlackBox
from xai_torch.models.wrapping import Device, box_for
from xai_torch.rules.conditions import describe
from xai_torch.rules.language import (
    Node,
    Rule,
    Rules,
    RulesLike,
    feature_position,
    split_rules,
    unquoted,
)

COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}


@dataclass(frozen=True)
class Formula:
    """A truth, or a number that is NaN where it is missing.

    Attributes:
        kind: A connective, a comparison, an arithmetic operation, or `missing`, `minus`,
            `constant`, `code` or `lookup`.
        value: A constant's number or a code's feature. A lookup has a function that lists the
            number of each code. It is asked each time, since unseen categories may come later.
    """

    kind: str
    parts: tuple["Formula", ...] = ()
    value: Any = None

    def __call__(self, rows: Tensor) -> Tensor:
        """`[...]` from rows `[..., features]`."""
        kind, parts = self.kind, [part(rows) for part in self.parts]
        if kind in CONNECTIVES:
            return CONNECTIVES[kind](torch.stack(parts))
        if kind in COMPARISONS:
            is_unknown = parts[0].isnan() | parts[1].isnan()
            return torch.where(is_unknown, 0.5, COMPARISONS[kind](*parts).float())
        if kind in ARITHMETIC:
            # A division by zero is unknown.
            return torch.nan_to_num(ARITHMETIC[kind](*parts), torch.nan, torch.nan, torch.nan)
        if kind == "constant":
            return rows.new_full(rows.shape[:-1], self.value)
        if kind == "code":
            return rows[..., self.value]
        if kind == "lookup":
            table = to_device(np.array([*self.value(), np.nan]), rows).to(rows.dtype)
            return table[parts[0].nan_to_num(-1).long()]
        return -parts[0] if kind == "minus" else parts[0].isnan().float()

    @property
    def features(self) -> set[int]:
        if self.kind == "code":
            return {self.value}
        return {j for part in self.parts for j in part.features}

    def tests(self) -> Iterator["Formula"]:
        """The comparisons and tests for a missing value that a truth is made of."""
        if self.kind not in CONNECTIVES:
            yield self
            return
        for part in self.parts:
            yield from part.tests()

    @property
    def is_plain(self) -> bool:
        """Whether a test holds no arithmetic, and at most one feature."""
        are_atoms = all(part.kind in ("code", "lookup", "constant") for part in self.parts)
        return are_atoms and len(self.features) <= 1

    @property
    def constants(self) -> list[float]:
        return [part.value for part in self.parts if part.kind == "constant"]

    def truth_range(self, region: Region) -> tuple[float, float]:
        """Bounds on the truth in a region. They meet once each test is settled."""
        if self.kind not in CONNECTIVES:
            truths = _test_truths(self, region)
            return min(truths), max(truths)
        return joined_range(self.kind, [part.truth_range(region) for part in self.parts])

    def open_test(self, region: Region) -> "Formula":
        """A test that a region leaves open; a plain one if there is any."""
        tests = (test for test in self.tests() if len(_test_truths(test, region)) > 1)
        return max(tests, key=lambda test: test.is_plain)

    def split(self, region: Region, depth: int) -> list[Region]:
        """Parts of a region that come nearer to settling a test. Features take turns by `depth`."""
        pieces = {j: _pieces(self, region, j) for j in sorted(self.features)}
        choices = [j for j in pieces if len(pieces[j]) > 1]
        feature = choices[depth % len(choices)]
        return [replaced(region, feature, piece) for piece in pieces[feature]]


def _at_most_one(truths: Tensor) -> Tensor:
    return (((truths == 1).sum(0) <= 1).float() + ((truths > 0).sum(0) <= 1).float()) / 2


CONNECTIVES: dict[str, Callable[[Tensor], Tensor]] = {
    "negate": lambda truths: 1 - truths[0],
    "all": lambda truths: truths.amin(0),
    "any": lambda truths: truths.amax(0),
    "implies": lambda truths: torch.maximum(1 - truths[0], truths[1]),
    "iff": lambda truths: torch.maximum(truths.amin(0), 1 - truths.amax(0)),
    "at_most_one": _at_most_one,
    "exactly_one": lambda truths: torch.minimum(_at_most_one(truths), truths.amax(0)),
}


def bind(rule: Rule, schema: Schema) -> Formula:
    """A rule's syntax tree as a formula. What makes no sense for the columns is refused."""
    return _Binder(rule, schema).truth(rule.tree)


class _Binder:
    def __init__(self, rule: Rule, schema: Schema) -> None:
        self.rule, self.schema = rule, schema

    def truth(self, node: Node) -> Formula:
        kind = str(node.data)
        children: list[Any] = node.children
        if kind in CONNECTIVES:
            return Formula(kind, tuple(map(self.truth, children)))
        if kind == "compare":
            return self._compare(children[0], str(children[1]), children[2])
        if kind in ("member", "not_member"):
            options = children[1].children
            test = Formula("any", tuple(self._compare(children[0], "==", one) for one in options))
            return test if kind == "member" else Formula("negate", (test,))
        if kind in ("missing", "present"):
            read = self._code if children[0].data == "column" else self.number
            test = Formula("missing", (read(children[0]),))
            return test if kind == "missing" else Formula("negate", (test,))
        if kind in ("column", "true", "false"):
            feature = self._feature(node)
            if feature and not (feature.whole or set(feature.level_numbers or [2]) <= {0, 1}):
                raise self.rule.error(
                    node, f"{feature.name!r} is not true or false. Compare it with a value"
                )
            return Formula("!=", (self.number(node), _constant(0.0)))
        raise self.rule.error(node, "expected a condition here, such as `age >= 18`")

    def number(self, node: Node, beside: Feature | None = None) -> Formula:
        constant = literal_of(node)
        if constant is not None and not isinstance(constant, str):
            # In a float32 column the cell written 0.1 is not the float64 0.1.
            return _constant(
                float(np.float32(constant)) if beside and beside.float32 else float(constant)
            )
        if isinstance(constant, str) and beside and beside.datetime:
            time = float(beside.datetime.numbers(pd.Series([constant]))[0])
            if np.isnan(time):
                raise self.rule.error(
                    node,
                    f"{constant!r} is not a time. Write it as '2024-01-31' or '2024-01-31 18:00'",
                )
            return _constant(time)
        if feature := self._feature(node):
            if feature.levels is None:
                return self._code(node)
            if feature.level_numbers is None:
                raise self.rule.error(node, f"{feature.name!r} holds text. Use ==, != or in")
            return Formula("lookup", (self._code(node),), partial(_level_numbers, feature))
        if node.data != "minus" and node.data not in ARITHMETIC:
            raise self.rule.error(node, "expected a number here")
        return Formula(str(node.data), tuple(map(self.number, node.children)))

    def _compare(self, left: Node, sign: str, right: Node) -> Formula:
        for one, other in ((left, right), (right, left)):
            feature = self._feature(one)
            is_level_test = sign in ("==", "!=") and feature and feature.levels is not None
            if feature and is_level_test and (code := self._code_among(feature, other)):
                return Formula(sign, (self._code(one), code))
        return Formula(
            sign, (self.number(left, self._feature(right)), self.number(right, self._feature(left)))
        )

    def _code_among(self, feature: Feature, node: Node) -> Formula | None:
        """A literal or another category, as a code among `feature`'s levels."""
        if (literal := literal_of(node)) is not None:
            if (code := feature.known_code(literal)) is None:
                levels = feature.level_listing(repr)
                cause = f"{feature.name!r} has no level {literal!r}. Its levels: {levels}"
                raise self.rule.error(node, cause)
            return _constant(code)
        if (other := self._feature(node)) and other.levels is not None:
            return Formula("lookup", (self._code(node),), partial(_codes_among, feature, other))
        return None

    def _feature(self, node: Node) -> Feature | None:
        return self.schema.features[self._code(node).value] if node.data == "column" else None

    def _code(self, column: Node) -> Formula:
        return Formula("code", value=feature_position(self.rule, column, self.schema.names))


def literal_of(node: Node) -> float | str | None:
    """The number, text or boolean that a node is, if it is one."""
    if node.data == "minus" and isinstance(inner := literal_of(node.children[0]), float):
        return -inner
    if node.data in ("true", "false"):
        return node.data == "true"
    read: dict[str, Callable[[str], float | str]] = {"number": float, "text": unquoted}
    return read[node.data](str(node.children[0])) if node.data in read else None


def _constant(value: float) -> Formula:
    return Formula("constant", value=value)


def _level_numbers(feature: Feature) -> list[float] | None:
    return feature.level_numbers


def _codes_among(feature: Feature, other: Feature) -> list[int]:
    code_of = {level: code for code, level in enumerate(feature.all_levels)}
    return [code_of.get(level, -1) for level in other.all_levels]


class _Numbers(NamedTuple):
    ranges: list[tuple[float, float]]
    may_be_missing: bool


def replaced(region: Region, feature: int, box: FeatureBox) -> Region:
    return (*region[:feature], box, *region[feature + 1 :])


def _pieces(test: Formula, region: Region, feature: int) -> list[FeatureBox]:
    box = region[feature]
    if box.missing:
        part = FeatureBox(missing=True)
    elif box.levels and test.is_plain:
        codes = box.codes
        truths = {
            code: _test_truths(test, replaced(region, feature, FeatureBox.of_codes([code])))
            for code in codes
        }
        part = FeatureBox.of_codes(code for code in codes if truths[code] == truths[codes[0]])
    elif box.levels:
        part = FeatureBox.of_codes(box.codes[: (box.levels.bit_count() + 1) // 2])
    elif test.is_plain and test.constants and box.holds(constant := test.constants[0]):
        part = box.between(constant, constant)
        part = box.between(box.low, constant) if part.is_empty else part
    else:
        middle = min(box.low / 2 + box.high / 2, below(box.high))
        part = box.between(box.low, max(box.low, middle))
    return [part, *box.outside(part)]


def joined_range(kind: str, ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Bounds on a connective's truth, from those of its parts."""
    lows, highs = zip(*ranges, strict=True)
    return _joined(kind, lows, highs), _joined(kind, highs, lows)


def _joined(kind: str, same: Sequence[float], opposite: Sequence[float]) -> float:
    """One bound of a connective, from the same bounds of its parts and from the opposite ones."""
    if kind in ("all", "any"):
        return min(same) if kind == "all" else max(same)
    if kind in ("negate", "implies"):
        return max([1 - opposite[0], *same[1:]])
    if kind == "iff":
        return max(min(same), 1 - max(opposite))
    at_most_one = ((opposite.count(1) <= 1) + (sum(truth > 0 for truth in opposite) <= 1)) / 2
    return at_most_one if kind == "at_most_one" else min(at_most_one, max(same))


def _test_truths(test: Formula, region: Region) -> set[float]:
    if test.kind == "missing":
        ranges, may_be_missing = _numbers(test.parts[0], region)
        return {truth for truth, may in ((0.0, ranges), (1.0, may_be_missing)) if may}
    signs, may_be_unknown = signs_of(test, region)
    truths = {float(COMPARISONS[test.kind](sign, 0)) for sign in signs}
    return truths | {0.5} if may_be_unknown else truths


def signs_of(comparison: Formula, region: Region) -> tuple[set[int], bool]:
    """The signs that its left side less its right may have, and whether one may be missing."""
    left, right = (_numbers(part, region) for part in comparison.parts)
    signs = set[int]()
    for (a, b), (c, d) in product(left.ranges, right.ranges):
        signs |= {sign for sign, may in ((-1, a < d), (0, a <= d and c <= b), (1, b > c)) if may}
    return signs, left.may_be_missing or right.may_be_missing


def _numbers(formula: Formula, region: Region) -> _Numbers:
    if formula.kind == "constant":
        return _Numbers([(formula.value, formula.value)], False)
    if formula.kind == "code":
        box = region[formula.value]
        if box.has_numbers:
            return _Numbers([(box.low, box.high)], box.missing)
        return _Numbers([(code, code) for code in box.codes], box.missing)
    first, *rest = (_numbers(part, region) for part in formula.parts)
    if formula.kind == "lookup":
        values = formula.value()
        points = [(values[int(code)],) * 2 for code, _ in first.ranges]
        return _Numbers(points, first.may_be_missing)
    if formula.kind == "minus":
        return _Numbers([(-high, -low) for low, high in first.ranges], first.may_be_missing)
    may_be_missing = first.may_be_missing or rest[0].may_be_missing
    left = [end for ends in first.ranges for end in ends]
    right = [end for ends in rest[0].ranges for end in ends]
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


class ValueRules:
    """Rules bound to a schema. Only a rule that is definitely false is broken."""

    def __init__(self, rules: Rules, schema: Schema) -> None:
        self.rules, self.schema = list(rules), schema
        self.formulas = [bind(rule, schema) for rule in self.rules]
        self.tests = [test for formula in self.formulas for test in formula.tests()]
        self._features = [formula.features for formula in self.formulas]
        self.features = {j for used in self._features for j in used}
        self.groups = _connected(self._features)

    def __bool__(self) -> bool:
        return bool(self.rules)

    def constants(self, feature: int) -> list[float]:
        """What a feature is directly compared with."""
        tests = [test for test in self.tests if test.is_plain and test.features == {feature}]
        return sorted({constant for test in tests for constant in test.constants})

    def broken(self, rows: Tensor) -> Tensor:
        """`[..., rules]`. There must be a rule."""
        return torch.stack([truth(rows) == 0 for truth in self.formulas], -1)

    def obeyed(self, rows: Tensor) -> Tensor:
        """`[...]` whether each row is possible."""
        possible = rows.new_ones(rows.shape[:-1], dtype=torch.bool)
        for truth in self.formulas:
            possible = possible & (truth(rows) > 0)
        return possible

    def require(self, rows: Tensor, names: Sequence[object] | None = None) -> None:
        """Refuse to explain a row that cannot exist."""
        if self and not self.obeyed(rows).all():
            row, rule = self.broken(rows).nonzero()[0].tolist()
            codes = rows[row].tolist()
            cells = listing(
                describe(self.schema.features[j], codes[j]) for j in sorted(self._features[rule])
            )
            message = (
                f"Row {ROW} breaks the rule {self.rules[rule]}: it has {cells or 'any values'}."
            )
            columns = ", ".join(self.schema.names[j] for j in sorted(self._features[rule]))
            raise cell_error(message, row if names is None else names[row], columns or None)

    def possible_rows(self, rows: Tensor, role: str) -> tuple[Tensor, tuple[str, ...]]:
        """The rows that obey the rules, and a note on how many did not."""
        obeyed = self.obeyed(rows)
        dropped = int((~obeyed).sum())
        if not dropped:
            return rows, ()
        broken = listing(compress(self.rules, self.broken(rows).any(0).tolist()))
        if dropped == len(rows):
            raise InputError(f"Every row of the {role} breaks a rule. Check {broken}.")
        share = f"{dropped:,} of {len(rows):,} rows of the {role}"
        return rows[obeyed], (f"{share} were left out for breaking {broken}.",)

    def repair(self, inputs: Tensor, rows: Tensor) -> Tensor:
        """Copy the possible `rows` onto each connected group of rules that an input breaks."""
        restores = np.zeros((len(self.rules), inputs.shape[-1]), np.float32)
        for rule, group in enumerate(self.groups):
            restores[rule, list(group)] = 1
        is_restored = self.broken(inputs).float() @ torch.from_numpy(restores).to(rows.device) > 0
        return torch.where(is_restored, rows, inputs)


def _connected(features: list[set[int]]) -> list[set[int]]:
    """For each rule, the features of all rules that are linked to it through shared ones."""
    groups: list[set[int]] = []
    for used in features:
        joined = used.union(*(group for group in groups if group & used))
        groups = [*(group for group in groups if not group & used), joined]
    return [next((group for group in groups if group & used), used) for used in features]


def box_under_rules(
    model: Any,
    data: Table,
    rules: RulesLike,
    output: str | None = None,
    classes: Sequence[Any] | None = None,
    hints: Hints | None = None,
    device: Device = None,
) -> BlackBox:
    """`box_for`, which probes only the possible rows of `data` if the model fails on others.

    All rows come first, since only the model knows the columns and levels that rules are bound to.
    """
    # A function keeps a column that it ignores if a rule names it.
    every = [rule for kind in split_rules(rules) for rule in kind]
    positions = [
        j for rule in every for j in rule.tree.scan_values(lambda value: isinstance(value, int))
    ]
    hints = replace(
        hints or Hints(),
        rules=[rule.statement for rule in every],
        numbered=max(positions, default=-1) + 1,
    )
    try:
        return box_for(model, data, output, classes, hints, device=device)
    except ModelError:
        on_values = split_rules(rules)[0]
        if not on_values or isinstance(model, BlackBox):
            raise
        schema = infer_schema(data, hints)
        rows = schema.encode(data)
        possible, dropped = ValueRules(on_values, schema).possible_rows(rows, "data")
        if not dropped:
            raise
    hints = replace(hints, others=[data, *hints.others])
    return box_for(model, as_table(schema, possible), output, classes, hints, device=device)
