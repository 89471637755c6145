"""Charts that are pictures: an explained image, and a heat map of pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.errors import InputError
from xai_torch.viz.canvas import RAISES, Chart, wrapped

_HEAT = LinearSegmentedColormap.from_list("heat", ["#fbf7f2", RAISES, "#5c1f0a"]).with_extremes(
    bad="#e4e8ec"
)
# Without a floor, an additive model's rounding error would fill the colour scale.
_LEAST_HEAT = 0.01


def image_chart(image: Any) -> Chart:
    pixels = _pixels(image)

    def draw(axes: Axes) -> None:
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)
        axes.set_axis_off()

    return Chart("The image", draw, 2.6)


def pair_map(title: str, names: Sequence[str], shares: NDArray[np.float64]) -> Chart:
    """`shares` is `[features, features]`. Cells with NaN are grey."""
    labels = [wrapped(name, 18, 1) for name in names]

    def draw(axes: Axes) -> None:
        cells = axes.imshow(shares, cmap=_HEAT, vmin=0, vmax=np.nanmax(shares, initial=_LEAST_HEAT))
        axes.set_xticks(
            range(len(labels)), labels, fontsize=8, rotation=60, ha="right", rotation_mode="anchor"
        )
        axes.set_yticks(range(len(labels)), labels, fontsize=8)
        axes.spines[:].set_visible(False)
        scale = axes.figure.colorbar(cells, ax=axes, shrink=0.7, format=PercentFormatter(1))
        scale.set_label("Share of the model's variance", fontsize=8.5)
        scale.outline.set_visible(False)

    return Chart(title, draw, 3.5)


def _pixels(image: Any) -> NDArray[np.float64]:
    """`[height, width]` or `[height, width, colours]`, from 0 to 1."""
    array = (
        image.detach().cpu().double().numpy() if isinstance(image, Tensor) else np.asarray(image)
    )
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if (
        array.ndim == 3
        and len(array) in (1, 3, 4)
        and (isinstance(image, Tensor) or array.shape[2] not in (1, 3, 4))
    ):
        array = array.transpose(1, 2, 0)
    is_picture = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if not (is_picture and array.size and array.dtype.kind in "fiub" and np.isfinite(array).all()):
        raise InputError(
            "`image` is one picture of finite numbers: [height, width], with 1, 3 or 4 channels before or after that. "
            f"This has the shape {list(array.shape)}."
        )
    pixels = array.astype(np.float64)
    # Images are often standardised for the encoder.
    return (
        pixels
        if 0 <= pixels.min() <= pixels.max() <= 1
        else (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    )
