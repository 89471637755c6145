"""Large jobs on a device, beside the same call on the CPU. The set-up is in both times."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import xgboost
from torch import Tensor, nn
from transformers import ResNetConfig, ResNetForImageClassification

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, relative_error, share_of_time
from scripts.benchmarks.samples import labels, mlp, table
from scripts.reproduction.images import photos
from xai_torch.wording import counted

_WIDE = (512, 512, 512, 512)
_FLOOR = 50
# TF32 is on for convolutions unless it is switched off, and keeps three digits.
_ROUNDING = 0.02

# From a model and a number of rows, `[rows, ...]` numbers.
Job = Callable[[Any, int], Tensor]


def large_jobs(setting: Setting) -> Iterator[Race]:
    if setting.device == "cpu":
        return
    x, y = table(20_000, 50)
    classes = labels(y)
    small = mlp(x, classes, 300)
    wide = mlp(x, classes, 300, _WIDE, setting.device).cpu()
    race = partial(_race, setting)

    def values(model: Any, count: int) -> Tensor:
        return xt.LogicSHAP(model, x).explain(x[:count]).values

    def gradients(model: Any, count: int) -> Tensor:
        return xt.IntegratedGradients(model, x).explain(x[:count]).values

    def reasons(model: Any, count: int) -> Tensor:
        return xt.PAXp(model, x, output="logit").explain(x[:count]).precision[:, None]

    def weights(model: Any, count: int) -> Tensor:
        explainer = xt.CalibratedExplainer(model, x[-2000:], classes[-2000:], output="logit")
        return explainer.explain(x[:count]).feature_weights

    def screened(model: Any, count: int) -> Tensor:
        return xt.MetaANOVA(model, x, progress=False).screen().scores[None, : x.shape[1]]

    def surrogate(model: Any, count: int) -> Tensor:
        return xt.MetaANOVA(model, x, progress=False).fit().predict(x[:1000]).flatten()[None]

    yield race("Shapley, the small MLP", values, small, 1000, 20)
    yield race("Shapley, the wide MLP", values, wide, 300, 3)
    yield race("Integrated gradients, the wide MLP", gradients, wide, 300, 3)
    yield race("Sampled reasons, the wide MLP", reasons, wide, 300, 6)
    yield race("Calibrated weights, the wide MLP", weights, wide, 10_000, 200)
    yield race("Screening, the wide MLP", screened, wide)
    yield race("The surrogate, the small MLP", surrogate, small)

    booster = xgboost.XGBRegressor(n_estimators=300, max_depth=6).fit(x, y)
    yield race("Exact Shapley values, 300 trees of depth 6", values, booster, 20_000, 20_000, x)

    images = photos()

    def patches(model: Any, count: int) -> Tensor:
        return xt.LogicSHAP(model, images, baseline=0).explain(images[:count]).values

    yield race("Shapley, ResNet-18, 49 patches", patches, _resnet(images), len(images), 1)


def _resnet(images: Tensor) -> nn.Module:
    """Its time does not depend on its weights, so none are downloaded."""
    torch.manual_seed(0)
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    net: nn.Module = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
    return net.eval()


def _race(
    setting: Setting,
    name: str,
    job: Job,
    model: Any,
    rows: int = 1,
    cpu_rows: int = 1,
    data: Any = None,
) -> Race:
    """The CPU does the first rows, and its time is scaled up. An estimator needs its `data`."""
    net = deepcopy(model).to(setting.device) if isinstance(model, nn.Module) else None

    def ours() -> Tensor:
        there = xt.wrap(model, data, device=setting.device) if net is None else net
        return job(there, rows).cpu()

    def agreement(found: Tensor, on_cpu: Tensor) -> str:
        error = relative_error(found[: len(on_cpu)].numpy(), on_cpu.numpy())
        return agreed(error < _ROUNDING, f"Apart by {error:.0e} of their size")

    theirs, share = partial(job, model, cpu_rows), 1.0
    if cpu_rows < rows:
        share = share_of_time(partial(job, model, 0), theirs, cpu_rows / rows)
    name = f"{name}, {rows:,} rows" if rows > 1 else name
    peer = f"Ours on {counted(setting.threads, 'CPU thread')}"
    return Race(name, peer, ours, theirs, agreement, _FLOOR, 0, net, share, rounds=1)
