"""The value `v(S)` of a coalition: the mean output over background samples or near real rows."""

import math
from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import BLOCK_CELLS, block_size, blocks_of, in_blocks, retry_on_oom
from xai_torch.core.game import Game
from xai_torch.data.infinities import clamped_to_finite
from xai_torch.devices import to_device
from xai_torch.distributions.base import Background
from xai_torch.distributions.draws import sample_rows, stream
from xai_torch.models.probes import spread_rows
from xai_torch.models.watch import OutputCache
from xai_torch.shapley.backgrounds import (
    GROUPS,
    Pilot,
    Sample,
    grouping,
    stratified_sample,
    weighted_mean,
)
from xai_torch.shapley.coalitions import FULL
from xai_torch.shapley.membership import Mask
from xai_torch.wording import counted, number

IMPLIED_CREDIT = "What the model ignores can get credit for what it implies about the rest."
_FEW_POSSIBLE = 12
MAX_ROWS = 20_000
# The most rows whose mean output is computed.
MEAN_ROWS = 2**17
# Distances that differ by less than this share are tied. A matmul adds terms in no fixed order.
_TIED = 1e-9


class Batch(NamedTuple):
    """Rows to explain.

    Attributes:
        rows: `[n, d]`.
        targets, predictions: `[n]` the column that is explained, and the model's output there.
        shared_target: That of all rows, if each target has a background of its own; else None.
    """

    rows: Tensor
    targets: Tensor
    predictions: Tensor
    shared_target: int | None = None

    def at(self, index: Tensor | slice, shared_target: int | None) -> "Batch":
        return Batch(self.rows[index], self.targets[index], self.predictions[index], shared_target)


class ValueFunction(ABC):
    """What an estimator needs of a game.

    Attributes:
        used: `[p]` whether each player can change a coalition's value.
        size: How many rows or draws a coalition averages.
        calls: Model inputs for each coalition.
        is_stratified: Whether each target has a weighted sample that stands for all of the data.
    """

    used: Mask
    size: int
    calls = 0
    is_stratified = False

    @abstractmethod
    def __call__(self, game: Game, batch: Batch, coalitions: Tensor) -> Tensor:
        """`[rows, coalitions, 1 + groups]`: `v(S)`, then deviations of it, as in a `Sample`."""

    @abstractmethod
    def notes(self, game: Game, batch: Batch) -> list[str]:
        """What an absent player meant."""

    def ends(self, game: Game, batch: Batch) -> Tensor:
        """`[rows, 2]` the empty and the full coalition, before any pinning."""
        return self(game, batch, both_ends(game))[..., 0]

    def broken_shares(self, game: Game, rows: Tensor, coalitions: Tensor) -> Tensor:
        """`[rows, rules + 1]` the share of the masked inputs that break each rule, and any."""
        return rows.new_zeros(len(rows), len(game.rules.rules) + 1)

    def missed_variance(self) -> Tensor | None:
        """`[targets, p]` the error of the values that the background's own spread cannot show."""
        return None

    @property
    def averaged_rows(self) -> int:
        """How many rows or draws the base value stands for."""
        return self.size


def both_ends(game: Game) -> Tensor:
    """`[2, p]` the empty and the full coalition."""
    return (torch.arange(2, device=game.box.device) > 0)[:, None].expand(-1, len(game.players))


def used_players(game: Game) -> Mask:
    """`[p]` those that the model may read, or that a rule on values names."""
    used: Mask = game.used.cpu().numpy().copy()
    used[game.players.owning(game.rules.features)] = True
    return used


class Draws(NamedTuple):
    """Background samples, with `weights` and `groups` as in a `Sample`.

    Attributes:
        unbalanced_groups: Groups that take no credit for the balance of a stratified sample.
    """

    background: Background
    weights: Tensor
    groups: Tensor
    unbalanced_groups: Tensor


