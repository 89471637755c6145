"""Bounds on the chance that a sum of independent terms lies in a window, by convolution.

Each term is rounded down and up to a grid, and the two sums' distributions enclose the true one.
One even grid over all possible sums is too coarse where terms have long tails, as the squares of
Gaussian naive Bayes do. So a grid covers only the sums from the nearer end up to the limit, and
values that lie far out toward that end get coarser grids of their own.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from xai_torch.blocks import block_size, in_blocks

_GRIDS = (2**11, 2**14, 2**17, 2**19)
# The most grid points of all terms together: in one test, and in the cache of one size of grid.
_GRID_CELLS, _CACHED_CELLS = 2**25, 2**22
# The model's own rounding may move a sum by this share of its terms.
_ROUNDING = 1e-7
# Sums past a grid's end wrap around, damped by this factor. Its root scales up the FFT's noise.
_DAMPING, _DAMPED_ERROR = 1e-10, 1e-9
_LEAST_GAIN = 4
_MOST_HALVINGS = 100
_BAND_RATIO, _LEAST_INNER_MASS = 16, 0.1


class Term(NamedTuple):
    """A term's values in slices: each one's mass, and `[2, slices]` its least and greatest."""

    mass: Tensor
    ends: Tensor

    @property
    def median(self) -> Tensor:
        values, order = self.ends[0].sort()
        return values[(self.mass[order].cumsum(0) < 0.5).sum()]


class _Band:
    """The draws in which no term is below its floor, and some term is below its inner floor.

    Args:
        floors: `[1, terms]`, or `[2, terms]` with the inner floors.
    """

    def __init__(self, terms: Sequence[Term], floors: Tensor) -> None:
        self._terms, self._floors = terms, floors
        pairs = zip(terms, floors[0], strict=True)
        lows = [term.ends[0].where(term.ends[0] >= floor, torch.inf).min() for term, floor in pairs]
        self.least = torch.stack(lows)
        self.spans = torch.stack([term.ends.max() for term in terms]) - self.least
        self._total = float(self.spans.sum()) or 1.0
        self._spectra = {
            size: lru_cache(_CACHED_CELLS // size * (size < _GRIDS[-1]))(self._spectrum)
            for size in _GRIDS
        }

    def room(self, is_free: Tensor, limits: Tensor, kept: Tensor) -> Tensor:
        """`[2, tests]` how far each limit is above the least sum, less and plus its rounding."""
        free = is_free.double()
        room = limits - free @ self.least
        blur = _ROUNDING * (kept + free @ self.least.abs() + room.clamp(min=0).nan_to_num())
        return torch.stack([room - blur, room + blur])

    def at_most(self, size: int, is_free: Tensor, room: Tensor) -> Tensor:
        """`[2, tests]` bounds on the chance of a draw in this band whose sum fits the room."""
        # The first grid is one for all tests, and exact wherever no sum is near the limit.
        if size == _GRIDS[0]:
            return self._on_grid(size, 0, False, is_free, room)
        span = is_free.double() @ self.spans
        is_damped = _LEAST_GAIN * 2 * room[1] < span
        length = torch.where(is_damped, 2 * room[1], span)
        halvings = (self._total / length).log2().floor().clamp(0, _MOST_HALVINGS)
        grids = 2 * halvings.long() + is_damped
        bounds = torch.empty_like(room)
        for grid in grids.unique().tolist():
            tests = (grids == grid).nonzero()[:, 0]
            found = self._on_grid(size, grid // 2, bool(grid % 2), is_free[tests], room[:, tests])
            bounds = bounds.index_copy(1, tests, found)
        return bounds

    def _on_grid(
        self, size: int, halvings: int, is_damped: bool, is_free: Tensor, room: Tensor
    ) -> Tensor:
        # Rounding up adds at most one step a term.
        step = self._total / 2**halvings / (size - len(self._terms) - 2)
        decay = math.log(_DAMPING) / size if is_damped else 0.0
        places = (room / step).floor().clamp(-1, size - 1).long().T + 1

        def of_block(block: slice) -> Tensor:
            free = is_free[block]
            shape = len(free), len(self._floors), 2, size // 2 + 1
            product = room.new_ones(shape, dtype=torch.complex128)
            for i, count in enumerate(free.sum(0).tolist()):
                if count:
                    spectrum = self._spectra[size](i, size, step, decay)
                    is_in = free[:, i, None, None, None]
                    product *= spectrum if count == len(free) else spectrum.where(is_in, 1.0)
            band = product[:, 0] if len(self._floors) == 1 else product[:, 0] - product[:, 1]
            masses = torch.fft.irfft(band, size)
            if is_damped:
                masses *= (-decay * torch.arange(size, device=room.device).double()).exp()
            running = torch.nn.functional.pad(masses.cumsum(-1), (1, 0))
            return running.gather(2, places[block, :, None])[..., 0]

        low, high = in_blocks(of_block, len(is_free), block_size(8 * size * len(self._floors))).T
        return torch.stack([low - _DAMPED_ERROR * is_damped, high + _DAMPED_ERROR * is_damped])

    def _spectrum(self, number: int, size: int, step: float, decay: float) -> Tensor:
        """`[floors, 2, frequencies]` of a term that is rounded up, and down."""
        term = self._terms[number]
        places = (term.ends - self.least[number]) / step
        places = torch.stack([places[1].ceil(), places[0].floor()]).clamp(0, size)
        weights = term.mass * (decay * places).exp() * (places < size)
        weights = weights * (term.ends[0] >= self._floors[:, number, None])[:, None]
        cells = places.clamp(max=size - 1).long().expand_as(weights)
        grid = weights.new_zeros(len(self._floors), 2, size).scatter_add_(2, cells, weights)
        spectrum: Tensor = torch.fft.rfft(grid)
        return spectrum


def _bands(terms: Sequence[Term]) -> list[_Band]:
    """They part all draws by how far the lowest term lies below its median, the farthest first."""
    medians = torch.stack([term.median for term in terms])
    depths = torch.cat([median - term.ends[0] for term, median in zip(terms, medians, strict=True)])
    floors, depth = [torch.full_like(medians, -torch.inf)], depths.max()
    while depth > 0:
        depth = depths.where(depths <= depth / _BAND_RATIO, 0.0).max()
        pairs = zip(terms, medians - depth, strict=True)
        masses = torch.stack([(term.mass * (term.ends[0] >= floor)).sum() for term, floor in pairs])
        if masses.prod() < _LEAST_INNER_MASS or depth == 0:
            break
        floors.append(medians - depth)
    return [_Band(terms, torch.stack(floors[i : i + 2])) for i in range(len(floors))]


class Sums:
    """The sums of any of some independent terms."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._upward = _bands(terms)
        self._downward = _bands([Term(term.mass, -term.ends.flip(0)) for term in terms])
        self._grids = [size for size in _GRIDS if size * len(terms) <= _GRID_CELLS]

    def within(
        self,
        is_free: Tensor,
        window: Tensor,
        kept: Tensor,
        is_open: Callable[[Tensor, Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """`[tests]` lower and upper bounds on the chance of `floor < sum <= top`.

        Args:
            is_free: `[tests, terms]` those in the sum.
            window: `[tests, 2]` its floor and its top.
            kept: `[tests]` the total magnitude of the model's other terms, for their rounding.
            is_open: Which tests need closer bounds than these.
        """
        limits, is_free, kept = window.T.flatten(), is_free.repeat(2, 1), kept.repeat(2)
        bands = [*self._upward, *self._downward]
        upward = [band.room(is_free, limits, kept) for band in self._upward]
        downward = [band.room(is_free, -limits, kept) for band in self._downward]
        is_flipped = _LEAST_GAIN * downward[0][1] < upward[0][1]
        rooms = torch.stack([*upward, *downward])
        is_used = torch.stack([~is_flipped] * len(upward) + [is_flipped] * len(downward))
        # Each band's share of the chance that a sum stays on the nearer side of each limit.
        shares = torch.stack([torch.zeros_like(is_used), is_used & (rooms[:, 1] >= 0)], 1).double()
        is_wanted = torch.ones_like(is_flipped)
        for size in self._grids:
            gaps = shares[:, 1] - shares[:, 0]
            is_refined = is_wanted & (gaps > gaps.amax(0) / _BAND_RATIO)
            for i in is_refined.any(1).nonzero()[:, 0].tolist():
                tests = is_refined[i].nonzero()[:, 0]
                low, high = bands[i].at_most(size, is_free[tests], rooms[i][:, tests])
                before = shares[i][:, tests]
                closer = torch.stack([low.maximum(before[0]), high.minimum(before[1])])
                shares[i].index_copy_(1, tests, closer)
            below = torch.where(is_flipped, 1 - shares.sum(0).flip(0), shares.sum(0))
            floor, top = below.chunk(2, 1)
            low, high = top - floor.flip(0)
            is_wanted = is_open(low, high).repeat(2)
            if not is_wanted.any():
                break
        return low, high
