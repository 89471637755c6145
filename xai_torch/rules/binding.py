"""Turns a rule's syntax tree into a formula, and refuses what makes no sense for the columns."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from xai_torch.data.features import Feature
from xai_torch.data.schema import Schema
from xai_torch.rules.formulas import ARITHMETIC, CONNECTIVES, Formula
from xai_torch.rules.language import Node, Rule, feature_position, unquoted


def bind(rule: Rule, schema: Schema) -> Formula:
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
            test = Formula(
                "any",
                tuple(self._compare(children[0], "==", option) for option in children[1].children),
            )
            return test if kind == "member" else Formula("negate", (test,))
        if kind in ("missing", "present"):
            value = (
                self._code(children[0])
                if children[0].data == "column"
                else self.number(children[0])
            )
            test = Formula("missing", (value,))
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
        if (constant := self._literal(node)) is not None and not isinstance(constant, str):
            # In a float32 column the cell written 0.1 is not the float64 0.1.
            return _constant(
                float(np.float32(constant)) if beside and beside.float32 else float(constant)
            )
        if isinstance(constant, str) and beside and beside.clock:
            if np.isnan(time := float(beside.clock.numbers(pd.Series([constant]))[0])):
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
            return Formula("lookup", (self._code(node),), lambda: feature.level_numbers)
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
        if (literal := self._literal(node)) is not None:
            if (code := feature.known_code(literal)) is None:
                cause = f"{feature.name!r} has no level {literal!r}. Its levels: {feature.level_listing(repr)}"
                raise self.rule.error(node, cause)
            return _constant(code)
        if (other := self._feature(node)) and other.levels is not None:
            return Formula("lookup", (self._code(node),), lambda: _codes_among(feature, other))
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
        return (
            self.schema.features[feature_position(self.rule, node, self.schema.names)]
            if is_column
            else None
        )

    def _code(self, column: Node) -> Formula:
        return Formula("code", value=feature_position(self.rule, column, self.schema.names))


def _constant(value: float) -> Formula:
    return Formula("constant", value=value)


def _codes_among(feature: Feature, other: Feature) -> list[int]:
    code_of = {level: code for code, level in enumerate(feature.all_levels)}
    return [code_of.get(level, -1) for level in other.all_levels]
