"""Limits on clients that stall. uvicorn by itself waits for ever for a request, and for an answer to be read."""

import asyncio
import sys
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

# Longer than the time for a body, so that a late body still gets its 408.
STALL_SECONDS = 30.0
MAX_CONNECTIONS = 1024


def guarded_protocol() -> type[asyncio.Protocol]:
    """uvicorn's protocol, for one server, which drops a connection that keeps it waiting.

    Past the most connections, the one that has kept it waiting longest makes room, so a new client always gets in.
    """
    most = _most_connections()
    # In the order in which they last began to wait for their client.
    timers: dict[Any, asyncio.TimerHandle] = {}

    class Guarded(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            self._start_timer()
            if len(timers) > most:
                next(other for other in timers if other._waits_for_client())._drop()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self in timers:
                self._start_timer()

        def connection_lost(self, error: Exception | None) -> None:
            self._stop_timer()
            super().connection_lost(error)

        def _waits_for_client(self) -> bool:
            """For a request's headers or body, or for room to write an answer."""
            cycle = self.cycle
            return bool(
                cycle is None
                or cycle.response_complete
                or cycle.more_body
                or self.flow.write_paused
            )

        def _start_timer(self) -> None:
            self._stop_timer()
            timers[self] = self.loop.call_later(STALL_SECONDS, self._time_out)

        def _stop_timer(self) -> None:
            if (timer := timers.pop(self, None)) is not None:
                timer.cancel()

        def _time_out(self) -> None:
            if self._waits_for_client():
                self._drop()
            else:
                self._start_timer()

        def _drop(self) -> None:
            self._stop_timer()
            # Closing would wait until the client has read what is left.
            self.transport.abort()

    return Guarded


def _most_connections() -> int:
    """Well below the process's limit on open files, at which nothing could be accepted."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS // 4
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if limit == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, limit // 2)
