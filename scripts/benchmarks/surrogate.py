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

_FIDELITY = 0.96
_QUICK_EBM = {
    "interactions": 36,
    "learning_rate": 0.25,
    "outer_bags": 1,
    "smoothing_rounds": 0,
    "interaction_smoothing_rounds": 0,
    "validation_size": 0,
}


def surrogate(setting: Setting) -> Iterator[Race]:
    """Our defaults, with wrapping and screening, against the EBM's fewest rounds to the same R²."""
    data = str(setting.data / "california_housing.csv")
    split = Experiment(data=data, label="median_house_value").split()
    model = xgboost.XGBRegressor(
        n_estimators=300,
        max_depth=6,
        learning_rate=0.1,
        enable_categorical=True,
        n_jobs=setting.threads,
    ).fit(split.X, split.y)
    truth = model.predict(split.X_test)

    def ours() -> Any:
        box = xt.wrap(model, split.X, device=setting.device)
        return xt.MetaANOVA(box, split.X, progress=False).fit().predict(split.X_test).cpu()

    def theirs(rounds: int) -> Any:
        ebm = ExplainableBoostingRegressor(max_rounds=rounds, n_jobs=setting.threads, **_QUICK_EBM)
        return ebm.fit(split.X, pd.Series(model.predict(split.X))).predict(split.X_test)

    def fidelity(predicted: Any) -> float:
        return float(r2_score(truth, predicted))

    ladder = [20, 30, 40, 50, 60, 70, 85, 100, 200, 500]
    rounds = first_to_reach(_FIDELITY, lambda count: fidelity(theirs(count)), ladder)

    def agreement(mine: Any, other: Any) -> str:
        finding = f"R² {fidelity(mine):.3f}; the peer's {fidelity(other):.3f} in {rounds} rounds"
        return agreed(min(fidelity(mine), fidelity(other)) >= _FIDELITY, finding)

    job = "The surrogate, California, XGBoost of depth 6, with set-up and screening"
    peer = named("interpret-core", "EBM")
    yield Race(job, peer, ours, partial(theirs, rounds), agreement, 2, 10)
