"""Penalised least squares for a NIM's tables, with penalties and resolutions read from the fit.

On shuffled rows the functions of `bases` are orthonormal. So conjugate gradients need few steps,
and each coefficient is seen as its true value plus noise of a known size. That gives the prior
variance of each band by empirical Bayes, and no rows are set aside for it. It is host work.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from xai_torch.blocks import blocks_of
from xai_torch.data.terms import Term
from xai_torch.nim.bases import Numbers
from xai_torch.nim.design import Columns, Design

_RESOLUTIONS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_ALL_KNOTS = 2**31
_FIRST_CELLS, _CELLS_A_COEFFICIENT = 256, 24
_MOST_TERM_CELLS, _MOST_CELLS = 2**14, 2**21
_CANDIDATES_AT_ONCE = 32
# A descent ends when two steps together gain less than this share of what is left.
_LEAST_GAIN = 0.03
# A band's prior variance is raised by so many standard errors of its estimate.
_PRIOR_MARGIN = 0.4
_MOST_LEVERAGE = 0.8
# A fit that leaves less than this share of the variance counts as exact.
_EXACT = 1e-6


class Solver:
    """Fits `[rows, outputs]` targets, whose variances add up to 1, by a sum of pure terms.

    Args:
        weights: `[rows]`, with the sum 1.
        real: So many of the rows are real, and the others are shuffled.
        shares: `[rows]` the weights within each of those two parts.

    Attributes:
        constant: `[outputs]`.
        residuals: `[rows, outputs]`.
    """

    def __init__(
        self,
        columns: Columns,
        terms: Sequence[Term],
        targets: Numbers,
        weights: Numbers,
        real: int,
        shares: Numbers,
    ) -> None:
        self._columns, self._targets, self._weights, self._real = columns, targets, weights, real
        self._shuffled_shares = shares[real:]
        # The share of a row's own noise that the fit follows.
        self._leverage = 0.0
        self._use(self._design(dict.fromkeys(terms, _FIRST_CELLS)))
        self.coefficients = np.zeros(len(self.design.bands))
        self.residuals = self._centred(targets)

    @property
    def constant(self) -> Numbers:
        return self._weights @ (self._targets - self.design.times(self.coefficients))

    def descend(self, most_steps: int, least_gain: float = _LEAST_GAIN) -> None:
        """Choose the penalties anew, and go on by preconditioned conjugate gradients."""
        design, penalties = self.design, self._penalties()
        gradient = design.transposed_times(self._weighted(self.residuals))
        gradient -= penalties * self.coefficients
        direction, last_size, last_gain = np.zeros_like(gradient), np.inf, np.inf
        for _ in range(most_steps):
            scaled = design.damped(gradient, self._damping) / (1 + penalties)
            preconditioned = design.damped(scaled, self._damping)
            size = float(gradient @ preconditioned)
            if not size > 0:
                break
            direction = preconditioned + size / last_size * direction
            change = self._centred(design.times(direction))
            weighted = self._weighted(change)
            length = size / float(np.vdot(weighted, change) + penalties @ direction**2)
            self.coefficients += length * direction
            self.residuals -= length * change
            loss = float(np.vdot(self._weighted(self.residuals), self.residuals))
            gain = length * size
            if gain + last_gain < least_gain * max(loss, _EXACT):
                break
            gradient -= length * (design.transposed_times(weighted) + penalties * direction)
            last_size, last_gain = size, gain

    def refine(self) -> None:
        """Give each term as many cells as its variance can fill."""
        earlier, squares = self.design, self.coefficients**2
        variances = np.array([squares[span].sum() for span in earlier.spans.values()])
        # If coefficients fall as 1/k, so many of them stand above the noise.
        counts = np.sqrt(variances / earlier.outputs / self._noise())
        cells = np.minimum(_CELLS_A_COEFFICIENT * counts, _MOST_TERM_CELLS)
        cells *= min(1, _MOST_CELLS / earlier.outputs / max(cells.sum(), 1))
        self._use(self._design(dict(zip(earlier.axes, cells.clip(_FIRST_CELLS), strict=True))))
        self.coefficients = self.design.carried_over(earlier, self.coefficients)
        self.residuals = self._centred(self._targets - self.design.times(self.coefficients))

    def missed_share(self) -> float:
        """Of the variance on the shuffled rows that were fitted. New rows would show more."""
        missed = self._shuffled_variance(self.residuals)
        whole = self._shuffled_variance(self._targets)
        return float(missed / whole) if whole else 0.0

    def missed_shares(self, candidates: Sequence[Term]) -> dict[Term, float]:
        """What further terms would explain of that variance, less three standard errors."""
        small = [term for term in candidates if self._cells(term, 4) <= _MOST_TERM_CELLS]
        whole, shares = self._shuffled_variance(self._targets), {}
        for block in blocks_of(len(small), _CANDIDATES_AT_ONCE) if small else ():
            design = self._design(dict.fromkeys(small[block], _FIRST_CELLS))
            coefficients, noise = self._missed_coefficients(design)
            for term, span in design.spans.items():
                count = span.stop - span.start
                by_chance = (count + 3 * math.sqrt(2 * count)) * noise
                shares[term] = float((np.square(coefficients[span]).sum() - by_chance) / whole)
        return shares

    def _use(self, design: Design) -> None:
        self.design, self._damping = design, design.damping(self._weights)

    def _design(self, cells: Mapping[Term, float]) -> Design:
        resolutions = {term: self._resolution(term, most) for term, most in cells.items()}
        return Design(self._columns, resolutions, self._targets.shape[1])

    def _resolution(self, term: Term, most_cells: float) -> int:
        if len(term) == 1:
            return _ALL_KNOTS
        fitting = [one for one in _RESOLUTIONS if self._cells(term, one) <= most_cells]
        return max(fitting, default=_RESOLUTIONS[0])

    def _cells(self, term: Term, resolution: int) -> int:
        return math.prod(self._columns.knot_count(feature, resolution) for feature in term)

    def _noise(self) -> float:
        """The variance of a coefficient's estimate, from residuals as if each row were left out."""
        squares = np.square(self._weighted(self.residuals)).sum() / (1 - self._leverage) ** 2
        least = _EXACT * (self._weights @ self._weights)
        return float(max(squares, least) / self.design.outputs)

    def _missed_coefficients(self, design: Design) -> tuple[Numbers, float]:
        """Those of the residuals on shuffled rows, and the variance of their noise."""
        residuals, shares = self.residuals[self._real :], self._shuffled_shares
        scaled = (residuals - shares @ residuals) * shares[:, None] / (1 - self._leverage)
        noise = np.square(scaled).sum() / design.outputs
        return design.transposed_times(scaled, self._real), float(noise)

    def _shuffled_variance(self, values: Numbers) -> float:
        values, shares = values[self._real :], self._shuffled_shares
        return float(shares @ np.square(values - shares @ values).sum(1))

    def _penalties(self) -> Numbers:
        """For each coefficient, the noise over the prior variance of its band."""
        bands, noise = self.design.bands, self._noise()
        sizes = np.maximum(np.bincount(bands), 1)
        missed, missed_noise = self._missed_coefficients(self.design)
        on_shuffled = np.bincount(bands, (self.coefficients + missed) ** 2) / sizes - missed_noise
        # Real rows can need more. Shrinking leaves `prior² / (prior + noise)` of a prior variance.
        shrunk = np.bincount(bands, self.coefficients**2) / sizes
        in_use = (shrunk + np.sqrt(shrunk**2 + 4 * shrunk * noise)) / 2
        ratios = np.maximum(on_shuffled, in_use) / noise + _PRIOR_MARGIN * np.sqrt(2 / sizes)
        freedom = (sizes * ratios / (1 + ratios)).sum() / self.design.outputs
        self._leverage = min(freedom * (self._weights @ self._weights), _MOST_LEVERAGE)
        return np.asarray(1 / ratios[bands])

    def _weighted(self, values: Numbers) -> Numbers:
        return self._weights[:, None] * values

    def _centred(self, values: Numbers) -> Numbers:
        """The constant has no penalty, so it is solved for by taking out the mean."""
        return values - self._weights @ values
