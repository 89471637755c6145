"""The one form of a linear model, naive Bayes or an MLP, over encoded rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from xai_torch.models import arithmetic
from xai_torch.models.box import Core, level_slots
from xai_torch.models.links import LINKS

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "logistic": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
}


class Numbers(nn.Module):
    """The first layer's share from numbers that pass through the same kinds of steps."""

    features: Tensor
    constants: Tensor
    weight: Tensor

    def __init__(
        self, features: Tensor, kinds: Sequence[str], constants: Tensor, weight: Tensor
    ) -> None:
        super().__init__()
        self.kinds = kinds
        for name, buffer in {
            "features": features,
            "constants": constants,
            "weight": weight,
        }.items():
            self.register_buffer(name, buffer)

    def forward(self, rows: Tensor) -> Tensor:
        return (
            arithmetic.apply(self.kinds, self.constants, rows.index_select(1, self.features))
            @ self.weight
        )


class Levels(nn.Module):
    """The first layer's share from categories: `table` has a line for each slot of each, so no one-hot row is built."""

    features: Tensor
    counts: Tensor
    starts: Tensor
    table: Tensor

    def __init__(self, features: Tensor, counts: Tensor, table: Tensor) -> None:
        super().__init__()
        starts = (counts + 2).cumsum(0) - (counts + 2)
        for name, buffer in {
            "features": features,
            "counts": counts,
            "starts": starts,
            "table": table,
        }.items():
            self.register_buffer(name, buffer)

    def forward(self, rows: Tensor) -> Tensor:
        slots = level_slots(rows.detach().index_select(1, self.features), self.counts)
        return nn.functional.embedding_bag(self.starts + slots, self.table, mode="sum")


class Affine(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.addmm(self.bias, hidden, self.weight)


class Dense(Core):
    """`bias` plus each feature's share, then any further layers, then the link."""

    bias: Tensor

    def __init__(
        self,
        shares: Sequence[Numbers | Levels],
        bias: Tensor,
        layers: Sequence[Affine],
        activation: str,
        link: str,
    ) -> None:
        super().__init__()
        self.shares, self.layers = nn.ModuleList(shares), nn.ModuleList(layers)
        self.activation, self.link = activation, link
        self.register_buffer("bias", bias)

    def forward(self, rows: Tensor) -> Tensor:
        return LINKS[self.link](self._sums(rows))

    def decisions(self, rows: Tensor) -> Tensor | None:
        # These links saturate, so classes whose sums differ may tie in probability.
        has_shares = self.link.endswith("shares") and len(self.bias) > 1
        return self._sums(rows).argmax(1) if has_shares else None

    def _sums(self, rows: Tensor) -> Tensor:
        hidden = sum((share(rows) for share in self.shares), self.bias.expand(len(rows), -1))
        for layer in self.layers:
            hidden = layer(ACTIVATIONS[self.activation](hidden))
        return hidden
