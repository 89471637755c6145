"""Decorators for the loops that numba compiles. It takes a second to import, so their modules are imported late."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar, cast

import numba
import torch
from llvmlite import ir
from numba.core.cgutils import false_bit, get_or_insert_function, if_unlikely, is_not_null
from numba.extending import intrinsic

_Function = TypeVar("_Function", bound=Callable[..., object])
# Below about this many nanoseconds of work, a thread costs more to start than it saves.
_THREAD_NANOSECONDS = 500_000
_PIECE_NANOSECONDS = 300_000_000


def compiled(function: _Function) -> _Function:
    """For a kernel. One that Python calls returns no array inside a tuple: Ctrl-C would become a `SystemError`."""
    kernel: Any = numba.njit(nogil=True, error_model="numpy")(function)
    # numba raises this if it can write to none of its cache folders. Each process then compiles for itself.
    with suppress(RuntimeError):
        kernel.enable_caching()
    kernel.compile = partial(_off_main_thread, kernel.compile)
    return cast(_Function, kernel)


def _off_main_thread(compile_kernel: Callable[[Any], Any], signature: Any) -> Any:
    """LLVM calls back into Python, and a `KeyboardInterrupt` that is raised there is lost or breaks the kernel."""
    if threading.current_thread() is not threading.main_thread():
        return compile_kernel(signature)
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(compile_kernel, signature).result()
    finally:
        pool.shutdown(wait=False)


def inlined(function: _Function) -> _Function:
    """For a helper that makes no array. Counting references to its arguments would cost more than its work."""
    options: Any = {"forceinline": True, "error_model": "numpy", "_nrt": False}
    return cast(_Function, numba.njit(**options)(function))


def _trailing_zeros(context: Any, word: Any) -> Any:
    return numba.int64(word), lambda context, builder, _, arguments: builder.cttz(
        *arguments, false_bit
    )


lowest_bit = cast(Callable[[Any], int], intrinsic(_trailing_zeros))


def _population_count(context: Any, word: Any) -> Any:
    return word(word), lambda context, builder, _, arguments: builder.ctpop(*arguments)


bit_count = cast(Callable[[Any], int], intrinsic(_population_count))


def _check_signals(context: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> None:
        python = context.get_python_api(builder)
        check = get_or_insert_function(
            builder.module, ir.FunctionType(ir.IntType(32), []), "PyErr_CheckSignals"
        )
        lock = python.gil_ensure()
        status = builder.call(check, [])
        python.gil_release(lock)
        with if_unlikely(builder, is_not_null(builder, status)):
            context.call_conv.return_exc(builder)

    return numba.void(), generate


# Raises a pending `KeyboardInterrupt` inside a kernel. It takes the GIL, so a long loop calls it only now and then.
check_signals = cast(Callable[[], None], intrinsic(_check_signals))


def shared_out(work: Callable[[slice], object], count: int, nanoseconds_each: float) -> None:
    """Run `work` over `count` units on torch's number of threads. numba's own pool is not safe across forks.

    Long work is cut into pieces, between which Ctrl-C stops every thread.
    """
    nanoseconds = count * nanoseconds_each
    threads = max(1, min(torch.get_num_threads(), count, int(nanoseconds / _THREAD_NANOSECONDS)))
    piece_count = max(
        1, min(count, threads * math.ceil(nanoseconds / threads / _PIECE_NANOSECONDS))
    )
    pieces = [
        slice(*ends) for ends in pairwise(count * i // piece_count for i in range(piece_count + 1))
    ]
    if threads == 1:
        for piece in pieces:
            work(piece)
        return
    pool = ThreadPoolExecutor(threads - 1)
    try:
        others = pool.map(work, [piece for i, piece in enumerate(pieces) if i % threads])
        for piece in pieces[::threads]:
            work(piece)
        list(others)
    finally:
        pool.shutdown(cancel_futures=True)
