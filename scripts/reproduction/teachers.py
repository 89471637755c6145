"""Teachers, and their surrogates."""

import time
from collections.abc import Iterator
from typing import Any, TypeAlias

import pytorch_lightning as pl

import xai_torch as xt
from trainers import teacher
from trainers.experiment import Split

Lines: TypeAlias = Iterator[list[Any]]
"""A table's header, then its rows."""

LONG_RUN = 6000
NAMES = {"mlp": "MLP", "forest": "Forest", "xgboost": "XGBoost"}


def trained(kind: str, split: Split, steps: int | None = None) -> Any:
    if kind != "mlp":
        return teacher.train_trees(kind, split, 0)
    trainer = pl.Trainer(
        accelerator="cpu", max_steps=steps or teacher.usual_steps(split), barebones=True
    )
    return teacher.train_mlp(split, trainer, 0)


def timed_surrogate(box: xt.BlackBox, split: Split, order: int | None) -> tuple[xt.NIM, float]:
    """A NIM with default settings, and the CPU-seconds of its screening and fit."""
    start = time.process_time()
    nim = xt.MetaANOVA(box, split.X, max_order=order, progress=False).fit(held_out=split.X_test)
    return nim, time.process_time() - start
