"""Finds reasons and their precision, by the search that suits an engine's oracles."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive.engine import PRODUCTS, Engine
from xai_torch.abductive.frugal import FrugalSearch
from xai_torch.abductive.net_search import NetSearch
from xai_torch.abductive.oracles import (
    Candidates,
    MonteCarlo,
    Oracle,
    WorstCaseOracle,
    asked_only_if,
    clopper_pearson,
    looks,
    proof_oracle,
)
from xai_torch.abductive.releases import ReleaseOracle
from xai_torch.abductive.result import Enumeration, Origin, Reasons
from xai_torch.abductive.search import (
    MINIMALITY,
    MINIMUM,
    NOTHING,
    SUBSET,
    Found,
    cheapest_reason,
    delete,
    delete_many,
    deletion_order,
    enumerated,
    improve,
    minimality_names,
    retested,
)
from xai_torch.abductive.tree import TreeOracle
from xai_torch.blocks import in_blocks
from xai_torch.devices import to_device
from xai_torch.models.cost import affordable_calls
from xai_torch.verification.decision import decision_of
from xai_torch.verification.nets.prover import NetProver, NoProofs
from xai_torch.verification.prover import (
    AdditiveVerifier,
    Case,
)
from xai_torch.verification.tree_verifier import TreeVerifier

_ENUMERATION_NODES = 1_000_000
_SETS = 100_000
_SAMPLED_SETS = 2000
# From here on, a test takes more draws than bounds take work.
_HEAD_START_DELTA = 0.99
_DOMAIN = (
    "each category's levels, each number's range in the data widened to include the row (whole "
    "numbers if it holds only those), and a missing value where the data or the row has one"
)


def find_reasons(engine: Engine, rows: Tensor, support: Tensor | None = None) -> Reasons:
    """`support` spares a costly model the calls for an order, as in `FrugalSearch.run`."""

    def of_block(block: slice, sampler: MonteCarlo) -> tuple[Tensor, ...]:
        if engine.is_frugal:
            search = _frugal(engine, sampler)
            found = search.run(engine.costs, None if support is None else support[block])
            is_exact = found.mask.all(1) | search.is_exact
            return *found, found.proved == NOTHING, is_exact, sampler.outcomes
        (mask, precision, proved), is_cut_short = _reasons(engine, sampler)
        is_exact = torch.full_like(is_cut_short, not engine.samples)
        if not engine.proves and engine.convolution is not None:
            low, high = _precision(engine, sampler, mask)
            precision = precision.maximum(low)
            is_exact = high <= precision
        return mask, precision, proved, is_cut_short, is_exact, sampler.outcomes

    mask, precision, proved, out_of_budget, exact, outcomes = engine.in_blocks(
        of_block, rows, "Sufficient reasons", engine.samples
    )
    return Reasons(
        **engine.described(rows, outcomes),
        notes=_notes(engine),
        mask=mask,
        precision=precision,
        exact=exact,
        minimality=minimality_names(proved),
        out_of_budget=out_of_budget,
        delta=engine.delta,
        confidence=engine.confidence if engine.samples else 1.0,
        distribution=engine.kind,
        background_rows=len(engine.possible)
        if engine.kind == "rows" and not engine.proves
        else None,
        tolerance=decision_of(engine.game).tolerance,
        radius=None if engine.radius is None else engine.radius.given,
        _origin=np.full(len(rows), Origin(engine.target, engine.digest)),
    )


def lower_bounds(engine: Engine, rows: Tensor, masks: Tensor) -> Tensor:
    """On the precision of each row's mask."""

    def of_block(block: slice, sampler: MonteCarlo) -> Sequence[Tensor]:
        if engine.is_frugal:
            return [_frugal(engine, sampler).precision(masks[block])]
        return _precision(engine, sampler, masks[block])

    return engine.in_blocks(of_block, rows, "Precision", engine.samples)[0]


def recheck(engine: Engine, reasons: Reasons, draws: int) -> Tensor:
    """`MonteCarlo.count` on draws that no search has seen."""
    ranges = None if reasons.coverage is None else reasons._regions()

    def of_block(block: slice, sampler: MonteCarlo) -> list[Tensor]:
        candidates = sampler.each_row(reasons.mask[block], ranges and ranges[block])
        return [sampler.count(candidates, draws, "recheck")]

    return engine.in_blocks(of_block, reasons.rows, "Rechecking reasons", True)[0]


def recheck_on(engine: Engine, reasons: Reasons, others: Tensor) -> Tensor:
    """`MonteCarlo.count` with the absent players from each of some `others` in turn."""

    def of_block(block: slice, sampler: MonteCarlo) -> list[Tensor]:
        return [sampler.count_on(sampler.each_row(reasons.mask[block]), others)]

    return engine.in_blocks(of_block, reasons.rows, "Rechecking reasons", True)[0]


