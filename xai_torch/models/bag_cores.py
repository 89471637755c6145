"""A model of a whole sparse table, as a model of the columns in which a row has entries."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import block_size
from xai_torch.models.arithmetic import apply
from xai_torch.models.bag_trees import BagTrees
from xai_torch.models.box import Core
from xai_torch.models.dense import Dense, Numbers
from xai_torch.models.trees import TreeEnsemble


def core_on_entries(
    core: Core, width: int, columns: list[int], absent: float, like: Tensor
) -> Core:
    """The model over these of its `width` columns, where every other one has no entry."""
    if type(core) is TreeEnsemble and devices.is_host(like.device):
        return BagTrees(core, np.arange(width)).on_entries(columns, absent)
    chosen = devices.to_device(np.array(columns), like)
    if type(core) is Dense and all(isinstance(share, Numbers) for share in core.shares):
        core, width = _dense_on(core, chosen, absent), len(columns)
        chosen = torch.arange(width, device=like.device)
    return _Padded(core, width, chosen, absent)


def _dense_on(dense: Dense, columns: Tensor, absent: float) -> Dense:
    """What the other columns add to the first layer is the same in every row."""
    shares, bias = [], dense.bias
    for share in dense.shares:
        assert isinstance(share, Numbers)
        is_kept = torch.isin(share.features, columns)
        constants, weight = share.constants[:, ~is_kept], share.weight[~is_kept]
        empty = weight.new_full((1, len(weight)), absent)
        bias = bias + (apply(share.kinds, constants, empty) @ weight)[0]
        places = torch.searchsorted(columns, share.features[is_kept])
        shares.append(
            Numbers(places, share.kinds, share.constants[:, is_kept], share.weight[is_kept])
        )
    layers: Any = dense.layers
    narrow = Dense(shares, bias, layers, dense.activation, dense.link)
    narrow.batch_size = dense.batch_size
    return narrow


class _Padded(Core):
    """Fills in the other columns before each call."""

    def __init__(self, whole: Core, width: int, columns: Tensor, absent: float) -> None:
        super().__init__()
        self.core, self._width, self._columns, self._absent = whole, width, columns, absent
        self.batch_size = min(filter(None, (whole.batch_size, block_size(width))))
        self.on_host, self.noise, self.steps = whole.on_host, whole.noise, whole.steps

    @property
    def picks_classes(self) -> bool:
        return self.core.picks_classes

    def forward(self, rows: Tensor) -> Tensor:
        raw: Tensor = self.core(self._padded(rows))
        return raw

    def decisions(self, rows: Tensor) -> Tensor:
        return self.core.decisions(self._padded(rows))

    def predictions(self, rows: Tensor) -> NDArray[Any]:
        return self.core.predictions(self._padded(rows))

    def _padded(self, rows: Tensor) -> Tensor:
        empty = rows.new_full((len(rows), self._width), self._absent)
        return empty.index_copy_(1, self._columns, rows)
