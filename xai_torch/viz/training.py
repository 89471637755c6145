"""One moment of a training run in TensorBoard. Tags depend on the columns alone, so each makes one curve."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from xai_torch.anova.screening import Screening
from xai_torch.data.terms import NamedTerm
from xai_torch.shapley.result import Attribution
from xai_torch.viz.canvas import Chart, pixels_of
from xai_torch.viz.pictures import pair_map
from xai_torch.wording import board_name, board_tag, board_text, term_name

_FEATURES, _PAIRS, _A_ROW, _MAPPED = 30, 15, 5, 16


def leading_terms(screening: Screening, attribution: Attribution) -> set[NamedTerm]:
    """The strongest features and pairs, and the features that move each row most."""
    names, largest = (
        attribution.feature_names,
        attribution.values.abs().argsort(dim=1, descending=True)[:, :_A_ROW],
    )
    own = [(names[j],) for j in largest.flatten().tolist()]
    return {*_ranked(screening, 1)[:_FEATURES], *_ranked(screening, 2)[:_PAIRS], *own}


def write_step(
    writer: Any,
    step: int,
    screening: Screening,
    scores: Mapping[NamedTerm, float],
    attribution: Attribution,
) -> None:
    position = {name: j for j, name in enumerate(attribution.feature_names)}
    for term, score in scores.items():
        group = "feature_strength" if len(term) == 1 else "interaction_strength"
        places = "_".join(f"{position[name]:02d}" for name in term)
        writer.add_scalar(f"{group}/{places}_{board_name(term_name(term))}", score, step)
    for number, row in enumerate(attribution):
        # With the class in the tag, a row whose predicted class changes starts new curves.
        group = f"shapley_row_{number}_{board_name(row.quantity.format(row.target))}"
        for name, value in zip(position, row.values.tolist(), strict=True):
            if (name,) in scores:
                writer.add_scalar(board_tag(group, position[name], name), value, step)
    writer.add_image(
        "interactions/heat_map", pixels_of(_heat_map(screening, position)), step, dataformats="HWC"
    )
    writer.add_text("interactions/screening", board_text([str(screening)]), step)
    writer.flush()


def _ranked(screening: Screening, order: int) -> list[NamedTerm]:
    terms = (
        screening.candidates[i]
        for i in screening.scores.argsort(descending=True, stable=True).tolist()
    )
    return [term for term in terms if len(term) == order]


def _heat_map(screening: Screening, position: Mapping[str, int]) -> Chart:
    leaders = list(dict.fromkeys(chain(*_ranked(screening, 2), *_ranked(screening, 1))))
    names = sorted(leaders[:_MAPPED], key=position.__getitem__)
    scores = dict(zip(map(frozenset, screening.candidates), screening.scores.tolist(), strict=True))
    # A pair that was not tested is below the threshold.
    shares = [
        [np.nan if a == b else scores.get(frozenset((a, b)), 0.0) for b in names] for a in names
    ]
    return pair_map(f"Interactions in {screening.quantity}", names, np.array(shares))
