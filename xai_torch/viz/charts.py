"""Which charts show which result."""

from collections.abc import Sequence
from typing import Any

from xai_torch.abductive.contrast import Contrast
from xai_torch.abductive.result import Enumeration, Reasons
from xai_torch.anova.corpus_results import CorpusScreening, WordSurrogate
from xai_torch.anova.screening import Screening, WordScreening
from xai_torch.calibration.alternatives import Alternatives
from xai_torch.calibration.reliability import Reliability
from xai_torch.calibration.result import CalibratedExplanation
from xai_torch.data.terms import named, positions_of
from xai_torch.errors import InputError, listing
from xai_torch.nim.result import TermContributions
from xai_torch.shapley.comparison import Comparison
from xai_torch.shapley.result import Attribution
from xai_torch.viz import bars, calibration, reasons, shapley, text
from xai_torch.viz.canvas import Chart
from xai_torch.viz.findings import Findings, RowFindings
from xai_torch.wording import term_name

PLOTTED_ROWS = 50
PLOTTED_TERMS = 60

_CHARTS: dict[type, Any] = {
    Screening: bars.screening_chart,
    WordScreening: text.pairs_chart,
    WordSurrogate: text.surrogate_chart,
    TermContributions: bars.terms_chart,
    Reasons: reasons.reasons_chart,
    Contrast: reasons.contrast_chart,
    Enumeration: reasons.enumeration_chart,
    Attribution: shapley.bars,
    Comparison: shapley.side_by_side,
    CalibratedExplanation: calibration.weights,
    Alternatives: calibration.alternatives,
    Reliability: calibration.reliability,
}


def charts_of(result: object) -> list[Chart]:
    if type(result) in _CHARTS:
        return [_CHARTS[type(result)](result)]
    if isinstance(result, CorpusScreening):
        return text.corpus_charts(result)
    if isinstance(result, RowFindings):
        parts = (
            result.widened or result.reasons,
            result.contrast,
            result.shapley,
            result.comparison,
            result.calibrated,
        )
        return [chart for part in parts if part is not None for chart in charts_of(part)]
    return nim_charts(result, None, 0.0, None)


def nim_charts(
    nim: object, terms: Sequence[Sequence[str]] | None, smooth: float, target: Any
) -> list[Chart]:
    from xai_torch.nim.module import NIM  # Only now, since it loads Lightning
    from xai_torch.viz import surrogate

    if not isinstance(nim, NIM):
        raise InputError(
            f"plot takes a method's result, a NIM or a Report, not a {type(nim).__name__}."
            if terms is None and not smooth and target is None
            else "`terms`, `smooth` and `target` are for a NIM, such as `report.surrogate`."
        )
    if terms is None:
        leaders = surrogate.leading_terms(nim, (3, 2, 1, 1))
        return [
            surrogate.importance_chart(nim),
            *surrogate.shape_charts(nim, leaders, smooth, target),
        ]
    chosen = [named(term, nim.players.names) for term in positions_of(terms, nim.players.names)]
    if absent := [term_name(term) for term in chosen if term not in nim.terms]:
        raise InputError(
            f"This NIM has no term {listing(absent)}. Its terms: {listing(map(term_name, nim.terms))}."
        )
    if len(chosen) > PLOTTED_TERMS:
        raise InputError(f"A figure holds up to {PLOTTED_TERMS} terms, not {len(chosen)}.")
    return surrogate.shape_charts(nim, chosen, smooth, target)


def overall_charts(findings: Findings) -> dict[str, list[Chart]]:
    """The charts of the whole model, under `importance`, `interactions`, `shapes`, `fidelity` and `reliability`.

    Of one text, they are `text` and `interactions`.
    """
    charts = {}
    screening, nim = findings.screening, findings.surrogate
    if findings.words is not None and screening is not None:
        return {
            "text": [text.highlight_chart(findings)],
            "interactions": [text.pairs_chart(screening)],
        }
    if nim is not None:
        from xai_torch.viz import surrogate

        charts["importance"] = [surrogate.importance_chart(nim)]
        charts["shapes"] = surrogate.shape_charts(nim, surrogate.leading_terms(nim, (6, 3, 1, 1)))
        charts["fidelity"] = list(filter(None, [surrogate.fidelity_chart(nim)]))
    if screening is not None and (nim is None or any(len(term) > 1 for term in screening.terms)):
        charts["interactions"] = [bars.screening_chart(screening, 1 if nim is None else 2)]
    if findings.reliability is not None:
        charts["reliability"] = [calibration.reliability(findings.reliability)]
    return charts
