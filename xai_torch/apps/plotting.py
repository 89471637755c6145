"""`plot`: any result as a figure."""

from matplotlib.figure import Figure

from xai_torch.apps.report import Report
from xai_torch.errors import InputError
from xai_torch.views.canvas import figure_of
from xai_torch.views.charts import charts_of


def plot(result: object) -> Figure:
    """A figure of a method's result, a NIM, a `Report` or one of its rows.

    One row gives its own explanation, and several give each feature's mean size.
    """
    parts = [result]
    if isinstance(result, Report):
        parts = [result.screening, result.surrogate, result.reasons, result.shapley, result.calibrated]
        parts = [part for part in parts if part is not None]
    if not (charts := [chart for part in parts for chart in charts_of(part)]):
        raise InputError("There is nothing to plot: no method explained this.")
    return figure_of(charts)
