"""The route to a game's Shapley values: which estimator, over which coalitions and how many background rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from xai_torch.shapley import trees
from xai_torch.shapley.backgrounds import GROUPS
from xai_torch.shapley.games.choice import DRAWS, Setup
from xai_torch.shapley.plan import Plan, default_budget, plan, plan_notes, require_budget
from xai_torch.shapley.players import Players

# So many draws leave about 3% of error on real tables.
_STRATIFIED_ROWS = 768
# Under rules, this many sampled coalitions leave less error than the background rows that the rest of the budget buys.
_COALITIONS, _COALITIONS_A_PLAYER = 512, 32


@dataclass(frozen=True)
class Route:
    """How to solve a game.

    Attributes:
        kind: `"trees"`, `"permutations"`, or the plan's.
        size: Background rows of the marginal game.
        is_stratified: Whether they are a weighted sample that stands for all of the data.
        groups: How many show the error of a mean over them.
    """

    kind: str
    plan: Plan | None
    size: int
    is_stratified: bool
    groups: int = GROUPS

    def notes(self, has_rules: bool) -> list[str]:
        if self.plan is not None:
            return plan_notes(self.plan, has_rules)
        if self.kind == "trees":
            return ["The values are exact for this background, read from the trees."]
        return ["With each, the features join in a random order and in its reverse."]


def tree_route(setup: Setup, has_patterns: bool) -> Route:
    """All of the data is the background if its patterns could be counted."""
    if setup.count is None and not has_patterns:
        return Route("trees", None, DRAWS, True, trees.GROUPS)
    return Route("trees", None, setup.count or len(setup.pool), False, trees.GROUPS)


def sampled_route(
    setup: Setup,
    players: Players,
    has_rules: bool,
    budget: int | None,
    design: str,
    wanted: Sequence[int] | None,
) -> Route:
    """By default a row costs no more calls than `DRAWS` background rows with all of the budget's coalitions."""
    usual = default_budget(len(players.player_of))
    allowed = usual if budget is None else budget
    if setup.value != "marginal" or setup.count is not None:
        made = plan(players, allowed, design, setup.seed, setup.pool, wanted)
        return Route(made.kind, made, setup.count or DRAWS, False)

    count = players.count
    enough = max(DRAWS, _STRATIFIED_ROWS * allowed // usual)
    # A budget that was chosen to hold every coalition asks for them all.
    is_listed = count < 3 or (budget is not None and 2**count <= budget)
    if not (has_rules or is_listed) and design == "auto":
        require_budget(players, allowed, is_sampled=budget is not None)
        calls = DRAWS * min(allowed, 2**count)
        return Route("permutations", None, min(enough, calls // (2 * count - 2)) // 2 * 2, True)

    drawn = budget or min(usual, max(_COALITIONS, _COALITIONS_A_PLAYER * len(players.player_of)))
    made = plan(players, allowed, design, setup.seed, setup.pool, wanted, drawn)
    if made.kind == "enumeration" and budget is None:
        size = DRAWS
    else:
        size = min(enough, DRAWS * allowed // len(made.design.coalitions)) // 2 * 2
    return Route(made.kind, made, min(size, len(setup.pool)), size < len(setup.pool))
