"""Mixed differences of the model between two sampled rows, and how many samples they need."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, groupby

import torch
from torch import Tensor

from xai_torch.blocks import blocks_of
from xai_torch.core.differences import corners, membership, mixed_difference
from xai_torch.core.game import Game
from xai_torch.data.terms import Term
from xai_torch.distributions.base import PlayerMarginals, Rows, completed
from xai_torch.distributions.draws import stream, to_device

_LEAST_SHARE = 1e-8
# So many rows must carry the variance, which then has a standard error of a seventh at most.
_EFFECTIVE_ROWS, _EFFECTIVE_SHARE = 50, 1 / 20
# Multiples of `samples`. Past the least growth, memory sets the limit.
_LEAST_GROWTH, _MOST_GROWTH, _POOL_GROWTH = 8, 500, 16
_MOST_CELLS, _STACKED_CELLS = 2**22, 2**16


class MaskedOutputs:
    """The game's target on `rows` with a set of players absent, each set evaluated once.

    Args:
        rows, background: `[samples, d]`. Each row has one background sample.
    """

    def __init__(self, game: Game, rows: Tensor, background: Tensor) -> None:
        self._game, self._rows, self._background = game, rows, background
        self._is_used = game.used.tolist()
        self.cache: dict[Term, Tensor] = {}
        self.remember([()])

    def differences(self, terms: Sequence[Term]) -> Tensor:
        """`[terms, samples, outputs]` mixed differences, from the rows toward the background."""
        sets = [corners(term) for term in terms]
        self.remember(chain(*sets))
        differences = []
        # One call serves many terms of one order, as long as their outputs fit a CPU's cache.
        for count, run in groupby(sets, len):
            alike = list(run)
            size = max(1, _STACKED_CELLS // (count * self.cache[()].numel()))
            for block in blocks_of(len(alike), size):
                values = torch.stack([self.cache[absent] for absent in chain(*alike[block])])
                differences.append(mixed_difference([values[i::count] for i in range(count)]))
        return torch.cat(differences)

    def remember(self, sets: Iterable[Term]) -> None:
        new = [absent for absent in dict.fromkeys(sets) if absent not in self.cache]
        if not new:
            return
        used = [tuple(filter(self._is_used.__getitem__, absent)) for absent in new]
        needed = [absent for absent in dict.fromkeys(used) if absent not in self.cache]
        outputs = self.outputs(needed)
        # Clones, so that each set's memory can be freed alone.
        found = self.cache | {absent: outputs[i].clone() for i, absent in enumerate(needed)}
        self.cache.update(zip(new, map(found.__getitem__, used), strict=True))

    def outputs(self, sets: Sequence[Term], samples: Tensor | None = None) -> Tensor:
        """`[sets, samples, outputs]`, on all samples or on each set's own `[sets, samples]`."""
        # The background is masked with the rows, since a mask that is mostly False is faster.
        game, rows, background = self._game, self._rows[:, None], self._background
        absent = to_device(membership(sets, len(game.players)), rows)
        count = len(rows) if samples is None else samples.shape[1]

        def on_all(units: Tensor) -> Tensor:
            inputs = game.masked(background, absent[None, units], rows)
            return game.values(inputs).transpose(0, 1).contiguous()

        def on_some(units: Tensor) -> Tensor:
            assert samples is not None
            chosen = samples[units].flatten()
            masks = absent[units].repeat_interleave(count, 0)
            inputs = game.masked(
                background.index_select(0, chosen), masks, rows.index_select(0, chosen)
            )
            return game.values(inputs).reshape(-1, count, len(game.target.labels))

        return game.map(on_all if samples is None else on_some, len(sets), count)