class MeanValue(ValueFunction):
    """The mean over weighted draws, of those masked inputs that obey the game's rules.

    Attributes:
        width: The inputs' worth of memory that one coalition takes.
    """

    width: int

    @abstractmethod
    def draws(self, target: int | None) -> Draws: ...

    def __call__(self, game: Game, batch: Batch, coalitions: Tensor) -> Tensor:
        draws, count = self.draws(batch.shared_target), len(coalitions)

        def step(units: Tensor) -> Tensor:
            row = units // count
            rows, targets = batch.rows.index_select(0, row), batch.targets.index_select(0, row)
            masks = coalitions.index_select(0, units - row * count)
            inputs = game.masked(rows, masks, draws.background)
            possible = game.possible(inputs)
            if possible is not None:
                return self._under_rules(game, draws, inputs, possible, rows, targets)
            scores = game.target.read(game.evaluate(inputs), targets)
            if self.size == 1:
                return scores
            return weighted_mean(scores, draws.weights.expand_as(scores), draws.groups)

        values = game.map(step, len(batch.rows) * count, self.width)
        return values.reshape(len(batch.rows), count, 1 + draws.groups.shape[1])

    def broken_shares(self, game: Game, rows: Tensor, coalitions: Tensor) -> Tensor:
        if not (game.rules and len(rows)):
            return super().broken_shares(game, rows, coalitions)
        # A stratified sample stands for the data whichever target it was drawn for.
        draws = self.draws((game.target.index or 0) if self.is_stratified else None)

        def of_row(row: Tensor) -> Tensor:
            def step(units: Tensor) -> Tensor:
                inputs = game.masked(
                    row.expand(len(units), -1), coalitions[units], draws.background
                )
                broken = game.rules.broken(inputs)
                broken = torch.cat([broken, broken.any(-1, keepdim=True)], -1)
                return draws.weights @ broken.double() / draws.weights.sum()

            return game.map(step, len(coalitions), self.width).mean(0, keepdim=True)

        return in_blocks(lambda block: of_row(rows[block]), len(rows), 1)

    def _under_rules(
        self,
        game: Game,
        draws: Draws,
        inputs: Tensor,
        possible: Tensor,
        rows: Tensor,
        targets: Tensor,
    ) -> Tensor:
        """The mean of the possible inputs. Where a coalition has none, that of all, repaired."""
        count = possible.sum(1, keepdim=True)
        # A few possible inputs cannot show their own spread, so that of the repaired stands in.
        is_sparse = count < (min(_FEW_POSSIBLE, self.size / 2) if draws.groups.shape[1] else 1)
        repaired = game.rules.repair(inputs, rows[:, None].to(inputs.dtype))
        inputs = torch.where(is_sparse[..., None], repaired, inputs)
        scores = game.target.read(game.evaluate(inputs, possible | is_sparse), targets)
        weights = (possible | (count == 0)) * draws.weights
        mean = weighted_mean(scores, weights, draws.groups)
        # The possible inputs are not balanced as the whole sample is.
        shares = draws.weights / draws.weights.sum()
        centred = scores - (shares * scores).sum(1, keepdim=True)
        spread = (shares.sqrt() * centred) @ draws.unbalanced_groups
        factor = weights.norm(dim=1, keepdim=True) / weights.sum(1, keepdim=True)
        spread = spread * torch.where(count == 0, 1.0, factor)
        return torch.cat([mean[:, :1], torch.where(is_sparse, spread, mean[:, 1:])], 1)


class DrawnValue(MeanValue):
    """Absent players take draws from the game's distribution.

    Args:
        weights: `[draws]`.
        together: So many draws in a row depend on each other.
        width: As the attribute, if drawing takes more memory than the draws.
    """

    def __init__(
        self,
        game: Game,
        weights: Tensor,
        random: np.random.Generator,
        together: int = 1,
        width: int = 0,
    ) -> None:
        assert game.distribution is not None
        self._distribution = distribution = game.distribution
        self.size = self.calls = len(weights)
        self.width = max(self.size, width)
        self._implies = distribution.is_conditional and not distribution.is_constant
        self.used = used_players(game) | self._implies
        groups = grouping(self.size, math.inf, weights, together=together)
        self._draws = Draws(game.draw(self.size, random), weights, groups, groups)

    def draws(self, target: int | None) -> Draws:
        return self._draws

    def notes(self, game: Game, batch: Batch) -> list[str]:
        sentences = [f"Absent players take {self._distribution.description}."]
        if not self._distribution.is_constant:
            sentences.append(f"Each coalition averages {counted(self.size, 'draw')}.")
        if self._implies or game.rules:
            sentences.append(IMPLIED_CREDIT)
        return [" ".join(sentences)]


class JointValue(DrawnValue):
    """Draws from the learned joint. With no player known, that is the data, so nothing is drawn."""

    def __init__(self, game: Game, data: Tensor, size: int, random: np.random.Generator) -> None:
        super().__init__(game, data.new_ones(size), random)
        self._data = spread_rows(data, MEAN_ROWS)

    @property
    def averaged_rows(self) -> int:
        return len(self._data)

    def __call__(self, game: Game, batch: Batch, coalitions: Tensor) -> Tensor:
        values = super().__call__(game, batch, coalitions)
        raw = game.evaluate(self._data) if game.traces else game.table_outputs(self._data)[0]
        means = game.target.columns(raw).mean(0)[batch.targets, None, None]
        exact = torch.nn.functional.pad(means, (0, values.shape[2] - 1))
        return torch.where(coalitions.any(1)[:, None], values, exact)

    def notes(self, game: Game, batch: Batch) -> list[str]:
        return [
            *super().notes(game, batch),
            f"The average is that of {counted(len(self._data), 'row')} of the data. ± covers the "
            "sampling, but not the error of the learned joint, which can be larger.",
        ]


