"""What all trainers share: options from YAML and flags, and a Trainer that logs and resumes."""

import csv
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pytorch_lightning as pl
import torch
from jsonargparse import ArgumentParser
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig

import xai_torch as xt

_CHECKPOINT_STEPS = 500
# The options that decide what a checkpoint's weights mean, and which rows they have seen.
_DATA_OPTIONS = ("data", "label", "drop", "task", "seed", "size", "text", "classes")
_DEFINING = {*_DATA_OPTIONS, "encoder", "frozen", "hidden", "model"}


def option(text: str, default: Any = MISSING, passed_to: Sequence[Callable[..., Any]] = ()) -> Any:
    """A field with its help. A dict holds keywords of the functions that it is `passed_to`."""
    metadata = {"help": text, "passed_to": passed_to}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(kw_only=True)
class Run:
    seed: int = option("For the split and all draws.", 0)
    out: str = option("Where logs and checkpoints go.", "runs")
    trainer: dict[str, Any] = option(
        "Keywords of Lightning's Trainer, as in --trainer.devices 2.", {}, [pl.Trainer]
    )
    resume: bool = option("Whether to go on from the last checkpoint.", False)

    def lightning(
        self, stage: str, callbacks: Sequence[pl.Callback] = (), **defaults: Any
    ) -> pl.Trainer:
        """Logs to `out/stage` and keeps a `last.ckpt` there. It takes a GPU where there is one."""
        folder = Path(self.out, stage)
        saving = ModelCheckpoint(
            folder, "last", every_n_train_steps=_CHECKPOINT_STEPS, enable_version_counter=False
        )
        options = {
            "devices": 1,
            "enable_model_summary": False,
            "enable_progress_bar": sys.stderr.isatty(),
            **defaults,
        }
        logger = TensorBoardLogger(self.out, stage)
        try:
            return pl.Trainer(
                **{"logger": logger, "callbacks": [saving, *callbacks], **options, **self.trainer}
            )
        except (ValueError, MisconfigurationException) as error:
            raise xt.InputError(f"Lightning refuses the options of its Trainer: {error}") from error

    def checkpoint(self, stage: str) -> Path:
        return Path(self.out, stage, "last.ckpt")

    def resumed(self, stage: str) -> Path | None:
        """The checkpoint to go on from. Any weights of the same shape would load without a word."""
        record, checkpoint = Path(self.out, stage, "options.json"), self.checkpoint(stage)
        options = {name: value for name, value in vars(self).items() if name in _DEFINING}
        options = json.loads(json.dumps(options | {"data": Path(options["data"]).name}))
        if self.resume and checkpoint.exists():
            earlier = json.loads(record.read_text()) if record.exists() else {}
            for name, value in earlier.items():
                if value != options.get(name):
                    raise xt.InputError(
                        f"{checkpoint} was trained with --{name} {value}. Pass the same, or "
                        "another --out."
                    )
            return checkpoint
        if self.resume:
            print(f"There is no {checkpoint}, so this stage starts afresh.")
        checkpoint.unlink(missing_ok=True)
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(options))
        return None

    def fit(
        self,
        stage: str,
        task: pl.LightningModule,
        batches: Any,
        steps: int,
        callbacks: Sequence[pl.Callback] = (),
    ) -> pl.Trainer:
        """Train up to `steps` in all, and save. Each process gets its own part of the `batches`."""
        trainer = self.lightning(
            stage, callbacks, max_steps=steps, log_every_n_steps=min(10, len(batches))
        )
        trainer.fit(task.train(), batches, ckpt_path=self.resumed(stage))
        trainer.save_checkpoint(self.checkpoint(stage))
        task.eval().to(trainer.strategy.root_device)
        return trainer


def warm_then_cool(
    optimizer: torch.optim.Optimizer, trainer: pl.Trainer
) -> OptimizerLRSchedulerConfig:
    steps = trainer.estimated_stepping_batches
    if not 0 < steps < float("inf"):
        raise xt.InputError(
            "The learning rate falls to 0 at the last step, so the run needs --steps or "
            "--trainer.max_epochs."
        )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min(10 * (i + 1) / steps, 1 - i / steps)
    )
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def log_results(trainer: pl.Trainer, numbers: dict[str, float], figures: dict[str, Any]) -> None:
    for logger in trainer.loggers:
        if not isinstance(logger, TensorBoardLogger):
            continue
        logger.log_metrics(numbers, trainer.global_step)
        for name, figure in figures.items():
            logger.experiment.add_figure(name, figure, trainer.global_step, close=False)
        logger.finalize("success")


def read_csv(path: str, **options: Any) -> pd.DataFrame:
    if not Path(path).is_file():
        raise xt.InputError(f"There is no file {path}. Say where it is with --data.")
    try:
        table: pd.DataFrame = pd.read_csv(
            path, sep=None, engine="python", encoding="utf-8-sig", skipinitialspace=True, **options
        )
    except (ValueError, csv.Error) as error:
        raise xt.InputError(f"Cannot read {path} as a table in UTF-8: {error}") from error
    return table


def require_columns(table: pd.DataFrame, source: str, columns: Sequence[str]) -> None:
    if absent := [name for name in columns if name not in table]:
        raise xt.InputError(
            f"{source} has no column {absent[0]!r}. Columns: {', '.join(table.columns)}."
        )


Options = TypeVar("Options", bound=Run)


@contextmanager
def parsed(
    kind: type[Options], description: str | None, arguments: Sequence[str] | None
) -> Iterator[Options]:
    """What a YAML file and the flags describe. A user's mistake in the block is one message."""
    parser = ArgumentParser(description=description)
    parser.add_argument("--config", action="config", help="A YAML file of these options.")
    for flag in fields(kind):
        default = flag.default if flag.default_factory is MISSING else flag.default_factory()
        given = {"required": True} if default is MISSING else {"default": default}
        parser.add_argument(f"--{flag.name}", type=flag.type, help=flag.metadata["help"], **given)
    values = parser.parse_args(arguments)
    for flag in fields(kind):
        keywords = [inspect.signature(taker).parameters for taker in flag.metadata["passed_to"]]
        unknown = set(values[flag.name]).difference(*keywords) if keywords else set()
        if unknown:
            name = f"--{flag.name}.{min(unknown)}"
            parser.exit(2, f"There is no option {name}. {flag.metadata['help']}\n")
    try:
        yield kind(**{flag.name: values[flag.name] for flag in fields(kind)})
    except (xt.InputError, xt.ModelError) as error:
        parser.exit(2, f"{error}\n")
