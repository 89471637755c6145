"""The branch and bound for many rows in one call, on all threads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.verification.decision import OutputConstraint
from xai_torch.verification.tree_verifier import TreeVerifier

if TYPE_CHECKING:
    from xai_torch.verification.branching import Searches

Array = NDArray[Any]
_NANOSECONDS_A_LEAF = 100


class RowSearches:
    """Asks whether any point of a region meets one of a row's constraints. It knows no rules."""

    def __init__(
        self, verifier: TreeVerifier, constraints: Sequence[Sequence[OutputConstraint]]
    ) -> None:
        self._verifier = verifier
        # Rows with the same directions are searched together.
        groups: dict[tuple[tuple[float, ...], ...], int] = {}
        self._groups = np.zeros(len(constraints), np.int64)
        self._targets = np.zeros((max([0, *map(len, constraints)]), len(constraints)), np.int64)
        for row, ways in enumerate(constraints):
            directions = tuple(way.direction for way in ways)
            self._groups[row] = groups.setdefault(directions, len(groups))
            self._targets[: len(ways), row] = list(map(verifier.target, ways))
        self._directions = list(groups)

    def run(self, rows: Array, regions: Array, budgets: Array) -> "Searches":
        """For `[tests]` positions of rows, their `[tests, words]` regions, and nodes to spend."""
        from xai_torch.kernels import shared_out

        searches, groups = self._verifier.searches(regions, budgets), self._groups[rows]
        order = groups.argsort(kind="stable")

        def work(part: slice) -> None:
            try:
                for group in np.unique(groups[order[part]]).tolist():
                    tests = order[part][groups[order[part]] == group]
                    for k, direction in enumerate(self._directions[group]):
                        targets = self._targets[k, rows[tests]]
                        self._verifier.search(searches, direction, tests, targets)
            except BaseException:
                # Ctrl-C reaches only the main thread. This ends the searches of the others.
                searches.left[:] = 0
                raise

        leaves = len(self._verifier.boxes.tree)
        shared_out(work, len(rows), _NANOSECONDS_A_LEAF * leaves * len(self._targets))
        return searches
