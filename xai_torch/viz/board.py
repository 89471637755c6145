"""The report as a TensorBoard run."""

from itertools import chain
from pathlib import Path

from xai_torch.anova.screening import strongest
from xai_torch.calibration.results import largest_weights
from xai_torch.nim.result import write_importance
from xai_torch.shapley.result import contributions
from xai_torch.viz.figures import Figure, bars
from xai_torch.viz.findings import PART_NAMES, Findings, RowFindings, overview
from xai_torch.viz.rendering import DRAWN_PAIRS, ReportCharts
from xai_torch.wording import board_name, board_tag, board_text

EVENT_SUFFIX = ".xai_torch"
_TERMS, _SHAPES, _BARS = 30, 6, 8
_DRAWN_ROWS, _WORDED_ROWS = 10, 200


def write_board(findings: Findings, charts: ReportCharts, folder: Path) -> None:
    from torch.utils.tensorboard import SummaryWriter  # A training run brings its own writer

    with SummaryWriter(str(folder), filename_suffix=EVENT_SUFFIX) as writer:
        for tag, lines in _texts(findings).items():
            writer.add_text(tag, board_text(lines), 0)
        for tag, value in _scalars(findings).items():
            writer.add_scalar(tag, value, 0)
        if findings.surrogate is not None:
            write_importance(findings.surrogate.importance(), writer, 0)
            for step, loss in findings.surrogate._curve:
                writer.add_scalar("nim/loss", loss, step)
        groups = {f"overall_{name}": members for name, members in charts.overall.items()}
        shapes = [drawn.shape for drawn in charts.features.values()][:_SHAPES]
        shapes += list(charts.pairs.values())[:DRAWN_PAIRS]
        groups["overall_shapes"] = list(filter(None, shapes))
        for i, (row, pictures) in enumerate(zip(findings.rows, charts.rows, strict=False)):
            drawn = list(chain.from_iterable(pictures.values()))
            is_plain = i < _DRAWN_ROWS and "shapley" not in pictures
            groups[_row_tag(i, row.name)] = drawn + (_row_bars(row) if is_plain else [])
        for group, members in groups.items():
            for rank, chart in enumerate(members):
                tag = board_tag(group, rank, chart.title)
                writer.add_image(tag, charts.pixels(chart), 0, dataformats="HWC")


def _row_bars(row: RowFindings) -> list[Figure]:
    """What the page shows of a row as tables."""
    found = []
    if row.shapley is not None:
        names, values, _ = zip(*contributions(row.shapley, _BARS), strict=True)
        label = f"Change in {row.shapley.quantity.format(row.shapley.target)}"
        found.append(bars("Shapley values", label, names, values))
    if row.calibrated is not None:
        names, values, _, _ = zip(*largest_weights(row.calibrated, _BARS), strict=True)
        label = f"Weight in {row.calibrated.quantity.format(row.calibrated.target)}"
        found.append(bars("Calibrated weights", label, names, values))
    return found


def _texts(findings: Findings) -> dict[str, list[str]]:
    facts = [f"{heading}: {fact}" for heading, fact in findings.facts.items()]
    assumed = [f"Rule: {rule}" for rule in findings.rules]
    for part, sentences in findings.assumptions.items():
        assumed += [f"{part}: {sentence}" for sentence in sentences]
    assumed += [f"{PART_NAMES[part]} left out: {why}" for part, why in findings.skipped.items()]
    texts = {
        "overall/summary": [findings.title, *facts, *overview(findings)],
        "overall/checked": [
            f"{'Passed' if check.passed else 'Failed'}: {check.finding}"
            for check in findings.checks
        ],
        "overall/assumed": assumed,
    }
    if findings.ties.lines():
        texts["overall/ties"] = findings.ties.lines()
    rows = enumerate(findings.rows[:_WORDED_ROWS])
    return texts | {f"{_row_tag(i, row.name)}/words": [findings.described(row)] for i, row in rows}


def _scalars(findings: Findings) -> dict[str, float]:
    scalars: dict[str, float] = {}
    # A term has one number: with a surrogate, that under `importance`.
    if findings.screening is not None and findings.surrogate is None:
        lines = strongest(findings.screening, _TERMS)
        scalars |= {
            board_tag("screening", rank, name): score for rank, (name, score, _) in enumerate(lines)
        }
    measured = {
        f"surrogate/{name}": getattr(findings.surrogate, name, None)
        for name in ("fidelity", "shuffled_fidelity")
    }
    for name in ("error_before", "error_after", "coverage"):
        measured[f"calibration/{name}"] = getattr(findings.reliability, name, None)
    return scalars | {tag: value for tag, value in measured.items() if value is not None}


def _row_tag(position: int, name: object) -> str:
    return f"rows_{position:02d}_{board_name(f'row {name}')}"
