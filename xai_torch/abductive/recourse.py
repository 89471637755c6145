"""Makes a `Contrast`: the search's best, what proofs say of it, and options that differ from it."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from xai_torch.abductive.actions import Actions, Limits
from xai_torch.abductive.contrast import Contrast
from xai_torch.abductive.counterfactuals import SLACK, CounterfactualSearch
from xai_torch.abductive.engine import Engine
from xai_torch.abductive.oracles import MonteCarlo
from xai_torch.abductive.search import MINIMUM, NOTHING, cheapest_contrast, minimality_names
from xai_torch.blocks import block_size
from xai_torch.data.feature_box import differs
from xai_torch.errors import listing
from xai_torch.verification.decision import decision_of
from xai_torch.verification.nets.prover import NoProofs
from xai_torch.verification.prover import USUAL_NODES

_NODES = 10_000
_POINTS_A_ROW = 256
# The searches for each further option, each without other players of the earlier ones.
_VARIANTS = 3
_LISTED_TIES = 5
_NOT_CAUSAL = (
    "A contrast says what the model would answer, not what a change would cause. It stays in the "
    "data's range."
)
_REGIONS = (
    "A changed region is copied from another input of the data, unless a proof found values that "
    "need fewer changes. `to_input()` shows the regions, and `counterfactuals` holds the values."
)


def contrast_of(engine: Engine, rows: Tensor, limits: Limits, count: int = 1) -> Contrast:
    """Up to `count` counterfactuals for each row."""
    game, decision, actions = engine.game, decision_of(engine.game), Actions(engine, limits)

    def of_block(_: slice, sampler: MonteCarlo) -> tuple[Tensor, ...]:
        first, proved, impossible = _cheapest(actions, sampler)
        options = _with_others(actions, sampler, first, count)
        after = decision.outcomes(sampler.game, options)
        return sampler.outcomes, options, after, proved, impossible

    size = block_size(_POINTS_A_ROW * rows.shape[1])
    outcomes, options, after, proved, impossible = engine.in_blocks(
        of_block, rows, "Contrasts", False, size
    )
    masks = game.players.any(differs(options, rows[:, None]))
    costs = actions.prices(options, rows[:, None]).where(masks.any(2), torch.nan)
    classes = decision.decoded(after.flatten()).reshape(after.shape)
    among = _among(actions)
    return Contrast(
        **engine.described(rows, outcomes),
        notes=_notes(actions, among),
        mask=masks[:, 0],
        found=masks[:, 0].any(1),
        impossible=impossible,
        minimality=minimality_names(proved),
        among=among,
        witnesses=options[:, 0],
        counterfactual_class=classes[:, 0],
        cost=costs[:, 0],
        is_regression=game.box.classes is None,
        _keeps_ties=bool(actions.ties),
        _witnesses=options,
        _classes=classes,
        _costs=costs,
    )


def _cheapest(actions: Actions, sampler: MonteCarlo) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's witness, its minimality, and whether none can exist.

    Proofs do not know the ties. They cover more rows for that, so their claims still hold.
    """
    engine, rows = actions.engine, sampler.rows
    movable = actions.movable.expand(len(rows), -1)
    search = CounterfactualSearch(actions, sampler.game, rows, sampler.outcomes, movable)
    choices = search.run()
    proved = rows.new_zeros(len(rows), dtype=torch.long)
    impossible, bounds = proved.bool(), rows
    owners = _worth_proofs(engine, search, choices)
    if len(owners) and engine.prover is not None:
        costs = search.tried(torch.arange(len(rows), device=rows.device), choices).cost
        points = search.witnesses(choices)[owners]
        levels, flags = proved[owners], impossible[owners]
        with suppress(NoProofs):
            points, levels, flags = _proofs(actions, sampler.among(owners), points)
        is_cheaper = search.tried(owners, points).cost * SLACK < costs[owners]
        cheaper = owners[is_cheaper & _has_known_ids(engine, points, rows[owners])]
        bounds = rows.index_copy(0, owners, points)
        proved = proved.index_copy(0, owners, levels)
        # A proof that ran out of budget has left changes that are not needed.
        loose = cheaper[proved[cheaper] == NOTHING]
        bounds = bounds.index_copy(0, loose, search.reverted(loose, bounds[loose]))
        choices = choices.index_copy(0, cheaper, search.shrunk(cheaper, bounds[cheaper], True))
        impossible = impossible.index_copy(0, owners, flags)
    witnesses = search.confirmed(choices)
    changed = actions.players.any(differs(witnesses, rows))
    prices = actions.prices(witnesses, rows)
    is_same = (changed == actions.players.any(differs(bounds, rows))).all(1)
    is_minimum = (proved == MINIMUM) & (prices <= actions.prices(bounds, rows) * SLACK)
    proved = (proved * is_same).masked_fill(is_minimum | (prices <= search.least_prices), MINIMUM)
    return witnesses, proved * changed.any(1), impossible


