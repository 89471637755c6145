"""The chunks that are done, in a folder beside the output, so that a killed job goes on where it was."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xai_torch.apps.destination import write_whole
from xai_torch.errors import InputError

_SHOWN_FAULTS = 5


class Journal:
    """A chunk counts once the state names it, and is written whole before that.

    Attributes:
        done: How many chunks are.
        bad, faults: How many rows in those could not be explained, and the first few's messages.
    """

    def __init__(self, out: Path, job: Mapping[str, Any], restart: bool) -> None:
        self.folder, self._job = out.with_name(f"{out.name}.partial"), dict(job)
        self._state = self.folder / "job.json"
        self.done, self.bad, self.faults = 0, 0, list[str]()
        if self._state.exists() and not restart:
            self._resume()
        elif self._state.exists():
            self.remove()
        elif self.folder.exists() and any(not own.name.startswith(".") for own in self.folder.iterdir()):
            raise InputError(f"{self.folder} is in the way of the unfinished output. Move it, or choose another --out.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._record()

    def add(self, content: bytes, faults: list[str]) -> None:
        with write_whole(self._part(self.done)) as file:
            file.write(content)
        self.done, self.bad = self.done + 1, self.bad + len(faults)
        self.faults = [*self.faults, *faults][:_SHOWN_FAULTS]
        self._record()

    def parts(self) -> Iterator[Path]:
        return map(self._part, range(self.done))

    def remove(self) -> None:
        # Once renamed, a folder that is half removed is never taken for a job.
        shutil.rmtree(gone := self.folder.with_name(f".{self.folder.name}.removing"), ignore_errors=True)
        shutil.rmtree(self.folder.rename(gone))

    def _resume(self) -> None:
        way_out = "Pass --restart to begin anew, or choose another --out."
        try:
            state = json.loads(self._state.read_bytes())
            job, self.done, self.bad, self.faults = (state[key] for key in ("job", "done", "bad", "faults"))
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{self._state} is damaged. {way_out}") from error
        if changed := [name for name, own in self._job.items() if job.get(name) != own]:
            raise InputError(f"{self.folder} holds an unfinished job with another {changed[0]}. {way_out}")
        if not all(part.is_file() for part in self.parts()):
            raise InputError(f"{self.folder} has lost some of its files. {way_out}")

    def _part(self, number: int) -> Path:
        return self.folder / f"{number:08d}.part"

    def _record(self) -> None:
        with write_whole(self._state) as file:
            file.write(
                json.dumps({"job": self._job, "done": self.done, "bad": self.bad, "faults": self.faults}).encode()
            )
