"""Precision oracles, which the searches ask: Monte Carlo tests, proofs and convolutions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from xai_torch.abductive.convolution import Sums, Term
from xai_torch.blocks import block_size, in_blocks
from xai_torch.core.game import Game
from xai_torch.data.feature_box import FeatureBox, Regions, above, below
from xai_torch.devices import is_host, sent, to_device
from xai_torch.distributions.base import Background, Rows, completed
from xai_torch.distributions.draws import stream
from xai_torch.distributions.joint import Joint
from xai_torch.distributions.marginals import Marginals
from xai_torch.models.dense import Additive, is_additive
from xai_torch.narrowing import narrowed
from xai_torch.rules.model_core import RuleCore
from xai_torch.verification.decision import decision_of
from xai_torch.verification.prover import AdditiveVerifier, Case

# Sums of masses are rounded, so that a precision of exactly delta counts as delta.
DECIMALS = 13
_LOOKS_AT_95 = (32, 192, 512, 2048)
# Further looks for a cheap model, as far as their draws times its terms stay under the limit.
_LATE_LOOKS, _LATE_TERMS = (2**13, 2**15, 2**17, 2**19), 2**25
_DRAWS_AT_ONCE = 2048
_DRAWN_CELLS = 2**24
_ORDERING_DRAWS = 64
# The bounds part with each term, and past these sampling gives closer ones.
MAX_TERMS = 128
_SLICES = 4096
_CLOSE_ENOUGH = 1e-3


class Candidates(NamedTuple):
    """Candidate reasons for some of an oracle's rows.

    Attributes:
        rows: `[tests]` positions, which may repeat.
        masks: `[tests, players]`.
        ranges: What the kept features may be, if more than the row's values.
        risk, steps: For a Monte Carlo test, how often a bound may be wrong, and the draws' key.
    """

    rows: Tensor
    masks: Tensor
    ranges: Regions | None = None
    risk: float = 0.0
    steps: tuple[int, ...] = ()

    def among(self, chosen: Tensor) -> Self:
        ranges = self.ranges and self.ranges[chosen]
        return self._replace(rows=self.rows[chosen], masks=self.masks[chosen], ranges=ranges)

    def to(self, device: torch.device) -> Self:
        """Ranges are on the model's device already."""
        if self.rows.device == device:
            return self
        return self._replace(rows=sent(self.rows, device), masks=sent(self.masks, device))

    def no_counts(self) -> Tensor:
        """`[tests, 2]` zeros for their hits and draws."""
        return self.rows.new_zeros(len(self.rows), 2, dtype=torch.float64)


# Lower and upper bounds on each precision, as close as it takes to compare with `delta`.
Oracle = Callable[[Candidates], tuple[Tensor, Tensor]]
# `[tests]` whether each candidate meets it.
Constraint = Callable[[Candidates], Tensor]


def asked_only_if(constraints: list[Constraint], oracle: Oracle, otherwise: float) -> Oracle:
    """An oracle that needs no model for a candidate that breaks a constraint."""

    def answer(candidates: Candidates) -> tuple[Tensor, Tensor]:
        are_met = torch.stack([constraint(candidates) for constraint in constraints])
        chosen = are_met.all(0).nonzero()[:, 0]
        known = candidates.masks.new_full((len(candidates.rows),), otherwise, dtype=torch.float64)
        if not len(chosen):
            return known, known
        low, high = oracle(candidates.among(chosen))
        return known.index_copy(0, chosen, low), known.index_copy(0, chosen, high)

    return answer


def threshold(delta: float) -> float:
    """The least precision that counts as `delta`."""
    return delta if delta == 1 else delta - 10.0**-DECIMALS / 2


def rounded_weights(weights: Tensor) -> Tensor:
    """Relative to the largest, so coarse that float noise cannot reorder equal players."""
    return (weights / weights.abs().amax(-1, keepdim=True)).nan_to_num(0.0).round(decimals=4)


def looks(delta: float) -> list[int]:
    """The draws after which a test may stop. Near 1, it takes more to see a miss."""
    return [math.ceil(draws * max(1.0, round(0.05 / (1 - delta), 9))) for draws in _LOOKS_AT_95]


def clopper_pearson(counts: Tensor, risk: float) -> tuple[Tensor, Tensor]:
    """Bounds on a probability from `[n, 2]` hits and draws. Each is wrong with at most `risk`."""
    k, n = counts.cpu().numpy().T
    low = np.where(k > 0, betaincinv(np.maximum(k, 1), n - k + 1, risk), 0.0)
    high = np.where(k < n, 1 - betaincinv(np.maximum(n - k, 1), k + 1, risk), 1.0)
    return to_device(low, counts), to_device(high, counts)


