"""Rules on membership as clauses."""

from collections.abc import Sequence
from itertools import combinations, product
from math import prod
from typing import Any

from lark import Tree

from xai_torch.errors import InputError
from xai_torch.rules.language import Node, Rule, feature_position

MAX_CLAUSES = 20_000

Clauses = list[frozenset[int]]
"""Feature `i` is the literal `i + 1`."""


def clauses_of(rule: Rule, names: Sequence[str]) -> Clauses:
    """The rule in conjunctive normal form. It has no helper variables, so its models are coalitions."""
    done: dict[tuple[int, bool], tuple[Node, Clauses]] = {}

    def convert(node: Node, wanted: bool) -> Clauses:
        # `<->` visits its sides twice, which nesting would make exponential.
        if (id(node), wanted) not in done:
            done[id(node), wanted] = node, expand(node, wanted)
        return done[id(node), wanted][1]

    def expand(node: Node, wanted: bool) -> Clauses:
        if node.data == "known":
            literal = _position(rule, node, names) + 1
            return [frozenset([literal if wanted else -literal])]
        if node.data == "negate":
            return convert(node.children[0], not wanted)
        if node.data not in ("all", "any"):
            return convert(_simplified(rule, node), wanted)
        parts = [convert(child, wanted) for child in node.children]
        is_conjunction = (node.data == "all") == wanted
        if (sum if is_conjunction else prod)([len(part) for part in parts]) > MAX_CLAUSES:
            raise rule.error(
                node,
                f"this expands to more than {MAX_CLAUSES:,} clauses. Split it into simpler rules",
            )
        if is_conjunction:
            return list(dict.fromkeys(clause for part in parts for clause in part))
        merged = (frozenset[int]().union(*choice) for choice in product(*parts))
        return list(dict.fromkeys(c for c in merged if not any(-literal in c for literal in c)))

    return convert(rule.tree, True)


def features_of(rule: Rule, names: Sequence[str]) -> set[int]:
    return {abs(literal) - 1 for clause in clauses_of(rule, names) for literal in clause}


def _position(rule: Rule, known: Node, names: Sequence[str]) -> int:
    feature = known.children[0]
    if isinstance(feature, Tree):
        return feature_position(rule, feature, names)
    if feature >= len(names):
        raise InputError(
            f"The clause {rule} has the literal {feature + 1}, but there are {len(names)} features."
        )
    return int(feature)


def _simplified(rule: Rule, node: Node) -> Node:
    """A connective in terms of not, and, or."""
    parts: list[Any] = node.children
    negated: list[Any] = [Tree("negate", [part]) for part in parts]
    if node.data == "implies":
        return Tree("any", [negated[0], parts[1]], node.meta)
    if node.data == "iff":
        return Tree(
            "all",
            [Tree("implies", parts, node.meta), Tree("implies", parts[::-1], node.meta)],
            node.meta,
        )
    if node.data == "at_most_one":
        if len(parts) * (len(parts) - 1) > 2 * MAX_CLAUSES:
            raise rule.error(node, f"this expands to more than {MAX_CLAUSES:,} clauses")
        return Tree(
            "all",
            [Tree("any", list(pair), node.meta) for pair in combinations(negated, 2)],
            node.meta,
        )
    if node.data == "exactly_one":
        return Tree(
            "all", [Tree("at_most_one", parts, node.meta), Tree("any", parts, node.meta)], node.meta
        )
    raise rule.error(node, "a rule is on values or on known(...), never both")
