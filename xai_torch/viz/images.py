"""One image on matplotlib's axes: as it is, under a heat map, or with most of it hidden."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.layouts import as_array
from xai_torch.errors import InputError
from xai_torch.viz.canvas import PICTURE_WIDTH, Chart

Numbers = NDArray[np.float64]
Flags = NDArray[np.bool_]
# No grey, so that it cannot be taken for a part of a grey image.
HIDDEN = "#c9d6e0"
MARKED = "#fff3c4"
_CHANNELS = (1, 3, 4)
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
# How far resampling or rounding may take a pixel out of its range.
_SLACK = 0.02
_MOST_PIXELS_A_SIDE = 320


class ImageView:
    """Draws an image whose `cells` are `[channels, height, width]`."""

    def __init__(self, cells: Numbers) -> None:
        self._pixels = displayed(cells.transpose(1, 2, 0))
        self._height = PICTURE_WIDTH * float(np.clip(cells.shape[1] / cells.shape[2], 0.6, 1))

    def chart(self, title: str, draw: Callable[[Axes], None], below: float = 0.0) -> Chart:
        """With so many inches `below` the picture."""
        return Chart(title, draw, self._height + 0.25 + below, picture=self._height)

    @staticmethod
    def plane(values: Numbers, ids: NDArray[np.int64]) -> Numbers:
        """`[height, width]` the sum of the `values` of the different players at each pixel."""
        ordered = np.sort(ids, 0)
        is_new = np.diff(ordered, axis=0, prepend=-1) > 0
        return np.asarray((values[ordered] * is_new).sum(0))

    def draw(self, axes: Axes, kept: Flags | None = None) -> None:
        """The image itself, or just the pixels that are `kept`."""
        pixels = self._pixels
        if kept is not None:
            pixels = np.where(kept[..., None], pixels, to_rgb(HIDDEN))
        _show(axes, pixels)

    def draw_faint(self, axes: Axes, marked: Flags | None = None) -> None:
        """In light greys, so that all colour belongs to what is drawn over it."""
        grey = self._pixels.mean(2, keepdims=True)
        grey = (grey - grey.min()) / (np.ptp(grey) or 1)
        pixels = np.repeat(0.4 + 0.6 * grey, 3, 2)
        if marked is not None:
            pixels[marked] *= to_rgb(MARKED)
        _show(axes, pixels)

    def draw_heat(self, axes: Axes, plane: Numbers, **colours: Any) -> Any:
        self.draw_faint(axes)
        return axes.imshow(plane, interpolation="none", **colours)

    def anchor(self, axes: Axes, region: Flags) -> tuple[float, float]:
        """A point in a region, as near its centre as its shape allows."""
        return central_point(region)


def central_point(region: Flags) -> tuple[float, float]:
    points = np.argwhere(region)
    centre = points.mean(0)
    if not region[tuple(centre.round().astype(int))]:
        centre = points[np.square(points - centre).sum(1).argmin()]
    return float(centre[1]), float(centre[0])


def draw_outline(axes: Axes, region: Flags, colour: str, width: float = 1.2) -> None:
    """Along the edges of the cells, where a contour would cut their corners."""
    padded = np.pad(region, 1)
    above = np.argwhere(padded[1:, 1:-1] != padded[:-1, 1:-1])[:, ::-1] - 0.5
    left = np.argwhere(padded[1:-1, 1:] != padded[1:-1, :-1])[:, ::-1] - 0.5
    edges = [*_runs(above, 0), *_runs(left, 1)]
    lines = LineCollection(edges, colors=colour, linewidths=width, capstyle="projecting")
    lines.set_clip_on(False)
    axes.add_collection(lines, autolim=False)


def _runs(starts: NDArray[np.floating], along: int) -> Numbers:
    """`[lines, 2, 2]` edges of length 1 joined into lines, which keeps a page small."""
    step = np.eye(2)[along]
    starts = starts[np.lexsort((starts[:, along], starts[:, 1 - along]))]
    is_first = np.ones(len(starts), bool)
    is_first[1:] = (np.diff(starts, axis=0) != step).any(1)
    return np.stack([starts[is_first], starts[np.roll(is_first, -1)] + step], 1)


def displayed(cells: Numbers, undoes_imagenet: bool = True) -> Numbers:
    """`[height, width, 3]` from 0 to 1, of `[height, width, channels]` as a model takes them."""
    cells = np.nan_to_num(cells)
    if cells.shape[2] in (3, 4):
        cells = cells[..., :3]
    else:
        cells = np.repeat(cells.mean(2, keepdims=True), 3, 2)
    is_grey = bool((cells == cells[..., :1]).all())
    if cells.min() >= -_SLACK and cells.max() <= 1 + _SLACK:
        return cells.clip(0, 1)
    # One stretch undoes any scaling that all channels share, but ImageNet's differs by channel.
    restored = cells * _IMAGENET_STD + _IMAGENET_MEAN
    fits = restored.min() >= -_SLACK and restored.max() <= 1 + _SLACK
    if undoes_imagenet and fits and not is_grey and np.abs(cells).max() > 1 + _SLACK:
        return np.asarray(restored.clip(0, 1))
    return np.asarray((cells - cells.min()) / (np.ptp(cells) or 1))


def _show(axes: Axes, pixels: Numbers) -> None:
    # Without interpolation an SVG holds the pixels themselves, and not a larger copy.
    axes.imshow(pixels, interpolation="none")
    axes.set_anchor("N")
    axes.set_xticks([])
    axes.set_yticks([])
    axes.spines[:].set_visible(False)


def is_picture(image: Any) -> bool:
    """Whether `image_chart` can draw this."""
    array = _channels_last(image)
    has_shape = array.ndim == 3 and array.shape[2] in _CHANNELS and array.size > 0
    return has_shape and array.dtype.kind in "fiub" and bool(np.isfinite(array).all())


def image_chart(image: Any) -> Chart:
    """A picture that is not itself what was explained, such as the one behind some concepts."""
    array = _channels_last(image)
    if not is_picture(image):
        shape = list(getattr(image, "shape", array.shape))
        raise InputError(
            "`image` is one picture of finite numbers: [height, width], with 1, 3 or 4 channels "
            f"before or after that. This has the shape {shape}."
        )
    stride = -(-max(array.shape[:2]) // _MOST_PIXELS_A_SIDE)
    pixels = displayed(array[::stride, ::stride].astype(np.float64), undoes_imagenet=False)
    return Chart("The image", lambda axes: _show(axes, pixels), 2.6)


def _channels_last(image: Any) -> NDArray[Any]:
    is_tensor = isinstance(image, Tensor)
    array = as_array("`image`", image.detach().cpu().double() if is_tensor else image)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 2:
        return array[..., None]
    may_be_first = array.ndim == 3 and len(array) in _CHANNELS
    if may_be_first and (is_tensor or array.shape[2] not in _CHANNELS):
        return array.transpose(1, 2, 0)
    return array
