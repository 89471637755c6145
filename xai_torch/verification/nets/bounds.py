"""Linear bound propagation (CROWN; Zhang et al., arXiv 1811.00866) for many regions at once.

A weighted sum of a layer is passed back to the inputs, through a line above or below each
activation. The model's rounding in each layer is one more term that takes its worst value.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from xai_torch.blocks import block_size, in_blocks
from xai_torch.verification.nets.activations import Relaxation
from xai_torch.verification.nets.boxes import Boxes
from xai_torch.verification.nets.network import Layer, Network

# What one region may spend on the bounds of its hidden layers, in multiplications.
_TIGHTENING_WORK = 5e8
_PASS_CELLS = 2**18
_SINGLE_RANGE = 1e38
Interval = tuple[Tensor, Tensor]


class Pass(NamedTuple):
    """A linear bound: `constant + inputs @ input neurons`.

    Attributes:
        rounding: The part of the constant that is the model's rounding.
        weights: By activated layer, those on its outputs.
    """

    inputs: Tensor
    constant: Tensor
    rounding: Tensor
    weights: dict[int, Tensor]


@dataclass
class Bounds:
    """What holds in each of some boxes, by layer.

    Attributes:
        intervals, lines: Of the sums before each activation, and around the activation there.
        errors: The most that the model rounds each sum by.
        is_empty: Whether a box has no point whose sums lie in the intervals that were required.
    """

    network: Network
    boxes: Boxes
    is_empty: Tensor
    intervals: dict[int, Interval] = field(default_factory=dict)
    lines: dict[int, Relaxation] = field(default_factory=dict)
    errors: dict[int, Tensor] = field(default_factory=dict)

    def among(self, chosen: Tensor) -> "Bounds":
        def taken(part: Tensor) -> Tensor:
            return part.index_select(0, chosen)

        return Bounds(
            self.network,
            self.boxes.among(chosen),
            taken(self.is_empty),
            {i: (taken(low), taken(high)) for i, (low, high) in self.intervals.items()},
            {i: Relaxation(*map(taken, lines)) for i, lines in self.lines.items()},
            {i: taken(errors) for i, errors in self.errors.items()},
        )

    def passed_back(
        self,
        start: int,
        weights: Tensor,
        slopes: Mapping[int, Tensor] | None = None,
        multipliers: Mapping[int, Tensor] | None = None,
    ) -> Pass:
        """An upper bound on `weights @ sums` of the layer `start`, with a line for each box.

        Args:
            slopes: In place of those of the lower lines.
            multipliers: Lagrange's, of each sum's lower end if positive, and else of its upper.
        """
        pending, outer = {start: weights}, {}
        constant = rounding = weights.new_zeros(len(weights))
        for i in range(start, 0, -1):
            if i not in pending:
                continue
            layer, weights = self.network.layers[i], pending.pop(i)
            if i < start and layer.activation is not None:
                outer[i], lines = weights, self.lines[i]
                rising, falling = weights.clamp(min=0), weights.clamp(max=0)
                offsets = torch.addcmul(rising * lines.upper_offset, falling, lines.lower_offset)
                slope = lines.lower_slope if slopes is None else slopes[i]
                weights = torch.addcmul(rising * lines.upper_slope, falling, slope)
                if multipliers is not None:
                    (low, high), own = self.intervals[i], multipliers[i]
                    offsets = offsets - (own * low).minimum(own * high)
                    weights = weights + own
                constant = constant + offsets.sum(1)
            constant = constant + weights @ layer.bias
            rounding = rounding + (weights.abs() * self.errors[i]).sum(1)
            layer.pass_back(weights, pending)
        return Pass(self.network.on_inputs(pending, weights), constant + rounding, rounding, outer)

    def greatest(self, bound: Pass) -> Tensor:
        """`[n]` a linear bound's greatest value in each box."""
        return bound.constant + self.network.inputs.gains(bound.inputs, self.boxes).sum(1)


