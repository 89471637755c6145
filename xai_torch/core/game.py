"""The one place where an input is masked and the model is called."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from xai_torch.blocks import Batcher
from xai_torch.core.players import PlayersLike, partition_of
from xai_torch.data.layouts import Table, row_count
from xai_torch.data.repeats import Memo
from xai_torch.devices import select, tensor_of
from xai_torch.distributions.base import Background, Distribution
from xai_torch.distributions.baseline import chosen_distribution
from xai_torch.distributions.draws import sample_rows, stream
from xai_torch.distributions.joint import JOINT, learned
from xai_torch.errors import InputError, require_choice, require_count
from xai_torch.models.batching import batch_size_of, memo_for
from xai_torch.models.box import (
    FiniteCheck,
    Reading,
    decide,
    encode,
    encode_data,
    is_used,
    with_decision,
)
from xai_torch.models.modes import PinnedStatistics
from xai_torch.models.targets import Target
from xai_torch.models.watch import OutputCache
from xai_torch.models.wrapping import current_box, plain_box
from xai_torch.progress import progress_bar
from xai_torch.rules.language import RulesLike, value_rules_only
from xai_torch.rules.values import ValueRules


class Game:
    """What a model says when some players keep their values and the others are absent.

    Every method is a question to a game. Build one yourself to ask another. Its public members
    are a call of it, `outputs` and `players.names`; the others serve the methods.

    Args:
        model: What `wrap` returns; or with `data`, any model.
        players: Groups of columns or an `xt.Players`. By default each column or element is one.
        distribution: What absent players become: an `xt.Distribution`, `"joint"` for one that is
            learned from `data`, or a table of background rows, by default `data`.
        target: The class or output to read, as in the explainers.
        rules: Rules on values. A masked input that breaks one never reaches the model.
        data: Rows like those that the model was trained on.
        baseline: A fixed value for absent players, in place of `distribution`.
        scale: `"raw"` or `"probability"`.
        draws: The most background samples for each mask. All rows and masks share them.
        random_state: The seed of those.

    Example:
        >>> game = xt.Game(xt.wrap(model, X), {"money": ["income", "debt"]}, X)
        >>> game.players.names
        ['age', 'money', 'housing']
        >>> game(X[:2], torch.eye(3, dtype=torch.bool)).shape
        torch.Size([2, 3])
    """

    def __init__(
        self,
        model: Any,
        players: PlayersLike = None,
        distribution: str | Distribution | Table | None = None,
        target: Any = None,
        rules: RulesLike | ValueRules = None,
        *,
        data: Table | None = None,
        baseline: Any = None,
        scale: str = "raw",
        draws: int = 100,
        random_state: int = 0,
    ) -> None:
        require_count("draws", draws, 1)
        require_count("random_state", random_state, 0)
        self._settings = {"data": data, "baseline": baseline, "scale": scale, "draws": draws}
        self._settings["random_state"] = random_state
        self._parts = players, distribution, target, rules
        self.box = box = plain_box(model, data).for_step(target)
        self.players = partition_of(players, box.schema)
        self.target = target if isinstance(target, Target) else Target(box.outputs, target, scale)
        if not isinstance(rules, ValueRules):
            rules = ValueRules(value_rules_only(rules, "Game"), box.schema)
        self.rules = rules
        if isinstance(distribution, str):
            require_choice("distribution", distribution, [JOINT])
            if data is None or not row_count(data):
                raise InputError('distribution="joint" is learned from rows. Pass them as `data`.')
            possible, _ = rules.possible_rows(encode_data(box, data), "data")
            distribution = learned(distribution, box.schema, possible)
        self.distribution = chosen_distribution(distribution, baseline, box, data)
        if self.distribution is not None and not isinstance(distribution, Distribution | None):
            raise InputError("Pass a table as `distribution`, or `baseline`, not both.")
        self._cache = box.output_cache or OutputCache()
        self._start("", False, None, False)

    def __call__(self, x: Table, masks: Any, target: Any = None) -> Tensor:
        """Average the target over the background samples.

        Args:
            x: `n` inputs, as an explainer takes them.
            masks: `[masks, players]` or `[n, masks, players]`, True where a player is present.
            target: A class or output for this call: one, or one for each input.

        Returns:
            `[n, masks]` in float64. NaN where every masked input breaks a rule.
        """
        rows = self._current_rows(x)
        references = self.target.references(*self.using().predictions(rows), target)

        def mean(raw: Tensor, row: Tensor) -> Tensor:
            return self.target.read(raw, references[row]).nanmean(1)

        return self._over_masks(rows, masks, mean, self.target.reads_decisions)

    def outputs(self, x: Table, masks: Any) -> Tensor:
        """Run the model on every masked input.

        Args:
            x, masks: As for a call of the game.

        Returns:
            Raw outputs `[n, masks, draws, outputs]`. NaN where a masked input breaks a rule.
        """
        return self._over_masks(self._current_rows(x), masks, lambda raw, row: raw)

    # What follows is for the methods, whose rows are encoded as `[n, d]`.

    def using(self, **parts: Any) -> Self:
        """A copy with another `players`, `distribution`, `target` or `rules`, each ready made."""
        game = copy(self)
        vars(game).update(parts)
        game._start("", False, None, False)
        return game

    @contextmanager
    def job(
        self,
        label: str = "",
        progress: bool | None = False,
        total: int | None = None,
        traces: bool = False,
    ) -> Iterator[Self]:
        """A copy with its own progress bar and count. If it `traces`, results have gradients."""
        game = copy(self)
        game._start(label, progress, total, traces)
        game._memos = {}
        try:
            yield game
        finally:
            game._memos = None
            game._bar.close()

    @property
    def used(self) -> Tensor:
        """`[p]` False where a player is known never to change an output."""
        return self.players.any(is_used(self.box))

    def draw(self, count: int, random: Any) -> Background:
        """`count` samples of the distribution, with the same random numbers for any row or mask."""
        assert self.distribution is not None
        return self.distribution.background(self.box.schema, count, random, self.box.device)

    def masked(self, rows: Tensor, masks: Tensor, background: Background) -> Tensor:
        """`[u, draws, d]`: the `rows` where a player is present, and the background elsewhere.

        Args:
            rows, masks: `[u, d]` and `[u, p]`. With a tensor as background, either may also differ
                between the draws, as `[u, draws, ...]`.
        """
        present = self.players.expand(masks, without_player=True)
        samples = background if isinstance(background, Tensor) else background(rows, present)
        present = present if present.ndim == 3 else present[:, None]
        rows = rows if rows.ndim == 3 else rows[:, None]
        dtype = self.box.schema.dtype
        return select(present, rows.to(dtype), samples.to(dtype))

    def possible(self, inputs: Tensor) -> Tensor | None:
        """`[...]` whether each input obeys the rules; None if there are none."""
        return self.rules.obeyed(inputs) if self.rules else None

    def map(self, step: Callable[[Tensor], Tensor], count: int, width: int = 1) -> Tensor:
        """Join `step(units)` over the units `0 .. count - 1`, each of `width` model inputs."""
        arange = partial(torch.arange, device=self.box.device)
        with self._finite:
            return self._batcher.run(lambda start, stop: step(arange(start, stop)), count, width)

    def evaluate(self, inputs: Tensor, where: Tensor | None = None) -> Tensor:
        """Raw `[..., outputs]`. Inputs outside `where` never reach the model, and get 0."""
        return self._evaluate(None, inputs, where)

    def values(self, inputs: Tensor) -> Tensor:
        """`[..., columns]` the target's vector."""
        return self.target.vector(self.evaluate(inputs))

    def decisions(self, inputs: Tensor, where: Tensor | None = None) -> Tensor:
        """`[...]` class indices, likewise."""
        return self._evaluate(decide, inputs, where)

    def predictions(self, rows: Tensor, may_repeat: bool = False) -> tuple[Tensor, Tensor]:
        """Raw outputs `[n, outputs]` and class indices `[n]`, which are 0 for a regressor."""
        # The user's own rows seldom repeat, so the search for repeats would only cost time.
        both = self._evaluate(with_decision, rows, None, may_repeat)
        return both[:, :-1], both[:, -1].detach().long()

    def table_outputs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """`predictions` of a whole table, kept until the model changes. Do not write to them."""
        return self._cache.get(self.box.core.live_model, rows, self.using().predictions)

    def traced(self, inputs: Tensor) -> Tensor:
        """`evaluate` in one call that autograd can follow. The caller keeps it small."""
        with self._finite:
            raw = self._call(inputs.flatten(0, -2))
        return raw.reshape(*inputs.shape[:-1], raw.shape[1])

    def _start(self, label: str, progress: bool | None, total: int | None, traces: bool) -> None:
        self.evaluations = 0
        self.traces = traces
        # Only a job remembers answers, as the model may change after it.
        self._memos: dict[Reading | None, Memo | None] | None = None
        self._batcher = Batcher(batch_size_of(self.box), traces)
        self._bar = progress_bar(label, total, progress, "model calls")
        self._finite = FiniteCheck(self.box.schema)
        self._statistics = PinnedStatistics(self.box) if traces else nullcontext()

    def _evaluate(
        self, read: Reading | None, inputs: Tensor, where: Tensor | None, may_repeat: bool = True
    ) -> Tensor:
        flat = inputs.flatten(0, -2)
        chosen = None if where is None else where.flatten().nonzero()[:, 0]
        sent = flat if chosen is None else flat[chosen]
        memos, before = {} if self._memos is None else self._memos, self.evaluations
        if read not in memos:
            memos[read] = None if self.traces else memo_for(self.box)
        memo = memos[read] if may_repeat else None

        def compute(batch: Tensor) -> Tensor:
            raw = self._call(batch)
            return raw if read is None else read(self.box, batch, raw)

        def call(start: int, stop: int) -> Tensor:
            batch = sent[start:stop]
            return compute(batch) if memo is None else memo.answers(batch, compute)

        with self._finite:
            answers = self._batcher.run(call, len(sent), 1)
        self._bar.update(max(0, len(flat) - (self.evaluations - before)))
        if chosen is not None:
            zeros = answers.new_zeros(len(flat), *answers.shape[1:])
            answers = zeros.index_copy(0, chosen, answers)
        return answers.reshape(*inputs.shape[:-1], *answers.shape[1:])

    def _call(self, batch: Tensor) -> Tensor:
        with self._statistics:
            raw: Tensor = self.box(batch)
        self.evaluations += len(batch)
        self._bar.update(len(batch))
        return self._finite.checked(raw, batch)

    def _current_rows(self, x: Table) -> Tensor:
        box = current_box(self.box)
        if box is not self.box:
            vars(self).update(vars(Game(box, *self._parts, **self._settings)))
        rows = encode(self.box, x)
        self.rules.require(rows)
        return rows

    def _background(self) -> tuple[Background, int]:
        draws = self._settings["draws"]
        random = stream(self._settings["random_state"], "game")
        if self.distribution is not None:
            draws = 1 if self.distribution.is_constant else draws
            return self.draw(draws, random), draws
        table: Table = self._settings["data"] if self._parts[1] is None else self._parts[1]
        if table is None or not row_count(table):
            raise InputError("Say what absent players become, with `distribution` or `baseline`.")
        possible, _ = self.rules.possible_rows(encode_data(self.box, table), "background")
        return sample_rows(possible, draws, random), min(draws, len(possible))

    def _over_masks(
        self,
        rows: Tensor,
        masks: Any,
        read: Callable[[Tensor, Tensor], Tensor],
        decides: bool = False,
        first: int = 0,
    ) -> Tensor:
        masks = tensor_of("masks", masks, rows.device)
        n, p = len(rows), len(self.players)
        has_shape = masks.ndim > 1 and masks.shape[:-2] in ((), (n,)) and masks.shape[-1] == p
        if not has_shape or (masks != masks.bool()).any():
            raise InputError(
                f"`masks` must be True or False, in the shape [masks, {p}] or [{n}, masks, {p}], "
                f"not {masks.dtype} in the shape {list(masks.shape)}."
            )
        masks = masks.bool().expand(n, -1, -1)
        if self.players.varies and n:
            games = [self.using(players=self.players.of(row)) for row in rows]
            parts = [
                game._over_masks(rows[[i]], masks[i], read, decides, i)
                for i, game in enumerate(games)
            ]
            return torch.cat(parts)
        count, game = masks.shape[1], self.using()
        background, draws = self._background()

        def step(units: Tensor) -> Tensor:
            row = units // count
            inputs = game.masked(rows[row], masks[row, units % count], background)
            possible = game.possible(inputs)
            if decides:
                raw = game.decisions(inputs, possible)[..., None].double()
            else:
                raw = game.evaluate(inputs, possible)
            if possible is not None:
                raw = raw.masked_fill(~possible[..., None], torch.nan)
            return read(raw, first + row)

        values = game.map(step, n * count, draws)
        return values.reshape(n, count, *values.shape[1:])
