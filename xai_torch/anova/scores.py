"""The two scores of a term, from mixed differences or from mixed derivatives."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from xai_torch.anova.secants import Secants
from xai_torch.core.differences import mixed_difference
from xai_torch.data.terms import Term, named
from xai_torch.distributions.draws import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, ModelError
from xai_torch.models.box import BlackBox

_SCORED_CELLS = 2**20
_WAY_OUT = 'Use estimator="secant" or "central"'
# By Poincaré's inequality, a smooth term's secant score is at most a few times its derivative's.
_MOST_RATIO = 8

Differences = Callable[[Sequence[Term], int], Tensor]


def require_gradients(box: BlackBox) -> None:
    cause = box.core.why_no_gradients
    if cause:
        raise InputError(
            f'estimator="autograd" needs gradients, but {box.name} {cause}. {_WAY_OUT}.'
        )


class Derivatives:
    """Mixed derivatives on standardised numbers, by central differences or by autograd.

    Each player of a term is either differentiated, or moved between two ends and scaled. A number's
    ends lie `step` standard deviations to each side, within the data's range. A binary feature's
    are its two values. A category, an id, a group or a column with missing values has no slope, so
    its ends are the two draws.

    Attributes:
        blind: The terms in which secants found far more than autograd. Secants measure them.
    """

    def __init__(
        self, secants: Secants, marginals: Marginals, step: float, by_autograd: bool
    ) -> None:
        self._secants, self._game = secants, secants.game
        self.blind: set[Term] = set()
        self._vanishing: set[Term] = set()
        x, players, ordered = secants.x, self._game.players, marginals.ordered
        is_alone = to_device(np.bincount(players.ids)[players.ids] == 1, x)
        is_full = is_alone & (marginals.present == marginals.count)
        is_binary = is_full & ((ordered[:, 1:] != ordered[:, :-1]).sum(1) <= 1)
        is_number = is_full & ~is_binary & ~marginals.seen_only & (marginals.level_counts == 0)
        self._deviation = torch.where(is_full, ordered.std(1, correction=0), 0.0)
        reach = step * self._deviation
        reach = torch.where(marginals.whole, reach.round().clamp(min=1), reach)
        reach = reach.masked_fill(is_binary, torch.inf)
        low, high = (x - reach).maximum(marginals.least), (x + reach).minimum(marginals.greatest)
        has_slope = is_number | is_binary
        self._ends = torch.where(has_slope, low, x), torch.where(has_slope, high, secants.z)
        inverse_step = torch.where(high > low, self._deviation / (high - low), 0.0)
        first = [features[0] for features in players.features]
        self._scales = torch.where(has_slope, inverse_step, 0.5**0.5).T[first]
        self._is_smooth = (is_number & by_autograd)[first].tolist()

    def __call__(self, terms: Sequence[Term], context: int) -> Tensor:
        """`[terms, samples, outputs]` with the other players at `x` (context 0) or `z` (1)."""
        alike = defaultdict(list)
        for term in terms:
            alike[len(term), sum(self._is_smooth[j] for j in term)].append(term)
        found: dict[Term, Tensor] = {}
        for (_, smooth), batch in alike.items():
            values = self._of_alike(batch, smooth, context)
            found |= {term: values[number] for number, term in enumerate(batch)}
            if not context:
                self._compare_with_secants(batch, values, smooth)
        for term in self.blind & found.keys():
            found[term] = self._secants([term], context)[0]
        for term in self._vanishing & found.keys():
            found[term] = torch.zeros_like(found[term])
        return torch.stack([found[term] for term in terms])

    def _compare_with_secants(self, terms: list[Term], values: Tensor, smooth: int) -> None:
        secants = self._secants
        scores = secants.share(values.square().sum(-1).mean(1)).tolist()
        secant_scores = secants.share(secants(terms, 0).square().sum(-1).mean(1)).tolist()
        for term, score, secant_score in zip(terms, scores, secant_scores, strict=True):
            if smooth and secant_score > max(secants.rounding, _MOST_RATIO * score):
                self.blind.add(term)
            elif smooth < len(term) and secant_score <= secants.last_digit:
                # A short step magnifies the model's rounding until it passes for a term.
                self._vanishing.add(term)

    def _of_alike(self, terms: list[Term], smooth: int, context: int) -> Tensor:
        """Terms of one order, `smooth` of whose players are differentiated."""
        game, x = self._game, self._secants.x
        others = self._secants.z if context else x
        smooth_last = [sorted(term, key=self._is_smooth.__getitem__) for term in terms]
        members = to_device(np.array(smooth_last), x)
        stepped = members.shape[1] - smooth
        players = torch.arange(len(game.players), device=x.device)

        def step(units: Tensor) -> Tensor:
            masks = members[units].T[:, None, :, None] == players
            inputs = game.masked(x, masks.any(0), others[:, None])
            values = self._at_corners(inputs, masks[:stepped], masks[stepped:])
            differences = mixed_difference(values).transpose(0, 1)
            scales: Tensor = self._scales[members[units, :stepped]].prod(1)
            return differences * scales[..., None]

        values = game.map(step, len(terms), len(x) << smooth)
        if not values.isfinite().all():
            term = terms[int((~values.isfinite()).nonzero()[0, 0])]
            names = " and ".join(named(term, game.players.names))
            raise ModelError(
                f"The model's derivative in {names} is not finite on some rows. {_WAY_OUT}."
            )
        return values

    def _at_corners(self, inputs: Tensor, stepped: Tensor, smooth: Tensor) -> list[Tensor]:
        """`[samples, terms, outputs]` with each stepped player at either end, in binary order.

        Args:
            stepped, smooth: `[some, 1, terms, p]` one-hot masks. Autograd follows the second.
        """
        game = self._game
        if len(stepped):
            values = []
            for end in self._ends:
                moved = game.masked(end, stepped[0], inputs)
                values += self._at_corners(moved, stepped[1:], smooth)
            return values
        if len(smooth):
            return [self._by_autograd(inputs, game.players.expand(smooth) * self._deviation)]
        return [game.values(inputs)]

    def _by_autograd(self, inputs: Tensor, directions: Tensor) -> Tensor:
        # Rows do not affect each other, so one forward-mode pass serves all rows and terms.
        def along(at: Tensor, depth: int) -> Tensor:
            if depth == len(directions):
                return self._game.target.vector(self._game.traced(at))
            tangent = directions[depth].to(at.dtype).expand_as(at).clone()
            deeper = partial(along, depth=depth + 1)
            slope: Tensor = torch.func.jvp(deeper, (at,), (tangent,))[1]
            return slope

        try:
            # With gradients off, SiLU and others take a shortcut that has no second derivative.
            with torch.inference_mode(False), torch.enable_grad():
                return along(inputs.clone(), 0).detach()
        except ModelError as error:
            raise ModelError(
                f"Autograd cannot differentiate this model. {_WAY_OUT}. {error}"
            ) from error


class Scores:
    """Each is divided by the secants' mean `spread`, and comes as `[terms, 2]` with its error."""

    def __init__(self, secants: Secants, derivatives: Derivatives | None = None) -> None:
        self.secants = secants
        self._differences: Differences = derivatives or secants
        self.blind = set() if derivatives is None else derivatives.blind

    def total(self, terms: Sequence[Term]) -> Tensor:
        """`E[(D f)²]`: 0 exactly when no term of the model contains this one."""
        return self._mean_square(lambda differences, block: differences(block, 0), terms)

    def higher_order(self, terms: Sequence[Term]) -> Tensor:
        """`E Var(D f | the term's players)`: 0 exactly when no term strictly contains this one."""

        def change(differences: Differences, block: Sequence[Term]) -> Tensor:
            return (differences(block, 0) - differences(block, 1)) / math.sqrt(self.secants.factor)

        return self._mean_square(change, terms)

    def _mean_square(
        self, values_of: Callable[[Differences, Sequence[Term]], Tensor], terms: Sequence[Term]
    ) -> Tensor:
        secants, samples = self.secants, len(self.secants.spread)
        size = max(1, _SCORED_CELLS // (samples * len(secants.game.target.labels)))
        scores = secants.spread.new_empty(len(terms), 2)
        for start in range(0, len(terms), size):
            block = terms[start : start + size]
            values = values_of(self._differences, block)
            again = values if secants.twin is None else values_of(secants.twin, block)
            squares = (values * again).sum(-1)
            score = secants.share(squares.mean(1)).clamp(min=0)
            # The delta method, as the denominator is an estimate too.
            error = secants.share((squares - score[:, None] * secants.spread).std(1)) / samples**0.5
            scores[start : start + size] = torch.stack([score, error], 1)
        return scores
