"""What a NIM writes to its Trainer's TensorBoard when training ends."""

from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from xai_torch.anova.shapes import Shape, shape_of
from xai_torch.rules.conditions import value_text
from xai_torch.wording import board_tag, board_text, term_name

if TYPE_CHECKING:
    from xai_torch.anova.nim import NIM

_TERMS = 30
_PIXELS = 256


def write_importance(nim: "NIM", writer: Any, step: int) -> None:
    for rank, (term, share) in enumerate(islice(nim.importance().items(), _TERMS)):
        writer.add_scalar(board_tag("importance", rank, term_name(term)), share, step)


def write_shapes(nim: "NIM", writer: Any, step: int) -> None:
    """A number as a curve over its percentiles, a category as text, and a pair as an image."""
    for rank, term in enumerate(
        islice((term for term in nim.importance() if len(term) <= 2), _TERMS)
    ):
        shape, tag = shape_of(nim, term), board_tag("shapes", rank, term_name(term))
        values, feature = shape.values[..., shape.outputs[0]], shape.features[0]
        if len(term) == 2:
            writer.add_image(tag, _pixels(shape), step)
        elif feature.levels is None:
            for percentile, value in enumerate(
                values[shape.quantile_nodes(0, np.linspace(0, 1, 101))]
            ):
                writer.add_scalar(f"{tag}_by_percentile", value, percentile)
        else:
            nodes = zip([*shape.knots[0].tolist(), np.nan], values, shape.mass[0], strict=True)
            lines = [
                f"{value:+.4g}  {value_text(feature, code)}" for code, value, mass in nodes if mass
            ]
            writer.add_text(tag, board_text(lines), step)


def _pixels(shape: Shape) -> Any:
    """`[3, height, width]`: red raises the output. The first feature's percentiles run up, the second's right."""
    rows, columns = (shape.quantile_nodes(axis, np.linspace(0, 1, _PIXELS)) for axis in (0, 1))
    values = shape.values[..., shape.outputs[0]][np.ix_(rows[::-1], columns)]
    values = values / (np.abs(values).max() or 1)
    return np.stack([1 + values.clip(max=0), 1 - np.abs(values), 1 - values.clip(min=0)])
