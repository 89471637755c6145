"""Counterfactuals: what `PAXp.contrast` returns, and their search among the data's values."""

import math
from dataclasses import dataclass
from decimal import ROUND_DOWN, ROUND_UP, Context
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.abductive.engine import Engine
from xai_torch.abductive.oracles import MonteCarlo
from xai_torch.abductive.result import near
from xai_torch.abductive.search import MINIMUM, minimality_names, smallest_contrast
from xai_torch.blocks import block_size
from xai_torch.core.explanation import Explanation
from xai_torch.data.feature_box import differs
from xai_torch.distributions.base import PlayerMarginals
from xai_torch.distributions.draws import stream, to_device
from xai_torch.errors import listing, printable
from xai_torch.models.probes import spread_rows
from xai_torch.rules.conditions import describe_exactly, player_label
from xai_torch.verification.decision import decision_of

_NODES = 10_000
_SAMPLES = 256
_NEAREST_SAMPLES = 6
_CELLS = 2**23
_SHARES = [0.0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1.0]
_LEVELS = 32
_GREEDY_STEPS = 8
_DIGITS = (2, 3, 4, 6, 9, 12)
_FINAL_DIGITS = (7, 9, 12)
_NOT_CAUSAL = (
    "A contrast says what the model would answer, not what a change would cause. It stays in the "
    "data's range."
)
_REGIONS = (
    "A changed region is copied from another input of the data, unless a proof found values that "
    "need fewer changes. `to_input()` shows the regions, and `counterfactuals` holds the values."
)


@dataclass(frozen=True, eq=False, repr=False)
class Contrast(Explanation):
    """For each row, a few changes that give another decision: a counterfactual, and its CXp.

    Each was run on the model, and obeys the rules.

    Attributes:
        mask: `[n, players]` those that change.
        found: `[n]` whether there is a counterfactual.
        impossible: `[n]` whether it was proved that no allowed change gives one.
        minimality: `[n]` as for reasons.
        witnesses: `[n, features]` the changed rows, encoded; the row itself where none was found.
        counterfactual_class: `[n]` the model's decision on those.
    """

    _weights = "mask"

    mask: Tensor
    found: Tensor
    impossible: Tensor
    minimality: NDArray[Any]
    witnesses: Tensor
    counterfactual_class: NDArray[Any]
    is_regression: bool

    @property
    def counterfactuals(self) -> pd.DataFrame:
        """The changed rows in the user's columns; the row itself where none was found."""
        return self.schema.decode(self._as_batch().witnesses)

    def _describe(self) -> str:
        changes, outcome = contrast_wording(self)
        return f"{outcome}: {', '.join(changes)}" if changes else outcome

    def _frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "row": range(len(self)),
                "predicted_class": self.predicted_class,
                "found": self.found.cpu().numpy(),
                "counterfactual_class": self.counterfactual_class,
                "changes": [", ".join(contrast_wording(row)[0]) for row in self],
                "size": self.mask.sum(1).cpu().numpy(),
                "minimality": self.minimality,
            }
        )


def contrast_wording(row: Contrast) -> tuple[list[str], str]:
    """One row's changes, and the words before them."""
    if not row.found:
        other = "gives another decision"
        if row.is_regression:
            other = "moves the prediction beyond the tolerance"
        if row.impossible:
            return [], f"No allowed change {other} (proved)"
        return [], f"No change was found that {other}"
    schema, codes = row.schema, row.witnesses.tolist()
    is_changed = differs(row.witnesses, row.rows).tolist()
    changes = []
    for player in row.mask.nonzero()[:, 0].tolist():
        features = row.players.features[player]
        shown = features if len(schema.shape) == 1 or len(features) == 1 else []
        values = [describe_exactly(schema.features[j], codes[j]) for j in shown if is_changed[j]]
        label = player_label(schema, row.players, player, values)
        changes.append(label if values else f"other values in {label}")
    outcome = f'"{printable(row.counterfactual_class)}"'
    if row.is_regression:
        # With the digits that show the move, however large the prediction is.
        new = float(row.counterfactual_class)
        outcome = f"{near(new, new - float(row.predicted_class)):,f}"
    return changes, f"Would be {outcome} with"


