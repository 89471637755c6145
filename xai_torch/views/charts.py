"""Which charts show which result."""

from typing import Any

from xai_torch.anova.result import TermContributions
from xai_torch.anova.screening import Screening
from xai_torch.calibration.result import CalibratedExplanation
from xai_torch.errors import InputError
from xai_torch.reasons.result import Reasons
from xai_torch.shapley.result import Attribution
from xai_torch.views import bars
from xai_torch.views.canvas import Chart
from xai_torch.views.findings import Findings, RowFindings

PLOTTED_ROWS = 50

_BAR_CHARTS: dict[type, Any] = {
    Screening: bars.screening_chart,
    TermContributions: bars.terms_chart,
    Reasons: bars.reasons_chart,
    Attribution: bars.shapley_chart,
    CalibratedExplanation: bars.calibrated_chart,
}


def charts_of(result: object) -> list[Chart]:
    if type(result) in _BAR_CHARTS:
        return [_BAR_CHARTS[type(result)](result)]
    if isinstance(result, RowFindings):
        parts = (result.reasons, result.shapley, result.calibrated)
        return [chart for part in parts if part is not None for chart in charts_of(part)]
    from xai_torch.anova.nim import NIM  # Only now, since it loads Lightning
    from xai_torch.views import surrogate

    if not isinstance(result, NIM):
        raise InputError(f"plot takes a method's result, a NIM or a Report, not a {type(result).__name__}.")
    return [surrogate.importance_chart(result), *surrogate.shape_charts(result, 3, 2)]


def overall_charts(findings: Findings) -> dict[str, list[Chart]]:
    """The charts of the whole model, under `importance`, `interactions`, `shapes` and `fidelity`."""
    charts = {}
    screening, nim = findings.screening, findings.surrogate
    if nim is not None:
        from xai_torch.views import surrogate

        charts["importance"] = [surrogate.importance_chart(nim)]
        charts["shapes"] = surrogate.shape_charts(nim, 6, 3)
        charts["fidelity"] = list(filter(None, [surrogate.fidelity_chart(nim)]))
    if screening is not None and (nim is None or any(len(term) > 1 for term in screening.terms)):
        charts["interactions"] = [bars.screening_chart(screening, 1 if nim is None else 2)]
    return charts
