"""The game in which a coalition is worth 1 if its values force the prediction, and else 0."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.distributions.draws import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError
from xai_torch.models.box import BlackBox
from xai_torch.models.leaves import leaves_of
from xai_torch.models.trees import TreeEnsemble
from xai_torch.rules.conditions import Condition
from xai_torch.rules.values import ValueRules
from xai_torch.verification.cases import Case, Prover, domain_of, widened
from xai_torch.verification.ensemble import Ensemble
from xai_torch.verification.goal import Goal

MAX_POINTS = 2**18
_NODES = 100_000


class AbductiveGame:
    """Decided over the whole domain: by proofs on one tree, else by visiting every point."""

    size, calls = 0, 0

    def __init__(self, box: BlackBox, column: int, rules: ValueRules, data: Marginals) -> None:
        self._rules, self._data, self._domain = rules, data, domain_of(data)
        self._goal, self._prover = Goal(box, column, 0.0 if box.classes is None else None), None
        self.features = list(range(len(self._domain)))
        if (
            isinstance(core := box.core, TreeEnsemble)
            and len(core.roots) == 1
            and (leaves := leaves_of(core))
        ):
            self._prover = Prover(Ensemble(core, leaves), self._goal, rules, data)
            self.features = self._prover.features
        else:
            self._values([math.nan] * len(self._domain), self._domain)
        self.notes = [
            "A coalition is worth 1 if no possible row that shares its values gets another prediction. Rows range over "
            "each category's levels and each number's range in the data, with gaps where the data has them."
        ]

    def worth(self, evaluator: Game, rows: Tensor, targets: Tensor, coalitions: Tensor) -> Tensor:
        if self._prover is None:
            forced = [
                self._by_points(evaluator, rows[i : i + 1], coalitions) for i in range(len(rows))
            ]
        else:
            cases = self._prover.cases(rows, self._goal.outcomes(evaluator, rows), _NODES)
            forced = [to_device(_by_proofs(case, coalitions.cpu().numpy()), rows) for case in cases]
        return torch.cat(
            [rows.new_zeros(0, len(coalitions)), *(own.double()[None] for own in forced)]
        )[..., None]

    def _by_points(self, evaluator: Game, row: Tensor, coalitions: Tensor) -> Tensor:
        cells = row[0].tolist()
        values = self._values(cells, widened(self._domain, cells, self._data.schema))
        varying = [j for j, own in enumerate(values) if len(own) > 1]
        codes = (
            np.indices([len(values[j]) for j in varying])
            .reshape(len(varying), math.prod(map(len, values)))
            .T
        )
        cells_of = np.array(
            [np.array(values[j])[own] for j, own in zip(varying, codes.T, strict=True)]
        ).reshape(codes.T.shape)
        changes, columns = to_device(cells_of.T, row), to_device(np.array(varying, np.int64), row)
        own = self._goal.outcomes(evaluator, row)

        def overturns(units: Tensor) -> Tensor:
            points = row.expand(len(units), -1).index_copy(1, columns, changes[units])
            possible = self._rules.obeyed(points)
            found = self._goal.outcomes(evaluator, points, possible)
            # A model may round differently in another batch.
            rounding = (
                0
                if self._goal.tolerance is None
                else 8 * self._goal.box.outputs.epsilon * own.abs()
            )
            return possible & ((found - own).abs() > rounding)

        # Each feature's first value is the row's own.
        is_wrong = evaluator.map(overturns, len(codes)).cpu().numpy()
        bits = 1 << np.arange(len(varying))
        can_change = np.zeros(1 << len(varying), bool)
        can_change[(codes[is_wrong] > 0) @ bits] = True
        for bit in bits:
            # Releasing more features can change whatever releasing fewer can.
            halves = can_change.reshape(-1, 2, bit)
            halves[:, 1] |= halves[:, 0]
        return to_device(~can_change[~coalitions.cpu().numpy()[:, varying] @ bits], row)

    def _values(self, row: list[float], domain: tuple[Condition, ...]) -> list[list[float]]:
        """Each feature's values, the row's first."""
        values, points = [], 1.0
        for j, (feature, own) in enumerate(zip(self._data.schema.features, domain, strict=True)):
            listed = self._data.distinct(j).tolist() if feature.seen_only else sorted(own.levels)
            is_span = own.has_numbers and not feature.seen_only
            span = (
                (own.high - own.low + 1 if own.whole or own.low == own.high else math.inf)
                if is_span
                else 0
            )
            if (points := points * (len(listed) + span + own.gap)) > MAX_POINTS:
                cause = (
                    f"{feature.name!r} is continuous"
                    if span == math.inf
                    else f"it has over {MAX_POINTS:,} points"
                )
                raise InputError(
                    f'value="abductive" needs one tree or a small discrete domain, but {self._goal.box.name} is not '
                    f"one tree, and {cause}. Judging by the data's rows would credit unused features."
                )
            listed += [own.low + step for step in range(int(span))] + [math.nan] * own.gap
            values.append(
                [
                    row[j],
                    *(
                        x
                        for x in listed
                        if x != row[j] and not (math.isnan(x) and math.isnan(row[j]))
                    ),
                ]
            )
        return values


def _by_proofs(case: Case, coalitions: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A proof settles all larger coalitions too, and a witness all that it agrees with."""
    forced, is_open = np.zeros(len(coalitions), bool), np.ones(len(coalitions), bool)
    for number in coalitions.sum(1).argsort(kind="stable"):
        if not is_open[number]:
            continue
        case.left = _NODES
        answer = case.release(np.flatnonzero(~coalitions[number]).tolist())
        if not answer.is_sure:
            raise InputError(
                'value="abductive" could not decide a coalition under these rules. Simplify their arithmetic.'
            )
        if answer.witness is None:
            settled = coalitions[:, coalitions[number]].all(1)
            forced |= settled
        else:
            settled = ~coalitions[:, sorted(case.changes(answer.witness))].any(1)
        is_open &= ~settled
    return forced
