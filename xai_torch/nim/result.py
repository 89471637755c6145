"""A NIM's terms on rows and on their grids, and what it writes of them to TensorBoard."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.blocks import joined
from xai_torch.core.differences import membership
from xai_torch.core.explanation import Explanation
from xai_torch.data.features import Feature
from xai_torch.data.terms import NamedTerm, named, positions_of
from xai_torch.errors import InputError, require_choice
from xai_torch.models.targets import Target, pick
from xai_torch.nim.network import Grid
from xai_torch.nim.purification import Purified
from xai_torch.rules.conditions import value_text
from xai_torch.wording import aligned, board_tag, board_text, ranked, table, term_name

_LOGGED_TERMS = 30
_FEW_KNOTS = 12
_PIXELS = 256


@dataclass(frozen=True, eq=False, repr=False)
class TermContributions(Explanation):
    """A NIM's prediction as a sum. It is exact for the NIM, and as true as its `fidelity` says.

    Attributes:
        terms: Tuples of the players' names.
        values: `[n, terms]` each term's value.
        base_values: `[n]` the constant term.
        predictions: `[n]` the constant plus all terms.
        quantity: What the values add up to, with `{}` for the target.
    """

    _weights: ClassVar[str] = "player_values"

    terms: list[NamedTerm]
    values: Tensor
    base_values: Tensor
    predictions: Tensor
    quantity: str

    @property
    def player_values(self) -> Tensor:
        """`[n, players]` with each term split equally among its players, as `to_input` shows."""
        names = self.feature_names
        members = membership(positions_of(self.terms, names), len(names))
        return self.values @ self.values.new_tensor(members / members.sum(1, keepdims=True))

    def _describe(self) -> str:
        lines = largest_terms(self, 6)
        largest = max((abs(value) for _, value, _ in lines), default=0.0)
        cells = [(name, aligned(value, largest, signed=True), "") for name, value, _ in lines]
        start = aligned(float(self.base_values), largest)
        end = aligned(float(self.predictions), largest)
        quantity = self.quantity.format(self.target)
        return f"The surrogate's terms take {quantity} from {start} to {end}:\n{table(cells)}"

    def _frame(self) -> pd.DataFrame:
        rows = np.repeat(np.arange(len(self)), len(self.terms))
        frame = pd.DataFrame({"row": rows, "term": self.terms * len(self)})
        return frame.assign(target=self.target[rows], value=self.values.cpu().numpy().ravel())


def contributions(
    purified: Purified, rows: Tensor, sums: Tensor, fitted: Target, given: Any, notes: list[str]
) -> TermContributions:
    """Split a NIM's `sums`, for the `given` target or else the one that it was `fitted` to."""
    targets = _targets(fitted, sums, given)
    columns = targets if fitted.index is None else torch.zeros_like(targets)
    parts = (pick(purified.values(rows[block]), columns[block]) for block in purified.blocks(rows))
    values = joined(parts, len(rows))
    base_values, predictions = purified.mean[columns], pick(sums, columns)
    if fitted.index is not None and given is not None:
        # The other class has `1 - p`, or the opposite log-odds.
        is_other, whole = targets != fitted.index, float(fitted.is_probability)
        values = torch.where(is_other[:, None], -values, values)
        base_values = torch.where(is_other, whole - base_values, base_values)
        predictions = torch.where(is_other, whole - predictions, predictions)
    decided = predictions[:, None] if fitted.outputs.classes is None else sums
    players = purified.grid.players
    return TermContributions(
        schema=purified.grid.schema,
        players=players,
        rows=rows,
        target=fitted.outputs.labels(targets).astype(object),
        predicted_class=_predicted_classes(fitted, decided),
        notes=(*notes, *fitted.outputs.cutoff_notes),
        terms=[named(term, players.names) for term in purified.terms],
        values=values,
        base_values=base_values,
        predictions=predictions,
        quantity=fitted.quantity,
    )


