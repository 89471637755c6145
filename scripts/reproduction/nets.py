"""The sizes and times of proved reasons for nets."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import Tensor, nn

import xai_torch as xt
from scripts.reproduction.teachers import Lines

RADIUS = 0.05
_TRAINING_IMAGES, _TRAINING_ROWS = 4000, 20_000


def mnist(folder: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Training images from 0 to 1, their labels, and other images."""
    path = folder / "mnist_5k.npz"
    if not path.is_file():
        raise xt.InputError(f"{path} is missing. Name its folder with --data.")
    sample = np.load(path)
    order = torch.randperm(len(sample["labels"]), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(sample["images"]).reshape(-1, 1, 28, 28)[order] / 255
    labels = torch.tensor(sample["labels"]).long()[order]
    return images[:_TRAINING_IMAGES], labels[:_TRAINING_IMAGES], images[_TRAINING_IMAGES:]


def dense_net(images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Linear(784, 10), nn.ReLU(), nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 10)
    return _trained(nn.Sequential(nn.Flatten(), *layers), images, labels)


def convolutional_net(images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    features = nn.Conv2d(1, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 4, 3, 2), nn.ReLU(), nn.Flatten()
    head = nn.Linear(144, 20), nn.ReLU(), nn.Linear(20, 10)
    return _trained(nn.Sequential(*features, *head), images, labels)


def nets(folder: Path) -> Lines:
    yield ["Model", "Players", "Radius", "Rows", "Mean size", "Proved minimal", "Seconds a row"]
    images, labels, unseen = mnist(folder)
    dense, convolutional = dense_net(images, labels), convolutional_net(images, labels)
    options: dict[str, Any] = {"radius": RADIUS, "output": "logit"}
    yield _line("MNIST, 784-10-10-10", dense, images, unseen[:100], **options)
    name = "MNIST, two convolutions of 4 channels, 20 units"
    yield _line(name, convolutional, images, unseen[:30], **options)
    yield _line(name, convolutional, images, unseen[:30], players=xt.Players.patches(4), **options)
    table = pd.read_csv(folder / "adult.csv")
    X, y = table.drop(columns=["income", "split"]), table["income"]
    levels = OneHotEncoder(handle_unknown="ignore"), list(X.select_dtypes(exclude="number"))
    model = make_pipeline(
        make_column_transformer(levels, remainder=StandardScaler()),
        MLPClassifier((64, 32), max_iter=10, random_state=0),
    ).fit(X[:_TRAINING_ROWS], y[:_TRAINING_ROWS])
    name = "Adult, scikit-learn's MLP of 64 and 32 units"
    yield _line(name, model, X[:_TRAINING_ROWS], X[_TRAINING_ROWS:][:100])


def _line(name: str, model: Any, data: Any, rows: Any, **options: Any) -> list[str]:
    start = time.perf_counter()
    reasons = xt.PAXp(model, data, delta=1, **options).explain(rows)
    seconds = (time.perf_counter() - start) / len(rows)
    return [
        name,
        str(len(reasons.players)),
        str(options.get("radius", "none")),
        str(len(rows)),
        f"{reasons.mask.sum() / len(rows):.1f}",
        f"{(reasons.minimality == 'subset').mean():.0%}",
        f"{seconds:.2g}",
    ]


def _trained(net: nn.Module, images: Tensor, labels: Tensor) -> nn.Module:
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for batch in torch.randint(len(images), (1000, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images[batch]), labels[batch]).backward()
        optimizer.step()
    return net.eval()
