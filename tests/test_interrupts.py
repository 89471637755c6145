"""Ctrl-C in compiled code, and kernels where nothing can be cached."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from copy import deepcopy

import numba
import numpy as np
import pytest
import torch
from pysat.examples.genhard import PHP
from sklearn.ensemble import RandomForestRegressor

import xai_torch as xt
from xai_torch import kernels
from xai_torch.abductive import search
from xai_torch.abductive.finding import _mask_prover
from xai_torch.shapley.membership import Sat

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


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_proofs_that_would_never_end(threads, monkeypatch):
    # Each tree gives 1 where two of 200 binary features differ. The greatest prediction is the
    # maximum cut of a random graph.
    random = np.random.default_rng(0)
    data = np.zeros((4, 200))
    data[:, 0], data[:, 1:] = [0, 0, 1, 1], np.array([[0], [1], [0], [1]])
    forest = RandomForestRegressor(1, bootstrap=False, random_state=0).fit(data, [0, 1, 1, 0])
    forest.estimators_ = [deepcopy(forest.estimators_[0]) for _ in range(1000)]
    forest.n_estimators = 1000
    for tree in forest.estimators_:
        tree.tree_.feature[[0, 1, 4]] = random.choice(200, 2, replace=False)[[0, 1, 1]]
    engine = xt.PAXp(forest, data, delta=1, tolerance=0.76)._engine
    sampler = engine.sampler(engine.game.using(), engine.data[[0] * 16])
    nothing = sampler.each_row(torch.zeros(16, 200, dtype=torch.bool))
    low, high = _mask_prover(engine, engine.cases(sampler, 10))(nothing)
    assert (low < high).all()
    oracle = _mask_prover(engine, engine.cases(sampler, 10**15))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    with interrupted():
        oracle(nothing)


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
