"""Ctrl-C inside PySAT, which handles the signal itself."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def sat_interrupts() -> Iterator[None]:
    """Turn the error by which PySAT reports Ctrl-C into a `KeyboardInterrupt`."""
    import pycard
    import pysolvers

    try:
        yield
    except (pysolvers.error, pycard.error) as error:
        if "keyboard interrupt" not in str(error):
            raise
        # PySAT jumps out of its handler, which stays installed, with the signal blocked. A second Ctrl-C would be lost.
        signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
        if hasattr(signal, "pthread_sigmask"):  # Windows has no signal masks
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        raise KeyboardInterrupt from None
