"""What `xai-torch serve` does."""

import gc
import ipaddress
import os
import socket
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from xai_torch.apps.options import Serving
from xai_torch.apps.service.app import app_of
from xai_torch.apps.service.connections import guarded_protocol
from xai_torch.errors import InputError
from xai_torch.io.bundles.loading import Bundle
from xai_torch.io.tables.sources import read_text

TOKEN_VARIABLE = "XAI_TORCH_TOKEN"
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
    # Connections inherit this. Without it, an answer's second packet waits 40 ms for the first one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address, port = listener.getsockname()[:2]
    if token is None and not ipaddress.ip_address(address).is_loopback:
        print(
            f"xai-torch: warning: anyone who reaches {address} can use this service. Set {TOKEN_VARIABLE}.",
            file=sys.stderr,
        )
    # A full collection would walk all of torch's objects, in the middle of a request.
    gc.freeze()
    host = f"[{address}]" if ":" in address else address
    print(f"Serving the bundle {bundle.contents.version} on http://{host}:{port}", flush=True)
    server_of(app).run([listener])


def server_of(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=guarded_protocol(),
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def _token(options: Serving) -> str | None:
    """Never a flag, which other users of the machine could read."""
    token = (
        read_text(Path(options.token_file), "token file")
        if options.token_file is not None
        else os.environ.get(TOKEN_VARIABLE)
    )
    if token is not None and not (
        token.strip() and token.isascii() and token.strip().isprintable()
    ):
        raise InputError(
            f"The token in {options.token_file or TOKEN_VARIABLE} must be one line of ASCII text, and not empty."
        )
    return token and token.strip()