class Secants:
    """The functional ANOVA's differences, between two independent draws `x` and `z`.

    Their mean square is the variance in all terms that contain a set (Liu and Owen, 2006).

    Attributes:
        factor: How many times a mean square counts that variance, for each player of the set.
        twin: Where `z` is random but unlike `x`, the same secants toward a second draw of it.
        spread: `[samples]` each sample's part in what scores are divided by, which is their mean.
        last_digit: The share of it that an error in each output's last digit would have.
        rounding: A share below this may be rounding error.
    """

    factor = 2
    twin: "Secants | None" = None

    def __init__(self, game: Game, x: Tensor, z: Tensor) -> None:
        self.game, self.x, self.z = game, x, z
        self._contexts = MaskedOutputs(game, x, z), MaskedOutputs(game, z, x)
        self._ends = torch.stack([context.cache[()] for context in self._contexts])
        self.spread = self._spread()
        errors = game.box.outputs.epsilon * self._ends
        self.last_digit = float(self.share(errors.square().sum(-1).mean()))
        self.rounding = max(_LEAST_SHARE, 16 * self.last_digit)

    def __call__(self, terms: Sequence[Term], context: int) -> Tensor:
        """`[terms, samples, outputs]` with the other players at `x` (context 0) or `z` (1)."""
        # From z toward x, each player's difference runs backward.
        scale = (-1) ** context / self.factor**0.5
        scales = self.spread.new_tensor([scale ** len(term) for term in terms])
        return scales[:, None, None] * self._contexts[context].differences(terms)

    def between(self, blocks: Sequence[tuple[Term, Term]], samples: Tensor | None = None) -> Tensor:
        """`[blocks, samples]` shares, whose mean is that of all terms that span a block's two sets.

        Args:
            samples: `[blocks, some]` the samples to use, if not all.
        """
        masked = self._contexts[0]
        masked.remember(players for block in blocks for players in block)
        parts = [masked.cache[players] for a, b in blocks for players in ((), a, b)]
        values = torch.stack(parts).unflatten(0, (-1, 3))
        if samples is not None:
            values = values.take_along_dim(samples[:, None, :, None], 2)
        both = masked.outputs([a + b for a, b in blocks], samples)
        differences = mixed_difference([values[:, 0], values[:, 1], values[:, 2], both])
        return self.share(differences.square().sum(-1) / self.factor**2)

    @property
    def outputs(self) -> Tensor:
        """`[draws, outputs]` on the unmasked rows that are like the data."""
        return self._ends.flatten(0, 1)

    def forget(self, terms: Iterable[Term]) -> None:
        """Free the outputs of sets that no later term will contain."""
        contexts = self._contexts if self.twin is None else self._contexts + self.twin._contexts
        for term in terms:
            for context in contexts:
                context.cache.pop(term, None)

    def share(self, variance: Tensor) -> Tensor:
        total = self.spread.mean()
        return torch.where(total > 0, variance / total, 0.0)

    def _spread(self) -> Tensor:
        # Measured from one output, a constant model has a variance of exactly 0.
        shifted, count = self._ends - self._ends[0, 0], 2 * len(self.x)
        return (shifted - shifted.mean((0, 1))).square().sum(-1).mean(0) * count / (count - 1)


class AnchoredSecants(Secants):
    """The anchored ANOVA's differences, from real rows `x` to draws `z` of the game's distribution.

    Their mean over `z` is the sum of all terms that contain a set. The product of the differences
    toward two independent draws estimates its square without bias.
    """

    factor = 1

    def __init__(self, game: Game, x: Tensor, z: Tensor, second: Tensor | None = None) -> None:
        self.twin = None if second is None else AnchoredSecants(game, x, second)
        super().__init__(game, x, z)

    @property
    def outputs(self) -> Tensor:
        return self._ends[0]

    def _spread(self) -> Tensor:
        origin = self._ends[1, 0]
        present, absent = self._ends[0] - origin, self._ends[1] - origin
        if self.twin is None:
            return (present - absent).square().sum(-1)
        absent = (absent + (self.twin._ends[1] - origin)) / 2
        change = present - absent.mean(0)
        # The second part adds up to 0. It brings the error of that mean into the standard errors.
        return (change.square() - 2 * change.mean(0) * (absent - absent.mean(0))).sum(-1)


