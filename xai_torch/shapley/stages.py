"""Joins cheap ordinary values with the rule-aware ones of a few rows and features."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from xai_torch.distributions.draws import to_device
from xai_torch.shapley.result import Attribution
from xai_torch.shapley.shared import close_gap, residual_of
from xai_torch.shapley.solver import Solver
from xai_torch.wording import counted


def merged(
    first: Attribution, second: Attribution, rows: Tensor, wanted: list[int], solver: Solver
) -> Attribution:
    """`second` is of these `rows`. Where it was sampled, it has values for the `wanted` features alone."""
    player_of = solver.players.player_of
    is_settled = (
        np.isin(player_of, [-1, *player_of[wanted]])
        | np.isin(second.status, ["no_pair"])
        | second.exact
    )
    is_new = to_device(is_settled, rows)
    raw = torch.where(is_new, second.raw_values, first.values[rows])
    values = close_gap(raw, second.predictions - second.base_values) if solver.closes_gap else raw
    new = {
        "values": values,
        "raw_values": raw,
        "stderr": torch.where(is_new, second.stderr, first.stderr[rows]),
        "base_values": second.base_values,
        "predictions": second.predictions,
        "residual": residual_of(values, second.base_values, second.predictions),
    }
    note = (
        f"The rules were applied to {counted(int(is_settled.sum()), 'feature')} of {counted(len(rows), 'row')}, as "
        "`refined` says, and `status` is about those. All other values are ordinary ones from a small budget."
    ) + " On those rows, all values were then scaled to add up." * (
        solver.closes_gap and not is_settled.all()
    )
    return replace(
        first,
        **{name: getattr(first, name).index_copy(0, rows, part) for name, part in new.items()},
        notes=(note, *second.notes),
        status=second.status,
        exact=first.exact and second.exact,
        design=second.design,
        convergence=second.convergence,
        refined=torch.zeros_like(first.rows, dtype=torch.bool).index_copy(
            0, rows, is_new.expand(len(rows), -1)
        ),
    )