def all_reasons(engine: Engine, row: Tensor, limit: int) -> Enumeration:
    engine.require_proofs("Sampling cannot list a row's proofs")
    (case,) = engine.cases(engine.sampler(engine.game.using(), row), _ENUMERATION_NODES)
    # A player is in every reason exactly if it is a contrast alone, which needs no full list.
    players = case.prover.players
    alone = case.prover.answers([case] * len(players), [case.released([j]) for j in players])
    in_all = {j for j, answer in zip(players, alone, strict=True) if answer.witness is not None}
    axps, cxps, is_complete = enumerated(case, limit)

    def named(players: Iterable[int]) -> tuple[str, ...]:
        return tuple(engine.game.players.names[j] for j in sorted(players))

    for sets in (axps, cxps):
        sets.sort(key=lambda players: (len(players), sorted(players)))
    in_any = named(in_all.union(*axps, *cxps))
    return Enumeration(
        list(map(named, axps)), list(map(named, cxps)), is_complete, in_any, named(in_all)
    )


def _notes(engine: Engine) -> tuple[str, ...]:
    """What a reader of the reasons must be told."""
    game = engine.game
    ruled = " Rows that break a rule do not count." if game.rules else ""
    if engine.proves:
        grouped = "" if game.players.is_identity else " A group's features vary independently."
        ids = "".join(f" {note}" for note in engine.left_out)
        near = "" if engine.radius is None else f" {engine.radius.note}"
        return (f"The proof covers {_DOMAIN}.{near}{ids}{grouped}{ruled}",)
    assert game.distribution is not None
    if engine.kind not in PRODUCTS:
        drawn = f"Absent players take {game.distribution.description}."
    elif engine.joins_groups:
        drawn = "Each player outside a reason is drawn on its own, from one row of the data."
    else:
        drawn = f"Each feature outside a reason is drawn on its own, {PRODUCTS[engine.kind]}."
    if not engine.samples:
        return (drawn + ruled,)
    if engine.kind not in PRODUCTS and (engine.is_one_tree or engine.additive):
        cause = "The exact algorithms need players that are drawn independently"
    elif engine.is_one_tree:
        grouped = "" if game.players.is_identity else "name a column of a group, "
        cause = f"The rules {grouped}relate features to each other, or tie very many together"
    else:
        return (drawn + ruled,)
    return drawn + ruled, f"{cause}, so the precision is sampled."


def _frugal(engine: Engine, sampler: MonteCarlo) -> FrugalSearch:
    return FrugalSearch(
        sampler, max(engine.budget or affordable_calls(engine.game.box), 4), engine.risk
    )


