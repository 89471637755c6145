"""Decorators for the loops that numba compiles. It takes a second to import, so their modules are imported late."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar, cast

import numba
import torch
from numba.core.cgutils import false_bit
from numba.extending import intrinsic

_Function = TypeVar("_Function", bound=Callable[..., object])
# Below about this many nanoseconds of work, a thread costs more to start than it saves.
_THREAD_NANOSECONDS = 500_000


def compiled(function: _Function) -> _Function:
    return cast(_Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: _Function) -> _Function:
    """For a helper that makes no array. Counting references to its arguments would cost more than its work."""
    options: Any = {"forceinline": True, "error_model": "numpy", "_nrt": False}
    return cast(_Function, numba.njit(**options)(function))


def _trailing_zeros(context: Any, word: Any) -> Any:
    return numba.int64(word), lambda context, builder, _, arguments: builder.cttz(*arguments, false_bit)


lowest_bit = cast(Callable[[Any], int], intrinsic(_trailing_zeros))


def shared_out(work: Callable[[slice], object], count: int, nanoseconds_each: float) -> None:
    """Run `work` over `count` units on torch's number of threads. numba's own pool is not safe across forks."""
    threads = max(1, min(torch.get_num_threads(), count, int(count * nanoseconds_each / _THREAD_NANOSECONDS)))
    own, *others = (slice(*ends) for ends in pairwise(count * i // threads for i in range(threads + 1)))
    if not others:
        work(own)
        return
    with ThreadPoolExecutor(len(others)) as pool:
        running = pool.map(work, others)
        work(own)
        list(running)
