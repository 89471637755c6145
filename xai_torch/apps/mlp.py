"""Training the default neural network."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.nn import functional

from xai_torch.data.schema import Schema
from xai_torch.devices import to_device
from xai_torch.distributions.draws import stream
from xai_torch.models.dense import TableNet
from xai_torch.models.training import one_cycle_adam, train

_BATCH = 128
_EPOCHS = 25
_FEWEST_STEPS, _MOST_STEPS = 100, 3000


class _Training(pl.LightningModule):
    def __init__(self, net: TableNet) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        raw, targets = self.net(batch[0]), batch[1]
        if targets.is_floating_point():
            return functional.mse_loss(raw[:, 0], targets) / self.net.y_scale**2
        if raw.shape[1] > 1:
            return functional.cross_entropy(raw, targets)
        return functional.binary_cross_entropy_with_logits(raw[:, 0], targets.to(raw.dtype))

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        steps = self.trainer.estimated_stepping_batches
        # Few steps mean few rows, which a high rate would soon learn by heart.
        return one_cycle_adam(self, 1e-2 if steps > 500 else 3e-3, 1e-2)


def train_mlp(
    schema: Schema, rows: Tensor, targets: Tensor, seed: int, progress: bool | None
) -> TableNet:
    classes = 0 if targets.is_floating_point() else int(targets.max()) + 1
    levels = [len(feature.levels or ()) for feature in schema.features]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        net = TableNet(levels, classes if classes > 2 else 1).to(rows.device)
    net.adapt(rows, targets)

    def batch(*place: int) -> tuple[Tensor, Tensor]:
        chosen = to_device(stream(seed, "teacher", *place).integers(len(rows), size=_BATCH), rows)
        return rows[chosen], targets[chosen]

    steps = min(max(_EPOCHS * len(rows) // _BATCH, _FEWEST_STEPS), _MOST_STEPS)
    train(_Training(net), batch, steps, "Training the model", progress)
    return net
