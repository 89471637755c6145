"""A report's files, and how they are told from the user's. Nothing heavy is imported."""

import json
from os import PathLike
from pathlib import Path

from xai_torch.errors import require_type
from xai_torch.io.files import (
    BLANK_DIGEST,
    attach_digest,
    has_attached_digest,
    is_ours,
    keep_permissions,
    require_folder,
    require_replaceable,
    was_edited,
    with_digest,
)

PAGE, RESULTS, REASONS, RUNS = "report.html", "results.json", "reasons.csv", "tensorboard"
_RESULT_KEYS = "version features n_rows model rules rows checks assumptions skipped"
_FOOTER = b"<footer>Made with xai_torch "
_EVENT_HEADER_BYTES = 64


def require_report_folder(folder: str | PathLike[str], overwrite: bool) -> Path:
    """Refuse a folder in which a report cannot be written, or would replace a user's file."""
    require_type("folder", folder, str | PathLike, "a path")
    folder = Path(folder).expanduser()
    for needed in (folder, folder / RUNS):
        require_folder(needed, f"the report to {folder}")
    require_replaceable(folder / PAGE, _is_page, "report", overwrite)
    require_replaceable(folder / RESULTS, _is_results, "report's results", overwrite)
    require_replaceable(folder / REASONS, has_attached_digest, "table of reasons", overwrite)
    return folder


def sealed_files(page: str, results: str) -> dict[str, bytes]:
    """By name, the page and the JSON object of its results, each with its digest at the end."""
    members = results.rstrip().removesuffix("}").rstrip()
    return {
        RESULTS: with_digest(f'{members},\n"digest": "{BLANK_DIGEST}"}}\n'),
        PAGE: with_digest(f"{page}<!-- {BLANK_DIGEST} -->\n"),
    }


def move_in(aside: Path, folder: Path, event_suffix: str) -> None:
    """Move a report's files from `aside` in place of an earlier report's."""
    earlier = [
        path
        for path in (folder / RUNS).glob(f"events.out.tfevents.*{event_suffix}")
        if is_ours(path, _is_run)
    ]
    moves = {path: folder / RUNS / path.name for path in aside.glob(f"*{event_suffix}")}
    for source in moves:
        if earlier:
            keep_permissions(earlier[0], source)
    names = [RESULTS, PAGE]
    if (aside / REASONS).exists():
        attach_digest(aside / REASONS, folder / REASONS)
        names.insert(0, REASONS)
    elif is_ours(folder / REASONS, has_attached_digest):
        # It would pass for this report's.
        earlier.append(folder / REASONS)
    for name in names:
        keep_permissions(folder / name, aside / name)
        moves[aside / name] = folder / name
    for source, target in moves.items():
        source.replace(target)
    for path in set(earlier) - set(moves.values()):
        path.unlink()


def _is_page(path: Path) -> bool:
    content = path.read_bytes()
    return _FOOTER in content and not was_edited(content)


def _is_results(path: Path) -> bool:
    content = path.read_bytes()
    record = json.loads(content)
    has_keys = isinstance(record, dict) and record.keys() >= set(_RESULT_KEYS.split())
    return has_keys and not was_edited(content)


def _is_run(path: Path) -> bool:
    with path.open("rb") as file:
        return b"brain.Event" in file.read(_EVENT_HEADER_BYTES)