def quotas(network: Network) -> dict[int, int]:
    """How many neurons of each layer get linear bounds. The others have interval arithmetic."""
    # Up to the first activation, intervals are exact on numbers.
    is_exact = [not network.inputs.codes]
    for layer in network.layers[1:]:
        sources = [term.source for term in layer.terms]
        is_exact.append(all(is_exact[i] and i not in network.activated for i in sources))
    deeper = [i for i in network.activated if not is_exact[i]]
    # What the layers that are cheap to finish leave over goes to the others.
    deeper.sort(key=lambda i: len(network.layers[i]) * network.work[i])
    counts, left = {}, _TIGHTENING_WORK
    for done, i in enumerate(deeper):
        affordable = int(left / (len(deeper) - done) / (2 * network.work[i]))
        counts[i] = min(len(network.layers[i]), affordable)
        left -= 2 * counts[i] * network.work[i]
    return counts


def propagated(
    network: Network, boxes: Boxes, required: Mapping[int, Interval] | None = None
) -> Bounds:
    """The bounds of each layer in turn, for the points whose sums lie in the `required` ones."""
    low, high = network.inputs.interval(boxes)
    bounds = Bounds(network, boxes, low.new_zeros(len(low), dtype=torch.bool))
    centres, radii, sizes = list[Tensor](), list[Tensor](), list[Tensor]()
    most = quotas(network)
    for i, layer in enumerate(network.layers[1:], 1):
        centres.append((low + high) / 2)
        radii.append((high - low) / 2)
        sizes.append(high.maximum(-low))
        low, high, errors = _interval(layer, centres, radii, sizes)
        if layer.rivals:
            first, second = (_interval(rival, centres, radii, sizes) for rival in layer.rivals)
            low, high = first[0].maximum(second[0]), first[1].maximum(second[1])
        if network.largest < _SINGLE_RANGE:
            errors = errors.masked_fill(high.maximum(-low) > network.largest, torch.nan)
        bounds.errors[i] = errors
        if layer.activation is None:
            continue
        if required is not None:
            low, high = low.maximum(required[i][0]), high.minimum(required[i][1])
        if most.get(i):
            low, high = _tightened(bounds, i, low, high, most[i])
        bounds.is_empty = bounds.is_empty | (low > high).any(1)
        high = high.maximum(low)
        bounds.intervals[i], bounds.lines[i] = (low, high), layer.activation.relaxed(low, high)
        low, high = layer.activation.image(low, high)
    return bounds


def _interval(
    layer: Layer, centres: list[Tensor], radii: list[Tensor], sizes: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The ends of a layer's sums by interval arithmetic, and the rounding that they allow for."""
    errors = layer.relative * layer.magnitudes(sizes) + layer.absolute
    centre, radius = layer.sums(centres), layer.magnitudes(radii) + errors
    return centre - radius, centre + radius, errors


def _tightened(bounds: Bounds, i: int, low: Tensor, high: Tensor, most: int) -> Interval:
    """With linear bounds for up to `most` of the neurons whose activation needs them."""
    network, layer = bounds.network, bounds.network.layers[i]
    assert layer.activation is not None
    is_loose = layer.activation.is_loose(low, high)
    if most < len(layer):
        widths = (high - low) * is_loose
        is_loose &= torch.zeros_like(is_loose).scatter_(1, widths.topk(most, 1).indices, True)
    box, neuron = is_loose.nonzero().unbind(1)
    if not len(box):
        return low, high

    def of_block(block: slice) -> Tensor:
        own = bounds.among(box[block])
        weights = low.new_zeros(len(box[block]), len(layer)).scatter_(1, neuron[block, None], 1.0)
        ends = [sign * own.greatest(own.passed_back(i, sign * weights)) for sign in (-1, 1)]
        return torch.stack(ends, 1)

    cells = sum(map(len, network.layers[: i + 1]))
    ends = in_blocks(of_block, len(box), max(16, block_size(cells, pass_cells(low))))
    return (
        low.index_put((box, neuron), low[box, neuron].fmax(ends[:, 0])),
        high.index_put((box, neuron), high[box, neuron].fmin(ends[:, 1])),
    )


def pass_cells(like: Tensor) -> int:
    """The neurons in one pass. On a CPU they stay in the cache."""
    return _PASS_CELLS if like.is_cpu else 32 * _PASS_CELLS
