"""The linear maps between a net's layers, on flat batches `[n, neurons]` in float64."""

import math
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import torch
from torch import Tensor

from xai_torch.devices import sent

# Work is counted in the multiplications of a matrix product. These take as long as so many.
_A_GATHERED_NUMBER, _A_CONVOLVED_NUMBER = 40, 4


@dataclass(frozen=True)
class _Weighted:
    weight: Tensor

    def absolute(self) -> Self:
        return replace(self, weight=self.weight.abs())

    def to(self, device: torch.device) -> Self:
        tensors = {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, **{name: sent(part, device) for name, part in tensors.items()})


@dataclass(frozen=True)
class Scale(_Weighted):
    """Each neuron times its own weight."""

    @property
    def work(self) -> int:
        return len(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight

    def transposed(self, y: Tensor) -> Tensor:
        return y * self.weight

    def after(self, first: "LinearMap") -> "LinearMap | None":
        """One map for both, if the first one's kind can hold these factors."""
        # A channel shares its weights, and so do the parts of a repeated matrix.
        if isinstance(first, Convolution):
            factors = self.weight.reshape(*first.after[:2], -1).transpose(0, 1).flatten(1)
        elif isinstance(first, Matrix):
            factors = self.weight.reshape(first.repeats, -1).T
        else:
            factors = self.weight[:, None]
        if not (factors == factors[:, :1]).all():
            return None
        trailing = 0 if isinstance(first, Matrix) else first.weight.ndim - 1
        return replace(first, weight=first.weight * factors[:, 0].reshape(-1, *[1] * trailing))


@dataclass(frozen=True)
class Matrix(_Weighted):
    """`x @ weight`, for each of `repeats` equal parts of `x`, such as the steps of a sequence."""

    repeats: int = 1

    @property
    def work(self) -> int:
        return self.weight.numel() * self.repeats

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self.weight)

    def transposed(self, y: Tensor) -> Tensor:
        return self._product(y, self.weight.T)

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.repeats == 1:
            return x @ weight
        return (x.reshape(len(x), self.repeats, len(weight)) @ weight).flatten(1)


@dataclass(frozen=True)
class Gather(_Weighted):
    """Sums of a few of `sources` neurons each. `index` and `weight` are `[sums, members]`."""

    index: Tensor
    sources: int

    @property
    def work(self) -> int:
        return _A_GATHERED_NUMBER * self.weight.numel()

    def forward(self, x: Tensor) -> Tensor:
        members = x.index_select(1, self.index.flatten()).reshape(len(x), *self.index.shape)
        return (members * self.weight).sum(2)

    def transposed(self, y: Tensor) -> Tensor:
        shares = (y[:, :, None] * self.weight).flatten(1)
        return y.new_zeros(len(y), self.sources).index_add_(1, self.index.flatten(), shares)

    def as_matrix(self) -> Matrix:
        zeros = self.weight.new_zeros(len(self.weight), self.sources)
        return Matrix(zeros.scatter_add_(1, self.index, self.weight).T.contiguous())


@dataclass(frozen=True)
class Convolution(_Weighted):
    """From the shape `before` to the shape `after`, both with a batch axis first."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @property
    def work(self) -> int:
        products = math.prod(self.after) * self.weight[0].numel()
        return _A_CONVOLVED_NUMBER * products + _A_GATHERED_NUMBER * products // self.after[1]

    def forward(self, x: Tensor) -> Tensor:
        no_extra = [0] * len(self.stride)
        return self._convolved(x, self.before, self.after, False, no_extra)

    def transposed(self, y: Tensor) -> Tensor:
        sizes = self.before[2:], self.weight.shape[2:], self.stride, self.padding, self.dilation
        # What a stride leaves over at the far edge.
        extra = [
            (size + 2 * padding - dilation * (kernel - 1) - 1) % stride
            for size, kernel, stride, padding, dilation in zip(*sizes, strict=True)
        ]
        return self._convolved(y, self.after, self.before, True, extra)

    def _convolved(
        self,
        x: Tensor,
        shape: tuple[int, ...],
        result: tuple[int, ...],
        is_transposed: bool,
        extra: list[int],
    ) -> Tensor:
        batch = x.reshape(len(x) * shape[0], *shape[1:])
        geometry = self.stride, self.padding, self.dilation, is_transposed, extra, self.groups
        convolved = torch.convolution(batch, self.weight, None, *geometry)
        return convolved.reshape(len(x), math.prod(result))


LinearMap: TypeAlias = Scale | Matrix | Gather | Convolution
