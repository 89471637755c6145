"""A net's input neurons, and regions of its input as tensors.

Each feature has a neuron for its number. Each level, id or missing value is a *slot*, with a neuron
that is 1 when the feature has that value. The number then rests at the feature's anchor. So
whatever a model does to one category, its first layer is linear in these neurons.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xai_torch.data.feature_box import FeatureBox, Region, differs
from xai_torch.devices import to_device

_ENDS = itemgetter(0, 1, 4)


class Boxes(NamedTuple):
    """A region in each line.

    Attributes:
        low, high: `[n, d]`; both the anchor where a feature can have no number.
        has_number, whole: `[n, d]`.
        slots: `[n, slots]` those that are allowed.
    """

    low: Tensor
    high: Tensor
    has_number: Tensor
    whole: Tensor
    slots: Tensor

    def among(self, chosen: Tensor) -> "Boxes":
        return Boxes(*(part.index_select(0, chosen) for part in self))


@dataclass(frozen=True)
class Inputs:
    """The neurons of `d` numbers, and then those of the slots.

    Attributes:
        anchors: `[d]`.
        codes: For each feature with slots, their encoded values.
        listed: The features that have slots alone, and no number.
        whole: Those whose numbers the net was read for only where they are whole.
    """

    anchors: Tensor
    codes: dict[int, list[float]]
    listed: frozenset[int]
    whole: frozenset[int] = frozenset()

    @cached_property
    def slot_features(self) -> Tensor:
        features = [j for j, codes in self.codes.items() for _ in codes]
        return to_device(np.array(features, np.int64), self.anchors)

    @cached_property
    def slot_codes(self) -> Tensor:
        return to_device(np.array([*chain(*self.codes.values())], np.float64), self.anchors)

    @cached_property
    def _is_listed(self) -> Tensor:
        return to_device(np.isin(np.arange(len(self.anchors)), list(self.listed)), self.anchors)

    def covers(self, region: Region) -> bool:
        """Whether each value of a region has its neuron."""
        for j in self.whole:
            if region[j].has_numbers and not holds_whole_numbers(region[j]):
                return False
        for j in self.listed:
            box, codes = region[j], self.codes[j]
            if box.has_numbers and not (
                holds_whole_numbers(box) and {box.low, box.high} <= set(codes)
            ):
                return False
            if not set(box.codes) <= set(codes):
                return False
        missing = (j for j, box in enumerate(region) if box.missing)
        return all(j in self.codes and math.isnan(self.codes[j][-1]) for j in missing)

    def boxes(self, regions: Sequence[Region]) -> Boxes:
        n, d = len(regions), len(self.anchors)
        cells = np.fromiter(chain.from_iterable(map(_ENDS, chain(*regions))), float, 3 * n * d)
        low, high, whole = to_device(cells.reshape(n, d, 3).transpose(2, 0, 1), self.anchors)
        slots = [
            [region[j].holds(code) for j, codes in self.codes.items() for code in codes]
            for region in regions
        ]
        has_number = (low <= high) & ~self._is_listed
        return Boxes(
            low.where(has_number, self.anchors),
            high.where(has_number, self.anchors),
            has_number,
            whole > 0,
            to_device(np.array(slots, bool).reshape(n, len(self.slot_codes)), low),
        )

    def boxes_at(self, rows: Tensor) -> Boxes:
        """Each row alone."""
        numbers, slots = self.encoded(rows).tensor_split([len(self.anchors)], 1)
        has_number = ~(self._is_listed | rows.isnan())
        return Boxes(numbers, numbers, has_number, torch.zeros_like(has_number), slots > 0)

    def mixed(self, is_first: Tensor, first: Boxes, second: Boxes) -> Boxes:
        """Each feature's values from the first boxes or from the second, by `[n, d]` flags."""
        flags = *[is_first] * 4, is_first[:, self.slot_features]
        return Boxes(*map(torch.where, flags, first, second))

    def value_counts(self, boxes: Boxes) -> Tensor:
        """`[n, d]` each feature's slots, and 1 more if it may be a number."""
        return boxes.has_number.long().index_add(1, self.slot_features, boxes.slots.long())

    def encoded(self, points: Tensor) -> Tensor:
        """`[n, neurons]` from `[n, d]`."""
        if not self.codes:
            return points
        slots = ~differs(points[:, self.slot_features], self.slot_codes)
        return torch.cat([self.anchors.where(self._is_listed | points.isnan(), points), slots], 1)

    def interval(self, boxes: Boxes) -> tuple[Tensor, Tensor]:
        """`[n, neurons]` each neuron's least and greatest value."""
        if not self.codes:
            return boxes.low, boxes.high
        counts = self.value_counts(boxes)
        is_certain = boxes.slots & (counts == 1)[:, self.slot_features]
        low = boxes.low.where(counts == 1, boxes.low.minimum(self.anchors))
        high = boxes.high.where(counts == 1, boxes.high.maximum(self.anchors))
        return torch.cat([low, is_certain], 1), torch.cat([high, boxes.slots], 1)

    def gains(self, weights: Tensor, boxes: Boxes) -> Tensor:
        """`[n, d]` the most that each feature adds to `weights @ neurons`."""
        numbers = weights[:, : len(self.anchors)]
        gains = (numbers * boxes.low).maximum(numbers * boxes.high)
        if not self.codes:
            return gains
        gains = gains.masked_fill(~boxes.has_number, -torch.inf)
        return gains.maximum(numbers * self.anchors + self._best_slots(weights, boxes))

    def best(self, weights: Tensor, boxes: Boxes) -> Tensor:
        """`[n, d]` a point with those gains."""
        d = len(self.anchors)
        numbers = weights[:, :d]
        points = boxes.low.lerp(boxes.high, (numbers > 0).to(weights.dtype))
        if not self.codes:
            return points
        top = self._best_slots(weights, boxes)
        is_top = boxes.slots & ~(weights[:, d:] < top[:, self.slot_features])
        places = is_top * torch.arange(len(self.slot_codes), device=weights.device)
        codes = self.slot_codes[self.greatest_by_feature(places, 0)]
        is_slot = ~boxes.has_number | (numbers * (self.anchors - points) + top > 0)
        return codes.where(is_slot, points)

    def between(self, points: Tensor, ends: Tensor, share: float, boxes: Boxes) -> Tensor:
        """Numbers go a share of the way to the `ends`, and all else goes the whole way."""
        moved = points.lerp(ends, share)
        moved = moved.round().where(boxes.whole, moved).clamp(boxes.low, boxes.high)
        return ends.where(self._is_listed | moved.isnan(), moved) if self.codes else moved

    def greatest_by_feature(self, values: Tensor, least: float) -> Tensor:
        """`[n, d]` from `[n, slots]`."""
        start = values.new_full((len(values), len(self.anchors)), least)
        return start.scatter_reduce_(1, self.slot_features.expand_as(values), values, "amax")

    def _best_slots(self, weights: Tensor, boxes: Boxes) -> Tensor:
        on_slots = weights[:, len(self.anchors) :].masked_fill(~boxes.slots, -torch.inf)
        return self.greatest_by_feature(on_slots, -torch.inf)


def holds_whole_numbers(box: FeatureBox) -> bool:
    return box.whole or (box.low == box.high and box.low.is_integer())
