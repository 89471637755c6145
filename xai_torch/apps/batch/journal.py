"""The chunks that are done, in a folder beside the output, so that a killed job goes on where it was."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xai_torch.apps.destination import aside_of, in_the_way, is_ours, write_whole
from xai_torch.errors import InputError

_SHOWN_FAULTS = 5
_STATE_KEYS = ("job", "done", "bad", "faults")
_PART = re.compile(r"\d{8}\.part|\.\d{8}\.part\.xai-torch-writing")


class Journal:
    """A chunk counts once the state names it, and is written whole before that.

    Attributes:
        done: How many chunks are.
        bad, faults: How many rows in those could not be explained, and the first few's messages.
        cautioned: How many of those rows have an unknown level or no value.
    """

    def __init__(self, out: Path, job: Mapping[str, Any], restart: bool, overwrite: bool) -> None:
        self.folder, self._job = out.with_name(f"{out.name}.partial"), dict(job)
        self._state = self.folder / "job.json"
        self.done, self.bad, self.cautioned, self.faults = 0, 0, 0, list[str]()
        is_folder = self.folder.is_dir() and not self.folder.is_symlink()
        if is_folder and is_ours(self._state, _is_state):
            if not restart:
                self._resume()
        elif os.path.lexists(self.folder) and not (is_folder and self._is_unused()):
            if not overwrite:
                raise in_the_way(self.folder, "unfinished job")
            if not is_folder:
                self.folder.unlink()
        # The output may be private, and the chunks are the same rows.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._record()

    def add(self, content: bytes, faults: list[str], cautioned: int) -> None:
        with write_whole(self._part(self.done)) as file:
            file.write(content)
        self.done, self.bad, self.cautioned = (
            self.done + 1,
            self.bad + len(faults),
            self.cautioned + cautioned,
        )
        self.faults = [*self.faults, *faults][:_SHOWN_FAULTS]
        self._record()

    def parts(self) -> Iterator[Path]:
        return map(self._part, range(self.done))

    def remove(self) -> None:
        """Delete the job's own files, and the folder unless someone has put others in it."""
        # A job that is stopped from here on begins anew, and does not miss its chunks.
        self._write({"job": self._job, "done": 0, "bad": 0, "faults": []})
        for path in self.folder.iterdir():
            if _PART.fullmatch(path.name) and is_ours(path, Path.is_file):
                path.unlink()
        self._state.unlink()
        if not any(self.folder.iterdir()):
            self.folder.rmdir()

    def _is_unused(self) -> bool:
        """Whether the folder is empty, or a job was killed before it had written its first state."""
        return set(self.folder.iterdir()) <= {aside_of(self._state)}

    def _resume(self) -> None:
        way_out = "Pass --restart to begin anew, or choose another --out."
        state = json.loads(self._state.read_bytes())
        job, self.done, self.bad, self.faults = (state[key] for key in _STATE_KEYS)
        self.cautioned = state.get("cautioned", 0)
        if changed := [name for name, own in self._job.items() if job.get(name) != own]:
            raise InputError(
                f"{self.folder} holds an unfinished job with another {changed[0]}. {way_out}"
            )
        if not all(part.is_file() for part in self.parts()):
            raise InputError(f"{self.folder} has lost some of its files. {way_out}")

    def _part(self, number: int) -> Path:
        return self.folder / f"{number:08d}.part"

    def _record(self) -> None:
        counts = {"done": self.done, "bad": self.bad, "cautioned": self.cautioned}
        self._write({"job": self._job, **counts, "faults": self.faults})

    def _write(self, state: Mapping[str, Any]) -> None:
        with write_whole(self._state) as file:
            file.write(json.dumps(state).encode())


def _is_state(path: Path) -> bool:
    state = json.loads(path.read_bytes())
    if not (isinstance(state, dict) and state.keys() >= set(_STATE_KEYS)):
        return False
    return isinstance(state["job"], dict) and "version of xai_torch" in state["job"]
