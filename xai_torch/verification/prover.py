"""Proofs that no possible row in a region changes an outcome, or a row that does.

A verifier, for trees, additive models or nets, says whether a point of a region can meet an output
constraint. The prover splits regions until the rules are settled too. This is host work, a row at
a time.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.feature_box import FeatureBox, Region
from xai_torch.data.schema import Schema
from xai_torch.devices import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.models.dense import Additive
from xai_torch.rules.values import Formula, replaced
from xai_torch.verification.decision import OutputConstraint, Verdict, Verifier, decision_of

# Oblivious trees have many paths, but soon few that matter.
MAX_LEAVES, MAX_OBLIVIOUS_LEAVES = 300_000, 1_500_000
# The default budget of a row's proof. Those of other jobs are set beside it.
USUAL_NODES = 200_000
# Float32 steps may move a sum by about this share of its terms.
_ROUNDING = 1e-6
_Floats = NDArray[np.float64]
Point = list[float]
# Splitting a region is Python's work, and takes as long as this many compiled nodes.
SPLIT_NODES = 20
_LOCAL_STEPS = 200 * SPLIT_NODES


class AdditiveVerifier:
    """Each feature takes the value at which its term is worst."""

    is_worst = True

    def __init__(self, model: Additive) -> None:
        self.model = model
        self.features = model.features
        self.link = model.link
        self.worst = lru_cache(2**16)(self._worst)
        self._bias = model.bias.cpu().numpy()
        self._candidates = lru_cache(2**14)(self._candidates_of)

    def verify(self, region: Region, constraint: OutputConstraint, budget: int) -> Verdict:
        boxes = list(region)
        total, size = float(self._bias @ constraint.direction), 0.0
        for j in self.features:
            boxes[j], _, term = self.worst(j, region[j], constraint.direction)
            total += term
            size += abs(term)
        excess, doubt = total - constraint.limit, _ROUNDING * size
        return Verdict(None, True) if excess < -doubt else Verdict(tuple(boxes), excess > doubt)

    def _worst(
        self, j: int, box: FeatureBox, direction: tuple[float, ...]
    ) -> tuple[FeatureBox, float, float]:
        """The value with the greatest term, as a box and as a code, and that term."""
        points, terms, middles = self._candidates(j, box)
        gains = terms @ direction
        if pieces := len(middles):
            # A parabola through the ends and the middle of a piece may peak inside it.
            low, high = points[:pieces], points[1 : pieces + 1]
            left, right = gains[:pieces], gains[1 : pieces + 1]
            bend = left - 2 * (middles @ direction) + right
            with np.errstate(all="ignore"):
                place = np.where(bend < 0, (left - right) / (4 * bend) + 0.5, 0.0)
            peaks = (low + place * (high - low))[(place > 0) & (place < 1)]
            if len(peaks):
                peaks = np.concatenate([np.floor(peaks), np.ceil(peaks)]) if box.whole else peaks
                points = np.append(points, peaks)
                gains = np.append(gains, self._terms(j, peaks) @ direction)
        best = gains.argmax()
        code = float(points[best])
        if math.isnan(code):
            return FeatureBox(missing=True), code, gains[best]
        worst = FeatureBox.of_codes([int(code)]) if box.levels else FeatureBox(code, code)
        return worst, code, gains[best]

    def _candidates_of(self, j: int, box: FeatureBox) -> tuple[_Floats, _Floats, _Floats]:
        """Values, their terms, and the terms midway between the numbers among them."""
        ends = [box.low, box.high, *self.model.kinks[j]] if box.has_numbers else []
        numbers = np.clip(np.array(ends), box.low, box.high)
        numbers = np.unique([np.floor(numbers), np.ceil(numbers)] if box.whole else numbers)
        points = np.array([*numbers, *box.codes, *([np.nan] if box.missing else [])])
        terms = self._terms(j, np.append(points, numbers[:-1] / 2 + numbers[1:] / 2))
        return points, terms[: len(points)], terms[len(points) :]

    def _terms(self, j: int, points: _Floats) -> _Floats:
        return self.model.term(j, to_device(points, self.model.bias)).cpu().numpy()


class Answer(NamedTuple):
    """A possible row with another outcome. Without one, `is_sure` says that none exists."""

    witness: Point | None
    is_sure: bool

    @property
    def is_proof(self) -> bool:
        return self.witness is None and self.is_sure


def domain_of(data: Marginals) -> Region:
    """All levels, each number's range in the data, and the missing value where the data has it."""
    columns = data.least, data.greatest, data.present < data.count, data.level_counts, data.whole
    lines = zip(*(column.tolist() for column in columns), strict=True)
    return tuple(
        FeatureBox.of_codes(range(count), missing)
        if count or math.isnan(low)
        else FeatureBox(low, high, missing, whole=whole)
        for low, high, missing, count, whole in lines
    )


def extended(domain: Region, row: Point, schema: Schema) -> Region:
    """A domain that also holds a row."""
    return tuple(map(FeatureBox.including, domain, schema.features, row))