class MarginalValue(MeanValue):
    """Absent players come together from a background row: the interventional value function.

    Args:
        game: Its rules say what the model may be asked while a sample is chosen.
        pool: The rows that the background is a sample of.
        size, groups: Of that sample.
    """

    def __init__(
        self,
        game: Game,
        pool: Tensor,
        seed: int,
        size: int,
        is_stratified: bool = False,
        groups: int = GROUPS,
    ) -> None:
        self._game, self._pool = game, pool
        self._seed, self._groups = seed, groups
        self.used = used_players(game)
        self.is_stratified = is_stratified
        self.size = self.calls = self.width = size if is_stratified else min(size, len(pool))
        self._samples: dict[int | None, Sample] = {}
        self._missed = OutputCache[Tensor]()

    # What is made in inference mode could never take part in a gradient.
    @torch.inference_mode(False)
    def sample(self, target: int | None) -> Sample:
        """A stratified sample is drawn for one target. Any other is the same for all."""
        if target not in self._samples:
            if target is None:
                random = stream(self._seed, "background")
                sample = Sample.simple(self._pool, self.size, random, self._groups)
            else:
                sample = stratified_sample(self.pilot, target, self.size, self._groups)
            self._samples[target] = sample
        return self._samples[target]

    def draws(self, target: int | None) -> Draws:
        sample = self.sample(target)
        unbalanced = sample.groups
        if self.is_stratified and self._game.rules:
            groups = grouping(len(sample), math.inf, sample.rows, sample.groups.shape[1])
            order = stream(self._seed, "groups").permutation(len(sample))
            unbalanced = groups[to_device(order, groups)]
        return Draws(sample.rows, sample.weights, sample.groups, unbalanced)

    @property
    def averaged_rows(self) -> int:
        return len(self._pool) if self.is_stratified else self.size

    def missed_variance(self) -> Tensor | None:
        if self.is_stratified or self.size == len(self._pool):
            return None

        def measured(pool: Tensor) -> Tensor:
            return Pilot(self._game, pool, self.used, self._seed).missed_variance(self.sample(None))

        # Nothing else here depends on a module's weights, so a training step rebuilds only this.
        return self._missed.get(self._game.box.core.live_model, self._pool, measured)

    def notes(self, game: Game, batch: Batch) -> list[str]:
        population, filled = len(self._pool), f"Unknown {game.players.noun}s are filled in from"
        if game.distribution is not None:
            notes = [f"Absent players take {game.distribution.description}."]
        elif self.is_stratified:
            notes = [
                f"{filled} all {population:,} rows of the data, "
                f"by a stratified sample of {self.size:,} draws."
            ]
        else:
            notes = [f"{filled} {counted(self.size, 'background row')}."]
            if self.size < population:
                notes.append(
                    "The average is that of these rows, a sample, so it differs somewhat from "
                    "that of all the data."
                )
        if game.rules:
            notes.append(f"Rows that break a rule are kept from the model. {IMPLIED_CREDIT}")
        return notes

    @cached_property
    def pilot(self) -> Pilot:
        return Pilot(self._game, self._pool, self.used, self._seed)


