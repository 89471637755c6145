"""A training run in which any stray draw, statistic or flag changes the result.

As a script, it runs in DDP.
"""

import random
import sys

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import xai_torch as xt

X = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] * X[:, 1] + X[:, 2]


class Restless(nn.Module):
    """Counts its calls and draws numbers in eval mode too, and uses both in training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        noise = random.random() + np.random.rand() + torch.rand(()) + self.calls  # noqa: NPY002
        return x + 1e-3 * noise if self.training else x


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        frozen = nn.BatchNorm1d(4).eval()
        layers = [
            nn.Linear(4, 32),
            nn.BatchNorm1d(32),
            nn.ReLU(),
            nn.Dropout(0.1),
            Restless(),
            nn.Linear(32, 1),
        ]
        self.net = nn.Sequential(frozen, *layers)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return (self(batch[0])[:, 0] - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def loader():
    return DataLoader(TensorDataset(X, Y), 32, shuffle=True)


def fitted(folder, callbacks, epochs=3, **options):
    pl.seed_everything(0, verbose=False)
    quiet = {
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    logger = pl.loggers.TensorBoardLogger(folder, "", "")
    trainer = pl.Trainer(
        **{"accelerator": "cpu", "logger": logger, "max_epochs": epochs, **quiet, **options},
        callbacks=callbacks,
    )
    trainer.fit(task := Task(), loader())
    return {**task.state_dict(), "generator": torch.get_rng_state()}


def looped(folder, callback, wrapped=lambda task: task, rank=0):
    pl.seed_everything(rank, verbose=False)
    model = wrapped(task := Task())
    optimizer = task.configure_optimizers()
    for step, (x, y) in enumerate(loader()):
        with torch.autocast("cpu", torch.bfloat16):
            if callback is not None and rank == 0 and step % 4 == 0:
                with SummaryWriter(folder) as writer:
                    callback.log(model, writer, step)
            loss = (model(x)[:, 0] - y).square().mean() + xt.interaction_strength(
                model, x, [(0, 3)]
            ).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return {**task.state_dict(), "generator": torch.get_rng_state()}


if __name__ == "__main__":
    out, states = sys.argv[1], {}
    for name in ("plain", "explained"):
        callback = xt.ExplainCallback(X) if name == "explained" else None
        two = {"devices": 2, "strategy": "ddp", "precision": "bf16-mixed"}
        states["lightning", name] = fitted(
            f"{out}/lightning-{name}", [callback] if callback else [], 2, **two
        )
        rank = torch.distributed.get_rank()
        states["loop", name] = looped(
            f"{out}/loop-{name}", callback, nn.parallel.DistributedDataParallel, rank
        )
    torch.save(states, f"{out}/{rank}.pt")
    torch.distributed.barrier()
