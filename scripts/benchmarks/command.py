"""Whole runs of `xai-torch explain`, and the first of them beside the first release."""

import io
import json
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from scripts.benchmarks.race import Disagreement, Setting, agreed, duration

_RELEASE = "94ca5dd"
# It does not import beside a later one.
_RELEASE_NEEDS = "scikit-learn==1.9.1"
_ROOT = Path(__file__).parents[2]
_RACED = "german_credit.csv --label credit_risk"
_OTHERS = (
    "california_housing.csv --label median_house_value",
    "adult.csv --label income --drop split",
    "letter_recognition.csv --label letter",
)
_ROUNDS = 2


class _Run(NamedTuple):
    seconds: float
    peak_bytes: int
    results: dict[str, Any]


def command(setting: Setting) -> Iterator[list[str]]:
    yield ["`xai-torch explain`", "Time", "Peak memory", "The surrogate's R²", "At 0.1.0"]
    with TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", _RELEASE, "xai_torch"], cwd=_ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(release, filter="data")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", release]
        subprocess.run([*pip, _RELEASE_NEEDS], check=True)
        # The first round compiles.
        rounds = [
            (_run(_ROOT, _RACED, setting), _run(Path(release), _RACED, setting))
            for _ in range(1 + _ROUNDS)
        ]
    ours, theirs = (
        runs[0]._replace(seconds=mean(run.seconds for run in runs))
        for runs in zip(*rounds[1:], strict=True)
    )
    is_whole = not ours.results["skipped"]
    agreed(is_whole and _fidelity(ours) > _fidelity(theirs) - 0.01, "the report is a lesser one")
    ratio = theirs.seconds / ours.seconds
    before = f"{duration(theirs.seconds)} ({ratio:.2g}×), R² {_fidelity(theirs):.3f}"
    yield [*_cells(_RACED, ours), before]
    for arguments in _OTHERS:
        yield [*_cells(arguments, _run(_ROOT, arguments, setting)), ""]


def _run(source: Path, arguments: str, setting: Setting) -> _Run:
    """A new process of the package that lies in `source`."""
    table, *flags = arguments.split()
    with TemporaryDirectory() as out:
        words = ["-m", "xai_torch", "explain", str((setting.data / table).resolve()), *flags]
        words += ["--out", out, "--device", setting.device]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *words], cwd=source, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            raise Disagreement(f"`explain {arguments}` failed in {source}")
        results = json.loads(Path(out, "results.json").read_text())
    return _Run(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), results)


def _fidelity(run: _Run) -> float:
    return float(run.results["surrogate"]["fidelity"])


def _cells(arguments: str, run: _Run) -> list[str]:
    memory = f"{run.peak_bytes / 1e9:.2f} GB"
    return [f"`{arguments}`", duration(run.seconds), memory, f"{_fidelity(run):.3f}"]