class NeighbourValue(ValueFunction):
    """The mean over the `count` nearest rows and their ties, or else under a Gaussian kernel."""

    def __init__(
        self,
        game: Game,
        pool: Tensor,
        count: int | None,
        bandwidth: float,
        random: np.random.Generator,
    ) -> None:
        data = sample_rows(pool, MAX_ROWS, random)
        self.size, self.used = len(data), np.ones(len(game.players), bool)
        self._count, self._bandwidth = count and min(count, self.size), bandwidth
        self._players, self._schema = game.players, game.box.schema
        self._player_sizes = game.players.sum(data.new_ones(data.shape[1]))
        self._groups = grouping(len(data), len(pool), data)
        self._outputs = game.target.columns(game.table_outputs(data)[0]).T
        categories = [feature.is_discrete for feature in game.box.schema.features]
        self._is_category = to_device(np.array(categories), data)
        # An infinity is as far away as the furthest finite value.
        data = clamped_to_finite(data, data)
        shifted = data - data.nan_to_num(-torch.inf).amax(0)
        self._scale = (shifted - shifted.nanmean(0)).square().nanmean(0).sqrt()
        self._columns = data.T.contiguous()
        all_vary = ((self._scale > 0) & ~self._is_category).all()
        self._is_plain = bool(all_vary and not data.isnan().any())

    def __call__(self, game: Game, batch: Batch, coalitions: Tensor) -> Tensor:
        """The full coalition is pinned to the prediction, so that the values add up to it."""
        padding = (0, self._groups.shape[1])
        pinned = torch.nn.functional.pad(batch.predictions[:, None, None], padding)
        return torch.where(coalitions.all(1)[:, None], pinned, self._unpinned(batch, coalitions))

    def ends(self, game: Game, batch: Batch) -> Tensor:
        return self._unpinned(batch, both_ends(game))[..., 0]

    def notes(self, game: Game, batch: Batch) -> list[str]:
        if self._count is None:
            near = f"a kernel of width {self._bandwidth:g} over"
        else:
            near = f"the {self._count:,} nearest of"
        rows = counted(self.size, "real row")
        notes = [f"A coalition's value is the mean output of {near} {rows}. {IMPLIED_CREDIT}"]
        if len(batch.rows):
            unpinned = self._unpinned(batch, both_ends(game)[FULL:])[:, 0, 0]
            miss = (unpinned - batch.predictions).abs().max()
            notes.append(
                "With everything known the game is pinned to the prediction. Its neighbours "
                f"missed that by up to {number(float(miss))}."
            )
        return notes

    def _unpinned(self, batch: Batch, coalitions: Tensor) -> Tensor:
        if self._schema.infinite_columns:
            batch = batch._replace(rows=clamped_to_finite(batch.rows, self._columns.T))
        if self._count and devices.is_host(batch.rows.device):
            return self._compiled_means(batch, coalitions, self._count)
        work = partial(self._in_blocks, batch.rows, batch.targets, coalitions.double())
        return retry_on_oom(work, batch.rows.device)

    def _in_blocks(self, rows: Tensor, targets: Tensor, masks: Tensor, factor: int) -> Tensor:
        cells, room = 4 * self.size, factor * BLOCK_CELLS
        some_masks = min(len(masks), block_size(cells, room))
        some_rows = block_size(cells * max(some_masks, rows.shape[1]), room)
        is_plain = self._is_plain and not rows.isnan().any()

        def of_block(block: slice) -> Tensor:
            squares = self._players.sum(self._squares(rows[block], is_plain).mT).mT
            scores = self._outputs[targets[block], None]
            parts = blocks_of(len(masks), some_masks)
            return torch.cat([self._means(masks[part], squares, scores) for part in parts], 1)

        return in_blocks(of_block, len(rows), some_rows)

    def _squares(self, rows: Tensor, is_plain: bool) -> Tensor:
        """`[rows, d, data]` in standard deviations. Another level or a missing value is 1 away."""
        x, data = rows[..., None], self._columns
        scale = self._scale[:, None]
        apart = (x - data).div_(scale).square_()
        if is_plain:
            return apart
        apart = torch.where(self._is_category[:, None], (x != data).double(), apart)
        # A constant column is equally far from every row of the data.
        apart = apart.masked_fill(~(scale > 0), 0.0)
        return torch.where(x.isnan() | data.isnan(), (x.isnan() != data.isnan()).double(), apart)

    def _means(self, masks: Tensor, squares: Tensor, scores: Tensor) -> Tensor:
        distances = masks @ squares
        if self._count:
            nearest = distances.topk(self._count, largest=False, sorted=False).values
            weights = (distances <= nearest.amax(-1, keepdim=True) * (1 + _TIED)).double()
        else:
            known_features = (masks @ self._player_sizes).clamp(min=1)[:, None]
            weights = (distances / (-2 * self._bandwidth**2 * known_features)).softmax(-1)
        means = weighted_mean(
            scores.expand_as(weights).flatten(0, 1), weights.flatten(0, 1), self._groups
        )
        return means.reshape(*weights.shape[:2], means.shape[1])

    def _compiled_means(self, batch: Batch, coalitions: Tensor, count: int) -> Tensor:
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.neighbour_kernel import Scratch, nearest_means

        rows, targets, masks = devices.arrays(batch.rows, batch.targets, coalitions)
        # Sorted, most coalitions add one player to a beginning of the one before.
        order = np.lexsort(masks.T[::-1])
        inverse_scale = torch.where(self._scale > 0, 1 / self._scale, 0.0)
        columns, factors, is_category, outputs, groups = devices.arrays(
            self._columns, inverse_scale, self._is_category, self._outputs, self._groups
        )
        data = columns, factors, is_category, self._players.ids, outputs, groups
        masks = masks[order]
        means = np.empty((len(rows), len(masks), 1 + self._groups.shape[1]))

        def work(part: slice) -> None:
            scratch = Scratch.of(masks.shape[1], self.size, count)
            nearest_means(
                means[part], rows[part], targets[part], masks, *data, count, _TIED, scratch
            )

        shared_out(work, len(rows), (len(masks) + masks.sum() / 4) * self.size / 4)
        return torch.from_numpy(means[:, order.argsort()])
