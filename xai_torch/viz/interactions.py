"""Pairs of players: as a matrix, or as arcs over an image or a sequence."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import PercentFormatter

from xai_torch.anova.screening import Screening, score_name
from xai_torch.data.terms import NamedTerm
from xai_torch.shapley.interactions import Interactions
from xai_torch.viz.canvas import Chart, draw_colour_bar, wrapped
from xai_torch.viz.dots import INK, LOWERS, RAISES
from xai_torch.viz.findings import leading_pairs
from xai_torch.viz.images import Numbers
from xai_torch.viz.regions import LINKS, Link, Scene
from xai_torch.viz.shapley import quantity_of
from xai_torch.wording import aligned, counted

if TYPE_CHECKING:
    from xai_torch.nim.surrogate import Surrogate

_MOST_PLAYERS, _MOST_WRITTEN = 16, 6
_EMPTY = "#e4e8ec"
_SIZES = LinearSegmentedColormap.from_list("sizes", ["#fbf7f2", RAISES, "#5c1f0a"]).with_extremes(
    bad=_EMPTY
)
_SIGNED = LinearSegmentedColormap.from_list("signed", [LOWERS, "white", RAISES]).with_extremes(
    bad=_EMPTY
)
# A share of the whole. Without it an additive model's rounding would fill the colour scale.
_LEAST_SCALE = 0.01


def links_chart(row: Interactions) -> Chart:
    """The strongest pairs of one image or sequence."""
    pairs = leading_pairs(row, LINKS)
    title = f"Interactions in {quantity_of(row.attribution)}"
    if pairs and not pairs[0].is_sure:
        title += ": none is clear of its error"
    largest = max((abs(pair.value) for pair in pairs), default=0)
    links = [
        Link(pair.players, pair.value, aligned(pair.value, largest, signed=True), pair.is_sure)
        for pair in pairs
    ]
    return Scene.of(row).links_chart(title, "What a pair adds beyond its two parts", links, True)


def matrix(result: Interactions) -> Chart:
    """One row's whole pairs, or their mean sizes. Main effects would drown them."""
    is_one, quantity = len(result) == 1, quantity_of(result.attribution)
    rows = result[:].values.cpu().numpy()
    values = rows[0] if is_one else np.abs(rows).sum(0) / max(len(rows), 1)
    pairs = np.where(np.eye(len(values), dtype=bool), np.nan, 2 * values)
    strength = np.nan_to_num(np.abs(pairs)).max(1)
    shown = np.sort(np.argsort(-strength, kind="stable")[:_MOST_PLAYERS])
    names = result[0].player_labels() if is_one else result.feature_names
    limit = max(strength.max(), _LEAST_SCALE * np.abs(values).max()) or 1.0
    title = f"Interactions in {quantity}"
    label = "What a pair adds beyond its two parts"
    if not is_one:
        title, label = (
            f"{title}, over {counted(len(result), 'row')}",
            "Mean size of the interaction",
        )
    if len(shown) < len(names):
        title += f": the strongest {len(shown)} of {len(names):,} players"

    def draw(axes: Axes) -> None:
        cells = pairs[np.ix_(shown, shown)]
        colours = {"cmap": _SIGNED if is_one else _SIZES, "vmin": -limit * is_one, "vmax": limit}
        draw_colour_bar(axes, _draw_matrix(axes, cells, [names[j] for j in shown], colours), label)
        if len(shown) <= _MOST_WRITTEN:
            for i, j in np.argwhere(np.isfinite(cells)):
                colour = "white" if abs(cells[i, j]) > 0.6 * limit else INK
                text = aligned(cells[i, j], limit, signed=is_one)
                axes.text(j, i, text, ha="center", va="center", fontsize=7, color=colour)

    return Chart(title, draw, 3.5)


def ranked_terms(screening: Screening, order: int) -> list[NamedTerm]:
    ranks = screening.scores.argsort(descending=True, stable=True).tolist()
    terms = [screening.candidates[i] for i in ranks]
    return [term for term in terms if len(term) == order]


def screening_matrix(screening: Screening, position: Mapping[str, int] | None = None) -> Chart:
    """The scores of the leading players' pairs, in the order of their `position`."""
    singles = [term[0] for term in screening.candidates if len(term) == 1]
    position = position or {name: j for j, name in enumerate(singles)}
    leaders = dict.fromkeys(chain(*ranked_terms(screening, 2), *ranked_terms(screening, 1)))
    names = sorted(list(leaders)[:_MOST_PLAYERS], key=position.__getitem__)
    scores = dict(zip(map(frozenset, screening.candidates), screening.scores.tolist(), strict=True))
    bounds = dict(zip(screening.candidates, screening.higher_order_scores.tolist(), strict=True))

    def share(a: str, b: str) -> float:
        """A pair that was not tested is blank, unless one of its players is in no interaction."""
        is_slight = min(bounds[a,], bounds[b,]) <= screening.threshold
        return np.nan if a == b else scores.get(frozenset((a, b)), 0.0 if is_slight else np.nan)

    shares = np.array([[share(a, b) for b in names] for a in names])
    are_shares = screening.estimator == "secant"
    return _shares_matrix(screening.quantity, score_name(screening), names, shares, are_shares)


def surrogate_matrix(nim: "Surrogate") -> Chart:
    """The shares of the variance that a surrogate gives to its leading players' pairs."""
    importance = nim.importance()
    pairs = {frozenset(term): share for term, share in importance.items() if len(term) == 2}
    leaders = dict.fromkeys(chain(*(term for term in importance if len(term) == 2), *importance))
    names = sorted(list(leaders)[:_MOST_PLAYERS], key=nim.players.names.index)
    shares = np.array([[pairs.get(frozenset((a, b)), 0.0) for b in names] for a in names])
    np.fill_diagonal(shares, np.nan)
    return _shares_matrix(nim._target.name, "Share of the model's variance", names, shares, True)


def _shares_matrix(
    quantity: str, label: str, names: Sequence[str], shares: Numbers, percent: bool
) -> Chart:
    def draw(axes: Axes) -> None:
        colours = {"cmap": _SIZES, "vmin": 0, "vmax": np.nanmax(shares, initial=_LEAST_SCALE)}
        cells = _draw_matrix(axes, shares, names, colours)
        draw_colour_bar(axes, cells, label)
        if percent:
            cells.colorbar.formatter = PercentFormatter(1)

    return Chart(f"Interactions in {quantity}", draw, 3.5)


def _draw_matrix(axes: Axes, cells: Numbers, names: Sequence[str], colours: dict[str, Any]) -> Any:
    labels = [wrapped(name, 20, 1) for name in names]
    # With a fixed aspect, the layout leaves too little room for the labels on both sides.
    drawn = axes.imshow(cells, aspect="auto", **colours)
    places = range(len(labels))
    axes.set_xticks(places, labels, fontsize=8, rotation=60, ha="right", rotation_mode="anchor")
    axes.set_yticks(places, labels, fontsize=8)
    axes.spines[:].set_visible(False)
    return drawn
