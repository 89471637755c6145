"""The ranges of widened reasons beside the data: the rows that meet them, and their ends."""

from dataclasses import replace

import torch
from torch import Tensor

from xai_torch.abductive.oracles import MonteCarlo, clopper_pearson
from xai_torch.blocks import block_size, in_blocks
from xai_torch.core.game import Game
from xai_torch.data.feature_box import Regions, differs
from xai_torch.devices import to_device
from xai_torch.distributions.draws import stream
from xai_torch.distributions.marginals import Marginals
from xai_torch.verification.decision import decision_of

# Greater powers of ten are not exact in float64.
_MOST_DECIMALS = 22
_LEAST_DIGITS = 4
_MOST_DIGITS = 12
_SCORED_ROWS = 2048
_MOST_CUTS = 8
# The chance that a fixed reason just under delta passes on the strength of its lower bound.
_DATA_RISK = 0.01


def keeps_delta(counts: Tensor, delta: float) -> Tensor:
    """From `RealRows.counts`: whether no row is a miss, or so many hit that delta is a safe bound.

    A range that grew until the plain share reached delta would fall short on half of new samples.
    """
    return (counts[:, 0] == counts[:, 1]) | (clopper_pearson(counts, _DATA_RISK)[0] >= delta)


class RealRows:
    """Possible `rows`, whose features do not vary independently as those of the draws do."""

    def __init__(self, game: Game, rows: Tensor) -> None:
        self._players = game.players
        self._decision = decision_of(game)
        # Widening reads a few whole columns at every step.
        self._rows = rows.T.contiguous().T
        self._outcomes = self._decision.references(*game.table_outputs(rows))[:, 0].contiguous()

    def counts(self, ranges: Regions, features: Tensor, outcomes: Tensor) -> Tensor:
        """`[n, 2]` how many rows meet each reason and have its outcome, and how many meet it."""

        def of_block(block: slice) -> Tensor:
            met = ranges[block].hold(self._rows, features[block])
            hits = met & self._decision.agree(self._outcomes, outcomes[block, None])
            return torch.stack([hits.count_nonzero(1), met.count_nonzero(1)], 1).double()

        return in_blocks(of_block, len(features), block_size(len(self._rows)))

    def separating(
        self, ranges: Regions, mask: Tensor, sampler: MonteCarlo, weights: Tensor, delta: float
    ) -> Tensor:
        """`[n, p]` players that tell the hits from the misses among the rows that meet a reason.

        As in FOIL (Quinlan, 1990), the cut with the highest gain is made until the rows that are
        left keep delta. Every cut keeps the explained row.

        Args:
            weights: `[p]` factors on the gains; 0 for a player that may not be used.
        """
        m, d = self._rows.shape
        shuffled = to_device(stream(0, "separating").permutation(m), mask)
        features = torch.arange(d, device=mask.device)
        is_category = mask.new_tensor([one.levels is not None for one in ranges.schema.features])
        mask, weights = self._players.expand(mask), self._players.expand(weights).repeat(2)

        def of_block(block: slice) -> Tensor:
            met = ranges[block].hold(self._rows, mask[block])[:, shuffled]
            places = (~met).byte().argsort(dim=1, stable=True)[:, :_SCORED_ROWS]
            is_left, sample = met.gather(1, places), shuffled[places]
            is_hit = self._decision.agree(self._outcomes[sample], sampler.outcomes[block, None])
            distances = _distances(self._rows[sample], sampler.rows[block, None], is_category)
            distances, order = distances.sort(dim=1, stable=True)
            # A cut keeps the rows up to some distance, so it ends a run of equal ones.
            is_last = distances != torch.cat([distances[:, 1:], distances[:, -1:]], 1)

            def running(flags: Tensor) -> Tensor:
                return flags[..., None].expand_as(order).gather(1, order).cumsum(1).double()

            chosen = torch.zeros_like(mask[block])
            for _ in range(_MOST_CUTS):
                counts = torch.stack([(is_left & is_hit).sum(1), is_left.sum(1)], 1).double()
                hits, kept = running(is_left & is_hit), running(is_left)
                gains = hits * (hits / kept / (counts[:, 0] / counts[:, 1])[:, None, None]).log()
                gain, place = (gains.nan_to_num(0.0) * is_last * weights).round(decimals=9).max(1)
                side = gain.argmax(1, keepdim=True)
                is_cut = (gain.gather(1, side) > 0) & ~keeps_delta(counts, delta)[:, None]
                if not is_cut.any():
                    break
                ranks = order.take_along_dim(side[..., None], 2)[..., 0].argsort(1)
                is_left = is_left & ((ranks <= place.gather(1, side)) | ~is_cut)
                chosen = chosen | (is_cut & (features == side % d))
            return self._players.any(chosen)

        cells = max(m, 4 * min(m, _SCORED_ROWS) * d)
        return in_blocks(of_block, len(mask), block_size(cells))


