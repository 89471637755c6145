"""Proved reasons for a small net of MNIST, against deletion with an exact solver."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, named
from scripts.benchmarks.samples import Array
from scripts.reproduction.nets import RADIUS, dense_net, mnist

_IMAGES, _PEER_IMAGES = 100, 3
_MOST_LONGER = 1.1


def net_proofs(setting: Setting) -> Iterator[Race]:
    data, labels, unseen = mnist(setting.data)
    net, images = dense_net(data, labels), unseen[:_IMAGES]
    solver = Deletion(net, data.flatten(1).double().numpy())

    def ours() -> Any:
        box = xt.wrap(net, data, output="logit", device=setting.device)
        return xt.PAXp(box, data, delta=1, radius=RADIUS).explain(images)

    # The peer gets an image with a short reason, a typical one and one with a long reason.
    order = ours().mask.sum(1).cpu().argsort(stable=True)
    done = order[(2 * torch.arange(_PEER_IMAGES) + 1) * _IMAGES // (2 * _PEER_IMAGES)]
    rows = images[done].flatten(1).double().numpy()

    def agreement(reasons: Any, masks: list[Array]) -> str:
        own = reasons.mask.cpu()[done].numpy()
        are_proofs = all(map(solver.is_enough, rows, own))
        size, other = own.sum() / len(done), np.sum(masks) / len(done)
        return agreed(
            are_proofs and size <= _MOST_LONGER * other,
            f"The solver confirms our proofs; {size:.0f} pixels, the peer's {other:.0f}",
        )

    yield Race(
        f"Proofs, a 784-10-10-10 net, MNIST, radius {RADIUS}, {_IMAGES} images, with set-up",
        named("scipy", "deletion with HiGHS"),
        ours,
        lambda: list(map(solver.reason, rows)),
        agreement,
        50,
        500,
        peer_share=_PEER_IMAGES / _IMAGES,
        rounds=1,
    )


class Deletion:
    """Frees one pixel at a time, the least sensitive first, in a net of two hidden layers.

    Linear bounds settle what they can, and give the mixed-integer program its constants.
    """

    def __init__(self, net: nn.Module, data: Array) -> None:
        layers = [part for part in net.modules() if isinstance(part, nn.Linear)]
        self.weights = [layer.weight.detach().double().numpy() for layer in layers]
        self.biases = [layer.bias.detach().double().numpy() for layer in layers]
        self._least, self._greatest = data.min(0), data.max(0)

    def reason(self, row: Array) -> Array:
        scores, gradients = self._scores(row)
        second, first = scores.argsort()[-2:]
        slope, (low, high) = gradients[second] - gradients[first], self.box(row, row < -np.inf)
        kept = low < high
        for j in np.maximum(slope * (low - row), slope * (high - row)).argsort():
            if kept[j]:
                kept[j] = False
                kept[j] = not self.is_enough(row, kept)
        return np.asarray(kept)

    def box(self, row: Array, kept: Array) -> tuple[Array, Array]:
        low = np.maximum(np.minimum(self._least, row), row - RADIUS)
        high = np.minimum(np.maximum(self._greatest, row), row + RADIUS)
        return np.where(kept, row, low), np.where(kept, row, high)

    def is_enough(self, row: Array, kept: Array) -> bool:
        intervals = [self.box(row, kept)]
        for layer, bias in enumerate(self.biases[:-1]):
            unit = np.eye(len(bias))
            ends = -self._upper(-unit, layer, intervals), self._upper(unit, layer, intervals)
            intervals.append(ends)
        scores = self._scores(row)[0]
        leads = np.delete(
            np.eye(len(scores)) - np.eye(len(scores))[scores.argmax()], scores.argmax(), 0
        )
        upper = self._upper(leads, len(self.biases) - 1, intervals)
        return not any(
            self.can_lead(leads[k], intervals) for k in (-upper).argsort() if upper[k] >= 0
        )

    def can_lead(self, lead: Array, intervals: list[tuple[Array, Array]]) -> bool:
        """Whether any input makes `lead @ scores` reach 0."""
        (low, high), *hidden = intervals
        free, neurons = np.flatnonzero(low < high), sum(len(least) for least, _ in hidden)
        # The variables are the free pixels, the activations, and a switch for each activation.
        size = len(free) + 2 * neurons
        sums = np.pad(self.weights[0][:, free], ((0, 0), (0, 2 * neurons)))
        shift = self.biases[0] + self.weights[0] @ np.where(low < high, 0, low)
        start, constraints = len(free), []
        for layer, (least, most) in enumerate(hidden, 1):
            values, is_on = (np.eye(len(least), size, start + skip) for skip in (0, neurons))
            below, above = np.minimum(least, 0), np.maximum(most, 0)
            constraints += [
                LinearConstraint(values - sums, shift, np.inf),
                LinearConstraint(values - sums - below[:, None] * is_on, -np.inf, shift - below),
                LinearConstraint(values - above[:, None] * is_on, -np.inf, 0),
            ]
            sums, shift = self.weights[layer] @ values, self.biases[layer]
            start += len(least)
        least, most = np.concatenate(hidden, 1)
        bounds = Bounds(
            np.concatenate([low[free], np.zeros(neurons), least >= 0]),
            np.concatenate([high[free], np.maximum(most, 0), (most > 0) | (least >= 0)]),
        )
        constraints.append(LinearConstraint(lead @ sums, -lead @ shift, np.inf))
        is_switch = np.arange(size) >= size - neurons
        # It is quickest with the lead to guide it, and a gap at which any solution ends the search.
        options = {"mip_rel_gap": 1e9}
        found = milp(
            -lead @ sums,
            constraints=constraints,
            bounds=bounds,
            integrality=is_switch,
            options=options,
        )
        return bool(found.status != 2)

    def _scores(self, row: Array) -> tuple[Array, Array]:
        """Also their gradients."""
        values, gradients = self.weights[0] @ row + self.biases[0], self.weights[0]
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            active = weight * (values > 0)
            values, gradients = active @ values + bias, active @ gradients
        return values, gradients

    def _upper(self, weights: Array, layer: int, intervals: list[tuple[Array, Array]]) -> Array:
        """Linear upper bounds on weighted sums of a layer."""
        constant = np.zeros(len(weights))
        for i in range(layer, -1, -1):
            constant, weights = constant + weights @ self.biases[i], weights @ self.weights[i]
            low, high = intervals[i]
            if i:
                below, above = np.maximum(-low, 0), np.maximum(high, 0)
                slope = above / np.maximum(below + above, 1e-300)
                constant += np.maximum(weights, 0) @ (slope * below)
                weights = weights * np.where(weights > 0, slope, above > below)
        return np.asarray(constant + np.maximum(weights * low, weights * high).sum(1))
