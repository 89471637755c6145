"""Which device a model runs on, and its copy for another."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from xai_torch.data.inference import Hints
from xai_torch.devices import float64_device
from xai_torch.errors import InputError
from xai_torch.models.box import BlackBox, Source
from xai_torch.models.callables import FunctionCall
from xai_torch.models.watch import Watch, device_of


def usable_device(device: str | torch.device) -> torch.device:
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(
            f"device={device!r} cannot be used here: {str(error).splitlines()[0]}"
        ) from error


def converted_device(device: torch.device, name: str) -> torch.device:
    """Where a model runs that takes float64, with a warning if that is not the device asked for."""
    usable = float64_device(device)
    if usable != device:
        warnings.warn(
            f"{name} is computed in float64, which {device.type!r} lacks, so it runs on the CPU. "
            "Only a torch module or a function of tensors can run there.",
            stacklevel=4,
        )
    return usable


def model_device(box: BlackBox) -> torch.device:
    """Where the model runs: on the box's device, unless it is on one without float64."""
    model = box.core.live_model
    if isinstance(box.core, FunctionCall):
        return box.core.home or box.device
    home = device_of(model) if isinstance(model, nn.Module) else None
    return home if home and float64_device(home) == box.device else box.device


def on_device(module: nn.Module, device: torch.device) -> nn.Module:
    """The module itself if it is there, and else a copy."""
    home = device_of(module) or device
    if device in (home, float64_device(home)):
        return module
    return copy.deepcopy(module, _detached(module)).to(device)


def _detached(module: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which refuses the activations that a module has kept from a call."""
    kept = (value for part in module.modules() for value in vars(part).values())
    return {id(one): one.detach() for one in kept if isinstance(one, Tensor) and not one.is_leaf}


def copied_to(box: BlackBox, device: torch.device) -> BlackBox:
    """The copy follows the same model."""
    source, model = box.source, box.core.live_model
    memo = _detached(box) | {id(source): source}
    if not isinstance(model, nn.Module):
        memo[id(model)] = model
    elif source is None:
        hints = Hints(batch_size=box.core.batch_size)
        source = Source(Watch(model), torch.empty(0, device=box.device), hints, original=box)
    box = copy.deepcopy(box, memo)
    box.source = source
    core, host = box.core, float64_device(device)
    if host == device:
        return box.to(device)
    if isinstance(core.live_model, nn.Module):
        box.to(host).core.live_model.to(device)
    elif isinstance(core, FunctionCall) and not core.on_host:
        core.home = device
    else:
        box.to(converted_device(device, box.name))
    return box
