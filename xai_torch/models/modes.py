"""The flags, statistics and kernels that a module is called with, and their return."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from xai_torch.models.watch import modules_of

_FLAGS, _SHARED_STATE = threading.Lock(), threading.RLock()
# By id, how many calls rely on each module that `eval_mode` took out of train mode.
_EVAL_USERS: dict[int, int] = {}


def is_training(module: nn.Module) -> bool:
    """Frozen TorchScript has no such flag."""
    return getattr(module, "training", False)


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """Train mode returns when the last thread has left, or a slower one would meet dropout."""
    parts = modules_of(module)
    # In eval mode, cuDNN's recurrent layers have no backward pass.
    is_recurrent = torch.is_grad_enabled() and any(isinstance(one, nn.RNNBase) for one in parts)
    with _FLAGS:
        held = [part for part in parts if is_training(part) or id(part) in _EVAL_USERS]
        for part in held:
            _EVAL_USERS[id(part)] = _EVAL_USERS.get(id(part), 0) + 1
            # Flags are set one by one: `.train()` would overwrite a frozen submodule's own flag.
            part.training = False
    try:
        with _switched_off(torch.backends.cudnn) if is_recurrent else nullcontext():
            yield
    finally:
        with _FLAGS:
            for part in held:
                _EVAL_USERS[id(part)] -= 1
                if not _EVAL_USERS[id(part)]:
                    del _EVAL_USERS[id(part)]
                    part.training = True


@contextmanager
def unfused_kernels() -> Iterator[None]:
    """Fused attention and recurrent kernels have no forward-mode derivative."""
    with (
        _switched_off(torch.backends.cudnn),
        _switched_off(torch.backends.mkldnn),
        sdpa_kernel(SDPBackend.MATH),
        _PlainNorms(),
    ):
        yield


class _PlainNorms(TorchFunctionMode):
    """torch's second forward-mode derivatives of these two layers are wrong.

    Under any such mode, transformer layers leave their fused fast path too.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.layer_norm, functional.instance_norm):
            given = inspect.signature(func).bind(*args, **kwargs or {})
            given.apply_defaults()
            x, weight, bias, eps = (given.arguments[k] for k in ("input", "weight", "bias", "eps"))
            if func is functional.layer_norm:
                shape = given.arguments["normalized_shape"]
                centred = x - x.mean(list(range(-len(shape), 0)), keepdim=True)
                scaled = functional.rms_norm(centred, shape, weight, eps)
                return scaled if bias is None else scaled + bias
            if given.arguments["use_input_stats"]:
                return functional.group_norm(x, x.shape[1], weight, bias, eps)
        return func(*args, **kwargs or {})


@contextmanager
def _switched_off(backend: Any) -> Iterator[None]:
    """The switch is the process's, so one thread at a time holds it."""
    with _SHARED_STATE:
        was_enabled, backend.enabled = backend.enabled, False
        try:
            yield
        finally:
            backend.enabled = was_enabled


class PinnedStatistics:
    """Inside it, BatchNorm layers use copies of the statistics that they had when it was made.

    The backward pass reads them again, and a training pass in between would have changed them in
    place. One thread at a time is inside, or two would put back each other's copies.
    """

    def __init__(self, model: Any) -> None:
        parts = model.modules() if isinstance(model, nn.Module) else ()
        norms = (part for part in parts if isinstance(getattr(part, "running_var", None), Tensor))
        with _SHARED_STATE:
            self._others = [
                (part, name, buffer.clone())
                for part in norms
                for name, buffer in part.named_buffers("", False)
                if not is_lazy(buffer)
            ]

    def __enter__(self) -> None:
        if self._others:
            _SHARED_STATE.acquire()
            self._swap()

    def __exit__(self, *_: object) -> None:
        if self._others:
            self._swap()
            _SHARED_STATE.release()

    def _swap(self) -> None:
        before = [(part, name, getattr(part, name)) for part, name, _ in self._others]
        for part, name, other in self._others:
            setattr(part, name, other)
        self._others = before
