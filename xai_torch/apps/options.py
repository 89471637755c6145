"""The command line's options, some of which `explain` shares. Nothing heavy is imported."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from xai_torch.errors import (
    InputError,
    require_choice,
    require_count,
    require_list,
    require_number,
)
from xai_torch.io.tables import Reading

TEACHERS = ("boosted", "forest", "tree", "mlp")
METHODS = {
    "anova": ("screening", "surrogate"),
    "reasons": ("reasons",),
    "shapley": ("shapley",),
    "calibration": ("calibrated",),
}
BUNDLES_HOLD = (
    "They hold rows of the table, their labels, and the model if it is trees or plain weights. "
    "Guard them as you guard the data."
)
# A report's own part names select too.
_SELECTORS = {
    **METHODS,
    "screening": ("screening",),
    "surrogate": METHODS["anova"],
    "calibrated": ("calibrated",),
}


def parts_of(methods: Sequence[str]) -> set[str]:
    """The parts of a report that the methods make."""
    methods = [methods] if isinstance(methods, str) else methods
    require_list("methods", methods, "names")
    methods = list(methods)
    if not methods:
        raise InputError(f"`methods` is empty. Choose from: {', '.join(METHODS)}.")
    for method in methods:
        require_choice("methods", method, list(_SELECTORS))
    return {part for method in methods for part in _SELECTORS[method]}


@dataclass(frozen=True)
class Options:
    """The flags of `xai-torch explain`."""

    model: str | None = None
    teacher: str | None = None
    trust: bool = False
    output: str | None = None
    task: str | None = None
    classes: Sequence[str] = ()
    cutoff: float | None = None
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    rules: str | None = None
    fixed: Sequence[str] = ()
    rows: Sequence[int | str] = ()
    id: str | None = None
    cohorts: Sequence[str] = ()
    embed_model: bool = False
    phrases: str | None = None
    target: str | None = None
    methods: Sequence[str] = ()
    max_order: int | None = None
    scale: str | None = None
    budget: int | None = None
    difficulty: str = "auto"
    check_labels: bool = True
    device: str = "cpu"
    seed: int = 0
    progress: bool | None = None
    reading: Reading = field(default_factory=Reading)

    def __post_init__(self) -> None:
        if self.model is not None and self.teacher is not None:
            raise InputError(
                "Pass --model to explain your own model or --teacher to train one, not both."
            )
        if self.model is None and (self.trust or self.output or self.classes):
            raise InputError("--trust, --output and --classes go with --model.")
        require_count("--seed", self.seed, 0, 2**32 - 1)
        if self.cutoff is not None:
            require_number("--cutoff", self.cutoff, "(0, 1)")
        if self.max_order is not None:
            require_count("--max-order", self.max_order, 1, 4)
        if self.budget is not None:
            require_count("--budget", self.budget, 1)
        if self.methods:
            parts_of(self.methods)
        if not self.explains_all and any(isinstance(row, str) for row in self.rows):
            raise InputError("--rows takes numbers of rows, from 0, or the one word `all`.")

    @property
    def explains_all(self) -> bool:
        return list(self.rows) == ["all"]

    @property
    def row_numbers(self) -> list[int]:
        return [row for row in self.rows if not isinstance(row, str)]

    @property
    def chosen_methods(self) -> list[str]:
        """Those of `METHODS` that run."""
        wanted = parts_of(self.methods or list(METHODS))
        return [method for method, parts in METHODS.items() if wanted.intersection(parts)]

    @property
    def teacher_kind(self) -> str | None:
        return None if self.model is not None else self.teacher or TEACHERS[0]


@dataclass(frozen=True)
class Opening:
    """The flags with which `serve` and `batch` open a bundle."""

    bundle: str
    model: str | None = None
    trust: bool = False
    output: str | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.model is None and (self.trust or self.output):
            raise InputError("--trust and --output go with --model.")


@dataclass(frozen=True)
class Serving:
    host: str = "127.0.0.1"
    port: int = 8000
    token_file: str | None = None
    max_rows: int = 1000
    max_bytes: int = 2**20
    cache_mb: int = 32
    window: int = 1000

    def __post_init__(self) -> None:
        require_count("--port", self.port, 0, 65_535)
        require_count("--max-rows", self.max_rows, 1)
        require_count("--max-bytes", self.max_bytes, 1)
        require_count("--cache-mb", self.cache_mb, 0)
        require_count("--window", self.window, 50, 100_000)


@dataclass(frozen=True)
class Batching:
    data: str
    out: str
    id: str | None = None
    keep: Sequence[str] = ()
    reasons: bool = False
    phrases: str | None = None
    fixed: Sequence[str] = ()
    recourse: bool = True
    chunk_rows: int | None = None
    restart: bool = False
    overwrite: bool = False
    progress: bool | None = None
    reading: Reading = field(default_factory=Reading)

    def __post_init__(self) -> None:
        require_count("--chunk-rows", 1 if self.chunk_rows is None else self.chunk_rows, 1)
        if not self.reasons and (self.phrases or self.fixed or not self.recourse):
            raise InputError("--phrases, --fixed and --recourse go with --reasons.")
        if Path(self.out).suffix.lower() not in (".csv", ".parquet", ".pq"):
            raise InputError(
                f"--out {self.out} must end in .csv or .parquet, which says its format."
            )
