"""A pipeline's last estimator as arrays, and its inputs as functions of the table's features."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from xai_torch.data.features import Feature, Vocabulary
from xai_torch.data.schema import Schema, with_unseen
from xai_torch.models.arithmetic import Chain, apply_each

_BLOCK = 512


class NoTensorForm(Exception):
    """The model runs on the host. The message completes "because ..."."""


@dataclass(frozen=True)
class Forest:
    """The nodes of all trees, end to end. A leaf is both of its own children.

    Attributes:
        threshold: An input goes right above it; also on it, if `is_strict`.
        sets: For each split on a set of categories, the set and whether its members go right.
        first_output: `[trees]` the first of the outputs that a tree's `value` adds to.
        table, tables: As in `Nodes`, for the splits that are stated in a category's slots already.
    """

    input: NDArray[np.int64]
    threshold: NDArray[np.float64]
    missing_right: NDArray[np.bool_]
    children: NDArray[np.int64]
    value: NDArray[np.float64]
    sets: Mapping[int, tuple[tuple[int, ...], bool]]
    is_strict: bool
    roots: NDArray[np.int64]
    first_output: NDArray[np.int64]
    base: NDArray[np.float64]
    divisor: float
    table: NDArray[np.int64] | None = None
    tables: Sequence[NDArray[np.bool_]] = ()


class UnplacedTrees(Protocol):
    """Trees whose splits can only be stated once the table's levels are known."""

    def forest(self, inputs: "Inputs") -> Forest: ...


@dataclass(frozen=True)
class Layers:
    """`weights[i]` is `[in, out]`, and `activation` stands between the layers."""

    weights: Sequence[NDArray[np.float64]]
    biases: Sequence[NDArray[np.float64]]
    activation: str = "identity"


@dataclass(frozen=True)
class Head:
    """An estimator.

    Attributes:
        inputs: For each input of `body`, the estimator's column behind it and what the library
            first does to it.
        kind, border, cutoff: As in `Outputs`, after `link`.
        categories: The estimator's columns that it reads as categories without encoding them.
    """

    body: Forest | UnplacedTrees | Layers
    inputs: Sequence[tuple[int, Chain]]
    kind: str
    link: str = "identity"
    border: float = 0.0
    takes_missing: bool = False
    categories: Mapping[int, Vocabulary] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    cutoff: float | None = None


@dataclass(frozen=True)
class Inputs:
    """The inputs of a model's trees or first layer, each a function of one feature.

    Attributes:
        feature: `[inputs]`.
        chains: For a number, all that is done to it. For a category, what is done to its entry in
            `outputs`.
        counts: `[features]` levels; 0 for a number.
        outputs: `[slots, lanes]` the steps' outputs, with a line for each level, then for any
            other, then for a missing value.
        lane: `[inputs]` columns of `outputs`.
        hashes: Each feature's `Feature.hashes`. They are the last of its `counts`, and to the steps
            they are like any other level.
    """

    feature: NDArray[np.int64]
    chains: Sequence[Chain]
    counts: NDArray[np.int64]
    outputs: Any
    lane: NDArray[np.int64]
    hashes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)

    def over(self, schema: Schema) -> "Inputs":
        """With a slot for each level that the model knows by its hash alone."""
        hashes = {j: feature.hashes for j, feature in enumerate(schema.features) if feature.hashes}
        counts = self.counts + np.array([len(one.hashes) for one in schema.features], np.int64)
        return replace(self, counts=counts, hashes=hashes)

    def slot_values(self, inputs: Sequence[int]) -> Tensor:
        """`[levels + 2, inputs]` for inputs of one category."""
        feature = int(self.feature[inputs[0]])
        unnamed = len(self.hashes.get(feature, ()))
        lines = [*range(self.counts[feature] - unnamed), *[-2] * unnamed, -2, -1]
        values = self.outputs[:, self.lane[list(inputs)]].toarray()[lines]
        return apply_each([self.chains[i] for i in inputs], torch.from_numpy(values))


def with_unseen_level(schema: Schema, positions: Collection[int]) -> Schema:
    """A schema in which these categories have met an unseen level, if one can be made up."""
    made_up = {j: _made_up_level(schema.features[j]) for j in positions}
    made_up = {j: level for j, level in made_up.items() if level is not None}
    trial = with_unseen(schema, list(made_up))
    for j, level in made_up.items():
        trial.features[j].admit(level)
    return trial


def tabulate(
    transform: Callable[[Tensor], Any], schema: Schema, row: Tensor, may_be_missing: Collection[int]
) -> tuple[Any, list[int], list[int]]:
    """`Inputs.outputs`, and the categories that take an unseen level, and a missing value.

    Args:
        transform: The steps, on encoded rows.
        schema: From `with_unseen_level`.
        row: `[1, features]` from the data, to fill the numbers' columns.
    """
    counts = row.new_tensor([len(feature.levels or ()) for feature in schema.features])
    row = torch.where(counts > 0, 0.0, row)
    codes = torch.arange(int(counts.max()), device=row.device)[:, None]
    codes = torch.where(counts > 0, codes.minimum(counts - 1), row)
    blocks = [_matrix(transform(block)) for block in codes.split(_BLOCK)] if len(codes) else []
    unseen = [j for j, feature in enumerate(schema.features) if feature.unseen]
    other, takes_unseen = _as_many_as_work(transform, row, counts, unseen)
    categories = [j for j in may_be_missing if counts[j]]
    missing, takes_missing = _as_many_as_work(transform, row, counts * torch.nan, categories)
    return sparse.vstack([*blocks, other, missing], "csc"), takes_unseen, takes_missing


def _as_many_as_work(
    transform: Callable[[Tensor], Any], row: Tensor, codes: Tensor, features: list[int]
) -> tuple[Any, list[int]]:
    """The steps' output when all `features` that can take their `codes` do, and those."""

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


def _made_up_level(feature: Feature) -> Any:
    levels = feature.levels or ()
    if levels and all(isinstance(level, str) for level in levels):
        return max(levels, key=len) + "?"
    if levels and all(isinstance(level, Real) and not isinstance(level, bool) for level in levels):
        return max(levels) + 1
    return None