def _targets(fitted: Target, sums: Tensor, given: Any) -> Tensor:
    """`[n]` the index of the class or output to explain."""
    default = sums.argmax(1)
    if fitted.outputs.classes is None or len(fitted.labels) == 2:
        default.fill_(int(fitted.outputs.classes is not None))
    targets = fitted.targets(default, given)
    if given is None or fitted.index is None or _has_complement(fitted):
        return targets
    if (targets != fitted.index).any():
        raise InputError(
            f"This NIM was fitted to {fitted.name} alone. To explain another, fit one without "
            "`target`."
        )
    return targets


def _has_complement(target: Target) -> bool:
    """Whether one class's number gives the other's, as `1 - p` or as the opposite log-odds."""
    outputs = target.outputs
    if outputs.classes is None or len(outputs.classes) > 2 or outputs.is_multilabel:
        return False
    return target.is_probability or outputs.width == 1


def _predicted_classes(target: Target, values: Tensor) -> NDArray[Any]:
    """The class that `[n, len(target.labels)]` values point to; for a regressor, the first."""
    outputs = target.outputs
    if outputs.classes is None:
        return values[:, 0].cpu().numpy()
    # The values are on the target's scale, which need not be the model's.
    kind = "probability" if target.is_probability else "logit"
    on_scale = replace(outputs, kind=kind, width=values.shape[1], border=0.0)
    if target.index is None and not outputs.is_multilabel:
        return outputs.labels(on_scale.top_class(values))
    if not _has_complement(target):
        # Labels do not exclude each other, and one class's score does not say which class wins.
        return np.full(len(values), None)
    if target.index == 0:
        values = 1 - values if target.is_probability else -values
    return outputs.labels(on_scale.top_class(values))


def largest_terms(row: TermContributions, most: int) -> list[tuple[str, float, float]]:
    label = dict(zip(row.feature_names, row.player_labels(), strict=True))
    names = [" and ".join(map(label.__getitem__, term)) for term in row.terms]
    return ranked(names, row.values.tolist(), [0.0] * len(names), most)


@dataclass(frozen=True, eq=False)
class Shape:
    """A purified term on its grid. Along each feature, the last node stands for a missing value.

    Attributes:
        knots: For each feature, its values or level codes.
        mass: For each feature, each node's share of the data.
        values: `[*nodes, outputs]`.
        labels: The class or index of each output.
        outputs: The outputs that the term moves most, in order. Two classes mirror each other, so
            one says it all.
    """

    features: list[Feature]
    knots: list[NDArray[np.float64]]
    mass: list[NDArray[np.float64]]
    values: NDArray[np.float64]
    labels: list[Any]
    outputs: list[int]
    quantity: str

    def quantile_nodes(self, axis: int, shares: NDArray[np.float64]) -> NDArray[np.intp]:
        """The knots below which these shares of a feature's present values lie."""
        mass = self.mass[axis][:-1]
        nodes = np.searchsorted(np.cumsum(mass), shares * mass.sum())
        return np.asarray(nodes.clip(max=len(mass) - 1))

    def smoothed(self, width: float) -> "Shape":
        """Numbers get a local linear fit, under a Gaussian that spans `width` of the data."""
        values = self.values
        for axis, feature in enumerate(self.features):
            if width and feature.levels is None and len(self.knots[axis]) > _FEW_KNOTS:
                smoother = _smoother(self.knots[axis], self.mass[axis][:-1], width)
                values = np.moveaxis(np.tensordot(smoother, values, (1, axis)), 0, axis)
        return replace(self, values=values)


def has_shape(grid: Grid, name: NamedTerm) -> bool:
    """A group has no axis to be drawn along."""
    return grid.groups.keys().isdisjoint(map(grid.players.names.index, name))


