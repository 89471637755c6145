"""From `LogicSHAP`'s arguments to a game."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xai_torch.distributions.draws import sample_rows, stream, to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError
from xai_torch.models.box import BlackBox
from xai_torch.models.targets import Target
from xai_torch.rules.values import ValueRules
from xai_torch.shapley.backgrounds import GROUPS, Background, grouping
from xai_torch.shapley.games import neighbours
from xai_torch.shapley.games.abductive import AbductiveGame
from xai_torch.shapley.games.base import IMPLIED_CREDIT, ValueFunction
from xai_torch.shapley.games.drawn import DrawnGame, Sampler
from xai_torch.shapley.games.normal import ConditionalNormal
from xai_torch.shapley.stratified import sample_of_levels
from xai_torch.wording import counted

GAMES = ("marginal", "knn", "kernel", "gaussian", "copula", "abductive")
# Of a game that draws, by default. As many background rows with the whole budget are what a row may cost.
DRAWS = 100


@dataclass(frozen=True)
class Setup:
    """Everything but the rules, so that the same game can be played without them.

    Attributes:
        data, pool: The possible rows of the data, and those that a background is taken from.
        count: The background's size. None asks for all of the pool, or for a sample that stands for it.
    """

    box: BlackBox
    readout: Target
    value: str | Callable[..., Any]
    data: Tensor
    pool: Tensor
    count: int | None
    neighbours: int
    bandwidth: float
    seed: int

    @property
    def used(self) -> Collection[int]:
        """The features that the model may read."""
        used = self.box.core.used_features
        return range(self.pool.shape[1]) if used is None else used

    def background(self, size: int, groups: int = GROUPS) -> Background:
        """A simple random sample of the pool."""
        return Background.drawn(self.pool, size, stream(self.seed, "background"), groups)

    def game(self, rules: ValueRules) -> ValueFunction:
        """Any but the marginal game, whose background depends on how it is solved."""
        box, pool, d = self.box, self.pool, self.pool.shape[1]
        random, size = stream(self.seed, "game"), self.count or DRAWS
        if self.value == "abductive":
            return AbductiveGame(
                box, self.readout.index or 0, rules, Marginals(box.schema, self.data)
            )
        if self.value in ("knn", "kernel"):
            rows, count = (
                sample_rows(pool, neighbours.MAX_ROWS, random),
                self.neighbours if self.value == "knn" else None,
            )
            return neighbours.NeighbourGame(
                box, self.readout, rows, len(pool), count, self.bandwidth
            )
        if callable(self.value):
            fill = Sampler(
                self.value, box.schema, to_device(random.standard_normal((size, d)), pool)
            )
            note = f"Unknown features take {counted(size, 'draw')} from the given sampler. {IMPLIED_CREDIT}"
            groups = grouping(size, math.inf, pool)
            return DrawnGame(
                self.readout, rules, fill, pool.new_ones(size), groups, range(d), [note]
            )
        if (draws := size // 2 * 2) < 4:
            raise InputError(
                f"value={self.value!r} needs a background of at least 4, for its number of draws."
            )
        donors, weights = self._donors(draws)
        normal = ConditionalNormal(box.schema, self.data, donors, self.value == "copula", random)
        law = "a Gaussian copula" if self.value == "copula" else "a normal distribution"
        note = (
            f"Unknown numbers take {draws:,} draws from {law} fitted to the data, given the known numbers. Categories "
            f"and gaps come from background rows. {IMPLIED_CREDIT}"
        )
        groups = grouping(draws, math.inf, pool, together=2)
        return DrawnGame(self.readout, rules, normal, weights, groups, range(d), [note], d)

    def _donors(self, draws: int) -> tuple[Tensor, Tensor]:
        """The rows that give a normal game its categories and missing values, and their weights."""
        if self.count is None:
            return sample_of_levels(
                self.box.schema, self.pool, draws, stream(self.seed, "background")
            )
        rows = self.background(self.count).rows
        return rows[torch.arange(draws, device=rows.device) % len(rows)], rows.new_ones(draws)
