"""Work that is shared among threads: on OpenMP's, and on others where those cannot be used."""

import multiprocessing
import sys
import threading

import numpy as np
import pytest
import torch

from xai_torch import kernels, threads


@pytest.fixture(params=["openmp", "pool"])
def three_threads(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    if request.param == "pool":
        monkeypatch.setattr(threads, "_openmp", lambda: None)


def count_visits():
    visits, together = np.zeros(999, int), threading.Barrier(3, timeout=10)

    def work(piece):
        together.wait()
        visits[piece] += 1

    kernels.shared_out(work, len(visits), 10_000)
    assert (visits == 1).all()


def test_three_threads_work_at_once_and_do_each_unit_once(three_threads):
    count_visits()


def test_an_error_on_another_thread_reaches_the_caller(three_threads):
    together = threading.Barrier(3, timeout=10)

    def work(piece):
        together.wait()
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError

    with pytest.raises(MemoryError):
        kernels.shared_out(work, 999, 10_000)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks safely.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_wait_for_its_parent_s_threads(three_threads):
    count_visits()
    child = multiprocessing.get_context("fork").Process(target=count_visits, daemon=True)
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
