"""How a job is timed beside its peer."""

import ctypes
import gc
import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

T = TypeVar("T")
HEADER = [
    "Job",
    "Peer",
    "Ours",
    "Peer's",
    "Ratio",
    "Floor",
    "Goal",
    "In the model",
    "Peak memory",
    "Agreement",
]
_SECONDS, _MOST_RUNS, _ROUNDS = 0.5, 500, 3


@dataclass(frozen=True)
class Setting:
    device: str
    threads: int
    data: Path


@dataclass(frozen=True)
class Race:
    """Two ways to do a job.

    Attributes:
        agreement: Says how the two answers agree, or raises `Disagreement`.
        floor, goal: The ratios to reach; 0 where none is set.
        model: The module in which our evaluations run, if the job makes any.
        peer_share: The part of the rows that a slow peer does. Its time is scaled up from that.
        rounds: How often both sides are timed.
    """

    job: str
    peer: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    agreement: Callable[[Any, Any], str]
    floor: float
    goal: float
    model: nn.Module | None = None
    peer_share: float = 1.0
    rounds: int = _ROUNDS

    def line(self) -> list[str]:
        agreement = self.agreement(self.ours(), self.theirs())
        # In turns, so that a busy moment of the machine slows both.
        rounds = [
            (seconds(self.ours), seconds(self.theirs) / self.peer_share) for _ in range(self.rounds)
        ]
        ours, theirs = map(median, zip(*rounds, strict=True))
        share = "" if self.model is None else f"{share_inside(self.model, self.ours):.0%}"
        ratios = map(_times, (theirs / ours, self.floor, self.goal))
        memory = f"{peak_bytes(self.ours)[1] / 1e9:.2f} GB"
        return [
            self.job,
            self.peer,
            duration(ours),
            duration(theirs),
            *ratios,
            share,
            memory,
            agreement,
        ]


class Disagreement(Exception):
    """Times of different answers say nothing."""


def agreed(holds: Any, finding: str) -> str:
    if not holds:
        raise Disagreement(finding)
    return finding


def relative_error(values: Any, truth: Any) -> float:
    """The mean over the rows of the distance to the truth, as a share of its length."""
    return float((np.linalg.norm(values - truth, axis=1) / np.linalg.norm(truth, axis=1)).mean())


def first_to_reach(level: float, quality: Callable[[T], float], ladder: Iterable[T]) -> T:
    for step in ladder:
        if quality(step) >= level:
            return step
    raise Disagreement(f"no setting reaches {level:.3g}")


def named(package: str, part: str = "") -> str:
    name = f"{package} {metadata.version(package)}"
    return f"{name}, {part}" if part else name


def seconds(work: Callable[[], Any]) -> float:
    """The median of as many runs as fit half a second."""
    times: list[float] = []
    while sum(times) < _SECONDS and len(times) < _MOST_RUNS:
        start = _now()
        work()
        times.append(_now() - start)
    return median(times)


def share_of_time(
    set_up: Callable[[], Any], whole: Callable[[], Any], share_of_rows: float
) -> float:
    """The share of its time that a peer spends on a share of the rows, as it sets up only once."""
    set_up()
    fixed, total = seconds(set_up), seconds(whole)
    return total / (fixed + (total - fixed) / share_of_rows)


def share_inside(model: nn.Module, work: Callable[[], Any]) -> float:
    marks: list[float] = []

    def mark(*_: Any) -> None:
        marks.append(_now())

    with model.register_forward_pre_hook(mark), model.register_forward_hook(mark):
        start = _now()
        while _now() - start < _SECONDS:
            work()
        return (sum(marks[1::2]) - sum(marks[::2])) / (_now() - start)


def peak_bytes(work: Callable[[], Any]) -> tuple[float, float]:
    """The memory before the work and at its peak: the GPU's, or on Linux the process's."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return before, torch.cuda.max_memory_allocated()
    if sys.platform != "linux":
        return float("nan"), float("nan")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak()
    work()
    return before, _peak()


def duration(value: float) -> str:
    return (
        f"{value:,.0f} s"
        if value >= 100
        else f"{value:.3g} s"
        if value >= 0.9995
        else f"{value * 1000:.3g} ms"
    )


def _times(ratio: float) -> str:
    if not ratio:
        return ""
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×"


def _peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
