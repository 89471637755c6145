"""What the trainers on tables share: their options, and the split table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import train_test_split

import xai_torch as xt
from trainers.run import Run, option, parsed, read_csv, require_columns
from trainers.synthetic import FUNCTIONS

_SYNTHETIC_ROWS = 30_000


@dataclass(frozen=True)
class Split:
    """Four fifths to train on. Text is categorical in both parts, and `y` holds class indices."""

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


@dataclass(kw_only=True)
class Experiment(Run):
    data: str = option("A CSV file; or one of F1 to F10, or F1-F10 for each in turn.")
    label: str = option("The column to predict.", "y")
    drop: list[str] = option("Columns to leave out, as a list.", [])
    task: Literal["regression", "classification"] = option("How to read the label.", "regression")
    teacher: Literal["mlp", "forest", "xgboost"] = option("The model to train or to distil.", "mlp")
    max_order: int | None = option(
        "The most features in a term of the NIM; by default as the scores call for.", None
    )
    steps: int | None = option("Training steps; the stage's own default unless given.", None)
    anova: dict[str, Any] = option(
        "Keywords of MetaANOVA, as in --anova.estimator central.", {}, [xt.MetaANOVA]
    )
    nim: dict[str, Any] = option(
        "Keywords of MetaANOVA.fit, as in --nim.loss cross_entropy.", {}, [xt.MetaANOVA.fit, xt.NIM]
    )

    def split(self) -> Split:
        if self.data in FUNCTIONS:
            table = FUNCTIONS[self.data].table(_SYNTHETIC_ROWS, self.seed)
        else:
            table = read_csv(self.data)
        require_columns(table, self.data, [self.label, *self.drop])
        X = table.dropna(subset=self.label).drop(columns=self.drop)
        y, classes = X.pop(self.label), None
        if self.task == "classification":
            labels = y.astype("category")
            y, classes = labels.cat.codes.astype(np.int64), labels.cat.categories.tolist()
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


def main(stage: Callable[[Experiment], None], arguments: Sequence[str] | None = None) -> None:
    with parsed(Experiment, stage.__doc__, arguments) as experiment:
        names = [name for name in FUNCTIONS if experiment.data in (name, "F1-F10")]
        for name in names:
            stage(replace(experiment, data=name, out=f"{experiment.out}/{name}"))
        if not names:
            stage(experiment)
