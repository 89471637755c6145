"""Which judge and which search serve a model."""

import hashlib
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from xai_torch.abductive import convolution, duality, exhaustive, sampled, widening
from xai_torch.abductive.deletion import delete, deletion_order
from xai_torch.abductive.empirical import RealRows
from xai_torch.abductive.judges import MINIMUM, SUBSET, Found, Judge, Test
from xai_torch.abductive.proving import WorstJudge, proof_judge
from xai_torch.abductive.ranges import Ranges
from xai_torch.abductive.rule_tables import rule_tables
from xai_torch.abductive.tree import Tree, TreeJudge
from xai_torch.core.game import Game
from xai_torch.distributions.draws import stream
from xai_torch.distributions.marginals import Marginals
from xai_torch.models.additive import Additive, is_additive
from xai_torch.models.dense import Dense
from xai_torch.models.leaves import Leaves, leaves_of
from xai_torch.models.trees import TreeEnsemble
from xai_torch.rules.values import ValueRules
from xai_torch.verification.cases import Case, Prover, Solver
from xai_torch.verification.ensemble import MAX_LEAVES, Ensemble, thresholds_of
from xai_torch.verification.goal import Goal
from xai_torch.verification.worst_case import WorstCase

NODES, SETS, SAMPLED_SETS = 200_000, 100_000, 2000
_BLOCK_CELLS = 2**17
# Proofs go a row at a time, so this only paces the progress bar.
_PROOF_BLOCK = 32
_SAMPLED_DELTA = 0.95


