"""Exact Shapley values and pairs of a sum of trees in the marginal game, with no coalitions.

The game is a sum of `leaf_games`. Small trees count a background of any size by `patterns`, and
large ones are taken by `walks`, whose time grows with the background.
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
# A fold's draws may all miss a rare level, and then agree. So two standard errors always allow for
# one more draw that moves a tree across all of its leaves' values.
_MISSED_DRAWS = 0.5


def is_sum_of_trees(game: Game) -> bool:
    core, outputs = game.box.core, game.box.outputs
    if not isinstance(core, TreeEnsemble) or outputs.label is not None:
        return False
    is_linear = game.target.scale == "raw" or outputs.is_probability
    return core.link_name == "identity" and is_linear and core.depth <= _MOST_DEPTH


class _Sum(NamedTuple):
    """One target's trees.

    Attributes:
        values: From rows to `[rows, 1 + groups, terms]`: the terms, and then their deviations.
        base: The mean output over the background.
        missed: `[trees, players]` the error that a stratified sample's spread cannot show.
    """

    values: Callable[[Tensor, Terms], Tensor]
    base: float
    missed: Tensor | None = None

    def terms(self, rows: Tensor, terms: Terms) -> Tensor:
        """`values`, with one more deviation for what no draw has met."""
        values = self.values(rows, terms)
        if self.missed is None:
            return values
        is_used = (self.missed > 0).double()
        # The mean over the trees that have the player, or both of a pair.
        if terms.stride:
            squares = (self.missed.square().T @ is_used / (is_used.T @ is_used).clamp(min=1)).triu()
        else:
            squares = self.missed.square().sum(0) / is_used.sum(0).clamp(min=1)
        return torch.cat([values, squares.sqrt().flatten().expand(len(rows), 1, -1)], 1)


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
        self.cells = players * (2 + GROUPS)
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
    def patterns(self) -> LeafPatterns | None:
        """None if the trees are too large for them."""
        if self.value.is_stratified:
            return None
        leaves = leaves_of(self._core, max(_LEAVES_IN_ALL, _LEAVES_A_TREE * len(self._core.roots)))
        if leaves is None:
            return None
        return LeafPatterns.counted(leaves, self._game.players.ids, self.value.sample(None))

    def __call__(self, game: Game, batch: Batch) -> Estimate:
        return _estimate(*self.summed(batch, self.terms), batch)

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
                return trees.terms(rows, terms), rows.new_full((len(rows),), trees.base)
            values.append(trees.terms(rows[chosen], terms))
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
            payoff = scale * payoff[patterns.leaves.node] * is_counted[patterns.leaves.tree]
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
            spans = _spans(core, roots, payoff, self._game.players.ids, self.terms.players)
            missed = _MISSED_DRAWS * abs(scale) * spans / size
        else:
            folds, sample, missed = 1, self.value.sample(None), None
            with self._game.job() as game:
                scores = game.target.columns(game.evaluate(sample.rows))[:, target]
        background = sample.rows.unflatten(0, (folds, -1))
        weights = scale * folds * sample.mean_and_deviations.unflatten(0, (folds, -1))
        player_of = to_device(self._game.players.ids, payoff)
        walks = Walks(core, roots, payoff, player_of, background, weights)
        return _Sum(walks.values, float(sample.mean(scores)[0]), missed)


class TreePairs:
    """Each pair's Shapley interaction index, from the same leaves as the values.

    Attributes:
        calls, cells: As those of an `Estimator`.
    """

    calls = 0

    def __init__(self, shapley: TreeSHAP) -> None:
        self._shapley = shapley
        self._terms = replace(shapley.terms, stride=shapley.terms.players)
        self.cells = len(self._terms) * (2 + GROUPS)

    def __call__(self, game: Game, batch: Batch) -> list[Tensor]:
        """As a `PairEstimator`."""
        sums, base = self._shapley.summed(batch, self._terms)
        sums = sums.unflatten(2, (len(game.players), -1))
        estimate = _estimate(sums.diagonal(dim1=2, dim2=3), base, batch)
        indices = sums + sums.mT
        diagonal = indices.diagonal(dim1=2, dim2=3).zero_()
        diagonal.copy_(indices.sum(3))
        if self._shapley.value.is_stratified:
            # What was missed of each pair has no sign, so a line's does not simply add up.
            diagonal[:, -1] = (sums[:, -1] + sums[:, -1].mT).norm(dim=2)
        return [*estimate, *_with_errors(indices)]


def _estimate(sums: Tensor, base: Tensor, batch: Batch) -> Estimate:
    values, stderr = _with_errors(sums)
    return Estimate(values, values, stderr, base, batch.predictions)


def _with_errors(sums: Tensor) -> tuple[Tensor, Tensor]:
    """The terms and their standard errors, from `[rows, 1 + groups, ...]`."""
    values = sums[:, 0].contiguous()
    return values, sums[:, 1:].norm(dim=1) if sums.shape[1] > 1 else torch.zeros_like(values)


def _spans(
    core: TreeEnsemble, roots: Tensor, payoff: Tensor, player_of: NDArray[np.int64], players: int
) -> Tensor:
    """`[trees, players]` the range of each tree's leaves, or 0 if it never splits on the player."""
    children, feature, value, node = (
        part.cpu().numpy() for part in (core.branches, core.feature, payoff, roots)
    )
    tree, is_used = np.arange(len(node)), np.zeros((len(node), players), bool)
    low, high = np.full(len(node), np.inf), np.full(len(node), -np.inf)
    while len(node):
        is_leaf = children[node, 0] == node
        np.minimum.at(low, tree[is_leaf], value[node[is_leaf]])
        np.maximum.at(high, tree[is_leaf], value[node[is_leaf]])
        tree, node = tree[~is_leaf], node[~is_leaf]
        is_used[tree, player_of[feature[node]]] = True
        # Nodes may be shared.
        below = pd.unique((tree[:, None] * len(value) + children[node]).ravel())
        tree, node = np.divmod(below, len(value))
    return to_device((high - low)[:, None] * is_used, payoff)


def _sums_by_fold(
    core: TreeEnsemble, roots: Tensor, payoff: Tensor, folds: int, rows: Tensor
) -> Tensor:
    """`[folds * draws]` the sum of the leaves that each row reaches in its own fold."""
    by_fold = np.arange(-(-len(roots) // folds) * folds).reshape(-1, folds).T
    trees = to_device(by_fold.repeat(len(rows) // folds, 0), rows)
    leaves = core.walk(rows, roots=roots[trees % len(roots)])
    return (payoff[leaves] * (trees < len(roots))).sum(1)
