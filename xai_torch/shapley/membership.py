"""Rules on membership: the players that they force or tie, and the coalitions that they leave."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from xai_torch.core.game import Game
from xai_torch.errors import InputError, listing
from xai_torch.rules.language import Clauses, Rule, Rules, clauses_of

Mask = NDArray[np.bool_]
_CONFLICTS, _CONFLICTS_AT_ONCE = 200_000, 5000


def clauses_by_rule(rules: Rules, game: Game) -> list[tuple[Rule, Clauses]]:
    """Each rule as clauses on the game's players. A column is known when its group is."""
    players = game.players
    found = []
    for rule in rules:
        is_numbered = any(True for _ in rule.tree.scan_values(lambda leaf: isinstance(leaf, int)))
        if players.is_identity or is_numbered:
            found.append((rule, clauses_of(rule, players.names)))
            continue
        variable_of = [0, *range(1, len(players) + 1), *(players.ids + 1).tolist()]
        clauses = [
            frozenset(variable_of[lit] if lit > 0 else -variable_of[-lit] for lit in clause)
            for clause in clauses_of(rule, [*players.names, *game.box.schema.names])
        ]
        found.append((rule, [clause for clause in clauses if not _is_tautology(clause)]))
    return found


@dataclass(frozen=True)
class ReducedGame:
    """A game without its forced and null players, in which tied players count as one.

    The `bound` players, whom the clauses name, come first. The rest may join any coalition.

    Attributes:
        has_pair: `[count]` whether any feasible coalition stays so when the player joins it.
        index: `[p]` where each player of the whole game stands in this one; -1 for one that is in
            every feasible coalition, in none, or null.
        always_in: `[p]`.
        is_null: `[p]` those that neither the value function nor a rule looks at. Leaving them out
            changes no value.
    """

    clauses: Clauses
    bound: int
    has_pair: Mask
    index: NDArray[np.int64]
    always_in: Mask
    is_null: Mask

    @classmethod
    def of(cls, rules: Sequence[tuple[Rule, Clauses]], used: Mask) -> "ReducedGame":
        """From `clauses_by_rule`, and `[p]` whether each player can change a coalition's value."""
        everyone = range(len(used))
        clauses = [clause for _, of_rule in rules for clause in of_rule]
        twins = _twins(rules, clauses, len(used))
        forced = {j: twin for j, twin in twins.items() if isinstance(twin, bool)}
        is_null = np.array([not used[j] and j not in twins for j in everyone])
        leader = {j: twins.get(j, j) for j in everyone if j not in forced and not is_null[j]}

        remaining = []
        for clause in clauses:
            literals = [(abs(literal) - 1, literal > 0) for literal in clause]
            merged = {(leader[j], sign) for j, sign in literals if j in leader}
            is_met = any(forced.get(j) == sign for j, sign in literals)
            if not is_met and len(merged) == len(dict(merged)):
                remaining.append(merged)
        bound = {j for merged in remaining for j, _ in merged}
        order = sorted(set(leader.values()), key=lambda j: (j not in bound, j))
        number = {j: i for i, j in enumerate(order)}
        renumbered = [
            frozenset((number[j] + 1) * (2 * sign - 1) for j, sign in merged)
            for merged in remaining
        ]
        renumbered = list(dict.fromkeys(renumbered))

        has_pair = np.ones(len(number), bool)
        if bound:
            with Sat(len(bound), renumbered) as sat:
                for i in range(len(bound)):
                    has_pair[i] = sat.solve([sat.switch(without(renumbered, i))]) is not None
        index = np.array([number[leader[j]] if j in leader else -1 for j in everyone])
        always_in = np.array([forced.get(j, False) for j in everyone])
        return cls(renumbered, len(bound), has_pair, index, always_in, is_null)

    @property
    def count(self) -> int:
        return len(self.has_pair)

    @property
    def free(self) -> int:
        return self.count - self.bound

    @cached_property
    def status(self) -> list[str]:
        has_pair = np.append(self.has_pair, True)[self.index]
        cases = [self.is_null, self.always_in, self.index < 0, ~has_pair, self.ties > 1]
        return list(
            np.select(cases, ["ok", "always_in", "always_out", "no_pair", "tied"], "ok").tolist()
        )

    @property
    def ties(self) -> NDArray[np.int64]:
        """`[p]` among how many players each one's value is split."""
        return np.bincount(self.index + 1)[self.index + 1]

    def patterns(self, most: int) -> Mask | None:
        """`[patterns, bound]` the bound players' feasible coalitions; None if there are more."""
        if not most:
            return None
        if not self.bound:
            return np.zeros((1, 0), bool)
        with Sat(self.bound, self.clauses) as sat:
            return sat.models(most)


