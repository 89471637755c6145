"""Mixed differences of the model between two sampled rows."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from xai_torch.anova.response import Response
from xai_torch.anova.terms import Term, subsets
from xai_torch.core.game import Game
from xai_torch.distributions.draws import to_device

_LEAST_SHARE = 1e-8


class _Hybrids:
    """Outputs on `rows` with a set of features taken from `donors`, each set evaluated once."""

    def __init__(self, evaluator: Game, response: Response, rows: Tensor, donors: Tensor) -> None:
        self._evaluator, self._response, self._rows, self._donors = (
            evaluator,
            response,
            rows,
            donors,
        )
        self.cache: dict[Term, Tensor] = {}
        self.remember([()])

    def differences(self, terms: Sequence[Term]) -> Tensor:
        """`[terms, samples, outputs]` alternating sums over each term's hybrids, divided by 2^(order / 2)."""
        self.remember(part for term in terms for part in subsets(term))
        return torch.stack([self._difference(term, ()) / 2 ** (len(term) / 2) for term in terms])

    def remember(self, sets: Iterable[Term]) -> None:
        if not (
            new := [features for features in dict.fromkeys(sets) if features not in self.cache]
        ):
            return
        used = self._evaluator.box.core.used_features
        same = {
            features: features if used is None else tuple(filter(used.__contains__, features))
            for features in new
        }
        needed = [
            features for features in dict.fromkeys(same.values()) if features not in self.cache
        ]
        outputs = self.outputs(needed)
        found = self.cache | {
            features: outputs[number].clone() for number, features in enumerate(needed)
        }
        self.cache |= {features: found[own] for features, own in same.items()}

    def outputs(self, sets: Sequence[Term], samples: Tensor | None = None) -> Tensor:
        """`[sets, samples, outputs]`, on all samples or on each set's own `[sets, samples]`."""
        swaps = np.zeros((len(sets), self._rows.shape[1]), bool)
        for number, features in enumerate(sets):
            swaps[number, list(features)] = True
        masks = to_device(swaps, self._rows)

        def step(units: Tensor) -> Tensor:
            chosen = slice(None) if samples is None else samples[units]
            mixed = torch.where(masks[units, None], self._donors[chosen], self._rows[chosen])
            return self._response(self._evaluator.evaluate(mixed))

        return self._evaluator.map(
            step, len(sets), len(self._rows) if samples is None else samples.shape[1]
        )

    def _difference(self, term: Term, swapped: Term) -> Tensor:
        # Nested differences are exactly 0 for a feature that the model ignores.
        if not term:
            return self.cache[swapped]
        return self._difference(term[1:], (*swapped, term[0])) - self._difference(term[1:], swapped)


class Secants:
    """The model on two independent draws `x` and `z` of `[samples, d]`, and on their hybrids.

    Attributes:
        spread: `[samples]` each sample's part in the model's variance, which is their mean.
        last_digit: The share of it that an error in each output's last digit would have.
        rounding: A share below this may be rounding error.
    """

    def __init__(self, evaluator: Game, response: Response, x: Tensor, z: Tensor) -> None:
        self.evaluator, self.response, self.x, self.z = evaluator, response, x, z
        self._contexts = _Hybrids(evaluator, response, x, z), _Hybrids(evaluator, response, z, x)
        outputs = torch.stack([context.cache[()] for context in self._contexts])
        # Measured from one output, a constant model has a variance of exactly 0.
        shifted, count = outputs - outputs[0, 0], 2 * len(x)
        self.spread = (
            (shifted - shifted.mean((0, 1))).square().sum(-1).mean(0) * count / (count - 1)
        )
        self.last_digit = float(
            self.share((evaluator.box.outputs.epsilon * outputs).square().sum(-1).mean())
        )
        self.rounding = max(_LEAST_SHARE, 16 * self.last_digit)

    def __call__(self, terms: Sequence[Term], context: int) -> Tensor:
        """`[terms, samples, outputs]` with the other features at `x` (context 0) or at `z` (context 1)."""
        # From z toward x, each feature's difference runs backward.
        signs = self.spread.new_tensor([(-1) ** (context * len(term)) for term in terms])
        return signs[:, None, None] * self._contexts[context].differences(terms)

    def between(self, blocks: Sequence[tuple[Term, Term]], samples: Tensor | None = None) -> Tensor:
        """`[blocks, samples]` shares, whose mean is that of all terms with features in both of a block's groups.

        Args:
            samples: `[blocks, some]` the samples to use, if not all.
        """
        hybrids = self._contexts[0]
        hybrids.remember(group for block in blocks for group in block)
        first, second = (
            torch.stack([hybrids.cache[block[side]] for block in blocks]) for side in (0, 1)
        )
        additive = first + (second - hybrids.cache[()])
        if samples is not None:
            additive = additive.gather(1, samples[..., None].expand(-1, -1, additive.shape[2]))
        return self.share(
            (hybrids.outputs([a + b for a, b in blocks], samples) - additive).square().sum(-1) / 4
        )

    @property
    def outputs(self) -> Tensor:
        """`[samples, outputs]` on `x`."""
        return self._contexts[0].cache[()]

    @property
    def both_outputs(self) -> Tensor:
        """`[2 samples, outputs]` on `x` and `z`."""
        return torch.cat([context.cache[()] for context in self._contexts])

    def forget(self, terms: Iterable[Term]) -> None:
        """Free the hybrids of sets that no later term will contain."""
        for term in terms:
            for context in self._contexts:
                context.cache.pop(term, None)

    def share(self, variance: Tensor) -> Tensor:
        total = self.spread.mean()
        return torch.where(total > 0, variance / total, 0.0)
