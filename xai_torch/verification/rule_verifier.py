"""Proofs for a rule model that is no single tree, by branch and bound on a tree for each rule."""

from collections import deque
from functools import lru_cache
from itertools import groupby

import numpy as np

from xai_torch.data.feature_box import FeatureBox, Region, below
from xai_torch.models.arithmetic import LINKS
from xai_torch.models.leaves import leaves_of
from xai_torch.rules.model_core import RuleCore
from xai_torch.rules.values import Formula, signs_of
from xai_torch.verification.decision import OutputConstraint, Verdict
from xai_torch.verification.prover import SPLIT_NODES, without
from xai_torch.verification.tree_verifier import TreeVerifier

# Added to each vote, it lets a tie count. That of all rules together is less than one vote.
_TIE = 2.0**-12


class RuleVerifier:
    """Each way to meet a constraint on the outputs is a linear constraint on the rules' matches.

    The trees take the signs of comparisons to vary freely, within what interval arithmetic allows.
    Where what they find depends on one, the region is split until that is settled.
    """

    is_worst = False

    def __init__(self, core: RuleCore) -> None:
        leaves = leaves_of(core.matches)
        assert leaves is not None and core.used_features is not None
        self.link = LINKS["identity"]
        self.features = sorted(core.used_features)
        # Where an outcome may change. Comparisons of columns change anywhere.
        count = len(core.matches.level_counts)
        self.thresholds = None if core.comparisons else leaves.thresholds(count)
        self._logic, self._comparisons = core.logic, core.comparisons
        self._trees = TreeVerifier(core.matches, leaves)
        self._ways = lru_cache(2**10)(self._ways_to)

    def verify(self, region: Region, constraint: OutputConstraint, budget: int) -> Verdict:
        whole = self._with_signs(region)
        # Breadth first, as the parts along the border of a comparison may never be settled.
        waiting = deque((whole, way, 0) for way in self._ways(constraint))
        nodes, is_sure, d = 0, True, len(region)
        while waiting:
            part, way, depth = waiting.popleft()
            if depth and nodes >= budget:
                return Verdict(None, False, nodes)
            verdict = self._trees.verify(part, way, max(1, budget - nodes))
            found, is_certain = verdict.region, verdict.is_sure
            nodes += verdict.nodes + (SPLIT_NODES if depth else 0)
            if found is None:
                is_sure &= is_certain
                continue
            pieces = self._unsettled(found[:d], found[d:], depth)
            if not pieces:
                return Verdict(found[:d], is_certain, nodes)
            pieces += without(part[:d], found, self.features)
            waiting += ((self._with_signs(piece), way, depth + 1) for piece in pieces)
        return Verdict(None, is_sure, max(nodes, 1))

    def _with_signs(self, region: Region) -> Region:
        return (*region, *(_sign_box(comparison, region) for comparison in self._comparisons))

    def _unsettled(self, region: Region, wanted: Region, depth: int) -> list[Region]:
        """A region in pieces to ask about again, unless its signs are all as wanted."""
        for comparison, box in zip(self._comparisons, wanted, strict=True):
            signs, may_be_missing = signs_of(comparison, region)
            if not all(map(box.holds, signs)) or (may_be_missing and not box.missing):
                is_open = len(signs) + may_be_missing > 1
                return comparison.split(region, depth) if is_open else [region]
        return []

    def _ways_to(self, constraint: OutputConstraint) -> list[OutputConstraint]:
        logic = self._logic
        values = logic.table @ constraint.direction
        if logic.overlap == "sum":
            limit = constraint.limit - values[-1]
            return [OutputConstraint(tuple(values[:-1]), limit, constraint.ties)]
        takes_limit = constraint.ties and not logic.classes
        excess = values - (below(constraint.limit) if takes_limit else constraint.limit)
        meets, ways = excess[:-1] > 0, []
        if logic.overlap == "first":
            # One of a run of rules that meet it matches, and no earlier rule that does not.
            for is_met, places in groupby(range(len(meets)), meets.__getitem__):
                run = list(places)
                if is_met:
                    weights = np.zeros(len(meets))
                    weights[: run[0]] = np.where(meets[: run[0]], 0, -len(run))
                    weights[run] = 1
                    ways.append(OutputConstraint(tuple(weights), 0.5, False))
        elif meets.any() or (logic.classes and constraint.ties):
            tie = _TIE if logic.classes and constraint.ties else 0.0
            ways.append(OutputConstraint(tuple(excess[:-1] + tie), 0.0, False))
        if excess[-1] > 0:
            # None of the rules matches that would not meet it as the default does.
            ways.append(OutputConstraint(tuple(np.where(meets, 0.0, -1.0)), -0.5, False))
        return ways


def _sign_box(comparison: Formula, region: Region) -> FeatureBox:
    signs, may_be_missing = signs_of(comparison, region)
    if not signs:
        return FeatureBox(missing=True)
    return FeatureBox(min(signs), max(signs), may_be_missing, whole=True)
