"""Layers over a model's own inputs, restated over the table's features."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch.models.arithmetic import alike
from xai_torch.models.dense import Affine, Dense, Levels, Numbers
from xai_torch.models.lowering.heads import Layers
from xai_torch.models.lowering.levels import Inputs

_BLOCK = 256


def dense_model(layers: Layers, inputs: Inputs, link: str) -> Dense:
    weights, biases = (
        [_tensor(array) for array in arrays] for arrays in (layers.weights, layers.biases)
    )
    is_category = inputs.counts[inputs.feature] > 0
    numbers = np.flatnonzero(~is_category)
    shares: list[Numbers | Levels] = []
    for kinds, constants, members in alike([inputs.chains[i] for i in numbers.tolist()]):
        own = numbers[members]
        shares.append(
            Numbers(
                torch.from_numpy(inputs.feature[own]), kinds, constants, weights[0][own.tolist()]
            )
        )
    if len(categories := np.unique(inputs.feature[is_category])):
        table = torch.cat(
            [
                _table(inputs, np.flatnonzero(inputs.feature == j).tolist(), weights[0])
                for j in categories
            ]
        )
        shares.append(
            Levels(torch.from_numpy(categories), torch.from_numpy(inputs.counts[categories]), table)
        )
    return Dense(
        shares, biases[0], list(map(Affine, weights[1:], biases[1:])), layers.activation, link
    )


def _table(inputs: Inputs, members: list[int], weight: Tensor) -> Tensor:
    """`[slots, outputs]` what each slot of one category adds to the first layer."""
    blocks = [members[start : start + _BLOCK] for start in range(0, len(members), _BLOCK)]
    return sum(
        (inputs.slot_values(block) @ weight[block] for block in blocks), weight.new_zeros(())
    )


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, np.float64, order="C"))
