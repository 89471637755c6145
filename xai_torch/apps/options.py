"""Choices that `explain` and the command line share. Nothing heavy is imported, so `--help` is instant."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xai_torch.errors import InputError, require_choice, require_count
from xai_torch.tables.files.options import Reading

TEACHERS = ("boosted", "forest", "tree", "mlp")
METHODS = {
    "anova": ("screening", "surrogate"),
    "reasons": ("reasons",),
    "shapley": ("shapley",),
    "calibration": ("calibrated",),
}
# A report's own part names select too.
_SELECTORS = {**METHODS, "screening": ("screening",), "surrogate": METHODS["anova"], "calibrated": ("calibrated",)}


def parts_of(methods: Sequence[str]) -> set[str]:
    """The parts of a report that the methods make."""
    methods = [methods] if isinstance(methods, str) else methods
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
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    rules: str | None = None
    fixed: Sequence[str] = ()
    rows: Sequence[int] = ()
    target: str | None = None
    methods: Sequence[str] = ()
    max_order: int = 2
    device: str = "cpu"
    seed: int = 0
    progress: bool | None = None
    reading: Reading = field(default_factory=Reading)

    def __post_init__(self) -> None:
        if self.model is not None and self.teacher is not None:
            raise InputError("Pass --model to explain your own model or --teacher to train one, not both.")
        if self.model is None and (self.trust or self.output or self.classes):
            raise InputError("--trust, --output and --classes go with --model.")
        require_count("--seed", self.seed, 0, 2**32 - 1)
        require_count("--max-order", self.max_order, 1, 4)
        if self.methods:
            parts_of(self.methods)

    @property
    def teacher_kind(self) -> str | None:
        return None if self.model is not None else self.teacher or TEACHERS[0]
