"""Made-up tables, and the models that both sides explain."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

Array = NDArray[Any]
HIDDEN = (128, 128, 64)


def table(rows: int, d: int, seed: int = 0) -> tuple[Array, Array]:
    """Normal features in float32, and a sum of single ones, products and waves."""
    x = np.random.default_rng(seed).normal(size=(rows, d)).astype(np.float32)
    slopes = np.random.default_rng(d).normal(size=d)
    return x, (
        x @ slopes + (x * np.roll(x, 1, 1))[:, ::2].sum(1) + np.sin(2 * x[:, ::3]).sum(1)
    ) / d**0.5


def labels(y: Array, seed: int = 0) -> Array:
    return (y + np.random.default_rng(seed).logistic(size=len(y)) / 4 > 0).astype(int)


def mlp(
    x: Array, y: Array, steps: int = 1000, hidden: tuple[int, ...] = HIDDEN, device: str = "cpu"
) -> nn.Module:
    """A ReLU net. Whole labels make it a classifier with one logit."""
    torch.manual_seed(0)
    widths = [x.shape[1], *hidden]
    net = nn.Sequential(
        *(layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU())),
        nn.Linear(widths[-1], 1),
    ).to(device)
    rows, targets = torch.tensor(x).float().to(device), torch.tensor(y).float().to(device)
    loss = nn.BCEWithLogitsLoss() if y.dtype.kind == "i" else nn.MSELoss()
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps)
    for batch in torch.randint(len(x), (steps, 256)):
        optimizer.zero_grad()
        loss(net(rows[batch])[:, 0], targets[batch]).backward()
        optimizer.step()
        schedule.step()
    return net.eval()


class OnArrays:
    """A net as the peers take it, on the net's device."""

    classes_ = np.arange(2)

    def __init__(self, net: nn.Module) -> None:
        self.net, self._device = net, next(net.parameters()).device

    @torch.no_grad()
    def __call__(self, x: Array) -> Array:
        rows = torch.tensor(x, dtype=torch.float32, device=self._device)
        return np.asarray(self.net(rows)[:, 0].cpu())

    def fit(self, x: Array, y: Array) -> "OnArrays":
        return self

    def predict(self, x: Array) -> Array:
        return (self(x) > 0).astype(int)

    def predict_proba(self, x: Array) -> Array:
        second = 1 / (1 + np.exp(-self(x).astype(float)))
        return np.column_stack([1 - second, second])

    def __sklearn_is_fitted__(self) -> bool:
        return True
