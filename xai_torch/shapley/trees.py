"""Exact Shapley values and pairs of a sum of trees in the marginal game, with no coalitions.

The game is a sum of `leaf_games`. Small trees count a background of any size by `patterns`, and
oblivious ones by `grids`. Large ones are taken by `walks`, whose time grows with the background.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.blocks import grouped
from xai_torch.core.game import Game
from xai_torch.devices import to_device
from xai_torch.models.leaves import leaves_of
from xai_torch.models.trees import TreeEnsemble
from xai_torch.shapley.backgrounds import stratified_sample
from xai_torch.shapley.estimators import Estimate, Estimator
from xai_torch.shapley.grids import GridMarginals
from xai_torch.shapley.leaf_games import Terms, leaf_shares
from xai_torch.shapley.patterns import LeafPatterns
from xai_torch.shapley.value_functions import Batch, MarginalValue
from xai_torch.shapley.walks import Walks

# Each group of a sampled background costs as much as the values themselves.
GROUPS = 8
_MOST_DEPTH, _KEPT_TARGETS = 400, 16
_LEAVES_A_TREE, _LEAVES_IN_ALL = 256, 2**13
# A sample of the data has about so many draws in all, in at most so many folds.
_DRAWS, _MOST_FOLDS = 3200, 50
_DRAWS_IN_A_BOOSTER = 128
# Two leaves differ by √2 standard deviations, and a player shares that with at least one other.
_SHARED_JUMP = 2**0.5 / 2


def is_sum_of_trees(game: Game) -> bool:
    core, outputs = game.box.core, game.box.outputs
    if not isinstance(core, TreeEnsemble):
        return False
    is_linear = game.target.scale == "raw" or outputs.is_probability
    return core.link_name == "identity" and is_linear and core.depth <= _MOST_DEPTH


class _Sum(NamedTuple):
    """One target's trees.

    Attributes:
        values: From rows to `[rows, 1 + groups, terms]`: the terms, and then their deviations.
        base: The mean output over the background.
        draw_effects: `[trees, players]` how far one draw of a stratified sample may move a value.
    """

    values: Callable[[Tensor, Terms], Tensor]
    base: float
    draw_effects: Tensor | None = None


class TreeSHAP(Estimator):
    """Interventional TreeSHAP.

    If the background is a stratified sample, the trees are dealt into folds, and each fold has a
    sample of its own. That costs no more than one for all, but the folds' errors cancel.
    """

    kind = "trees"
    calls = 0
    value: MarginalValue

    def __init__(self, game: Game, value: MarginalValue) -> None:
        core = game.box.core
        assert isinstance(core, TreeEnsemble)
        self._game, self._core, self.value = game, core, value
        self._folds = min(_MOST_FOLDS, int(core.first_output.bincount().max()))
        self._sums: dict[int, _Sum] = {}
        players = len(game.players)
        self.terms = Terms(leaf_shares(min(core.depth, players), core.value), players)
        self.cells = players * (1 + GROUPS)
        self.notes = ["The values are exact for this background, read from the trees."]
        if value.is_stratified and self._folds > 1:
            self.notes.insert(0, f"The trees take turns among {self._folds} such samples.")

    @property
    def enough_draws(self) -> int:
        """For each tree, if the trees are too large for `patterns`."""
        draws = _DRAWS // self._folds // 2 * 2
        # A booster's first trees carry most of its output, so fewer of its errors cancel.
        return draws if self._core.divisor > 1 else max(draws, _DRAWS_IN_A_BOOSTER)

    @cached_property
    def patterns(self) -> LeafPatterns | GridMarginals | None:
        """The background, counted once. None if the trees are too large for that."""
        if self.value.is_stratified:
            return None
        if grids := self._core.grids:
            marginals = GridMarginals.counted(
                grids, self._game.players.ids, self.value.sample(None)
            )
            if marginals is not None:
                return marginals
        leaves = leaves_of(self._core, max(_LEAVES_IN_ALL, _LEAVES_A_TREE * len(self._core.roots)))
        if leaves is None:
            return None
        return LeafPatterns.counted(leaves, self._game.players.ids, self.value.sample(None))

    def __call__(self, game: Game, batch: Batch) -> Estimate:
        return self.estimate(*self.summed(batch, self.terms), batch)

    def estimate(self, sums: Tensor, base: Tensor, batch: Batch) -> Estimate:
        values, stderr = _with_errors(sums)
        return Estimate(values, values, self.floored(stderr, batch), base, batch.predictions)

    def floored(self, stderr: Tensor, batch: Batch) -> Tensor:
        """Errors `[rows, p]` or `[rows, p, p]`, raised to what a stratified sample may have missed.

        A fold's draws may all miss a rare level, and then agree. So no error is less than one more
        draw's, which moves a tree's output by as much as its leaves differ.
        """
        if not self.value.is_stratified or not len(stderr):
            return stderr
        assert batch.shared_target is not None
        effects = self._sums[batch.shared_target].draw_effects
        assert effects is not None
        is_used = (effects > 0).double()
        # The mean over the trees that have the player, or both of a pair.
        if stderr.ndim == 2:
            squares = effects.square().sum(0) / is_used.sum(0).clamp(min=1)
        else:
            squares = effects.square().T @ is_used / (is_used.T @ is_used).clamp(min=1)
        return stderr.maximum(squares.sqrt())

    def summed(self, batch: Batch, terms: Terms) -> tuple[Tensor, Tensor]:
        """`[rows, 1 + groups, terms]` the terms and their deviations, and `[rows]` base values."""
        rows = batch.rows
        if not len(rows):
            return rows.new_zeros(0, 1, len(terms)), rows.new_zeros(0)
        positions, back = grouped(batch.targets.tolist())
        values, bases = [], []
        for target, chosen in positions.items():
            trees = self._sums.get(target) or self._sum(target)
            # With patterns each holds a number for every leaf, and is soon made again.
            if self.patterns is None or len(self._sums) < _KEPT_TARGETS:
                self._sums[target] = trees
            if len(positions) == 1:
                return trees.values(rows, terms), rows.new_full((len(rows),), trees.base)
            values.append(trees.values(rows[chosen], terms))
            bases.append(rows.new_full((len(chosen),), trees.base))
        return torch.cat(values)[back], torch.cat(bases)[back]

    # What is made in inference mode could not be used outside it.
    @torch.inference_mode(False)
    def _sum(self, target: int) -> _Sum:
        core, box, width = self._core, self._game.box, self._core.value.shape[1]
        is_mirrored = box.classes is not None and box.outputs.width == 1
        column, sign = (0, 2 * target - 1) if is_mirrored else (target, 1)
        is_counted = core.first_output == column // width * width
        # The target is `offset + scale * (the sum of payoffs)`.
        payoff, scale = core.value[:, column % width], sign / core.divisor
        offset = scale * core.base[column] + float(sign < 0 and box.outputs.is_probability)
        if (patterns := self.patterns) is not None:
            if isinstance(patterns, LeafPatterns):
                payoff = payoff[patterns.leaves.node] * is_counted[patterns.leaves.tree]
            payoff = scale * payoff
            base = offset + payoff @ patterns.reached
            return _Sum(partial(patterns.values, payoff), float(base))

        roots = core.roots[is_counted]
        if self.value.is_stratified:
            folds = self._folds

            def outputs(rows: Tensor) -> Tensor:
                return offset + scale * folds * _sums_by_fold(core, roots, payoff, folds, rows)

            size = self.value.size
            sample = stratified_sample(self.value.pilot, target, size, GROUPS, folds, outputs)
            scores = outputs(sample.rows)
            spreads = _spreads(core, roots, payoff, self._game.players.ids, self.terms.players)
            effects = _SHARED_JUMP * abs(scale) * spreads / size
        else:
            folds, sample, effects = 1, self.value.sample(None), None
            with self._game.job() as game:
                scores = game.target.columns(game.evaluate(sample.rows))[:, target]
        background = sample.rows.unflatten(0, (folds, -1))
        weights = scale * folds * sample.mean_and_deviations.unflatten(0, (folds, -1))
        player_of = to_device(self._game.players.ids, payoff)
        walks = Walks(core, roots, payoff, player_of, background, weights)
        return _Sum(walks.values, float(sample.mean(scores)[0]), effects)


class TreePairs:
    """Each pair's Shapley interaction index, from the same leaves as the values.

    Attributes:
        calls, cells: As those of an `Estimator`.
    """

    calls = 0

    def __init__(self, shapley: TreeSHAP) -> None:
        self._shapley = shapley
        self._terms = replace(shapley.terms, stride=shapley.terms.players)
        self.cells = len(self._terms) * (1 + GROUPS)

    def __call__(self, game: Game, batch: Batch) -> list[Tensor]:
        """As a `PairEstimator`."""
        sums, base = self._shapley.summed(batch, self._terms)
        sums = sums.unflatten(2, (len(game.players), -1))
        estimate = self._shapley.estimate(sums.diagonal(dim1=2, dim2=3), base, batch)
        indices = sums + sums.mT
        diagonal = indices.diagonal(dim1=2, dim2=3).zero_()
        diagonal.copy_(indices.sum(3))
        indices, errors = _with_errors(indices)
        return [*estimate, indices, self._shapley.floored(errors, batch)]


def _with_errors(sums: Tensor) -> tuple[Tensor, Tensor]:
    """The terms and their standard errors, from `[rows, 1 + groups, ...]`."""
    values = sums[:, 0].contiguous()
    return values, sums[:, 1:].norm(dim=1) if sums.shape[1] > 1 else torch.zeros_like(values)


def _spreads(
    core: TreeEnsemble, roots: Tensor, payoff: Tensor, player_of: NDArray[np.int64], players: int
) -> Tensor:
    """`[trees, players]` the standard deviation of a tree's leaves, if it has the player."""
    children, feature, value, node = (
        part.cpu().numpy() for part in (core.branches, core.feature, payoff, roots)
    )
    tree, is_used = np.arange(len(node)), np.zeros((len(node), players), bool)
    leaves = []
    while len(node):
        is_leaf = children[node, 0] == node
        leaves.append((tree[is_leaf], value[node[is_leaf]]))
        tree, node = tree[~is_leaf], node[~is_leaf]
        is_used[tree, player_of[feature[node]]] = True
        # Nodes may be shared.
        below = pd.unique((tree[:, None] * len(value) + children[node]).ravel())
        tree, node = np.divmod(below, len(value))
    tree, value = map(np.concatenate, zip(*leaves, strict=True))
    counts = np.bincount(tree)
    centred = value - (np.bincount(tree, value) / counts)[tree]
    return to_device(np.sqrt(np.bincount(tree, centred**2) / counts)[:, None] * is_used, payoff)


def _sums_by_fold(
    core: TreeEnsemble, roots: Tensor, payoff: Tensor, folds: int, rows: Tensor
) -> Tensor:
    """`[folds * draws]` the sum of the leaves that each row reaches in its own fold."""
    by_fold = np.arange(-(-len(roots) // folds) * folds).reshape(-1, folds).T
    trees = to_device(by_fold.repeat(len(rows) // folds, 0), rows)
    leaves = core.walk(rows, roots=roots[trees % len(roots)])
    return (payoff[leaves] * (trees < len(roots))).sum(1)
