"""The NIM's layers: a grid of knots, an encoding of each player, and a network for each term.

Rows run along the last axis. Gathering a term's players then needs no join, and the batched
matmuls are faster. The names of parameters and persistent buffers are part of the saved format.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import compress, islice, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from xai_torch.blocks import block_size, blocks_of
from xai_torch.core.players import MAX_PLAYERS
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.data.terms import NamedTerm, Term, named, positions_of
from xai_torch.devices import to_device
from xai_torch.distributions.draws import stratified_positions, stream
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, listing
from xai_torch.wording import term_name

MAX_GRID_CELLS = 2**22
# A number's knots and a group's nodes for terms of each order, as shares of `knots`.
_KNOT_SHARES = {1: 1, 2: 1, 3: 1 / 2, 4: 1 / 8}
_GROUP_SHARES = {1: 4, 2: 4, 3: 1 / 2, 4: 1 / 8}
_PREDICT_CELLS = 2**15
_FREQUENCY_SPREAD = 12.0
_PLAYER_WIDTH = 32


class Grid(nn.Module):
    """Each player's nodes. They give a number its rank, and carry the means that purify a NIM.

    A number's nodes are knots, and a category's are its levels. The node after the last stands for
    a missing value. A *position* is a node's index, with a fraction where a number lies between
    two knots. A group's nodes are a stratified sample of its columns' joint values, or for terms of
    more than two players a part of that sample.

    Attributes:
        knots: `[features, nodes]` padded with +inf.
        counts: `[features]` knots in use.
        mass: `[features, nodes]` each node's share of the data. A value between two knots goes
            partly to both.
        groups: The features of each player that has several.
        group_rows: `[samples, features]` with each group's sample in its columns.
        group_mass: `[groups, samples]` their shares of the data.
    """

    knots: Tensor
    counts: Tensor
    mass: Tensor
    is_category: Tensor
    group_rows: Tensor
    group_mass: Tensor

    def __init__(
        self, schema: Schema, players: Partition, terms: Sequence[Term], knots: int
    ) -> None:
        super().__init__()
        for term in terms:
            if not fits_grid(schema, players, term, knots):
                name = term_name(named(term, players.names))
                raise InputError(f"The term {name} has too many levels or knots to purify.")
        order = max(map(len, terms), default=1)
        self.schema, self.players, self.resolution = schema, players, knots
        self._most_knots = int(knots * _KNOT_SHARES[order])
        self._most_group_nodes = int(knots * _GROUP_SHARES[order])
        self.first_feature = [features[0] for features in players.features]
        self.groups = {
            player: features
            for player, features in enumerate(players.features)
            if len(features) > 1
        }
        levels = np.array([len(feature.levels or ()) for feature in schema.features])
        shape = len(levels), 1 + max(self._most_knots, levels.max())
        buffers = {
            "knots": np.full(shape, np.inf),
            "counts": np.ones(len(levels), np.int64),
            "mass": np.zeros(shape),
        }
        if self.groups:
            samples = int(knots * _GROUP_SHARES[1])
            buffers["group_rows"] = np.zeros((samples, len(levels)))
            buffers["group_mass"] = np.zeros((len(self.groups), samples))
        for name, array in buffers.items():
            self.register_buffer(name, torch.from_numpy(array))
        self.register_buffer("is_category", torch.from_numpy(levels > 0), persistent=False)

    @property
    def is_fitted(self) -> bool:
        return bool(self.mass.any())

    def fit(self, rows: Tensor) -> None:
        marginals = Marginals(self.schema, rows)
        knots = [self._knots_of(marginals, j) for j in range(rows.shape[1])]
        self.knots = rows.new_full(self.knots.shape, torch.inf)
        for j, values in enumerate(knots):
            self.knots[j, : len(values)] = values
        self.counts = torch.tensor([len(values) for values in knots], device=rows.device)
        mass = torch.zeros_like(self.knots)
        for block in blocks_of(len(rows), block_size(4 * rows.shape[1])):
            positions = self.locate(rows[block]).T
            lower, fraction = positions.long(), positions % 1
            mass = mass.scatter_add(1, lower, 1 - fraction)
            mass = mass.scatter_add(1, lower + (fraction > 0), fraction)
        self.mass = mass / len(rows)
        if self.groups:
            self._fit_groups(rows)

    def locate(self, rows: Tensor) -> Tensor:
        """`[rows, features]` positions."""
        return locate(rows.T, self.knots, self.counts, self.is_category).T

    def nodes(self) -> tuple[Tensor, list[Tensor]]:
        """`[nodes, features]` positions, and each player's shares of the data on the first ones."""
        sizes = (self.counts + 1).tolist()
        mass = [self.mass[j, : sizes[j]] for j in self.first_feature]
        chosen = {}
        for number, player in enumerate(self.groups):
            chosen[player], mass[player] = self._group_nodes(number)
        steps = torch.arange(max(map(len, mass)), device=self.mass.device).double()
        positions = steps[:, None].repeat(1, len(sizes))
        if self.groups:
            sampled = self.locate(self.group_rows)
            for player, features in self.groups.items():
                positions[: len(chosen[player]), features] = sampled[:, features][chosen[player]]
        return positions, mass

    def notes(self, rows: Tensor) -> list[str]:
        """On the players that have values which the grid has not seen."""
        greatest = self.knots.gather(1, self.counts[:, None] - 1)[:, 0]
        least = self.knots[:, 0]
        # A concept or an activation rounds otherwise in another batch.
        slack = 1e-6 * (greatest - least)
        is_outside = ((rows < least - slack) | (rows > greatest + slack)).any(0)

        def names(flags: Tensor) -> str:
            return listing(compress(self.players.names, self.players.any(flags).tolist()))

        unseen, beyond = names(is_outside & self.is_category), names(is_outside & ~self.is_category)
        notes = []
        if unseen:
            notes.append(
                f"The surrogate has learnt nothing of the unseen levels in {unseen}, and reads "
                "them as missing values."
            )
        if beyond:
            notes.append(
                f"The surrogate is flat beyond the data's range, which is left in {beyond}."
            )
        return notes

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        """`[count, features]`, with each player at a node that is drawn by its mass."""
        unit = to_device(random.random((len(self.mass), count)), self.mass)
        nodes = torch.searchsorted(self.mass.cumsum(1), unit).minimum(self.counts[:, None])
        rows = self.knots.gather(1, nodes).nan_to_num(posinf=torch.nan).T
        for number, features in enumerate(self.groups.values()):
            ends = self.group_mass[number].cumsum(0)
            chosen = torch.searchsorted(ends, unit[features[0]] * ends[-1])
            rows[:, features] = self.group_rows[:, features][chosen]
        return rows

    def _knots_of(self, marginals: Marginals, feature: int) -> Tensor:
        device = marginals.ordered.device
        levels = self.schema.features[feature].levels
        if levels:
            return torch.arange(len(levels), device=device).double()
        distinct = marginals.distinct(feature)
        if len(distinct) <= self._most_knots:
            return distinct if len(distinct) else distinct.new_zeros(1)
        # Even spacing splits a long tail, whose variance would otherwise be put at its two ends.
        even = self._most_knots // 8
        places = torch.arange(1, even + 1, device=device) / (even + 1)
        spaced = distinct[0] + places * (distinct[-1] - distinct[0])
        by_distance = distinct[torch.searchsorted(distinct, spaced)]
        # Row quantiles follow the mass. Those of distinct values resolve what a frequent one hides.
        half = (self._most_knots - even) // 2
        steps = torch.arange(half, device=device)
        by_row = marginals.ordered[feature][steps * (marginals.present[feature] - 1) // (half - 1)]
        # These crowd toward the ends, where a ratio or a rare jump varies most among few rows.
        shares = np.sin(np.pi / 2 * (np.arange(half) + 0.5) / half) ** 2
        by_value = distinct[to_device((shares * len(distinct)).astype(int), distinct)]
        knots: Tensor = torch.unique(torch.cat([by_row, by_value, by_distance]))
        return knots

    def _group_nodes(self, number: int) -> tuple[Tensor, Tensor]:
        """Positions in a group's sample, and their shares of the data."""
        shares, most = self.group_mass[number], self._most_group_nodes
        count = int(shares.count_nonzero())
        if count <= most:
            return torch.arange(count, device=shares.device), shares[:count]
        # Neighbours in the sample are alike, so one from each stretch is a stratified sample too.
        places = (np.arange(most) + stream(0, "fewer group nodes", number).random(most)) / most
        chosen = torch.searchsorted(shares.cumsum(0), to_device(places, shares))
        return chosen.clamp(max=count - 1), shares.new_full((most,), 1 / most)

    def _fit_groups(self, rows: Tensor) -> None:
        ranks = (self.locate(rows) / self.counts).cpu().numpy()
        self.group_rows = rows.new_zeros(self.group_rows.shape)
        self.group_mass = rows.new_zeros(self.group_mass.shape)
        for number, features in enumerate(self.groups.values()):
            random = stream(0, "group nodes", number)
            chosen, sizes = _stratified_sample(ranks[:, features], len(self.group_rows), random)
            self.group_rows[: len(chosen), features] = rows[to_device(chosen, rows)][:, features]
            self.group_mass[number, : len(chosen)] = to_device(sizes / len(rows), rows)


def locate(columns: Tensor, knots: Tensor, counts: Tensor, is_category: Tensor) -> Tensor:
    """`[columns, rows]` positions, each column among its own `counts` knots.

    A number beyond the knots counts as the nearest, and an unseen category as missing.
    """
    x = columns.contiguous()
    last = counts[:, None] - 1
    lower = (torch.searchsorted(knots, x, right=True) - 1).clamp(min=0).minimum(last)
    left, right = knots.gather(1, lower), knots.gather(1, lower + 1)
    is_missing = x.isnan() | (is_category[:, None] & (x > last))
    between = lower + ((x - left) / (right - left)).clamp(0, 1)
    return torch.where(is_missing, last + 1, between)


def require_few_features(players: Partition) -> None:
    if not players.is_identity and len(players.ids) > MAX_PLAYERS:
        raise InputError(
            f"A NIM encodes each element of an input on its own, and takes up to {MAX_PLAYERS:,}, "
            f"not {len(players.ids):,}. Screening has no such limit."
        )


def purifiable(schema: Schema, players: Partition, terms: Sequence[NamedTerm]) -> list[NamedTerm]:
    """The screened terms that a NIM can hold, with a warning about the others."""
    positions = dict(zip(terms, positions_of(terms, players.names), strict=True))
    kept = [term for term in terms if fits_grid(schema, players, positions[term])]
    if len(kept) < len(terms):
        names = listing(term_name(term) for term in terms if term not in kept)
        warnings.warn(
            f"The surrogate leaves out terms that have too many levels: {names}.", stacklevel=4
        )
    return kept


def fits_grid(schema: Schema, players: Partition, term: Term, knots: int = 128) -> bool:
    """Whether a term has few enough combinations of nodes to be purified."""

    def nodes(player: int) -> float:
        first, *others = players.features[player]
        if others:
            return knots * _GROUP_SHARES[len(term)]
        return len(schema.features[first].levels or ()) or knots * _KNOT_SHARES[len(term)]

    return math.prod(map(nodes, term)) <= MAX_GRID_CELLS


def _stratified_sample(
    points: NDArray[np.float64], count: int, random: np.random.Generator
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Up to `count` of the points, and how many each stands for. Exact if no more are distinct."""
    _, first, sizes = np.unique(points, axis=0, return_index=True, return_counts=True)
    if len(first) <= count:
        return first, sizes
    return stratified_positions(points, np.arange(len(points)), np.var, count, random)


def _parameter(array: NDArray[np.float64]) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(array.astype(np.float32)))


class Encoder(nn.Module):
    """A number becomes its rank and learned Fourier features of it. Anything else is embedded.

    Where players are not single features, each is a learned linear map of its features' encodings.

    Attributes:
        width: Of one player's encoding.
    """

    is_category: Tensor
    first_entry: Tensor
    pooling: Tensor

    def __init__(
        self, schema: Schema, players: Partition, frequencies: int, random: np.random.Generator
    ) -> None:
        super().__init__()
        self.width = 1 + 2 * frequencies
        levels = np.array([len(feature.levels or ()) for feature in schema.features])
        first = np.cumsum([0, *(levels + 1)])
        embedding = random.normal(0, 0.5, (first[-1], self.width))
        embedding[first[1:] - 1] = 0
        self.embedding = _parameter(embedding)
        shape = len(levels), frequencies, 1
        self.frequencies = _parameter(random.normal(0, _FREQUENCY_SPREAD, shape))
        self.register_buffer("is_category", torch.from_numpy(levels > 0), persistent=False)
        self.register_buffer("first_entry", torch.from_numpy(first[:-1]), persistent=False)
        self.projection: nn.Parameter | None = None
        if not players.is_identity:
            shape = len(levels), max(self.width, _PLAYER_WIDTH), self.width
            self.projection = _parameter(random.normal(0, self.width**-0.5, shape))
            self.width = shape[1]
            members = players.ids == np.arange(len(players))[:, None]
            pooling = members / np.sqrt(members.sum(1, keepdims=True))
            self.register_buffer("pooling", torch.from_numpy(pooling).float(), persistent=False)

    def forward(self, positions: Tensor, counts: Tensor) -> Tensor:
        """`[players, width, rows]` from `[rows, features]` positions among `counts` knots."""
        positions, counts = positions.T, counts[:, None]
        rank = (2 * positions / (counts - 1).clamp(min=1) - 1).to(self.frequencies.dtype)[:, None]
        nodes = positions.long().minimum(counts)
        if rank.device != self.frequencies.device:
            # The weights' device has no float64, so the grid is on the host.
            rank, nodes, counts = (one.to(self.frequencies.device) for one in (rank, nodes, counts))
        is_category = self.is_category[:, None]
        angles = rank * self.frequencies
        fourier = torch.cat([rank, angles.sin(), angles.cos()], 1)
        entry = self.first_entry[:, None] + nodes * is_category
        embedded = nn.functional.embedding(entry, self.embedding).mT
        is_embedded = is_category | (nodes == counts)
        encodings = torch.where(is_embedded[:, None], embedded, fourier)
        if self.projection is None:
            return encodings
        return torch.einsum("pf,fwr->pwr", self.pooling, self.projection @ encodings)


class Subnets(nn.Module):
    """All maximal terms' networks with their weights stacked, so a layer is one batched matmul.

    Args:
        widths: Of one player's encoding, of the hidden layers, and of the output.
    """

    members: Tensor

    def __init__(
        self,
        terms: Sequence[Term],
        widths: Sequence[int],
        players: int,
        are_logits: bool,
        random: np.random.Generator,
    ) -> None:
        super().__init__()
        self.terms = terms
        # Cross-entropy cannot see what moves all logits alike, so training would leave noise there.
        self._is_centred = are_logits and widths[-1] > 1
        order = max(map(len, terms), default=1)
        # A smaller term is padded with a player past the last, whose encoding is 0.
        members = np.full((len(terms), order), players, np.int64)
        for number, term in enumerate(terms):
            members[number, : len(term)] = term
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
        """`[subnets, rows, outputs]` from `[players, width, rows]`."""
        padded = torch.cat([encodings, torch.zeros_like(encodings[:1])]).flatten(1)
        shape = len(self.members), self.weights[0].shape[2], encodings.shape[2]
        inputs = padded.index_select(0, self.members.flatten()).reshape(shape)
        return self._finish(torch.baddbmm(self.biases[0], self.weights[0], inputs), slice(None))

    @property
    def is_zero(self) -> bool:
        """Whether they add nothing, as after a NIM is solved for and before it is trained."""
        return not (self.weights[-1].any() or self.biases[-1].any())

    @torch.no_grad()
    def rescale(self, factor: float) -> None:
        """Multiply every network's output."""
        self.weights[-1].mul_(factor)
        self.biases[-1].mul_(factor)

    def blocks(self, rows: Tensor, factor: int = 1) -> Iterator[slice]:
        """Of as many rows as are worth running at once."""
        width = max(len(self.terms), rows.shape[1])
        return blocks_of(len(rows), max(64, factor * _PREDICT_CELLS // width))

    def first_layer(self, subnet: int, player: int, encoding: Tensor) -> Tensor:
        """`[hidden, n]` what a player's `[width, n]` encodings add to a subnet's first layer."""
        start = self.terms[subnet].index(player) * len(encoding)
        added: Tensor = self.weights[0][subnet, :, start : start + len(encoding)] @ encoding
        return added

    def on_grid(self, subnet: int, axes: Sequence[Tensor]) -> Tensor:
        """`[*nodes, outputs]`: one subnet on all combinations of `[hidden, nodes]` first layers."""
        hidden = self.biases[0][subnet]
        for axis in axes:
            hidden = (hidden[:, :, None] + axis[:, None]).flatten(1)
        values = self._finish(hidden[None], slice(subnet, subnet + 1))
        return values.reshape(*(axis.shape[1] for axis in axes), values.shape[-1])

    def _finish(self, hidden: Tensor, subnets: slice) -> Tensor:
        for weight, bias in islice(zip(self.weights, self.biases, strict=True), 1, None):
            hidden = torch.baddbmm(bias[subnets], weight[subnets], hidden.relu())
        return (hidden - hidden.mean(1, keepdim=True) if self._is_centred else hidden).mT
