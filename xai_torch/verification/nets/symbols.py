"""What the elements of a traced tensor are, in terms of a net's neurons, and how layers are made.

An element is `scale * neuron + shift`, or only the shift, up to the model's rounding. While it
depends on one feature alone, it also has a table of what it is at each of that feature's slots.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.blocks import block_size, in_blocks
from xai_torch.verification.nets.activations import OWN_ROUNDING, Activation
from xai_torch.verification.nets.boxes import Inputs
from xai_torch.verification.nets.maps import Gather, LinearMap, Matrix, Scale
from xai_torch.verification.nets.network import Layer, Term

Array: TypeAlias = NDArray[Any]
# An element's neuron where it has none, and its owner where that is no one feature.
NONE, CONSTANT, MIXED = -1, -1, -2
_MOST_DENSE = 2**22
# Above the error of an activation itself in float32.
_MERE_ROUNDING = 4e-6


class Unreadable(BaseException):
    """Why a model cannot be read, to follow its name. Its own `except Exception` lets this pass."""


class Rounding(NamedTuple):
    """The error of an operation: a share of its operands' sizes, and what underflow adds."""

    relative: float = 0.0
    absolute: float = 0.0


EXACT = Rounding()


class Symbols(NamedTuple):
    """Flat elements. Each is wrong by at most `relative * |scale * neuron| + absolute`.

    Attributes:
        neuron: Counted over all layers.
        owner: The one feature that it depends on.
        table: `[1 + slots, n]` its value in the traced row, and at each of that feature's slots.
    """

    neuron: Array
    scale: Array
    shift: Array
    relative: Array
    absolute: Array
    owner: Array
    table: Array

    @property
    def size(self) -> int:
        return len(self.neuron)

    @property
    def varies(self) -> Array:
        """Whether it changes with a number, and not only between slots."""
        return np.asarray(self.neuron != NONE)

    def take(self, index: Array) -> "Symbols":
        return Symbols(*(part[..., index.ravel()] for part in self))

    def where(self, flags: Array, other: "Symbols") -> "Symbols":
        return Symbols(*(np.where(flags, *pair) for pair in zip(self, other, strict=True)))

    def bare(self) -> "Symbols":
        """As they are while every feature is a number."""
        return self._replace(owner=np.full(self.size, MIXED))

    def affine(self, factor: Any, addend: Any, rounding: Rounding = EXACT) -> "Symbols":
        """`factor * self + addend`, of bare symbols."""
        share, scale, shift = rounding.relative, factor * self.scale, factor * self.shift
        absolute = np.abs(factor) * self.absolute * (1 + share) + rounding.absolute
        absolute = absolute + (share + OWN_ROUNDING) * (np.abs(shift) + np.abs(addend))
        return self._replace(
            neuron=np.where(scale == 0, NONE, self.neuron),
            scale=scale,
            shift=shift + addend,
            relative=self.relative + share * (1 + self.relative),
            absolute=absolute,
        )


def joined(parts: Sequence[Symbols]) -> Symbols:
    return Symbols(*(np.concatenate(fields, -1) for fields in zip(*parts, strict=True)))


@dataclass(frozen=True)
class Opaque:
    """The result of an operation that has no bounds. It is refused only if an output needs it.

    Attributes:
        owners: Features with whose values listed it might be a table.
        logits: For a softmax, its input, and how many classes are in a line of it.
    """

    operation: str
    owners: frozenset[int] = frozenset()
    logits: tuple[Symbols, int] | None = None


