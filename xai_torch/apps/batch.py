"""What `xai-torch batch` does: every row of a file through a bundle, a chunk at a time.

Processes take chunks in turn. The first keeps them beside the output, so a killed job can go on.
"""

import io
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from torch import distributed

from xai_torch.apps.batch_lines import ReasonLines, field_lines
from xai_torch.apps.deployed import RowError, RowExplainer, open_from_flags
from xai_torch.apps.options import Batching, Opening
from xai_torch.core.explanation import Explanation
from xai_torch.data.schema import forgetting
from xai_torch.errors import ROW, InputError, ModelError, listing, printable
from xai_torch.io import files
from xai_torch.io.tables.columns import KnownTypes
from xai_torch.io.tables.reader import Chunk, matching_columns, open_table, require_pyarrow
from xai_torch.io.tables.writer import csv_bytes
from xai_torch.progress import progress_bar, status
from xai_torch.version import VERSION
from xai_torch.wording import counted

_HEAD_CELLS = 2**18
_CHUNK_CELLS = 2**17
_SLOW_ROWS = 256
_LEAST_CHUNKS = 32
_GROUP_ROWS = 2**15
_GROUP_BYTES = 2**26
_SHOWN_ERRORS = 5
_PART = re.compile(r"\d{8}\.part|\.\d{8}\.part\.xai-torch-writing")
T = TypeVar("T")
# One chunk of a slow explainer may take hours.
_TIMEOUT = timedelta(days=7)


class Part(NamedTuple):
    """A chunk's part of the output, a message for each bad row, and how many have a caution."""

    content: bytes
    errors: list[str]
    cautioned: int


