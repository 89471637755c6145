"""Short Lightning runs on tensors that are already in memory."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor

from xai_torch.errors import InputError
from xai_torch.progress import progress_bar

_LIGHTNING_LOGGERS = ("pytorch_lightning", "lightning_fabric")


def one_cycle_adam(module: pl.LightningModule, peak: float, weight_decay: float) -> OptimizerLRSchedulerConfig:
    steps = module.trainer.estimated_stepping_batches
    if not 0 < steps < float("inf"):
        raise InputError("The learning rate follows one cycle, so the Trainer needs `max_steps` or `max_epochs`.")
    optimizer = torch.optim.AdamW(module.parameters(), peak, weight_decay=weight_decay, fused=True)
    # A shorter cycle would have a phase of no length.
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, total_steps=max(int(steps), 10))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def train(
    module: pl.LightningModule,
    batch: Callable[[], tuple[Tensor, Tensor]],
    steps: int,
    label: str,
    progress: bool | None,
    trainer: pl.Trainer | None = None,
) -> None:
    """Fit `module` on `steps` batches an epoch, leaving it on its device. By default nothing is logged or saved."""
    device = next(module.parameters()).device
    # Lightning and Adam assume gradients and the CPU as the default device, whatever the caller has set.
    with torch.inference_mode(False), torch.enable_grad(), _cpu_default(), _callers_state(), _quiet(trainer is None):
        try:
            with progress_bar(label, steps, progress if trainer is None else False, "steps") as bar:
                (trainer or _plain_trainer(device)).fit(module, _Batches(batch, steps, bar.update))
        except SystemExit as stop:
            # Lightning answers Ctrl-C by ending the process, which is not a library's to do.
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise
        module.trainer = None
        module.to(device).eval()


class _Batches:
    """Not a DataLoader, which would draw from the global generator."""

    def __init__(self, batch: Callable[[], tuple[Tensor, Tensor]], steps: int, advance: Callable[[], Any]) -> None:
        self._batch, self._steps, self._advance = batch, steps, advance

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for _ in range(self._steps):
            yield self._batch()
            self._advance()


def _plain_trainer(device: torch.device) -> pl.Trainer:
    on_gpu = device.type == "cuda"
    return pl.Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        devices=[device.index] if on_gpu else 1,
        max_epochs=1,
        barebones=True,
        # This run is one process, also inside a SLURM or torchrun job.
        plugins=[LightningEnvironment()],
    )


@contextmanager
def _cpu_default() -> Iterator[None]:
    # Only where needed, since a device context slows every torch call.
    if torch.get_default_device().type == "cpu":
        yield
    else:
        with torch.device("cpu"):
            yield


@contextmanager
def _callers_state() -> Iterator[None]:
    """A Trainer sets the rank that the caller's own Lightning run logs by."""
    rank = rank_zero_only.rank  # type: ignore[attr-defined]
    try:
        yield
    finally:
        rank_zero_only.rank = rank  # type: ignore[attr-defined]


@contextmanager
def _quiet(wanted: bool) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in _LIGHTNING_LOGGERS if wanted]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for logger in loggers:
            logger.setLevel(logging.ERROR)
            warnings.filterwarnings("ignore", module=logger.name)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
