"""The figures of images in docs/results.md."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import torch
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

import xai_torch as xt
from scripts.benchmarks.race import peak_bytes
from scripts.reproduction.teachers import Lines

_TRAINING_ROWS = 4000
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photos() -> Tensor:
    """Eight photographs that ship with scikit-image and scikit-learn, as ImageNet's are scaled."""
    names = ["coffee", "chelsea", "astronaut", "rocket", "hubble_deep_field", "retina"]
    arrays = [*(getattr(skimage.data, name)() for name in names), *load_sample_images().images]
    resized = [
        nn.functional.interpolate(
            torch.tensor(array).permute(2, 0, 1)[None] / 255,
            (224, 224),
            mode="bilinear",
            antialias=True,
        )
        for array in arrays
    ]
    mean, deviation = (torch.tensor(part).view(3, 1, 1) for part in (_MEAN, _DEVIATION))
    return ((torch.cat(resized) - mean) / deviation).contiguous()


def pretrained(name: str) -> Any:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(name).eval().requires_grad_(False)


def digit_classifier(folder: Path) -> tuple[nn.Module, Tensor, Tensor]:
    """A small CNN, and the images and labels of MNIST that it was not trained on."""
    torch.manual_seed(0)
    with np.load(folder / "mnist_5k.npz") as arrays:
        order = torch.randperm(len(arrays["labels"]))
        images = torch.from_numpy(arrays["images"])[order, None] / 255
        labels = torch.from_numpy(arrays["labels"])[order].long()
    features = nn.Conv2d(1, 8, 4, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*features, nn.Linear(576, 32), nn.ReLU(), nn.Linear(32, 10))
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(8):
        for batch in torch.randperm(_TRAINING_ROWS).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()
    return model.eval().requires_grad_(False), images[_TRAINING_ROWS:], labels[_TRAINING_ROWS:]


def reports() -> Lines:
    """What the default report on one photograph costs."""
    yield ["Model", "Calls", "CPU seconds", "Peak memory", "Sufficient patches", "Shapley ±"]
    for name in ("microsoft/resnet-18", "google/vit-base-patch16-224"):
        yield [name, *_report_on(pretrained(name), photos())]


def digit_reasons(folder: Path) -> Lines:
    """Whether reasons hold when the rest comes from digits that no search has seen."""
    net, images, _ = digit_classifier(folder)
    rows, data, unseen = images[:5], images[5:500], images[500:]
    yield ["Players", "Absent ones", "Kept", "Claimed", "On unseen digits", "At worst"]
    for name, players in {"784 pixels": None, "49 patches": xt.Players.patches(4)}.items():
        for distribution in ("rows", "marginals"):
            paxp = xt.PAXp(net, data, players=players, distribution=distribution, output="logit")
            reasons = paxp.explain(rows)
            masked = torch.where(reasons.to_input()[:, None], rows[:, None], unseen)
            decisions = net(masked.flatten(0, 1)).argmax(1).view(len(rows), -1)
            held = (decisions == net(rows).argmax(1, keepdim=True)).double().mean(1)
            kept, claimed = reasons.mask.sum(1).double().mean(), reasons.precision.mean()
            shares = (f"{share:.0%}" for share in (claimed, held.mean(), held.min()))
            yield [name, f'`"{distribution}"`', f"{kept:.0f}", *shares]


def _report_on(net: nn.Module, images: Tensor) -> list[str]:
    sizes, found = [], []
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    start = time.process_time()
    _, peak = peak_bytes(lambda: found.append(xt.explain(net, images, rows=images[:1])))
    seconds, reasons, values = time.process_time() - start, found[0].reasons, found[0].shapley
    assert reasons is not None and values is not None
    error = values.stderr.norm() / values.values.norm()
    kept = f"{int(reasons.mask.sum())} of {reasons.mask.numel()}"
    return [f"{sum(sizes):,}", f"{seconds:.0f}", f"{peak / 1e9:.1f} GB", kept, f"{error:.0%}"]
