"""Which design serves a set of players within a budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError, listing
from xai_torch.shapley.design import Design
from xai_torch.shapley.enumeration import enumerated_design
from xai_torch.shapley.flips import flip_design
from xai_torch.shapley.paired import paired_design
from xai_torch.shapley.players import Players
from xai_torch.shapley.samplers import GOOD_CONVERGENCE, Chains, ChainsDisagree, Compiled

DESIGNS = ("auto", "flips", "gibbs")
MAX_DESIGN_CELLS = 2**27


@dataclass(frozen=True)
class Plan:
    """A design over features, and what is to be said of it.

    Attributes:
        kind: `"enumeration"`, `"paired"`, `"flips"` or `"gibbs"`.
        feasible: How many coalitions of the players obey the rules, if that is known.
    """

    design: Design
    kind: str
    feasible: int | None
    convergence: float | None = None


def default_budget(d: int) -> int:
    return max(2048, 16 * d)


def require_budget(players: Players, budget: int, is_sampled: bool) -> None:
    d = len(players.player_of)
    if min(budget, 2**players.count) * d > MAX_DESIGN_CELLS:
        raise InputError(
            f"budget={budget:,} is too large. With {d} features the limit is {MAX_DESIGN_CELLS // d:,}."
        )
    if is_sampled and budget < 4 * d:
        raise InputError(
            f"budget={budget} is too small to sample {d} features. Use at least {4 * d:,}."
        )


def plan(
    players: Players,
    budget: int,
    kind: str,
    seed: int,
    like: Tensor,
    wanted: Sequence[int] | None = None,
    drawn: int | None = None,
) -> Plan:
    """All feasible coalitions if they fit the budget, and else a sample.

    Args:
        wanted: The only players that a sample gives values.
        drawn: The size of a sample, if it is less than the budget.
    """
    d = len(players.player_of)
    require_budget(players, budget, is_sampled=False)
    is_forced = kind == "gibbs" and players.bound > 0
    if not is_forced and (patterns := players.patterns(budget >> players.free)) is not None:
        design = enumerated_design(patterns, players.free, like)
        return Plan(players.on_features(design), "enumeration", len(design.coalitions))
    require_budget(players, budget, is_sampled=True)
    random, budget = stream(seed, "coalitions"), drawn or budget
    if kind == "auto" and not players.bound and wanted is None:
        # Where the rules force a feature, the game's two ends are coalitions of their own.
        ends = 2 * bool((~players.idle & (players.player_of < 0)).any())
        design = paired_design(players.count, budget - ends, random, like)
        return Plan(
            design if players.count == d else players.on_features(design),
            "paired",
            2**players.count,
        )
    wanted, r_hat = range(players.count) if wanted is None else wanted, ""
    for sampler in _samplers(players, is_forced):
        try:
            design = flip_design(players, wanted, sampler, budget - 2, random, like)
        except ChainsDisagree as error:
            r_hat = str(error)
            continue
        kind = "gibbs" if isinstance(sampler, Chains) else "flips"
        return Plan(players.on_features(design), kind, sampler.feasible, sampler.convergence)
    raise InputError(
        "The rules with known(...) leave coalitions that are too many to list and too scattered to sample: Gibbs "
        f"chains over them do not agree (R-hat {r_hat}). Use fewer or simpler rules."
    )


def _samplers(players: Players, starts_with_chains: bool) -> Iterator[Compiled | Chains]:
    """The last is tried only if the chains disagree."""
    if not starts_with_chains and (exact := Compiled.of(players)):
        yield exact
    yield Chains(players)
    if exact := (starts_with_chains and Compiled.of(players)) or Compiled.listed(players):
        yield exact


def plan_notes(made: Plan, has_rules: bool) -> list[str]:
    kind, count = "feasible coalitions" if has_rules else "coalitions", made.feasible or 0
    if made.kind == "enumeration":
        return [f"All {count:,} {kind} of the features that can matter were evaluated."]
    among = (
        f" of {count:,}"
        if 0 < count < 10**9
        else f" of over 10^{len(str(count)) - 1}"
        if count
        else ""
    )
    notes = [f"{len(made.design.coalitions):,}{among} {kind} were sampled."]
    if made.convergence is not None:
        notes.append(
            f"Gibbs chains drew them, not an exact sampler. Their R-hat is {made.convergence:.3f}; "
            f"up to {GOOD_CONVERGENCE} means that they agree."
        )
    return notes


def plan_warnings(made: Plan, players: Players, names: Sequence[str]) -> list[str]:
    messages = []
    if unpaired := [
        name for name, status in zip(names, players.status, strict=True) if status == "no_pair"
    ]:
        messages.append(
            f"The rules let none of these join a coalition on its own, so each gets 0: {listing(unpaired)}."
        )
    elif made.feasible and 2 < players.count >= made.feasible - 1:
        messages.append(
            f"The rules leave only {made.feasible} coalitions for {players.count} players."
        )
    return messages
