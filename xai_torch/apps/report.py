"""`Report`: the four methods' results on one model, and the files made of them."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from xai_torch.abductive.contrast import Contrast
from xai_torch.abductive.result import Reasons
from xai_torch.anova.screening import Screening
from xai_torch.apps.report_folder import (
    PAGE,
    REASONS,
    RUNS,
    move_in,
    require_report_folder,
    sealed_files,
)
from xai_torch.calibration.reliability import Reliability
from xai_torch.calibration.results import CalibratedExplanation
from xai_torch.data.layouts import row_positions
from xai_torch.errors import InputError, PositionError, printable, printable_lines
from xai_torch.io.tables.writer import csv_bytes
from xai_torch.shapley.interactions import Interactions
from xai_torch.shapley.result import Attribution, Comparison
from xai_torch.viz.findings import PART_NAMES, Findings, RowFindings, noun_of, overview
from xai_torch.wording import counted

if TYPE_CHECKING:
    from xai_torch.nim.module import NIM

_PRINTED_ROWS, _PRINTED_TIES = 10, 8


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `explain` returns. A part that was not made is None, and `skipped` says why.

    `report[i]` is one explained row; printing it gives its explanation in words. A notebook shows
    the report's page.

    Attributes:
        screening: Meta-ANOVA's terms.
        reasons, widened, contrast: The rows' sufficient reasons, those as ranges, and contrasts.
        shapley, comparison: Their Shapley values, and under rules how ordinary ones differ.
        interactions: For images and sequences, the signed interactions of each one's players.
        calibrated, reliability: Their calibrated weights, and how well the calibration holds.
        reason_table: A line for each row: its `id`, `decision`, `reason_1` to `reason_4`,
            `recourse`, the `basis` of the reasons, and any `caution`.
    """

    screening: Screening | None
    reasons: Reasons | None
    widened: Reasons | None
    contrast: Contrast | None
    shapley: Attribution | None
    comparison: Comparison | None
    calibrated: CalibratedExplanation | None
    reliability: Reliability | None
    _findings: Findings
    _explainers: Mapping[str, Any] = field(default_factory=dict)
    interactions: Interactions | None = None
    reason_table: pd.DataFrame | None = None

    @property
    def surrogate(self) -> "NIM | None":
        """The NIM that was fitted on the screened terms."""
        if self._findings.surrogate is None:
            return None
        from xai_torch.nim.module import as_nim  # Lightning takes seconds to import

        return as_nim(self._findings.surrogate)

    @property
    def skipped(self) -> dict[str, str]:
        """Why each part that was not made is missing."""
        return dict(self._findings.skipped)

    @property
    def ties(self) -> pd.DataFrame:
        """The relations between the data's columns, strongest first.

        Each `tie` has its `kind`, its `columns`, the share of the data's rows that are
        `exceptions`, and for each part the share of its masked inputs that break it.
        """
        found = self._findings.ties
        columns = ["tie", "kind", "columns", "exceptions", *found.broken]
        return pd.DataFrame(found.records(self._findings.schema), columns=columns)

    @property
    def proposed_players(self) -> dict[str, list[str]]:
        """Groups to pass as `players=`, if some columns cannot be told apart; else empty."""
        return {name: list(columns) for name, columns in self._findings.ties.players.items()}

    def __len__(self) -> int:
        return len(self._findings.rows)

    def __getitem__(self, index: int) -> RowFindings:
        if np.ndim(index):
            raise PositionError("For several rows, index a part, as in `report.shapley[rows]`.")
        rows = self._findings.rows
        position: int = index if isinstance(index, slice) else row_positions(index, len(rows))
        return rows[position]

    def __iter__(self) -> Iterator[RowFindings]:
        return iter(self._findings.rows)

    def __repr__(self) -> str:
        findings = self._findings
        facts = [f"  {heading}: {printable(fact)}" for heading, fact in findings.facts.items()]
        blocks = [[printable(findings.title), *facts], list(map(printable, overview(findings)))]
        blocks.append(list(map(printable, findings.ties.lines(_PRINTED_TIES))))
        noun = noun_of(findings.schema)
        for row in findings.rows[:_PRINTED_ROWS]:
            blocks.append([f"{noun.capitalize()} {printable(row.name)}", findings.described(row)])
        if len(self) > _PRINTED_ROWS:
            blocks.append([f"... and {counted(len(self) - _PRINTED_ROWS, f'more {noun}')}"])
        failed = [check for check in findings.checks if not check.passed]
        blocks.append([f"Caution: {printable(check.finding)}" for check in failed])
        blocks.append([f"{PART_NAMES[part]} left out: {why}" for part, why in self.skipped.items()])
        return printable_lines("\n\n".join("\n".join(block) for block in blocks if block))

    def _repr_html_(self) -> str:
        from xai_torch.viz.page import render_frame

        return render_frame(self._findings)

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """Write `report.html`, `reasons.csv`, `results.json` and `tensorboard/`.

        An earlier report there is replaced, and its files keep their permissions. Everything is
        written aside first, so a failure leaves it whole. Other files stay.

        Args:
            folder: Is made if need be.
            overwrite: Replace a file of those names that is no report's or was edited, instead of
                refusing.

        Returns:
            The page's path.
        """
        # The charts' libraries and TensorBoard are slow to import.
        from xai_torch.viz import board, page, record, rendering

        folder = require_report_folder(folder, overwrite)
        charts = rendering.ReportCharts(self._findings)
        files = sealed_files(page.render(self._findings, charts), record.to_json(self._findings))
        if self.reason_table is not None:
            files[REASONS] = csv_bytes(self.reason_table)
        try:
            (folder / RUNS).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as aside:
                board.write_board(self._findings, charts, Path(aside))
                for name, content in files.items():
                    Path(aside, name).write_bytes(content)
                # Again, as drawing takes a while.
                require_report_folder(folder, overwrite)
                move_in(Path(aside), folder, board.EVENT_SUFFIX)
        except OSError as error:
            raise InputError(f"Cannot write the report to {folder}: {error.strerror}.") from error
        return folder / PAGE
