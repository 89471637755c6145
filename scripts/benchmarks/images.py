"""Shapley values of an image's patches."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from captum.attr import KernelShap
from torch import Tensor

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, named, relative_error
from scripts.reproduction.images import photos, pretrained

_TRUE_BUDGET = 4096
# The peer's time is that of so many calls, scaled up.
_TIMED_CALLS = 320
# Its error falls with the root of its samples, and is scaled from that of so many.
_SCORED_CALLS = 1024
_PEER_BATCH = 4


def image_values(setting: Setting) -> Iterator[Race]:
    """We take our defaults, and the peer as many samples as give the same error."""
    net, images = pretrained("microsoft/resnet-18").to(setting.device), photos().to(setting.device)
    image, target = images[:1], int(net(images[:1]).logits.argmax())
    ids = torch.arange(49, device=setting.device).view(1, 1, 7, 7)
    ids = ids.repeat_interleave(32, 2).repeat_interleave(32, 3)

    def logits(inputs: Tensor) -> Any:
        return net(inputs).logits

    def ours(**options: Any) -> Any:
        return xt.LogicSHAP(net, images, baseline=0, **options).explain(image).values.cpu().numpy()

    def theirs(samples: int) -> Any:
        torch.manual_seed(0)
        options = {"perturbations_per_eval": _PEER_BATCH, "return_input_shape": False}
        found = KernelShap(logits).attribute(
            image, 0, target, feature_mask=ids, n_samples=samples, **options
        )
        return found.cpu().numpy().reshape(1, -1)

    truth = ours(budget=_TRUE_BUDGET, random_state=99)
    allowed = relative_error(ours(), truth)
    peers = relative_error(theirs(_SCORED_CALLS), truth)
    samples = round(_SCORED_CALLS * (peers / allowed) ** 2)

    def agreement(values: Any, _: Any) -> str:
        error = relative_error(values, truth)
        return agreed(
            error < 0.5,
            f"Error {error:.0%}; the peer's {peers:.0%} from {_SCORED_CALLS:,} samples, so it "
            f"would need {samples:,}",
        )

    job = "Shapley, ResNet-18, 49 patches, a constant baseline, at equal error, with set-up"
    peer = named("captum", "KernelShap")
    timed = partial(theirs, _TIMED_CALLS)
    yield Race(job, peer, ours, timed, agreement, 3, 10, net, _TIMED_CALLS / samples)
