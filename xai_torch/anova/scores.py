"""The two scores of a term, from mixed differences between sampled rows or mixed derivatives."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor

from xai_torch.anova.first_layer import FirstLayer
from xai_torch.blocks import BLOCK_CELLS, CACHED_CELLS, block_size, blocks_of, in_blocks
from xai_torch.core.differences import corners, membership, mixed_difference
from xai_torch.core.game import Game
from xai_torch.data.terms import Term, named
from xai_torch.devices import is_host, to_device
from xai_torch.distributions.base import PlayerMarginals, Rows, completed
from xai_torch.distributions.draws import stream
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, ModelError
from xai_torch.models.box import BlackBox
from xai_torch.models.dense import Dense
from xai_torch.models.modes import unfused_kernels
from xai_torch.narrowing import narrowed

_LEAST_SHARE = 1e-8
# So many rows must carry the variance, which then has a standard error of a seventh at most.
_EFFECTIVE_ROWS, _EFFECTIVE_SHARE = 50, 1 / 20
# Multiples of `samples`. Past the least growth, memory sets the limit.
_LEAST_GROWTH, _MOST_GROWTH, _POOL_GROWTH = 8, 500, 16
_WAY_OUT = 'Use estimator="secant" or "central"'
# By Poincaré's inequality, a smooth term's secant score is at most a few times its derivative's.
_MOST_RATIO = 8
# From so many features on, building masked inputs takes longer than a small net.
_WIDE = 64

Differences = Callable[[Sequence[Term], int], Tensor]


class MaskedOutputs:
    """The game's target on `rows` with a set of players absent, each set evaluated once.

    Args:
        rows, background: `[samples, d]`. Each row has one background sample.
    """

    def __init__(self, game: Game, rows: Tensor, background: Tensor) -> None:
        self._game = game
        self._narrow, columns = narrowed(game)
        self._rows, self._background = rows[:, columns], background[:, columns]
        self._first_layer = None
        if isinstance(game.box.core, Dense) and rows.shape[1] >= _WIDE and is_host(rows.device):
            self._first_layer = FirstLayer(game.box.core, rows, background)
        self.is_used: list[bool] = game.used.tolist()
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
            size = block_size(count * self.cache[()].numel(), CACHED_CELLS)
            for block in blocks_of(len(alike), size):
                values = torch.stack([self.cache[absent] for absent in chain(*alike[block])])
                differences.append(mixed_difference([values[i::count] for i in range(count)]))
        return torch.cat(differences)

    def remember(self, sets: Iterable[Term]) -> None:
        new = [absent for absent in dict.fromkeys(sets) if absent not in self.cache]
        if not new:
            return
        used = [tuple(filter(self.is_used.__getitem__, absent)) for absent in new]
        needed = [absent for absent in dict.fromkeys(used) if absent not in self.cache]
        outputs = self.outputs(needed)
        # Clones, so that each set's memory can be freed alone.
        found = self.cache | {absent: outputs[i].clone() for i, absent in enumerate(needed)}
        self.cache.update(zip(new, map(found.__getitem__, used), strict=True))

    def outputs(self, sets: Sequence[Term], samples: Tensor | None = None) -> Tensor:
        """`[sets, samples, outputs]`, on all samples or on each set's own `[sets, samples]`."""
        # The background is masked with the rows, since a mask that is mostly False is faster.
        game, rows, background = self._narrow, self._rows[:, None], self._background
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

        if self._first_layer is not None and len(sets):
            values = self._from_first_layer(self._first_layer, game.players.expand(absent), samples)
            # Otherwise the game finds the row to name in its error.
            if values.isfinite().all():
                return values
        if game is not self._game:
            self._game.evaluations += len(sets) * count
        return game.map(on_all if samples is None else on_some, len(sets), count)

    def _from_first_layer(
        self, layer: FirstLayer, absent: Tensor, samples: Tensor | None
    ) -> Tensor:
        game, size = self._game, layer.sets_at_once

        def of_block(block: slice) -> Tensor:
            chosen = None if samples is None else samples[block]
            raw = game.box.outputs.own_columns(layer.outputs(absent[block], chosen))
            game.evaluations += len(raw)
            game._bar.update(len(raw))
            return game.target.vector(raw).reshape(len(absent[block]), -1, len(game.target.labels))

        return in_blocks(of_block, len(absent), size)


class Secants:
    """The functional ANOVA's differences, between two independent draws `x` and `z`.

    Their mean square is the variance in all terms that contain a set (Liu and Owen, 2006).

    Attributes:
        factor: How many times a mean square counts that variance, for each player of the set.
        twin: Where `z` is random but unlike `x`, the same secants toward a second draw of it.
        is_used: For each player, False if it is known never to change an output.
        spread: `[samples]` each sample's part in what scores are divided by, which is their mean.
        last_digit: The share of it that an error in each output's last digit would have.
        rounding: A share below this may be rounding error.
    """

    factor = 2
    twin: "Secants | None" = None

    def __init__(self, game: Game, x: Tensor, z: Tensor) -> None:
        self.game, self.x, self.z = game, x, z
        self._contexts = MaskedOutputs(game, x, z), MaskedOutputs(game, z, x)
        self.is_used = self._contexts[0].is_used
        self._ends = torch.stack([context.cache[()] for context in self._contexts])
        self.spread = self._spread()
        errors = game.box.rounding(self._ends)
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
    if isinstance(distribution, Rows):
        # Both ends are real inputs. With independent players, this is the functional ANOVA.
        return Secants(game, x, distribution.draw(samples, random))
    # Were a player's draws to depend on the others, an additive model would show interactions.
    count = max(samples, min(_POOL_GROWTH * samples, BLOCK_CELLS // data.shape[1]))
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
    most = min(_MOST_GROWTH * samples, max(_LEAST_GROWTH * samples, BLOCK_CELLS // cells))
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
            with torch.inference_mode(False), torch.enable_grad(), unfused_kernels():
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
        size = block_size(4 * samples * len(secants.game.target.labels))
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
