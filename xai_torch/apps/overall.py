"""What a report says of the model as a whole, beyond the four methods' own results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from xai_torch.apps import effects
from xai_torch.apps.cohorts import Evidence, cohorts_of, with_each_cohort
from xai_torch.apps.columns import CohortColumn
from xai_torch.apps.quality import Scored, quality_of, scored
from xai_torch.calibration.local import CalibratedExplainer
from xai_torch.calibration.reliability import can_cross_validate, cross_scored, row_scores
from xai_torch.core.game import Game
from xai_torch.data.layouts import Encoded, Table
from xai_torch.devices import to_device
from xai_torch.distributions.draws import stream
from xai_torch.shapley.explainer import LogicSHAP
from xai_torch.shapley.result import Attribution
from xai_torch.viz.aggregates import Cohorts, Domain, Effects, Quality


class Overall(NamedTuple):
    """Fields of `Findings`."""

    quality: Quality | None
    effects: Effects | None
    cohorts: list[Cohorts]
    domains: list[Domain]


def overall_findings(
    game: Game,
    data: Tensor,
    explainers: Mapping[str, Any],
    build_shap: Callable[..., LogicSHAP],
    explained: Attribution | None,
    is_all: bool,
    calibration: tuple[Table, Any] | None,
    test: tuple[Table, Any] | None,
    columns: Sequence[CohortColumn],
    seed: int,
) -> Overall:
    """`explained` are the Shapley values of the report's rows, which `is_all` if they all are."""
    labelled = test or calibration
    answers = None if labelled is None else scored(game, *labelled)
    answers = answers if answers is not None and len(answers.truth) else None
    positions = np.arange(len(data))
    if game.rules:
        is_possible = game.rules.obeyed(data)
        data, positions = data[is_possible], positions[is_possible.cpu().numpy()]
    domains = effects.domains_of(game.box.schema, data)

    shap, count = explainers.get("shapley"), 0
    if shap is not None and not is_all:
        shap, count = effects.for_a_sample(shap, build_shap)
    order = stream(seed, "overall").permutation(len(data))
    cohorts = [column.data.codes[positions] for column in columns]
    chosen, sampled, found = order[:0], None, None
    if shap is not None and count:
        chosen = with_each_cohort(order[:count], order, cohorts)
        sampled = shap.explain(Encoded(data[to_device(chosen, data)]))
        if shap is not explainers["shapley"]:
            sampled = _centred(sampled, shap, count)
    if sampled is not None:
        found = effects.effects_of(sampled[:count], domains, is_sample=True, are_explained=False)
    elif explained is not None and len(explained) and not explained.players.varies:
        found = effects.effects_of(explained, domains, is_sample=is_all, are_explained=True)

    by_cohort = []
    if columns:
        calibrated = _calibrated(explainers.get("calibration"), answers, test is not None)
        for column, codes in zip(columns, cohorts, strict=True):
            values, members = None, codes
            if sampled is not None:
                # Rows that were added for another column's small cohorts would skew these means.
                is_own = np.isin(chosen, with_each_cohort(order[:count], order, [codes]))
                values, members = sampled[np.flatnonzero(is_own).tolist()], codes[chosen[is_own]]
            elif is_all and found is not None and not game.box.schema.is_bag:
                # The command explains all of a file, of which the data is a part.
                values, members = explained, codes if column.rows is None else column.rows.codes
            evidence = Evidence(game, data, positions, answers, calibrated, values, members, seed)
            by_cohort.append(cohorts_of(column, evidence))
    quality = None if answers is None else quality_of(game.box, answers)
    return Overall(quality, found, by_cohort, domains)


def _centred(result: Attribution, shap: LogicSHAP, count: int) -> Attribution:
    """Over the data a player's values average 0, so any mean is a small background's error."""
    game = shap._game
    if game.rules or shap._membership or game.distribution or game.target.index is None:
        return result
    values = result.values - result.values[:count].mean(0)
    # The error that all rows share is now that of the sample's mean.
    stderr = (values[:count].std(0) / count**0.5).expand_as(values)
    return replace(result, values=values, stderr=stderr)


def _calibrated(
    explainer: CalibratedExplainer | None, answers: Scored | None, is_test: bool
) -> pd.DataFrame | None:
    """A line for each labelled row, from a calibrator that was not fitted to it."""
    if explainer is None or answers is None:
        return None
    task = explainer._task
    if is_test:
        truth = to_device(answers.truth, answers.rows)
        frame = row_scores(explainer._calibration, answers.rows, truth)
    elif can_cross_validate(task):
        frame = cross_scored(task.for_scoring()).sort_index()
    else:
        return None
    return frame.rename(columns={task.confidence: "inside"})
