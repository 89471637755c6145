"""`baseline=`: one fixed value for each absent element."""

from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.data.frames import is_named
from xai_torch.data.infinities import finite_only
from xai_torch.data.layouts import Encoded, Table, TensorLayout, as_array, tensor_parts
from xai_torch.data.schema import Schema
from xai_torch.distributions.base import Background, Distribution, Unconditional
from xai_torch.errors import InputError, ModelError, require_choice
from xai_torch.models.box import BlackBox, encode, encode_data
from xai_torch.models.cuts import LayerSchema

# The blur's standard deviation, as a share of an axis, and at least one element.
_BLUR_SHARE = 0.05


class Baseline(Distribution):
    """Absent players take their values from one encoded row `[d]`."""

    is_conditional = False
    is_constant = True

    def __init__(self, row: Tensor, description: str) -> None:
        self.row = row
        self._description = description

    @property
    def description(self) -> str:
        return self._description

    def values(self, rows: Tensor) -> Tensor:
        """`[n, d]` the baseline of each row."""
        return self.row.expand_as(rows)

    def sample(self, x: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
        return self.values(x.flatten(1)).reshape(x.shape)

    def background(
        self, schema: Schema, count: int, random: np.random.Generator, device: torch.device
    ) -> Background:
        return self.row.expand(count, -1)


class Blur(Baseline):
    """Absent players take their values from a blurred copy of the same input."""

    is_conditional = True

    def __init__(self, schema: Schema) -> None:
        self._shape = shape = schema.shape
        if schema.axes is None or not schema.is_float_tensor:
            raise InputError(
                'baseline="blur" is for float tensors of images or sequences. For any other input '
                'use "mean", or give the values.'
            )
        if len(shape) == 2 and shape[0] < shape[1] and schema.time_axis is None:
            raise InputError(
                f'baseline="blur" cannot tell which axes of the shape {list(shape)} to blur. Give '
                "a sequence as [n, time, channels] and an image as [n, channels, height, width], "
                "or blur it in an xt.Distribution of your own."
            )
        found = schema.axes
        assert found is not None
        self._axes = found.extent
        axes = " and ".join(str(axis + 1) for axis in self._axes)
        word = "axis" if len(self._axes) == 1 else "axes"
        self._description = f"the values of the same input, blurred along {word} {axes}"

    def values(self, rows: Tensor) -> Tensor:
        inputs = rows.reshape(len(rows), *self._shape)
        for axis in self._axes:
            size = self._shape[axis]
            places = torch.arange(size, dtype=rows.dtype, device=rows.device)
            distances = (places[:, None] - places) / max(1.0, _BLUR_SHARE * size)
            # Each column sums to 1, so the edges keep their brightness.
            weights = (-distances.square() / 2).softmax(0)
            inputs = (inputs.movedim(axis + 1, -1) @ weights).movedim(-1, axis + 1)
        return inputs.reshape(rows.shape)

    def background(
        self, schema: Schema, count: int, random: np.random.Generator, device: torch.device
    ) -> Background:
        return partial(self._repeated, count)

    def _repeated(self, count: int, rows: Tensor, present: Tensor) -> Tensor:
        return self.values(rows)[:, None].expand(-1, count, -1)


class _OfUnits(Distribution):
    """The user's distribution sees a layer's activations alone, without what bypasses it."""

    def __init__(self, inner: Distribution, units: Schema) -> None:
        self._inner, self._units = inner, units
        self.is_conditional, self.is_constant = inner.is_conditional, inner.is_constant

    @property
    def description(self) -> str:
        return self._inner.description

    def sample(self, x: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
        width, shape = len(self._units.features), (len(x), *self._units.shape)
        cells, present = (part[:, 0, :width].reshape(shape) for part in (x, mask))
        drawn = torch.as_tensor(self._inner.sample(cells, present, generator)).to(x)
        return torch.cat([drawn.reshape(len(x), 1, -1), x[..., width:]], 2)


def chosen_distribution(
    given: Any, baseline: Any, box: BlackBox, data: Table | None, role: str = "data"
) -> Distribution | None:
    """The user's own `Distribution` or their baseline. None if they chose neither.

    Args:
        given: What they passed as `distribution`.
        data: What `"mean"` is the mean of. Rows that are encoded already go in an `Encoded`.
        role: What a note calls them.
    """
    if isinstance(given, type) and issubclass(given, Distribution):
        raise InputError(f"Pass an instance of the distribution, as in `{given.__name__}()`.")
    if box.schema.is_bag and baseline is not None:
        # Each row gets its own, which has no entries.
        if not (isinstance(baseline, Real) and baseline == 0):
            box.schema.require_no_bag("`baseline`")
        baseline = None
    if not isinstance(given, Distribution):
        return None if baseline is None else _baseline_of(baseline, box, data, role)
    if baseline is not None:
        raise InputError("`baseline` and a distribution both say what is absent. Pass only one.")
    schema = box.schema
    is_users = not isinstance(given, Baseline | Unconditional | _OfUnits)
    if isinstance(schema, LayerSchema) and schema.bypass and is_users:
        return _OfUnits(given, schema.units)
    return given


def _baseline_of(baseline: Any, box: BlackBox, data: Table | None, role: str) -> Baseline:
    if isinstance(baseline, str):
        require_choice("baseline", baseline, ("mean", "blur"))
        if baseline == "blur":
            return Blur(box.schema)
        if data is None:
            raise InputError('baseline="mean" needs `data`.')
        has_levels = any(one.is_discrete for one in box.schema.features)
        rest = ", or a category its most frequent level" if has_levels else ""
        return Baseline(
            mean_row(box.schema, encode_data(box, data)), f"their mean in the {role}{rest}"
        )
    try:
        rows = _encoded(baseline, box)
    except InputError as error:
        raise InputError(f"`baseline` cannot be used. {error}") from error
    if len(rows) != 1:
        raise InputError(f"`baseline` is one input, not {len(rows):,}.")
    for feature, code in zip(box.schema.features, rows[0].tolist(), strict=True):
        is_unknown = feature.levels and feature.is_unknown(np.array(code))
        # An encoded baseline is no user's spelling.
        if is_unknown and not isinstance(baseline, Encoded):
            raise InputError(
                f"`baseline` has the value {feature.decode(code)!r} for {feature.name!r}, which "
                f"is unknown to the model. Known values: {feature.level_listing()}."
            )
    is_number = isinstance(baseline, Real)
    return Baseline(rows[0], f"the value {baseline:g}" if is_number else "the baseline's values")


def _encoded(baseline: Any, box: BlackBox) -> Tensor:
    """At a hidden layer it is activations if it fits them, and else an input of the model."""
    schema = box.schema
    if not isinstance(schema, LayerSchema) or isinstance(baseline, Encoded):
        return encode(box, _as_table(baseline, schema))
    try:
        units = schema.units.encode(_as_table(baseline, schema.units))
    except InputError as error:
        try:
            return encode(box, baseline)
        except (InputError, ModelError):
            raise InputError(f"{error} Nor is it a batch of one input of the model.") from None
    return torch.nn.functional.pad(units, (0, schema.bypass)).to(box.device)


def _as_table(baseline: Any, schema: Schema) -> Table:
    """A table of one row, with the user's own values and not their codes."""
    if isinstance(baseline, Encoded):
        return baseline
    if not isinstance(baseline, Tensor | np.ndarray) and tensor_parts(baseline) is not None:
        return _one_of_each(baseline, schema)
    if isinstance(baseline, Mapping | pd.Series):
        return pd.DataFrame([dict(baseline)])
    if is_named(baseline) or isinstance(baseline, Encoded):
        return baseline
    texts = [one.name for one in schema.columns if one.levels and one.level_numbers is None]
    cells = as_array(
        "`baseline`", baseline.detach().cpu().double() if isinstance(baseline, Tensor) else baseline
    )
    if texts or cells.dtype.kind not in "fiub":
        raise InputError(
            f"{f'Column {texts[0]!r} holds text' if texts else 'It is not numbers'}. "
            'Pass a table of one row, or "mean".'
        )
    return _broadcast(torch.from_numpy(cells.astype(np.float64)), schema.input_shape)


def _one_of_each(baseline: Any, schema: Schema) -> Table:
    """For a model of several tensors, a baseline for each."""
    layout = schema.layout
    if not isinstance(layout, TensorLayout) or len(baseline) != len(layout.shapes):
        raise InputError("It needs as many tensors as the model takes.")
    if isinstance(baseline, Mapping):
        shapes = dict(zip(layout.keys or (), layout.shapes, strict=False))
        return {key: _broadcast(part, shapes.get(key, ())) for key, part in baseline.items()}
    return tuple(map(_broadcast, baseline, layout.shapes))


def _broadcast(cells: Tensor, shape: tuple[int, ...]) -> Tensor:
    try:
        return cells.broadcast_to(1, *shape)
    except RuntimeError:
        raise InputError(
            f"Its shape {list(cells.shape)} does not broadcast to one input's, {list(shape)}."
        ) from None


def mean_row(schema: Schema, rows: Tensor) -> Tensor:
    """`[d]`. A category or an id has no mean, so it takes its most frequent value."""
    row = finite_only(rows).nanmean(0)
    for j, feature in enumerate(schema.features):
        if feature.is_discrete:
            values, counts = rows[~rows[:, j].isnan(), j].unique(return_counts=True)
            row[j] = values[counts.argmax()] if len(values) else torch.nan
    return row


def is_only_input(background: Tensor, rows: Tensor) -> bool:
    """Whether the `background` holds nothing but the one input that is explained."""
    if not len(rows) or not background[-1].equal(rows[0]):
        return False
    return all(row.equal(rows[0]) for row in (*background, *rows))


def require_other_input(schema: Schema, background: Tensor, rows: Tensor) -> None:
    """An input that is masked with itself stays as it is, so no player would count."""
    if schema.axes is not None and is_only_input(background, rows):
        raise InputError(
            "`data` holds only the explained input, so absent players have nothing else to become. "
            'Pass other inputs as `data`, or a `baseline` such as "blur" or 0.'
        )
