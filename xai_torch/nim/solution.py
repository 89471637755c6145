"""From labelled rows to a NIM's tables, and to the triples that those leave out."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from xai_torch.data.terms import Term
from xai_torch.nim.design import Columns
from xai_torch.nim.distillation import DistillationData, Label, Schedule
from xai_torch.nim.network import Grid, fits_grid
from xai_torch.nim.solver import Solver
from xai_torch.nim.tables import Tables
from xai_torch.nim.tails import Tails
from xai_torch.progress import progress_bar

_COARSE_STEPS, _FINE_STEPS = 7, 20
# The corners of correlated tails converge last, and are a small part of the loss.
_TAIL_STEPS, _TAIL_GAIN = 60, 5e-4
# A direction of the outputs with less of their variance is rounding error.
_LEAST_VARIANCE = 1e-12
# Triples are sought if the terms miss more than this share of the variance on the shuffled rows
# that were fitted. On new ones that is about a tenth.
_MOST_MISSED = 0.08
_MOST_CANDIDATES = 1000


class Solution:
    """The penalised least-squares fit of `terms`, with all their parts, to the source's labels.

    Args:
        grid: With the finest knots. Each of its players is one feature.
        label: For further rows in the tails, if the source has none yet.

    Attributes:
        source: With those rows, if they were needed.
        missed: The root mean square of the residuals, over the labels' standard deviation.
    """

    def __init__(
        self,
        grid: Grid,
        terms: Sequence[Term],
        source: DistillationData,
        schedule: Schedule,
        label: Label | None,
    ) -> None:
        self._grid, self._terms, self.source = grid, terms, source
        labels = source.pool.labels.cpu().numpy()
        self._mean = labels.mean(0)
        centred = labels - self._mean
        # Two classes mirror each other, so only one direction is solved for.
        variances, directions = np.linalg.eigh(centred.T @ centred / len(labels))
        directions = directions[:, variances > _LEAST_VARIANCE * variances.sum()]
        spread = np.sqrt(variances.sum())
        self._to_outputs, self._to_targets = spread * directions.T, directions / spread
        with progress_bar("Fitting the surrogate", 3, schedule.progress, "rounds") as bar:
            # Further rows would tear a group's columns apart.
            if label is None or grid.groups:
                solver = self._coarse(schedule)
            else:
                solver = self._coarse_with_tails(schedule, label)
            solver.refine()
            bar.update()
            # The second round's penalties know what the finer tables found.
            for _ in range(2):
                if self.source.is_thorough:
                    solver.descend(_TAIL_STEPS, _TAIL_GAIN)
                else:
                    solver.descend(_FINE_STEPS)
                bar.update()
        self._solver = solver
        errors = np.square(solver.residuals).sum(1)
        self.missed = float(np.sqrt(self.source.row_weights(schedule) @ errors))

    def constant(self) -> Tensor:
        """`[outputs]`."""
        return torch.from_numpy(self._mean + self._solver.constant @ self._to_outputs)

    def tables(self) -> Tables:
        design, coefficients = self._solver.design, self._solver.coefficients
        members = [axis for axes in design.axes.values() for axis in axes]
        numbers = {axis: number for number, axis in enumerate(dict.fromkeys(members))}
        knots = np.full((len(numbers), max(len(axis.mass) for axis in numbers)), np.inf)
        for axis, number in numbers.items():
            knots[number, : len(axis.knots)] = axis.knots
        variances = [
            np.square(self._to_outputs.T @ coefficients[span].reshape(design.outputs, -1)).sum(1)
            for span in design.spans.values()
        ]
        arrays = {
            "features": np.array([axis.feature for axis in numbers]),
            "knots": knots,
            "members": np.array([numbers[axis] for axis in members]),
            "cells": design.tables(coefficients) @ self._to_outputs,
            "variances": np.array(variances),
            "network_scale": np.zeros(1),
        }
        state = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return Tables(self._grid.schema, self._terms, state)

    def missed_triples(self, threshold: float, most: int) -> list[Term]:
        """If much is missed, the triples that would each add over `threshold` of the variance."""
        if self._solver.missed_share() <= _MOST_MISSED:
            return []
        fits = partial(
            fits_grid, self._grid.schema, self._grid.players, knots=self._grid.resolution
        )
        candidates = list(filter(fits, self._triples()))[:_MOST_CANDIDATES]
        found = self._solver.missed_shares(list(map(self._features, candidates)))
        shares = {term: found.get(self._features(term), 0.0) for term in candidates}
        strongest = sorted(candidates, key=lambda term: -shares[term])[:most]
        return [term for term in strongest if shares[term] > threshold]

    def _coarse(self, schedule: Schedule) -> Solver:
        solved, terms = self.source.solved, list(map(self._features, self._terms))
        features = sorted({j for term in terms for j in term})
        columns = Columns(self._grid, features, self.source.data, solved.rows)
        targets = (solved.labels.cpu().numpy() - self._mean) @ self._to_targets
        weights = self.source.row_weights(schedule)
        solver = Solver(columns, terms, targets, weights, solved.real, solved.shares)
        solver.descend(_COARSE_STEPS)
        return solver

    def _coarse_with_tails(self, schedule: Schedule, label: Label) -> Solver:
        """Long tails get a few more rows, and those that the fit then misses get many."""
        source, features = self.source, self._grid.schema.features
        numbers = [j for j, feature in enumerate(features) if not feature.levels]
        tails = Tails(source.data.cpu().numpy(), numbers)
        long = tails.long()
        if long:
            self.source = source.filled(tails, long, label, is_thorough=False)
        solver = self._coarse(schedule)
        # Fine tables would hide these errors, by following single rows.
        plain = source.pool.rows[source.real :].cpu().numpy()
        residuals = solver.residuals[self.source.solved.real :][: len(plain)]
        missed = tails.missed(plain, np.square(residuals).sum(1))
        if not missed:
            return solver
        self.source = source.filled(tails, long | missed, label, is_thorough=True)
        return self._coarse(schedule)

    def _triples(self) -> list[Term]:
        """The new ones whose pairs are all terms, those of strong pairs first."""
        solver, strengths = self._solver, {}
        partners = defaultdict(list)
        for term, span in zip(self._terms, solver.design.spans.values(), strict=True):
            strengths[term] = float(np.square(solver.coefficients[span]).sum())
            if len(term) == 2:
                partners[term[0]].append(term[1])
        triples: list[Term] = [
            (first, *pair)
            for first, others in partners.items()
            for pair in combinations(others, 2)
            if pair in strengths and (first, *pair) not in strengths
        ]
        return sorted(
            triples, key=lambda term: -min(map(strengths.__getitem__, combinations(term, 2)))
        )

    def _features(self, term: Term) -> Term:
        return tuple(self._grid.first_feature[player] for player in term)
