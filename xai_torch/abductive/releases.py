"""Proofs on trees for many rows at once: can the features outside a mask change the outcome?"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.abductive.oracles import Candidates
from xai_torch.devices import to_device
from xai_torch.verification.decision import decision_of
from xai_torch.verification.prover import Case
from xai_torch.verification.row_searches import RowSearches
from xai_torch.verification.tree_verifier import TreeVerifier

if TYPE_CHECKING:
    from xai_torch.verification.branching import Searches

Array = NDArray[Any]


class ReleaseOracle:
    """Answers as `proof_oracle` does, for candidates without ranges.

    The compiled search knows no rule, and not how the model rounds. So its witnesses are checked
    together, and only a question whose witness fails goes to its `Case`.
    """

    def __init__(self, verifier: TreeVerifier, cases: Sequence[Case]) -> None:
        self._verifier = verifier
        self._cases = cases
        self._game = cases[0].prover.game.using()
        self._at_rows = np.stack([verifier.words(case.at_row) for case in cases])
        self._domains = np.stack([verifier.words(case.domain) for case in cases])
        self._rows = np.array([case.row for case in cases])
        self._outcomes = np.array([case.outcome for case in cases])
        self._least = np.array([[box.low for box in case.domain] for case in cases])
        self._is_whole = np.array([[box.whole for box in case.domain] for case in cases])
        self._first_words = verifier.boxes.words[:-1].astype(np.int64)
        self._word_counts = np.diff(verifier.boxes.words)
        self._searches = RowSearches(verifier, [case.constraints for case in cases])
        # For each row, the features that its last proof kept.
        self._proved = np.zeros(self._rows.shape, bool)
        self._proved[:, cases[0].prover.features] = True

    def __call__(self, candidates: Candidates) -> tuple[Tensor, Tensor]:
        from xai_torch.verification.branching import FOUND, NONE

        rows, masks = candidates.rows.cpu().numpy(), candidates.masks.cpu().numpy()
        kept = self._game.players.expand(candidates.masks).cpu().numpy()
        cases = [self._cases[row] for row in rows.tolist()]
        budgets = np.array([case.allowance for case in cases], np.int64)
        searches = self._searches.run(rows, self._unproved(rows, kept), budgets.copy())
        is_proof, is_refuted = searches.verdicts == NONE, searches.verdicts == FOUND
        is_doubted = is_refuted.copy()
        if not self._game.rules:
            is_doubted &= searches.excess <= self._verifier.doubt
        if is_doubted.any():
            points = self._witnesses(searches, is_doubted, rows[is_doubted])
            is_doubted[is_doubted] = ~self._overturn(points, rows[is_doubted], candidates.masks)
        for test, nodes in enumerate((budgets - searches.left).tolist()):
            if is_doubted[test]:
                answer = cases[test].release(np.flatnonzero(~masks[test]).tolist())
                is_proof[test], is_refuted[test] = answer.is_proof, answer.witness is not None
            else:
                cases[test].left -= nodes
        self._proved[rows[is_proof]] = kept[is_proof]
        bounds = to_device(np.array([is_proof, ~is_refuted], float), candidates.masks)
        return bounds[0], bounds[1]

    def _unproved(self, rows: Array, kept: Array) -> Array:
        """Each region's words. If it frees one feature more than a proof, that one must move."""
        at_rows = self._at_rows[rows]
        regions = np.where(kept.repeat(self._word_counts, 1), at_rows, self._domains[rows])
        moves = self._proved[rows] & ~kept
        moves &= moves.sum(1, keepdims=True) == 1
        moves &= self._by_feature(regions & ~at_rows)
        return np.where(moves.repeat(self._word_counts, 1), regions & ~at_rows, regions)

    def _by_feature(self, regions: Array) -> Array:
        """`[n, d]` whether each feature has a cell."""
        return np.asarray(np.bitwise_or.reduceat(regions, self._first_words, 1) != 0)

    def _witnesses(self, searches: "Searches", tests: Array, rows: Array) -> Array:
        """`[n, d]` a point of each part that was found, with the row's own values where it can."""
        low, high = self._verifier.cell_ends[:, searches.points[tests]]
        is_whole, values = self._is_whole[rows], self._rows[rows]
        low, high = np.where(is_whole, np.ceil(low), low), np.where(is_whole, np.floor(high), high)
        # A category has no least number, and takes its cell's code.
        least = np.where(np.isfinite(self._least[rows]), self._least[rows], low)
        moved = np.where(np.isnan(values), least, values).clip(low, high)
        stays = self._by_feature(searches.regions[tests] & self._at_rows[rows])
        return np.where(stays, values, moved)

    def _overturn(self, points: Array, rows: Array, like: Tensor) -> Array:
        """Whether each point is possible, and has another outcome than its row."""
        game, decision = self._game, decision_of(self._game)
        inputs = to_device(points, like)
        possible = game.possible(inputs)
        outcomes = decision.outcomes(game, inputs, possible)
        overturns = ~decision.agree(outcomes, to_device(self._outcomes[rows], like))
        return (overturns if possible is None else overturns & possible).cpu().numpy()
