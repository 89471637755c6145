"""The type of a request, from the bundle's columns, and what is wrong with one that lacks it."""

from collections.abc import Sequence
from typing import Annotated, Any, NotRequired

import numpy as np
import pandas as pd
from pydantic import Field, StrictBool, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from xai_torch.data.features import Feature
from xai_torch.errors import ROW
from xai_torch.io.bundles.intake import Column, Fault
from xai_torch.viz.rows import plain

Row = tuple[Any, ...]
_MOST_CHARACTERS, _SHOWN_PROBLEMS, _SHOWN_CHARACTERS = 1000, 20, 60
_NUMBER = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_INTEGER = Annotated[int, Field(strict=True, gt=-(10**30), lt=10**30)]
_TEXT = Annotated[str, Field(strict=True, max_length=_MOST_CHARACTERS)]


class Problem(TypedDict):
    """`row` counts from 0."""

    message: str
    row: NotRequired[int]
    column: NotRequired[str | None]


class Refusal(Exception):
    def __init__(self, status: int, problems: str | Sequence[Problem]) -> None:
        self.status = status
        self.problems = (
            [Problem(message=problems)]
            if isinstance(problems, str)
            else list(problems[:_SHOWN_PROBLEMS])
        )


def refusal_of(faults: dict[int, Fault]) -> Refusal:
    return Refusal(
        422,
        [
            Problem(row=row, column=own.column, message=own.message(row))
            for row, own in sorted(faults.items())
        ],
    )


class Requests:
    """Every column must be there, with null for a gap. Other keys are ignored."""

    def __init__(self, columns: Sequence[Feature], max_rows: int) -> None:
        self._columns, self._max_rows = {column.name: column for column in columns}, max_rows
        # JSON spells any other kind of level as text.
        self._levels = {
            own.name: {plain(level): level for level in own.levels}
            for own in columns
            if own.levels is not None
        }
        typed_dict: Any = TypedDict
        row = typed_dict(
            "Row", {name: self._type_of(column) for name, column in self._columns.items()}
        )
        rows = Annotated[list[row], Field(max_length=max_rows)]  # type: ignore[valid-type]
        self._adapter: TypeAdapter[Any] = TypeAdapter(typed_dict("Request", {"rows": rows}))

    @property
    def json_schema(self) -> dict[str, Any]:
        schema = self._adapter.json_schema()
        schema["properties"]["rows"]["items"] = schema.pop("$defs")["Row"]
        return schema

    def rows(self, body: bytes) -> list[Row]:
        try:
            rows = self._adapter.validate_json(body)["rows"]
        except ValidationError as error:
            found = error.errors(include_url=False)
            if any(own["type"] == "too_long" and own["loc"] == ("rows",) for own in found):
                raise Refusal(
                    413,
                    f"A request may have {self._max_rows:,} rows. Send fewer, or use `xai-torch batch`.",
                ) from None
            # A union reports each of its members.
            distinct = {own["loc"][:3]: own for own in found}
            raise Refusal(
                422, [self._problem(own) for own in list(distinct.values())[:_SHOWN_PROBLEMS]]
            ) from None
        return [tuple(row[name] for name in self._columns) for row in rows]

    def cells(self, rows: Sequence[Row], faults: dict[int, Fault]) -> list[Column]:
        return [
            self._cells(*own, faults)
            for own in zip(self._columns.values(), zip(*rows, strict=True), strict=True)
        ]

    def _cells(self, column: Feature, values: Sequence[Any], faults: dict[int, Fault]) -> Column:
        if column.levels is not None:
            levels = self._levels[column.name]
            return [
                levels.get(own, int(own) if isinstance(own, float) and own.is_integer() else own)
                for own in values
            ]
        if column.clock is None:
            return np.array(values, np.float64)
        # One at a time, since each may be in another zone.
        numbers = np.array([column.clock.number(own) for own in values])
        for row in np.flatnonzero(np.isnan(numbers) & pd.notna(np.array(values, object))).tolist():
            faults[row] = Fault(column.name, self._wanted(column.name, values[row], ROW))
        return numbers

    def _type_of(self, column: Feature) -> Any:
        if column.levels is None:
            return (_NUMBER if column.clock is None else _TEXT) | None
        spelled = list(self._levels[column.name])
        kind: Any = None
        for member in dict.fromkeys(map(_member_for, spelled or [""])):
            kind = member | kind
        examples = plain(column.listed_levels)
        is_complete = column.unseen is None and len(examples) == len(spelled)
        listed: Any = {"enum": [*examples, None]} if is_complete else {"examples": examples[:3]}
        return Annotated[kind, Field(json_schema_extra=listed)]

    def _problem(self, error: Any) -> Problem:
        place = error["loc"]
        if error["type"] == "json_invalid":
            return Problem(message=f"The body is not JSON: {error['ctx']['error']}.")
        if len(place) < 2:
            return Problem(
                message='The body must be an object such as {"rows": [{"column": value, ...}]}.'
            )
        if len(place) == 2:
            return Problem(
                row=place[1],
                message=f"Row {place[1]} must be an object with a value for each column.",
            )
        row, name = place[1:3]
        lacking = f"Row {row} lacks the column {name!r}. Send null for a missing value."
        return Problem(
            row=row,
            column=name,
            message=lacking
            if error["type"] == "missing"
            else self._wanted(name, error["input"], row),
        )

    def _wanted(self, name: str, value: Any, row: object) -> str:
        column = self._columns[name]
        if examples := plain(column.listed_levels):
            kind = f"a value such as {examples[0]!r}"
        elif column.levels is not None:
            kind = "a number" if column.level_numbers else "text"
        elif column.clock is None:
            kind = "a finite number"
        else:
            kind = "an ISO 8601 duration" if column.clock.is_duration else "an ISO 8601 time"
        return f"Column {name!r} takes {kind} or null, but row {row} has {ascii(value)[:_SHOWN_CHARACTERS]}."


def _member_for(level: Any) -> Any:
    if isinstance(level, bool):
        return StrictBool
    # A float would round a long id to another one.
    return _TEXT if isinstance(level, str) else _INTEGER | _NUMBER
