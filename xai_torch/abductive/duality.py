"""A row's AXps and CXps are each other's minimal hitting sets. SAT and MaxSAT turn the ones known into the next."""

from collections.abc import Iterable, Sequence
from functools import partial

from xai_torch.interrupts import interruptible
from xai_torch.verification.cases import Case, Point

Features = frozenset[int]
_COST_STEPS = 10**4
# Any sufficient set is a constraint on contrasts, so finding one is not worth a long search.
_QUICK_NODES = 8


def shrunk_contrast(case: Case, witness: Point) -> tuple[Point, bool]:
    """A witness with as few of its changes as will do, and whether each of those was proved to be needed."""
    is_minimal = True
    for j in sorted(changed := case.changes(witness)):
        if j in changed:
            answer = case.release(changed - {j})
            witness, is_minimal = answer.witness or witness, is_minimal and answer.is_sure
            changed = case.changes(witness)
    return witness, is_minimal


def grown_release(
    case: Case, free: Features, features: Iterable[int], most: int | None = None
) -> tuple[Features, bool]:
    """As many `features` as can be released with `free`, and whether each other one was proved to be needed."""
    is_maximal = True
    for j in features:
        if j not in free:
            answer = case.release(free | {j}, most)
            free, is_maximal = (
                free | {j} if answer.is_proof else free,
                is_maximal and answer.is_sure,
            )
    return free, is_maximal


def cheapest_reason(case: Case, best: Features, costs: Sequence[float]) -> tuple[Features, bool]:
    """A reason that is no worse than `best`, and whether it was proved to be a minimum."""
    features = frozenset(case.prover.features)
    with _HittingSets(case, costs) as sets:
        while (candidate := sets.cheapest()) is not None:
            if sets.price(candidate) >= sets.price(best):
                return best, True
            answer = case.release(features - candidate)
            if answer.witness is None:
                return (candidate, True) if answer.is_sure else (best, False)
            sets.add(case.changes(shrunk_contrast(case, answer.witness)[0]))
    return best, False


def smallest_contrast(case: Case, best: Point, movable: Features) -> tuple[Point, bool]:
    """A witness with no more changes than `best`, and whether none was proved to have fewer."""
    with _HittingSets(case, [1.0] * len(case.row)) as sets:
        while (candidate := sets.cheapest()) is not None:
            if len(candidate) >= len(case.changes(best)):
                return best, True
            answer = case.release(candidate)
            if not answer.is_proof:
                return answer.witness or best, answer.is_sure
            sets.add(movable - grown_release(case, candidate, sorted(movable), _QUICK_NODES)[0])
    return best, False


def enumerated(case: Case, limit: int) -> tuple[list[Features], list[Features], bool]:
    """Up to `limit` AXps and CXps in all, each proved minimal, and whether there are no others."""
    from pysat.solvers import Solver

    features = case.prover.features
    axps: list[Features] = []
    cxps: list[Features] = []
    is_complete = True
    # A variable says that its feature is released. The clauses shut out what is known to hold or to fail.
    with Solver("minisat22") as unexplored:
        while interruptible(
            partial(unexplored.solve_limited, expect_interrupt=True), unexplored.interrupt
        ):
            if len(axps) + len(cxps) >= limit or case.left <= 0:
                return axps, cxps, False
            free = frozenset(
                literal - 1 for literal in unexplored.get_model() if literal > 0
            ) & frozenset(features)
            answer = case.release(free)
            if answer.witness is not None:
                witness, is_minimal = shrunk_contrast(case, answer.witness)
                cxps += [case.changes(witness)] * is_minimal
                unexplored.add_clause([-j - 1 for j in case.changes(witness)])
            elif answer.is_sure:
                free, is_minimal = grown_release(case, free, features)
                axps += [frozenset(features) - free] * is_minimal
                unexplored.add_clause([j + 1 for j in features if j not in free])
            else:
                is_minimal = False
                unexplored.add_clause([-j - 1 if j in free else j + 1 for j in features])
            is_complete &= is_minimal
            # Starting from everything and from nothing in turn finds both kinds early.
            unexplored.set_phases(
                [(j + 1) * (1 if len(axps) > len(cxps) else -1) for j in features]
            )
    return axps, cxps, is_complete


class _HittingSets:
    """The cheapest set that meets all those added, and among equals the smallest. Each one costs a case's budget."""

    def __init__(self, case: Case, costs: Sequence[float]) -> None:
        from pysat.examples.rc2 import RC2
        from pysat.formula import WCNF

        features, formula = case.prover.features, WCNF()
        steps = [
            round(_COST_STEPS * cost / (max(costs) or 1)) * (len(set(costs)) > 1) for cost in costs
        ]
        self._weights = {j: steps[j] * (len(features) + 1) + 1 for j in features}
        for j in features:
            formula.append([-j - 1], weight=self._weights[j])
        self._case, self._solver, self._count = case, RC2(formula), 0

    def __enter__(self) -> "_HittingSets":
        return self

    def __exit__(self, *_: object) -> None:
        self._solver.delete()

    def price(self, features: Features) -> int:
        return sum(self._weights.get(j, 1) for j in features)

    def add(self, features: Features) -> None:
        self._solver.add_clause([j + 1 for j in features])
        self._count += 1

    def cheapest(self) -> Features | None:
        """None if the budget has run out."""
        self._case.left -= self._count
        if not self._count:
            return frozenset()
        if self._case.left <= 0:
            return None
        model = interruptible(
            partial(self._solver.compute, expect_interrupt=True), self._solver.interrupt
        )
        return frozenset(literal - 1 for literal in model if literal > 0)
