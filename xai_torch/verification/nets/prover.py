"""The verifier for nets, and a prover that puts many rows' questions to it at once."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from xai_torch.blocks import block_size, blocks_of
from xai_torch.core.game import Game
from xai_torch.data.feature_box import FeatureBox, Region, differs
from xai_torch.devices import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError
from xai_torch.models.box import is_used
from xai_torch.rules.values import replaced
from xai_torch.verification.decision import Link, OutputConstraint, Verdict, decision_of
from xai_torch.verification.nets.bounds import pass_cells
from xai_torch.verification.nets.boxes import Boxes, holds_whole_numbers
from xai_torch.verification.nets.branching import (
    PROVED,
    REFUTED,
    UNDECIDED,
    Answers,
    BranchAndBound,
    Questions,
    node_work,
)
from xai_torch.verification.nets.network import Network
from xai_torch.verification.nets.reading import NET_LINKS, read_network
from xai_torch.verification.nets.symbols import Unreadable
from xai_torch.verification.prover import USUAL_NODES, Answer, Case, Prover, domain_of

# By default a row's proof may take so many multiplications, within these numbers of nodes.
_USUAL_WORK, _FEWEST_NODES, _MOST_NODES = 2e10, 32, 20_000
_SINGLE = float(np.finfo(np.float32).eps) / 2


class NoProofs(InputError):
    """A net that had a reading has none for these rows. Where proofs are extra, work goes on."""


class NetVerifier:
    """Linear bounds, an attack and branching, on a traced reading of the model.

    Raises:
        Unreadable: If the model has no such reading on the domain.
    """

    is_worst = True

    def __init__(self, game: Game, domain: Region, examples: Tensor) -> None:
        self._game, self._examples = game, examples
        self._reading = read_network(game, domain, examples)
        # Of the reading on the data's domain, whatever rows come later.
        self.digest = self._reading.digest
        self.features: list[int] = is_used(game.box).nonzero()[:, 0].tolist()

    @property
    def network(self) -> Network:
        return self._reading.network

    @property
    def link(self) -> Link:
        return NET_LINKS[self.network.link]

    def covering(self, regions: Sequence[Region]) -> Network:
        """The model is read again where a row brings a level, an id or a missing value."""
        network, domain, _ = self._reading
        others = [region for region in regions if not network.inputs.covers(region)]
        if not others:
            return network
        domain = tuple(map(_hull, zip(domain, *others, strict=True)))
        try:
            self._reading = reading = read_network(self._game, domain, self._examples)
        except Unreadable as error:
            raise NoProofs(
                f"A row has values that `data` lacks, and with those {self._game.box.name} "
                f"{error}. Use a delta below 1."
            ) from None
        return reading.network

    def questions(
        self, boxes: Boxes, constraints: Sequence[Sequence[OutputConstraint]]
    ) -> Questions:
        shape = len(constraints), max([1, *map(len, constraints)])
        directions = np.zeros((*shape, len(self.network.layers[-1])))
        limits = np.full(shape, np.inf)
        for i, ways in enumerate(constraints):
            for k, way in enumerate(ways):
                directions[i, k], limits[i, k] = way.direction, way.limit - self._margin(way)
        return Questions(boxes, to_device(directions, boxes.low), to_device(limits, boxes.low))

    def verify(self, region: Region, constraint: OutputConstraint, budget: int) -> Verdict:
        network = self.covering([region])
        if budget <= 1:
            return Verdict(None, False)
        questions = self.questions(network.inputs.boxes([region]), [[constraint]])
        budgets = to_device(np.array([budget]), questions.limits)
        answers = searched(network, questions, budgets)
        verdict, point, nodes = (
            int(answers.verdicts),
            answers.points[0].tolist(),
            int(answers.nodes),
        )
        if verdict != REFUTED:
            return Verdict(None, verdict == PROVED, nodes)
        found = tuple(map(FeatureBox.only, self._game.box.schema.features, point))
        return Verdict(found, False, nodes, is_guess=True)

    def _margin(self, constraint: OutputConstraint) -> float:
        """What the rounding of the link, which is no part of the network, amounts to in a sum."""
        network = self.network
        share = 2 * network.unit + 32 * min(network.unit, _SINGLE)
        margin = 4 * self._game.box.core.noise
        if network.link == "sigmoid":
            logit = constraint.limit * sum(constraint.direction)
            return margin + share * (1 + math.exp(min(logit, 700)))
        if network.link == "identity":
            return margin
        return margin + share * (2 + math.log(len(constraint.direction)) + abs(constraint.limit))


class NetProver(Prover):
    """`examples` are some possible rows, on which the reading is compared with the model."""

    verifier: NetVerifier

    def __init__(self, game: Game, data: Marginals, examples: Tensor) -> None:
        super().__init__(NetVerifier(game, domain_of(data), examples), game, data)
        nodes = _USUAL_WORK / node_work(self.verifier.network)
        self._usual_nodes = min(max(nodes, _FEWEST_NODES), _MOST_NODES)

    def cases(self, rows: Tensor, outcomes: Tensor, budget: int) -> list[Case]:
        return [_NetCase(**vars(case)) for case in super().cases(rows, outcomes, budget)]

    def budget(self, usual: int) -> int:
        return max(_FEWEST_NODES, round(usual / USUAL_NODES * self._usual_nodes))

    def answers(
        self, cases: Sequence[Case], regions: Sequence[Region], most: int | None = None
    ) -> list[Answer]:
        """Bounds know no rule, so a question that they leave open goes on to its case."""
        network = self.verifier.covering(regions)
        # The row alone needs no bounds, which a tie between classes would defeat.
        pairs = zip(cases, regions, strict=True)
        answers = [Answer(None, _is_row(case, region, network.reads)) for case, region in pairs]
        asked = [i for i, case in enumerate(cases) if case.left > 0 and not answers[i].is_sure]
        for block in blocks_of(len(asked), self.block_rows) if asked else ():
            own = [cases[i] for i in asked[block]]
            boxes = network.inputs.boxes([_unproved(cases[i], regions[i]) for i in asked[block]])
            questions = self.verifier.questions(boxes, [case.constraints for case in own])
            known = [
                (case.row, case.outcome, min(case.allowance, most or case.left)) for case in own
            ]
            rows, outcomes, budgets = (
                to_device(np.array(part), boxes.low) for part in zip(*known, strict=True)
            )
            found = self.decided(network, questions, budgets, rows, outcomes)
            lines = zip(asked[block], *(part.tolist() for part in found), strict=True)
            for i, verdict, point, nodes in lines:
                cases[i].left -= nodes
                answers[i] = Answer(point if verdict == REFUTED else None, verdict != UNDECIDED)
                if verdict == UNDECIDED and self.game.rules:
                    answers[i] = Case.ask(cases[i], _unproved(cases[i], regions[i]), most)
                if answers[i].is_proof and isinstance(case := cases[i], _NetCase):
                    case.proved = regions[i]
        return answers

    @property
    def block_rows(self) -> int:
        """The questions that fit in memory at once."""
        network = self.verifier.network
        cells = max(2, len(network.layers[-1])) * network.neurons
        return block_size(cells, 4 * pass_cells(network.inputs.anchors))

    def decided(
        self,
        network: Network,
        questions: Questions,
        budgets: Tensor,
        rows: Tensor,
        outcomes: Tensor,
    ) -> Answers:
        """With each point run on the model. One that keeps its outcome decides nothing."""
        verdicts, points, nodes = searched(network, questions, budgets)
        found = (verdicts == REFUTED).nonzero()[:, 0]
        fails = found[~self.overturns(points[found], rows[found], outcomes[found])]
        return Answers(verdicts.index_fill(0, fails, UNDECIDED), points, nodes)

    def overturns(self, points: Tensor, rows: Tensor, outcomes: Tensor) -> Tensor:
        """Whether each point is possible, and has another outcome than its row."""
        game, decision = self.game.using(), decision_of(self.game)
        possible = game.possible(points)
        is_other = ~decision.agree(decision.outcomes(game, points, possible), outcomes)
        is_other &= differs(points, rows).any(1)
        return is_other if possible is None else is_other & possible


class _NetCase(Case):
    prover: NetProver
    # The region of its last proof.
    proved: Region | None = None

    def ask(self, region: Region, most: int | None = None) -> Answer:
        """All constraints share one set of bounds."""
        return self.prover.answers([self], [region], most)[0]


@torch.no_grad()
def searched(network: Network, questions: Questions, budgets: Tensor) -> Answers:
    return BranchAndBound(network, questions, budgets).run()


def _unproved(case: Case, region: Region) -> Region:
    """A region that goes one step beyond the last proof, as in widening, needs only that step."""
    proved = case.proved if isinstance(case, _NetCase) else None
    if proved is None:
        return region
    pieces = [
        (j, piece)
        for j, (box, known) in enumerate(zip(region, proved, strict=True))
        if box != known
        for piece in box.outside(known)
    ]
    return replaced(region, *pieces[0]) if len(pieces) == 1 else region


def _is_row(case: Case, region: Region, reads: list[bool]) -> bool:
    """In all that the net reads."""
    pairs = compress(zip(case.at_row, region, strict=True), reads)
    return all(own == box._replace(whole=False) for own, box in pairs if own is not box)


def _hull(boxes: Sequence[FeatureBox]) -> FeatureBox:
    low, high = min(box.low for box in boxes), max(box.high for box in boxes)
    codes = {code for box in boxes for code in box.codes}
    listed = FeatureBox.of_codes(codes, any(box.missing for box in boxes))
    whole = all(holds_whole_numbers(box) for box in boxes if box.has_numbers)
    return listed._replace(low=low, high=high, whole=whole)
