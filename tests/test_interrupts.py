"""Ctrl-C in compiled code, and kernels where nothing can be cached."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numba
import numpy as np
import pytest
import torch
from pysat.examples.genhard import PHP

from xai_torch import kernels
from xai_torch.abductive import search
from xai_torch.shapley.membership import Sat
from xai_torch.verification import branching

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")


@contextmanager
def interrupted():
    """The signal comes from another process, as it does from a terminal."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sender = subprocess.Popen(["sh", "-c", f"sleep 0.2; kill -INT {os.getpid()}"])
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        sender.kill()
        sender.wait()
        signal.signal(signal.SIGINT, handler)


def test_ctrl_c_stops_a_sat_solver_every_time():
    for _ in range(2):
        with Sat(200, PHP(14).clauses) as sat, interrupted():
            sat.solve()


def test_ctrl_c_stops_a_search_for_hitting_sets(monkeypatch):
    cheapest = search._HittingSets.cheapest

    def hard_start(sets):
        for clause in PHP(14).clauses:
            sets._solver.add_clause(clause)
        sets.add(frozenset([0]))
        return cheapest(sets)

    class Case:
        left = 100

        class prover:
            players = (0, 1)

    monkeypatch.setattr(search._HittingSets, "cheapest", hard_start)
    with interrupted():
        search.cheapest_reason(Case, frozenset([0]), [1.0, 1.0])


def test_ctrl_c_stops_a_proof_that_would_never_end():
    # Each tree gains 1 where two of 200 binary features differ. That is the maximum cut of a random
    # graph.
    features, random = 200, np.random.default_rng(0)
    pairs = np.array([random.choice(features, 2, replace=False) for _ in range(2000)])
    cells = np.array([[0, 1], [1, 0], [0, 0], [1, 1]])
    indices = (
        np.arange(features + 1),
        np.arange(len(pairs)).repeat(4),
        (1 + 2 * pairs[:, None] + cells).reshape(-1, 2),
        np.r_[0, np.arange(features).repeat(2)],
        np.arange(2 * features + 1),
    )
    boxes = branching.Boxes(
        *(part.astype(np.uint32) for part in indices), np.uint64([3] + [1, 2] * features)
    )
    problem = (
        boxes,
        np.full(features, 3, np.uint64),
        np.arange(4 * len(pairs)),
        np.tile([1, 1, 0, 0], len(pairs)),
        1400,
    )
    assert branching.search(*problem, 300)[0] == branching.UNDECIDED
    with interrupted():
        branching.search(*problem, 10**15)


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_leaves_most_of_a_long_job_undone(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    started = []

    def work(piece):
        started.extend(range(piece.start, piece.stop))
        time.sleep(0.01 * (piece.stop - piece.start))

    with interrupted():
        kernels.shared_out(work, 6000, 10**7)
    assert 0 < len(started) < 3000


def test_a_kernel_runs_where_no_cache_can_be_written(tmp_path, monkeypatch):
    # Not even root can make a folder below a file.
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (source := tmp_path / "loop.py").write_text("def double(x):\n    return 2 * x\n")
    exec(compile(source.read_text(), str(source), "exec"), module := {"__name__": "loop"})
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(module["double"])
    assert kernels.compiled(module["double"])(21) == 42