def example_count(features: int) -> int:
    """How many real rows, and how many draws, a search starts from."""
    return min(_SAMPLES, max(16, _CELLS // features))


def contrast_of(engine: Engine, rows: Tensor, held: list[int]) -> Contrast:
    """A counterfactual for each row, in which the `held` players keep their values."""
    game, decision = engine.game, decision_of(engine.game)
    movable = rows.new_tensor([j not in held for j in range(len(game.players))]).bool()

    def of_block(_: slice, sampler: MonteCarlo) -> tuple[Tensor, ...]:
        return sampler.outcomes, *CounterfactualSearch(engine, sampler, movable).run()

    size = block_size(_SAMPLES * rows.shape[1])
    outcomes, witnesses, found, proved, impossible = engine.in_blocks(
        of_block, rows, "Contrasts", False, size
    )
    mask = game.players.any(differs(witnesses, rows))
    notes = [_NOT_CAUSAL]
    if not engine.has_columns:
        notes.append(_REGIONS)
    if held:
        notes.append(f"No contrast changes {listing(game.players.names[j] for j in held)}.")
    return Contrast(
        **engine.described(rows, outcomes),
        notes=tuple(notes),
        mask=mask,
        found=found,
        impossible=impossible,
        minimality=minimality_names(proved.masked_fill(mask.sum(1) == 1, MINIMUM)),
        witnesses=witnesses,
        counterfactual_class=decision.decoded(decision.outcomes(game.using(), witnesses)),
        is_regression=game.box.classes is None,
    )


class CounterfactualSearch:
    """For all of a sampler's rows at once. Only `movable` players change.

    A group takes its new values together from one real row, unless a proof finds fewer changes.
    """

    def __init__(self, engine: Engine, sampler: MonteCarlo, movable: Tensor) -> None:
        self._engine = engine
        self._sampler = sampler
        self._game = sampler.game
        self._players = sampler.game.players
        self._rows = sampler.rows
        self._movable = movable
        sizes = self._players.sum(torch.ones_like(engine.is_category, dtype=torch.long))
        self._is_column = (sizes == 1) & engine.has_columns
        if engine.has_columns:
            self._spans = engine.data_marginals.greatest - engine.data_marginals.least
        else:
            self._spans = engine.examples.amax(0) - engine.examples.amin(0)

    def run(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The witnesses, whether each was found, its minimality, and whether none can exist."""
        engine, rows = self._engine, self._rows
        points = searched = self._searched()
        proved = rows.new_zeros(len(rows), dtype=torch.long)
        impossible = proved.bool()
        if engine.prover is not None and len(rows):
            movable = frozenset(self._movable.nonzero()[:, 0].tolist()) & {*engine.prover.players}
            pairs = zip(engine.cases(self._sampler, _NODES), points.tolist(), strict=True)
            results = [smallest_contrast(case, point, movable) for case, point in pairs]
            witnesses, levels, flags = zip(*results, strict=True)
            points = points.new_tensor(witnesses)
            proved, impossible = proved.new_tensor(levels), impossible.new_tensor(flags)
        if engine.has_columns:
            is_loose = self._is_column | self._players.any(differs(points, searched))
            points = self._tidied(points, self._players.expand(is_loose))
            # As the user will get them, in the table's own dtypes.
            schema = self._game.box.schema
            points = schema.encode(schema.decode(points)).to(rows.device)
        found = self._overturns(torch.arange(len(rows), device=rows.device), points)
        return torch.where(found[:, None], points, rows), found, proved * found, impossible

    def _searched(self) -> Tensor:
        """From greedy changes, and from the nearest real rows and draws with another outcome."""
        engine, rows = self._engine, self._rows
        count, random = example_count(rows.shape[1]), stream(engine.seed, "contrast")
        drawn = PlayerMarginals(engine.data, self._players).draw
        if self._players.is_identity:
            drawn = engine.data_marginals.draw
        samples = torch.cat([engine.examples, drawn(count, random)])
        everyone = torch.arange(len(rows), device=rows.device)
        nearest = self._game.map(
            lambda units: self._nearest(units, samples), len(rows), len(samples)
        )
        starts = torch.cat([self._greedy()[:, None], nearest], 1)
        owners = everyone.repeat_interleave(starts.shape[1])
        points = self._reverted(owners, starts.flatten(0, 1)).reshape(starts.shape)
        sizes = self._players.any(differs(points, rows[:, None])).sum(-1)
        scores = sizes + self._distances(points, rows[:, None]).mean(-1) / 3
        return points[everyone, scores.masked_fill(sizes == 0, torch.inf).argmin(1)]

    def _overturns(self, owners: Tensor, points: Tensor) -> Tensor:
        """Whether points `[owners, ..., features]` are possible and have another outcome."""
        game, decision = self._game, decision_of(self._game)
        possible = game.possible(points)
        before = self._sampler.outcomes[owners].reshape(-1, *[1] * (points.ndim - 2))
        is_other = ~decision.agree(decision.outcomes(game, points, possible), before)
        return is_other if possible is None else is_other & possible

    def _distances(self, points: Tensor, rows: Tensor) -> Tensor:
        """From 0 to 1 for a number, 1 for another level, and 2 to or from a missing value."""
        apart = ((points - rows).abs() / self._spans).clamp(max=1).round(decimals=9)
        apart = torch.where(self._engine.is_category, apart.ceil(), apart).nan_to_num(2.0)
        return apart * differs(points, rows)

    def _nearest(self, owners: Tensor, samples: Tensor) -> Tensor:
        rows = self._rows[owners]
        inputs = self._game.masked(rows, ~self._movable[None], samples).double()
        distances = self._distances(inputs, rows[:, None]).sum(-1)
        distances = distances.masked_fill(~self._overturns(owners, inputs), torch.inf)
        distances, order = distances.sort(dim=1, stable=True)
        best = inputs.take_along_dim(order[:, :_NEAREST_SAMPLES, None], 1)
        return torch.where(distances[:, :_NEAREST_SAMPLES, None].isfinite(), best, rows[:, None])

    def _greedy(self) -> Tensor:
        """Make the one change that helps most, until the outcome is another."""
        game, decision = self._game, decision_of(self._game)
        masks, values = self._changes()
        points = found = self._rows
        active = torch.arange(len(points), device=points.device)

        def step(units: Tensor) -> Tensor:
            owners = active[units]
            before = self._sampler.outcomes[owners]
            inputs = game.masked(points[owners], masks[None], values).double()
            possible = game.rules.obeyed(inputs)
            raw = game.evaluate(inputs, possible if game.rules else None)
            is_done = possible & ~decision.agree(decision.outcomes_of(raw), before[:, None])
            scores = decision.closeness(raw, before).float().double()
            scores = scores.masked_fill(~possible, torch.inf)
            distances = self._distances(inputs, self._rows[owners, None]).sum(-1)
            distances = distances.masked_fill(~is_done, torch.inf)
            best = torch.where(is_done.any(1, keepdim=True), distances, scores).argmin(1)
            return inputs.take_along_dim(best[:, None, None], 1)[:, 0]

        for _ in range(_GREEDY_STEPS):
            if not (len(active) and len(values)):
                break
            points = points.index_copy(0, active, game.map(step, len(active), len(values)))
            is_done = self._overturns(active, points[active])
            found = found.index_copy(0, active[is_done], points[active[is_done]])
            active = active[~is_done]
        return found

    def _changes(self) -> tuple[Tensor, Tensor]:
        """`[changes, p]` masks that each lack one player, and `[changes, d]` their values."""
        rows, d = self._rows, self._rows.shape[1]
        pairs = []
        if columns := (self._movable & self._is_column).nonzero()[:, 0].tolist():
            data = self._engine.data_marginals
            last = (data.present[:, None] - 1).clamp(min=0)
            quantiles = data.ordered.gather(1, (rows.new_tensor(_SHARES) * last).long()).tolist()
            shares = data.level_shares().cpu().numpy()
            for player in columns:
                (j,) = self._players.features[player]
                count = len(data.schema.features[j].levels or ())
                commonest = np.argsort(-shares[j, :count], kind="stable")[:_LEVELS].tolist()
                options = sorted(commonest or set(quantiles[j]))
                pairs += [(player, value) for value in options if math.isfinite(value)]
        table = to_device(np.array(pairs, float).reshape(-1, 2), rows)
        changed, values = table[:, 0].long(), table[:, 1:].expand(-1, d)
        groups = (self._movable & ~self._is_column).nonzero()[:, 0]
        if len(groups):
            count = min(_LEVELS, block_size(len(groups) * d, _CELLS))
            sources = spread_rows(self._engine.examples, count)
            changed = torch.cat([changed, groups.repeat_interleave(len(sources))])
            values = torch.cat([values, sources.repeat(len(groups), 1)])
        return changed[:, None] != torch.arange(len(self._players), device=rows.device), values

    def _reverted(self, owners: Tensor, points: Tensor) -> Tensor:
        """Undo each player's change that is not needed, the smallest first, until all are."""
        rows, players = self._rows[owners], self._players
        numbers = torch.arange(len(players), device=points.device)
        active = differs(points, rows).any(1)
        while active.any():
            start = points
            changed = players.any(differs(points, rows))
            order = players.sum(self._distances(points, rows)).argsort(dim=1, stable=True)
            for position in range(len(players)):
                undone = changed & (numbers == order[:, position, None])
                chosen = (active & undone.any(1)).nonzero()[:, 0]
                if len(chosen):
                    tried = self._game.masked(rows[chosen], undone[chosen], points[chosen, None])
                    holds = self._overturns(owners[chosen], tried[:, 0])
                    points = points.index_copy(0, chosen[holds], tried[holds, 0].double())
            active = differs(points, start).any(1)
        return points

    def _tidied(self, points: Tensor, is_loose: Tensor) -> Tensor:
        """Each loose number becomes a value of the data or a short decimal, near the row's."""
        is_changed = differs(points, self._rows) & is_loose & (points + self._rows).isfinite()
        for j in (is_changed.any(0) & ~self._engine.is_category).nonzero()[:, 0].tolist():
            owners = is_changed[:, j].nonzero()[:, 0]
            nearer = self._bisected(owners, self._rounded(owners, points[owners], j, True), j)
            if not self._game.box.schema.features[j].whole:
                nearer = self._rounded(owners, nearer, j, False)
            points = points.index_copy(0, owners, nearer)
        return points

    def _rounded(self, owners: Tensor, points: Tensor, j: int, prefers_data: bool) -> Tensor:
        """A proof's witness sits on a threshold. The data's next value, or fewer digits, may do."""
        values = self._engine.data_marginals.distinct(j)
        is_float32 = self._game.box.schema.features[j].float32
        now = points[:, j].contiguous()
        is_up = now > self._rows[owners, j]
        options = []
        if prefers_data:
            last_below = torch.searchsorted(values, now, right=True) - 1
            places = torch.where(is_up, torch.searchsorted(values, now), last_below)
            options.append(values[places.clamp(0, len(values) - 1)])
        texts = [str(np.float32(x) if is_float32 else x) for x in now.tolist()]
        ways = [ROUND_UP if outward else ROUND_DOWN for outward in (is_up == (now > 0)).tolist()]
        least, greatest = values[0].minimum(now), values[-1].maximum(now)
        for digits in _DIGITS if prefers_data else _FINAL_DIGITS:
            pairs = zip(texts, ways, strict=True)
            short = [float(Context(digits, way).create_decimal(text)) for text, way in pairs]
            options.append(now.new_tensor(short).clamp(least, greatest))
        tried = points[:, None].repeat(1, len(options) + 1, 1)
        tried[:, :-1, j] = (
            torch.stack(options, 1).float() if is_float32 else torch.stack(options, 1)
        )
        best = self._overturns(owners, tried).long().argmax(1)
        return tried.take_along_dim(best[:, None, None], 1)[:, 0]

    def _bisected(self, owners: Tensor, points: Tensor, j: int) -> Tensor:
        values = self._engine.data_marginals.distinct(j)
        start, now = self._rows[owners, j], points[:, j].contiguous()

        def place(ends: Tensor, rounded_up: Tensor) -> Tensor:
            last_below = torch.searchsorted(values, ends, right=True) - 1
            return torch.where(rounded_up, torch.searchsorted(values, ends), last_below)

        # The values strictly between these two places are still to be tried.
        close, far = place(start, now <= start), place(now, now > start)
        while len(chosen := ((far - close).abs() > 1).nonzero()[:, 0]):
            middle = (close + far)[chosen] // 2
            tried = points[chosen]
            tried[:, j] = values[middle]
            holds = self._overturns(owners[chosen], tried)
            points = points.index_copy(0, chosen[holds], tried[holds])
            close = close.index_copy(0, chosen[~holds], middle[~holds])
            far = far.index_copy(0, chosen[holds], middle[holds])
        return points
