"""Proved reasons for a net: many players are freed at a time, for all rows at once.

Each player has a cost against each way to change the outcome, read from the gradient at the worst
point that is known. The cheapest that fit the slack are freed, once bounds prove it (after FAME,
arXiv 2603.10661). Where bounds alone get no further, branching takes over, and counterexamples
show which of the remaining players are needed.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive.search import MANY_PLAYERS, SUBSET, Found, deletion_order
from xai_torch.blocks import block_size, in_blocks
from xai_torch.devices import to_device
from xai_torch.verification.nets.bounds import pass_cells, propagated
from xai_torch.verification.nets.boxes import Boxes
from xai_torch.verification.nets.branching import PROVED, REFUTED, UNDECIDED, Questions, node_work
from xai_torch.verification.nets.prover import NetProver
from xai_torch.verification.nets.relaxed import attacked
from xai_torch.verification.prover import Case

# Of a row's nodes that are left, one question may take this share.
_QUESTION_SHARE = 4
# A row starts to branch once its steps are down to this share of the players.
_BRANCHING_SHARE = 32
_BEST_FITS = 3
# Of many players, so many undecided ones end a row's search.
_MOST_GIVEN_UP = 4
_ROUNDING_ALLOWANCE = 1.25
# The higher, the more the constraint that is nearest to being met sets the order.
_URGENCY = 4
_TINY = 1e-300


class NetSearch:
    """Freeing a player only makes a proof harder, so one that was needed once stays needed."""

    @torch.no_grad()
    def __init__(self, prover: NetProver, cases: Sequence[Case], rows: Tensor) -> None:
        self._prover, self._cases, self._rows = prover, cases, rows
        self._players = prover.game.players
        self._network = prover.verifier.covering([case.domain for case in cases])
        inputs = self._network.inputs
        self._domains = inputs.boxes([case.domain for case in cases])
        self._at_rows = inputs.boxes_at(rows)
        ways = [case.constraints for case in cases]
        _, self._directions, self._limits = prover.verifier.questions(self._domains, ways)
        self._outcomes = to_device(np.array([case.outcome for case in cases]), rows)
        self._left = to_device(np.array([case.left for case in cases]), rows)
        # For each row and constraint, the worst point with the players that are free so far.
        self._worst = rows[:, None].repeat(1, self._limits.shape[1], 1)
        can_move = (inputs.value_counts(self._domains) > 1) | (
            self._domains.high > self._domains.low
        )
        is_read = to_device(np.array(self._network.reads), rows)
        # These need no bounds, which a tie between classes would defeat.
        self._free = ~self._players.any(can_move & is_read)
        self._needed = torch.zeros_like(self._free)

    @torch.no_grad()
    def run(self, costs: Tensor) -> Found:
        """The reasons. Each case is left with what remains of its budget."""
        n, p = self._free.shape
        rounding, given_up = self._rounding(), torch.zeros_like(self._free)
        branches, strides = self._free.new_zeros(n), torch.full_like(self._left, p)
        fits_left = torch.full_like(strides, _BEST_FITS) * (costs.min() == costs.max())
        while len(rows := self._with_candidates(given_up)):
            losses, slacks, ends = self._losses(rows)
            self._sweep(rows, losses, slacks, ends)
            is_open = ~(self._free | self._needed | given_up)[rows]
            places, fit, sizes = _fitting(losses, slacks - rounding[rows], is_open, costs)
            counts = fit.where(fit == is_open.sum(1), (3 * fit) // 4).clamp(min=1)
            counts = counts.minimum(strides[rows])
            # The last to go is the largest that fits. A slack that is left over could be just
            # enough for another player in the model, and too little in a proof, which rounds up.
            is_last = (fit == 1) & (fits_left[rows] > 0)
            fits_left[rows] -= is_last.long()
            largest = (sizes * (sizes < 1)).argmax(1, keepdim=True)
            is_largest = places == places.gather(1, largest)
            chosen = is_open & is_largest.where(is_last[:, None], places < counts[:, None])
            asks = chosen.any(1)
            rows, chosen, counts = rows[asks], chosen[asks], counts[asks]
            if not len(rows):
                continue
            branches[rows] |= counts <= max(1, p // _BRANCHING_SHARE)
            is_single = counts == 1
            verdicts = self._ask(rows, chosen, branches[rows], is_single)
            is_proved = verdicts == PROVED
            self._free[rows] |= chosen & is_proved[:, None]
            self._needed[rows] |= chosen & (is_single & (verdicts == REFUTED))[:, None]
            given_up[rows] |= chosen & (is_single & (verdicts == UNDECIDED))[:, None]
            longer = (2 * strides[rows]).clamp(max=p).where(branches[rows], strides[rows])
            strides[rows] = longer.where(is_proved, (counts // 2).clamp(min=1))
        # With more players free, a counterexample may now exist for one that was given up.
        rows = (~(self._free | self._needed).all(1)).nonzero()[:, 0]
        if len(rows):
            self._sweep(rows, *self._losses(rows))
        for case, left in zip(self._cases, self._left.tolist(), strict=True):
            case.left = left
        is_minimal = (self._free | self._needed).all(1)
        return Found(~self._free, self._rows.new_ones(n), is_minimal * SUBSET)

    @torch.no_grad()
    def proved_start(self, order: Tensor) -> Tensor:
        """Masks without as many of the first players of the `order` as bounds alone can free."""
        n, p = order.shape
        rows, places = torch.arange(n, device=order.device), order.argsort(1)
        passed, failed = torch.zeros_like(rows), torch.full_like(rows, p + 1)
        never = torch.zeros_like(rows, dtype=torch.bool)
        for _ in range(p.bit_length()):
            middle = (passed + failed) // 2
            is_proved = self._ask(rows, places < middle[:, None], never, never) == PROVED
            passed, failed = middle.where(is_proved, passed), failed.where(is_proved, middle)
        return places >= passed[:, None]

    def _with_candidates(self, given_up: Tensor) -> Tensor:
        has_some = ~(self._free | self._needed | given_up).all(1)
        has_hope = (given_up.sum(1) < _MOST_GIVEN_UP) | (len(self._players) <= MANY_PLAYERS)
        return (has_some & has_hope & (self._left > 0)).nonzero()[:, 0]

    def _rounding(self) -> Tensor:
        """`[n, constraints]` about what a proof will allow for the model's rounding."""
        n, count = self._limits.shape
        pairs = torch.arange(n, device=self._rows.device).repeat_interleave(count)
        bounds = propagated(self._network, self._at_rows).among(pairs)
        bound = bounds.passed_back(len(self._network.layers) - 1, self._directions.flatten(0, 1))
        return _ROUNDING_ALLOWANCE * bound.rounding.reshape(n, count).nan_to_num(0.0)

    def _note(self, rows: Tensor, points: Tensor) -> None:
        """Points that a failed question came upon may be worse than the worst that are known."""
        points = points.where(self._players.expand(self._free[rows]), self._rows[rows])
        worst, directions = self._worst[rows], self._directions[rows]
        known = self._network.sums(worst.flatten(0, 1)).reshape(directions.shape)
        gains = ((self._network.sums(points)[:, None] - known) * directions).sum(2, keepdim=True)
        self._worst[rows] = points[:, None].where(gains > 0, worst)

    def _boxes(self, rows: Tensor, free: Tensor) -> Boxes:
        features = self._players.expand(free)
        domains, at_rows = self._domains.among(rows), self._at_rows.among(rows)
        return self._network.inputs.mixed(features, domains, at_rows)

    def _ask(self, rows: Tensor, chosen: Tensor, branches: Tensor, insists: Tensor) -> Tensor:
        """The verdicts on freeing these players too. A row that `insists` has the rules settled."""
        free = self._free[rows] | chosen
        questions = Questions(self._boxes(rows, free), self._directions[rows], self._limits[rows])
        budgets = self._left[rows] // _QUESTION_SHARE * branches
        known = self._rows[rows], self._outcomes[rows]
        verdicts, points, nodes = self._prover.decided(self._network, questions, budgets, *known)
        self._left[rows] -= nodes
        self._note(rows, points)
        if not self._prover.game.rules:
            return verdicts
        for test in (insists & (verdicts == UNDECIDED)).nonzero()[:, 0].tolist():
            case = self._cases[int(rows[test])]
            case.left = int(self._left[rows[test]])
            answer = case.release(free[test].nonzero()[:, 0].tolist(), case.left // _QUESTION_SHARE)
            self._left[rows[test]] = case.left
            if answer.is_sure:
                verdicts[test] = PROVED if answer.is_proof else REFUTED
        return verdicts

    def _losses(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What freeing each player would add, by the gradient at the worst points.

        Returns:
            Those losses `[rows, constraints, players]`, the slacks `[rows, constraints]`, and
            `[rows, constraints, d]` the value that each feature would take.
        """
        network, inputs = self._network, self._network.inputs
        shape = self._limits[rows].shape
        pairs = torch.arange(len(rows), device=rows.device).repeat_interleave(shape[1])
        boxes = self._boxes(rows, self._free[rows]).among(pairs)
        directions = self._directions[rows].flatten(0, 1)
        starts = self._worst[rows].flatten(0, 1)
        _, points = attacked(network, boxes, directions, starts, 1)
        self._worst[rows] = points.unflatten(0, shape)
        values, gradient = network.with_gradient(points, directions)
        domains, at_rows = self._domains.among(rows[pairs]), self._at_rows.among(rows[pairs])
        losses = self._players.sum(
            inputs.gains(gradient, domains) - inputs.gains(gradient, at_rows)
        )
        ends = inputs.best(gradient, domains).unflatten(0, shape)
        return losses.unflatten(0, shape), self._limits[rows] - values.reshape(shape), ends

    def _sweep(self, rows: Tensor, losses: Tensor, slacks: Tensor, ends: Tensor) -> None:
        """Once little slack is left, move each player in turn from a worst point, on the model."""
        network = self._network
        excess, way = (losses - slacks[..., None]).max(1)
        is_open = ~(self._free | self._needed)[rows]
        is_tried = is_open & (excess > 0)
        is_tried &= 2 * is_tried.sum(1, keepdim=True) > is_open.sum(1, keepdim=True)
        self._left[rows] -= (is_tried.sum(1) * network.work[-1] / node_work(network)).long()
        own, player = is_tried.nonzero().unbind(1)
        players = torch.arange(len(self._players), device=rows.device)

        def of_block(block: slice) -> Tensor:
            row, k = rows[own[block]], way[own[block], player[block]]
            moves = self._players.expand(player[block, None] == players)
            points = ends[own[block], k].where(moves, self._worst[row, k])
            return self._prover.overturns(points, self._rows[row], self._outcomes[row])

        if len(own):
            size = block_size(self._rows.shape[1], pass_cells(rows))
            self._needed[rows[own], player] = in_blocks(of_block, len(own), size)


def _fitting(
    losses: Tensor, slacks: Tensor, is_open: Tensor, costs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each player's place in the order of freeing, how many fit, and its share of a slack."""
    shares = losses * is_open[:, None] / slacks.clamp(min=_TINY**0.1)[..., None]
    totals = shares.sum(2)
    weights = (totals / totals.amax(1, keepdim=True).clamp(min=_TINY)) ** _URGENCY
    order = deletion_order((weights[..., None] * shares).sum(1).float(), costs)
    order = order.gather(1, (~is_open).gather(1, order).byte().argsort(dim=1, stable=True))
    used = shares.gather(2, order[:, None].expand_as(shares)).cumsum(2).amax(1)
    return order.argsort(1), (used < 1).sum(1).minimum(is_open.sum(1)), shares.amax(1)