class Builder:
    """Collects layers, on the host.

    Attributes:
        is_whole: `[d]` the features whose numbers are whole.
        is_bytes: Whether all lie from 0 to 255.
        assumed_whole: The features for which a reading has relied on `is_whole`.
    """

    def __init__(self, inputs: Inputs, is_whole: Array, is_bytes: bool) -> None:
        self.is_whole, self.is_bytes = is_whole, is_bytes
        self.assumed_whole: set[int] = set()
        d, counts = len(inputs.anchors), [len(codes) for codes in inputs.codes.values()]
        self.inputs = inputs
        self.depth = 1 + max(counts, default=0)
        self.layers: list[Layer] = []
        self.opaque: dict[int, Opaque] = {}
        self._starts = [0]
        self._counts = np.zeros(d, np.int64)
        self._counts[list(inputs.codes)] = counts
        self._first_slots = d + self._counts.cumsum() - self._counts
        self._add(_empty(d + sum(counts)))

    def features(self) -> Symbols:
        """The elements of the row to trace. Each is at its anchor, or else at its first slot."""
        anchors = self.inputs.anchors.numpy().copy()
        for j in self.inputs.listed:
            anchors[j] = self.inputs.codes[j][0]
        table = np.tile(anchors, (self.depth, 1))
        for j, codes in self.inputs.codes.items():
            table[1 : 1 + len(codes), j] = codes
        owner = np.arange(len(anchors))
        numbers = self._neurons(0).take(owner)._replace(owner=owner, table=table)
        is_listed = np.isin(owner, list(self.inputs.listed))
        return self.tabulated(table, owner).where(is_listed, numbers)

    def constants(self, values: Array) -> Symbols:
        values = values.ravel()
        zeros, nothing = np.zeros(len(values)), np.full(len(values), NONE)
        table = np.broadcast_to(values, (self.depth, len(values)))
        return Symbols(nothing, zeros, values, zeros, zeros, nothing, table)

    def tabulated(self, table: Array, owner: Array) -> Symbols:
        """Elements that change with no number."""
        is_constant = ((table == table[0]) | (np.isnan(table) & np.isnan(table[0]))).all(0)
        owner = np.where(is_constant, CONSTANT, owner)
        return self.constants(table[0])._replace(owner=owner, table=table)

    def is_feature(self, symbols: Symbols) -> Array:
        """Whether each element is a feature's number itself, but for rounding."""
        is_input = symbols.varies & (symbols.neuron < len(self._counts))
        return np.asarray(is_input & (symbols.scale == 1) & (symbols.shift == 0))

    def features_of(self, symbols: Symbols) -> Array:
        """Those features, and any one for other elements."""
        return symbols.neuron.clip(0, len(self._counts) - 1)

    def has_slots(self, symbols: Symbols) -> Array:
        return np.asarray((symbols.owner >= 0) & (self._counts[symbols.owner.clip(0)] > 0))

    def settled(self, symbols: Symbols) -> Symbols:
        """Bare symbols that are right at every slot too."""
        return self.copied(symbols) if self.has_slots(symbols).any() else symbols.bare()

    def copied(self, symbols: Symbols, activation: Activation | None = None) -> Symbols:
        """A layer of just these elements."""
        layer = self._sums(symbols, np.ones((symbols.size, 1)), EXACT)
        return self._add(replace(self._simplified(layer), activation=activation))

    def summed(self, symbols: Symbols, weights: Array, rounding: Rounding = EXACT) -> Symbols:
        """Weighted sums of runs of the symbols. `weights` is `[sums, members]`."""
        return self._add(self._simplified(self._sums(symbols, weights, rounding)))

    def mapped(self, symbols: Symbols, linear: LinearMap, rounding: Rounding) -> Symbols:
        """Any linear map of the symbols."""
        inner = self._sums(symbols, np.ones((symbols.size, 1)), EXACT)
        magnitude = linear.absolute()
        if isinstance(linear, Matrix) and linear.repeats == 1:
            terms = [
                Term(source, _before(one, linear), _before(size, magnitude))
                for source, one, size in inner.terms
            ]
        elif len(inner.terms) == 1 and _is_identity(inner.terms[0].map):
            terms = [Term(inner.terms[0].source, linear, magnitude)]
        else:
            self._add(self._simplified(inner))
            return self.mapped(self._neurons(len(self.layers) - 1), linear, rounding)
        bias, absolute = _through(inner, linear, magnitude, rounding.relative)
        relative = _compounded(rounding.relative, inner.relative)
        layer = Layer(tuple(terms), bias, relative, absolute + rounding.absolute)
        return self._add(self._simplified(layer))

    def mark_greater(self, first: Symbols, second: Symbols) -> None:
        """Note that the last layer is the greater of these."""
        ones = np.ones((first.size, 1))
        rivals = tuple(self._simplified(self._sums(one, ones, EXACT)) for one in (first, second))
        self.layers[-1] = replace(self.layers[-1], rivals=rivals)

    def before_activation(self, layer: int) -> Symbols:
        return self._add(replace(self.layers[layer], activation=None))

    def unknown(self, size: int, opaque: Opaque) -> Symbols:
        self.opaque[len(self.layers)] = opaque
        return self._add(_empty(size))

    def places(self, symbols: Symbols) -> tuple[Array, Array]:
        """Each element's layer, which is -1 without a neuron, and its position there."""
        layers = np.searchsorted(self._starts, symbols.neuron, "right") - 1
        return layers, symbols.neuron - np.array(self._starts)[layers]

    def only_layer(self, symbols: Symbols) -> tuple[int, Array]:
        """The layer whose own neurons they all are, or else -1, and their positions there."""
        layers, positions = self.places(symbols)
        is_own = (layers == layers[0]) & (symbols.scale == 1) & (symbols.shift == 0)
        is_own &= ~self.has_slots(symbols) & (symbols.absolute < _MERE_ROUNDING)
        return int(layers[0]) if is_own.all() else -1, positions

    def needed(self) -> list[int]:
        """The layers that the last one depends on, and the inputs."""
        needed = {0, len(self.layers) - 1}
        for i in reversed(range(len(self.layers))):
            if i in needed:
                needed |= self.layers[i].sources
        return sorted(needed)

    def _add(self, layer: Layer) -> Symbols:
        self.layers.append(layer)
        self._starts.append(self._starts[-1] + len(layer))
        return self._neurons(len(self.layers) - 1)

    def _neurons(self, layer: int) -> Symbols:
        neuron = np.arange(*self._starts[layer : layer + 2])
        zeros = self.constants(np.zeros(len(neuron)))
        return zeros._replace(neuron=neuron, scale=np.ones(len(neuron))).bare()

    def _sums(self, symbols: Symbols, weights: Array, rounding: Rounding) -> Layer:
        share, sizes = rounding.relative + OWN_ROUNDING, np.abs(weights)
        shift, absolute = (
            part.reshape(weights.shape) for part in (symbols.shift, symbols.absolute)
        )
        errors = (sizes * (absolute + share * (np.abs(shift) + absolute))).sum(1)
        terms = (Term(source, one, one.absolute()) for source, one in self._maps(symbols, weights))
        return Layer(
            tuple(terms),
            torch.from_numpy((weights * shift).sum(1)),
            _compounded(share, float(symbols.relative.max(initial=0.0))),
            torch.from_numpy(errors + rounding.absolute),
        )

    def _maps(self, symbols: Symbols, weights: Array) -> Iterator[tuple[int, LinearMap]]:
        layers, positions = (part.reshape(weights.shape) for part in self.places(symbols))
        factors = weights * symbols.scale.reshape(weights.shape)
        for source in np.unique(layers[layers >= 0]).tolist():
            is_own = layers == source
            members = is_own.any(0)
            index, own = ((part * is_own)[:, members] for part in (positions, factors))
            yield source, _gather(own, index, len(self.layers[source]))
        if (has_slots := self.has_slots(symbols)).any():
            slots, owner = np.arange(self.depth - 1)[:, None], symbols.owner.clip(0)
            is_slot = has_slots & (slots < self._counts[owner])
            steps = np.where(is_slot, symbols.table[1:] - symbols.table[0], 0.0) * weights.ravel()
            index = (self._first_slots[owner] + slots) * is_slot
            own, index = (part.T.reshape(len(weights), -1) for part in (steps, index))
            yield 0, _gather(own, index, len(self.layers[0]))

    def _simplified(self, layer: Layer) -> Layer:
        """With the layers that have no activation multiplied in, and one matrix for a source."""
        terms, bias, absolute, inner_share = list[Term](), layer.bias, layer.absolute, 0.0
        for source, linear, magnitude in layer.terms:
            if isinstance(linear, Gather) and isinstance(magnitude, Gather):
                dense = linear.sources * len(layer)
                if dense <= min(linear.work, _MOST_DENSE):
                    linear, magnitude = linear.as_matrix(), magnitude.as_matrix()
            inner = self.layers[source]
            composed = _composed(inner, linear, magnitude, layer)
            if composed is None:
                terms.append(Term(source, linear, magnitude))
                continue
            terms += composed
            more_bias, more_error = _through(inner, linear, magnitude, layer.relative)
            bias, absolute = bias + more_bias, absolute + more_error
            inner_share = max(inner_share, inner.relative)
        return Layer(_merged(terms), bias, _compounded(layer.relative, inner_share), absolute)


