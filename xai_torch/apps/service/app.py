"""The service's routes."""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from xai_torch import __version__
from xai_torch.apps.drift import Window
from xai_torch.apps.options import Serving
from xai_torch.apps.service import openapi
from xai_torch.apps.service.cache import Answer, Cache
from xai_torch.apps.service.gate import Gate, refused
from xai_torch.apps.service.metrics import Metrics
from xai_torch.apps.service.requests import Refusal, Requests, Row, refusal_of
from xai_torch.apps.service.worker import Worker
from xai_torch.blocks import blocks_of
from xai_torch.data.features import Feature
from xai_torch.io.bundles.intake import Fault, Intake
from xai_torch.io.bundles.kinds import weight_names
from xai_torch.io.bundles.loading import Bundle
from xai_torch.viz.rows import plain

MAX_WAITING = 256
BODY_SECONDS = 20.0


class Service:
    def __init__(self, bundle: Bundle, options: Serving) -> None:
        self.intake = intake = Intake(bundle)
        self.requests, self._options = Requests(intake.columns, options.max_rows), options
        self._worker, self._cache = Worker(intake, self.requests), Cache(options.cache_mb * 2**20)
        self._window = Window(
            intake.schema,
            bundle.contents.tensors["reference"],
            weight_names(intake.sample),
            options.window,
        )
        self.metrics, self._waiting = Metrics(intake.version, self._window, self._cache), 0

    async def explain(self, request: Request) -> Response:
        """A result for each row, in order. If any row is refused, the whole request is."""
        try:
            rows = self.requests.rows(await self._body(request))
            # Only a request that has arrived whole takes a place, so that stalled uploads keep nobody out.
            with self._place_in_queue():
                answers = await self._answers(rows, request)
        except Refusal as refusal:
            return refused(refusal)
        except ClientDisconnect:
            return refused(Refusal(499, "The client has left."))
        for answer in answers:
            self._window.add(answer.line)
        results, version = (
            b",".join(answer.text for answer in answers),
            to_json(self.intake.version),
        )
        return Response(
            b'{"bundle_version":%b,"results":[%b]}' % (version, results),
            media_type="application/json",
        )

    async def health(self) -> dict[str, str]:
        """It answers while rows are being explained."""
        return {"status": "ok", "bundle_version": self.intake.version}

    def schema(self) -> dict[str, Any]:
        """The `columns` that a row needs, the `features` that results list values for, and how to read those."""
        intake = self.intake
        return {
            "bundle_version": intake.version,
            "explainer": intake.kind,
            "columns": list(map(_described, intake.columns)),
            "features": list(map(_described, intake.schema.features)),
            "notes": intake.sample.notes,
            "limits": {"rows": self._options.max_rows, "bytes": self._options.max_bytes},
        }

    def drift(self) -> dict[str, Any]:
        """Each feature and the model's score in recent rows, tested against the bundle's reference."""
        return {"bundle_version": self.intake.version, **self._window.drift()}

    def prometheus(self) -> Response:
        """Prometheus's text format."""
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if self._waiting >= MAX_WAITING:
            raise Refusal(503, f"{MAX_WAITING} requests are waiting already. Try again shortly.")
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    async def _body(self, request: Request) -> bytes:
        most, body = self._options.max_bytes, bytearray()
        too_long = Refusal(
            413, f"A request may have {most:,} bytes. Send fewer rows, or use `xai-torch batch`."
        )
        if (stated := request.headers.get("content-length", "")).isdecimal() and int(stated) > most:
            raise too_long
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in request.stream():
                    body += part
                    if len(body) > most:
                        raise too_long
        except TimeoutError:
            raise Refusal(
                408, f"The request's body did not arrive within {BODY_SECONDS:g} seconds."
            ) from None
        return bytes(body)

    async def _answers(self, rows: list[Row], request: Request) -> list[Answer]:
        keys = [
            hashlib.blake2b(to_json([self.intake.version, row]), digest_size=16).digest()
            for row in rows
        ]
        known = {key: answer for key in keys if (answer := self._cache.get(key)) is not None}
        # Of equal rows, the first is explained.
        new = sorted(
            {keys[i]: i for i in reversed(range(len(keys))) if keys[i] not in known}.values()
        )
        self.metrics.hits.inc(len(rows) - len(new))
        self.metrics.misses.inc(len(new))
        for block in blocks_of(len(new), self._worker.turn_rows) if new else ():
            if block.start and await request.is_disconnected():
                raise ClientDisconnect
            outcomes = dict(
                zip(
                    new[block],
                    await self._worker.explain([rows[i] for i in new[block]]),
                    strict=True,
                )
            )
            if faults := {
                number: own for number, own in outcomes.items() if isinstance(own, Fault)
            }:
                raise refusal_of(faults)
            for number, outcome in outcomes.items():
                assert isinstance(outcome, Answer)
                known[keys[number]] = outcome
                self._cache.put(keys[number], outcome)
        return [known[key] for key in keys]


def app_of(bundle: Bundle, options: Serving, token: str | None) -> FastAPI:
    service = Service(bundle, options)
    description = f"{service.intake.kind}, from the bundle {service.intake.version}."
    app = FastAPI(title="xai-torch", version=__version__, description=description, redoc_url=None)
    app.post("/explain", **openapi.explain_route(service.requests, service.intake.sample))(
        service.explain
    )
    routes = {"/health": service.health, "/schema": service.schema, "/drift": service.drift}
    for path, endpoint in routes.items():
        app.get(path)(endpoint)
    app.get("/metrics", response_class=Response)(service.prometheus)
    app.add_middleware(Gate, service.metrics, token, {*routes, "/explain", "/metrics"})
    if token is not None:
        openapi.require_bearer(app.openapi())
    return app


def _described(feature: Feature) -> dict[str, Any]:
    if feature.levels is None:
        return {"name": feature.name, "kind": "time" if feature.clock else feature.kind}
    return {
        "name": feature.name,
        "kind": feature.kind,
        "levels": plain(listed := feature.listed_levels),
        "unlisted_levels": len(feature.levels) - len(listed),
        "takes_other_levels": feature.unseen is not None,
    }