class Prover:
    """A verifier over the data's domain, for a game whose target is "same decision".

    Attributes:
        features, players: Those that the model or a rule reads.
    """

    def __init__(self, verifier: Verifier, game: Game, data: Marginals) -> None:
        self.verifier = verifier
        self.game = game
        self.features = sorted({*verifier.features, *game.rules.features})
        self.players = game.players.owning(self.features)
        self._domain = domain_of(data)

    def cases(self, rows: Tensor, outcomes: Tensor, budget: int) -> list["Case"]:
        constraints = decision_of(self.game).constraints(outcomes, self.verifier.link)
        cases = []
        for row, outcome, ways in zip(rows.tolist(), outcomes.tolist(), constraints, strict=True):
            domain = extended(self._domain, row, self.game.box.schema)
            cases.append(Case(self, row, domain, self.region_at(row), outcome, ways, budget))
        return cases

    def budget(self, usual: int) -> int:
        """The default nodes for a job that gets `usual` ones on trees."""
        return usual

    def answers(self, cases: Sequence["Case"], regions: Sequence[Region]) -> list[Answer]:
        """Ask each case about its region."""
        return [case.ask(region) for case, region in zip(cases, regions, strict=True)]

    def region_at(self, row: Point) -> Region:
        return tuple(map(FeatureBox.only, self.game.box.schema.features, row))


@dataclass
class Case:
    """The questions about one row. They share what is `left` of its budget."""

    prover: Prover
    row: Point
    domain: Region
    at_row: Region
    outcome: float
    constraints: list[OutputConstraint]
    left: int

    def release(self, players: Collection[int], most: int | None = None) -> Answer:
        return self.ask(self.released(players), most)

    def released(self, players: Collection[int]) -> Region:
        """The row with each feature of these players anywhere in its domain."""
        region = list(self.at_row)
        features = self.prover.game.players.features
        for player in players:
            for j in features[player]:
                region[j] = self.domain[j]
        return tuple(region)

    @property
    def allowance(self) -> int:
        """A question may use half of what is left, so that a hard one does not starve the rest."""
        return max(self.left // 2, 1)

    def ask(self, region: Region, most: int | None = None) -> Answer:
        floor = self.left - min(most or math.inf, self.allowance)
        is_sure = True
        for constraint in self.constraints:
            answer = self._explore(region, floor, partial(self._verify, constraint, floor))
            if answer.witness is not None:
                return answer
            is_sure &= answer.is_sure
        return Answer(None, is_sure)

    def changes(self, point: Point) -> frozenset[int]:
        """The players in which a point differs from the row."""
        features = (j for j, code in enumerate(point) if not self.at_row[j].holds(code))
        return frozenset(self.prover.game.players.owning(features))

    def _verify(self, constraint: OutputConstraint, floor: float, region: Region) -> Verdict:
        verdict = self.prover.verifier.verify(region, constraint, max(1, int(self.left - floor)))
        self.left -= verdict.nodes
        return verdict

    def _explore(
        self, whole: Region, floor: float, verify: Callable[[Region], Verdict] | None
    ) -> Answer:
        """Split a region until each part is safe or impossible. With no `verify`, none is safe."""
        prover, rules = self.prover, self.prover.game.rules
        is_worst = prover.verifier.is_worst
        waiting = [(whole, 0)]
        is_sure = True
        while waiting:
            region, depth = waiting.pop()
            if depth and self.left <= floor:
                return Answer(None, False)
            if self._broken(region) is not None:
                continue
            self.left -= SPLIT_NODES if depth else 0
            found, is_certain, _, is_guess = verify(region) if verify else Verdict(region, True)
            if found is None:
                is_sure &= is_certain
                continue
            point = list(map(FeatureBox.nearest, found, self.row))
            broken = self._broken(prover.region_at(point)) if rules else None
            test = None if broken is None else broken.open_test(region)
            if test is None:
                if is_certain or self._changes_outcome(point):
                    return Answer(point, True)
                is_sure &= not is_guess
                parts = [] if is_worst else list(without(region, found, prover.features))
            elif test.is_plain or not verify or is_worst:
                parts = test.split(region, depth)
            else:
                # Halving would never line up with the trees' thresholds, so settle this part alone.
                answer = self._explore(found, max(floor, self.left - _LOCAL_STEPS), None)
                witness = answer.witness
                if witness is not None and (is_certain or self._changes_outcome(witness)):
                    return answer
                is_sure &= answer.is_sure
                settled = sorted(rules.features) if witness is None else prover.features
                parts = list(without(region, found, settled))
            waiting += [(part, depth + 1) for part in reversed(parts)]
        return Answer(None, is_sure)

    def _broken(self, region: Region) -> Formula | None:
        """The first rule that every row of a region breaks."""
        formulas = self.prover.game.rules.formulas
        return next((formula for formula in formulas if formula.truth_range(region)[1] == 0), None)

    def _changes_outcome(self, point: Point) -> bool:
        game = self.prover.game.using()
        decision = decision_of(game)
        inputs = torch.tensor([point], dtype=torch.float64, device=game.box.device)
        found = decision.outcomes(game, inputs)
        return not decision.agree(found, found.new_tensor([self.outcome]))[0]


def without(region: Region, part: Region, features: Sequence[int]) -> Iterator[Region]:
    """The pieces of a region that lie outside a part in one of these features."""
    for j in features:
        if region[j] != part[j]:
            yield from (replaced(region, j, piece) for piece in region[j].outside(part[j]))
            region = replaced(region, j, part[j])
