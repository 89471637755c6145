"""The built-in neural teacher."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.nn import functional

from xai_torch.models.training import one_cycle_adam, train
from xai_torch.sampling.draws import onto, stream
from xai_torch.tables.schema import Schema

_HIDDEN = 64
_BATCH = 128
_EPOCHS = 25
_FEWEST_STEPS, _MOST_STEPS = 100, 3000


class TableNet(pl.LightningModule):
    """An MLP over encoded rows. Whole `targets` are class indices, and it then gives logits."""

    mean: Tensor
    scale: Tensor
    level_counts: Tensor
    y_mean: Tensor
    y_scale: Tensor

    def __init__(self, schema: Schema, rows: Tensor, targets: Tensor) -> None:
        super().__init__()
        levels = [len(feature.levels or ()) for feature in schema.features]
        self.classes = 0 if targets.is_floating_point() else int(targets.max()) + 1
        # Each feature has an entry for each level, or one for "is a number", and a last one for a gap.
        self.entries = nn.EmbeddingBag(sum(max(count, 1) + 1 for count in levels), _HIDDEN, mode="sum")
        nn.init.normal_(self.entries.weight, std=0.05)
        self.numbers = nn.Linear(len(levels), _HIDDEN)
        outputs = self.classes if self.classes > 2 else 1
        self.head = nn.Sequential(nn.SiLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, outputs))
        mean = rows.nanmean(0).nan_to_num(0.0)
        scale = (rows - mean).square().nanmean(0).sqrt()
        y = targets.double()
        buffers = {
            "mean": mean,
            "scale": torch.where(scale > 0, scale, 1.0),
            "level_counts": torch.tensor(levels, device=rows.device),
            "y_mean": y.mean() * (not self.classes),
            "y_scale": y.std() if not self.classes and y.std() > 0 else y.new_ones(()),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        # Float64 throughout, as a column of timestamps or of prices would lose digits before it is scaled.
        self.double()

    def forward(self, rows: Tensor) -> Tensor:
        is_category, sizes = self.level_counts > 0, self.level_counts.clamp(min=1)
        entry = torch.where(rows.isnan(), sizes, torch.where(is_category, rows, 0.0)).long()
        # asinh tames outliers, which hybrids put beside values that they never met.
        numbers = ((rows - self.mean) / self.scale).nan_to_num(0.0).asinh() * ~is_category
        hidden = self.entries(entry + (sizes + 1).cumsum(0) - (sizes + 1)) + self.numbers(numbers)
        raw: Tensor = self.y_mean + self.y_scale * self.head(hidden)
        return raw

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        raw, targets = self(batch[0]), batch[1]
        if self.classes > 2:
            return functional.cross_entropy(raw, targets)
        if self.classes:
            return functional.binary_cross_entropy_with_logits(raw[:, 0], targets.to(raw.dtype))
        return functional.mse_loss(raw[:, 0], targets) / self.y_scale**2

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        steps = self.trainer.estimated_stepping_batches
        # Few steps mean few rows, which a high rate would soon learn by heart.
        return one_cycle_adam(self, 1e-2 if steps > 500 else 3e-3, 1e-2)


def train_mlp(schema: Schema, rows: Tensor, targets: Tensor, seed: int, progress: bool | None) -> TableNet:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        net = TableNet(schema, rows, targets).to(rows.device)

    def batch(*place: int) -> tuple[Tensor, Tensor]:
        chosen = onto(stream(seed, "teacher", *place).integers(len(rows), size=_BATCH), rows)
        return rows[chosen], targets[chosen]

    train(
        net,
        batch,
        min(max(_EPOCHS * len(rows) // _BATCH, _FEWEST_STEPS), _MOST_STEPS),
        "Training the teacher",
        progress,
    )
    return net
