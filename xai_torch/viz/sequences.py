"""One sequence on matplotlib's axes: a lane for each channel, with time running to the right."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from xai_torch.viz.canvas import Chart, wrapped
from xai_torch.viz.dots import INK
from xai_torch.viz.images import HIDDEN, MARKED, Flags, Numbers, central_point

# More lines than this would be too flat to read.
_MOST_LINES = 16
_MOST_DOTS = 60
_LANE_FILL = 0.76
_TICK_CHARACTERS = 36


class SequenceView:
    """Draws a sequence whose `cells` are `[channels, time]`. Each line has a scale of its own."""

    def __init__(
        self, cells: Numbers, channels: Sequence[str] | None, steps: Sequence[str] | None
    ) -> None:
        self._channels = channels or [f"channel {j}" for j in range(len(cells))]
        self._steps = steps
        self._shape = cells.shape
        self._has_lines = len(cells) <= _MOST_LINES
        low, high = np.fmin.reduce(cells, 1)[:, None], np.fmax.reduce(cells, 1)[:, None]
        shares = (cells - (low + high) / 2) / np.where(high > low, high - low, 1)
        # The first lane is at the top, so heights run downwards.
        self._heights = np.arange(len(cells))[:, None] - _LANE_FILL * shares
        self._shares = shares

    def chart(self, title: str, draw: Callable[[Axes], None], below: float = 0.0) -> Chart:
        """With so many inches `below` the time axis."""
        return Chart(title, draw, float(np.clip(1.3 + 0.36 * self._shape[0], 2.3, 4.6)) + below)

    @staticmethod
    def plane(values: Numbers, ids: NDArray[np.int64]) -> Numbers:
        """`[channels, time]` the value of each element's player."""
        return values[ids]

    def draw(self, axes: Axes, kept: Flags | None = None) -> None:
        """The series themselves, or just the values that are `kept`."""
        kept = np.ones(self._shape, bool) if kept is None else kept
        self._draw_cells(axes, kept, cmap=ListedColormap([HIDDEN, "white"]), vmin=0, vmax=1)
        if not self._has_lines:
            self._draw_cells(axes, np.where(kept, self._shares, np.nan), cmap="Greys")
            return
        axes.plot(self._heights.T, color="#9fb1bf", linewidth=0.7)
        # A step between two hidden ones has no line, so it needs a dot.
        marker = "." if self._shape[1] <= _MOST_DOTS or not kept.all() else ""
        heights = np.where(kept, self._heights, np.nan)
        axes.plot(heights.T, color=INK, linewidth=1.1, marker=marker, markersize=2.5)

    def draw_faint(self, axes: Axes, marked: Flags) -> None:
        self._draw_cells(axes, marked, cmap=ListedColormap(["white", MARKED]), vmin=0, vmax=1)
        if self._has_lines:
            axes.plot(self._heights.T, color="#8b949e", linewidth=0.9)
        else:
            self._draw_cells(axes, self._shares, cmap="Greys", alpha=0.3)

    def draw_heat(self, axes: Axes, plane: Numbers, **colours: Any) -> Any:
        cells = self._draw_cells(axes, plane, **colours)
        if self._has_lines:
            axes.plot(self._heights.T, color=INK, linewidth=1)
        return cells

    def anchor(self, axes: Axes, region: Flags) -> tuple[float, float]:
        """A point in a region. That of whole steps is on their top edge, with room above it."""
        x, y = central_point(region)
        if not region.any(1).all():
            return x, y
        lanes = self._shape[0]
        axes.set_ylim(lanes - 0.5, -0.5 - 0.45 * lanes)
        return x, -0.5

    def _draw_cells(self, axes: Axes, plane: NDArray[Any], **colours: Any) -> Any:
        lanes, count = self._shape
        cells = axes.imshow(plane, interpolation="none", aspect="auto", **colours)
        if self._has_lines:
            axes.hlines(np.arange(lanes + 1) - 0.5, -0.5, count - 0.5, "#b9c2cb", linewidth=0.5)
        shown = range(0, lanes, -(-lanes // _MOST_LINES))
        axes.set_yticks(shown, [wrapped(self._channels[j], 14, 2) for j in shown], fontsize=8.5)
        axes.tick_params(axis="y", length=0)
        axes.spines[["left", "top", "right"]].set_visible(False)
        axes.set(xlim=(-0.5, count - 0.5), ylim=(lanes - 0.5, -0.5))
        if self._steps is None:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.set_xlabel("Step")
            return cells
        labels = {step: wrapped(name, 11, 5) for step, name in enumerate(self._steps) if name}
        lines = "\n".join(labels.values()).split("\n")
        room = max(2, _TICK_CHARACTERS // (max(map(len, lines)) + 2))
        # From the end, as the last step is the one that a forecast starts from.
        ticks = list(labels)[:: -max(1, math.ceil(len(labels) / room))][::-1]
        axes.set_xticks(ticks, [labels[step] for step in ticks], fontsize=8.5)
        return cells
