"""`PAXp`: probabilistic abductive explanations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.abductive import arguments, duality, generalisation, notes, sampled
from xai_torch.abductive.contrast import Contrast, proved_contrast
from xai_torch.abductive.empirical import RealRows
from xai_torch.abductive.engines import Engines
from xai_torch.abductive.judges import MINIMALITY, MINIMUM, Found, Test
from xai_torch.abductive.ranges import Ranges, differs
from xai_torch.abductive.result import Enumeration, Reasons
from xai_torch.abductive.rounding import rounded_outward
from xai_torch.abductive.witnesses import DONORS, Witnesses
from xai_torch.blocks import blocks_of, joined_each
from xai_torch.core.explainer import Explainer
from xai_torch.core.game import Game
from xai_torch.data.layouts import Table
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, require_choice, require_count, require_number
from xai_torch.models.box import encode
from xai_torch.models.probes import spread_rows
from xai_torch.models.targets import Target
from xai_torch.models.wrapping import box_for_target
from xai_torch.progress import progress_bar
from xai_torch.rules.boxing import box_under_rules
from xai_torch.rules.language import RulesLike, value_rules_only
from xai_torch.rules.values import ValueRules
from xai_torch.verification.goal import Goal

MAX_SAMPLED_DELTA = 0.9999
_TOLERANCE_ROWS = 50_000
_CONTRAST_NODES, _ENUMERATION_NODES = 10_000, 1_000_000
_CONTRAST_BLOCK_CELLS = 2**14


class PAXp(Explainer):
    """Finds a few features whose values alone give the model's decision with probability `delta`.

    On one tree the probability is exact, and on a linear model or naive Bayes it is bracketed. On any other model
    sampling certifies it.

    Args:
        data: Gives the distribution that the other features are drawn from, and the domain of a proof.
        delta: The probability to reach. 1 asks for a proof, which needs trees, a linear model or naive Bayes.
        distribution: `"marginals"`, `"uniform"`, or weights such as `{"housing": {"own": 3, "rent": 1}}`.
        rules: Rules on values. Rows that break them do not count.
        search: `"local"`, `"subset"` or `"minimum"`: the minimality to seek.
        costs: A number for each feature, or a dict of those that are not 1. Costly features are avoided.
        confidence: The chance that all that is claimed for a sampled reason is true.
        tolerance: How far a regressor's prediction may move; by default a quarter of its standard deviation.
        budget: For each row, the search nodes of a proof, or the feature sets to try beyond the local search.
        target: A regressor's output, or a multi-label model's label. A reason always keeps the predicted class.
    """

    def __init__(
        self,
        model: Any,
        data: Table,
        *,
        delta: float = 0.95,
        distribution: str | Mapping[str, Any] | Sequence[Any] = "marginals",
        rules: RulesLike = None,
        search: str = "local",
        costs: Mapping[str, float] | Sequence[float] | None = None,
        confidence: float = 0.95,
        tolerance: float | None = None,
        budget: int | None = None,
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        require_number("delta", delta, "(0, 1]")
        require_number("confidence", confidence, "(0, 1)")
        require_choice("search", search, MINIMALITY[1:])
        require_count("budget", 1 if budget is None else budget, 1)
        require_count("random_state", random_state, 0)
        self._box = box = box_for_target(box_under_rules(model, data, rules, output), target)
        if tolerance is None:
            box.outputs.require_known_kind()
        elif box.classes is not None:
            box.outputs.require_settled()
            raise InputError(
                "`tolerance` is for regressors. A classifier's reason keeps its class."
            )
        else:
            require_number("tolerance", tolerance, "[0, inf)")
        column = Target(box.outputs, target, scale).index or 0
        self._confidence, self._progress = confidence, progress
        self._rules = ValueRules(value_rules_only(rules, "PAXp"), box.schema)
        self._data = encode(box, data)
        self._distribution, draws = arguments.distribution_of(distribution, box.schema, self._data)
        self._marginals = (
            draws if self._distribution == "marginals" else Marginals(box.schema, self._data)
        )
        possible = self._rules.possible_rows(self._data, "data")[0]
        typical = spread_rows(possible, _TOLERANCE_ROWS)
        super().__init__(Game(box, rules=self._rules), {"data": self._data}, typical)
        examples = spread_rows(typical, DONORS)
        prices = self._data.new_tensor(arguments.costs_of(costs, box.schema.names))
        goal = Goal(box, column, tolerance)
        if box.classes is None and tolerance is None:
            goal = Goal(
                box, column, float(Game(box).evaluate(typical)[:, column].std(correction=0)) / 4
            )
        options = float(delta), 1 - confidence, search, budget, random_state, examples, possible
        self._engines = Engines(goal, draws, self._rules, prices, *options)
        if delta == 1 and self._engines.tree is None:
            self._require_proofs(
                "Sampling cannot prove delta=1", f" Use a delta of at most {MAX_SAMPLED_DELTA}."
            )
        if MAX_SAMPLED_DELTA < delta < 1 and self._engines.samples:
            raise InputError(
                f"Sampling cannot prove delta={delta}. Use a delta of at most {MAX_SAMPLED_DELTA}."
            )

    def explain(self, rows: Table) -> Reasons:
        engines, encoded = self._engines, self._encode(rows)

        def of_block(_: slice, trials: sampled.Trials) -> tuple[Tensor, ...]:
            found, is_cut_short = engines.reasons(trials.evaluator, trials.rows, trials.outcomes)
            is_exact = torch.full_like(is_cut_short, not engines.samples)
            if engines.delta < 1 and engines.convolution is not None:
                low, high = engines.precision(trials, found.mask)
                found = Found(found.mask, found.precision.maximum(low), found.proved)
                is_exact = high <= found.precision
            return *found, is_cut_short, is_exact, trials.outcomes

        mask, precision, proved, out_of_budget, exact, outcomes = self._in_blocks(
            of_block, encoded, "Sufficient reasons", engines.samples
        )
        return Reasons(
            **self._described(encoded, outcomes),
            notes=notes.on_reasons(engines, self._distribution),
            mask=mask,
            precision=precision,
            exact=exact,
            minimality=_minimality(proved),
            out_of_budget=out_of_budget,
            delta=engines.delta,
            confidence=self._confidence if engines.samples else 1.0,
            distribution=self._distribution,
            tolerance=engines.goal.tolerance,
            _origin=engines.origin,
        )

    def precision(self, rows: Table, mask: Any) -> Tensor:
        """`[n]` the precision of `mask` (`[n, d]` or `[d]`): exact on one tree, else a lower bound."""
        engines, encoded = self._engines, self._encode(rows)
        masks = arguments.masks_of(mask, encoded)
        return self._in_blocks(
            lambda block, trials: engines.precision(trials, masks[block])[:1],
            encoded,
            "Precision",
            engines.samples,
        )[0]

    def widen(self, reasons: Reasons, contrast: Contrast | None = None) -> Reasons:
        """Grow each kept value into a range or a set of levels, so that a reason applies to other rows too.

        A widened reason keeps `delta` on draws within its ranges, and on the rows of `data` that meet it. Features
        are added where that takes them.

        Args:
            reasons: What `explain` returned.
            contrast: What `contrast` returned for the same rows; by default it is found, with nothing `fixed`. No
                counterfactual of it meets its row's widened reason.

        Returns:
            `Reasons` with `ranges()`, and with `coverage`, `data_precision` and `data_rows`, each `[n]`.

        Example:
            >>> paxp = xt.PAXp(model, X)
            >>> paxp.widen(paxp.explain(X[:2])).data_precision.shape
            torch.Size([2])
        """
        engines, batch = self._engines, self._own(reasons)
        if batch.coverage is not None:
            if contrast is not None:
                raise InputError(
                    "These reasons are widened already. Pass what `explain` returned with the contrast."
                )
            return reasons
        witnesses = batch.rows
        # No counterfactual can meet a proof.
        if contrast is None and engines.delta < 1:
            contrast = self._contrast(batch.rows, ())
        if contrast is not None:
            batch, witnesses = shutting_out(self, batch, contrast), contrast._as_batch().witnesses
        is_sampled = engines.delta < 1 and engines.tree is None

        def of_block(block: slice, trials: sampled.Trials) -> tuple[Tensor, ...]:
            found = generalisation.widened(
                engines, trials, batch.mask[block], batch.precision[block], witnesses[block]
            )
            return trials.outcomes, *found

        outcomes, mask, precision, is_settled, low, high, gaps, levels = self._in_blocks(
            of_block, batch.rows, "Widening reasons", is_sampled
        )
        if is_sampled and self._distribution != "weights":
            # An end at the data's own shuts nothing out, whatever a noisy test said of the last step.
            is_span = low < high
            low = low.masked_fill(is_span & (low == self._marginals.least), -torch.inf)
            high = high.masked_fill(is_span & (high == self._marginals.greatest), torch.inf)
        ranges = Ranges(batch.schema, low, high, gaps, levels)
        if engines.delta < 1 and self._distribution == "marginals":
            ranges = rounded_outward(ranges, self._marginals, batch.rows, witnesses)
        is_idle = ranges.hold_all(engines.distribution) & ranges.hold_all(self._marginals)
        counts = engines.real_rows.counts(ranges, mask, outcomes)
        widened = replace(
            _with_mask(batch, mask, precision),
            notes=(*batch.notes, *notes.on_ranges(engines.delta)),
            exact=batch.exact & (not is_sampled),
            out_of_budget=batch.out_of_budget | (~is_settled & (engines.delta == 1)),
            confidence=self._confidence if is_sampled else 1.0,
            low=ranges.low,
            high=ranges.high,
            gaps=gaps,
            levels=levels,
            unbounded=mask & is_idle & ranges.admit_each(witnesses) & (engines.delta < 1),
            coverage=ranges.coverage(mask, self._data),
            data_precision=counts[:, 0] / counts[:, 1],
            data_rows=counts[:, 1].long(),
            _innermost=ranges.innermost(self._marginals, batch.rows),
        )
        return widened if reasons.rows.ndim == 2 else widened[0]

    def contrast(self, rows: Table, fixed: Sequence[str] = ()) -> Contrast:
        """For each row a few changes, to features that are not `fixed`, that give another decision."""
        return self._contrast(self._encode(rows), fixed)

    def enumerate(self, row: Table, limit: int = 1000) -> Enumeration:
        """A one-row table's AXps and CXps, whatever `delta` is; at most `limit` of both together."""
        require_count("limit", limit, 1)
        if len(encoded := self._encode(row)) != 1:
            raise InputError(
                f"enumerate takes one row, not {len(encoded):,}. Slice it with `X[i : i + 1]`."
            )
        self._require_proofs("Sampling cannot list a row's proofs", "")
        engines, names = self._engines, self._box.schema.names
        (case,) = engines.cases(
            encoded, engines.goal.outcomes(Game(self._box), encoded), _ENUMERATION_NODES
        )
        # A feature is in every reason exactly if it is a contrast by itself, so that needs no full list.
        in_all = {j for j in case.prover.features if case.release([j]).witness is not None}
        axps, cxps, is_complete = duality.enumerated(case, limit)

        def named(features: Any) -> tuple[str, ...]:
            return tuple(names[j] for j in sorted(features))

        lists = (
            [named(own) for own in sorted(sets, key=lambda own: (len(own), sorted(own)))]
            for sets in (axps, cxps)
        )
        return Enumeration(
            next(lists), next(lists), is_complete, named(in_all.union(*axps, *cxps)), named(in_all)
        )

    def summary(
        self, reasons: Reasons, *, draws: int = 4000, fixed: Sequence[str] = ()
    ) -> pd.DataFrame:
        """A line to judge each reason by: its claim against fresh draws, its size, coverage and smallest contrast."""
        require_count("draws", draws, 1)
        batch = self._own(reasons)
        rechecked, refuted = recheck(self, batch, draws)
        contrast = self._contrast(batch.rows, fixed)
        coverage = (
            batch._ranges().coverage(batch.mask, self._data)
            if batch.coverage is None
            else batch.coverage
        )
        columns = {
            "precision": batch.precision,
            "rechecked": rechecked,
            "refuted": refuted,
            "size": batch._stated.sum(1),
        }
        columns |= {
            "coverage": coverage,
            "contrast_size": contrast.mask.sum(1).double().where(contrast.found, torch.nan),
        }
        frame = pd.DataFrame({name: column.cpu().numpy() for name, column in columns.items()})
        return frame.assign(
            contrast_is_smallest=contrast.minimality == "minimum", minimality=batch.minimality
        )

    def _contrast(self, rows: Tensor, fixed: Sequence[str]) -> Contrast:
        engines, schema = self._engines, self._box.schema
        movable = set(range(rows.shape[1])) - arguments.positions_of("fixed", fixed, schema.names)
        flags = rows.new_tensor([j in movable for j in range(rows.shape[1])], dtype=torch.bool)

        def of_block(_: slice, trials: sampled.Trials) -> tuple[Tensor, ...]:
            search = Witnesses(
                trials.evaluator,
                self._marginals,
                self._rules,
                engines.goal,
                trials.rows,
                trials.outcomes,
                flags,
            )
            points = search.search(engines.examples, engines.seed)
            proved, impossible = flags.new_zeros(len(points)).long(), flags.new_zeros(len(points))
            if engines.prover is not None and len(points):
                cases, useful = (
                    engines.cases(trials.rows, trials.outcomes, _CONTRAST_NODES),
                    movable & {*engines.prover.features},
                )
                results = [
                    proved_contrast(*own, frozenset(useful))
                    for own in zip(cases, points.tolist(), strict=True)
                ]
                columns = zip((points, proved, impossible), zip(*results, strict=True), strict=True)
                points, proved, impossible = (like.new_tensor(values) for like, values in columns)
            # As the user will get them, in the table's own dtypes.
            points = schema.encode(schema.decode(search.tidied(points))).to(rows.device)
            found = search.overturns(torch.arange(len(points), device=rows.device), points)
            return (
                torch.where(found[:, None], points, trials.rows),
                found,
                proved * found,
                impossible,
                trials.outcomes,
            )

        size = max(1, _CONTRAST_BLOCK_CELLS // rows.shape[1])
        witnesses, found, proved, impossible, outcomes = self._in_blocks(
            of_block, rows, "Contrasts", False, size
        )
        mask = differs(witnesses, rows)
        return Contrast(
            **self._described(rows, outcomes),
            notes=notes.on_contrasts(
                [name for j, name in enumerate(schema.names) if j not in movable]
            ),
            mask=mask,
            found=found,
            impossible=impossible,
            minimality=_minimality(proved.masked_fill(mask.sum(1) == 1, MINIMUM)),
            witnesses=witnesses,
            counterfactual_class=engines.goal.labels(
                engines.goal.outcomes(Game(self._box), witnesses)
            ),
            is_regression=self._box.classes is None,
        )

    def _in_blocks(
        self,
        work: Callable[[slice, sampled.Trials], Sequence[Tensor]],
        rows: Tensor,
        label: str,
        counts_calls: bool,
        size: int | None = None,
    ) -> list[Tensor]:
        """The work's results for all rows, done a block at a time, under a bar of model calls or of rows."""
        engines = self._engines
        shown = (self._progress, False) if counts_calls else (False, self._progress)
        size = size or engines.block_rows
        with (
            Game(self._box).job(label, shown[0]) as evaluator,
            progress_bar(label, len(rows), shown[1]) as bar,
        ):

            def of_block(block: slice) -> Sequence[Tensor]:
                found = work(
                    block,
                    engines.trials(
                        evaluator, rows[block], engines.goal.outcomes(evaluator, rows[block])
                    ),
                )
                bar.update(len(rows[block]))
                return found

            return joined_each(map(of_block, blocks_of(len(rows), size)), len(rows))

    def _own(self, reasons: Reasons) -> Reasons:
        engines = self._engines
        if not isinstance(reasons, Reasons):
            raise InputError(f"This takes what `explain` returns, not a {type(reasons).__name__}.")
        if reasons._origin != engines.origin:
            raise InputError(
                "These reasons come from another model, or other data or settings. Explain the rows again."
            )
        return reasons._as_batch()

    def _described(self, rows: Tensor, outcomes: Tensor) -> dict[str, Any]:
        goal = self._engines.goal
        predicted = goal.labels(outcomes)
        target = predicted if goal.tolerance is None else np.full(len(rows), goal.output)
        return {
            "schema": self._box.schema,
            "rows": rows,
            "target": target,
            "predicted_class": predicted,
        }

    def _require_proofs(self, cause: str, way_out: str) -> None:
        if self._engines.prover is None:
            raise InputError(f"{cause}. {notes.why_no_proof(self._box)}{way_out}")


def recheck(paxp: PAXp, reasons: Reasons, draws: int) -> tuple[Tensor, Tensor]:
    """Each reason's precision as observed on draws that no search has seen, and whether those refute its claim."""

    def of_block(block: slice, trials: sampled.Trials) -> list[Tensor]:
        ranges = None if reasons.coverage is None else reasons._ranges().of(block)
        test = Test(
            torch.arange(len(trials.rows), device=trials.rows.device), reasons.mask[block], ranges
        )
        return [trials.count(test, draws, "recheck")]

    (counts,) = paxp._in_blocks(of_block, reasons.rows, "Rechecking reasons", True)
    return sampled.verdicts(counts, reasons.precision)


def recount(paxp: PAXp, reasons: Reasons, rows: Tensor) -> Tensor:
    """`[n, 2]` of the possible `rows`, how many meet each reason as it is printed and get its outcome, and meet it."""
    goal = paxp._engines.goal
    outcomes = goal.outcomes(Game(goal.box), reasons.rows)
    return RealRows.of(goal, rows[paxp._rules.obeyed(rows)]).counts(
        reasons._ranges(), reasons._stated, outcomes
    )


def shutting_out(paxp: PAXp, reasons: Reasons, contrast: Contrast) -> Reasons:
    """The reasons, with features added where a counterfactual would meet one. Below `delta=1` that can happen."""
    if not isinstance(contrast, Contrast):
        raise InputError(
            f"`contrast` takes what `PAXp.contrast` returns, not a {type(contrast).__name__}."
        )
    engines, contrast = paxp._engines, contrast._as_batch()
    if contrast.rows.shape != reasons.rows.shape or differs(contrast.rows, reasons.rows).any():
        raise InputError(
            "The contrast is for other rows than the reasons. Give both methods the same rows."
        )

    def of_block(block: slice, trials: sampled.Trials) -> tuple[Tensor, Tensor]:
        start = reasons.mask[block], reasons.precision[block]
        return generalisation.shutting_out(engines, trials, *start, contrast.witnesses[block])

    mask, precision = paxp._in_blocks(of_block, reasons.rows, "Completing reasons", engines.samples)
    # Only a tree gives the new precision exactly.
    exact = reasons.exact & ((mask == reasons.mask).all(1) | (engines.tree is not None))
    return replace(_with_mask(reasons, mask, precision), exact=exact)


def _with_mask(reasons: Reasons, mask: Tensor, precision: Tensor) -> Reasons:
    """A reason that has taken on features is no longer minimal."""
    has_grown = (mask != reasons.mask).any(1).cpu().numpy()
    return replace(
        reasons,
        mask=mask,
        precision=precision,
        minimality=np.where(has_grown, "none", reasons.minimality),
    )


def _minimality(proved: Tensor) -> Any:
    return np.array(MINIMALITY, object)[proved.cpu().numpy()]