def verdicts(counts: Tensor, claimed: Tensor) -> tuple[Tensor, Tensor]:
    """From `MonteCarlo.count`: the observed precisions, and whether they refute the claims."""
    upper = clopper_pearson(counts, 0.001 / max(len(counts), 1))[1]
    return counts[:, 0] / counts[:, 1], upper < claimed


@dataclass(frozen=True)
class MonteCarlo:
    """The oracle for any game: sequential tests of whether masked `rows` keep their `outcomes`.

    It answers on the device of its candidates. A search that keeps them on the host waits for an
    accelerator once a look, to read the counts.

    Attributes:
        marginals: From which a kept feature is drawn within its range.
        late_looks: After the usual ones.
    """

    game: Game
    delta: float
    seed: int
    rows: Tensor
    outcomes: Tensor
    most_looks: int = len(_LOOKS_AT_95)
    marginals: Marginals | None = None
    late_looks: tuple[int, ...] = ()

    def __call__(self, candidates: Candidates) -> tuple[Tensor, Tensor]:
        """From as few fresh draws as put delta outside the bounds."""
        if self._is_exact(candidates):
            hits = self.count(candidates, 1, "test")[:, 0]
            return hits, hits
        counts = candidates.no_counts()
        undecided = torch.arange(len(counts), device=counts.device)
        drawn, purpose = 0, "retest" if self.late_looks else "test"
        risk = candidates.risk / (len(_LOOKS_AT_95) + len(self.late_looks))
        for look, draws in enumerate([*looks(self.delta)[: self.most_looks], *self.late_looks]):
            asked = candidates.among(undecided)._replace(steps=(*candidates.steps, look))
            counts = counts.index_add(0, undecided, self.count(asked, draws - drawn, purpose))
            drawn = draws
            low, high = clopper_pearson(counts, risk)
            undecided = ((low < self.delta) & (high >= self.delta)).nonzero()[:, 0]
            if not len(undecided):
                break
        return low, high

    def among(self, chosen: Tensor) -> Self:
        return replace(self, rows=self.rows[chosen], outcomes=self.outcomes[chosen])

    def patient(self) -> Self | None:
        """With fresh draws, and enough to tell a near miss from delta. None if that is too slow."""
        core, usual = self.game.box.core, looks(self.delta)[-1]
        if isinstance(core, RuleCore):
            terms = len(core.logic.rules)
        elif is_additive(core):
            terms = self.rows.shape[1] * self.game.box.outputs.width
        else:
            return None
        late = tuple(draws for draws in _LATE_LOOKS if usual < draws <= _LATE_TERMS / terms)
        # A few more draws would cost time and settle little.
        return replace(self, late_looks=late) if _LATE_LOOKS[-2] in late else None

    def narrowed(self) -> Self:
        """For candidates without ranges: the same oracle, without columns that no tree tests."""
        game, columns = narrowed(self.game)
        if game is self.game or game.distribution is None:
            return self
        return replace(self, game=game, rows=self.rows[:, columns], marginals=None)

    def each_row(self, masks: Tensor, ranges: Regions | None = None) -> Candidates:
        return Candidates(torch.arange(len(masks), device=masks.device), masks, ranges)

    def count(self, candidates: Candidates, draws: int, purpose: str) -> Tensor:
        """`[tests, 2]` the hits and the possible inputs among `draws`, which the steps key."""
        asked = candidates.to(self.rows.device)
        counts = asked.no_counts()
        random = stream(self.seed, purpose, *candidates.steps)
        draws = 1 if self._is_exact(candidates) else draws
        size = self._draws_at_once
        for start in range(0, draws, size):
            counts = counts + self._count_drawn(asked, min(size, draws - start), random)
        return counts.to(candidates.rows.device)

    def count_on(self, candidates: Candidates, others: Tensor) -> Tensor:
        """Likewise, with the absent players from each of the `others` once."""
        asked = candidates.to(self.rows.device)
        counts = asked.no_counts()
        size = self._draws_at_once
        for start in range(0, len(others), size):
            listed = others[start : start + size]
            counts = counts + self._count(asked, partial(self._masked, listed), len(listed))
        return counts.to(candidates.rows.device)

    @property
    def _draws_at_once(self) -> int:
        return min(_DRAWS_AT_ONCE, block_size(self.rows.shape[1], _DRAWN_CELLS))

    @property
    def may_matter(self) -> Tensor:
        """`[players]` False where neither the model nor a rule looks.

        Under any distribution the others are enough, so a search may start from them.
        """
        used = self.game.used
        ruled = self.game.players.owning(self.game.rules.features)
        return used.index_fill(0, to_device(np.array(ruled, np.int64), used), True)

    def support(self) -> Tensor:
        """`[rows, players]` how much keeping each pulls toward the outcome. It orders searches."""
        game, draws, p = self.game, _ORDERING_DRAWS, len(self.game.players)
        random = stream(self.seed, "ordering")
        background = game.draw(draws, random)
        contexts = to_device(random.random((draws, p)) < random.random((draws, 1)), self.rows)
        used = self.may_matter.nonzero()[:, 0]
        # The last unit of each row flips no player.
        flipped = torch.cat([used, used.new_full((1,), p)])
        players = torch.arange(p, device=used.device)

        def of_rows(positions: Tensor) -> Tensor:
            rows, outcomes = self.rows[positions], self.outcomes[positions]
            samples = background
            if not isinstance(samples, Tensor):
                # An order is not worth a conditional sample for each mask.
                samples = samples(rows, torch.zeros_like(rows, dtype=torch.bool))

            def closeness(units: Tensor) -> Tensor:
                row = units // len(flipped)
                masks = contexts ^ (flipped[units % len(flipped), None, None] == players)
                is_shared = samples.ndim == 2
                inputs = game.masked(rows[row], masks, samples if is_shared else samples[row])
                possible = game.possible(inputs)
                scores = decision_of(game).closeness(game.evaluate(inputs, possible), outcomes[row])
                return scores if possible is None else scores.masked_fill(~possible, torch.nan)

            scores = game.map(closeness, len(rows) * len(flipped), draws)
            scores = scores.reshape(len(rows), len(flipped), draws)
            gains = (scores[:, :-1] - scores[:, -1:]) * (1 - 2 * contexts.T[used].double())
            return gains.nanmean(-1).nan_to_num(0.0)

        gains = game.map(of_rows, len(self.rows), len(flipped) * draws)
        return rounded_weights(gains.new_zeros(len(gains), p).index_copy(1, used, gains))

    def _is_exact(self, candidates: Candidates) -> bool:
        assert self.game.distribution is not None
        return self.game.distribution.is_constant and candidates.ranges is None

    def _count_drawn(
        self, candidates: Candidates, draws: int, random: np.random.Generator
    ) -> Tensor:
        game = self.game
        if isinstance(game.distribution, Rows) and candidates.ranges is None:
            # A row that is drawn again needs no second call.
            found = np.unique(game.distribution.positions(draws, random), return_counts=True)
            positions, repeats = (to_device(part, self.rows) for part in found)
            masked = partial(self._masked, game.distribution.rows[positions])
            return self._count(candidates, masked, len(positions), repeats)
        background = game.draw(draws, random)
        if candidates.ranges is None:
            return self._count(candidates, partial(self._masked, background), draws)
        uniforms = to_device(random.random((draws, self.rows.shape[1])), self.rows)
        seed = 0 if isinstance(background, Tensor) else int(random.integers(2**63))
        masked = partial(self._masked_within, background, uniforms, seed)
        return self._count(candidates, masked, draws)

    def _count(
        self,
        candidates: Candidates,
        masked: Callable[[Candidates], Tensor],
        draws: int,
        repeats: Tensor | None = None,
    ) -> Tensor:
        """`masked` gives the `[tests, draws, d]` inputs of some tests."""
        game, decision = self.game, decision_of(self.game)

        def step(units: Tensor) -> Tensor:
            batch = candidates.among(units)
            inputs = masked(batch)
            possible = game.possible(inputs)
            if possible is None or is_host(inputs.device):
                outcomes = decision.outcomes(game, inputs, possible)
            else:
                # To pick out the possible inputs would be a wait. The row stands in for the others.
                rows = self.rows[batch.rows, None].to(inputs.dtype)
                outcomes = decision.outcomes(game, torch.where(possible[..., None], inputs, rows))
            hits = decision.agree(outcomes, self.outcomes[batch.rows, None])
            counted = torch.ones_like(hits) if possible is None else possible
            both = torch.stack([hits & counted, counted], 1)
            return (both if repeats is None else both * repeats).sum(2).double()

        return game.map(step, len(candidates.rows), draws)

    def _masked(self, background: Background, batch: Candidates) -> Tensor:
        return self.game.masked(self.rows[batch.rows], batch.masks, background)

    def _masked_within(
        self, background: Background, uniforms: Tensor, seed: int, batch: Candidates
    ) -> Tensor:
        """Masked inputs whose kept features are drawn within their ranges."""
        game, rows = self.game, self.rows[batch.rows]
        assert batch.ranges and self.marginals and game.distribution
        within = rows[:, None].repeat(1, len(uniforms), 1)
        kept = game.players.expand(batch.masks)
        for j in kept.any(0).nonzero()[:, 0].tolist():
            within[..., j] = _draw_within(
                batch.ranges, j, self.marginals, uniforms[:, j], rows[:, j]
            )
        if isinstance(game.distribution, Joint):
            picks = to_device(stream(seed, "parts").random(len(uniforms)), rows)
            within = background = game.distribution.within(rows, kept, batch.ranges, within, picks)
        elif not isinstance(background, Tensor):
            # A conditional distribution must see the kept values of each draw, and else the row's.
            background = game.masked(within, batch.masks, rows[:, None])
            for unit in range(len(rows)):
                drawn, present = background[unit], kept[unit].expand(len(uniforms), -1)
                drawn[:] = completed(game.distribution, game.box.schema, drawn, present, seed)
        return game.masked(within, batch.masks, background)


