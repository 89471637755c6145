"""The two sides of one question: a bound that is tuned to prove it, and an attack to refute it."""

from typing import NamedTuple

import torch
from torch import Tensor

from xai_torch.verification.nets.activations import Rectifier
from xai_torch.verification.nets.bounds import Bounds, Pass
from xai_torch.verification.nets.boxes import Boxes
from xai_torch.verification.nets.network import Network

# A step aims at so many times the distance to the limit, and moves a slope by at most so much.
_OVERSHOOT, _LONGEST_STEP = 1.5, 4.0
_TINY = 1e-300


class Duals(NamedTuple):
    """`[n, activated neurons]` the free choices in a bound, any of which gives a sound one.

    Attributes:
        slopes: Of the line under each rectifier, from its leak to 1 (Xu et al., arXiv 2011.13824).
        multipliers: They hold a sum within its interval, as after a split (Wang et al., arXiv
            2103.06624).
    """

    slopes: Tensor
    multipliers: Tensor


def joined(parts: list[Tensor], like: Tensor) -> Tensor:
    """`[n, activated neurons]` from each activated layer's part."""
    return torch.cat([like.new_zeros(len(like), 0), *parts], 1)


def by_layer(network: Network, values: Tensor) -> dict[int, Tensor]:
    return {i: values[:, place] for i, place in network.activated.items()}


def usual_duals(bounds: Bounds) -> Duals:
    slopes = joined([lines.lower_slope for lines in bounds.lines.values()], bounds.boxes.low)
    return Duals(slopes, torch.zeros_like(slopes))


def tuned(
    bounds: Bounds, directions: Tensor, limits: Tensor, duals: Duals, steps: int
) -> tuple[Tensor, Pass, Duals]:
    """The least upper bound on `directions @ sums` that projected subgradient steps find.

    The limit that the bound must get under is known, so the steps have Polyak's length.
    """
    network, like = bounds.network, directions
    last = len(network.layers) - 1
    low, high = (joined([ends[k] for ends in bounds.intervals.values()], like) for k in (0, 1))
    usual = usual_duals(bounds).slopes
    leaks = []
    for i, lines in bounds.lines.items():
        activation = network.layers[i].activation
        leak = activation.leak if isinstance(activation, Rectifier) else lines.lower_slope
        leaks.append(leak.expand_as(lines.lower_slope))
    least = joined(leaks, like)
    is_free = (low < 0) & (high > 0) & _are_rectifiers(network, like)
    least, most = least.where(is_free, usual), usual.masked_fill(is_free, 1.0)
    slopes, multipliers = duals.slopes.clamp(least, most), duals.multipliers
    widths = (high - low).clamp(min=_TINY)
    best, best_duals = torch.full_like(limits, torch.inf), duals
    for step in range(steps if network.activated else 0):
        bound = bounds.passed_back(last, directions, *_split(network, slopes, multipliers))
        neurons = network.inputs.encoded(network.inputs.best(bound.inputs, bounds.boxes))
        upper = bound.constant + torch.linalg.vecdot(bound.inputs, neurons)
        is_better = (upper < best)[:, None]
        best = best.fmin(upper)
        best_duals = Duals(*map(torch.where, [is_better] * 2, (slopes, multipliers), best_duals))
        if step == steps - 1 or (like.is_cpu and (best < limits).all()):
            break
        sums = _relaxed_sums(bounds, bound, by_layer(network, slopes), neurons)
        weights = joined([bound.weights[i] for i in network.activated], like)
        is_blocked = torch.where(sums > 0, slopes >= most, slopes <= least)
        pull = sums * (~is_blocked & (weights < 0))
        nearest = low.where(multipliers > 0, high.where(multipliers < 0, sums.clamp(low, high)))
        sizes = weights.abs()
        push = (sizes + sizes.mean(1, keepdim=True)) * (sums - nearest) / widths
        descent = (sizes * pull.square() / widths + push * (sums - nearest)).sum(1)
        length = _OVERSHOOT * (upper - limits).relu() / descent.clamp(min=_TINY)
        length = length.clamp(max=_LONGEST_STEP)[:, None]
        slopes = (slopes + length * pull / widths).clamp(least, most)
        moved = multipliers - length * push
        multipliers = moved * (moved * multipliers >= 0)
    slopes = best_duals.slopes.clamp(least, most)
    bound = bounds.passed_back(last, directions, *_split(network, slopes, best_duals.multipliers))
    return bounds.greatest(bound), bound, best_duals


def attacked(
    network: Network, boxes: Boxes, directions: Tensor, points: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """The greatest `directions @ sums` that Frank-Wolfe steps find in each box, and its point."""
    inputs = network.inputs
    best, best_points = points.new_full((len(points),), -torch.inf), points
    for step in range(steps + 1):
        if step < steps:
            values, gradient = network.with_gradient(points, directions)
        else:
            values = (network.sums(points) * directions).sum(1)
        best_points = points.where((values > best)[:, None], best_points)
        best = best.fmax(values)
        if step < steps:
            points = inputs.between(points, inputs.best(gradient, boxes), 1 / (1 + step), boxes)
    return best, best_points


def _are_rectifiers(network: Network, like: Tensor) -> Tensor:
    layers = [network.layers[i] for i in network.activated]
    flags = [like.new_full((1, len(one)), isinstance(one.activation, Rectifier)) for one in layers]
    return joined(flags, like[:1]) > 0


def _split(network: Network, *duals: Tensor) -> list[dict[int, Tensor]]:
    return [by_layer(network, part) for part in duals]


def _relaxed_sums(
    bounds: Bounds, bound: Pass, slopes: dict[int, Tensor], neurons: Tensor
) -> Tensor:
    """The activated layers' sums, with each activation replaced by the line that a bound took."""
    values, found = [neurons], []
    for i, layer in enumerate(bounds.network.layers[1:-1], 1):
        sums = layer.sums(values)
        if layer.activation is not None:
            found.append(sums)
            lines = bounds.lines[i]
            upper = torch.addcmul(lines.upper_offset, lines.upper_slope, sums)
            sums = upper.where(bound.weights[i] > 0, lines.lower_offset.addcmul(slopes[i], sums))
        values.append(sums)
    return joined(found, neurons)
