"""The user's own words for each feature as a reason, such as the reason codes of a lender."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from xai_torch.errors import InputError, listing, require_choice, require_type
from xai_torch.io.files import read_text
from xai_torch.models.outputs import Outputs

PhrasesLike = Mapping[str, str | Mapping[Any, str]] | str | PathLike[str] | None
"""By feature, a phrase or one for each decision. Or the path of a CSV file of those."""
# What stands for a regressor's decision: the side of the average that its prediction is on.
HIGHER, LOWER = "higher", "lower"
VALUE = "{value}"


@dataclass(frozen=True)
class Phrases:
    """Texts by player and decision. A decision of None stands for any other."""

    texts: dict[tuple[str, str | None], str]

    @classmethod
    def of(cls, given: PhrasesLike, players: Sequence[str] | None, outputs: Outputs) -> "Phrases":
        """Check the user's phrases. `players` is None if they differ from row to row."""
        texts: dict[tuple[str, str | None], str] = {}
        for name, decision, text in _entries(given):
            if players is not None and name not in players:
                raise InputError(
                    f"There is a phrase for {name!r}, which is no feature or group. Those are: "
                    f"{listing(players)}."
                )
            if not (isinstance(text, str) and text.strip()):
                raise InputError(f"The phrase for {name!r} must be some text, not {text!r}.")
            key = name, None if decision is None else _decision_named(decision, outputs)
            if key in texts:
                raise InputError(f"{name!r} has two phrases for the same decision. Keep one.")
            texts[key] = text
        return cls(texts)

    def get(self, player: str, decision: str) -> str | None:
        return self.texts.get((player, decision), self.texts.get((player, None)))


def _decision_named(decision: Any, outputs: Outputs) -> str:
    if outputs.classes is None:
        require_choice("a phrase's decision, for a regressor,", decision, (HIGHER, LOWER))
        return str(decision)
    try:
        return str(outputs.classes[outputs.index_of(decision)])
    except InputError:
        raise InputError(
            f"There is a phrase for the decision {decision!r}, which is no class of the model. "
            f"Classes: {listing(outputs.classes.tolist())}."
        ) from None


def _entries(given: PhrasesLike) -> list[tuple[str, Any, Any]]:
    """Each feature, decision or None, and phrase."""
    if isinstance(given, str | PathLike):
        return _read(Path(given).expanduser())
    require_type("phrases", given, Mapping | None, "a dict by feature, or a CSV file's path")
    entries = []
    for name, phrase in (given or {}).items():
        by_decision = phrase if isinstance(phrase, Mapping) else {None: phrase}
        entries += [(str(name), decision, text) for decision, text in by_decision.items()]
    return entries


def _read(path: Path) -> list[tuple[str, Any, Any]]:
    text = read_text(path, "file of phrases")
    # Spreadsheets in much of Europe write semicolons.
    separator = max(",;\t", key=text.partition("\n")[0].count)
    try:
        lines = list(csv.reader(io.StringIO(text), delimiter=separator, strict=True))
    except csv.Error as error:
        raise InputError(f"{path} is no CSV file: {error}.") from error
    header = [name.strip().casefold() for name in lines[0]] if lines else []
    if not {"feature", "phrase"} <= set(header):
        raise InputError(
            f"{path} needs the columns `feature` and `phrase`, and may have `decision`. Its first "
            f"line has: {listing(header) or 'nothing'}."
        )
    entries = []
    for number, cells in enumerate(lines[1:], 2):
        if not "".join(cells).strip():
            continue
        if len(cells) != len(header):
            raise InputError(
                f"Line {number} of {path} has {len(cells)} cells, not {len(header)}. Put a phrase "
                f"with {separator!r} in it between double quotes."
            )
        line = dict(zip(header, map(str.strip, cells), strict=True))
        entries.append((line["feature"], line.get("decision") or None, line["phrase"]))
    return entries
