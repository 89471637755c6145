"""The NIM's layers: one encoding for each feature, and one small network for each maximal term.

Rows run along the last axis. Gathering a term's features then needs no join, and the batched matmuls are faster.
"""

from collections.abc import Sequence
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from xai_torch.anova.terms import Term
from xai_torch.data.schema import Schema

_FREQUENCY_SPREAD = 12.0


def _parameter(array: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(array.astype(np.float32)))


class Encoder(nn.Module):
    """A number becomes its rank and learned waves of it. A level, and a gap, get an embedding."""

    is_category: Tensor
    first_entry: Tensor

    def __init__(self, schema: Schema, waves: int, random: np.random.Generator) -> None:
        super().__init__()
        levels = np.array([len(feature.levels or ()) for feature in schema.features])
        first = np.cumsum([0, *(levels + 1)])
        embedding = random.normal(0, 0.5, (first[-1], 1 + 2 * waves))
        embedding[first[1:] - 1] = 0
        self.embedding = _parameter(embedding)
        self.frequencies = _parameter(random.normal(0, _FREQUENCY_SPREAD, (len(levels), waves, 1)))
        self.register_buffer("is_category", torch.from_numpy(levels > 0), persistent=False)
        self.register_buffer("first_entry", torch.from_numpy(first[:-1]), persistent=False)

    def forward(self, positions: Tensor, counts: Tensor) -> Tensor:
        """`[features, width, rows]` from `[rows, features]` positions on a grid with `counts` knots."""
        positions, counts, is_category = positions.T, counts[:, None], self.is_category[:, None]
        rank = (2 * positions / (counts - 1).clamp(min=1) - 1).to(self.frequencies.dtype)[:, None]
        angles = rank * self.frequencies
        waves = torch.cat([rank, angles.sin(), angles.cos()], 1)
        entry = self.first_entry[:, None] + positions.long().minimum(counts) * is_category
        is_embedded = is_category | (positions >= counts)
        return torch.where(
            is_embedded[:, None], nn.functional.embedding(entry, self.embedding).mT, waves
        )


class Subnets(nn.Module):
    """All terms' networks with their weights stacked, so that a layer is one batched matmul.

    Args:
        widths: Of one feature's encoding, of the hidden layers, and of the output.
    """

    members: Tensor

    def __init__(
        self,
        terms: Sequence[Term],
        widths: Sequence[int],
        features: int,
        are_logits: bool,
        random: np.random.Generator,
    ) -> None:
        super().__init__()
        # Cross-entropy cannot see what moves all logits alike, so training would leave noise there.
        self._is_centred = are_logits and widths[-1] > 1
        order = max(map(len, terms), default=1)
        # A smaller term is padded with a feature past the last, whose encoding is 0.
        members = np.array(
            [[*term, *[features] * (order - len(term))] for term in terms], np.int64
        ).reshape(-1, order)
        self.register_buffer("members", torch.from_numpy(members), persistent=False)
        shapes = list(pairwise([order * widths[0], *widths[1:]]))
        weights = [
            random.uniform(-1, 1, (len(terms), outputs, inputs)) / np.sqrt(inputs)
            for inputs, outputs in shapes
        ]
        # Many subnets add up, so each starts small.
        weights[-1] /= max(len(terms), 1) ** 0.5
        self.weights = nn.ParameterList(map(_parameter, weights))
        self.biases = nn.ParameterList(
            _parameter(np.zeros((len(terms), outputs, 1))) for _, outputs in shapes
        )

    def forward(self, encodings: Tensor) -> Tensor:
        """`[subnets, rows, outputs]` from `[features, width, rows]`."""
        padded = torch.cat([encodings, torch.zeros_like(encodings[:1])]).flatten(1)
        shape = len(self.members), self.weights[0].shape[2], encodings.shape[2]
        inputs = padded.index_select(0, self.members.flatten()).reshape(shape)
        return self._finish(torch.baddbmm(self.biases[0], self.weights[0], inputs), slice(None))

    def on_grid(self, subnet: int, encodings: Sequence[Tensor]) -> Tensor:
        """`[*nodes, outputs]`: one subnet on all combinations of its features' `[width, nodes]` encodings."""
        first = self.biases[0][subnet]
        for axis, encoding in enumerate(encodings):
            own = (
                self.weights[0][subnet, :, axis * len(encoding) : (axis + 1) * len(encoding)]
                @ encoding
            )
            first = (first[:, :, None] + own[:, None]).flatten(1)
        return self._finish(first[None], slice(subnet, subnet + 1)).reshape(
            *(own.shape[1] for own in encodings), -1
        )

    def _finish(self, hidden: Tensor, subnets: slice) -> Tensor:
        for weight, bias in islice(zip(self.weights, self.biases, strict=True), 1, None):
            hidden = torch.baddbmm(bias[subnets], weight[subnets], hidden.relu())
        return (hidden - hidden.mean(1, keepdim=True) if self._is_centred else hidden).mT
