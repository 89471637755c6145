"""What a user waits for that has no peer."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import xai_torch as xt
from scripts.benchmarks.race import Setting, duration, seconds
from scripts.benchmarks.samples import labels, mlp, table
from scripts.reproduction.shapley import planted_cnf

_FIRST = """
import numpy as np, xai_torch as xt
x = np.random.default_rng(0).normal(size=(100, 5))
xt.LogicSHAP(lambda x: x[:, 0] * x[:, 1], x).explain(x[:1])
"""


def waits(setting: Setting) -> Iterator[list[str]]:
    def python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    (x, y), (wide, _) = table(4000, 50), table(200, 100)
    net = mlp(x[2000:], labels(y)[2000:], 200).to(setting.device)
    fast = xt.FastCalibratedExplainer(net, x[:2000], labels(y)[:2000], "classification")
    rules, frame = xt.Rules.from_cnf(planted_cnf(100, 100, 2)), pd.DataFrame(x[:1]).add_prefix("x")
    with TemporaryDirectory() as out:
        jobs: list[tuple[str, Callable[[], object], str]] = [
            (
                "One fast explanation: an MLP, 50 features, 2,000 calibration rows",
                partial(fast.explain, x[:1]),
                "1 ms",
            ),
            ("The same row as a frame", partial(fast.explain, frame), "1 ms"),
            (
                "Compiling 100 rules of two literals on 100 features",
                partial(xt.LogicSHAP, partial(np.sum, axis=1), wide, rules=rules),
                "2 s",
            ),
            ("`xai-torch --help`", partial(python, "-m", "xai_torch", "--help"), "1 s"),
            ("`import torch`, in a new process", partial(python, "-c", "import torch"), ""),
            ("A first Shapley value, in a new process", partial(python, "-c", _FIRST), ""),
            (
                "`xai-torch demo`",
                partial(
                    python, "-m", "xai_torch", "demo", "--out", out, "--device", setting.device
                ),
                "60 s",
            ),
        ]
        yield ["Job", "Time", "Target"]
        for job, work, target in jobs:
            work()
            yield [job, duration(seconds(work)), target]
