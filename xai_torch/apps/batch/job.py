"""What `xai-torch batch` does. Processes take chunks in turn, and the first writes them."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import distributed

from xai_torch.apps.batch.checkpoint import Checkpoint
from xai_torch.apps.batch.chunks import Chunks, Part
from xai_torch.apps.deployed import RowExplainer, open_from_flags
from xai_torch.apps.options import Batching, Opening
from xai_torch.errors import InputError, ModelError, printable
from xai_torch.io import files
from xai_torch.progress import progress_bar, status
from xai_torch.wording import counted

T = TypeVar("T")
# One chunk of a slow explainer may take hours.
_TIMEOUT = timedelta(days=7)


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
    return _summary(lines, checkpoint)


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


def _summary(lines: list[str], checkpoint: Checkpoint) -> str:
    if checkpoint.cautioned:
        lines.append(
            f"{counted(checkpoint.cautioned, 'row')} had a level that the model does not know, or "
            "no value. See the column `caution`."
        )
    summary = "\n".join(map(printable, lines))
    if checkpoint.bad:
        print(summary)
        heading = f"{counted(checkpoint.bad, 'row')} could not be explained."
        raise InputError(
            "\n  ".join([f"{heading} The column `error` says why:", *checkpoint.errors])
        )
    return summary
