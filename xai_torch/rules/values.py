"""Rules on values as tensor predicates. Truth is 1, 0, or 1/2 for unknown, as with SQL's NULL."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.errors import InputError, listing
from xai_torch.rules.conditions import describe
from xai_torch.rules.language import Node, Rule, Rules, feature_position, unquoted
from xai_torch.tables.features import Feature
from xai_torch.tables.schema import Schema

Formula = Callable[[Tensor], Tensor]
"""From rows `[..., features]` to `[...]`: a truth, or a number that is NaN where it is missing."""

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}


class ValueRules:
    """Rules bound to a schema. Only a rule that is definitely false is broken."""

    def __init__(self, rules: Rules, schema: Schema) -> None:
        self.rules, self.schema = list(rules), schema
        binders = [_Binder(rule, schema) for rule in self.rules]
        self._truths = [binder.truth(binder.rule.tree) for binder in binders]
        self._features = [binder.used for binder in binders]
        self._groups = _connected(self._features)

    def __bool__(self) -> bool:
        return bool(self.rules)

    def broken(self, rows: Tensor) -> Tensor:
        """`[..., rules]`. There must be a rule."""
        return torch.stack([truth(rows) == 0 for truth in self._truths], -1)

    def obeyed(self, rows: Tensor) -> Tensor:
        """`[...]` whether each row is possible."""
        possible = rows.new_ones(rows.shape[:-1], dtype=torch.bool)
        return reduce(operator.and_, (truth(rows) > 0 for truth in self._truths), possible)

    def require(self, rows: Tensor, names: Sequence[object] | None = None) -> None:
        """Refuse to explain a row that cannot exist."""
        if self and not self.obeyed(rows).all():
            row, rule = self.broken(rows).nonzero()[0].tolist()
            codes = rows[row].tolist()
            cells = listing(describe(self.schema.features[j], codes[j]) for j in sorted(self._features[rule]))
            name = row if names is None else names[row]
            raise InputError(f"Row {name} breaks the rule {self.rules[rule]}: it has {cells or 'any values'}.")

    def possible_rows(self, rows: Tensor, role: str) -> tuple[Tensor, tuple[str, ...]]:
        """The rows that obey the rules, and a note on how many did not."""
        obeyed = self.obeyed(rows)
        if not (dropped := int((~obeyed).sum())):
            return rows, ()
        culprits = listing(rule for rule, hit in zip(self.rules, self.broken(rows).any(0).tolist(), strict=True) if hit)
        if dropped == len(rows):
            raise InputError(f"Every row of the {role} breaks a rule. Check {culprits}.")
        note = f"{dropped:,} of {len(rows):,} rows of the {role} were left out for breaking {culprits}."
        return rows[obeyed], (note,)

    def repair(self, hybrids: Tensor, rows: Tensor) -> Tensor:
        """Copy the possible `rows` onto each connected group of rules that a hybrid breaks."""
        restores = np.zeros((len(self.rules), hybrids.shape[-1]), np.float32)
        for rule, group in enumerate(self._groups):
            restores[rule, list(group)] = 1
        return torch.where(self.broken(hybrids).float() @ torch.from_numpy(restores).to(rows.device) > 0, rows, hybrids)


def _connected(features: list[set[int]]) -> list[set[int]]:
    """For each rule, the features of all rules that are linked to it through shared ones."""
    groups: list[set[int]] = []
    for used in features:
        groups = [g for g in groups if not g & used] + [used.union(*(g for g in groups if g & used))]
    return [next((group for group in groups if group & used), used) for used in features]


class _Binder:
    """Turns one rule's syntax tree into formulas, and refuses what makes no sense for the columns."""

    def __init__(self, rule: Rule, schema: Schema) -> None:
        self.rule, self.schema = rule, schema
        self.used: set[int] = set()

    def truth(self, node: Node) -> Formula:
        kind = str(node.data)
        children: list[Any] = node.children
        if kind in _CONNECTIVES:
            parts = [self.truth(child) for child in children]
            return lambda rows: _CONNECTIVES[kind](torch.stack([part(rows) for part in parts]))
        if kind == "compare":
            return self._compare(children[0], str(children[1]), children[2])
        if kind in ("member", "not_member"):
            tests = [self._compare(children[0], "==", option) for option in children[1].children]
            join = _CONNECTIVES["any"] if kind == "member" else lambda truths: 1 - truths.amax(0)
            return lambda rows: join(torch.stack([test(rows) for test in tests]))
        if kind in ("missing", "present"):
            value = self._code(children[0]) if children[0].data == "column" else self.number(children[0])
            return lambda rows: (value(rows).isnan() == (kind == "missing")).float()
        if kind in ("column", "true", "false"):
            feature = self._feature(node)
            if feature and not (feature.whole or set(feature.level_numbers or [2]) <= {0, 1}):
                raise self.rule.error(node, f"{feature.name!r} is not true or false. Compare it with a value")
            return _comparison(self.number(node), "!=", _constant(0.0))
        raise self.rule.error(node, "expected a condition here, such as `age >= 18`")

    def number(self, node: Node, beside: Feature | None = None) -> Formula:
        if (constant := self._literal(node)) is not None and not isinstance(constant, str):
            # In a float32 column the cell written 0.1 is not the float64 0.1.
            return _constant(float(np.float32(constant)) if beside and beside.float32 else float(constant))
        if isinstance(constant, str) and beside and beside.clock:
            if np.isnan(time := float(beside.clock.numbers(pd.Series([constant]))[0])):
                raise self.rule.error(
                    node, f"{constant!r} is not a time. Write it as '2024-01-31' or '2024-01-31 18:00'"
                )
            return _constant(time)
        if feature := self._feature(node):
            if feature.levels is None:
                return self._code(node)
            if feature.level_numbers is None:
                raise self.rule.error(node, f"{feature.name!r} holds text. Use ==, != or in")
            return _looked_up(self._code(node), lambda: feature.level_numbers or [])
        if node.data == "minus":
            value = self.number(node.children[0])
            return lambda rows: -value(rows)
        if node.data not in _ARITHMETIC:
            raise self.rule.error(node, "expected a number here")
        left, right = (self.number(child) for child in node.children)
        apply = _ARITHMETIC[node.data]
        # A division by zero is unknown.
        return lambda rows: apply(left(rows), right(rows)).nan_to_num(torch.nan, torch.nan, torch.nan)

    def _compare(self, left: Node, sign: str, right: Node) -> Formula:
        for one, other in ((left, right), (right, left)):
            feature = self._feature(one)
            is_level_test = sign in ("==", "!=") and feature and feature.levels is not None
            if feature and is_level_test and (code := self._code_among(feature, other)):
                return _comparison(self._code(one), sign, code)
        return _comparison(self.number(left, self._feature(right)), sign, self.number(right, self._feature(left)))

    def _code_among(self, feature: Feature, node: Node) -> Formula | None:
        """A literal or another category, as a code among `feature`'s levels."""
        levels = feature.levels or ()
        if (literal := self._literal(node)) is not None:
            if literal not in levels:
                cause = f"{feature.name!r} has no level {literal!r}. Its levels: {listing(map(repr, levels))}"
                raise self.rule.error(node, cause)
            return _constant(levels.index(literal))
        if (other := self._feature(node)) and other.levels is not None:
            return _looked_up(self._code(node), lambda: _codes_among(feature, other))
        return None

    def _literal(self, node: Node) -> float | str | None:
        if node.data == "minus" and isinstance(inner := self._literal(node.children[0]), float):
            return -inner
        if node.data in ("true", "false"):
            return node.data == "true"
        read: dict[str, Callable[[str], float | str]] = {"number": float, "text": unquoted}
        return read[node.data](str(node.children[0])) if node.data in read else None

    def _feature(self, node: Node) -> Feature | None:
        is_column = node.data == "column"
        return self.schema.features[feature_position(self.rule, node, self.schema.names)] if is_column else None

    def _code(self, column: Node) -> Formula:
        position = feature_position(self.rule, column, self.schema.names)
        self.used.add(position)
        return lambda rows: rows[..., position]