class Chunks:
    """They are cut by the file and the bundle alone, so any number of processes gives one output.

    Attributes:
        count, size: The rows of the file, and of a chunk.
        notes: What was left out of the file or assumed of it, and the model's cutoff.
    """

    def __init__(self, explainer: RowExplainer, options: Batching) -> None:
        self._explainer = explainer
        self._options = options
        self._is_csv = Path(options.out).suffix.lower() == ".csv"
        if not self._is_csv:
            require_pyarrow()
        path = Path(options.data)
        if path.exists() and not path.is_file():
            raise InputError(
                f"{path} is not a file. It is read more than once, so a pipe or a folder will "
                "not do."
            )
        self.file = file = open_table(path, options.reading, explainer.columns[0].name)
        self._sources = self._matched()
        self._reasons = ReasonLines(explainer, options) if options.reasons else None
        self._lines_of: Callable[[Explanation], pd.DataFrame] = self._reasons or field_lines
        self._no_lines = self._lines_of(explainer.sample).iloc[:0]
        self._copied = self._copied_columns()
        self._names = list(dict.fromkeys([*self._sources.values(), *self._copied.values()]))

        self.count = file.count()
        width = max(len(file.names), len(self._no_lines.columns))
        most = min(_CHUNK_CELLS // width, math.ceil(self.count / _LEAST_CHUNKS))
        is_slow = explainer.is_slow or (self._reasons is not None and self._reasons.is_slow)
        self.size = options.chunk_rows or max(1, min(most, _SLOW_ROWS) if is_slow else most)

        first = islice(file.blocks(self._names, max(1, _HEAD_CELLS // len(file.names))), 1)
        head = file.chunk(self._names, *first)
        cells = {name: head.columns[source] for name, source in self._sources.items()}
        lines = head.lines or range(1, self.count + 1)
        self._types = KnownTypes(file, explainer.columns, cells, lines, explainer.middles)
        self.notes = [*file.notes, *self._types.notes, *explainer.outputs.cutoff_notes]
        if self._reasons is not None:
            self.notes += self._reasons.notes

    def __len__(self) -> int:
        return math.ceil(self.count / self.size)

    def __iter__(self) -> Iterator[Any]:
        return self.file.blocks(self._names, self.size)

    def rows_before(self, number: int) -> int:
        return min(number * self.size, self.count)

    def identity(self) -> dict[str, Any]:
        """What must be the same in every process, and when the job is resumed."""
        with files.reading_of(self.file.path, "table"):
            data = files.file_digest(self.file.path).decode()
        options = self._options
        flags: list[Any] = [asdict(options.reading), self._copied, self.size]
        if self._reasons is not None:
            flags += [self._reasons.phrases, list(options.fixed), options.recourse]
        return {
            "bundle": self._explainer.version,
            "data file": data,
            "set of flags": repr(flags),
            "set of output columns": list(self._no_lines),
            "version of xai_torch": VERSION,
        }

    def explained(self, number: int, block: Any) -> Part:
        chunk = self.file.chunk(self._names, block)
        errors = {row: RowError(None, text) for row, text in chunk.broken.items()}
        cells = []
        for column in self._explainer.columns:
            values, wrong = self._types.typed(column, chunk.columns[self._sources[column.name]])
            cells.append(values)
            for row, found in wrong.items():
                template = f"Column {column.name!r} in row {ROW} has {found}."
                errors.setdefault(row, RowError(column.name, template))
        with forgetting(self._explainer.schema):
            results = self._explainer.explained(cells, errors, self._lines_of)
            frames = [found.set_axis(rows) for rows, found in results]
        start = self.rows_before(number)
        messages = {}
        for row in sorted(errors):
            place = f" (line {chunk.lines[row]} of the file)" if chunk.lines else ""
            messages[row] = f"{errors[row].message(start + row).rstrip('.')}{place}."
        lines = self._lines(start, chunk, frames, messages)
        content = csv_bytes(lines, header=False) if self._is_csv else _parquet(lines)
        return Part(content, list(messages.values()), int(lines["caution"].count()))

    def join(self, parts: Iterable[Path], out: BinaryIO) -> None:
        """Write the whole output from the files of its parts."""
        columns = self._lines(0, self.file.chunk(self._names), [], {})
        if not self._is_csv:
            return _join_parquet(columns, parts, out)
        out.write(csv_bytes(columns))
        out.writelines(map(Path.read_bytes, parts))

    def _lines(
        self, start: int, chunk: Chunk, frames: list[pd.DataFrame], messages: dict[int, str]
    ) -> pd.DataFrame:
        count = len(chunk.columns[self._names[0]])
        before: dict[str, Any] = {"row": np.arange(start, start + count)}
        for name, source in self._copied.items():
            cells = chunk.columns[source]
            before[name] = cells if isinstance(cells, pd.Series) else pd.array(cells, "string")
        results = pd.concat(frames or [self._no_lines]).reindex(range(count))
        errors = pd.Series(map(messages.get, range(count)), dtype="string", name="error")
        return pd.concat([pd.DataFrame(before), results, errors], axis=1)

    def _copied_columns(self) -> dict[str, str]:
        """The file's name for each column that the output repeats."""
        options, names = self._options, self.file.names
        copied = {} if options.id is None else {"id": options.id}
        for flag, wanted in (("--id", copied.values()), ("--keep", options.keep)):
            if absent := [name for name in wanted if name not in names]:
                raise InputError(f"{flag} {absent[0]!r} is no column. Columns: {listing(names)}.")
        for name in options.keep:
            if name in ("row", "error", *self._no_lines) or copied.setdefault(name, name) != name:
                raise InputError(f"--keep {name!r} is the name of a result's column.")
        return copied

    def _matched(self) -> dict[str, str]:
        """The file's name for each of the bundle's columns."""
        wanted = [column.name for column in self._explainer.columns]
        names = self.file.names
        found = matching_columns(names, wanted)
        if not found and wanted == [f"x{j}" for j in range(len(names))]:
            return dict(zip(wanted, names, strict=True))
        absent = [repr(name) for name in wanted if name not in found]
        if absent:
            raise InputError(
                f"{self.file.path} lacks these columns: {listing(absent)}. "
                f"It has: {listing(names)}."
            )
        return found


def _parquet(lines: pd.DataFrame) -> bytes:
    return lines.to_parquet(index=False, compression=None)


def _join_parquet(columns: pd.DataFrame, parts: Iterable[Path], out: BinaryIO) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    schema = parquet.read_schema(io.BytesIO(_parquet(columns))).remove_metadata()
    with parquet.ParquetWriter(out, schema) as writer:
        group = schema.empty_table()
        for part in parts:
            group = pa.concat_tables([group, parquet.ParquetFile(part).read().cast(schema)])
            if len(group) >= _GROUP_ROWS or group.nbytes >= _GROUP_BYTES:
                writer.write_table(group)
                group = schema.empty_table()
        if len(group):
            writer.write_table(group)


class Checkpoint:
    """A chunk counts once the state names it, and is written whole before that.

    Attributes:
        done: How many chunks are.
        bad, errors: How many rows in those could not be explained, and the first few's messages.
        cautioned: How many of those rows have an unseen category or no value.
    """

    def __init__(self, out: Path, job: Mapping[str, Any], restart: bool, overwrite: bool) -> None:
        self._out = out
        self._job = dict(job)
        self._folder = folder = out.with_name(f"{out.name}.partial")
        self._state = folder / "job.json"
        self.done = self.bad = self.cautioned = 0
        self.errors: list[str] = []
        is_folder = folder.is_dir() and not folder.is_symlink()
        # A job may have been killed before it had written its first state.
        is_unused = is_folder and set(folder.iterdir()) <= {files.aside_of(self._state)}
        if is_folder and files.is_ours(self._state, _is_state):
            if not restart:
                self._resume()
        elif os.path.lexists(folder) and not is_unused:
            if not overwrite:
                raise files.in_the_way(folder, "unfinished job")
            if not is_folder:
                folder.unlink()
        # The output may be private, and the chunks are the same rows.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._record()

    def add(self, part: Part) -> None:
        with files.writing(self._out):
            with files.write_whole(self._path(self.done)) as file:
                file.write(part.content)
            self.done += 1
            self.bad += len(part.errors)
            self.cautioned += part.cautioned
            self.errors = [*self.errors, *part.errors][:_SHOWN_ERRORS]
            self._record()

    def parts(self) -> Iterator[Path]:
        return map(self._path, range(self.done))

    def remove(self) -> None:
        """Delete the job's own files, and the folder unless someone has put others in it."""
        # A job that is stopped from here on begins anew, and does not miss its chunks.
        self._record(done=0, bad=0, cautioned=0, faults=[])
        for path in self._folder.iterdir():
            if _PART.fullmatch(path.name) and files.is_ours(path, Path.is_file):
                path.unlink()
        self._state.unlink()
        if not any(self._folder.iterdir()):
            self._folder.rmdir()

    def _resume(self) -> None:
        way_out = "Pass --restart to begin anew, or choose another --out."
        state = json.loads(self._state.read_bytes())
        for name, value in self._job.items():
            if state["job"].get(name) != value:
                raise InputError(
                    f"{self._folder} holds an unfinished job with another {name}. {way_out}"
                )
        self.done = state["done"]
        self.bad = state["bad"]
        self.errors = state["faults"]
        self.cautioned = state.get("cautioned", 0)
        if not all(part.is_file() for part in self.parts()):
            raise InputError(f"{self._folder} has lost some of its files. {way_out}")

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:08d}.part"

    def _record(self, **changes: Any) -> None:
        counts = {"done": self.done, "bad": self.bad, "cautioned": self.cautioned}
        state = {"job": self._job, **counts, "faults": self.errors, **changes}
        with files.write_whole(self._state) as file:
            file.write(json.dumps(state).encode())


def _is_state(path: Path) -> bool:
    match json.loads(path.read_bytes()):
        case {"job": {"version of xai_torch": _}, "done": _, "bad": _, "faults": _}:
            return True
    return False


class ProcessGroup(NamedTuple):
    """The processes of one job: those that `torchrun` started, or this one alone."""

    rank: int
    size: int

    @contextmanager
    def together(self) -> Iterator[None]:
        """A mistake in any one process ends all, so that none is left waiting."""
        mistake = None
        try:
            yield
        except (InputError, ModelError) as error:
            if self.size == 1:
                raise
            mistake = f"Process {self.rank}: {error}" if self.rank else str(error)
        for message in filter(None, self.all_gather(mistake)):
            # The first process says why. torchrun would end it early if another one failed.
            raise SystemExit(0) if self.rank else InputError(message)

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def gather(self, value: T) -> list[T]:
        """Everyone's value in the first process, and nothing in the others."""
        values: Any = None if self.rank else [value] * self.size
        if self.size > 1:
            distributed.gather_object(value, values)
        return values or []


@contextmanager
def _process_group() -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        yield ProcessGroup(0, 1)
        return
    # Results are host data on their way to a file, so gloo serves GPUs too.
    distributed.init_process_group("gloo", timeout=_TIMEOUT)
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def run(opening: Opening, options: Batching) -> str:
    """Say what this process did. Bad rows are raised once all the others are written."""
    out = Path(options.out).expanduser()
    with _process_group() as group, ExitStack() as stack:
        is_first = group.rank == 0
        progress = options.progress if is_first else False
        device = opening.device
        if device == "cuda" and group.size > 1:
            device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        with group.together():
            if is_first:
                _require_out(out, options)
        with status("Reading the bundle and the table", progress), group.together():
            chunks = Chunks(RowExplainer(open_from_flags(opening, device)), options)
            identity = chunks.identity()
        identities = group.all_gather(identity)
        with group.together(), files.writing(out):
            if is_first:
                _require_same(identities)
                out.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(files.sole_writer(out))
                checkpoint = Checkpoint(out, identity, options.restart, options.overwrite)
        done = group.all_gather(checkpoint.done if is_first else 0)[0]
        taken = _explain(group, chunks, done, lambda part: checkpoint.add(part), progress)
        with group.together():
            if is_first:
                _finish(chunks, checkpoint, out, options)

    share = f"Process {group.rank} of {group.size} explained {counted(taken, 'row')}."
    if not is_first:
        return share
    lines = list(chunks.notes)
    if done:
        lines.append(f"Resumed after {counted(chunks.rows_before(done), 'row')}.")
    if group.size > 1:
        lines.append(share)
    lines.append(f"Wrote {counted(chunks.count, 'row')} to {out}.")
    return _summary(lines, checkpoint, options.reasons)


def _explain(
    group: ProcessGroup,
    chunks: Chunks,
    done: int,
    keep: Callable[[Part], None],
    progress: bool | None,
) -> int:
    """How many rows this process took. Only the first one calls `keep`."""
    waiting = islice(enumerate(chunks), done, None)
    taken = 0
    with progress_bar(
        "Explaining", chunks.count, progress, initial=chunks.rows_before(done)
    ) as bar:
        for start in range(done, len(chunks), group.size):
            part = None
            for number, block in islice(waiting, group.size):
                if number == start + group.rank:
                    part = chunks.explained(number, block)
                    taken += chunks.rows_before(number + 1) - chunks.rows_before(number)
            for found in filter(None, group.gather(part)):
                keep(found)
            bar.update(chunks.rows_before(start + group.size) - chunks.rows_before(start))
    return taken


def _require_out(out: Path, options: Batching) -> None:
    data = Path(options.data).expanduser()
    if out.exists() and data.exists() and out.samefile(data):
        raise InputError(f"--out {out} is the data file itself.")
    files.require_replaceable(out, files.has_attached_digest, "batch output", options.overwrite)


def _require_same(identities: list[dict[str, Any]]) -> None:
    for rank, identity in enumerate(identities):
        for name, value in identity.items():
            if value != identities[0][name]:
                raise InputError(
                    f"Process {rank} has another {name} than process 0. "
                    "Every machine needs the same."
                )


def _finish(chunks: Chunks, checkpoint: Checkpoint, out: Path, options: Batching) -> None:
    # A file may have appeared there while the job ran. The parts stay, so stopping loses nothing.
    _require_out(out, options)
    if checkpoint.done != len(chunks):
        raise InputError(
            "The data file changed while it was read. Run the job again with --restart."
        )
    with files.writing(out):
        with files.write_whole(out) as file:
            chunks.join(checkpoint.parts(), file)
            file.flush()
            files.attach_digest(files.aside_of(out), out)
        checkpoint.remove()


def _summary(lines: list[str], checkpoint: Checkpoint, has_reasons: bool) -> str:
    if checkpoint.cautioned:
        causes = "no value, or no reason" if has_reasons else "or no value"
        lines.append(
            f"{counted(checkpoint.cautioned, 'row')} had a level that the model does not know, "
            f"{causes}. See the column `caution`."
        )
    summary = "\n".join(map(printable, lines))
    if checkpoint.bad:
        print(summary)
        heading = f"{counted(checkpoint.bad, 'row')} could not be explained."
        raise InputError(
            "\n  ".join([f"{heading} The column `error` says why:", *checkpoint.errors])
        )
    return summary
