"""From the body of a request to its answers, in one thread that leaves the event loop free."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Annotated, Any, NamedTuple, NotRequired

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictBool, TypeAdapter, ValidationError
from pydantic_core import to_json
from typing_extensions import TypedDict

from xai_torch.apps.deployed import Column, RowError, RowExplainer, weight_names
from xai_torch.core.explanation import Explanation
from xai_torch.data.features import Feature
from xai_torch.data.schema import forgetting
from xai_torch.errors import ROW, printable
from xai_torch.io.bundles.checks import WEIGHTS, DriftColumns, scores_of
from xai_torch.viz.record import plain, row_records

Row = tuple[Any, ...]
_SHOWN_PROBLEMS = 20
_SHOWN_CHARACTERS = 60
_NUMBER = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_INTEGER = Annotated[int, Field(strict=True, gt=-(10**30), lt=10**30)]
_TEXT = Annotated[str, Field(strict=True, max_length=1000)]
# A number that is not finite is null.
_JSON_TYPES = {
    bool: "boolean",
    int: "number",
    float: ["number", "null"],
    str: "string",
    dict: "object",
}
_REFUSALS = {
    408: "The body did not arrive in time.",
    413: "Too many rows or bytes.",
    422: "The body, a row or a value cannot be used.",
    503: "Too many requests are waiting.",
}
_SLOW_ROWS = 8
_FAST_ROWS = 256
# What Python's own objects add to each entry of the cache, measured generously.
_OVERHEAD = 500
_LOG = logging.getLogger(__name__)


class Problem(TypedDict):
    """`row` counts from 0."""

    message: str
    row: NotRequired[int]
    column: NotRequired[str | None]


class Refusal(Exception):
    def __init__(self, status: int, problems: str | Sequence[Problem]) -> None:
        self.status = status
        if isinstance(problems, str):
            problems = [Problem(message=problems)]
        self.problems = problems[:_SHOWN_PROBLEMS]


class RequestDecoder:
    """Every column must be there, with null for a missing value. Other keys are ignored."""

    def __init__(self, columns: Sequence[Feature], max_rows: int) -> None:
        self._columns = {column.name: column for column in columns}
        self._max_rows = max_rows
        # JSON spells any other kind of level as text.
        self._levels = {
            column.name: {plain(level): level for level in column.levels or ()}
            for column in columns
        }
        typed_dict: Any = TypedDict
        row = typed_dict("Row", {column.name: self._type_of(column) for column in columns})
        rows = Annotated[list[row], Field(max_length=max_rows)]  # type: ignore[valid-type]
        self._adapter: TypeAdapter[Any] = TypeAdapter(typed_dict("Request", {"rows": rows}))

    def rows(self, body: bytes) -> list[Row]:
        try:
            rows = self._adapter.validate_json(body)["rows"]
        except ValidationError as error:
            raise self._refusal(error.errors(include_url=False)) from None
        return [tuple(map(row.__getitem__, self._columns)) for row in rows]

    def cells(self, rows: Sequence[Row], errors: dict[int, RowError]) -> list[Column]:
        columns = zip(self._columns.values(), zip(*rows, strict=True), strict=True)
        return [self._cells(column, values, errors) for column, values in columns]

    def openapi(self, sample: Explanation) -> dict[str, Any]:
        """The route's types. It reads its own body, so FastAPI cannot tell them."""
        request = self._adapter.json_schema()
        request["properties"]["rows"]["items"] = request.pop("$defs")["Row"]
        fields = {name: _json_type(value) for name, value in _records(sample)[0].items()}
        results = _array(_object(fields | {"caution": {"type": ["string", "null"]}}))
        answer = _object({"bundle_version": {"type": "string"}, "results": results})
        refusal = _content(_object({"detail": _array(TypeAdapter(Problem).json_schema())}))
        responses = {status: {"description": text, **refusal} for status, text in _REFUSALS.items()}
        return {
            "openapi_extra": {"requestBody": {"required": True, **_content(request)}},
            "responses": {200: _content(answer), **responses},
        }

    def _cells(self, column: Feature, values: Sequence[Any], errors: dict[int, RowError]) -> Column:
        if column.levels is not None:
            levels = self._levels[column.name]
            return [
                levels.get(one, int(one) if isinstance(one, float) and one.is_integer() else one)
                for one in values
            ]
        if column.datetime is None:
            return np.array(values, np.float64)
        # One at a time, since each may be in another zone.
        numbers = np.array([column.datetime.number(value) for value in values])
        for row, value in enumerate(values):
            if value is not None and np.isnan(numbers[row]):
                errors[row] = RowError(column.name, _wrong_value(column, value, ROW))
        return numbers

    def _type_of(self, column: Feature) -> Any:
        if column.levels is None:
            return (_NUMBER if column.datetime is None else _TEXT) | None
        spelled = list(self._levels[column.name])
        kind: Any = None
        for member in dict.fromkeys(map(_level_type, spelled or [""])):
            kind = member | kind
        examples = plain(column.listed_levels)
        is_complete = column.unseen is None and len(examples) == len(spelled)
        listed: Any = {"enum": [*examples, None]} if is_complete else {"examples": examples[:3]}
        return Annotated[kind, Field(json_schema_extra=listed)]

    def _refusal(self, errors: Sequence[Any]) -> Refusal:
        if any(error["type"] == "too_long" and error["loc"] == ("rows",) for error in errors):
            limit = f"A request may have {self._max_rows:,} rows."
            return Refusal(413, f"{limit} Send fewer, or use `xai-torch batch`.")
        # A union reports each of its members.
        distinct = list({error["loc"][:3]: error for error in errors}.values())
        return Refusal(422, list(map(self._problem, distinct[:_SHOWN_PROBLEMS])))

    def _problem(self, error: Any) -> Problem:
        match error["loc"]:
            case (_, row, name, *_) if error["type"] == "missing":
                message = f"Row {row} lacks the column {name!r}. Send null for a missing value."
                return Problem(row=row, column=name, message=message)
            case (_, row, name, *_):
                message = _wrong_value(self._columns[name], error["input"], row)
                return Problem(row=row, column=name, message=message)
            case (_, row):
                message = f"Row {row} must be an object with a value for each column."
                return Problem(row=row, message=message)
        if error["type"] == "json_invalid":
            return Problem(message=f"The body is not JSON: {error['ctx']['error']}.")
        example = '{"rows": [{"column": value, ...}]}'
        return Problem(message=f"The body must be an object such as {example}.")