def _constant(value: float) -> Formula:
    return lambda rows: rows.new_full(rows.shape[:-1], value)


def _looked_up(code: Formula, values: Callable[[], Sequence[float]]) -> Formula:
    """`values` is asked each time, since a category may meet unseen levels after the rules are bound."""
    return lambda rows: rows.new_tensor([*values(), torch.nan])[code(rows).nan_to_num(-1).long()]


def _codes_among(feature: Feature, other: Feature) -> list[int]:
    code_of = {level: code for code, level in enumerate(feature.all_levels)}
    return [code_of.get(level, -1) for level in other.all_levels]


def _comparison(left: Formula, sign: str, right: Formula) -> Formula:
    def truth(rows: Tensor) -> Tensor:
        a, b = left(rows), right(rows)
        return torch.where(a.isnan() | b.isnan(), 0.5, _COMPARISONS[sign](a, b).float())

    return truth


def _at_most_one(truths: Tensor) -> Tensor:
    return (((truths == 1).sum(0) <= 1).float() + ((truths > 0).sum(0) <= 1).float()) / 2


_CONNECTIVES: dict[str, Formula] = {
    "negate": lambda truths: 1 - truths[0],
    "all": lambda truths: truths.amin(0),
    "any": lambda truths: truths.amax(0),
    "implies": lambda truths: torch.maximum(1 - truths[0], truths[1]),
    "iff": lambda truths: torch.maximum(truths.amin(0), 1 - truths.amax(0)),
    "at_most_one": _at_most_one,
    "exactly_one": lambda truths: torch.minimum(_at_most_one(truths), truths.amax(0)),
}
