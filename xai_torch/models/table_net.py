"""The built-in neural teacher."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_HIDDEN = 64


class TableNet(nn.Module):
    """An MLP over encoded rows. `levels` has each feature's number of levels, 0 for a number."""

    mean: Tensor
    scale: Tensor
    level_counts: Tensor
    y_mean: Tensor
    y_scale: Tensor

    def __init__(self, levels: Sequence[int], outputs: int) -> None:
        super().__init__()
        # Each feature has an entry for each level, or one for "is a number", and a last one for a gap.
        self.entries = nn.EmbeddingBag(
            sum(max(count, 1) + 1 for count in levels), _HIDDEN, mode="sum"
        )
        nn.init.normal_(self.entries.weight, std=0.05)
        self.numbers = nn.Linear(len(levels), _HIDDEN)
        self.head = nn.Sequential(
            nn.SiLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, outputs)
        )
        self.register_buffer("level_counts", torch.tensor(levels))
        for name, shape in {
            "mean": [len(levels)],
            "scale": [len(levels)],
            "y_mean": [],
            "y_scale": [],
        }.items():
            self.register_buffer(name, torch.zeros(shape))
        # Float64 throughout, as a column of timestamps or of prices would lose digits before it is scaled.
        self.double()

    def adapt(self, rows: Tensor, targets: Tensor) -> None:
        """Whole `targets` are class indices, and the outputs then logits."""
        self.mean = rows.nanmean(0).nan_to_num(0.0)
        scale, y = (
            (rows - self.mean).square().nanmean(0).sqrt(),
            targets.double() * targets.is_floating_point(),
        )
        self.scale, self.y_mean, self.y_scale = (
            scale.where(scale > 0, 1.0),
            y.mean(),
            y.std().where(y.std() > 0, 1.0),
        )

    def forward(self, rows: Tensor) -> Tensor:
        is_category, sizes = self.level_counts > 0, self.level_counts.clamp(min=1)
        entry = torch.where(rows.isnan(), sizes, torch.where(is_category, rows, 0.0)).long()
        # asinh tames outliers, which hybrids put beside values that they never met.
        numbers = ((rows - self.mean) / self.scale).nan_to_num(0.0).asinh() * ~is_category
        hidden = self.entries(entry + (sizes + 1).cumsum(0) - (sizes + 1)) + self.numbers(numbers)
        raw: Tensor = self.y_mean + self.y_scale * self.head(hidden)
        return raw
