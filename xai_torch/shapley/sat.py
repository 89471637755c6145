"""Questions about clauses that a SAT solver answers."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from xai_torch.errors import InputError
from xai_torch.rules.membership import Clauses

Mask = NDArray[np.bool_]
_CONFLICTS, _CONFLICTS_AT_ONCE = 200_000, 5000


class Sat:
    """Clauses over `variables`. Further groups of clauses can be switched on for one question."""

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
                "The rules with known(...) are too hard for a SAT solver. Use fewer or simpler ones."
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
            if self.solve(others := [switch for switch in needed if switch != candidate]) is None:
                needed = others
        return needed

    def twins(self, variables: Sequence[int], first: Mask) -> dict[int, int | bool]:
        """For each variable, its value in all models, or else the first variable that always equals it."""
        # Each variable's values in the models so far, as bits. Only those that agree there need a question.
        seen = dict.fromkeys(variables, 0)

        def differs(*assumed: int) -> bool:
            if (model := self.solve(assumed)) is not None:
                seen.update({v: 2 * bits + int(model[v]) for v, bits in seen.items()})
            return model is not None

        twins: dict[int, int | bool] = {}
        for v in variables:
            if not differs(-v - 1 if first[v] else v + 1):
                twins[v] = bool(first[v])
                continue
            leaders = (
                u
                for u, twin in twins.items()
                if twin == u and not isinstance(twin, bool) and seen[u] == seen[v]
            )
            twins[v] = next(
                (u for u in leaders if not (differs(u + 1, -v - 1) or differs(-u - 1, v + 1))), v
            )
        return twins