def _empty(size: int) -> Layer:
    zeros = torch.from_numpy(np.zeros(size))
    return Layer((), zeros, 0.0, zeros)


def _compounded(outer: float, inner: float) -> float:
    return outer + inner * (1 + outer)


def _gather(weight: Array, index: Array, sources: int) -> LinearMap:
    weights = torch.from_numpy(np.ascontiguousarray(weight))
    if index.shape == (sources, 1) and (index[:, 0] == np.arange(sources)).all():
        return Scale(weights[:, 0])
    return Gather(weights, torch.from_numpy(np.ascontiguousarray(index)), sources)


def _is_identity(linear: LinearMap) -> bool:
    return isinstance(linear, Scale) and bool((linear.weight == 1).all())


def _is_dense(linear: LinearMap) -> bool:
    return isinstance(linear, Matrix) and linear.repeats == 1


def _before(first: LinearMap, matrix: LinearMap) -> Matrix:
    """One matrix for a map and then a matrix."""
    lines, size = matrix.weight.T, block_size(first.weight.numel())
    weight = in_blocks(lambda block: first.transposed(lines[block]), len(lines), size)
    return Matrix(weight.T.contiguous())


def _after(matrix: LinearMap, second: LinearMap) -> Matrix:
    """One matrix for a matrix and then a map."""
    lines, size = matrix.weight, block_size(second.weight.numel())
    return Matrix(in_blocks(lambda block: second.forward(lines[block]), len(lines), size))


