"""Charts of a NIM: its terms by importance, their shapes, and its fidelity."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from matplotlib.axes import Axes

from xai_torch.data.terms import NamedTerm
from xai_torch.nim.module import NIM
from xai_torch.viz.bars import OVERALL_BARS, bar_chart
from xai_torch.viz.canvas import INK, NEUTRAL, Chart
from xai_torch.viz.shapes import charts_of_shape, label_axes
from xai_torch.wording import term_name

_POINTS = 1000
# The parts of a pure interaction hold only training noise, which a plot would blow up to full size.
_LEAST_SHARE = 1e-3


def importance_chart(nim: NIM) -> Chart:
    shares = dict(islice(nim.importance().items(), OVERALL_BARS))
    names, label = [term_name(term) for term in shares], "Share of the model's variance"
    return bar_chart(
        f"Terms of {nim._target.name}", label, names, list(shares.values()), percent=True
    )


def leading_terms(nim: NIM, counts: Sequence[int]) -> list[NamedTerm]:
    """The most important terms of each order, as many as `counts` says."""
    terms = [term for term, share in nim.importance().items() if share >= _LEAST_SHARE]
    terms = list(filter(nim._has_shape, terms))
    return [
        t
        for order, most in enumerate(counts, 1)
        for t in [t for t in terms if len(t) == order][:most]
    ]


def shape_charts(
    nim: NIM, terms: Sequence[NamedTerm], smooth: float = 0.0, target: Any = None
) -> list[Chart]:
    shares = nim.importance()
    shapes = {
        f"{term_name(t)} ({shares[t]:.1%})": nim._shape(t, target).smoothed(smooth) for t in terms
    }
    return [chart for title, shape in shapes.items() for chart in charts_of_shape(shape, title)]


def fidelity_chart(nim: NIM) -> Chart | None:
    if nim._distillation is None or nim.fidelity is None:
        return None
    held_out = nim._distillation.held_out.to(nim.centre.device)
    outputs = nim._predict(held_out.rows[:_POINTS]), held_out.labels
    copied, actual = (output.cpu().numpy().ravel()[:_POINTS] for output in outputs)

    def draw(axes: Axes) -> None:
        axes.scatter(actual, copied, s=9, color=NEUTRAL, alpha=0.5, linewidths=0, rasterized=True)
        ends = [actual.min(), actual.max()]
        axes.plot(ends, ends, color=INK, linewidth=0.8)
        label_axes(axes, f"Model: {nim._target.name}", "Glass-box copy")

    return Chart(f"Copy against model on held-out rows, R² {nim.fidelity:.3f}", draw)
