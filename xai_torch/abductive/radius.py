"""`radius=`: free numbers stay near the row's own values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.feature_box import FeatureBox, Regions, differs
from xai_torch.data.layouts import TensorLayout
from xai_torch.data.schema import Schema
from xai_torch.devices import to_device
from xai_torch.distributions.base import Background, Distribution
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, listing, require_number
from xai_torch.verification.prover import Case


@dataclass(frozen=True)
class Radius:
    """A number with a radius never becomes missing, and one that is missing stays so.

    Within a fractional radius, a column of floats takes all reals, even if the data's are whole.

    Attributes:
        given: One for all numbers, or one for each of some by name.
        distances: For each feature; infinite for a category, and for a number without a radius.
    """

    schema: Schema
    given: float | dict[str, float]
    distances: tuple[float, ...]

    def __post_init__(self) -> None:
        # One radius for a mixed table is meant for its floats.
        is_pointless = (
            isinstance(self.given, dict) or self._stuck[np.isfinite(self.distances)].all()
        )
        if self._stuck.any() and is_pointless:
            raise InputError(
                f"A radius below 1 lets no integer move, as in {self._stuck_names}. It is in the "
                "units of `data`: pass one of at least 1, or make those columns floats."
            )

    @classmethod
    def of(cls, radius: Any, schema: Schema) -> "Radius":
        is_number = [feature.levels is None for feature in schema.features]
        if not isinstance(radius, Mapping | pd.Series):
            require_number("radius", radius, "(0, inf)")
            if not any(is_number):
                raise InputError("`radius` is for numbers, and every column is a category.")
            return cls(schema, float(radius), tuple(np.where(is_number, radius, np.inf).tolist()))
        distances = [math.inf] * len(is_number)
        for name, distance in radius.items():
            require_number(f"The radius of {name!r}", distance, "[0, inf)")
            for j in schema.features_named("radius", [name]):
                if not is_number[j]:
                    raise InputError(f"radius names {name!r}, whose levels have no distance.")
                distances[j] = float(distance)
        pairs = zip(schema.names, distances, strict=True)
        given = {name: distance for name, distance in pairs if distance < math.inf}
        if not given:
            raise InputError("radius names no column that the model reads. Leave it out.")
        return cls(schema, given, tuple(distances))

    @property
    def note(self) -> str:
        if isinstance(self.given, dict):
            each = listing(f"{name} within {distance:g}" for name, distance in self.given.items())
            near = f"Only values near the row's own count: {each}."
        else:
            near = f"Only numbers within a radius of {self.given:g} of the row's own count."
        if self.fills_gaps:
            near += " Within a fractional radius, floats take all reals, also where they are whole."
        if self._stuck.any():
            near += f" The integers of {self._stuck_names} cannot move."
        if any(feature.levels is not None for feature in self.schema.features):
            near += " A category may take any level."
        if self.schema.is_table:
            near += " A number with a radius is missing only where the row's is."
        return near

    @property
    def fills_gaps(self) -> bool:
        """Whether some column takes fractions that the data's does not."""
        flags = zip(self.schema.features, self._arrays[1], strict=True)
        return any(one.whole and one.levels is None and not stays for one, stays in flags)

    def whole(self, like: Tensor) -> Tensor:
        """`[d]` the features that move in whole steps."""
        return self._columns(like)[1]

    def narrowed(self, case: Case) -> Case:
        return replace(case, domain=tuple(map(_near, case.domain, case.row, self.distances)))

    def holds(self, points: Tensor, rows: Tensor) -> Tensor:
        """`[..., d]` whether each value is near its row's."""
        distances = self._columns(rows)[0]
        is_near = (rows - distances <= points) & (points <= rows + distances)
        return is_near | distances.isinf() | ~differs(points, rows)

    def clamped(self, points: Tensor, rows: Tensor) -> Tensor:
        """`[..., d]` the nearest values that are, and that their columns can hold."""
        distances, is_whole, is_single = self._columns(rows)
        rows, ends = rows.double(), []
        for sign in (-1, 1):
            end = sign * rows + distances
            single = end.float()
            single = single.where(single <= end, single.nextafter(single - 1))
            end = end.floor().where(is_whole, single.double().where(is_single, end))
            ends.append(sign * end.maximum(sign * rows))
        near = rows.where(points.isnan(), points.double().clamp(*ends))
        return points.double().where(distances.isinf(), near)

    def around(self, ranges: Regions, rows: Tensor, kept: Tensor, data: Marginals) -> Regions:
        """The `kept` features' ranges cut to the domain of the proof, and that of the others."""
        distances, is_whole, _ = self._columns(rows)
        is_limited, is_whole = distances.isfinite(), is_whole & (rows % 1 == 0)
        low = (rows - distances).maximum(data.least.fmin(rows))
        high = (rows + distances).minimum(data.greatest.fmax(rows))
        low = low.maximum(ranges.low).where(kept, low)
        high = high.minimum(ranges.high).where(kept, high)
        return replace(
            ranges,
            low=low.ceil().where(is_whole, low).where(is_limited, ranges.low),
            high=high.floor().where(is_whole, high).where(is_limited, ranges.high),
            missing=rows.isnan().where(is_limited, ranges.missing),
        )

    def limits(self, like: Tensor) -> Tensor:
        """`[d]` the features that have a radius."""
        return self._columns(like)[0].isfinite()

    @cached_property
    def _arrays(self) -> list[NDArray[Any]]:
        floats, flags = _float_columns(self.schema), []
        for one, distance in zip(self.schema.features, self.distances, strict=True):
            is_fraction = distance < math.inf and not distance.is_integer()
            is_real = is_fraction and one.name in floats and not one.seen_only
            flags.append((one.whole and one.levels is None and not is_real, one.float32))
        return [np.array(self.distances), *np.array(flags).T]

    @property
    def _stuck(self) -> NDArray[np.bool_]:
        """`[d]` the integers whose radius is no whole step."""
        distances, is_whole, _ = self._arrays
        return np.asarray(is_whole & (distances > 0) & (distances < 1))

    @property
    def _stuck_names(self) -> str:
        return listing(repr(self.schema.features[j].name) for j in np.flatnonzero(self._stuck))

    def _columns(self, like: Tensor) -> list[Tensor]:
        """`[d]` the distances, and which features hold whole numbers, and which float32."""
        return [to_device(part, like) for part in self._arrays]


