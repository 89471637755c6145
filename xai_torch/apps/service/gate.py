"""What every request passes first: the token, and the clock."""

import hmac
import time
from collections.abc import Collection

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xai_torch.apps.service.metrics import Metrics
from xai_torch.apps.service.requests import Refusal

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}


def refused(refusal: Refusal) -> JSONResponse:
    return JSONResponse({"detail": refusal.problems}, refusal.status, _HEADERS.get(refusal.status))


class Gate:
    """`/health` needs no token, as a load balancer has none."""

    def __init__(
        self, app: ASGIApp, metrics: Metrics, token: str | None, routes: Collection[str]
    ) -> None:
        self._app, self._metrics, self._token, self._routes = app, metrics, token, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500
        # Any path that a client makes up would be a new series.
        route = scope["path"] if scope["path"] in self._routes else "other"

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if route == "/health" or self._admits(
                dict(scope["headers"]).get(b"authorization", b"")
            ):
                await self._app(scope, receive, noting)
            else:
                await refused(Refusal(401, "Send the token as `Authorization: Bearer TOKEN`."))(
                    scope, receive, noting
                )
        finally:
            self._metrics.latency.labels(route).observe(time.perf_counter() - start)
            if status >= 400:
                self._metrics.errors.labels(route, status).inc()

    def _admits(self, header: bytes) -> bool:
        scheme, _, given = header.partition(b" ")
        return self._token is None or (
            scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._token.encode())
        )
