"""The precision of an additive model with one sum, bracketed by convolving its terms on a grid."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from xai_torch.abductive.judges import DECIMALS, Judge, Test, bar
from xai_torch.abductive.ranges import after, before, code_shares
from xai_torch.distributions.marginals import Marginals
from xai_torch.models.additive import Additive
from xai_torch.verification.goal import Goal

# The bracket widens with the features, and past these sampling is the closer bound.
MAX_FEATURES = 128
_GRIDS = (2**11, 2**14, 2**17)
_GRID_CELLS = 2**22
_SLICES = 4096
_CLOSE_ENOUGH = 1e-3


@dataclass(frozen=True)
class _Term:
    """A feature's values in slices: each one's mass, and the least and greatest term in it as `[2, slices]`."""

    mass: Tensor
    ends: Tensor


class Convolution:
    """Each term is rounded down and up to a grid. The two sums' distributions enclose the true one."""

    def __init__(self, model: Additive, distribution: Marginals, goal: Goal) -> None:
        self._model, self._goal = model, goal
        self._column = goal.output if goal.tolerance is not None else 0
        self._terms = [self._sliced(j, distribution) for j in model.features]
        self._least = torch.stack([term.ends.min() for term in self._terms])
        self._spans = torch.stack([term.ends.max() for term in self._terms]) - self._least
        finest = 2 ** int(math.log2(_GRID_CELLS / len(self._terms)))
        self._grids = sorted({min(size, finest) for size in _GRIDS})
        self._spectra: dict[int, Tensor] = {}

    def judge(self, rows: Tensor, outcomes: Tensor, delta: float | None) -> Judge:
        """With no `delta` to compare with, the bracket is narrowed to 0.001 or as far as it goes."""
        own = torch.stack([self._term(j, rows[:, j]) for j in self._model.features], 1)
        window = torch.stack(self._goal.window(outcomes, self._model.link), 1).to(rows.device)
        return partial(self._bounds, own, window - self._model.bias[self._column], delta)

    def _bounds(
        self, own: Tensor, window: Tensor, delta: float | None, test: Test
    ) -> tuple[Tensor, Tensor]:
        is_free, own = ~test.masks[:, self._model.features], own[test.rows]
        room = window[test.rows] - torch.where(is_free, self._least, own).sum(1, keepdim=True)
        # The model's own rounding may decide a sum that lies this near a limit.
        blur = 1e-7 * torch.where(is_free, self._least.abs() + self._spans, own.abs()).sum(1)
        is_open = is_free.any(1)
        low, high = (~is_open).double(), own.new_ones(len(own))
        for size in self._grids:
            chosen, step = is_open.nonzero()[:, 0], max(1, _GRID_CELLS // 8 // size)
            for block in (chosen[start : start + step] for start in range(0, len(chosen), step)):
                bounds = self._on_grid(size, is_free[block], room[block], blur[block])
                low, high = (
                    low.index_copy(0, block, bounds[0]),
                    high.index_copy(0, block, bounds[1]),
                )
            is_open = (
                high - low > _CLOSE_ENOUGH
                if delta is None
                else (low < bar(delta)) & (high >= bar(delta))
            )
        return low, high

    def _on_grid(
        self, size: int, is_free: Tensor, room: Tensor, blur: Tensor
    ) -> tuple[Tensor, Tensor]:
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
        return low.round(decimals=DECIMALS - 1).clamp(0, 1), high.round(
            decimals=DECIMALS - 1
        ).clamp(0, 1)

    def _spectrum(self, number: int, step: float, size: int) -> Tensor:
        term = self._terms[number]
        places = (term.ends - self._least[number]) / step
        places = torch.stack([places[0].floor(), places[1].ceil()]).long()
        spectrum: Tensor = torch.fft.rfft(
            term.mass.new_zeros(2, size).scatter_add(1, places, term.mass.expand(2, -1))
        )
        return spectrum

    def _term(self, feature: int, values: Tensor) -> Tensor:
        return self._model.term(feature, values)[:, self._column]

    def _sliced(self, j: int, distribution: Marginals) -> _Term:
        gap = distribution.missing_share[j, None]
        if count := len(distribution.schema.features[j].all_levels):
            mass = code_shares(distribution, j, count)
            values = torch.arange(count, device=mass.device).double().expand(3, -1)
        else:
            edges = self._edges(j, distribution)
            mass = distribution.share_between(j, edges[:-1], edges[1:])
            values = torch.stack(
                [after(edges[:-1]), after(edges[:-1]) / 2 + edges[1:] / 2, edges[1:]]
            )
        mass, values = (
            torch.cat([mass, gap]),
            torch.cat([values, gap.new_full((3, 1), torch.nan)], 1),
        )
        kept = (mass > 0).nonzero()[:, 0]
        terms = self._term(j, values[:, kept].flatten()).reshape(3, -1)
        # Between three points, a parabola leaves them by at most this.
        bend = (terms[0] - 2 * terms[1] + terms[2]).abs() / 8
        return _Term(mass[kept], torch.stack([terms.amin(0) - bend, terms.amax(0) + bend]))

    def _edges(self, j: int, distribution: Marginals) -> Tensor:
        """They give each common value a slice of its own, and leave no kink inside one."""
        shares = torch.linspace(
            0, 1, _SLICES + 1, dtype=torch.float64, device=distribution.ordered.device
        )
        common = distribution.number_at(
            j, shares * (1 - distribution.missing_share[j]) * (1 - 1e-15)
        ).nan_to_num(0.0)
        least, greatest = (
            common.min().fmin(distribution.least[j]),
            common.max().fmax(distribution.greatest[j]),
        )
        distinct = distribution.distinct(j)
        atoms = torch.cat([common, distinct if len(distinct) <= _SLICES else distinct[[0, -1]]])
        kinks = shares.new_tensor(sorted(self._model.kinks[j])).clamp(least, greatest)
        edges: Tensor = torch.cat(
            [atoms, before(atoms), least + shares * (greatest - least), kinks]
        ).unique()
        return edges
