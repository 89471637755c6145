"""Results as the lines of a table, one for each row, and those as CSV or Parquet."""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
from torch import Tensor

from xai_torch.abductive.result import Reasons, wording
from xai_torch.core.explanation import Explanation
from xai_torch.io.bundles.kinds import weight_names
from xai_torch.viz.rows import plain, shown_fields

_NULLABLE = {"b": "boolean", "i": "Int64", "u": "Int64", "f": "Float64"}
_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GROUP_ROWS = 2**15


def lines_of(result: Explanation) -> pd.DataFrame:
    """A field with a value for each feature has a column for each, such as `values:age`. All can hold gaps."""
    columns: dict[str, Any] = {}
    each, names = result._per_row(), weight_names(result)
    for field in (name for name in shown_fields(result) if name in each):
        values = each[field].cpu().numpy() if isinstance(each[field], Tensor) else each[field]
        ends = (
            {"_low": values[..., 0], "_high": values[..., 1]}
            if "interval" in field
            else {"": values}
        )
        for end, own in ends.items():
            named = (
                {f":{name}": own[:, j] for j, name in enumerate(names)}
                if own.ndim == 2
                else {"": own}
            )
            columns |= {f"{field}{end}{name}": _nullable(column) for name, column in named.items()}
    if isinstance(result, Reasons):
        columns["reason"] = pd.array([", ".join(wording(row)[0]) for row in result], "string")
    columns["caution"] = pd.array([text or None for text in result.caution], "string")
    return pd.DataFrame(columns)


def format_of(out: Path) -> "Csv | Parquet":
    return Csv() if out.suffix.lower() == ".csv" else Parquet()


def _nullable(values: Any) -> Any:
    if (dtype := _NULLABLE.get(values.dtype.kind)) is not None:
        return pd.array(values, dtype)
    return pd.array([None if own is None else str(own) for own in plain(values)], "string")


class Csv:
    def encoded(self, lines: pd.DataFrame, header: bool = False) -> bytes:
        texts = {
            name: own.map(_inert, "ignore") for name, own in lines.items() if own.dtype.kind in "OU"
        }
        names: Any = header and [_inert(name) for name in lines.columns]
        # With this line end, a cell that holds either of its characters is quoted.
        return (
            lines.assign(**texts).to_csv(index=False, header=names, lineterminator="\r\n").encode()
        )  # type: ignore[arg-type]

    def join(self, nothing: pd.DataFrame, parts: Iterable[Path], file: BinaryIO) -> None:
        file.write(self.encoded(nothing, header=True))
        for part in parts:
            file.write(part.read_bytes())


class Parquet:
    def encoded(self, lines: pd.DataFrame) -> bytes:
        return lines.to_parquet(index=False, compression=None)

    def join(self, nothing: pd.DataFrame, parts: Iterable[Path], file: BinaryIO) -> None:
        import pyarrow as pa
        from pyarrow import parquet

        schema = parquet.read_schema(io.BytesIO(self.encoded(nothing))).remove_metadata()
        with parquet.ParquetWriter(file, schema) as writer:
            waiting: Sequence[Any] = []
            for part in parts:
                waiting = [*waiting, parquet.ParquetFile(part).read().cast(schema)]
                if (
                    sum(len(own) for own in waiting) >= _GROUP_ROWS
                    or sum(own.nbytes for own in waiting) >= 2**26
                ):
                    writer.write_table(pa.concat_tables(waiting))
                    waiting = []
            if waiting:
                writer.write_table(pa.concat_tables(waiting))


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
