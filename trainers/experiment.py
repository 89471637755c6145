"""What the trainers share: their options, the split table, and a Lightning Trainer."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pytorch_lightning as pl
from jsonargparse import ArgumentParser
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import train_test_split

import xai_torch as xt
from trainers.synthetic import FUNCTIONS

_SYNTHETIC_ROWS = 30_000
_CHECKPOINT_STEPS = 500


@dataclass(frozen=True)
class Split:
    """Four fifths to train on. Text is categorical, so both parts code it alike, and `y` holds class indices."""

    X: pd.DataFrame
    y: "pd.Series[Any]"
    X_test: pd.DataFrame
    y_test: "pd.Series[Any]"
    classes: list[Any] | None

    def score(self, raw: Any) -> tuple[str, float]:
        """How well a model's `[rows, outputs]` on the test rows match their labels."""
        if self.classes is None:
            return "R²", float(r2_score(self.y_test, raw))
        if len(self.classes) == 2:
            return "AUROC", float(roc_auc_score(self.y_test, raw[:, -1]))
        return "accuracy", float(np.mean(raw.argmax(1) == self.y_test))


@dataclass
class Experiment:
    data: str
    label: str = "y"
    drop: list[str] = field(default_factory=list)
    task: Literal["regression", "classification"] = "regression"
    teacher: Literal["mlp", "forest", "xgboost"] = "mlp"
    max_order: int = 2
    seed: int = 0
    out: str = "runs"
    steps: int | None = None
    anova: dict[str, Any] = field(default_factory=dict)
    nim: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)
    resume: bool = False

    def split(self) -> Split:
        if self.data in FUNCTIONS:
            table = FUNCTIONS[self.data].table(_SYNTHETIC_ROWS, self.seed)
        elif Path(self.data).is_file():
            table = pd.read_csv(self.data)
        else:
            raise xt.InputError(f"There is no file {self.data}. Name a CSV file with --data.")
        if absent := [name for name in (self.label, *self.drop) if name not in table]:
            raise xt.InputError(f"{self.data} has no column {absent[0]!r}. Columns: {', '.join(table.columns)}.")
        X = table.dropna(subset=self.label).drop(columns=self.drop)
        y, classes = X.pop(self.label), None
        if self.task == "classification":
            y, classes = (labels := y.astype("category")).cat.codes.astype(np.int64), labels.cat.categories.tolist()
        elif y.dtype.kind not in "fiu":
            raise xt.InputError(f"{self.label!r} holds text. Pass --task classification.")
        X = X.astype({name: "category" for name in X if X[name].dtype.kind not in "fiub"})
        X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=self.seed)
        return Split(X, y, X_test, y_test, classes)

    @property
    def origin(self) -> dict[str, Any]:
        """What decides the rows that a teacher has seen."""
        return {
            "data": Path(self.data).name,
            "label": self.label,
            "drop": sorted(self.drop),
            "task": self.task,
            "seed": self.seed,
        }

    def lightning(self, stage: str, **defaults: Any) -> pl.Trainer:
        """Logs to `out/stage` and keeps a `last.ckpt` there. It takes a GPU where there is one."""
        folder = Path(self.out, stage)
        saving = ModelCheckpoint(folder, "last", every_n_train_steps=_CHECKPOINT_STEPS, enable_version_counter=False)
        options = {"devices": 1, "enable_model_summary": False, "enable_progress_bar": sys.stderr.isatty(), **defaults}
        return pl.Trainer(logger=TensorBoardLogger(self.out, stage), callbacks=saving, **{**options, **self.trainer})

    def checkpoint(self, stage: str) -> Path:
        return Path(self.out, stage, "last.ckpt")

    def resumed(self, stage: str) -> Path | None:
        return self.checkpoint(stage) if self.resume and self.checkpoint(stage).exists() else None


_TAKERS: dict[str, list[Callable[..., Any]]] = {
    "anova": [xt.MetaANOVA],
    "nim": [xt.MetaANOVA.fit, xt.NIM],
    "trainer": [pl.Trainer],
}
_HELP = {
    "data": "A CSV file; or one of F1 to F10, or F1-F10 for each in turn.",
    "label": "The column to predict.",
    "drop": "Columns to leave out, as a list.",
    "task": "How to read the label.",
    "teacher": "The model to train, or to copy.",
    "max_order": "The most features in a term of the NIM.",
    "seed": "For the split and all draws.",
    "out": "Where logs and checkpoints go.",
    "steps": "Training steps; the stage's own default unless given.",
    "anova": "Keywords of MetaANOVA, as in --anova.estimator central.",
    "nim": "Keywords of MetaANOVA.fit, as in --nim.loss cross_entropy.",
    "trainer": "Keywords of Lightning's Trainer, as in --trainer.devices 2.",
    "resume": "Whether to go on from the last checkpoint.",
}


def main(stage: Callable[[Experiment], None], arguments: Sequence[str] | None = None) -> None:
    """Run a stage on what a YAML file and the flags after it describe."""
    parser = ArgumentParser(description=stage.__doc__)
    parser.add_argument("--config", action="config", help="A YAML file of these options.")
    defaults = vars(Experiment(""))
    for name, kind in Experiment.__annotations__.items():
        given = {"required": True} if name == "data" else {"default": defaults[name]}
        parser.add_argument(f"--{name}", type=kind, help=_HELP[name], **given)
    flags = parser.parse_args(arguments)
    experiment = Experiment(**{name: flags[name] for name in defaults})
    each = [
        replace(experiment, data=f, out=f"{experiment.out}/{f}") for f in FUNCTIONS if experiment.data in (f, "F1-F10")
    ]
    for group, takers in _TAKERS.items():
        if unknown := flags[group].keys() - {name for taker in takers for name in inspect.signature(taker).parameters}:
            parser.exit(2, f"There is no option --{group}.{min(unknown)}. {_HELP[group]}\n")
    try:
        for own in each or [experiment]:
            stage(own)
    except (xt.InputError, xt.ModelError) as error:
        parser.exit(2, f"{error}\n")