def _composed(
    inner: Layer, linear: LinearMap, magnitude: LinearMap, outer: Layer
) -> list[Term] | None:
    """The terms of a map of a layer, over that layer's own sources, if those are no more work."""
    if inner.activation is not None or inner.rivals or not inner.terms:
        return None
    if all(_is_dense(term.map) for term in inner.terms) and len(outer) <= len(inner):
        return [
            Term(i, _after(one, linear), _after(size, magnitude)) for i, one, size in inner.terms
        ]
    if not (isinstance(linear, Scale) and isinstance(magnitude, Scale) and len(outer.terms) == 1):
        return None
    terms = []
    for source, one, size in inner.terms:
        scaled, scaled_size = linear.after(one), magnitude.after(size)
        if scaled is None or scaled_size is None:
            return None
        terms.append(Term(source, scaled, scaled_size))
    return terms


def _through(
    inner: Layer, linear: LinearMap, magnitude: LinearMap, share: float
) -> tuple[Tensor, Tensor]:
    """What a layer's bias and its absolute error become in a map that rounds by this share."""
    errors = (1 + share) * inner.absolute + share * inner.bias.abs()
    return linear.forward(inner.bias[None])[0], magnitude.forward(errors[None])[0]


def _merged(terms: Sequence[Term]) -> tuple[Term, ...]:
    dense: dict[int, Term] = {}
    for source, linear, magnitude in (term for term in terms if _is_dense(term.map)):
        if source in dense:
            linear = Matrix(linear.weight + dense[source].map.weight)
            magnitude = Matrix(magnitude.weight + dense[source].magnitude.weight)
        dense[source] = Term(source, linear, magnitude)
    return (*dense.values(), *(term for term in terms if not _is_dense(term.map)))
