"""An ensemble's forward pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import xgboost
from sklearn.ensemble import RandomForestRegressor

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, named
from scripts.benchmarks.samples import table


def forward(setting: Setting) -> Iterator[Race]:
    (x, y), (rows, _) = table(10_000, 20), table(20_000, 20, 1)
    booster = xgboost.XGBRegressor(n_estimators=100, max_depth=6, n_jobs=setting.threads)
    forest = RandomForestRegressor(
        100, max_depth=10, max_features=0.3, random_state=0, n_jobs=setting.threads
    )

    def agreement(ours: Any, theirs: Any) -> str:
        gap = np.abs(ours - theirs).max() / theirs.std()
        return agreed(gap < 1e-5, f"Within {gap:.0e} standard deviations" if gap else "Equal")

    for model, depth, peer in ((booster, 6, "xgboost"), (forest, 10, "scikit-learn")):
        box = xt.wrap(model.fit(x, y), x, device=setting.device)
        agreed(not box.on_host, "the model was not lowered")
        job = f"Forward pass, 100 trees of depth {depth}, 20,000 rows"
        yield Race(
            job,
            named(peer),
            partial(box.predict, rows),
            partial(model.predict, rows),
            agreement,
            1,
            3,
            box.core,
        )
