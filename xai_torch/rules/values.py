"""Rules on values as tensor predicates."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from xai_torch.data.schema import Schema
from xai_torch.errors import ROW, InputError, cell_error, listing
from xai_torch.rules.conditions import describe
from xai_torch.rules.formulas import bind
from xai_torch.rules.language import Rules


class ValueRules:
    """Rules bound to a schema. Only a rule that is definitely false is broken."""

    def __init__(self, rules: Rules, schema: Schema) -> None:
        self.rules, self.schema = list(rules), schema
        self.formulas = [bind(rule, schema) for rule in self.rules]
        self.tests = [test for formula in self.formulas for test in formula.tests()]
        self._features = [formula.features for formula in self.formulas]
        self.features = {j for used in self._features for j in used}
        self.groups = _connected(self._features)

    def __bool__(self) -> bool:
        return bool(self.rules)

    def constants(self, feature: int) -> list[float]:
        """What a feature is directly compared with."""
        tests = [test for test in self.tests if test.is_plain and test.features == {feature}]
        return sorted({constant for test in tests for constant in test.constants})

    def broken(self, rows: Tensor) -> Tensor:
        """`[..., rules]`. There must be a rule."""
        return torch.stack([truth(rows) == 0 for truth in self.formulas], -1)

    def obeyed(self, rows: Tensor) -> Tensor:
        """`[...]` whether each row is possible."""
        possible = rows.new_ones(rows.shape[:-1], dtype=torch.bool)
        return reduce(operator.and_, (truth(rows) > 0 for truth in self.formulas), possible)

    def require(self, rows: Tensor, names: Sequence[object] | None = None) -> None:
        """Refuse to explain a row that cannot exist."""
        if self and not self.obeyed(rows).all():
            row, rule = self.broken(rows).nonzero()[0].tolist()
            codes = rows[row].tolist()
            cells = listing(
                describe(self.schema.features[j], codes[j]) for j in sorted(self._features[rule])
            )
            message = (
                f"Row {ROW} breaks the rule {self.rules[rule]}: it has {cells or 'any values'}."
            )
            columns = ", ".join(self.schema.names[j] for j in sorted(self._features[rule]))
            raise cell_error(message, row if names is None else names[row], columns or None)

    def possible_rows(self, rows: Tensor, role: str) -> tuple[Tensor, tuple[str, ...]]:
        """The rows that obey the rules, and a note on how many did not."""
        obeyed = self.obeyed(rows)
        if not (dropped := int((~obeyed).sum())):
            return rows, ()
        culprits = listing(
            rule
            for rule, hit in zip(self.rules, self.broken(rows).any(0).tolist(), strict=True)
            if hit
        )
        if dropped == len(rows):
            raise InputError(f"Every row of the {role} breaks a rule. Check {culprits}.")
        note = f"{dropped:,} of {len(rows):,} rows of the {role} were left out for breaking {culprits}."
        return rows[obeyed], (note,)

    def repair(self, hybrids: Tensor, rows: Tensor) -> Tensor:
        """Copy the possible `rows` onto each connected group of rules that a hybrid breaks."""
        restores = np.zeros((len(self.rules), hybrids.shape[-1]), np.float32)
        for rule, group in enumerate(self.groups):
            restores[rule, list(group)] = 1
        return torch.where(
            self.broken(hybrids).float() @ torch.from_numpy(restores).to(rows.device) > 0,
            rows,
            hybrids,
        )


def _connected(features: list[set[int]]) -> list[set[int]]:
    """For each rule, the features of all rules that are linked to it through shared ones."""
    groups: list[set[int]] = []
    for used in features:
        groups = [g for g in groups if not g & used] + [
            used.union(*(g for g in groups if g & used))
        ]
    return [next((group for group in groups if group & used), used) for used in features]
