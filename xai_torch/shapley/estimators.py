"""The estimators that ask the model or a booster's leaves, each with what a row costs it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch import devices
from xai_torch.core.game import Game
from xai_torch.data.feature_box import differs
from xai_torch.devices import to_device
from xai_torch.models.box import BlackBox
from xai_torch.models.leaves import leaves_of
from xai_torch.models.trees import TreeEnsemble
from xai_torch.shapley.backgrounds import GROUPS
from xai_torch.shapley.bypass import bypassed_starts, without_players
from xai_torch.shapley.coalitions import EMPTY, FULL, Plan
from xai_torch.shapley.membership import Mask
from xai_torch.shapley.result import close_gap
from xai_torch.shapley.value_functions import Batch, MarginalValue, ValueFunction

Array = NDArray[Any]
_WORD = 64
# With more words a tree, calling the model is as quick.
_MOST_WORDS_A_TREE, _MOST_CELLS = 8, 2**23


@dataclass(frozen=True)
class LeafMasks:
    """A booster's outputs along permutations, from bit masks of its leaves (as in QuickScorer).

    Each value of a feature has a mask of the leaves that admit it, and an input reaches the leaves
    that all its masks keep. Along a permutation the inputs share their beginnings and their ends,
    so a step costs a tree a few operations. A tree takes one word for every 64 leaves.

    Attributes:
        cuts: Each feature's upper ends of bins. One more holds the rest, and one a missing value.
        first_bins: `[features]`.
        masks: `[blocks, bins, words]`.
        values: `[blocks, words, 65]` of each bit's leaf, and 0 for a word without one.
        outputs: `[blocks]` to which each block's trees add.
    """

    core: TreeEnsemble
    cuts: list[Array]
    first_bins: Array
    masks: Array
    values: Array
    outputs: Array

    @classmethod
    def of(cls, box: BlackBox) -> "LeafMasks | None":
        """None for any other model, for very large trees, and off the CPU."""
        core = box.core
        if not isinstance(core, TreeEnsemble) or not devices.is_host(box.device):
            return None
        if core.value.shape[1] > 1 or box.outputs.label is not None:
            return None
        leaves = leaves_of(core, _MOST_WORDS_A_TREE * _WORD * len(core.roots))
        if leaves is None:
            return None
        from xai_torch.shapley.kernels import BLOCK_WORDS, clear_leaves

        tree, output = leaves.tree.numpy(), core.first_output.numpy()
        words = -(-np.bincount(tree) // _WORD)
        first_word, outputs = np.empty_like(words), list[int]()
        for index in range(len(core.base)):
            sizes = words[output == index]
            first_word[output == index] = len(outputs) * BLOCK_WORDS + sizes.cumsum() - sizes
            outputs += [index] * -(-sizes.sum() // BLOCK_WORDS)
        places = _WORD * first_word[tree] + np.arange(len(tree)) - np.searchsorted(tree, tree)
        values = np.zeros((len(outputs) * BLOCK_WORDS, _WORD + 1))
        values[places // _WORD, places % _WORD] = core.value[leaves.node, 0].numpy()

        cuts = [_cuts(core, feature) for feature in range(len(core.level_counts))]
        first_bins = np.cumsum([0, *(len(ends) + 2 for ends in cuts)])
        if first_bins[-1] * len(values) > _MOST_CELLS:
            return None
        # Line `k` has a value from the bin `k` of every feature.
        samples = np.full((max(map(len, cuts)) + 2, len(cuts)), np.nan)
        for feature, ends in enumerate(cuts):
            samples[: len(ends) + 1, feature] = [*ends, np.inf]
        masks = np.full((len(values), first_bins[-1]), ~np.uint64(0))
        admitted = leaves.admit(torch.from_numpy(samples)).T
        clear_leaves(
            masks, places, first_bins, *devices.arrays(leaves.sides, leaves.feature, admitted)
        )
        # Bits past a tree's last leaf stay set. They come last, and their value is 0.
        masks = np.ascontiguousarray(
            masks.reshape(len(outputs), BLOCK_WORDS, -1).transpose(0, 2, 1)
        )
        in_blocks = values.reshape(len(outputs), BLOCK_WORDS, -1)
        return cls(core, cuts, first_bins[:-1], masks, in_blocks, np.array(outputs))

    def bins(self, rows: Tensor) -> Tensor:
        """`[rows, features]` each value's line of `masks`."""
        columns = rows.numpy().T
        places = [
            np.where(np.isnan(column), len(ends) + 1, np.searchsorted(ends, column))
            for ends, column in zip(self.cuts, columns, strict=True)
        ]
        return torch.from_numpy(np.column_stack(places) + self.first_bins)

    def steps(
        self, rows: Tensor, row: Tensor, others: Tensor, orders: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `Permutations._steps`, from each unit's `row`, background row's bins and order."""
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.kernels import sum_steps

        first = int(row[0]) if len(row) else 0
        explained = self.bins(rows[first : first + len(row.unique())])[row - first]
        explained, others = explained.gather(1, orders), others.gather(1, orders)
        sums = np.zeros((len(row), 2, orders.shape[1] - 1, len(self.core.base)))
        bins = devices.arrays(explained, others)

        def work(part: slice) -> None:
            sum_steps(
                sums[part], bins[0][part], bins[1][part], self.masks, self.values, self.outputs
            )

        shared_out(work, len(row), 2 * orders.shape[1] * self.values[..., 0].size)
        return self.core.link(torch.from_numpy(sums) + self.core.base), explained != others


def _cuts(core: TreeEnsemble, feature: int) -> Array:
    levels = int(core.level_counts[feature])
    if levels:
        return np.arange(levels, dtype=np.float64)
    thresholds = core.threshold.numpy()[core.feature.numpy() == feature]
    return np.unique(thresholds[np.isfinite(thresholds)])


class Estimate(NamedTuple):
    """`raw`, `values` and `stderr` are `[rows, p]`, and the others `[rows]`."""

    raw: Tensor
    values: Tensor
    stderr: Tensor
    base: Tensor
    prediction: Tensor


class Estimator(ABC):
    """One route to the Shapley values of one value function.

    Attributes:
        kind: Its name in `Attribution.design`.
        calls: Model inputs for each row.
        cells: The numbers that are kept of a row until its block is done.
        plan: The coalitions, if all rows have the same.
    """

    value: ValueFunction
    kind: str
    calls: int
    cells: int
    notes: list[str]
    plan: Plan | None = None

    @abstractmethod
    def __call__(self, game: Game, batch: Batch) -> Estimate: ...


class SharedCoalitions(Estimator):
    """All background samples share the coalitions, which suits every value function and rule.

    Args:
        closes_gap: Whether the raw values are scaled to add up.
    """

    plan: Plan

    def __init__(
        self, value: ValueFunction, plan: Plan, has_membership: bool, closes_gap: bool
    ) -> None:
        self.value, self.plan = value, plan
        self.kind = plan.kind
        self.calls = len(plan) * value.calls
        self.cells = len(plan) * max(len(value.used), GROUPS)
        self.notes = plan.notes(has_membership)
        self._closes_gap = closes_gap

    def __call__(self, game: Game, batch: Batch) -> Estimate:
        return self.solved(self.value(game, batch, self.plan.estimator.coalitions))

    def solved(self, v: Tensor) -> Estimate:
        """From what the value function gives for the plan's coalitions."""
        linear = self.plan.estimator
        # Along the middle axis, the estimate is followed by its deviations.
        gains = (v - v[:, EMPTY, None]).transpose(1, 2)
        solved, totals = gains @ linear.weights, gains[..., FULL]
        raw, deviations = solved[:, :1], solved[:, 1:]
        total, total_deviations = totals[:, :1], totals[:, 1:]
        # A loss needs values that are smooth in the model's outputs.
        if linear.refined is not None and not (self._closes_gap or v.requires_grad):
            values, variance = linear.refined(gains[:, 0])
            raw, deviations = values[:, None], torch.cat([deviations, variance.sqrt()[:, None]], 1)
        elif linear.variance is not None and not self._closes_gap:
            sampling = linear.variance(gains[:, 0].detach()).sqrt()[:, None]
            deviations = torch.cat([deviations, sampling], 1)
        elif linear.deviations is not None:
            sampling = linear.deviations(gains[:, 0])
            deviations = torch.cat([deviations, sampling], 1)
            total_deviations = torch.cat([total_deviations, torch.zeros_like(sampling[..., 0])], 1)
        values = raw
        if self._closes_gap:
            values = close_gap(raw, total)
            deviations = close_gap(raw + deviations, total + total_deviations) - values
        stderr = deviations.norm(dim=1)
        return Estimate(raw[:, 0], values[:, 0], stderr, v[:, EMPTY, 0], v[:, FULL, 0])


class ShuffledCoalitions(Estimator):
    """Paired sampling, with the players in another order for each background row.

    The marginal game is a mean of one game for each background row. If all used the same
    coalitions, their sampling errors would be alike and would add up. In different orders they are
    unrelated, so they cancel, at no further cost.

    Args:
        is_movable: `[p]` the players that the plan treats alike.
    """

    # All masked inputs of a row and a background row are built at once.
    MOST_CELLS = 2**22
    _MOST_KEPT_CELLS = 2**24
    value: MarginalValue
    plan: Plan

    def __init__(
        self, value: MarginalValue, plan: Plan, is_movable: Mask, random: np.random.Generator
    ) -> None:
        self.value, self.plan = value, plan
        self.kind = plan.kind
        self.calls = len(plan) * value.size
        self.cells = 2 * value.size * (len(value.used) + 1)
        self.notes = [
            *plan.notes(has_rules=False),
            "Each background row has another shuffle of them.",
        ]
        self._columns = plan.estimator.coalitions.T.contiguous()
        orders = np.tile(np.arange(len(value.used)), (value.size, 1))
        orders[:, is_movable] = random.permuted(orders[:, is_movable], axis=1)
        self._orders = to_device(orders, self._columns)
        self._kept_masks = None
        if value.size * self._columns.numel() <= self._MOST_KEPT_CELLS:
            self._kept_masks = self._masks(self._orders)

    def _masks(self, orders: Tensor) -> Tensor:
        """`[orders, coalitions, p]`."""
        columns = self._columns.index_select(0, orders.flatten())
        return columns.view(*orders.shape, len(self.plan)).mT.contiguous()

    def __call__(self, game: Game, batch: Batch) -> Estimate:
        linear, sample = self.plan.estimator, self.value.sample(batch.shared_target)
        size, p = self._orders.shape

        def step(units: Tensor) -> Tensor:
            assert linear.variance is not None
            row, draw = units // size, units % size
            order, kept = self._orders[draw], self._kept_masks
            masks = self._masks(order) if kept is None else kept.index_select(0, draw)
            inputs = game.masked(batch.rows[row], masks, sample.rows[draw, None])
            v = game.target.read(game.evaluate(inputs), batch.targets[row])
            gains = v - v[:, EMPTY, None]
            values = (gains @ linear.weights).gather(1, order)
            variance = linear.variance(gains.detach()).gather(1, order)
            return torch.cat([values, variance, v[:, : FULL + 1]], 1)

        found = game.map(step, len(batch.rows) * size, len(self.plan))
        means = sample.mean(found.reshape(len(batch.rows), size, 2 * p + 2).mT)
        values, ends = means[:, :p, 0], means[:, 2 * p :, 0]
        # The spread over the background holds the coalitions' error too, but for the share drawn.
        variance = means[:, :p, 1:].square().sum(-1) + sample.share * means[:, p : 2 * p, 0] / size
        stderr = variance.detach().clamp(min=0).sqrt()
        return Estimate(values, values, stderr, ends[:, EMPTY], ends[:, FULL])


class Permutations(Estimator):
    """One permutation of the players, and its reverse, for each background row.

    Most of a sampled value's error comes from the choice of background rows, not of coalitions. So
    the calls go to many rows, each with the fewest coalitions that give every player a value.
    Opposite permutations make pairwise interactions exact.
    """

    # All masked inputs along a permutation are built at once.
    MOST_CELLS = 2**24
    kind = "permutations"
    value: MarginalValue

    def __init__(self, game: Game, value: MarginalValue, random: np.random.Generator) -> None:
        players, p = np.flatnonzero(value.used), len(value.used)
        self.value = value
        self.calls = 2 * (len(players) - 1) * value.size
        self.cells = value.size * p
        self.notes = [
            f"With each, the {game.players.noun}s join in a random order and in its reverse."
        ]
        orders = random.permuted(np.tile(players, (value.size, 1)), axis=1)
        # Any other player comes after the last step.
        ranks = np.full((value.size, p), len(players))
        np.put_along_axis(ranks, orders, np.arange(len(players)), 1)
        self._width = 2 * (len(players) - 1)
        self._orders = torch.from_numpy(orders).to(game.box.device)
        self._ranks = to_device(ranks, self._orders)

    def __call__(self, game: Game, batch: Batch) -> Estimate:
        sample = self.value.sample(batch.shared_target)
        n, size = len(batch.rows), len(sample)
        if game.players.has_bypass:
            starts = bypassed_starts(game, batch, sample.rows)
        else:
            starts = game.target.columns(game.evaluate(sample.rows)).T[batch.targets]
        totals = (batch.predictions[:, None] - starts).flatten()

        def step(units: Tensor) -> Tensor:
            row, draw = units // size, units % size
            outputs, is_new = self._steps(game, batch, row, draw)
            scores = game.target.read(outputs, batch.targets[row])
            gains = _gains(scores[:, 0] - scores[:, 1], is_new, totals[units])
            return self._by_player(gains, draw)

        gains = game.map(step, n * size, self._width).reshape(n, size, len(game.players))
        means = sample.mean(gains.mT)
        values, stderr = means[..., 0], means[..., 1:].detach().norm(dim=-1)
        return Estimate(values, values, stderr, sample.mean(starts)[:, 0], batch.predictions)

    def _steps(self, game: Game, batch: Batch, row: Tensor, draw: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs along each unit's permutation.

        Returns:
            `[units, 2, steps - 1, outputs]` with the players so far present, and with all others;
            and `[units, steps]` whether a step changes the input. Only such a step has outputs.
        """
        rows, others = batch.rows[row], self.value.sample(batch.shared_target).rows[draw]
        if game.players.has_bypass:
            others = without_players(game, rows, others).to(rows.dtype)
        order = self._orders[draw]
        steps = torch.arange(1, order.shape[1], dtype=torch.int16, device=rows.device)
        # Whether a rank is below the step. On a CPU, a comparison would not run in vector lanes.
        so_far = (steps[:, None] - self._ranks[draw, None].short()).clamp_(0, 1)
        so_far = so_far.to(torch.uint8).view(torch.bool)
        # The reverse order is the same masks with the two rows swapped.
        both = torch.stack([rows, others], 1)
        swapped = both.flip(1).flatten(0, 1)[:, None]
        inputs = game.masked(both.flatten(0, 1), so_far.repeat_interleave(2, 0), swapped)
        inputs = inputs.unflatten(0, (len(rows), 2))
        # An equal value still has a gradient, and a device would have to wait to skip it.
        if game.traces or not devices.is_host(rows.device):
            return game.evaluate(inputs), torch.ones_like(order, dtype=torch.bool)
        is_new = game.players.any(differs(rows, others)).gather(1, order)
        is_needed = (is_new & ~_is_complete(is_new))[:, None, :-1]
        where = None if is_needed.all() else is_needed.expand(-1, 2, -1)
        return game.evaluate(inputs, where), is_new

    def _by_player(self, gains: Tensor, draw: Tensor) -> Tensor:
        return gains.gather(1, self._ranks[draw])


class LeafMaskPermutations(Permutations):
    """The same, with a booster's outputs read from bit masks of its leaves.

    A step is one feature. Those of a group join one after another, so their gains sum to its own.
    """

    def __init__(
        self, game: Game, value: MarginalValue, random: np.random.Generator, masks: LeafMasks
    ) -> None:
        super().__init__(game, value, random)
        self._masks, self._players = masks, game.players
        self._bins: dict[int | None, Tensor] = {}
        if not game.players.is_identity:
            steps = int(value.used[game.players.ids].sum())
            order = game.players.expand(self._ranks).argsort(dim=1, stable=True)
            self._orders, self._ranks = order[:, :steps], order.argsort(1).clamp(max=steps)
        outputs = (self._orders.shape[1] - 1) * game.box.outputs.width
        self._width = -(-outputs // len(game.players.ids))
        self.calls = 0

    def _steps(self, game: Game, batch: Batch, row: Tensor, draw: Tensor) -> tuple[Tensor, Tensor]:
        target = batch.shared_target
        if target not in self._bins:
            self._bins[target] = self._masks.bins(self.value.sample(target).rows)
        return self._masks.steps(batch.rows, row, self._bins[target][draw], self._orders[draw])

    def _by_player(self, gains: Tensor, draw: Tensor) -> Tensor:
        return self._players.sum(super()._by_player(gains, draw))


def _is_complete(is_new: Tensor) -> Tensor:
    """`[units, steps]` whether no later step changes the input."""
    return is_new.cumsum(1) == is_new.sum(1, keepdim=True)


def _gains(leads: Tensor, is_new: Tensor, totals: Tensor) -> Tensor:
    """`[units, steps + 1]` each step's mean marginal contribution in both directions, and then 0.

    Args:
        leads: `[units, steps - 1]` the value of the players so far, less that of the others.
        totals: `[units]` the value of all, less that of none.
    """
    count = is_new.shape[1]
    leads = torch.cat([-totals[:, None], leads, totals[:, None]], 1)
    last_change = (is_new * torch.arange(1, count + 1, device=leads.device)).cummax(1).values
    reached = leads.gather(1, torch.where(_is_complete(is_new), count, last_change))
    gains = torch.cat([leads[:, :1], reached], 1).diff() * is_new / 2
    return torch.nn.functional.pad(gains, (0, 1))
