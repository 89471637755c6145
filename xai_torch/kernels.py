"""Decorators for the loops that numba compiles. It is slow to import, so that is done late."""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar, cast

import numba
import torch
from llvmlite import ir
from numba.extending import intrinsic

from xai_torch.threads import on_threads

_Function = TypeVar("_Function", bound=Callable[..., object])
# Below about this many nanoseconds of work, a thread costs more to start than it saves.
_THREAD_NANOSECONDS = 200_000
_PIECE_NANOSECONDS = 300_000_000
# Longer work is cut finer, as some units take longer than others.
_UNEVEN_NANOSECONDS, _PIECES_A_THREAD = 20_000_000, 4


def compiled(function: _Function) -> _Function:
    """For a kernel. It returns no array in a tuple, or Ctrl-C would become a `SystemError`."""
    kernel: Any = numba.njit(nogil=True, error_model="numpy")(function)
    # numba raises this if none of its cache folders is writable. Each process then compiles anew.
    with suppress(RuntimeError):
        kernel.enable_caching()
    kernel.compile = partial(_off_main_thread, kernel.compile)
    return cast(_Function, kernel)


def _off_main_thread(compile_kernel: Callable[[Any], Any], signature: Any) -> Any:
    """LLVM calls back into Python, where a `KeyboardInterrupt` is lost or breaks the kernel."""
    if threading.current_thread() is not threading.main_thread():
        return compile_kernel(signature)
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(compile_kernel, signature).result()
    finally:
        pool.shutdown(wait=False)


def inlined(function: _Function) -> _Function:
    """For a helper that makes no array. Counting references would cost more than its work."""
    # numba has no public switch for reference counting.
    options: Any = {"forceinline": True, "error_model": "numpy", "_nrt": False}
    # Only kernels call it, and a way in from Python would take as long to compile as the helper.
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, numba.njit(**options)(function))


def _trailing_zeros(context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.cttz(*arguments, ir.IntType(1)(0))

    return numba.int64(word), generate


lowest_bit = cast(Callable[[Any], int], intrinsic(_trailing_zeros))


def _population_count(context: Any, word: Any) -> Any:
    return word(word), lambda context, builder, _, arguments: builder.ctpop(*arguments)


bit_count = cast(Callable[[Any], int], intrinsic(_population_count))


def _check_signals(context: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> None:
        python = context.get_python_api(builder)
        name, integer = "PyErr_CheckSignals", ir.IntType(32)
        declared = builder.module.globals.get(name)
        check = declared or ir.Function(builder.module, ir.FunctionType(integer, []), name)
        lock = python.gil_ensure()
        status = builder.call(check, [])
        python.gil_release(lock)
        with builder.if_then(builder.icmp_signed("!=", status, integer(0)), likely=False):
            context.call_conv.return_exc(builder)

    return numba.void(), generate


# Raises a pending `KeyboardInterrupt` inside a kernel. It takes the GIL, so a long loop calls it
# only now and then.
check_signals = cast(Callable[[], None], intrinsic(_check_signals))


def shared_out(work: Callable[[slice], object], count: int, nanoseconds_each: float) -> None:
    """Run `work` over `count` units on torch's number of threads.

    Each thread takes the next piece, so none waits for one that is slow to start. Between pieces,
    Ctrl-C stops every thread.
    """
    nanoseconds = count * nanoseconds_each
    threads = max(1, min(torch.get_num_threads(), count, int(nanoseconds / _THREAD_NANOSECONDS)))
    rounds = math.ceil(nanoseconds / threads / _PIECE_NANOSECONDS)
    if threads > 1 and nanoseconds / threads > _UNEVEN_NANOSECONDS:
        rounds = max(rounds, _PIECES_A_THREAD)
    piece_count = max(1, min(count, threads * rounds))
    edges = [count * i // piece_count for i in range(piece_count + 1)]
    pieces = deque(slice(*ends) for ends in pairwise(edges))
    taking = threading.Lock()

    def take() -> slice | None:
        with taking:
            return pieces.popleft() if pieces else None

    def run() -> None:
        try:
            for piece in iter(take, None):
                work(piece)
        finally:
            with taking:
                pieces.clear()

    if threads == 1:
        run()
    else:
        on_threads(run, threads)
