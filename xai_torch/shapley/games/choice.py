"""From `LogicSHAP`'s arguments to a game."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xai_torch.errors import InputError
from xai_torch.models.box import BlackBox
from xai_torch.models.outputs import Readout
from xai_torch.rules.values import ValueRules
from xai_torch.sampling.draws import onto, sample_rows, stream
from xai_torch.sampling.marginals import Marginals
from xai_torch.shapley.games import neighbours
from xai_torch.shapley.games.abductive import AbductiveGame
from xai_torch.shapley.games.base import IMPLIED_CREDIT, Game, grouping
from xai_torch.shapley.games.drawn import Donors, DrawnGame, Sampler
from xai_torch.shapley.games.normal import ConditionalNormal
from xai_torch.wording import counted

GAMES = ("marginal", "knn", "kernel", "gaussian", "copula", "abductive")


@dataclass(frozen=True)
class Setup:
    """Everything but the rules, so that the same game can be played without them.

    Attributes:
        data, pool: The possible rows of the data, and those that a background is taken from.
        count: The background's size.
    """

    box: BlackBox
    readout: Readout
    value: str | Callable[..., Any]
    data: Tensor
    pool: Tensor
    count: int
    neighbours: int
    bandwidth: float
    seed: int

    @property
    def background(self) -> Tensor:
        return sample_rows(self.pool, self.count, stream(self.seed, "background"))

    def game(self, rules: ValueRules) -> Game:
        box, pool, d = self.box, self.pool, self.pool.shape[1]
        random = stream(self.seed, "game")
        if self.value == "marginal":
            return self._marginal(rules)
        if self.value == "abductive":
            return AbductiveGame(box, self.readout.index or 0, rules, Marginals(box.schema, self.data))
        if self.value in ("knn", "kernel"):
            rows, count = (
                sample_rows(pool, neighbours.MAX_ROWS, random),
                self.neighbours if self.value == "knn" else None,
            )
            return neighbours.NeighbourGame(box, self.readout, rows, len(pool), count, self.bandwidth)
        if callable(self.value):
            fill = Sampler(self.value, box.schema, onto(random.standard_normal((self.count, d)), pool))
            note = f"Unknown features take {counted(self.count, 'draw')} from the given sampler. {IMPLIED_CREDIT}"
            return DrawnGame(self.readout, rules, fill, grouping(self.count, math.inf, pool), range(d), [note])
        if (draws := self.count // 2 * 2) < 4:
            raise InputError(f"value={self.value!r} needs a background of at least 4, for its number of draws.")
        background = self.background
        donors = background[torch.arange(draws, device=pool.device) % len(background)]
        normal = ConditionalNormal(box.schema, self.data, donors, self.value == "copula", random)
        law = "a Gaussian copula" if self.value == "copula" else "a normal distribution"
        note = (
            f"Unknown numbers take {draws:,} draws from {law} fitted to the data, given the known numbers. Categories "
            f"and gaps come from background rows. {IMPLIED_CREDIT}"
        )
        return DrawnGame(self.readout, rules, normal, grouping(draws, math.inf, pool, together=2), range(d), [note], d)

    def _marginal(self, rules: ValueRules) -> DrawnGame:
        background, population = self.background, len(self.pool)
        notes = [f"Unknown features are filled in from {counted(len(background), 'background row')}."]
        if len(background) < population:
            notes.append(
                "The average is that of these rows, a sample, so it differs somewhat from that of all the data."
            )
        if len(background) == 1 < population:
            notes.append("One background row cannot show how much its choice matters, so ± leaves that out.")
        notes += [f"Rows that break a rule are kept from the model. {IMPLIED_CREDIT}"] * bool(rules)
        groups = grouping(len(background), population, background)
        return DrawnGame(self.readout, rules, Donors(background), groups, {*self._used(), *rules.features}, notes)

    def _used(self) -> Collection[int]:
        return range(self.pool.shape[1]) if (used := self.box.core.used_features) is None else used
