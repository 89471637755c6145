"""Exact answers for ReLU nets by mixed-integer programming, and a gradient attack on any net."""

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn


def greatest(net, low, high, direction, whole=False):
    """The maximum of `direction @ net(x)` in a box, for `Linear` layers with `ReLU` between."""
    layers = [
        (one.weight.detach().double().numpy(), one.bias.detach().double().numpy())
        for one in net
        if isinstance(one, nn.Linear)
    ]
    d, hidden = len(low), sum(len(bias) for _, bias in layers[:-1])
    # The variables are the inputs, the activations, and a switch for each activation.
    unit = np.eye(d + 2 * hidden)
    lows = np.concatenate([low, np.zeros(2 * hidden)])
    highs = np.concatenate([high, np.full(hidden, np.inf), np.ones(hidden)])
    values, start, constraints = unit[:d], d, []
    for weight, bias in layers[:-1]:
        centre, radius = weight @ (low + high) / 2 + bias, np.abs(weight) @ (high - low) / 2
        least, most = np.minimum(centre - radius, 0), np.maximum(centre + radius, 0)
        sums, values = weight @ values, unit[start : start + len(bias)]
        is_on = unit[start + hidden : start + hidden + len(bias)]
        constraints += [
            LinearConstraint(values - sums, bias, np.inf),
            LinearConstraint(values - sums - least[:, None] * is_on, -np.inf, bias - least),
            LinearConstraint(values - most[:, None] * is_on, -np.inf, 0),
        ]
        low, high, start = 0 * most, most, start + len(bias)
    weight, bias = layers[-1]
    is_integer = np.concatenate([np.broadcast_to(whole, d), np.zeros(hidden), np.ones(hidden)])
    solution = milp(
        -direction @ weight @ values,
        constraints=constraints,
        bounds=Bounds(lows, highs),
        integrality=is_integer,
        options={"mip_rel_gap": 0},
    )
    assert solution.success
    return direction @ bias - solution.fun


def in_whole_steps(data, radius):
    """Within a fractional radius, floats take all reals."""
    return (data == data.round()).all(0) & (radius is None or radius % 1 == 0)


def box_of(data, row, kept, radius=None):
    """The least and the greatest value of each element, with the `kept` ones at the row's."""
    low, high = data.amin(0).minimum(row), data.amax(0).maximum(row)
    if radius is not None:
        low, high = low.maximum(row - radius), high.minimum(row + radius)
    kept = kept.reshape(row.shape)
    return row.where(kept, low), row.where(kept, high)


def excess(net, data, row, kept, radius=None, tolerance=None):
    """How far past its decision's edge the net can get. It is under 0 for a sufficient reason."""
    low, high = (end.double().numpy() for end in box_of(data, row, kept, radius))
    whole = in_whole_steps(data, radius).numpy()
    outputs = net(row[None])[0].detach().double().numpy()
    axes = np.eye(len(outputs))
    if tolerance is not None:
        ways = [(sign * axes[0], sign * outputs[0] + tolerance) for sign in (1, -1)]
    elif len(outputs) == 1:
        ways = [(-np.sign(outputs), 0.0)]
    else:
        ways = [
            (axis - axes[outputs.argmax()], 0.0) for axis in np.delete(axes, outputs.argmax(), 0)
        ]
    return max(greatest(net, low, high, direction, whole) - limit for direction, limit in ways)


def attack(net, data, rows, kept, radius=None, starts=24, steps=20):
    """`[rows]` whether projected gradient ascent from random corners finds another class."""
    ends = [box_of(data, row, own, radius) for row, own in zip(rows, kept, strict=True)]
    low, high = (torch.stack(end).repeat_interleave(starts, 0) for end in zip(*ends, strict=True))
    random = torch.Generator().manual_seed(0)
    points = low.where(torch.rand(low.shape, generator=random) < 0.5, high)
    classes = net(rows).argmax(1).repeat_interleave(starts)[:, None]
    is_broken = torch.zeros(len(points), dtype=torch.bool)
    for step in range(steps):
        scores = net(points.requires_grad_().clone())
        is_broken |= scores.argmax(1) != classes[:, 0]
        rivals = (
            classes + 1 + torch.arange(len(points))[:, None] % (scores.shape[1] - 1)
        ) % scores.shape[1]
        lead = scores.gather(1, rivals) - scores.gather(1, classes)
        (gradient,) = torch.autograd.grad(lead.sum(), points)
        points = (points.detach() + gradient.sign() * (high - low) / (1 + step)).clamp(low, high)
    return is_broken.reshape(-1, starts).any(1)