def shape_of(purified: Purified, fitted: Target, name: NamedTerm, given: Any = None) -> Shape:
    grid, labels = purified.grid, fitted.labels
    (term,) = positions_of([name], grid.players.names)
    if given is not None:
        texts = list(map(str, labels))
        require_choice("target", str(given), texts)
        outputs = [texts.index(str(given))]
    elif fitted.outputs.classes is not None and len(labels) == 2:
        outputs = [1]
    else:
        outputs = purified.variances[term].argsort(descending=True).tolist()
    features = [grid.first_feature[player] for player in term]
    counts = grid.counts.tolist()
    return Shape(
        features=[grid.schema.features[j] for j in features],
        knots=[grid.knots[j, : counts[j]].cpu().numpy() for j in features],
        mass=[grid.mass[j, : counts[j] + 1].cpu().numpy() for j in features],
        values=purified.table(term).cpu().numpy(),
        labels=labels,
        outputs=outputs,
        quantity=fitted.quantity,
    )


def _smoother(
    knots: NDArray[np.float64], mass: NDArray[np.float64], width: float
) -> NDArray[np.float64]:
    """`[nodes, nodes]` weights that keep a straight line as it is, and the missing value too."""
    rank = (np.cumsum(mass) - mass / 2) / mass.sum()
    # Where one value holds most rows, the others share a sliver of the ranks, and a step among
    # them would be lost.
    place = np.linspace(0, 1, len(knots))
    distance = np.maximum(np.abs(rank[:, None] - rank), np.abs(place[:, None] - place))
    weights = mass * np.exp(-0.5 * (distance / width) ** 2)
    weights /= weights.sum(1, keepdims=True)
    offsets = knots - knots[:, None]
    mean = (weights * offsets).sum(1, keepdims=True)
    variance = (weights * (offsets - mean) ** 2).sum(1, keepdims=True)
    slopes = weights * (offsets - mean) / np.where(variance > 0, variance, np.inf)
    smoother = np.eye(len(knots) + 1)
    smoother[:-1, :-1] = weights - slopes * mean
    return smoother


def write_importance(shares: Mapping[NamedTerm, float], writer: Any, step: int) -> None:
    for rank, (term, share) in enumerate(islice(shares.items(), _LOGGED_TERMS)):
        writer.add_scalar(board_tag("importance", rank, term_name(term)), share, step)


def write_shapes(
    purified: Purified, fitted: Target, terms: Iterable[NamedTerm], writer: Any, step: int
) -> None:
    drawn = [term for term in terms if len(term) <= 2 and has_shape(purified.grid, term)]
    for rank, term in enumerate(drawn[:_LOGGED_TERMS]):
        tag = board_tag("shapes", rank, term_name(term))
        _write_shape(shape_of(purified, fitted, term), tag, writer, step)


def _write_shape(shape: Shape, tag: str, writer: Any, step: int) -> None:
    """A number as a curve over its percentiles, a category as text, and a pair as an image."""
    values, feature = shape.values[..., shape.outputs[0]], shape.features[0]
    if len(shape.features) == 2:
        writer.add_image(tag, _pixels(shape), step)
    elif feature.levels is None:
        curve = values[shape.quantile_nodes(0, np.linspace(0, 1, 101))]
        for percentile, value in enumerate(curve):
            writer.add_scalar(f"{tag}_by_percentile", value, percentile)
    else:
        nodes = zip([*shape.knots[0].tolist(), np.nan], values, shape.mass[0], strict=True)
        lines = [
            f"{value:+.4g}  {value_text(feature, code)}" for code, value, mass in nodes if mass
        ]
        writer.add_text(tag, board_text(lines), step)


def _pixels(shape: Shape) -> NDArray[np.float64]:
    """`[3, height, width]`: red raises the output. The first feature runs up, the second right."""
    shares = np.linspace(0, 1, _PIXELS)
    rows, columns = shape.quantile_nodes(0, shares), shape.quantile_nodes(1, shares)
    values = shape.values[..., shape.outputs[0]][np.ix_(rows[::-1], columns)]
    values = values / (np.abs(values).max() or 1)
    return np.stack([1 + values.clip(max=0), 1 - np.abs(values), 1 - values.clip(min=0)])
