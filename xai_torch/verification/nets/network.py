"""A net as bounds need it: layers that each sum linear maps of earlier ones, and may activate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor

from xai_torch.devices import sent
from xai_torch.verification.nets.activations import Activation
from xai_torch.verification.nets.boxes import Inputs
from xai_torch.verification.nets.maps import LinearMap

# The elementwise work on a neuron in one pass, in multiplications of a matrix product.
_A_NEURON = 60


class Term(NamedTuple):
    """A map of the layer `source`. Each weight of `magnitude` is at least the map's, in size."""

    source: int
    map: LinearMap
    magnitude: LinearMap


@dataclass(frozen=True)
class Layer:
    """`activation(z)`, where `z` is the `bias` plus the terms plus the model's own rounding.

    That rounding is at most `relative * (Σ magnitudes of |sources|) + absolute`.

    Attributes:
        rivals: If `z` is the greater of two sums, those. They give it a closer interval.
    """

    terms: tuple[Term, ...]
    bias: Tensor
    relative: float
    absolute: Tensor
    activation: Activation | None = None
    rivals: tuple["Layer", ...] = ()

    def __len__(self) -> int:
        return len(self.bias)

    @property
    def sources(self) -> set[int]:
        return {term.source for layer in (self, *self.rivals) for term in layer.terms}

    def renumbered(self, numbers: Mapping[int, int]) -> Self:
        terms = tuple(term._replace(source=numbers[term.source]) for term in self.terms)
        rivals = tuple(rival.renumbered(numbers) for rival in self.rivals)
        return replace(self, terms=terms, rivals=rivals)

    def sums(self, earlier: Sequence[Tensor]) -> Tensor:
        start = self.bias.expand(len(earlier[0]), -1)
        return sum((term.map.forward(earlier[term.source]) for term in self.terms), start)

    def magnitudes(self, earlier: Sequence[Tensor]) -> Tensor:
        start = self.bias.new_zeros(()).expand(len(earlier[0]), len(self))
        return sum((term.magnitude.forward(earlier[term.source]) for term in self.terms), start)

    def pass_back(
        self, weights: Tensor, pending: dict[int, Tensor], absolute: bool = False
    ) -> None:
        """Add to the weights on each source what these weights on `z` come to."""
        for source, plain, magnitude in self.terms:
            share = (magnitude if absolute else plain).transposed(weights)
            pending[source] = pending[source] + share if source in pending else share

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            terms=tuple(Term(i, one.to(device), size.to(device)) for i, one, size in self.terms),
            bias=sent(self.bias, device),
            absolute=sent(self.absolute, device),
            activation=self.activation and self.activation.to(device),
            rivals=tuple(rival.to(device) for rival in self.rivals),
        )


@dataclass(frozen=True)
class Network:
    """Layer 0 stands for the `inputs`. The last gives the sums, and has no activation.

    Attributes:
        link: The name of what turns the sums into the model's outputs.
        unit: The relative error of the model's coarsest rounding.
        largest: Beyond this its numbers overflow.
    """

    inputs: Inputs
    layers: tuple[Layer, ...]
    link: str
    unit: float
    largest: float

    @cached_property
    def activated(self) -> dict[int, slice]:
        """For each layer with an activation, its place among all activated neurons."""
        sizes = {i: len(one) for i, one in enumerate(self.layers) if one.activation is not None}
        stops = zip(sizes, accumulate(sizes.values()), strict=True)
        return {i: slice(stop - sizes[i], stop) for i, stop in stops}

    @cached_property
    def neurons(self) -> int:
        """Of all layers, the inputs included."""
        return sum(map(len, self.layers))

    @cached_property
    def work(self) -> list[int]:
        """Of one pass between the inputs and each layer."""
        return list(
            accumulate(
                _A_NEURON * len(layer) + sum(term.map.work for term in layer.terms)
                for layer in self.layers
            )
        )

    @cached_property
    def reads(self) -> list[bool]:
        """For each feature, whether any path of weights leads from it to an output."""
        last = self.layers[-1].bias.new_ones(1, len(self.layers[-1]))
        pending = {len(self.layers) - 1: last}
        for i in range(len(self.layers) - 1, 0, -1):
            if i in pending:
                self.layers[i].pass_back(pending.pop(i).sign(), pending, absolute=True)
        weights, d = self.on_inputs(pending, last), len(self.inputs.anchors)
        flags = weights[:, :d] + self.inputs.greatest_by_feature(weights[:, d:], 0) > 0
        return list(flags[0].tolist())

    def sums(self, points: Tensor) -> Tensor:
        """`[n, outputs]` for `[n, d]` encoded rows."""
        return self._forward(points)[-1]

    def with_gradient(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """`[n]` the sums along each direction, and their gradient on the input neurons."""
        sums = self._forward(points)
        pending = {len(sums) - 1: directions}
        for i in range(len(sums) - 1, 0, -1):
            if i not in pending:
                continue
            layer, weights = self.layers[i], pending.pop(i)
            if layer.activation is not None:
                weights = weights * layer.activation.slope(sums[i])
            layer.pass_back(weights, pending)
        return (sums[-1] * directions).sum(1), self.on_inputs(pending, directions)

    def on_inputs(self, pending: dict[int, Tensor], like: Tensor) -> Tensor:
        """The weights that have reached layer 0. None do in a constant net."""
        return pending[0] if 0 in pending else like.new_zeros(len(like), len(self.layers[0]))

    def _forward(self, points: Tensor) -> list[Tensor]:
        sums = [self.inputs.encoded(points)]
        values = list(sums)
        for layer in self.layers[1:]:
            sums.append(layer.sums(values))
            values.append(sums[-1] if layer.activation is None else layer.activation(sums[-1]))
        return sums