def without(clauses: Clauses, player: int) -> Clauses:
    """What the others must obey, beyond the clauses, for a player to be free to come and go."""
    literals = {player + 1, -player - 1}
    return [clause - literals for clause in clauses if clause & literals]


def named_players(clauses: Clauses) -> list[int]:
    return sorted({abs(literal) - 1 for clause in clauses for literal in clause})


def infeasible_share(clauses: Clauses, coalitions: Mask) -> float:
    is_feasible = np.ones(len(coalitions), bool)
    for clause in clauses:
        literals = np.array(list(clause), np.int64)
        is_feasible &= (coalitions[:, abs(literals) - 1] == (literals > 0)).any(1)
    return float(1 - is_feasible.mean())


def _is_tautology(clause: frozenset[int]) -> bool:
    return any(-literal in clause for literal in clause)


def _twins(
    rules: Sequence[tuple[Rule, Clauses]], clauses: Clauses, players: int
) -> dict[int, int | bool]:
    """`Sat.twins` of the players that the rules name. Rules that conflict are refused."""
    if not clauses:
        return {}
    with Sat(players, clauses) as sat:
        first = sat.solve()
        if first is not None:
            return sat.twins(named_players(clauses), first)
    with Sat(players, []) as sat:
        switches = {sat.switch(of_rule): rule for rule, of_rule in rules}
        conflict = listing(switches[switch] for switch in sat.conflict(list(switches)))
    raise InputError(f"No coalition obeys these rules together: {conflict}.")


class Sat:
    """A SAT solver on clauses. Further groups of clauses can be switched on for one question."""

    def __init__(self, variables: int, clauses: Clauses) -> None:
        from pysat.solvers import Solver

        self.variables, self._last = variables, variables
        self._solver = Solver("glucose4", [sorted(clause) for clause in clauses])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._solver.delete()

    def switch(self, clauses: Iterable[Iterable[int]]) -> int:
        """A literal that turns these clauses on."""
        self._last += 1
        self._solver.append_formula([[-self._last, *sorted(clause)] for clause in clauses])
        return self._last

    def solve(self, assumed: Sequence[int] = (), near: Mask | None = None) -> Mask | None:
        if near is not None:
            self._solver.set_phases((np.arange(1, self.variables + 1) * (2 * near - 1)).tolist())
        # Ctrl-C is seen between two runs. `interrupts` says why PySAT must not handle it.
        for _ in range(_CONFLICTS // _CONFLICTS_AT_ONCE):
            self._solver.conf_budget(_CONFLICTS_AT_ONCE)
            is_satisfiable = self._solver.solve_limited(list(assumed), expect_interrupt=True)
            if is_satisfiable is not None:
                break
        else:
            raise InputError(
                "The rules with known(...) are too hard for a SAT solver. "
                "Use fewer or simpler ones."
            )
        if not is_satisfiable:
            return None
        model = np.array(self._solver.get_model()[: self.variables], np.int64) > 0
        return np.pad(model, (0, self.variables - len(model)))

    def models(self, most: int) -> Mask | None:
        """`[models, variables]`, or None if there are more. This uses the solver up."""
        found: list[Mask] = []
        while (model := self.solve()) is not None:
            if len(found) == most:
                return None
            found.append(model)
            self._solver.add_clause((np.arange(1, self.variables + 1) * (1 - 2 * model)).tolist())
        return np.array(found)

    def conflict(self, switches: list[int]) -> list[int]:
        """Switches that cannot all be on, none of which can be spared. Empty if all can."""
        if self.solve(switches) is not None:
            return []
        needed = sorted(self._solver.get_core())
        for candidate in list(needed):
            others = [switch for switch in needed if switch != candidate]
            if self.solve(others) is None:
                needed = others
        return needed

    def twins(self, variables: Sequence[int], first: Mask) -> dict[int, int | bool]:
        """Each variable's value in all models, or else the first one that always equals it."""
        # Each one's values in the models so far, as bits. Only those that agree need a question.
        seen = dict.fromkeys(variables, 0)

        def differs(*assumed: int) -> bool:
            model = self.solve(assumed)
            if model is not None:
                seen.update({v: 2 * bits + int(model[v]) for v, bits in seen.items()})
            return model is not None

        twins: dict[int, int | bool] = {}
        leaders: list[int] = []
        for v in variables:
            if not differs(-v - 1 if first[v] else v + 1):
                twins[v] = bool(first[v])
                continue
            for u in leaders:
                if seen[u] == seen[v] and not (differs(u + 1, -v - 1) or differs(-u - 1, v + 1)):
                    twins[v] = u
                    break
            else:
                twins[v] = v
                leaders.append(v)
        return twins
