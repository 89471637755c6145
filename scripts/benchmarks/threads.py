"""What a second thread gains, with default settings and the set-up in the time."""

from collections.abc import Callable, Iterator
from statistics import median

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier

import xai_torch as xt
from scripts.benchmarks.boosters import adult_boosters
from scripts.benchmarks.race import Setting, duration, seconds
from scripts.benchmarks.samples import labels, mlp, table

_ROUNDS = 3


def threads(setting: Setting) -> Iterator[list[str]]:
    yield ["Job", "One thread", "Two", "Ratio"]
    for job, work in _jobs(setting).items():
        work()
        rounds = [(_on_threads(1, work), _on_threads(2, work)) for _ in range(_ROUNDS)]
        one, two = map(median, zip(*rounds, strict=True))
        yield [job, duration(one), duration(two), f"{one / two:.2g}×"]


def _on_threads(count: int, work: Callable[[], object]) -> float:
    torch.set_num_threads(count)
    return seconds(work)


def _jobs(setting: Setting) -> dict[str, Callable[[], object]]:
    x, values = table(8000, 20)
    y = labels(values)
    net = mlp(x, y, 400)
    inputs = torch.tensor(x[:2000])
    _, booster, adult = next(adult_boosters(setting))
    cases, diagnoses = load_breast_cancer(return_X_y=True)
    forest = RandomForestClassifier(100, max_depth=6, random_state=0).fit(cases, diagnoses)

    @torch.no_grad()
    def forward() -> None:
        for _ in range(600):
            net(inputs)

    def classifier() -> xt.BlackBox:
        return xt.wrap(net, x, output="logit")

    def of_booster(scale: str, count: int) -> object:
        return xt.LogicSHAP(booster, adult, scale=scale, target=1).explain(adult[:count])

    return {
        "The MLP alone, 1,200,000 inputs": forward,
        "Shapley, MLP, 50 rows": lambda: xt.LogicSHAP(classifier(), x).explain(x[:50]),
        "Reasons, MLP, 50 rows": lambda: xt.PAXp(classifier(), x).explain(x[:50]),
        "Screening, MLP": lambda: xt.MetaANOVA(classifier(), x).screen(),
        "Calibrated, MLP, 6,000 rows": lambda: xt.CalibratedExplainer(
            classifier(), x[:2000], y[:2000]
        ).explain(x[2000:]),
        "Shapley, a booster's probability, Adult, 400 rows": lambda: of_booster("probability", 400),
        "Shapley, its exact log-odds, 20,000 rows": lambda: of_booster("raw", len(adult)),
        "Reasons, the booster, 100 rows": lambda: xt.PAXp(booster, adult).explain(adult[:100]),
        "The surrogate of the booster": lambda: xt.MetaANOVA(booster, adult).fit(),
        "Proofs, a forest, breast cancer, 569 rows": lambda: xt.PAXp(
            forest, cases, delta=1
        ).explain(cases),
    }
