"""The one thread that runs the explainer, so that the event loop is free, and its cache."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from xai_torch.apps.deployed import RowError, RowExplainer
from xai_torch.apps.service.decoder import RequestDecoder, Row
from xai_torch.data.schema import forgetting
from xai_torch.errors import printable
from xai_torch.io.bundles.checks import WEIGHTS, DriftColumns, scores_of
from xai_torch.viz.record import row_records

_SLOW_ROWS = 8
_FAST_ROWS = 256
# What Python's own objects add to each entry of the cache, measured generously.
_OVERHEAD = 500
_LOG = logging.getLogger(__name__)


class Answer(NamedTuple):
    """One row's result as JSON, and its line for the drift window."""

    text: bytes
    line: NDArray[np.float64]

    @property
    def size(self) -> int:
        return len(self.text) + self.line.nbytes + _OVERHEAD


class Cache:
    """The least recently used answer goes first."""

    def __init__(self, most_bytes: int) -> None:
        self._answers: OrderedDict[bytes, Answer] = OrderedDict()
        self._most = most_bytes
        self.size = 0

    def get(self, key: bytes) -> Answer | None:
        answer = self._answers.get(key)
        if answer is not None:
            self._answers.move_to_end(key)
        return answer

    def put(self, key: bytes, answer: Answer) -> None:
        if self._answers.setdefault(key, answer) is answer:
            self.size += answer.size
        while self.size > self._most:
            self.size -= self._answers.popitem(last=False)[1].size


Outcome = Answer | RowError


class Worker:
    """Rows that wait together are explained in one call. A long request takes turns with others."""

    def __init__(self, explainer: RowExplainer, decoder: RequestDecoder) -> None:
        self._explainer = explainer
        self._decoder = decoder
        self.drift_columns = DriftColumns(explainer.schema, explainer.sample.players)
        self.turn_rows = _SLOW_ROWS if explainer.is_slow else _FAST_ROWS
        self._thread = ThreadPoolExecutor(1, "explainer")
        self._waiting: deque[tuple[Sequence[Row], asyncio.Future[list[Outcome]]]] = deque()
        self._running: asyncio.Task[None] | None = None

    async def explain(self, rows: Sequence[Row]) -> list[Outcome]:
        """For at most `turn_rows` rows."""
        future: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()
        self._waiting.append((rows, future))
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())
        return await future

    async def _run(self) -> None:
        # A slow explainer gains little from company, and the first row would wait for the last.
        enough = 1 if self._explainer.is_slow else self.turn_rows
        while self._waiting:
            turn = []
            together: list[Row] = []
            while self._waiting and len(together) < enough:
                turn.append(self._waiting.popleft())
                together += turn[-1][0]
            work = asyncio.wrap_future(self._thread.submit(self._outcomes, together))
            await asyncio.wait([work])
            error = work.exception()
            outcomes = iter([] if error else work.result())
            for rows, future in turn:
                share = list(islice(outcomes, len(rows)))
                if future.done():
                    continue
                if error is None:
                    future.set_result(share)
                else:
                    future.set_exception(error)

    def _outcomes(self, rows: Sequence[Row]) -> list[Outcome]:
        explainer = self._explainer
        errors: dict[int, RowError] = {}
        answers = {}
        with forgetting(explainer.schema):
            for numbers, result in explainer.explained(self._decoder.cells(rows, errors), errors):
                parts = (
                    self.drift_columns.of(result.rows),
                    scores_of(explainer.explainer, result.rows),
                    getattr(result, WEIGHTS[explainer.kind]),
                )
                lines = np.column_stack([part.cpu().numpy() for part in parts])
                for number, record, line in zip(numbers, row_records(result), lines, strict=True):
                    answers[number] = Answer(to_json(record), line.copy())
        return [answers.get(number) or _for_client(errors[number]) for number in range(len(rows))]


def _for_client(error: RowError) -> RowError:
    if not error.is_private:
        return error
    _LOG.warning("xai-torch: a row was refused. %s", printable(error.template))
    message = "The model fails on this row or on a variant of it. The service's log has the cause."
    return RowError(error.column, message)
