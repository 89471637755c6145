"""Fitting the surrogate."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
import xgboost
from interpret.glassbox import ExplainableBoostingRegressor
from sklearn.metrics import r2_score

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, first_to_reach, named
from trainers.experiment import Experiment


def california(setting: Setting) -> tuple[Any, Any, xt.BlackBox]:
    split = Experiment(
        data=str(setting.data / "california_housing.csv"), label="median_house_value"
    ).split()
    options = {
        "max_depth": 6,
        "learning_rate": 0.1,
        "enable_categorical": True,
        "n_jobs": setting.threads,
    }
    teacher = xgboost.XGBRegressor(n_estimators=300, **options).fit(split.X, split.y)
    return split, teacher, xt.wrap(teacher, split.X, device=setting.device)


def surrogate(setting: Setting) -> Iterator[Race]:
    """Each side takes its fewest steps to the same held-out R². Ours includes the screening."""
    split, teacher, box = california(setting)
    level = 0.96

    def ours(steps: int) -> Any:
        return (
            xt.MetaANOVA(box, split.X, progress=False)
            .fit(held_out=split.X_test, steps=steps)
            .predict(split.X_test)
            .cpu()
        )

    def theirs(rounds: int) -> Any:
        quick = {
            "outer_bags": 1,
            "smoothing_rounds": 0,
            "interaction_smoothing_rounds": 0,
            "validation_size": 0,
        }
        ebm = ExplainableBoostingRegressor(
            interactions=36, learning_rate=0.25, max_rounds=rounds, n_jobs=setting.threads, **quick
        )
        return ebm.fit(split.X, pd.Series(teacher.predict(split.X))).predict(split.X_test)

    def fidelity(predicted: Any) -> float:
        return float(r2_score(teacher.predict(split.X_test), predicted))

    steps = first_to_reach(
        level, lambda count: fidelity(ours(count)), [375, 500, 750, 1000, 1500, 2000, 3000, 6000]
    )
    rounds = first_to_reach(
        level, lambda count: fidelity(theirs(count)), [5, 7, 10, 15, 20, 30, 50, 100, 200, 500]
    )

    def agreement(mine: Any, other: Any) -> str:
        finding = f"R² {fidelity(mine):.3f} in {steps:,} steps; "
        finding += f"the peer's {fidelity(other):.3f} in {rounds} rounds"
        return agreed(min(fidelity(mine), fidelity(other)) >= level, finding)

    sides = partial(ours, steps), partial(theirs, rounds)
    yield Race(
        "NIM fit, California, at equal fidelity",
        named("interpret-core", "EBM"),
        *sides,
        agreement,
        1,
        5,
        box.core,
    )