def _wrong_value(column: Feature, value: Any, row: object) -> str:
    if column.listed_levels:
        kind = f"a value such as {plain(column.listed_levels[0])!r}"
    elif column.levels is not None:
        kind = "a number" if column.level_numbers else "text"
    elif column.datetime is None:
        kind = "a finite number"
    else:
        kind = "an ISO 8601 duration" if column.datetime.is_duration else "an ISO 8601 time"
    found = ascii(value)[:_SHOWN_CHARACTERS]
    return f"Column {column.name!r} takes {kind} or null, but row {row} has {found}."


def _level_type(level: Any) -> Any:
    if isinstance(level, bool):
        return StrictBool
    # A float would round a long id to another one.
    return _TEXT if isinstance(level, str) else _INTEGER | _NUMBER


def _json_type(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return _array(_json_type(value[0]) if value else {})
    return {} if value is None else {"type": _JSON_TYPES[type(value)]}


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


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
        answers: dict[int, Answer] = {}
        with forgetting(explainer.schema):
            cells = self._decoder.cells(rows, errors)
            for numbers, found in explainer.explained(cells, errors, self._answers):
                answers.update(zip(numbers, found, strict=True))
        return [answers.get(number) or _for_client(errors[number]) for number in range(len(rows))]

    def _answers(self, result: Explanation) -> list[Answer]:
        explainer = self._explainer
        parts = (
            self.drift_columns.of(result.rows),
            scores_of(explainer.explainer, result.rows),
            getattr(result, WEIGHTS[explainer.kind]),
        )
        lines = np.column_stack([part.cpu().numpy() for part in parts])
        pairs = zip(_records(result), lines, strict=True)
        return [Answer(to_json(record), line.copy()) for record, line in pairs]


def _records(result: Explanation) -> list[dict[str, Any]]:
    """Each has the names that its lists follow, so that it can be stored and read alone."""
    names = weight_names(result)
    return [{"feature_names": names, **record} for record in row_records(result)]


def _for_client(error: RowError) -> RowError:
    if not error.is_private:
        return error
    _LOG.warning("xai-torch: a row was refused. %s", printable(error.template))
    message = "The model fails on this row or on a variant of it. The service's log has the cause."
    return RowError(error.column, message)
