"""Wrapping a model that need not answer where the rules forbid."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xai_torch.data.conversion import as_table
from xai_torch.data.inference import Hints, infer_schema
from xai_torch.data.layouts import Table
from xai_torch.errors import ModelError
from xai_torch.models.box import BlackBox
from xai_torch.models.wrapping import Device, box_for
from xai_torch.rules.language import RulesLike, split_rules
from xai_torch.rules.values import ValueRules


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

    All rows come first because rules are bound to a schema, and only the model knows which columns and levels count.
    """
    # A function keeps a column that it ignores if a rule names it.
    every = [rule for kind in split_rules(rules) for rule in kind]
    positions = [
        own for rule in every for own in rule.tree.scan_values(lambda value: isinstance(value, int))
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