def functional_secants(game: Game, seed: int, samples: int) -> Secants:
    """Between two draws of the game's distribution, which must be the product of the data's."""
    x = game.draw(samples, stream(seed, "secants", 0))
    z = game.draw(samples, stream(seed, "secants", 1))
    assert isinstance(x, Tensor) and isinstance(z, Tensor)
    return Secants(game, x, z)


def anchored_secants(game: Game, data: Tensor, seed: int, samples: int) -> Secants:
    """From rows of the data to the user's baseline or distribution."""
    distribution = game.distribution
    assert distribution is not None
    x = Rows(data).draw(samples, stream(seed, "secants", 0))
    random = stream(seed, "secants", 1)
    if distribution.is_constant:
        nobody = x.new_zeros(samples, len(game.players), dtype=torch.bool)
        return AnchoredSecants(game, x, game.masked(x, nobody, game.draw(1, random))[:, 0].double())
    # Were a player's draws to depend on the others, an additive model would show interactions.
    count = max(samples, min(_POOL_GROWTH * samples, _MOST_CELLS // data.shape[1]))
    if distribution.is_conditional:
        rows = Rows(data).draw(count, random)
        present = torch.zeros_like(rows, dtype=torch.bool)
        pool = completed(distribution, game.box.schema, rows, present, int(random.integers(2**63)))
    else:
        pool = torch.as_tensor(game.draw(count, random), device=data.device).double()
    product = PlayerMarginals(pool, game.players)
    return AnchoredSecants(game, x, product.draw(samples, random), product.draw(samples, random))


def sufficient_secants(
    draw: Callable[[int], Secants], samples: int, on_data: Tensor
) -> tuple[Secants, list[str]]:
    """Secants of at least `samples` draws, and of more until the variance rests on enough of them.

    Args:
        draw: Makes the secants of a number of samples.
        on_data: `[n, outputs]` on real rows. They show a rare class that the first draws may miss.

    Returns:
        The secants, and a note if the limit was reached first.
    """
    secants = draw(samples)
    data_kurtosis = _kurtosis(on_data)
    wanted = min(_EFFECTIVE_ROWS, _EFFECTIVE_SHARE * samples)
    cells = secants.x.shape[1] * on_data.shape[1]
    most = min(_MOST_GROWTH * samples, max(_LEAST_GROWTH * samples, _MOST_CELLS // cells))
    while True:
        count, kurtosis = len(secants.x), _kurtosis(secants.outputs)
        # One row in `kurtosis` counts.
        rows_a_sample = len(secants.outputs) // count
        needed = math.ceil(wanted * max(data_kurtosis, kurtosis) / rows_a_sample)
        if data_kurtosis and not kurtosis:
            needed = max(needed, _LEAST_GROWTH * count)
        if needed <= count:
            return secants, []
        if count == most:
            return secants, [_shortfall(secants, kurtosis)]
        # A little more, so that a count near the line is not drawn again and again.
        secants = draw(min(most, needed + needed // 4))


def _kurtosis(outputs: Tensor) -> float:
    """Of `[n, outputs]`: 3 for a bell curve, about `1 / p` for a class of share `p`, 0 if flat."""
    # Measured from one output, a constant model has a variance of exactly 0.
    shifted = outputs - outputs[0]
    squares = (shifted - shifted.mean(0)).square().sum(1)
    return float((squares / squares.mean()).square().mean().nan_to_num(0.0))


def _shortfall(secants: Secants, kurtosis: float) -> str:
    if not kurtosis:
        return (
            f"The model varies on the data, but on none of {len(secants.outputs):,} rows that were "
            "drawn. What it reacts to is too rare among those to be screened."
        )
    return (
        f"The model's variance rests on very few rows, too few even in {len(secants.x):,} samples. "
        "Scores are rough, and terms may be missing. Raise `samples`."
    )
