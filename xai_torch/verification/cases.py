"""Proofs that no possible row in a region changes an outcome, or a row that does. Host work, a row at a time."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.schema import Schema
from xai_torch.distributions.marginals import Marginals
from xai_torch.rules import regions
from xai_torch.rules.conditions import Condition
from xai_torch.rules.formulas import Formula
from xai_torch.rules.regions import Region
from xai_torch.rules.values import ValueRules
from xai_torch.verification.goal import Goal, Link, Threat

Point = list[float]
# Splitting a region is Python's work, and takes as long as this many compiled nodes.
_SPLIT_NODES = 20
_LOCAL_STEPS = 200 * _SPLIT_NODES


class Attempt(NamedTuple):
    """A solver's answer to one threat in one region.

    Attributes:
        box: Where the threat may come true, the outcome being the same throughout; None if that is nowhere or unknown.
        is_sure: Whether a box certainly changes the outcome, or without one, that nothing does.
    """

    box: Region | None
    is_sure: bool
    nodes: int = 1


class Solver(Protocol):
    """`is_worst` if the box of an attempt is the one point at which the threat is greatest."""

    features: list[int]
    link: Link
    is_worst: bool

    def attempt(self, region: Region, threat: Threat, budget: int) -> Attempt: ...


class Answer(NamedTuple):
    """A possible row with another outcome. Without one, `is_sure` says that none exists."""

    witness: Point | None
    is_sure: bool

    @property
    def is_proof(self) -> bool:
        return self.witness is None and self.is_sure


def domain_of(data: Marginals) -> Region:
    columns = data.least, data.greatest, data.present < data.count, data.level_counts, data.whole
    return tuple(
        Condition(gap=gap, levels=frozenset(range(count)))
        if count or math.isnan(low)
        else Condition(low, high, gap, whole=whole)
        for low, high, gap, count, whole in zip(
            *(column.tolist() for column in columns), strict=True
        )
    )


def widened(domain: Region, row: Point, schema: Schema) -> Region:
    """A domain that also holds a row."""

    def with_value(own: Condition, code: float, is_number: bool) -> Condition:
        if math.isnan(code):
            return own._replace(gap=True)
        if not is_number:
            return own if code in own.levels else own._replace(levels=own.levels | {int(code)})
        return own._replace(
            low=min(own.low, code), high=max(own.high, code), whole=own.whole and code.is_integer()
        )

    return tuple(
        map(with_value, domain, row, (feature.levels is None for feature in schema.features))
    )


class Prover:
    """A solver, under rules and over the data's domain."""

    def __init__(self, solver: Solver, goal: Goal, rules: ValueRules, data: Marginals) -> None:
        self.solver, self.goal, self.rules = solver, goal, rules
        self.features = sorted({*solver.features, *rules.features})
        self._domain = domain_of(data)

    def cases(self, rows: Tensor, outcomes: Tensor, budget: int) -> list["Case"]:
        each = zip(
            rows.tolist(),
            outcomes.tolist(),
            self.goal.threats(outcomes, self.solver.link),
            strict=True,
        )
        return [
            Case(
                self,
                row,
                widened(self._domain, row, self.rules.schema),
                self.point(row),
                own,
                threats,
                budget,
            )
            for row, own, threats in each
        ]

    def point(self, row: Point) -> Region:
        return tuple(map(Condition.only, self.rules.schema.features, row))


@dataclass
class Case:
    """The questions about one row. They share what is `left` of its budget."""

    prover: Prover
    row: Point
    domain: Region
    own: Region
    outcome: float
    threats: list[Threat]
    left: int

    def release(self, free: Collection[int], most: int | None = None) -> Answer:
        region = list(self.own)
        for j in free:
            region[j] = self.domain[j]
        return self.ask(tuple(region), most)

    def ask(self, region: Region, most: int | None = None) -> Answer:
        """A question may use half of what is left, so that a hard one does not starve the rest."""
        floor, is_sure = self.left - min(most or math.inf, max(self.left // 2, 1)), True
        for threat in self.threats:
            answer = self._explore(region, floor, partial(self._attempt, threat, floor))
            if answer.witness is not None:
                return answer
            is_sure &= answer.is_sure
        return Answer(None, is_sure)

    def changes(self, point: Point) -> frozenset[int]:
        return frozenset(j for j, code in enumerate(point) if not self.own[j].holds(code))

    def _attempt(self, threat: Threat, floor: float, region: Region) -> Attempt:
        attempt = self.prover.solver.attempt(region, threat, max(1, int(self.left - floor)))
        self.left -= attempt.nodes
        return attempt

    def _explore(
        self, whole: Region, floor: float, attempt: Callable[[Region], Attempt] | None
    ) -> Answer:
        """Split a region until each part is safe or impossible. With no `attempt`, all of it changes the outcome."""
        prover, waiting, is_sure = self.prover, [(whole, 0)], True
        while waiting:
            region, depth = waiting.pop()
            if depth and self.left <= floor:
                return Answer(None, False)
            if self._broken(region) is not None:
                continue
            self.left -= _SPLIT_NODES * (depth > 0)
            box, is_certain, _ = attempt(region) if attempt else Attempt(region, True)
            if box is None:
                is_sure &= is_certain
                continue
            point = list(map(Condition.nearest, box, self.row))
            if (broken := self._broken(prover.point(point)) if prover.rules else None) is None:
                if is_certain or self._changes_outcome(point):
                    return Answer(point, True)
                parts = (
                    []
                    if prover.solver.is_worst
                    else list(regions.without(region, box, prover.features))
                )
            elif (
                (test := regions.open_tests(broken, region)[0]).is_plain
                or not attempt
                or prover.solver.is_worst
            ):
                parts = regions.split(test, region, depth)
            else:
                # Halving would never line up with the trees' thresholds, so the box is settled on its own.
                answer = self._explore(box, max(floor, self.left - _LOCAL_STEPS), None)
                if answer.witness is not None and (
                    is_certain or self._changes_outcome(answer.witness)
                ):
                    return answer
                is_sure &= answer.is_sure
                settled = (
                    sorted(prover.rules.features) if answer.witness is None else prover.features
                )
                parts = list(regions.without(region, box, settled))
            waiting += [(part, depth + 1) for part in reversed(parts)]
        return Answer(None, is_sure)

    def _broken(self, region: Region) -> Formula | None:
        """The first rule that every row of a region breaks."""
        return next(
            (f for f in self.prover.rules.formulas if regions.truth_range(f, region)[1] == 0), None
        )

    def _changes_outcome(self, point: Point) -> bool:
        goal = self.prover.goal
        found = goal.outcomes(
            Game(goal.box), torch.tensor([point], dtype=torch.float64, device=goal.box.device)
        )
        return not goal.agree(found, found.new_tensor([self.outcome]))[0]
