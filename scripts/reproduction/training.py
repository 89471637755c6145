"""The figures of training in docs/results.md."""

import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import xai_torch as xt
from scripts.reproduction.teachers import Lines

_STEPS, _BATCH, _PENALISED_ROWS = 60, 256, 8


class _Classifier(pl.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Any:
        return self.net(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())


class _Timed(xt.ExplainCallback):
    seconds = 0.0

    def on_train_batch_end(self, *arguments: Any) -> None:
        start = time.process_time()
        super().on_train_batch_end(*arguments)
        self.seconds += time.process_time() - start


def _mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def callback(folder: Path) -> Lines:
    """What the default callback adds to a run, in CPU time."""
    frame = pd.read_csv(folder / "adult.csv").apply(lambda cells: pd.factorize(cells, sort=True)[0])
    table = torch.tensor(frame.to_numpy()).float()
    X, y = table[:, :-1], table[:, -1].long()
    with np.load(folder / "mnist_5k.npz") as arrays:
        images, labels = (
            torch.tensor(arrays["images"])[:, None] / 255,
            torch.tensor(arrays["labels"]),
        )
    torch.manual_seed(0)
    features = nn.Conv2d(1, 16, 4, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()
    runs = {
        "An MLP of Adult": (_mlp(X.shape[1], 64, 2), (X - X.mean(0)) / X.std(0), y),
        "A CNN of MNIST": (nn.Sequential(*features, nn.Linear(1152, 10)), images, labels.long()),
    }
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    yield ["Run", "Steps", "Training", "Added", "Logs", "With pictures", "Curves"]
    for (name, (net, inputs, targets)), steps in zip(runs.items(), (8000, 4000), strict=True):
        with tempfile.TemporaryDirectory() as logs, warnings.catch_warnings(action="ignore"):
            timed = _Timed(inputs, output="logit")
            trainer = pl.Trainer(
                max_steps=steps,
                callbacks=[timed],
                logger=pl.loggers.TensorBoardLogger(logs, "", "", default_hp_metric=False),
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            start = time.process_time()
            trainer.fit(_Classifier(net), DataLoader(TensorDataset(inputs, targets), 128, True))
            training = time.process_time() - start - timed.seconds
            events = EventAccumulator(logs, {"images": 0}).Reload()
        tags = events.Tags()["scalars"]
        logged = {event.step for tag in tags for event in events.Scalars(tag)}
        counts = len(logged), len(events.Images("interactions/heat_map")), len(tags)
        added = f"{timed.seconds / training:.1%}"
        yield [name, f"{steps:,}", f"{training:.0f} s", added, *map(str, counts)]


def losses() -> Lines:
    """A step with each loss over a plain step, in CPU time."""
    yield ["Features", "Hidden width", "Plain step", "A pair's strength", "Shapley values"]
    for features, width in ((5, 64), (30, 64), (30, 512), (100, 512)):
        yield [str(features), str(width), *_loss_costs(features, width)]


def _loss_costs(features: int, width: int) -> list[str]:
    torch.manual_seed(0)
    net, X = _mlp(features, width, 1), torch.randn(4000, features)
    optimizer, shap = torch.optim.Adam(net.parameters()), xt.LogicSHAP(net, X)

    def seconds(penalty: Callable[[Tensor], Tensor | float]) -> float:
        times = []
        for _ in range(_STEPS):
            start, x = time.process_time(), X[torch.randint(len(X), (_BATCH,))]
            optimizer.zero_grad()
            ((net(x)[:, 0] - x[:, 0]).square().mean() + penalty(x)).backward()
            optimizer.step()
            times.append(time.process_time() - start)
        return float(np.median(times))

    def of_values(x: Tensor) -> Tensor:
        return shap.explain(x[:_PENALISED_ROWS], differentiable=True).values[:, 1].square().mean()

    plain = seconds(lambda x: 0.0)
    of_pair = seconds(lambda x: xt.interaction_strength(net, x, [("x0", "x1")]).sum())
    return [
        f"{1000 * plain:.1f} ms",
        f"{of_pair / plain:.1f}×",
        f"{seconds(of_values) / plain:.1f}×",
    ]
