"""Short Lightning runs on tensors that are already in memory."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor

from xai_torch.errors import InputError, require_type
from xai_torch.progress import progress_bar

# Both packages write through the logger of whichever was imported last.
_LIGHTNING_LOGGERS = (
    "pytorch_lightning",
    "lightning_fabric",
    "lightning.pytorch",
    "lightning.fabric",
)


class _OneCycle(torch.optim.lr_scheduler.OneCycleLR):
    """Saves only its place, so a run that is resumed for longer continues on the longer cycle."""

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}


def one_cycle_adam(
    module: pl.LightningModule, peak: float, weight_decay: float
) -> OptimizerLRSchedulerConfig:
    steps = module.trainer.estimated_stepping_batches
    if not 0 < steps < float("inf"):
        raise InputError(
            "The learning rate follows one cycle, so the Trainer needs `max_steps` or `max_epochs`."
        )
    optimizer = torch.optim.AdamW(module.parameters(), peak, weight_decay=weight_decay, fused=True)
    # A shorter cycle would have a phase of no length.
    schedule = _OneCycle(optimizer, peak, total_steps=max(int(steps), 11))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def is_attached(module: pl.LightningModule) -> bool:
    """Whether a Trainer runs the module."""
    try:
        return module.trainer is not None
    except RuntimeError:
        return False


def train(
    module: pl.LightningModule,
    batch: Callable[[int, int], tuple[Tensor, Tensor]],
    steps: int,
    label: str,
    progress: bool | None,
    trainer: pl.Trainer | None = None,
    ckpt_path: str | PathLike[str] | None = None,
) -> None:
    """Fit `module` on `steps` batches an epoch, leaving it on its device.

    Args:
        batch: Makes a batch from its number and the process's rank, so that a resumed run meets
            the same ones.
        trainer: Without one, nothing is logged or saved.
    """
    if trainer is not None and not hasattr(trainer, "fit_loop"):
        raise InputError(f"`trainer` must be a Lightning Trainer, not a {type(trainer).__name__}.")
    require_type("ckpt_path", ckpt_path, str | PathLike | None, "a path")
    if trainer is not None and trainer.global_step and not ckpt_path:
        raise InputError(
            "This Trainer has already run, and Lightning would count those steps as done. "
            "Make a new one."
        )
    if trainer is not None and trainer.max_epochs is None and trainer.max_steps == -1:
        # Lightning would assume 1,000.
        trainer.fit_loop.max_epochs = 1
    device = next(module.parameters()).device
    with _isolated(is_quiet=trainer is None):
        try:
            with progress_bar(label, steps, progress if trainer is None else False, "steps") as bar:
                runner = trainer or _plain_trainer(device)
                batches = Batches(batch, steps, runner, bar.update)
                runner.fit(module, batches, ckpt_path=Path(ckpt_path) if ckpt_path else None)
        except SystemExit as stop:
            # Lightning answers Ctrl-C by ending the process, which is not a library's to do.
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise
        module.trainer = None
        module.to(device).eval()


class Batches:
    """Not a DataLoader, which would draw from the global generator."""

    def __init__(
        self,
        batch: Callable[[int, int], tuple[Tensor, Tensor]],
        steps: int,
        trainer: pl.Trainer,
        advance: Callable[[], Any],
    ) -> None:
        self.batch, self.steps = batch, steps
        self.trainer, self.advance = trainer, advance

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        first = self.trainer.global_step * self.trainer.accumulate_grad_batches
        for number in range(first, first + self.steps):
            yield self.batch(number, self.trainer.global_rank)
            self.advance()


def _plain_trainer(device: torch.device) -> pl.Trainer:
    if device.type not in pl.accelerators.AcceleratorRegistry:
        device = torch.device("cpu")
    return pl.Trainer(
        accelerator=device.type,
        strategy=pl.strategies.SingleDeviceStrategy(device),
        devices=[device.index] if device.type == "cuda" else 1,
        max_epochs=1,
        barebones=True,
        # This run is one process, also inside a SLURM or torchrun job.
        plugins=[LightningEnvironment()],
    )


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _isolated(is_quiet: bool) -> Iterator[None]:
    """Keeps the caller's state from a Trainer, and a Trainer's from the caller."""
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        # Lightning and Adam assume the CPU as the default. A device context slows every call.
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        # A Trainer sets the rank that the caller's own Lightning run logs by.
        rank = rank_zero_only.rank  # type: ignore[attr-defined]
        stack.callback(setattr, rank_zero_only, "rank", rank)
        stack.enter_context(warnings.catch_warnings())
        for logger in map(logging.getLogger, _LIGHTNING_LOGGERS if is_quiet else ()):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            warnings.filterwarnings("ignore", module=logger.name)
        yield
