"""The report as a TensorBoard run."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from xai_torch.anova.screening import strongest
from xai_torch.nim.result import write_importance
from xai_torch.viz.canvas import pixels_of
from xai_torch.viz.charts import PLOTTED_ROWS, charts_of, overall_charts
from xai_torch.viz.findings import PART_NAMES, Findings, overview
from xai_torch.wording import board_name, board_tag, board_text

EVENT_SUFFIX = ".xai_torch"
_TERMS = 30


def write_board(findings: Findings, folder: Path) -> None:
    with SummaryWriter(str(folder), filename_suffix=EVENT_SUFFIX) as writer:
        for tag, lines in _texts(findings).items():
            writer.add_text(tag, board_text(lines), 0)
        for tag, value in _scalars(findings).items():
            writer.add_scalar(tag, value, 0)
        if findings.surrogate is not None:
            write_importance(findings.surrogate.importance(), writer, 0)
            for step, loss in findings.surrogate._curve:
                writer.add_scalar("nim/loss", loss, step)
        groups = {f"overall_{name}": charts for name, charts in overall_charts(findings).items()}
        groups |= {
            _row_tag(i, row.name): charts_of(row)
            for i, row in enumerate(findings.rows[:PLOTTED_ROWS])
        }
        for group, charts in groups.items():
            for rank, chart in enumerate(charts):
                writer.add_image(
                    board_tag(group, rank, chart.title), pixels_of(chart), 0, dataformats="HWC"
                )


def _texts(findings: Findings) -> dict[str, list[str]]:
    texts = {
        "overall/summary": [
            findings.title,
            *(f"{k}: {v}" for k, v in findings.facts.items()),
            *overview(findings),
        ],
        "overall/checked": [
            f"{'Passed' if check.passed else 'Caution'}: {check.finding}"
            for check in findings.checks
        ],
        "overall/assumed": [
            *(f"Rule: {rule}" for rule in findings.rules),
            *(
                f"{part}: {sentence}"
                for part, sentences in findings.assumptions.items()
                for sentence in sentences
            ),
            *(f"{PART_NAMES[part]} left out: {why}" for part, why in findings.skipped.items()),
        ],
    }
    return texts | {
        f"{_row_tag(i, row.name)}/words": [str(row)] for i, row in enumerate(findings.rows)
    }


def _scalars(findings: Findings) -> dict[str, float]:
    scalars: dict[str, float] = {}
    if findings.screening is not None:
        lines = strongest(findings.screening, _TERMS)
        scalars |= {
            board_tag("screening", rank, name): score for rank, (name, score, _) in enumerate(lines)
        }
    if (nim := findings.surrogate) is not None:
        measured = {
            "surrogate/fidelity": nim.fidelity,
            "surrogate/shuffled_fidelity": nim.shuffled_fidelity,
        }
        scalars |= {tag: value for tag, value in measured.items() if value is not None}
    for name in ("error_before", "error_after", "coverage"):
        if (value := getattr(findings.reliability, name, None)) is not None:
            scalars[f"calibration/{name}"] = value
    return scalars


def _row_tag(position: int, name: object) -> str:
    return f"rows_{position:02d}_{board_name(f'row {name}')}"