def _precision(engine: Engine, sampler: MonteCarlo, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Bounds that are as close as one test makes them."""
    candidates = sampler.each_row(masks)
    if engine.tree is not None or engine.is_constant or engine.counts_rows:
        return engine.oracle(sampler)(candidates)
    is_certain = masks.all(1)
    if engine.proves:
        is_certain = _mask_prover(engine, engine.cases(sampler))(candidates)[0] == 1
    if engine.convolution is not None:
        low, high = engine.convolution.oracle(sampler.rows, sampler.outcomes, None)(candidates)
    else:
        chosen = (~is_certain).nonzero()[:, 0]
        counts = sampler.count(candidates.among(chosen), 4 * looks(sampler.delta)[-1], "recount")
        counts = candidates.no_counts().index_copy(0, chosen, counts)
        low, high = clopper_pearson(counts, engine.risk)
    return low.masked_fill(is_certain, 1.0), high.masked_fill(is_certain, 1.0)


def _reasons(engine: Engine, sampler: MonteCarlo) -> tuple[Found, Tensor]:
    """Also whether the budget ran out."""
    if engine.proves:
        found = _proofs(engine, sampler)
        return found, found.proved < (MINIMUM if engine.search == "minimum" else SUBSET)
    n = len(sampler.rows)
    passes = MINIMALITY.index(engine.search) - 1
    risk = engine.risk / (1 + passes)
    sampler = sampler.narrowed() if engine.samples else sampler
    oracle = engine.oracle(sampler)
    if isinstance(oracle, TreeOracle):
        found = oracle.search(engine.delta, engine.costs)
    else:
        order = deletion_order(sampler.support(), engine.costs)
        start = sampler.may_matter.repeat(n, 1)
        if oracle is sampler:
            oracle = _with_head_start(engine, sampler, order)
            # On the host, the search's many small steps cost neither launches nor waits.
            start, order = start.cpu(), order.cpu()
        found = delete_many(oracle, start, order, engine.delta, risk)
        if engine.samples and engine.kind in PRODUCTS and not passes:
            found = retested(sampler.patient(), found, order, engine.delta, risk)
    left = [engine.budget or (_SAMPLED_SETS if engine.samples or engine.counts_rows else _SETS)] * n
    for useful in [None, _useful_players(engine)][:passes]:
        found = improve(oracle, found, useful, engine.listed_costs, engine.delta, risk, left)
    found = found.to(sampler.rows.device)
    is_spent = to_device((np.array(left) <= 0) & (passes > 0), found.mask)
    return found, is_spent & (found.proved < MINIMALITY.index(engine.search))


def _with_head_start(engine: Engine, sampler: MonteCarlo, order: Tensor) -> Oracle:
    """The first deletions from a net's reason need no draws, where bounds prove them."""
    # The draws of these distributions lie in the domain of a proof.
    is_covered = engine.kind in ("marginals", "uniform", "rows") and not engine.game.rules
    if engine.delta < _HEAD_START_DELTA or not is_covered or not len(order):
        return sampler
    prover = engine.net if engine.additive is None else None
    if not isinstance(prover, NetProver):
        return sampler

    def of_block(block: slice) -> Tensor:
        rows, outcomes = sampler.rows[block], sampler.outcomes[block]
        search = NetSearch(prover, prover.cases(rows, outcomes, 1), rows)
        return search.proved_start(order[block])

    try:
        proved = in_blocks(of_block, len(order), prover.block_rows).cpu()
    except NoProofs:
        return sampler

    def is_unproved(candidates: Candidates) -> Tensor:
        return (proved[candidates.rows] & ~candidates.masks).any(1)

    return asked_only_if([is_unproved], sampler, otherwise=1.0)


def _useful_players(engine: Engine) -> list[int]:
    players, rules = engine.game.players, engine.game.rules
    if engine.tree is not None:
        return players.owning({*engine.tree.leaves.feature[1:].tolist(), *rules.features})
    # Keeping a player that the model ignores may still move a conditional distribution.
    if engine.additive is None or rules or engine.kind in ("custom", "joint"):
        return list(range(len(players)))
    return players.owning(engine.additive.features)


def _proofs(engine: Engine, sampler: MonteCarlo) -> Found:
    rules, costs = engine.game.rules, engine.costs
    if engine.tree is not None and not rules:
        found = engine.tree.oracle(sampler.rows, sampler.outcomes, proves=True).search(1.0, costs)
        return (
            _cheapest(engine, found, engine.cases(sampler)) if engine.search == "minimum" else found
        )
    cases = engine.cases(sampler)
    assert engine.prover is not None
    verifier = engine.prover.verifier
    start = costs.new_zeros(len(cases), len(costs), dtype=torch.bool)
    start[:, engine.prover.players] = True
    if cases and isinstance(engine.prover, NetProver):
        found = NetSearch(engine.prover, cases, sampler.rows).run(costs)
    elif isinstance(verifier, AdditiveVerifier) and not rules:
        worst = WorstCaseOracle(verifier, cases, sampler)
        found = delete(worst, start, deletion_order(worst.losses, costs), 1.0, 0.0, proves=True)
        # With one constraint and equal costs, dropping the least losses first drops the most.
        has_one = engine.game.box.outputs.width == 1 and decision_of(engine.game).tolerance is None
        if engine.search == "minimum" and has_one and costs.min() == costs.max():
            return found._replace(proved=torch.full_like(found.proved, MINIMUM))
    else:
        order = deletion_order(sampler.support(), costs)
        found = delete(_mask_prover(engine, cases), start, order, 1.0, 0.0, proves=True)
    return _cheapest(engine, found, cases) if engine.search == "minimum" else found


def _mask_prover(engine: Engine, cases: list[Case]) -> Oracle:
    assert engine.prover is not None
    if cases and isinstance(engine.prover.verifier, TreeVerifier):
        return ReleaseOracle(engine.prover.verifier, cases)
    return partial(proof_oracle, cases)


def _cheapest(engine: Engine, found: Found, cases: list[Case]) -> Found:
    masks, proved, costs = found.mask.tolist(), found.proved.tolist(), engine.listed_costs
    for i, case in enumerate(cases):
        members = frozenset(player for player, kept in enumerate(masks[i]) if kept)
        best, is_minimum = cheapest_reason(case, members, costs)
        masks[i] = [player in best for player in range(len(costs))]
        proved[i] = MINIMUM if is_minimum else proved[i]
    mask = found.mask.new_tensor(masks).reshape(found.mask.shape)
    return Found(mask, found.precision, found.proved.new_tensor(proved))
