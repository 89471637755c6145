"""Rules on values as tensor predicates, and wrapping a model that may fail where they do."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch.data.conversion import as_table
from xai_torch.data.inference import Hints
from xai_torch.data.layouts import Table
from xai_torch.data.schema import Schema, infer_schema
from xai_torch.errors import ROW, InputError, ModelError, cell_error, listing
from xai_torch.models.box import BlackBox
from xai_torch.models.wrapping import Device, box_for
from xai_torch.rules.conditions import describe
from xai_torch.rules.formulas import bind
from xai_torch.rules.language import Rules, RulesLike, split_rules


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
        for truth in self.formulas:
            possible = possible & (truth(rows) > 0)
        return possible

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
        dropped = int((~obeyed).sum())
        if not dropped:
            return rows, ()
        broken = listing(compress(self.rules, self.broken(rows).any(0).tolist()))
        if dropped == len(rows):
            raise InputError(f"Every row of the {role} breaks a rule. Check {broken}.")
        share = f"{dropped:,} of {len(rows):,} rows of the {role}"
        return rows[obeyed], (f"{share} were left out for breaking {broken}.",)

    def repair(self, inputs: Tensor, rows: Tensor) -> Tensor:
        """Copy the possible `rows` onto each connected group of rules that an input breaks."""
        restores = np.zeros((len(self.rules), inputs.shape[-1]), np.float32)
        for rule, group in enumerate(self.groups):
            restores[rule, list(group)] = 1
        is_restored = self.broken(inputs).float() @ torch.from_numpy(restores).to(rows.device) > 0
        return torch.where(is_restored, rows, inputs)


def _connected(features: list[set[int]]) -> list[set[int]]:
    """For each rule, the features of all rules that are linked to it through shared ones."""
    groups: list[set[int]] = []
    for used in features:
        joined = used.union(*(group for group in groups if group & used))
        groups = [*(group for group in groups if not group & used), joined]
    return [next((group for group in groups if group & used), used) for used in features]


def box_under_rules(
    model: Any,
    data: Table,
    rules: RulesLike,
    output: str | None = None,
    classes: Sequence[Any] | None = None,
    hints: Hints | None = None,
    device: Device = None,
) -> BlackBox:
    """`box_for`, which probes only the possible rows of `data` if the model fails on others.

    All rows come first, since only the model knows the columns and levels that rules are bound to.
    """
    # A function keeps a column that it ignores if a rule names it.
    every = [rule for kind in split_rules(rules) for rule in kind]
    positions = [
        j for rule in every for j in rule.tree.scan_values(lambda value: isinstance(value, int))
    ]
    hints = replace(
        hints or Hints(),
        rules=[rule.statement for rule in every],
        numbered=max(positions, default=-1) + 1,
    )
    try:
        return box_for(model, data, output, classes, hints, device=device)
    except ModelError:
        on_values = split_rules(rules)[0]
        if not on_values or isinstance(model, BlackBox):
            raise
        schema = infer_schema(data, hints)
        rows = schema.encode(data)
        possible, dropped = ValueRules(on_values, schema).possible_rows(rows, "data")
        if not dropped:
            raise
    hints = replace(hints, others=[data, *hints.others])
    return box_for(model, as_table(schema, possible), output, classes, hints, device=device)
