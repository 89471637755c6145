"""Which player each feature of an input belongs to."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.devices import sent
from xai_torch.errors import InputError


class Partition:
    """`d` features, which are a table's columns or an input's elements, among `p` players.

    Args:
        names: `[p]` the players' names.
        ids: `[d]` each feature's player. By default each feature is a player of its own. The id
            `p` stands for none, as for the input that bypasses a hidden layer.
    """

    # Whether each input has players of its own, which `of` gives.
    varies = False

    def __init__(self, names: Sequence[str], ids: NDArray[np.int64] | None = None) -> None:
        self.names = list(names)
        self.ids = np.arange(len(names)) if ids is None else ids
        self.has_bypass = bool(len(self.ids) and self.ids[-1] == len(names))
        self.is_identity = ids is None or np.array_equal(ids, np.arange(len(names)))

    def __len__(self) -> int:
        return len(self.names)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Partition):
            return NotImplemented
        return self.names == other.names and np.array_equal(self.ids, other.ids)

    def __repr__(self) -> str:
        return f"Partition(players={len(self)}, features={len(self.ids)})"

    @property
    def noun(self) -> str:
        """What a message calls one of them."""
        return "feature" if self.is_identity else "player"

    @cached_property
    def features(self) -> list[list[int]]:
        """The positions of each player's features."""
        order = np.argsort(self.ids, kind="stable")
        ends = np.bincount(self.ids).cumsum()
        return [part.tolist() for part in np.split(order, ends[:-1])[: len(self)]]

    def of(self, row: Tensor) -> "Partition":
        """The players of one encoded input."""
        return self

    def owning(self, features: Iterable[int]) -> list[int]:
        """The players that have any of these features, in order."""
        return sorted({int(self.ids[j]) for j in features} - {len(self)})

    def expand(self, values: Tensor, without_player: float = 0) -> Tensor:
        """`[..., d]` from `[..., p]`: each feature gets its player's value."""
        if self.is_identity:
            return values
        if self.has_bypass:
            values = torch.cat([values, torch.full_like(values[..., :1], without_player)], -1)
        return values.index_select(-1, self._ids_on(values.device))

    def sum(self, values: Tensor) -> Tensor:
        """`[..., p]` from `[..., d]`: the sum over each player's features."""
        if self.is_identity:
            return values
        sums = values.new_zeros(*values.shape[:-1], len(self) + self.has_bypass)
        return sums.index_add(-1, self._ids_on(values.device), values)[..., : len(self)]

    def any(self, flags: Tensor) -> Tensor:
        """`[..., p]` from `[..., d]`: whether any of each player's features is set."""
        return flags if self.is_identity else self.sum(flags.int()) > 0

    def _ids_on(self, device: torch.device) -> Tensor:
        return sent(torch.from_numpy(self.ids), device)


class Entries(Partition):
    """The players of a bag, which are each row's own entries. `models/bags` finds them."""

    varies = True

    def of(self, row: Tensor) -> Partition:
        raise InputError(
            "Each row of a wide sparse table has players of its own, so no mask fits all rows. Use "
            "LogicSHAP, PAXp or CalibratedExplainer."
        )
