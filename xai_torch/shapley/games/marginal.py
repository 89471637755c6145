"""The marginal game, in which absent features come from background rows."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from xai_torch.distributions.draws import stream, to_device
from xai_torch.models.watch import Watch
from xai_torch.rules.values import ValueRules
from xai_torch.shapley.backgrounds import Background, grouping
from xai_torch.shapley.games.base import IMPLIED_CREDIT
from xai_torch.shapley.games.choice import Setup
from xai_torch.shapley.games.drawn import Donors, DrawnGame
from xai_torch.shapley.pilot import Pilot
from xai_torch.shapley.stratified import stratified_sample
from xai_torch.wording import counted


class MarginalGames:
    """One game for all targets on a table or a simple random sample, or one for each on a stratified sample.

    Args:
        rules: What the model may be asked while a sample is chosen.
        features: Those that can change a coalition's worth.
        size, groups: Of a sample.
    """

    def __init__(
        self,
        setup: Setup,
        rules: ValueRules,
        features: Collection[int],
        size: int,
        is_stratified: bool,
        groups: int,
    ) -> None:
        self._setup, self._rules, self._features, self._groups = setup, rules, features, groups
        self._is_stratified = is_stratified
        self.size = size if is_stratified else min(size, len(setup.pool))
        self._backgrounds: dict[int | None, Background] = {}
        self._missed: tuple[Watch, Tensor] | None = None

    # What is made in inference mode could never take part in a gradient.
    @torch.inference_mode(False)
    def background(self, target: int | None) -> Background:
        if target not in self._backgrounds:
            if target is None:
                self._backgrounds[target] = self._setup.background(self.size, self._groups)
            else:
                self._backgrounds[target] = stratified_sample(
                    self._pilot, target, self.size, self._groups
                )
        return self._backgrounds[target]

    def game(self, target: int | None, rules: ValueRules) -> DrawnGame:
        background = self.background(target)
        fill, notes = Donors(background.rows), self.notes(rules)
        game = DrawnGame(
            self._setup.readout,
            rules,
            fill,
            background.weights,
            background.groups,
            self._features,
            notes,
        )
        if not (self._is_stratified and rules):
            return game
        groups = grouping(len(background), math.inf, background.rows, background.groups.shape[1])
        shuffled = to_device(
            stream(self._setup.seed, "groups").permutation(len(background)), groups
        )
        return replace(game, unbalanced_groups=groups[shuffled])

    def missed_variance(self) -> Tensor | None:
        """`Pilot.missed_variance` of a simple random sample, and None for any other background."""
        if self._is_stratified or self.size == len(self._setup.pool):
            return None
        # Nothing else of such an explainer depends on a module's weights, so a training step does not rebuild it.
        if self._missed is None or self._missed[0].has_changed():
            watch = Watch(self._setup.box.core.live_model)
            self._missed = watch, self._new_pilot().missed_variance(self.background(None))
        return self._missed[1]

    def notes(self, rules: ValueRules) -> list[str]:
        population = len(self._setup.pool)
        if self._is_stratified:
            notes = [
                f"Unknown features are filled in from all {population:,} rows of the data, "
                f"by a stratified sample of {self.size:,} draws."
            ]
        else:
            notes = [f"Unknown features are filled in from {counted(self.size, 'background row')}."]
            if self.size < population:
                notes.append(
                    "The average is that of these rows, a sample, so it differs somewhat from that of all the data."
                )
        if rules:
            notes.append(f"Rows that break a rule are kept from the model. {IMPLIED_CREDIT}")
        return notes

    @cached_property
    def _pilot(self) -> Pilot:
        return self._new_pilot()

    def _new_pilot(self) -> Pilot:
        setup = self._setup
        return Pilot(setup.box, setup.readout, setup.pool, self._features, self._rules, setup.seed)
