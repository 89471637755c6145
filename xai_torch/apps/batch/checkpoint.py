"""The chunks that are done, in a folder beside the output, so that a killed job can go on."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xai_torch.apps.batch.chunks import Part
from xai_torch.errors import InputError
from xai_torch.io.files import aside_of, in_the_way, is_ours, write_whole, writing

_SHOWN_ERRORS = 5
_PART = re.compile(r"\d{8}\.part|\.\d{8}\.part\.xai-torch-writing")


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
        is_unused = is_folder and set(folder.iterdir()) <= {aside_of(self._state)}
        if is_folder and is_ours(self._state, _is_state):
            if not restart:
                self._resume()
        elif os.path.lexists(folder) and not is_unused:
            if not overwrite:
                raise in_the_way(folder, "unfinished job")
            if not is_folder:
                folder.unlink()
        # The output may be private, and the chunks are the same rows.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._record()

    def add(self, part: Part) -> None:
        with writing(self._out):
            with write_whole(self._path(self.done)) as file:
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
            if _PART.fullmatch(path.name) and is_ours(path, Path.is_file):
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
        with write_whole(self._state) as file:
            file.write(json.dumps(state).encode())


def _is_state(path: Path) -> bool:
    match json.loads(path.read_bytes()):
        case {"job": {"version of xai_torch": _}, "done": _, "bad": _, "faults": _}:
            return True
    return False
