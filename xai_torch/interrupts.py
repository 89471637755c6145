"""Ctrl-C inside PySAT.

Its own signal handler jumps out of the solver, even from inside `malloc`, which can hang the
process. So every call passes `expect_interrupt=True`, which installs no handler and releases the
GIL.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Answer = TypeVar("Answer")
_RETRY_SECONDS = 0.05


def interruptible(solve: Callable[[], Answer], interrupt: Callable[[], None]) -> Answer:
    """Run a search in another thread, and stop it before a `KeyboardInterrupt` goes on."""
    with ThreadPoolExecutor(1) as pool:
        search = pool.submit(solve)
        try:
            return search.result()
        finally:
            # A search that has not begun yet would miss a single request.
            while not search.done():
                interrupt()
                wait([search], _RETRY_SECONDS)
