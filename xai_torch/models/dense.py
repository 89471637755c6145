"""Linear models, naive Bayes and MLPs over encoded rows, and the additive ones term by term."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from xai_torch.models.arithmetic import apply, last_input
from xai_torch.models.box import Core, level_slots
from xai_torch.models.curves import Curve, link_function

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "logistic": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
}
_KINKS = ("at_least", "at_most", "above", "blank")
_HIDDEN = 64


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
        self.register_buffer("features", features)
        self.register_buffer("constants", constants)
        self.register_buffer("weight", weight)

    def forward(self, rows: Tensor) -> Tensor:
        numbers = rows.index_select(1, self.features)
        return apply(self.kinds, self.constants, numbers) @ self.weight


class Levels(nn.Module):
    """The first layer's share from categories. `table` has a line for each slot of each."""

    features: Tensor
    counts: Tensor
    starts: Tensor
    table: Tensor

    def __init__(self, features: Tensor, counts: Tensor, table: Tensor) -> None:
        super().__init__()
        starts = (counts + 2).cumsum(0) - (counts + 2)
        self.register_buffer("features", features)
        self.register_buffer("counts", counts)
        self.register_buffer("starts", starts)
        self.register_buffer("table", table)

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
        link: str | Curve,
    ) -> None:
        super().__init__()
        self.shares, self.layers = nn.ModuleList(shares), nn.ModuleList(layers)
        self.activation, self.link = activation, link
        self.register_buffer("bias", bias)
        self.row_bytes = max((bias.itemsize * len(layer.weight) for layer in layers), default=0)

    def forward(self, rows: Tensor) -> Tensor:
        return link_function(self.link)(self.sums(rows))

    @property
    def picks_classes(self) -> bool:
        # These links saturate, so classes whose sums differ may tie in probability.
        return self.link in ("sigmoid_shares", "huber_shares") and len(self.bias) > 1

    def decisions(self, rows: Tensor) -> Tensor:
        return self.sums(rows).argmax(1)

    def sums(self, rows: Tensor) -> Tensor:
        return self.later_sums(self.first_sums(rows))

    def first_sums(self, rows: Tensor) -> Tensor:
        return sum((share(rows) for share in self.shares), self.bias.expand(len(rows), -1))

    def later_sums(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = layer(ACTIVATIONS[self.activation](hidden))
        return hidden


def is_additive(core: Core) -> bool:
    if not isinstance(core, Dense) or len(core.layers):
        return False
    return not any("equals" in share.kinds for share in core.shares if isinstance(share, Numbers))


class Additive:
    """`link(bias + Σ terms)`. Between its `kinks`, a number's term is a line or a parabola.

    Attributes:
        features: Those that have a term.
    """

    def __init__(self, core: Core) -> None:
        assert isinstance(core, Dense)
        self.bias, self.link = core.bias, link_function(core.link)
        self._chains: dict[int, list[tuple[Numbers, list[int]]]] = defaultdict(list)
        self._tables: dict[int, Tensor] = {}
        self.kinks: dict[int, set[float]] = defaultdict(set)
        for share in core.shares:
            if isinstance(share, Numbers):
                self._add_numbers(share)
            elif isinstance(share, Levels):
                places = torch.stack([share.features, share.starts, share.counts], 1).tolist()
                for j, start, count in places:
                    self._tables[j] = share.table[start : start + count + 2]
        categories = [j for j, table in self._tables.items() if table.any()]
        self.features = sorted([*self._chains, *categories])

    def term(self, feature: int, x: Tensor) -> Tensor:
        """`[values, outputs]` from one feature's `[values]`."""
        if feature in self._tables:
            table = self._tables[feature]
            return table[level_slots(x, x.new_full((), len(table) - 2))]
        total = x.new_zeros(len(x), len(self.bias))
        for share, chains in self._chains.get(feature, ()):
            copies = x[:, None].expand(-1, len(chains))
            inputs = apply(share.kinds, share.constants[:, chains], copies)
            total = total + inputs @ share.weight[chains]
        return total

    def _add_numbers(self, share: Numbers) -> None:
        features = share.features.tolist()
        members: dict[int, list[int]] = defaultdict(list)
        for chain, is_used in enumerate(share.weight.any(1).tolist()):
            if is_used:
                members[features[chain]].append(chain)
        for feature, chains in members.items():
            self._chains[feature].append((share, chains))
        constants = share.constants.cpu()
        for step in (step for step, kind in enumerate(share.kinds) if kind in _KINKS):
            for compare in (operator.lt, operator.le):
                ends = last_input(share.kinds[:step], constants, compare, constants[step]).tolist()
                for feature, end in zip(features, ends, strict=True):
                    self.kinks[feature] |= {end, math.nextafter(end, math.inf)}


class TableNet(nn.Module):
    """The default neural network. `levels` counts each feature's levels, 0 for a number."""

    mean: Tensor
    scale: Tensor
    level_counts: Tensor
    y_mean: Tensor
    y_scale: Tensor

    def __init__(self, levels: Sequence[int], outputs: int) -> None:
        super().__init__()
        # A feature has an entry for each level or for "is a number", and then one for "is missing".
        entries = sum(max(count, 1) + 1 for count in levels)
        self.entries = nn.EmbeddingBag(entries, _HIDDEN, mode="sum")
        nn.init.normal_(self.entries.weight, std=0.05)
        self.numbers = nn.Linear(len(levels), _HIDDEN)
        self.head = nn.Sequential(
            nn.SiLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, outputs)
        )
        self.register_buffer("level_counts", torch.tensor(levels))
        self.register_buffer("mean", torch.zeros(len(levels)))
        self.register_buffer("scale", torch.zeros(len(levels)))
        self.register_buffer("y_mean", torch.zeros(()))
        self.register_buffer("y_scale", torch.zeros(()))
        # In float32, a column of timestamps or of prices would lose digits before it is scaled.
        self.double()

    def adapt(self, rows: Tensor, targets: Tensor) -> None:
        """Whole `targets` are class indices, and the outputs then logits."""
        self.mean = rows.nanmean(0).nan_to_num(0.0)
        scale = (rows - self.mean).square().nanmean(0).sqrt()
        self.scale = scale.where(scale > 0, 1.0)
        if targets.is_floating_point():
            self.y_mean = targets.double().mean()
        spread = targets.double().std() * targets.is_floating_point()
        self.y_scale = spread.where(spread > 0, 1.0)

    def forward(self, rows: Tensor) -> Tensor:
        is_category, sizes = self.level_counts > 0, self.level_counts.clamp(min=1)
        entry = torch.where(rows.isnan(), sizes, torch.where(is_category, rows, 0.0)).long()
        # asinh tames outliers, which masking puts beside values that they never met.
        numbers = ((rows - self.mean) / self.scale).nan_to_num(0.0).asinh() * ~is_category
        hidden = self.entries(entry + (sizes + 1).cumsum(0) - (sizes + 1)) + self.numbers(numbers)
        raw: Tensor = self.y_mean + self.y_scale * self.head(hidden)
        return raw
