"""Mixed derivatives on standardised numbers, by central differences or by autograd."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from xai_torch.anova.secants import Secants
from xai_torch.anova.terms import Term
from xai_torch.distributions.draws import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, ModelError
from xai_torch.models.box import BlackBox

_WAY_OUT = 'Use estimator="secant" or "central"'
# By Poincaré's inequality, a smooth term's secant score is at most a few times its derivative score.
_MOST_RATIO = 8


def require_gradients(box: BlackBox) -> None:
    if cause := box.core.why_no_gradients:
        raise InputError(
            f'estimator="autograd" needs gradients, but {box.name} {cause}. {_WAY_OUT}.'
        )


class Derivatives:
    """Each feature of a term is either differentiated, or moved between two ends and scaled.

    A number's ends lie `step` standard deviations to each side, within the data's range. A binary feature's are its
    two values. A category, an id or a column with gaps has no slope, so its ends are the two draws.

    Attributes:
        blind: The terms in which secants found far more than autograd. Secants measure them.
    """

    def __init__(
        self, secants: Secants, marginals: Marginals, step: float, by_autograd: bool
    ) -> None:
        self._secants, x = secants, secants.x
        self.blind: set[Term] = set()
        self._absent: set[Term] = set()
        is_full = marginals.present == marginals.count
        is_binary = is_full & ((marginals.ordered[:, 1:] != marginals.ordered[:, :-1]).sum(1) <= 1)
        is_number = is_full & ~is_binary & ~marginals.seen_only & (marginals.level_counts == 0)
        self._deviation = torch.where(is_full, marginals.ordered.std(1, correction=0), 0.0)
        reach = step * self._deviation
        reach = torch.where(marginals.whole, reach.round().clamp(min=1), reach).masked_fill(
            is_binary, torch.inf
        )
        low, high = (x - reach).maximum(marginals.least), (x + reach).minimum(marginals.greatest)
        has_slope = is_number | is_binary
        self._low, self._high = (
            torch.where(has_slope, low, x),
            torch.where(has_slope, high, secants.z),
        )
        self._factor = torch.where(
            has_slope, torch.where(high > low, self._deviation / (high - low), 0.0), 0.5**0.5
        )
        self._is_smooth = (is_number & by_autograd).tolist()

    def __call__(self, terms: Sequence[Term], context: int) -> Tensor:
        """`[terms, samples, outputs]` with the other features at `x` (context 0) or at `z` (context 1)."""
        alike = defaultdict(list)
        for term in terms:
            alike[len(term), sum(self._is_smooth[j] for j in term)].append(term)
        found: dict[Term, Tensor] = {}
        for (_, smooth), group in alike.items():
            values = self._of_alike(group, smooth, context)
            found |= {term: values[number] for number, term in enumerate(group)}
            if not context:
                self._compare_with_secants(group, values, smooth)
        found |= {term: self._secants([term], context)[0] for term in self.blind & found.keys()}
        return torch.stack([found[term] * (term not in self._absent) for term in terms])

    def _compare_with_secants(self, terms: list[Term], values: Tensor, smooth: int) -> None:
        secants = self._secants
        own, wide = (
            secants.share(part.square().sum(-1).mean(1)).tolist()
            for part in (values, secants(terms, 0))
        )
        for term, score, secant_score in zip(terms, own, wide, strict=True):
            if smooth and secant_score > max(secants.rounding, _MOST_RATIO * score):
                self.blind.add(term)
            elif smooth < len(term) and secant_score <= secants.last_digit:
                # A short step magnifies the model's rounding until it passes for a term.
                self._absent.add(term)

    def _of_alike(self, terms: list[Term], smooth: int, context: int) -> Tensor:
        """Terms of one order, `smooth` of whose features are differentiated."""
        x, others = self._secants.x, self._secants.z if context else self._secants.x
        members = to_device(
            np.array([sorted(term, key=self._is_smooth.__getitem__) for term in terms]), x
        )
        features = torch.arange(x.shape[1], device=x.device)

        def step(units: Tensor) -> Tensor:
            columns = members[units].T[..., None, None] == features
            return self._mixed(torch.where(columns.any(0), x, others), columns, smooth)

        values = self._secants.evaluator.map(step, len(terms), len(x) << smooth)
        if not values.isfinite().all():
            names = [
                self._secants.evaluator.box.schema.names[j]
                for j in terms[int((~values.isfinite()).nonzero()[0, 0])]
            ]
            raise ModelError(
                f"The model's derivative in {' and '.join(names)} is not finite on some rows. {_WAY_OUT}."
            )
        return values

    def _mixed(self, rows: Tensor, columns: Tensor, smooth: int) -> Tensor:
        """Along each of the one-hot `columns [order, terms, 1, d]`; the last `smooth` of them by autograd."""
        if len(columns) == smooth:
            return (
                self._by_autograd(rows, columns * self._deviation)
                if smooth
                else self._outputs(rows)
            )
        high, low = (
            self._mixed(torch.where(columns[0], end, rows), columns[1:], smooth)
            for end in (self._high, self._low)
        )
        return (high - low) * (columns[0, :, 0].double() @ self._factor.T)[..., None]

    def _by_autograd(self, rows: Tensor, directions: Tensor) -> Tensor:
        # Rows do not affect each other, so one forward-mode pass serves all rows, terms and outputs.
        def along(at: Tensor, depth: int) -> Tensor:
            if depth == len(directions):
                return self._secants.response(self._secants.evaluator.traced(at))
            tangent = directions[depth].expand_as(at).clone()
            slope: Tensor = torch.func.jvp(
                lambda moved: along(moved, depth + 1), (at,), (tangent,)
            )[1]
            return slope

        try:
            # With gradients off, SiLU and others take a shortcut that cannot be differentiated again.
            with torch.inference_mode(False), torch.enable_grad():
                return along(rows.clone(), 0).detach()
        except ModelError as error:
            raise ModelError(
                f"Autograd cannot differentiate this model. {_WAY_OUT}. {error}"
            ) from error

    def _outputs(self, rows: Tensor) -> Tensor:
        return self._secants.response(self._secants.evaluator.evaluate(rows))
