"""Bounds on the precision of an additive model with one sum, by convolving its terms on a grid."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from xai_torch.abductive.oracles import DECIMALS, Candidates, Oracle, threshold
from xai_torch.core.game import Game
from xai_torch.data.feature_box import above, below
from xai_torch.distributions.marginals import Marginals
from xai_torch.models.dense import Additive
from xai_torch.verification.decision import decision_of

# The bounds part with each term, and past these sampling gives closer ones.
MAX_TERMS = 128
_GRIDS = (2**11, 2**14, 2**17)
_GRID_CELLS = 2**22
_SLICES = 4096
_CLOSE_ENOUGH = 1e-3


class _Term(NamedTuple):
    """A term's values in slices: each one's mass, and `[2, slices]` its least and greatest."""

    mass: Tensor
    ends: Tensor


class Convolution:
    """Each term is rounded down and up to a grid. The sums' distributions enclose the true one.

    Args:
        groups: The features of each independent term. Several come from one of the `data`'s rows.
    """

    def __init__(
        self,
        game: Game,
        model: Additive,
        groups: list[list[int]],
        marginals: Marginals,
        data: Tensor,
    ) -> None:
        self._model = model
        self._decision = decision_of(game)
        self._groups = groups
        self._players = [int(game.players.ids[group[0]]) for group in groups]
        self._terms = [
            self._sliced(group[0], marginals) if len(group) == 1 else self._counted(group, data)
            for group in groups
        ]
        self._least = torch.stack([term.ends.min() for term in self._terms])
        self._spans = torch.stack([term.ends.max() for term in self._terms]) - self._least
        finest = 2 ** int(math.log2(_GRID_CELLS / len(self._terms)))
        self._grids = sorted({min(size, finest) for size in _GRIDS})
        self._spectra: dict[int, Tensor] = {}

    def oracle(self, rows: Tensor, outcomes: Tensor, delta: float | None) -> Oracle:
        """With no `delta` to compare with, the bounds come within 0.001 or as near as they can."""
        terms = torch.stack([self._sum(group, rows) for group in self._groups], 1)
        window = torch.stack(self._decision.window(outcomes, self._model.link), 1).to(rows.device)
        return partial(self._bounds, terms, window - self._model.bias[self._decision.column], delta)

    def _bounds(
        self, terms: Tensor, window: Tensor, delta: float | None, candidates: Candidates
    ) -> tuple[Tensor, Tensor]:
        is_free = ~candidates.masks[:, self._players]
        terms = terms[candidates.rows]
        least_sums = torch.where(is_free, self._least, terms).sum(1, keepdim=True)
        room = window[candidates.rows] - least_sums
        # The model's own rounding may decide a sum that lies this near a limit.
        blur = 1e-7 * torch.where(is_free, self._least.abs() + self._spans, terms.abs()).sum(1)
        is_open = is_free.any(1)
        low, high = (~is_open).double(), terms.new_ones(len(terms))
        for size in self._grids:
            chosen = is_open.nonzero()[:, 0]
            step = max(1, _GRID_CELLS // 8 // size)
            for start in range(0, len(chosen), step):
                block = chosen[start : start + step]
                bounds = self._on_grid(size, is_free[block], room[block], blur[block])
                low, high = (
                    low.index_copy(0, block, bounds[0]),
                    high.index_copy(0, block, bounds[1]),
                )
            if delta is None:
                is_open = high - low > _CLOSE_ENOUGH
            else:
                is_open = (low < threshold(delta)) & (high >= threshold(delta))
        return low, high

    def _on_grid(self, size: int, is_free: Tensor, room: Tensor, blur: Tensor) -> Tensor:
        # Rounding up adds at most one step a term, so the sum never wraps around.
        step = float(self._spans.sum()) / (size - len(self._terms) - 2) or 1.0
        if size not in self._spectra:
            self._spectra[size] = torch.stack(
                [self._spectrum(i, step, size) for i in range(len(self._terms))]
            )
        spectra = self._spectra[size]
        product = spectra.new_ones(len(is_free), *spectra.shape[1:])
        for i in is_free.any(0).nonzero()[:, 0].tolist():
            product = product * torch.where(is_free[:, i, None, None], spectra[i], 1.0)
        running = torch.nn.functional.pad(torch.fft.irfft(product, size).cumsum(-1), (1, 0))

        def at_most(limit: Tensor, rounded_up: bool) -> Tensor:
            places = (limit / step).floor().clamp(-1, size - 1).long() + 1
            return running[:, int(rounded_up)].gather(1, places[:, None])[:, 0]

        low = at_most(room[:, 1] - blur, True) - at_most(room[:, 0] + blur, False)
        high = at_most(room[:, 1] + blur, False) - at_most(room[:, 0] - blur, True)
        return torch.stack([low, high]).round(decimals=DECIMALS - 1).clamp(0, 1)

    def _spectrum(self, number: int, step: float, size: int) -> Tensor:
        term = self._terms[number]
        places = (term.ends - self._least[number]) / step
        places = torch.stack([places[0].floor(), places[1].ceil()]).long()
        spectrum: Tensor = torch.fft.rfft(
            term.mass.new_zeros(2, size).scatter_add(1, places, term.mass.expand(2, -1))
        )
        return spectrum

    def _term(self, feature: int, values: Tensor) -> Tensor:
        return self._model.term(feature, values)[:, self._decision.column]

    def _sum(self, group: list[int], rows: Tensor) -> Tensor:
        return torch.stack([self._term(j, rows[:, j]) for j in group]).sum(0)

    def _counted(self, group: list[int], data: Tensor) -> _Term:
        sums, counts = self._sum(group, data).unique(return_counts=True)
        return _Term(counts.double() / len(data), sums.expand(2, -1))

    def _sliced(self, j: int, marginals: Marginals) -> _Term:
        if count := len(marginals.schema.features[j].all_levels):
            mass = marginals.code_shares(j, count)
            values = torch.arange(count, device=mass.device).double().expand(3, -1)
        else:
            edges = self._edges(j, marginals)
            low, high = above(edges[:-1]), edges[1:]
            mass = marginals.share_between(j, low, high)
            values = torch.stack([low, low / 2 + high / 2, high])
        mass = torch.cat([mass, marginals.missing_share[j, None]])
        values = torch.cat([values, values.new_full((3, 1), torch.nan)], 1)
        kept = (mass > 0).nonzero()[:, 0]
        terms = self._term(j, values[:, kept].flatten()).reshape(3, -1)
        # Between three points, a parabola leaves them by at most this.
        bend = (terms[0] - 2 * terms[1] + terms[2]).abs() / 8
        return _Term(mass[kept], torch.stack([terms.amin(0) - bend, terms.amax(0) + bend]))

    def _edges(self, j: int, marginals: Marginals) -> Tensor:
        """They give each common value a slice of its own, and leave no kink inside one."""
        shares = torch.linspace(
            0, 1, _SLICES + 1, dtype=torch.float64, device=marginals.ordered.device
        )
        levels = shares * (1 - marginals.missing_share[j]) * (1 - 1e-15)
        common = marginals.number_at(j, levels).nan_to_num(0.0)
        least = common.min().fmin(marginals.least[j])
        greatest = common.max().fmax(marginals.greatest[j])
        distinct = marginals.distinct(j)
        atoms = torch.cat([common, distinct if len(distinct) <= _SLICES else distinct[[0, -1]]])
        kinks = shares.new_tensor(sorted(self._model.kinks[j])).clamp(least, greatest)
        even = least + shares * (greatest - least)
        edges: Tensor = torch.cat([atoms, below(atoms), even, kinks]).unique()
        return edges
