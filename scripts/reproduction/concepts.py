"""Whether the interaction that is planted in the digits task is found."""

import tempfile

import numpy as np

import xai_torch as xt
from scripts.reproduction.teachers import Lines
from trainers.concepts import Options, train

_SEEDS = 10


def digits() -> Lines:
    yield [
        "Seeds with even0 × even1 first",
        "Least lead over the next pair",
        "Median lead",
        "Its mean share",
    ]
    leads, shares = [], []
    for seed in range(_SEEDS):
        with tempfile.TemporaryDirectory() as out:
            trained = train(
                Options(data="digits", seed=seed, out=out, trainer={"enable_progress_bar": False})
            )
        pairs = (
            xt.MetaANOVA(trained.model, trained.test, threshold=0)
            .screen()
            .to_frame()
            .query("order == 2")
        )
        scores = dict(zip(pairs["term"], pairs["score"], strict=True))
        shares.append(scores.pop(("even0", "even1")))
        leads.append(shares[-1] / max(scores.values()))
    first = sum(lead > 1 for lead in leads)
    yield [
        f"{first} of {_SEEDS}",
        f"{min(leads):,.0f}×",
        f"{np.median(leads):,.0f}×",
        f"{np.mean(shares):.0%}",
    ]
