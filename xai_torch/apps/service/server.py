"""What `xai-torch serve` does, and its limits on clients that stall."""

import asyncio
import gc
import ipaddress
import os
import socket
import sys
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from xai_torch.apps.options import Serving
from xai_torch.apps.service.app import app_of
from xai_torch.errors import InputError
from xai_torch.io.bundles.loading import Bundle
from xai_torch.io.files import read_text

TOKEN_VARIABLE = "XAI_TORCH_TOKEN"
# Longer than the time for a body, so that a late body still gets its 408.
STALL_SECONDS = 30.0
MAX_CONNECTIONS = 1024
_SHUTDOWN_SECONDS = 20


def serve(bundle: Bundle, options: Serving) -> None:
    token = _token(options)
    app = app_of(bundle, options, token)
    try:
        family, *_ = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server((options.host, options.port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {options.host}, port {options.port}: {error}."
        ) from error
    # Connections inherit this. Without it, an answer's second packet waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address, port = listener.getsockname()[:2]
    if token is None and not ipaddress.ip_address(address).is_loopback:
        warning = f"anyone who reaches {address} can use this service. Set {TOKEN_VARIABLE}."
        print(f"xai-torch: warning: {warning}", file=sys.stderr)
    # A full collection would walk all of torch's objects, in the middle of a request.
    gc.freeze()
    host = f"[{address}]" if ":" in address else address
    print(f"Serving the bundle {bundle.contents.version} on http://{host}:{port}", flush=True)
    server_of(app).run([listener])


def server_of(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_guarded_protocol(),
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def _token(options: Serving) -> str | None:
    """Never a flag, which other users of the machine could read."""
    if options.token_file is not None:
        token = read_text(Path(options.token_file), "token file").strip()
    elif TOKEN_VARIABLE in os.environ:
        token = os.environ[TOKEN_VARIABLE].strip()
    else:
        return None
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(
            f"The token in {options.token_file or TOKEN_VARIABLE} must be one line of ASCII text, "
            "and not empty."
        )
    return token


def _guarded_protocol() -> type[asyncio.Protocol]:
    """uvicorn's protocol, for one server, which drops a connection that keeps it waiting.

    uvicorn by itself waits for ever for a request, and for an answer to be read. Past the most
    connections, the one that has stalled longest makes room, so a new client always gets in.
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
            is_reading = cycle is None or cycle.response_complete or cycle.more_body
            return bool(is_reading or self.flow.write_paused)

        def _start_timer(self) -> None:
            self._stop_timer()
            timers[self] = self.loop.call_later(STALL_SECONDS, self._time_out)

        def _stop_timer(self) -> None:
            if self in timers:
                timers.pop(self).cancel()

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
