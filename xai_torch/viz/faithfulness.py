"""The chart of deletion and insertion curves."""

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, PercentFormatter

from xai_torch.errors import InputError
from xai_torch.evaluation.result import Faithfulness
from xai_torch.viz.canvas import Chart, tick_text, wrapped
from xai_torch.viz.dots import LOWERS, RAISES
from xai_torch.viz.shapley import quantity_of
from xai_torch.wording import counted, number


def curves_chart(result: Faithfulness) -> Chart:
    """One row's curves, or the mean of several."""
    if not len(result):
        raise InputError("There is nothing to plot: the result has no rows.")
    batch = result[:]
    lines = [
        ("Deletion", batch.deletion, batch.deletion_area, LOWERS),
        ("Insertion", batch.insertion, batch.insertion_area, RAISES),
    ]

    def draw(axes: Axes) -> None:
        for name, curves, areas, colour in lines:
            label = f"{name}, area {number(float(areas.mean()))}"
            axes.plot(batch.shares, curves.mean(0).cpu().numpy(), color=colour, label=label)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(FuncFormatter(tick_text))
        axes.set_xlabel(f"{batch.players.noun.capitalize()}s deleted or inserted, highest first")
        axes.set_ylabel(wrapped(quantity_of(batch), 32))
        axes.legend(frameon=False)

    rows = f", the mean of {counted(len(batch), 'row')}" if len(batch) > 1 else ""
    return Chart(f"Deletion and insertion{rows}", draw)
