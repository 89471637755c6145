"""`PAXp`'s arguments that name features, read and checked."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.data.schema import Schema
from xai_torch.distributions.marginals import Marginals, Uniform
from xai_torch.distributions.weighted import Weighted
from xai_torch.errors import InputError, listing, require_choice, require_number


def distribution_of(distribution: Any, schema: Schema, rows: Tensor) -> tuple[str, Marginals]:
    if isinstance(distribution, Mapping | list | tuple | np.ndarray | Tensor):
        return "weights", Weighted(schema, rows, distribution)  # type: ignore[arg-type]
    require_choice("distribution", distribution, ["marginals", "uniform"])
    return distribution, (Uniform if distribution == "uniform" else Marginals)(schema, rows)


def costs_of(costs: Any, names: Sequence[str]) -> list[float]:
    if isinstance(costs, Mapping | pd.Series):
        given = {str(name): cost for name, cost in costs.items()}
        positions_of("costs", list(given), names)
        costs = [given.get(name, 1) for name in names]
    costs = (
        [1] * len(names)
        if costs is None
        else costs.tolist()
        if isinstance(costs, Tensor | np.ndarray)
        else costs
    )
    if not isinstance(costs, list | tuple) or len(costs) != len(names):
        raise InputError(
            f"costs needs a number for each of the {len(names)} features, or a dict by name."
        )
    for name, cost in zip(names, costs, strict=True):
        require_number(f"The cost of {name!r}", cost, "[0, inf)")
    return list(map(float, costs))


def positions_of(argument: str, chosen: Any, names: Sequence[str]) -> set[int]:
    chosen = [str(name) for name in ([chosen] if isinstance(chosen, str | int) else chosen)]
    if unknown := [repr(name) for name in chosen if name not in names]:
        raise InputError(
            f"{argument} names {listing(unknown)}, which is no feature. Features: {listing(names)}."
        )
    return set(map(names.index, chosen))


def masks_of(mask: Any, rows: Tensor) -> Tensor:
    masks = mask if isinstance(mask, Tensor) else np.array(mask)
    if masks.shape not in (rows.shape, rows.shape[1:]) or ((masks != 0) & (masks != 1)).any():
        raise InputError(
            f"mask must hold booleans in the shape {list(rows.shape)}. It has {list(masks.shape)}."
        )
    return torch.as_tensor(masks, device=rows.device).bool().expand_as(rows)