def _draw_within(
    ranges: Regions, feature: int, marginals: Marginals, uniforms: Tensor, fallback: Tensor
) -> Tensor:
    """`[rows, draws]` a feature's values within each range, or `fallback` if that has no mass."""
    missing = (marginals.missing_share[feature] * ranges.missing[:, feature])[:, None]
    if ranges.schema.features[feature].levels is None:
        low, high = (end[:, None] for end in ranges.ends(feature))
        mass = marginals.share_between(feature, low, high)
        start = marginals.share_between(feature, torch.full_like(low, -torch.inf), below(low))
        values = marginals.number_at(feature, start + uniforms * (mass + missing)).clamp(low, high)
    else:
        allowed = ranges.codes(feature)
        running = (allowed * marginals.code_shares(feature, allowed.shape[1])).cumsum(1)
        mass = running[:, -1:]
        values = torch.searchsorted(running, uniforms * (mass + missing), right=True).double()
    values = values.masked_fill(uniforms * (mass + missing) >= mass, torch.nan)
    return torch.where(mass + missing > 0, values, fallback[:, None])


def joint_oracle(sampler: MonteCarlo, candidates: Candidates) -> tuple[Tensor, Tensor]:
    """The exact precision under the learned joint: every row that it can draw, by its chance."""
    game, decision, joint = sampler.game, decision_of(sampler.game), sampler.game.distribution
    assert isinstance(joint, Joint) and candidates.ranges is None

    def of_block(block: slice) -> Tensor:
        positions, masks = candidates.rows[block], candidates.masks[block]
        rows, known = joint.implied(sampler.rows[positions], game.players.expand(masks))
        chances = joint.chances(rows, known)
        pairs = chances.nonzero()
        # What the kept features determine is kept with them.
        by_feature = game.using(players=game.box.schema.partition)

        def step(units: Tensor) -> Tensor:
            test, drawn = pairs[units, 0], pairs[units, 1]
            inputs = by_feature.masked(rows[test], known[test], joint.rows[drawn, None])
            possible = game.possible(inputs)
            outcomes = decision.outcomes(game, inputs, possible)
            hits = decision.agree(outcomes, sampler.outcomes[positions[test], None])
            counted = torch.ones_like(hits) if possible is None else possible
            return torch.cat([hits & counted, counted], 1) * chances[test, drawn, None]

        masses = rows.new_zeros(len(rows), 2).index_add(0, pairs[:, 0], game.map(step, len(pairs)))
        # Where no draw is possible, nothing is shown.
        return (masses[:, 0] / masses[:, 1]).nan_to_num(0.0).round(decimals=DECIMALS)

    precision = in_blocks(of_block, len(candidates.rows), block_size(8 * len(joint.rows)))
    return precision, precision


