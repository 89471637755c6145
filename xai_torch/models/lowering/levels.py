"""What a pipeline's steps make of each level of each category, found by running them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from xai_torch.data.features import Feature
from xai_torch.data.schema import Schema, with_unseen
from xai_torch.models.arithmetic import Chain, apply_each

_BLOCK = 512


@dataclass(frozen=True)
class Inputs:
    """The inputs of a model's trees or first layer, each a function of one feature.

    Attributes:
        feature: `[inputs]`.
        chains: For a number, all that is done to it. For a category, what is done to its entry in `outputs`.
        counts: `[features]` levels; 0 for a number.
        outputs: `[slots, lanes]` the steps' outputs, with a line for each level, then for any other, then for a gap.
        lane: `[inputs]` columns of `outputs`.
    """

    feature: NDArray[np.int64]
    chains: Sequence[Chain]
    counts: NDArray[np.int64]
    outputs: Any
    lane: NDArray[np.int64]

    def slot_values(self, inputs: Sequence[int]) -> Tensor:
        """`[levels + 2, inputs]` for inputs of one category."""
        count = self.counts[self.feature[inputs[0]]]
        values = self.outputs[:, self.lane[list(inputs)]].toarray()[[*range(count), -2, -1]]
        return apply_each([self.chains[i] for i in inputs], torch.from_numpy(values))


def with_stranger(schema: Schema, positions: Collection[int]) -> Schema:
    """A schema in which these categories have met one unseen level, if one of their kind can be made up."""
    strangers = {
        j: value for j in positions if (value := _stranger(schema.features[j])) is not None
    }
    trial = with_unseen(schema, list(strangers))
    for j, value in strangers.items():
        trial.features[j].admit(value)
    return trial


def tabulate(
    transform: Callable[[Tensor], Any], schema: Schema, row: Tensor, may_be_missing: Collection[int]
) -> tuple[Any, list[int], list[int]]:
    """`Inputs.outputs`, and the categories in which the steps take an unseen level, and a gap.

    Args:
        transform: The steps, on encoded rows.
        schema: From `with_stranger`.
        row: `[1, features]` from the data, to fill the numbers' columns.
    """
    counts = row.new_tensor([len(feature.levels or ()) for feature in schema.features])
    row = torch.where(counts > 0, 0.0, row)
    codes = torch.arange(int(counts.max()), device=row.device)[:, None]
    blocks = [
        _matrix(
            transform(
                torch.where(counts > 0, codes[start : start + _BLOCK].minimum(counts - 1), row)
            )
        )
        for start in range(0, len(codes), _BLOCK)
    ]
    unseen = [j for j, feature in enumerate(schema.features) if feature.unseen]
    other, takes_unseen = _as_many_as_work(transform, row, counts, unseen)
    gap, takes_gaps = _as_many_as_work(
        transform, row, counts * torch.nan, [j for j in may_be_missing if counts[j]]
    )
    return sparse.vstack([*blocks, other, gap], "csc"), takes_unseen, takes_gaps


def _as_many_as_work(
    transform: Callable[[Tensor], Any], row: Tensor, codes: Tensor, features: list[int]
) -> tuple[Any, list[int]]:
    """The steps' output when all `features` that the steps let take their entry of `codes` do so, and those."""

    def output(chosen: list[int]) -> Any:
        changed = row.clone()
        changed[0, chosen] = codes[chosen]
        return _matrix(transform(changed))

    def working(chosen: list[int]) -> list[int]:
        try:
            output(chosen)
        except (ValueError, TypeError):
            return [] if len(chosen) <= 1 else working(chosen[::2]) + working(chosen[1::2])
        return chosen

    features = working(features)
    return output(features), features


def _matrix(block: Any) -> Any:
    if isinstance(block, pd.DataFrame):
        block = block.to_numpy(np.float64, na_value=np.nan)
    return sparse.csr_array(
        block if sparse.issparse(block) else np.asarray(block, np.float64), dtype=np.float64
    )


def _stranger(feature: Feature) -> Any:
    levels = feature.levels or ()
    if levels and all(isinstance(level, str) for level in levels):
        return max(levels, key=len) + "?"
    if levels and all(isinstance(level, Real) and not isinstance(level, bool) for level in levels):
        return max(levels) + 1
    return None
