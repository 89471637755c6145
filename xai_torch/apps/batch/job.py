"""What `xai-torch batch` does. The processes take chunks in turn, and the first writes them in order."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

from xai_torch.apps.batch.journal import Journal
from xai_torch.apps.batch.team import Team, joined
from xai_torch.apps.batch.work import Work
from xai_torch.apps.destination import aside_of, require_replaceable, sole_writer, write_whole
from xai_torch.apps.options import Batching
from xai_torch.apps.seals import is_sealed_file, seal_file
from xai_torch.errors import InputError, printable
from xai_torch.io.bundles.intake import Intake
from xai_torch.io.bundles.loading import Bundle
from xai_torch.progress import progress_bar, status
from xai_torch.wording import counted


def run(bundle_on: Callable[[str], Bundle], device: str, options: Batching) -> str:
    """A line on what this process did. Rows that could not be explained are raised once all others are written."""
    out = Path(options.out).expanduser()
    with joined() as team, ExitStack() as stack:
        progress, works, journals = (
            options.progress if team.rank == 0 else False,
            list[Work](),
            list[Journal](),
        )

        def prepare() -> dict[str, str]:
            works.append(Work(Intake(bundle_on(team.device(device))), options))
            return works[0].identity

        def begin() -> int:
            with _writing(out):
                out.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(sole_writer(out))
                journals.append(Journal(out, identities[0], options.restart, options.overwrite))
            return journals[0].done

        team.first(lambda: _require_out(out, options))
        with status("Reading the bundle and the table", progress):
            identities = team.each(prepare)
        team.first(lambda: _require_same(identities))
        (work,), done = works, team.first(begin)
        own = _explain(team, work, done, journals, out, progress)
        share = f"Process {team.rank} of {team.size} explained {counted(own, 'row')}." * (
            team.size > 1
        )
        team.first(lambda: _finish(work, journals[0], out, options))
    if team.rank:
        return share
    resumed = f"Resumed after {counted(min(done * work.size, work.count), 'row')}." * bool(done)
    journal, lines = (
        journals[0],
        [*work.notes, resumed, share, f"Wrote {counted(work.count, 'row')} to {out}."],
    )
    if journal.cautioned:
        rows = counted(journal.cautioned, "row")
        lines.append(
            f"{rows} had a level that the model does not know, or no value. See the column `caution`."
        )
    summary = "\n".join(printable(line) for line in lines if line)
    if journal.bad:
        print(summary)
        faults = "".join(f"\n  {fault}" for fault in journal.faults)
        raise InputError(
            f"{counted(journal.bad, 'row')} could not be explained. The column `error` says why:{faults}"
        )
    return summary


def _explain(
    team: Team, work: Work, done: int, journals: list[Journal], out: Path, progress: bool | None
) -> int:
    """How many rows this process took."""
    chunks, total, own = enumerate(work.chunks()), -(-work.count // work.size), 0
    next(islice(chunks, done, done), None)
    with progress_bar(
        "Explaining", work.count, progress, initial=min(done * work.size, work.count)
    ) as bar:
        for start in range(done, total, team.size):
            part = None
            for number, chunk in islice(chunks, team.size):
                if number == start + team.rank:
                    part, own = (
                        work.explained(number, chunk()),
                        own + min(work.size, work.count - number * work.size),
                    )
            for found in filter(None, team.collected(part)):
                with _writing(out):
                    journals[0].add(*found)
            bar.update(min(team.size * work.size, work.count - start * work.size))
    return own


def _require_out(out: Path, options: Batching) -> None:
    data = Path(options.data).expanduser()
    if out.exists() and data.exists() and out.samefile(data):
        raise InputError(f"--out {out} is the data file itself.")
    require_replaceable(out, is_sealed_file, "batch output", options.overwrite)


def _finish(work: Work, journal: Journal, out: Path, options: Batching) -> None:
    # A file may have appeared there while the job ran. The chunks stay, so nothing is lost by stopping.
    _require_out(out, options)
    if journal.done != -(-work.count // work.size):
        raise InputError(
            "The data file changed while it was read. Run the job again with --restart."
        )
    with _writing(out):
        with write_whole(out) as file:
            work.format.join(work.nothing, journal.parts(), file)
            file.flush()
            seal_file(aside_of(out), out)
        journal.remove()


def _require_same(identities: list[dict[str, str]]) -> None:
    for rank, identity in enumerate(identities):
        if changed := [name for name, own in identity.items() if own != identities[0][name]]:
            raise InputError(
                f"Process {rank} has another {changed[0]} than process 0. Every machine needs the same."
            )


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror or error}.") from error