class Nearby(Distribution):
    """Draws of another distribution, each moved to within the radius of its row."""

    def __init__(self, inner: Distribution, radius: Radius) -> None:
        self._inner, self._radius = inner, radius

    def sample(self, x: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
        drawn = self._inner.sample(x, mask, generator).flatten(1)
        return self._radius.clamped(drawn, x.flatten(1)).to(x.dtype).reshape(x.shape)

    def background(
        self, schema: Schema, count: int, random: np.random.Generator, device: torch.device
    ) -> Background:
        return partial(self._near, self._inner.background(schema, count, random, device))

    def _near(self, background: Background, rows: Tensor, present: Tensor) -> Tensor:
        drawn = background if isinstance(background, Tensor) else background(rows, present)
        return self._radius.clamped(drawn, rows[:, None])


def _float_columns(schema: Schema) -> set[str]:
    """The names of those whose type can hold a fraction."""
    layout = schema.layout
    if isinstance(layout, TensorLayout):
        is_float = [dtype.is_floating_point for dtype in layout.dtypes]
        flags = np.repeat(is_float, [math.prod(shape) for shape in layout.shapes]).tolist()
    else:
        flags = [pd.api.types.is_float_dtype(dtype) for dtype in layout.dtypes]
    return {column.name for column, flag in zip(schema.columns, flags, strict=True) if flag}


def _near(box: FeatureBox, code: float, distance: float) -> FeatureBox:
    if distance == math.inf:
        return box
    if math.isnan(code):
        return FeatureBox(missing=True)
    return box.between(code - distance, code + distance)
