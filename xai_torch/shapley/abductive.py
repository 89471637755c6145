"""The value function that is 1 if a coalition's values force the prediction, and else 0."""

import math

import numpy as np
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.feature_box import Region
from xai_torch.devices import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError
from xai_torch.models.leaves import leaves_of
from xai_torch.models.trees import TreeEnsemble
from xai_torch.shapley.membership import Mask
from xai_torch.shapley.value_functions import Batch, ValueFunction
from xai_torch.verification.decision import SameDecision
from xai_torch.verification.prover import Case, Prover, domain_of, extended
from xai_torch.verification.tree_verifier import TreeVerifier

MAX_POINTS = 2**18
_NODES = 100_000


class AbductiveValue(ValueFunction):
    """Decided over the whole domain: by proofs on one tree, else by visiting every point."""

    size = 0

    def __init__(self, game: Game, data: Marginals) -> None:
        box, core = game.box, game.box.core
        self._box, self._domain = box, domain_of(data)
        self._data = data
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
            self._values([math.nan] * len(self._domain), self._domain)

    def __call__(self, game: Game, batch: Batch, coalitions: Tensor) -> Tensor:
        rows, masks = batch.rows, coalitions.cpu().numpy()
        if self._prover is None:
            forced = [self._by_points(game, row[None], masks) for row in rows]
        else:
            cases = self._prover.cases(rows, self._decision.outcomes(game, rows), _NODES)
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

    def _by_points(self, game: Game, row: Tensor, coalitions: Mask) -> Mask:
        cells = row[0].tolist()
        values = self._values(cells, extended(self._domain, cells, self._data.schema))
        varying = [j for j, choices in enumerate(values) if len(choices) > 1]
        sizes = [len(values[j]) for j in varying]
        codes = np.indices(sizes).reshape(len(varying), math.prod(sizes))
        chosen = [np.array(values[j])[line] for j, line in zip(varying, codes, strict=True)]
        changes = to_device(np.reshape(chosen, codes.shape).T, row)
        columns = to_device(np.array(varying, np.int64), row)
        outcome = self._decision.outcomes(game, row)
        # A regressor may round differently in another batch.
        is_regressor = self._box.classes is None
        rounding = 8 * self._box.rounding(outcome) if is_regressor else 0

        def overturns(units: Tensor) -> Tensor:
            points = row.expand(len(units), -1).index_copy(1, columns, changes[units])
            possible = game.rules.obeyed(points)
            found = self._decision.outcomes(game, points, possible)
            return possible & ((found - outcome).abs() > rounding)

        is_overturned = game.map(overturns, codes.shape[1]).cpu().numpy()
        bits = 1 << np.arange(len(varying))
        can_change = np.zeros(1 << len(varying), bool)
        # Each feature's first value is the row's own.
        can_change[bits @ (codes[:, is_overturned] > 0)] = True
        for bit in bits:
            # Releasing more features can change whatever releasing fewer can.
            halves = can_change.reshape(-1, 2, bit)
            halves[:, 1] |= halves[:, 0]
        return np.asarray(~can_change[~coalitions[:, game.players.ids[varying]] @ bits])

    def _values(self, row: list[float], domain: Region) -> list[list[float]]:
        """Each feature's values, the row's first."""
        values, points = [], 1.0
        for j, (feature, side) in enumerate(zip(self._data.schema.features, domain, strict=True)):
            listed = self._data.distinct(j).tolist() if feature.seen_only else side.codes
            span = 0.0
            if side.has_numbers and not feature.seen_only:
                span = side.high - side.low + 1 if side.whole or side.low == side.high else math.inf
            points *= len(listed) + span + side.missing
            if points > MAX_POINTS:
                cause = f"it has over {MAX_POINTS:,} points"
                if span == math.inf:
                    cause = f"{feature.name!r} is continuous"
                raise InputError(
                    'value="abductive" needs one tree or a small discrete domain, but '
                    f"{self._box.name} is not one tree, and {cause}. Judging by the data's rows "
                    "would credit unused features."
                )
            listed += [side.low + step for step in range(int(span))]
            others = [value for value in listed if value != row[j]]
            if side.missing and not math.isnan(row[j]):
                others.append(math.nan)
            values.append([row[j], *others])
        return values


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
