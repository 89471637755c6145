"""Table files as people save them, and the flags for them. Nothing heavy is imported here."""

from collections.abc import Sequence
from dataclasses import dataclass

from xai_torch.errors import InputError, require_count

_SEPARATORS: dict[str | None, str] = {"tab": "\t", r"\t": "\t", "space": " "}


@dataclass(frozen=True)
class Reading:
    """None leaves a choice to the file's contents."""

    encoding: str = "utf-8-sig"
    separator: str | None = None
    sheet: str | None = None
    skip: int | None = None
    header: bool | None = None
    footer: int | None = None
    ragged: bool = False
    quotes: bool | None = None
    decimal: str | None = None
    day_first: bool | None = None
    missing: Sequence[str] = ()

    def __post_init__(self) -> None:
        require_count("--skip", self.skip or 0, 0)
        require_count("--footer", self.footer or 0, 0)
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(
                f"--separator takes one character, `tab` or `space`, not {self.separator!r}."
            )

    @property
    def delimiter(self) -> str | None:
        return _SEPARATORS.get(self.separator, self.separator)