def _distances(points: Tensor, rows: Tensor, is_category: Tensor) -> Tensor:
    """`[..., 2 d]` how far each value lies above the row's, then below. Unordered ones are far."""
    is_unordered = is_category | points.isnan() | rows.isnan()
    far = torch.zeros_like(points).masked_fill(differs(points, rows), torch.inf)
    sides = [(points - rows).clamp(min=0), (rows - points).clamp(min=0)]
    return torch.cat([torch.where(is_unordered, far, side) for side in sides], -1)


def hold_all(ranges: Regions, marginals: Marginals, proves: bool) -> Tensor:
    """`[rows, features]` whether a range holds all that can be drawn, or a proof's whole domain."""
    is_whole = (ranges.low == -torch.inf) & (ranges.high == torch.inf)
    for j, feature in enumerate(ranges.schema.features):
        if feature.levels is not None:
            is_drawn = marginals.code_shares(j, len(feature.all_levels)) > 0
            is_drawn[: int(marginals.level_counts[j])] |= proves
            is_whole[:, j] = (ranges.codes(j) | ~is_drawn).all(1)
    return is_whole & (ranges.missing | (marginals.missing_share == 0))


def coverage(ranges: Regions, features: Tensor, data: Tensor) -> Tensor:
    """`[rows]` the share of `data` that lies in each row's ranges of its `features`."""

    def share(block: slice) -> Tensor:
        return ranges[block].hold(data, features[block]).sum(1).double() / len(data)

    return in_blocks(share, len(features), block_size(len(data)))


def innermost(ranges: Regions, data: Marginals, rows: Tensor) -> Tensor:
    """`[rows, features, 2]` the least and the greatest value in each range, of data and row."""
    first, stop = _ranks(ranges, data)
    least, greatest = _value_at(data, first), _value_at(data, stop - 1)
    return torch.stack([least.minimum(rows), greatest.maximum(rows)], -1)


def rounded_outward(ranges: Regions, data: Marginals, rows: Tensor, witnesses: Tensor) -> Regions:
    """Short ends for ranges that stop on a value of the data, and so cannot be rounded inward.

    They admit no witness and no further value of the data, so every share stays as it was.
    """
    low, high = ranges.low, ranges.high
    # The other kinds of number are short already.
    is_float64 = [
        one.levels is None and one.datetime is None and not (one.whole or one.float32)
        for one in ranges.schema.features
    ]
    is_span = ranges.missing.new_tensor(is_float64) & (low < high)
    first, stop = _ranks(ranges, data)
    floor, ceiling = _value_at(data, first - 1), _value_at(data, stop)
    floor = torch.where(witnesses < low, floor.maximum(witnesses), floor)
    ceiling = torch.where(witnesses > high, ceiling.minimum(witnesses), ceiling)
    ends = innermost(ranges, data, rows)
    least, greatest = ends[..., 0], ends[..., 1]
    return replace(
        ranges,
        low=torch.where(is_span & (low == least), -_rounded_up(-low, -floor), low),
        high=torch.where(is_span & (high == greatest), _rounded_up(high, ceiling), high),
    )


def _ranks(ranges: Regions, data: Marginals) -> tuple[Tensor, Tensor]:
    """`[features, rows]` where each range begins and stops in the sorted data."""
    first = torch.searchsorted(data.ordered, ranges.low.T.nan_to_num(0.0).contiguous())
    stop = torch.searchsorted(data.ordered, ranges.high.T.nan_to_num(0.0).contiguous(), right=True)
    return first, stop


def _value_at(data: Marginals, ranks: Tensor) -> Tensor:
    """`[rows, features]`, and infinite beyond either end of the data."""
    values = data.ordered.gather(1, ranks.clamp(0, data.count - 1))
    return values.masked_fill(ranks < 0, -torch.inf).masked_fill(ranks == data.count, torch.inf).T


def _rounded_up(values: Tensor, limits: Tensor) -> Tensor:
    """For each value the shortest number from it up to, but short of, its limit."""
    shortest = values
    for decimals in range(_MOST_DECIMALS, -1, -1):
        scale = float(10**decimals)
        units = (values * scale).round()
        units = units + (units / scale < values)
        has_digits = (units.abs() >= 10 ** (_LEAST_DIGITS - 1)) & (units.abs() < 10**_MOST_DIGITS)
        shortest = torch.where(has_digits & (units / scale < limits), units / scale, shortest)
    return shortest
