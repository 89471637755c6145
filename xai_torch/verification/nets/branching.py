"""Branch and bound on a net, for many questions at once.

A question asks whether any point of a box meets one of some output constraints. Each constraint
that a first bound leaves open is a node. A node that is neither proved nor refuted is split, at an
activation or in a feature, whichever accounts for more of its bound's slack.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from xai_torch.blocks import block_size
from xai_torch.verification.nets.bounds import Bounds, Pass, pass_cells, propagated, quotas
from xai_torch.verification.nets.boxes import Boxes
from xai_torch.verification.nets.network import Network
from xai_torch.verification.nets.relaxed import (
    Duals,
    attacked,
    by_layer,
    joined,
    tuned,
    usual_duals,
)

PROVED, REFUTED, UNDECIDED = range(3)
_TUNING_STEPS, _LONG_ATTACK, _SHORT_ATTACK = 5, 6, 1
# Through the net, for tuning, attacking and splitting.
_PASSES_A_NODE = 24
# Python's own work on a round of nodes takes as long as so many multiplications. The first bound
# is a small part of a round.
_ROUND_WORK, _LEAST_NODE_WORK, _FIRST_BOUNDS_A_ROUND = 3e7, 1e6, 4
# The slack under an activation counts for less, as tuning its slope takes most of it away.
_LOWER_SHARE = 0.25
_LEAST_MULTIPLIER = 1e-9
# Where every activation is a line, halving helps only among few features. Among more, the node is
# tuned again so often.
_FEW_FEATURES, _MOST_RETRIES = 24, 3


class Questions(NamedTuple):
    """Can `directions @ sums` reach a limit in a box?

    Attributes:
        directions, limits: `[n, constraints, outputs]` and `[n, constraints]`. An infinite limit
            stands for no constraint.
    """

    boxes: Boxes
    directions: Tensor
    limits: Tensor


class Answers(NamedTuple):
    """For each question its verdict, a point if that is `REFUTED`, and the nodes that it took.

    Such a point comes within the model's rounding of a limit, so it must be run on the model.
    """

    verdicts: Tensor
    points: Tensor
    nodes: Tensor


class _Nodes(NamedTuple):
    """In the order of their questions. `low` and `high` hold the activated sums."""

    question: Tensor
    directions: Tensor
    limits: Tensor
    low: Tensor
    high: Tensor
    slopes: Tensor
    multipliers: Tensor
    retries: Tensor
    boxes: Boxes

    def among(self, chosen: Tensor) -> "_Nodes":
        parts = [part.index_select(0, chosen) for part in self[:-1]]
        return _Nodes._make([*parts, self.boxes.among(chosen)])


def node_work(network: Network) -> float:
    """About what one node takes, if a third of the neurons need linear bounds."""
    tightening = sum(
        2 * min(count, len(network.layers[i]) / 3) * network.work[i]
        for i, count in quotas(network).items()
    )
    return max(tightening + _PASSES_A_NODE * network.work[-1], _LEAST_NODE_WORK)


def round_nodes(network: Network) -> int:
    """The least that a question is charged for a round, however few nodes it has in it."""
    return max(1, round(_ROUND_WORK / node_work(network)))


class BranchAndBound:
    """A question's answer depends on no other question.

    Args:
        budgets: `[n]` the nodes that each may take. Its first round is always made.
    """

    def __init__(self, network: Network, questions: Questions, budgets: Tensor) -> None:
        self._network, self._questions, self._budgets = network, questions, budgets
        self._least_charge = round_nodes(network)
        self._verdicts = torch.full_like(budgets, PROVED)
        anything = network.on_inputs({}, questions.limits)
        self._points = network.inputs.best(anything, questions.boxes)
        self._spent = torch.full_like(budgets, max(1, self._least_charge // _FIRST_BOUNDS_A_ROUND))
        self._most_nodes = max(16, block_size(network.neurons, 4 * pass_cells(budgets)))

    def run(self) -> Answers:
        waiting = [self._roots()]
        while waiting:
            nodes = waiting.pop()
            nodes = nodes.among((self._verdicts[nodes.question] == PROVED).nonzero()[:, 0])
            if len(nodes.question) > self._most_nodes:
                waiting += reversed(_halves(nodes))
            elif len(nodes.question):
                waiting.append(self._children(self._paid_for(nodes)))
        return Answers(self._verdicts, self._points, self._spent)

    def _roots(self) -> _Nodes:
        network, (boxes, directions, limits) = self._network, self._questions
        question, constraint = limits.isfinite().nonzero().unbind(1)
        directions, limits = directions[question, constraint], limits[question, constraint]
        bounds = propagated(network, boxes).among(question)
        bound = bounds.passed_back(len(network.layers) - 1, directions)
        chosen = (~(bounds.greatest(bound) < limits)).nonzero()[:, 0]
        bounds = bounds.among(chosen)
        known = question[chosen], directions[chosen], limits[chosen]
        none = torch.zeros_like(chosen)
        nodes = _Nodes(*known, *_intervals(bounds), *usual_duals(bounds), none, bounds.boxes)
        if not len(chosen):
            return nodes
        self._attack(nodes, bound.inputs[chosen], bound.rounding[chosen], _LONG_ATTACK)
        self._spent.index_fill_(0, nodes.question, self._least_charge)
        chosen = (self._verdicts[nodes.question] == PROVED).nonzero()[:, 0]
        return self._split(nodes.among(chosen), bounds.among(chosen))

    def _paid_for(self, nodes: _Nodes) -> _Nodes:
        """Those whose questions can afford them. The other questions are undecided."""
        counts = torch.zeros_like(self._spent)
        counts.index_add_(0, nodes.question, torch.ones_like(nodes.question))
        spent = self._spent + counts.clamp(min=self._least_charge) * (counts > 0)
        is_over = (spent > self._budgets) & (counts > 0)
        self._verdicts.masked_fill_(is_over, UNDECIDED)
        self._spent = self._spent.where(is_over, spent)
        return nodes.among((~is_over[nodes.question]).nonzero()[:, 0])

    def _children(self, nodes: _Nodes) -> _Nodes:
        if not len(nodes.question):
            return nodes
        lows, highs = by_layer(self._network, nodes.low), by_layer(self._network, nodes.high)
        bounds = propagated(self._network, nodes.boxes, {i: (lows[i], highs[i]) for i in lows})
        low, high = _intervals(bounds)
        return self._split(nodes._replace(low=low, high=high), bounds)

    def _split(self, nodes: _Nodes, bounds: Bounds) -> _Nodes:
        """Two children for each node that a tuned bound does not prove."""
        if not len(nodes.question):
            return nodes
        duals = Duals(nodes.slopes, nodes.multipliers)
        upper, bound, duals = tuned(bounds, nodes.directions, nodes.limits, duals, _TUNING_STEPS)
        chosen = (~(upper < nodes.limits) & ~bounds.is_empty).nonzero()[:, 0]
        nodes = nodes._replace(slopes=duals.slopes, multipliers=duals.multipliers).among(chosen)
        if not len(chosen):
            return nodes
        weights = {i: part[chosen] for i, part in bound.weights.items()}
        bound = Pass(bound.inputs[chosen], bound.constant[chosen], bound.rounding[chosen], weights)
        self._attack(nodes, bound.inputs, bound.rounding, _SHORT_ATTACK)
        children, is_linear = _parted(nodes, bounds.among(chosen), bound)
        if len(linear := is_linear.nonzero()[:, 0]):
            known = bound.inputs[linear], bound.rounding[linear]
            self._attack(nodes.among(linear), *known, _LONG_ATTACK)
        stuck = torch.zeros_like(self._spent)
        stuck.index_add_(0, children.question, (children.retries > _MOST_RETRIES).long())
        self._verdicts.masked_fill_((stuck > 0) & (self._verdicts == PROVED), UNDECIDED)
        return children

    def _attack(self, nodes: _Nodes, weights: Tensor, rounding: Tensor, steps: int) -> None:
        """From the point where a linear bound is greatest. A question keeps its worst point."""
        start = self._network.inputs.best(weights, nodes.boxes)
        values, points = attacked(self._network, nodes.boxes, nodes.directions, start, steps)
        excess = values - nodes.limits
        # No bound can get under a limit that lies within the rounding.
        excess = excess.masked_fill(~(excess + rounding.nan_to_num(0.0) >= 0), -torch.inf)
        worst = excess.new_full(self._spent.shape, -torch.inf)
        worst.scatter_reduce_(0, nodes.question, excess, "amax")
        places = torch.arange(len(excess), device=excess.device) * (excess == worst[nodes.question])
        place = torch.zeros_like(self._spent).scatter_reduce_(0, nodes.question, places, "amax")
        is_refuted = worst > -torch.inf
        self._points = points[place].where(is_refuted[:, None], self._points)
        self._verdicts.masked_fill_(is_refuted, REFUTED)


def _intervals(bounds: Bounds) -> tuple[Tensor, Tensor]:
    like, ends = bounds.boxes.low, bounds.intervals.values()
    return joined([low for low, _ in ends], like), joined([high for _, high in ends], like)


def _halves(nodes: _Nodes) -> list[_Nodes]:
    """Between two questions if there are several, so that each is cut the same way in any batch."""
    question = nodes.question
    middle = question[len(question) // 2]
    first = int((question < middle).sum()) or int((question <= middle).sum()) % len(question)
    places = torch.arange(len(question), device=question.device)
    return [nodes.among(part) for part in places.tensor_split([first or len(question) // 2])]


def _parted(nodes: _Nodes, bounds: Bounds, bound: Pass) -> tuple[_Nodes, Tensor]:
    """The children, and `[n]` which nodes have no slack to split by, and are their own child."""
    network, like = bounds.network, nodes.directions
    slacks, points = {}, []
    for i, (low, high) in bounds.intervals.items():
        activation, lines, weights = network.layers[i].activation, bounds.lines[i], bound.weights[i]
        assert activation is not None
        points.append(activation.split_point(low, high))
        room = (lines.upper_offset - lines.lower_offset) * activation.is_loose(low, high)
        slacks[i] = (room * weights.maximum(-_LOWER_SHARE * weights)).nan_to_num(0.0)
    on_features = _feature_slacks(bounds, bound, slacks)
    slack, best = joined([on_features, *slacks.values()], like).max(1, keepdim=True)
    # What is left then is the slack of the earlier splits' multipliers.
    widths = {i: high - low for i, (low, high) in bounds.intervals.items()}
    multipliers = by_layer(network, nodes.multipliers.abs() + _LEAST_MULTIPLIER)
    on_splits = _feature_slacks(bounds, bound, {i: multipliers[i] * widths[i] for i in widths})
    best = best.where(slack > 0, on_splits.argmax(1, keepdim=True))
    is_few = ((on_splits >= 0).sum(1) <= _FEW_FEATURES) & (on_splits > 0).any(1)
    is_linear = (slack[:, 0] <= 0) & ~is_few
    best = best.masked_fill(is_linear[:, None], -1)
    nodes = nodes._replace(retries=nodes.retries + is_linear)
    d = on_features.shape[1]
    is_neuron = best - d == torch.arange(nodes.low.shape[1], device=best.device)
    is_feature = best == torch.arange(d, device=best.device)
    cuts = joined(points, like)
    first, second = _parted_boxes(bounds, is_feature, bound.inputs)
    children = (
        nodes._replace(high=cuts.where(is_neuron, nodes.high), boxes=first),
        nodes._replace(low=cuts.where(is_neuron, nodes.low), boxes=second),
    )

    def in_turns(*pair: Tensor) -> Tensor:
        return torch.stack(pair, 1).flatten(0, 1)

    boxes = Boxes(*map(in_turns, first, second))
    both = _Nodes._make([*map(in_turns, children[0][:-1], children[1][:-1]), boxes])
    is_child = in_turns(torch.ones_like(is_linear), ~is_linear)
    return both.among(is_child.nonzero()[:, 0]), is_linear


def _feature_slacks(bounds: Bounds, bound: Pass, slacks: dict[int, Tensor]) -> Tensor:
    """`[n, d]` each feature's share in the activations' slack, by how wide it makes their sums.

    It is negative for a feature with one value.
    """
    network, boxes, inputs = bounds.network, bounds.boxes, bounds.network.inputs
    pending = {0: torch.zeros_like(bound.inputs)}
    for i in range(len(network.layers) - 2, 0, -1):
        weights = pending.pop(i, None)
        if i in slacks:
            low, high = bounds.intervals[i]
            own = (slacks[i] / (high - low)).nan_to_num(0.0, 0.0)
            weights = own if weights is None else own + weights * bounds.lines[i].upper_slope.abs()
        if weights is not None:
            network.layers[i].pass_back(weights, pending, absolute=True)
    d = boxes.low.shape[1]
    shares = pending[0][:, :d] * (boxes.high - boxes.low)
    can_part = boxes.high > boxes.low
    if inputs.codes:
        has_several = inputs.value_counts(boxes) > 1
        shares = shares + has_several * inputs.greatest_by_feature(
            pending[0][:, d:] * boxes.slots, 0
        )
        can_part = can_part | has_several
    return shares.nan_to_num(0.0).masked_fill(~can_part, -1.0)


def _parted_boxes(bounds: Bounds, is_feature: Tensor, weights: Tensor) -> tuple[Boxes, Boxes]:
    """A number is halved, or parted from its slots. Slots are halved in the order of `weights`."""
    boxes, inputs = bounds.boxes, bounds.network.inputs
    halves = is_feature & (boxes.high > boxes.low)
    first = second = boxes
    if inputs.codes:
        is_own = is_feature[:, inputs.slot_features] & boxes.slots
        is_apart = is_feature & boxes.has_number & is_own.any(1, keepdim=True)
        halves = halves & ~is_apart
        keys = weights[:, boxes.low.shape[1] :].nan_to_num(0.0).masked_fill(~is_own, torch.inf)
        ranks = keys.argsort(dim=1, stable=True).argsort(1)
        count = is_own.sum(1, keepdim=True)
        is_lower = (ranks < count // 2) & ~is_apart.any(1, keepdim=True)
        is_alone = (count == 1) & ~is_apart.any(1, keepdim=True)
        first = boxes._replace(slots=boxes.slots & (~is_own | is_lower | is_alone))
        second = Boxes(
            inputs.anchors.where(is_apart, boxes.low),
            inputs.anchors.where(is_apart, boxes.high),
            boxes.has_number & ~is_apart,
            boxes.whole,
            boxes.slots & ~(is_own & is_lower),
        )
    middle = boxes.low / 2 + boxes.high / 2
    below = middle.floor().where(boxes.whole, middle)
    return (
        first._replace(high=below.where(halves, first.high)),
        second._replace(low=(below + boxes.whole).where(halves, second.low)),
    )
