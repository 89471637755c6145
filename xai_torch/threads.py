"""Runs a function on several threads, which are torch's own where that is possible.

After each tensor operation, torch's OpenMP threads spin for some milliseconds. Other threads would
have to share the cores with them, and gain nothing on a short kernel.
"""

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_FIRST_PROCESS = os.getpid()


def on_threads(run: Callable[[], None], count: int) -> None:
    """Call `run` on `count` threads or more, this one among them. Raise what any raises."""
    # OpenMP hangs in a forked process, which has none of its parent's threads.
    may_be_forked = os.getpid() != _FIRST_PROCESS or multiprocessing.parent_process() is not None
    openmp = None if may_be_forked else _openmp()
    if openmp is None:
        with ThreadPoolExecutor(count - 1) as pool:
            others = [pool.submit(run) for _ in range(count - 1)]
            run()
        for other in others:
            other.result()
        return
    errors: list[BaseException] = []

    def task(_: object) -> None:
        try:
            run()
        except BaseException as error:
            errors.append(error)

    # A smaller team would end the other threads, and the next operation would start them again.
    team_size = torch.get_num_threads()
    callback = _Task(task)
    try:
        openmp.GOMP_parallel_start(callback, None, team_size)
        run()
    finally:
        openmp.GOMP_parallel_end()
    if errors:
        raise errors[0]


@cache
def _openmp() -> ctypes.CDLL | None:
    """The runtime that torch has loaded, by the interface that GCC compiles to."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    library = ctypes.CDLL(None)
    return library if hasattr(library, "GOMP_parallel_start") else None
