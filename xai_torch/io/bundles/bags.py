"""The rows of a wide sparse table in a bundle: as tensors, since they are its schema's levels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from xai_torch.data.schema import Schema
from xai_torch.io.bundles.format import Tensors

_BYTES, _ENDS = "bag.bytes", "bag.ends"


def without_rows(schema: Schema, unseen: Sequence[Any]) -> tuple[Schema, Tensors]:
    """A bag's schema with no levels, and those with the `unseen` ones after them."""
    (feature,) = schema.features
    rows = (*(feature.levels or ()), *unseen)
    tensors = {
        _BYTES: torch.from_numpy(np.frombuffer(b"".join(rows), np.uint8).copy()),
        _ENDS: torch.from_numpy(np.cumsum([0, *map(len, rows)])),
    }
    return replace(schema, features=(replace(feature, levels=()),)), tensors


def with_rows(schema: Schema, tensors: Mapping[str, torch.Tensor]) -> Schema:
    """Undo `without_rows`."""
    stored = tensors[_BYTES].numpy().tobytes()
    rows = tuple(stored[start:stop] for start, stop in pairwise(tensors[_ENDS].tolist()))
    whole = replace(schema, features=(replace(schema.features[0], levels=rows),))
    # A model's compiled code would trust a column outside the table.
    whole.layout.matrix.of_rows(rows).check_format()  # type: ignore[union-attr]
    return whole