def proof_oracle(cases: Sequence[Case], candidates: Candidates) -> tuple[Tensor, Tensor]:
    """An `Oracle` that gives 1 for a proof, 0 for a refutation, and both if it is undecided."""
    masks, ranges = candidates.masks, candidates.ranges
    features = cases[0].prover.game.players.expand(masks) if cases else masks
    asked, regions = [], []
    for test, (row, kept) in enumerate(
        zip(candidates.rows.tolist(), features.tolist(), strict=True)
    ):
        case = cases[row]
        held = case.at_row
        if ranges is not None:
            held = tuple(map(FeatureBox.intersection, case.domain, ranges.region(test)))
        asked.append(case)
        regions.append(tuple(held[j] if kept[j] else box for j, box in enumerate(case.domain)))
    answers = cases[0].prover.answers(asked, regions) if asked else []
    bounds = [[answer.is_proof, answer.witness is None] for answer in answers]
    both = masks.new_tensor(bounds).double().reshape(-1, 2)
    return both[:, 0], both[:, 1]


class WorstCaseOracle:
    """Without rules, a mask is a proof if the outcome holds with the other players at their worst.

    Attributes:
        losses: `[rows, players]` how far releasing each can move the sums toward a constraint.
    """

    def __init__(self, verifier: AdditiveVerifier, cases: list[Case], sampler: MonteCarlo) -> None:
        self._sampler = sampler
        rows = sampler.rows
        count = max((len(case.constraints) for case in cases), default=1)
        points = np.repeat(rows.cpu().numpy()[:, None], count, 1)
        worst = np.zeros_like(points)
        directions = np.zeros((len(rows), count, sampler.game.box.outputs.width))
        for i, case in enumerate(cases):
            for k, (direction, _, _) in enumerate(case.constraints):
                directions[i, k] = direction
                for j in verifier.features:
                    _, points[i, k, j], worst[i, k, j] = verifier.worst(
                        j, case.domain[j], direction
                    )
        self._points = to_device(points, rows)
        losses, weights = to_device(worst, rows), to_device(directions, rows)
        for j in verifier.features:
            losses[..., j] -= (weights * verifier.model.term(j, rows[:, j])[:, None]).sum(-1)
        self.losses = sampler.game.players.sum(losses).amax(1)

    def __call__(self, candidates: Candidates) -> tuple[Tensor, Tensor]:
        sampler, game = self._sampler, self._sampler.game
        decision = decision_of(game)

        def step(units: Tensor) -> Tensor:
            row = candidates.rows[units]
            inputs = game.masked(sampler.rows[row], candidates.masks[units], self._points[row])
            outcomes = decision.outcomes(game, inputs)
            return decision.agree(outcomes, sampler.outcomes[row, None]).all(1).double()

        proved = game.map(step, len(candidates.rows), self._points.shape[1])
        return proved, proved


