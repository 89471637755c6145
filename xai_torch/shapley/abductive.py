"""The value function that is 1 if a coalition's values force the prediction, and else 0."""

import numpy as np
import torch
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.devices import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError
from xai_torch.models.leaves import leaves_of
from xai_torch.models.trees import TreeEnsemble
from xai_torch.shapley.membership import Mask
from xai_torch.shapley.value_functions import Batch, ValueFunction
from xai_torch.verification.decision import SameDecision
from xai_torch.verification.enumeration import Enumerator, changed_features, value_count
from xai_torch.verification.prover import Case, Prover
from xai_torch.verification.tree_verifier import TreeVerifier

MAX_POINTS = 2**18
_NODES = 100_000


class AbductiveValue(ValueFunction):
    """Decided over the whole domain: by proofs on one tree, else by visiting every point."""

    size = 0

    def __init__(self, game: Game, data: Marginals) -> None:
        box, core = game.box, game.box.core
        self._box, self._data = box, data
        self._decision = SameDecision(
            box, game.target.argument, 0.0 if box.classes is None else None
        )
        self._prover = None
        self.used = np.ones(len(game.players), bool)
        if isinstance(core, TreeEnsemble) and len(core.roots) == 1 and (leaves := leaves_of(core)):
            self._prover = Prover(
                TreeVerifier(core, leaves), game.using(target=self._decision), data
            )
            self.used = np.isin(range(len(game.players)), self._prover.players)
        else:
            # A domain that is too large is refused at once.
            self._enumerator(game)

    def __call__(self, game: Game, batch: Batch, coalitions: Tensor) -> Tensor:
        rows, masks = batch.rows, coalitions.cpu().numpy()
        prover = self._prover or self._enumerator(game)
        cases = prover.cases(rows, self._decision.outcomes(game, rows), _NODES)
        if isinstance(prover, Enumerator):
            forced = [self._by_points(prover, case, masks) for case in cases]
        else:
            forced = [_by_proofs(case, masks) for case in cases]
        return to_device(np.array(forced, float).reshape(len(rows), len(masks), 1), rows)

    def ends(self, game: Game, batch: Batch) -> Tensor:
        raise InputError(
            "The abductive game's ends are 0 and 1 by definition, so there is nothing to check."
        )

    def notes(self, game: Game, batch: Batch) -> list[str]:
        notes = [
            "A coalition's value is 1 if no possible row that shares its values gets another "
            "prediction. Rows range over each category's levels and each number's range in the "
            "data, with missing values where the data has them."
        ]
        if self._prover is None and any(one.seen_only for one in self._data.schema.features):
            notes.append("A whole number that may be an id takes only the data's values.")
        return notes

    def _enumerator(self, game: Game) -> Enumerator:
        """A new one each time, as it keeps the answers of a model that may change."""
        enumerator = Enumerator(game.using(target=self._decision), self._data, None)
        enumerator.limit = MAX_POINTS
        if enumerator.obstacle is not None:
            raise self._refusal(enumerator.obstacle)
        return enumerator

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            'value="abductive" needs one tree or a small discrete domain, but '
            f"{self._box.name} is not one tree, and {cause}. Judging by the data's rows "
            "would credit unused features."
        )

    def _by_points(self, enumerator: Enumerator, case: Case, coalitions: Mask) -> Mask:
        features = [j for j in enumerator.features if value_count(case.domain[j]) > 1]
        # A regressor may round differently in another batch.
        rounding = 0.0
        if self._box.classes is None:
            rounding = 8 * float(self._box.rounding(torch.tensor(case.outcome, device="cpu")))
        too_wide = f"a row widens the domain to over {MAX_POINTS:,} points"
        if 1 << len(features) > MAX_POINTS:
            raise self._refusal(too_wide)
        can_change = np.zeros(1 << len(features), bool)
        for part in enumerator.outcomes(case.domain, case.row):
            if part is None:
                raise self._refusal(too_wide)
            grid, outcomes = part
            is_overturned = np.abs(outcomes - case.outcome) > rounding
            can_change[changed_features(grid, case.row, features)[is_overturned]] = True
        bits = 1 << np.arange(len(features))
        for bit in bits:
            # Releasing more features can change whatever releasing fewer can.
            halves = can_change.reshape(-1, 2, bit)
            halves[:, 1] |= halves[:, 0]
        return np.asarray(~can_change[~coalitions[:, enumerator.game.players.ids[features]] @ bits])


def _by_proofs(case: Case, coalitions: Mask) -> Mask:
    """A proof settles all larger coalitions too, and a witness all that it agrees with."""
    forced, is_open = np.zeros(len(coalitions), bool), np.ones(len(coalitions), bool)
    for number in coalitions.sum(1).argsort(kind="stable"):
        if not is_open[number]:
            continue
        case.left = _NODES
        answer = case.release(np.flatnonzero(~coalitions[number]).tolist())
        if not answer.is_sure:
            raise InputError(
                'value="abductive" could not decide a coalition under these rules. '
                "Simplify their arithmetic."
            )
        if answer.witness is None:
            settled = coalitions[:, coalitions[number]].all(1)
            forced |= settled
        else:
            settled = ~coalitions[:, sorted(case.changes(answer.witness))].any(1)
        is_open &= ~settled
    return forced