def _worth_proofs(engine: Engine, search: CounterfactualSearch, choices: Tensor) -> Tensor:
    """The rows with no counterfactual, and those that may have a cheaper one.

    A net's proofs take far longer than the search, so they seek a cheaper one only at `delta=1`.
    """
    everyone = torch.arange(len(choices), device=choices.device)
    if not len(choices):
        return everyone
    costs = search.tried(everyone, choices).cost
    seeks_cheaper = engine.proves or engine.complete_prover is not None
    return (costs.isinf() | (costs > search.least_prices) & seeks_cheaper).nonzero()[:, 0]


def _has_known_ids(engine: Engine, points: Tensor, rows: Tensor) -> Tensor:
    """`[n]`. A net's proof covers all ids in the data's range, but none is made up for a person."""
    is_known = ~differs(points, rows)
    for j, feature in enumerate(engine.game.box.schema.features):
        is_id = feature.seen_only and feature.levels is None
        is_known[:, j] |= (
            not is_id or torch.isin(points[:, j], engine.data[:, j]) | points[:, j].isnan()
        )
    return is_known.all(1)


def _proofs(
    actions: Actions, sampler: MonteCarlo, witnesses: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`cheapest_contrast` for some rows, as tensors."""
    engine, prover = actions.engine, actions.engine.prover
    assert prover is not None
    movable = frozenset(prover.players) - frozenset(actions.limits.fixed)
    cases = list(map(actions.limited, engine.cases(sampler, _NODES)))
    results = [(point, NOTHING, False) for point in witnesses.tolist()]
    lacking = [i for i, case in enumerate(cases) if not case.changes(results[i][0])]
    # That none exists is the claim that matters most, so it gets a budget like a reason's.
    asked = [replace(cases[i], left=engine.budget or prover.budget(USUAL_NODES)) for i in lacking]
    answers = prover.answers(asked, [case.released(movable) for case in asked])
    for i, answer in zip(lacking, answers, strict=True):
        results[i] = answer.witness or results[i][0], NOTHING, answer.is_proof
    for i, case in enumerate(cases):
        if case.changes(results[i][0]):
            results[i] = (
                *cheapest_contrast(case, results[i][0], movable, actions.limits.costs),
                False,
            )
    points = witnesses.new_tensor([result[0] for result in results])
    levels = witnesses.new_tensor([result[1] for result in results]).long()
    flags = witnesses.new_tensor([result[2] for result in results]).bool()
    return points.reshape(-1, witnesses.shape[1]), levels, flags


def _with_others(actions: Actions, sampler: MonteCarlo, first: Tensor, count: int) -> Tensor:
    """`[n, count, d]` options, none of which changes all the players that another does.

    The row itself stands for each that is not found.
    """
    rows, players = sampler.rows, actions.players
    options = rows[:, None].repeat(1, count, 1)
    options[:, 0] = first
    active = differs(first, rows).any(1).nonzero()[:, 0]
    for number in range(1, count):
        if not len(active):
            break
        earlier = players.any(differs(options[active, :number], rows[active, None]))
        sizes, ranks = earlier.sum(2, keepdim=True), earlier.cumsum(2) - 1
        variants = torch.arange(_VARIANTS, device=rows.device)
        searches = (variants < sizes.amax(1)).nonzero()
        mine, variant = searches[:, 0], searches[:, 1]
        banned = (earlier[mine] & (ranks[mine] == variant[:, None, None] % sizes[mine])).any(1)
        owners = active[mine]
        search = CounterfactualSearch(
            actions, sampler.game, rows[owners], sampler.outcomes[owners], actions.movable & ~banned
        )
        found = rows[active, None].repeat(1, _VARIANTS, 1)
        found[mine, variant] = search.confirmed(search.run())
        best = _in_order(actions, found, rows[active])[:, 0]
        options[active, number] = best
        active = active[differs(best, rows[active]).any(1)]
    return _without_supersets(actions, options, rows) if count > 1 else options


def _in_order(actions: Actions, options: Tensor, rows: Tensor) -> Tensor:
    """`[n, k, d]` by price, and otherwise as they were. Those that change nothing go last."""
    prices = actions.prices(options, rows[:, None])
    prices = prices.masked_fill(~differs(options, rows[:, None]).any(2), torch.inf)
    return options.take_along_dim(prices.float().argsort(dim=1, stable=True)[:, :, None], 1)


def _without_supersets(actions: Actions, options: Tensor, rows: Tensor) -> Tensor:
    """A later search may find that a part of an earlier option is enough."""
    masks = actions.players.any(differs(options, rows[:, None])).double()
    sizes = masks.sum(2)[:, None]
    contains = (masks @ masks.mT == sizes) & (sizes > 0) & (sizes < sizes.mT)
    return _in_order(actions, options.where(~contains.any(2, keepdim=True), rows[:, None]), rows)


def _among(actions: Actions) -> str:
    limits, conditions = actions.limits, []
    if actions.engine.radius is not None:
        conditions.append("stay within the radius")
    if actions.engine.game.rules:
        conditions.append("obey the rules")
    if limits.fixed or limits.rising or limits.falling:
        conditions.append("make only allowed changes")
    if limits.is_plausible and bool(actions.engine.data.isnan().any()):
        conditions.append("make no value missing")
    among = "all rows in the data's range"
    if conditions:
        among += f" that {' and '.join(conditions)}"
    return f"{among}, even those that break a tie" if actions.ties else among


def _notes(actions: Actions, among: str) -> tuple[str, ...]:
    limits, game = actions.limits, actions.engine.game
    notes = [_NOT_CAUSAL]
    if actions.engine.radius is not None:
        notes.append(actions.engine.radius.note)
    if not actions.engine.has_columns:
        notes.append(_REGIONS)
    if limits.fixed:
        notes.append(f"No contrast changes {listing(game.players.names[j] for j in limits.fixed)}.")
    for verb, features in (("lowers", limits.rising), ("raises", limits.falling)):
        if features:
            notes.append(
                f"No contrast {verb} {listing(game.box.schema.names[j] for j in features)}."
            )
    if actions.ties:
        facts = actions.engine.listed_ties
        ties = [tie.text for tie in facts[:_LISTED_TIES]]
        if len(facts) > _LISTED_TIES:
            ties.append(f"and {len(facts) - _LISTED_TIES:,} more")
        notes.append(f"Contrasts keep the ties in the data: {'; '.join(ties)}.")
    notes.append(f"A contrast that is proved smallest, or impossible, is so among {among}.")
    if actions.engine.has_whole_numbers:
        notes.append("In those rows, a column of whole numbers takes only whole ones.")
    return *notes, *actions.engine.left_out
