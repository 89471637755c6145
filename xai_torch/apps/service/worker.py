"""The one thread that runs the explainer, so that the event loop is always free to answer."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from pydantic_core import to_json

from xai_torch.apps.service.cache import Answer
from xai_torch.apps.service.requests import Requests, Row
from xai_torch.data.schema import forgetting
from xai_torch.errors import printable
from xai_torch.io.bundles.intake import Fault, Intake
from xai_torch.io.bundles.kinds import WEIGHTS, scores_of
from xai_torch.viz.rows import row_records

_SLOW_ROWS, _FAST_ROWS = 8, 256
_LOG = logging.getLogger(__name__)

Outcome = Answer | Fault


class Worker:
    """Rows that wait at the same time are explained in one call. A long request takes turns with the others."""

    def __init__(self, intake: Intake, requests: Requests) -> None:
        self._intake, self._requests = intake, requests
        self.turn_rows = _SLOW_ROWS if intake.is_slow else _FAST_ROWS
        self._thread = ThreadPoolExecutor(1, "explainer")
        self._waiting: deque[tuple[Sequence[Row], asyncio.Future[list[Outcome]]]] = deque()
        self._running: asyncio.Task[None] | None = None

    async def explain(self, rows: Sequence[Row]) -> list[Outcome]:
        """For at most `turn_rows` rows."""
        self._waiting.append((rows, future := asyncio.get_running_loop().create_future()))
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())
        outcomes: list[Outcome] = await future
        return outcomes

    async def _run(self) -> None:
        while self._waiting:
            turn = [self._waiting.popleft()]
            # A slow explainer gains little from company, and the first row would wait for the last.
            while (
                self._waiting
                and not self._intake.is_slow
                and sum(len(rows) for rows, _ in turn) < self.turn_rows
            ):
                turn.append(self._waiting.popleft())
            work = self._thread.submit(self._outcomes, [row for rows, _ in turn for row in rows])
            await asyncio.wait([done := asyncio.wrap_future(work)])
            start = 0
            for rows, future in turn:
                if (error := done.exception()) is not None and not future.done():
                    future.set_exception(error)
                elif not future.done():
                    future.set_result(done.result()[start : start + len(rows)])
                start += len(rows)

    def _outcomes(self, rows: Sequence[Row]) -> list[Outcome]:
        intake, faults, answers = self._intake, dict[int, Fault](), {}
        with forgetting(intake.schema):
            for numbers, result in intake.explained(self._requests.cells(rows, faults), faults):
                parts = (
                    result.rows,
                    scores_of(intake.explainer, result.rows),
                    getattr(result, WEIGHTS[intake.kind]),
                )
                lines = np.column_stack([part.cpu().numpy() for part in parts])
                for number, record, line in zip(numbers, row_records(result), lines, strict=True):
                    answers[number] = Answer(to_json(record), line.copy())
        return [answers.get(number) or _for_client(faults[number]) for number in range(len(rows))]


def _for_client(fault: Fault) -> Fault:
    if not fault.is_private:
        return fault
    _LOG.warning("xai-torch: a row was refused. %s", printable(fault.template))
    return Fault(
        fault.column,
        "The model fails on this row or on a variant of it. The service's log has the cause.",
    )
