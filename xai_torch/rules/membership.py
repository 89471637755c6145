"""Rules on membership as clauses, and the coalitions that satisfy them."""

from collections.abc import Sequence
from itertools import combinations, islice, product
from math import prod
from typing import Any

import numpy as np
from lark import Tree
from numpy.typing import NDArray

from xai_torch.errors import InputError, listing
from xai_torch.rules.language import Node, Rule, Rules, feature_position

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
            raise rule.error(node, f"this expands to more than {MAX_CLAUSES:,} clauses. Split it into simpler rules")
        if is_conjunction:
            return list(dict.fromkeys(clause for part in parts for clause in part))
        merged = (frozenset[int]().union(*choice) for choice in product(*parts))
        return list(dict.fromkeys(c for c in merged if not any(-literal in c for literal in c)))

    return convert(rule.tree, True)


def feasible_patterns(rules: Rules, names: Sequence[str], most: int) -> tuple[list[int], NDArray[np.bool_]]:
    """The features that the rules bind, and `[patterns, bound]` every way that they may be known together."""
    by_rule = [(rule, clauses_of(rule, names)) for rule in rules]
    bound = sorted({abs(literal) - 1 for _, clauses in by_rule for clause in clauses for literal in clause})
    if not bound:
        return [], np.zeros((1, 0), bool)
    variable = {feature + 1: number for number, feature in enumerate(bound, 1)}
    renumbered = [
        (rule, [[variable[abs(lit)] * (1 if lit > 0 else -1) for lit in clause] for clause in clauses])
        for rule, clauses in by_rule
    ]
    patterns = _models(renumbered, most + 1)
    if not patterns:
        raise InputError(f"No coalition obeys these rules together: {listing(_conflict(renumbered))}.")
    if len(patterns) > most:
        raise InputError(
            f"The rules leave more than {most:,} ways to know the {len(bound)} features that they name, "
            "which is too many to list. Use fewer rules with known(...), or raise `budget`."
        )
    return bound, np.unique(np.array(patterns) > 0, axis=0)


def _position(rule: Rule, known: Node, names: Sequence[str]) -> int:
    feature = known.children[0]
    if isinstance(feature, Tree):
        return feature_position(rule, feature, names)
    if feature >= len(names):
        raise InputError(f"The clause {rule} has the literal {feature + 1}, but there are {len(names)} features.")
    return int(feature)


def _simplified(rule: Rule, node: Node) -> Node:
    """A connective in terms of not, and, or."""
    parts: list[Any] = node.children
    negated: list[Any] = [Tree("negate", [part]) for part in parts]
    if node.data == "implies":
        return Tree("any", [negated[0], parts[1]], node.meta)
    if node.data == "iff":
        return Tree("all", [Tree("implies", parts, node.meta), Tree("implies", parts[::-1], node.meta)], node.meta)
    if node.data == "at_most_one":
        if len(parts) * (len(parts) - 1) > 2 * MAX_CLAUSES:
            raise rule.error(node, f"this expands to more than {MAX_CLAUSES:,} clauses")
        return Tree("all", [Tree("any", list(pair), node.meta) for pair in combinations(negated, 2)], node.meta)
    if node.data == "exactly_one":
        return Tree("all", [Tree("at_most_one", parts, node.meta), Tree("any", parts, node.meta)], node.meta)
    raise rule.error(node, "a rule is on values or on known(...), never both")


def _models(rules: list[tuple[Rule, list[list[int]]]], most: int) -> list[list[int]]:
    from pysat.solvers import Solver

    with Solver(name="glucose4") as solver:
        for _, clauses in rules:
            solver.append_formula(clauses)
        return list(islice(solver.enum_models(), most))


def _conflict(rules: list[tuple[Rule, list[list[int]]]]) -> list[Rule]:
    """Rules that contradict each other, none of which can be spared."""
    needed = rules
    for candidate in rules:
        others = [entry for entry in needed if entry is not candidate]
        if not _models(others, 1):
            needed = others
    return [rule for rule, _ in needed]