class Convolution:
    """Bounds on the precision of an additive model with one sum, by convolving its terms.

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
        terms = [
            self._sliced(group[0], marginals) if len(group) == 1 else self._counted(group, data)
            for group in groups
        ]
        self._sums = Sums(terms)

    def oracle(self, rows: Tensor, outcomes: Tensor, delta: float | None) -> Oracle:
        """With no `delta` to compare with, the bounds come within 0.001 or as near as they can."""
        terms = torch.stack([self._sum(group, rows) for group in self._groups], 1)
        window = torch.stack(self._decision.window(outcomes, self._model.link), 1).to(rows.device)
        return partial(self._bounds, terms, window - self._model.bias[self._decision.column], delta)

    def _bounds(
        self, terms: Tensor, window: Tensor, delta: float | None, candidates: Candidates
    ) -> tuple[Tensor, Tensor]:
        is_free = ~candidates.masks[:, self._players]
        kept = terms[candidates.rows].masked_fill(is_free, 0.0)
        room = window[candidates.rows] - kept.sum(1, keepdim=True)
        is_whole_row = ~is_free.any(1)

        def rounded(bound: Tensor) -> Tensor:
            return bound.round(decimals=DECIMALS - 1).clamp(0, 1).masked_fill(is_whole_row, 1.0)

        def is_open(low: Tensor, high: Tensor) -> Tensor:
            if delta is None:
                return rounded(high) - rounded(low) > _CLOSE_ENOUGH
            return (rounded(low) < threshold(delta)) & (rounded(high) >= threshold(delta))

        low, high = self._sums.within(is_free, room, kept.abs().sum(1), is_open)
        return rounded(low), rounded(high)

    def _term(self, feature: int, values: Tensor) -> Tensor:
        return self._model.term(feature, values)[:, self._decision.column]

    def _sum(self, group: list[int], rows: Tensor) -> Tensor:
        return torch.stack([self._term(j, rows[:, j]) for j in group]).sum(0)

    def _counted(self, group: list[int], data: Tensor) -> Term:
        sums, counts = self._sum(group, data).unique(return_counts=True)
        return Term(counts.double() / len(data), sums.expand(2, -1))

    def _sliced(self, j: int, marginals: Marginals) -> Term:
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
        return Term(mass[kept], torch.stack([terms.amin(0) - bend, terms.amax(0) + bend]))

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
