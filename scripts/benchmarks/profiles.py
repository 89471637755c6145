"""Where the time goes in the jobs that miss a floor. All shares of a job are from one run."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

import xai_torch as xt
from scripts.benchmarks.race import Setting
from scripts.benchmarks.samples import labels, mlp, table

_NET = {"The net's layers": ("linear", "relu")}
_HYBRIDS = {"Mixing rows": ("neg", "bitwise_and_", "bitwise_xor_"), "Casts": ("to",)}


def profiles(setting: Setting) -> Iterator[list[str]]:
    (wide, y), (narrow, z), (x, values) = table(5000, 50), table(2100, 8), table(4000, 20)
    sampled = xt.LogicSHAP(mlp(wide, y).to(setting.device), wide, background=wide[-32:], budget=362)
    near = xt.LogicSHAP(mlp(narrow, z).to(setting.device), narrow[100:], value="knn")
    net = mlp(x[2000:], labels(values)[2000:], 400).to(setting.device)
    fast = xt.FastCalibratedExplainer(net, x[:2000], labels(values)[:2000], "classification")
    jobs: list[tuple[str, Callable[[], Any], Mapping[str, Sequence[str]]]] = [
        ("Shapley, MLP, 50 features", partial(sampled.explain, wide[:10]), _NET | _HYBRIDS),
        ("The kNN game, 100 rows", partial(near.explain, narrow[:100]), {}),
        ("Fast calibrated, 1 row", partial(fast.explain, x[:1]), _NET),
    ]
    yield ["Job", "Tensor operations a call", "Where its time goes"]
    for job, work, parts in jobs:
        count, times = _operations(work)
        shares = {
            part: sum(times[f"aten::{name}"] for name in names) for part, names in parts.items()
        }
        shares["Other operations"] = sum(times.values()) - sum(shares.values())
        shares["Python and compiled kernels"] = 1 - sum(times.values())
        yield [
            job,
            f"{count:,.0f}",
            ". ".join(f"{part} {share:.0%}" for part, share in shares.items()),
        ]


def _operations(work: Callable[[], Any]) -> tuple[float, Counter[str]]:
    """How many operations the work starts itself, and each kind's share of the time."""
    work()
    runs, times = 0, Counter[str]()
    with torch.profiler.profile() as profile:
        start = time.perf_counter()
        while (whole := time.perf_counter() - start) < 0.5:
            work()
            runs += 1
    outermost = [
        call
        for call in profile.events()
        if _is_operation(call) and not _is_operation(call.cpu_parent)
    ]
    for event in outermost:
        times[event.name] += event.cpu_time_total / 1e6 / whole
    return len(outermost) / runs, times


def _is_operation(event: Any) -> bool:
    return event is not None and bool(event.name.startswith("aten::"))