@dataclass(frozen=True)
class Engines:
    """Each engine is built when it is first needed, and is None where the model has no such form."""

    goal: Goal
    distribution: Marginals
    rules: ValueRules
    costs: Tensor
    delta: float
    risk: float
    search: str
    budget: int | None
    seed: int
    examples: Tensor
    possible_data: Tensor

    def __getstate__(self) -> dict[str, Any]:
        """The solvers hold memos that cannot be pickled, and are built again when they are needed."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def leaves(self) -> Leaves | None:
        core = self.goal.box.core
        if not isinstance(core, TreeEnsemble):
            return None
        return leaves_of(core) if len(core.roots) == 1 else leaves_of(core, MAX_LEAVES)

    @cached_property
    def additive(self) -> Additive | None:
        return Additive(self.goal.box.core) if is_additive(self.goal.box.core) else None

    @cached_property
    def tree(self) -> Tree | None:
        core = self.goal.box.core
        if not isinstance(core, TreeEnsemble) or len(core.roots) > 1 or self.leaves is None:
            return None
        is_exact = rule_tables(self.rules, self.costs) is not None
        return Tree(core, self.leaves, self.distribution, self.goal) if is_exact else None

    @cached_property
    def convolution(self) -> convolution.Convolution | None:
        model = self.additive
        if model is None or self.rules or not self.goal.has_one_sum:
            return None
        is_close = 0 < len(model.features) <= convolution.MAX_FEATURES
        return convolution.Convolution(model, self.distribution, self.goal) if is_close else None

    @cached_property
    def prover(self) -> Prover | None:
        core = self.goal.box.core
        if isinstance(core, TreeEnsemble) and self.leaves is not None:
            solver: Solver = Ensemble(core, self.leaves)
        elif self.additive is not None:
            solver = WorstCase(self.additive)
        else:
            return None
        return Prover(solver, self.goal, self.rules, self.distribution)

    @cached_property
    def real_rows(self) -> RealRows:
        return RealRows.of(self.goal, self.possible_data)

    @cached_property
    def origin(self) -> str:
        """A digest of all that a reason's claim rests on. Equal explainers have the same."""
        box, data, digest = self.goal.box, self.distribution, hashlib.sha256()
        rules = sorted(rule.text.strip() for rule in self.rules.rules)
        digest.update(
            repr(
                (box.schema.names, rules, self.delta, self.goal.output, self.goal.tolerance)
            ).encode()
        )
        is_lowered = isinstance(box.core, TreeEnsemble | Dense)
        model = box.core.buffers() if is_lowered else [Game(box).evaluate(self.examples)]
        for part in (
            *model,
            data.least,
            data.greatest,
            data.draw(len(self.examples), stream(0, "origin")),
        ):
            digest.update(part.cpu().numpy().tobytes())
        return digest.hexdigest()

    @property
    def samples(self) -> bool:
        return self.delta < 1 and self.tree is None and self.convolution is None

    @property
    def block_rows(self) -> int:
        if self.tree is not None:
            return self.tree.block
        return (
            _PROOF_BLOCK
            if self.delta == 1 and self.additive is None
            else max(1, _BLOCK_CELLS // len(self.costs))
        )

    def trials(self, evaluator: Game, rows: Tensor, outcomes: Tensor) -> sampled.Trials:
        delta = self.delta if self.delta < 1 else _SAMPLED_DELTA
        return sampled.Trials(
            evaluator, self.distribution, self.rules, self.goal, delta, self.seed, rows, outcomes
        )

    def cases(self, rows: Tensor, outcomes: Tensor, usual: int = NODES) -> list[Case]:
        assert self.prover is not None
        return self.prover.cases(rows, outcomes, usual if self.budget is None else self.budget)

    def reasons(self, evaluator: Game, rows: Tensor, outcomes: Tensor) -> tuple[Found, Tensor]:
        """Also whether the budget ran out."""
        if self.delta == 1:
            return self._proofs(evaluator, rows, outcomes)
        trials = self.trials(evaluator, rows, outcomes)
        everything = trials.may_matter.repeat(len(rows), 1)
        passes = ["local", "subset", "minimum"].index(self.search)
        risk, judge = self.risk / (1 + passes), self.judge(trials)
        if isinstance(judge, TreeJudge):
            found = judge.search(self.delta, self.costs)
        else:
            found = delete(
                judge, everything, deletion_order(trials.support(), self.costs), self.delta, risk
            )
        left = [self.budget or (SAMPLED_SETS if self.samples else SETS)] * len(rows)
        for useful in [None, self._useful_features()][:passes]:
            found = exhaustive.improve(
                judge, found, useful, self.costs.tolist(), self.delta, risk, left
            )
        is_short = found.proved < SUBSET + passes - 1
        return found, is_short & everything.new_tensor(
            [passes > 0 and count <= 0 for count in left]
        )

    def precision(self, trials: sampled.Trials, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds that are as close as one test makes them."""
        test = Test(torch.arange(len(masks), device=masks.device), masks)
        if self.tree is not None:
            return self.judge(trials)(test)
        if self.convolution is not None:
            low, high = self.convolution.judge(trials.rows, trials.outcomes, None)(test)
        else:
            counts = trials.count(test, 4 * sampled.looks(trials.delta)[-1], "recount")
            low, high = sampled.bounds(counts[:, 0], counts[:, 1], self.risk)
        is_proved = masks.all(1)
        if self.delta == 1:
            is_proved = proof_judge(self.cases(trials.rows, trials.outcomes), test)[0] == 1
        return low.masked_fill(is_proved, 1.0), high.masked_fill(is_proved, 1.0)

    def moves(self, heeds_data: bool) -> list[widening.Move]:
        """Between a tree's thresholds only the real rows change, so only a search that heeds them stops there."""
        is_certain = self.delta == 1
        leaves = self.leaves if is_certain or self.tree is not None else None
        thresholds = None if leaves is None else thresholds_of(leaves, len(self.costs))
        starts = Ranges.at(self.goal.box.schema, self.examples[:0]).starts
        at_quantiles = heeds_data or thresholds is None
        return widening.moves_of(
            self.distribution, self.rules, starts, thresholds, is_certain, at_quantiles
        )

    def range_judge(self, trials: sampled.Trials) -> Judge:
        """For tests with ranges."""
        if self.delta == 1:
            return partial(proof_judge, self.cases(trials.rows, trials.outcomes))
        return trials if self.tree is None else self.judge(trials)

    def judge(self, trials: sampled.Trials) -> Judge:
        if self.tree is not None:
            return self.tree.judge(
                trials.rows, trials.outcomes, rule_tables(self.rules, self.costs) or [], False
            )
        return (
            trials
            if self.convolution is None
            else self.convolution.judge(trials.rows, trials.outcomes, self.delta)
        )

    def _useful_features(self) -> list[int]:
        if self.tree is not None:
            return sorted({*self.tree.leaves.feature[1:].tolist(), *self.rules.features})
        return (
            list(range(len(self.costs)))
            if self.additive is None or self.rules
            else self.additive.features
        )

    def _proofs(self, evaluator: Game, rows: Tensor, outcomes: Tensor) -> tuple[Found, Tensor]:
        trials = self.trials(evaluator, rows, outcomes)
        if self.tree is not None and not self.rules:
            found = self.tree.judge(rows, outcomes, [], certain=True).search(1.0, self.costs)
            cases = self.cases(rows, outcomes) if self.search == "minimum" else []
        else:
            assert self.prover is not None
            cases, solver = self.cases(rows, outcomes), self.prover.solver
            start = torch.zeros_like(rows, dtype=torch.bool)
            start[:, self.prover.features] = True
            if isinstance(solver, WorstCase) and not self.rules:
                worst = WorstJudge(solver, self.goal, cases, rows, outcomes)
                found = delete(worst, start, deletion_order(worst.losses, self.costs), 1.0, 0.0)
                # With one threat and equal costs, dropping the smallest losses first drops the most.
                if (
                    self.search == "minimum"
                    and self.goal.box.outputs.width == 1
                    and self._is_sorted_enough()
                ):
                    found = found._replace(proved=torch.full_like(found.proved, MINIMUM))
                    return found, found.proved < MINIMUM
            else:
                order = deletion_order(trials.support(), self.costs)
                found = delete(partial(proof_judge, cases), start, order, 1.0, 0.0)
        if self.search != "minimum":
            return found, found.proved < SUBSET
        masks, proved, costs = found.mask.tolist(), found.proved.tolist(), self.costs.tolist()
        for i, case in enumerate(cases):
            best, is_minimum = duality.cheapest_reason(
                case, frozenset(j for j, m in enumerate(masks[i]) if m), costs
            )
            masks[i], proved[i] = (
                [j in best for j in range(len(costs))],
                MINIMUM if is_minimum else proved[i],
            )
        found = Found(
            found.mask.new_tensor(masks).reshape(rows.shape),
            found.precision,
            found.proved.new_tensor(proved),
        )
        return found, found.proved < MINIMUM

    def _is_sorted_enough(self) -> bool:
        return self.goal.tolerance is None and bool(self.costs.min() == self.costs.max())
