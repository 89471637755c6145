"""`Report`: the four methods' results on one model, and the files made of them."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xai_torch.anova.screening import Screening
from xai_torch.apps.destination import require_destination
from xai_torch.calibration.reliability import Reliability
from xai_torch.calibration.result import CalibratedExplanation
from xai_torch.errors import InputError
from xai_torch.reasons.contrast import Contrast
from xai_torch.reasons.result import Reasons
from xai_torch.shapley.comparison import Comparison
from xai_torch.shapley.result import Attribution
from xai_torch.views.findings import PART_NAMES, Findings, RowFindings, overview
from xai_torch.wording import counted

if TYPE_CHECKING:
    from xai_torch.anova.nim import NIM

_PRINTED_ROWS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `explain` returns. A part that was not made is None, and `skipped` says why.

    `report[i]` is one explained row; printing it gives its explanation in words.
    """

    screening: Screening | None
    surrogate: "NIM | None"
    reasons: Reasons | None
    widened: Reasons | None
    contrast: Contrast | None
    shapley: Attribution | None
    comparison: Comparison | None
    calibrated: CalibratedExplanation | None
    reliability: Reliability | None
    _findings: Findings
    _explainers: Mapping[str, Any] = field(default_factory=dict)

    @property
    def skipped(self) -> dict[str, str]:
        return dict(self._findings.skipped)

    def __len__(self) -> int:
        return len(self._findings.rows)

    def __getitem__(self, index: int) -> RowFindings:
        return self._findings.rows[index]

    def __iter__(self) -> Iterator[RowFindings]:
        return iter(self._findings.rows)

    def __repr__(self) -> str:
        findings = self._findings
        blocks = [
            [findings.title, *(f"  {heading}: {fact}" for heading, fact in findings.facts.items())],
            overview(findings),
            *([f"Row {row.name}", str(row)] for row in findings.rows[:_PRINTED_ROWS]),
            [f"... and {counted(len(self) - _PRINTED_ROWS, 'more row')}"] * (len(self) > _PRINTED_ROWS),
            [f"Caution: {check.finding}" for check in findings.checks if not check.passed],
            [f"{PART_NAMES[part]} left out: {why}" for part, why in findings.skipped.items()],
        ]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write `report.html`, `results.json` and `tensorboard/`, and return the page's path.

        Everything is written aside first, so a failure leaves an earlier report whole. Other files stay.
        """
        from xai_torch.views import board, page, record  # matplotlib and TensorBoard are slow to import

        folder = require_destination(folder)
        texts = {"results.json": record.to_json(self._findings), "report.html": page.render(self._findings)}
        runs = folder / "tensorboard"
        try:
            runs.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as aside:
                board.write_board(self._findings, Path(aside))
                moves = {path: runs / path.name for path in Path(aside).iterdir()}
                for name, text in texts.items():
                    Path(aside, name).write_text(text, encoding="utf-8")
                    moves[Path(aside, name)] = folder / name
                outdated = set(runs.glob(f"events.*{board.EVENT_SUFFIX}")) - set(moves.values())
                for source, target in moves.items():
                    source.replace(target)
                for path in outdated:
                    path.unlink()
        except OSError as error:
            raise InputError(f"Cannot write the report to {folder}: {error.strerror}.") from error
        return folder / "report.html"
