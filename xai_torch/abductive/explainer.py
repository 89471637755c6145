"""`PAXp`: it reads the user's arguments, and sends each row to the engine for its target."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.abductive import finding, widening
from xai_torch.abductive.arguments import costs_of, limits_of
from xai_torch.abductive.contrast import Contrast
from xai_torch.abductive.counterfactuals import example_count
from xai_torch.abductive.engine import Engine
from xai_torch.abductive.oracles import verdicts
from xai_torch.abductive.radius import Nearby, Radius
from xai_torch.abductive.ranges import RealRows, coverage
from xai_torch.abductive.recourse import contrast_of
from xai_torch.abductive.result import Enumeration, Origin, Reasons
from xai_torch.abductive.search import MINIMALITY
from xai_torch.blocks import grouped
from xai_torch.core.explainer import Explainer, following
from xai_torch.core.explanation import Explanation, concatenated
from xai_torch.core.game import Game
from xai_torch.core.players import PlayersLike
from xai_torch.data.feature_box import differs
from xai_torch.data.layouts import Encoded, Table, as_array
from xai_torch.devices import HOST
from xai_torch.distributions.base import Distribution, PlayerMarginals, Rows
from xai_torch.distributions.baseline import chosen_distribution, require_other_input
from xai_torch.distributions.joint import JOINT, learned
from xai_torch.distributions.marginals import Marginals, Uniform, Weighted
from xai_torch.errors import InputError, require_choice, require_count, require_number
from xai_torch.host_jobs import host_twin, moved
from xai_torch.models.bags import OneRow, entries_baseline
from xai_torch.models.box import encode_data
from xai_torch.models.probes import spread_rows
from xai_torch.models.targets import Target, row_targets
from xai_torch.models.wrapping import box_for_target
from xai_torch.rules.language import RulesLike, value_rules_only
from xai_torch.rules.values import box_under_rules
from xai_torch.verification.decision import SameDecision, decision_of

MAX_SAMPLED_DELTA = 0.9999
MAX_OPTIONS = 20
_TOLERANCE_ROWS = 50_000
_Part = TypeVar("_Part", Reasons, Contrast, Tensor)
# What a target's engine does for the rows at some positions.
_Work = Callable[[Engine, Any], _Part]


class PAXp(Explainer):
    """Finds a few players whose values alone give the model's decision with probability `delta`.

    These are the probabilistic abductive explanations of Izza et al. (arXiv 2212.05990). The
    probability is exact on one tree or with a baseline, and closely bounded on a linear model or
    naive Bayes. Elsewhere Monte Carlo tests certify it.

    Args:
        model: A module, an estimator, a function, or what `wrap` returns.
        data: Gives the distribution of the absent players, and the domain of a proof.
        delta: The precision to reach. 1 asks for a proof, which needs trees, a linear model,
            naive Bayes, a net of the usual layers, or a small discrete domain.
        radius: For a proof, how far a free number may move from the row's value, within its range:
            one distance for all, or a dict for some columns. Contrasts keep to it too.
        players: Groups of columns or an `xt.Players`. By default each column is one.
        distribution: `"marginals"`, a table's default, takes each absent player from a row of its
            own. `"rows"`, that of an image or a sequence, takes all from one. `"joint"` takes
            them from rows that are likely given the kept players, by a distribution that is learned
            from `data`. Also `"uniform"`, weights such as `{"housing": {"own": 3, "rent": 1}}`, or
            an `xt.Distribution`.
        baseline: A fixed value for absent players: a number, one input, `"mean"` or `"blur"`. A
            precision is then 0 or 1, whatever `delta` is.
        rules: Rules on values. Rows that break them do not count.
        search: `"local"`, `"subset"` or `"minimum"`: the minimality to seek.
        costs: A number for each player, or a dict of those that are not 1. Reasons and
            contrasts avoid the costly ones.
        confidence: The chance that all that is claimed for a sampled reason is true.
        tolerance: How far a regressor's prediction may move; by default a quarter of its standard
            deviation.
        budget: For each row, the search nodes of a proof, or the sets to try past a local search.
            For a costly model, about the calls of its search.
        output: What the model returns, as for `wrap`.
        target: A regressor's output, or a multi-label model's label. A reason always keeps the
            predicted class.
        scale: As in the other explainers. A decision does not depend on it.
        random_state: The seed of all draws.
        progress: Whether to show a bar. By default, long jobs on a terminal do.

    Example:
        >>> paxp = xt.PAXp(model, X, delta=0.9, players={"money": ["income", "debt"]})
        >>> print(paxp.explain(X[:1])[0])
        Enough on its own: money (income = ..., debt = ...)...
    """

    def __init__(
        self,
        model: Any,
        data: Table,
        *,
        delta: float = 0.95,
        radius: float | Mapping[str, float] | None = None,
        players: PlayersLike = None,
        distribution: str | Mapping[str, Any] | Sequence[Any] | Distribution | None = None,
        baseline: Any = None,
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
        box = box_for_target(box_under_rules(model, data, rules, output), target)
        # A proof is about the data's whole range.
        others = players, rules or None, distribution, costs, radius, None if delta < 1 else delta
        if empty := entries_baseline(box, baseline, *others):
            baseline, self._by_entries = empty, True
        if tolerance is None:
            box.outputs.require_known_kind()
        column = Target(box.outputs, target, scale).index
        game = Game(box, players, rules=value_rules_only(rules, "PAXp"))
        rows = encode_data(box, data)
        possible = game.rules.possible_rows(rows, "data")[0]
        typical = spread_rows(possible, _TOLERANCE_ROWS)
        kind, absent = _distribution_of(distribution, baseline, game, rows, possible)
        if box.classes is None and tolerance is None:
            tolerance = float(game.table_outputs(typical)[0][:, column].std(correction=0)) / 4
        game = game.using(distribution=absent, target=SameDecision(box, target, tolerance))
        super().__init__(game, {"data": rows}, typical)
        near = None if radius is None else Radius.of(radius, box.schema)
        if near is not None and (delta < 1 or absent.is_constant):
            cause = f"delta={delta:g} is about draws" if delta < 1 else "a baseline is one input"
            raise InputError(
                f"`radius` limits the domain of a proof, and {cause}. Pass delta=1 and no "
                "baseline, or leave `radius` out."
            )
        self._engine = engine = Engine(
            game if near is None else game.using(distribution=Nearby(absent, near)),
            kind,
            target,
            rows,
            possible,
            examples=spread_rows(typical, example_count(rows.shape[1])),
            costs=rows.new_tensor(costs_of(costs, game)),
            delta=float(delta),
            confidence=confidence,
            search=search,
            budget=budget,
            seed=random_state,
            progress=progress,
            radius=near,
        )
        way_out = f" Use a delta of at most {MAX_SAMPLED_DELTA}."
        if engine.proves and kind == "custom":
            raise InputError(
                "delta=1 asks for a proof over the data's range, in which your distribution has "
                f"no part.{way_out} For a proof, leave the distribution out."
            )
        if engine.proves and engine.tree is None:
            engine.require_proofs("Sampling cannot prove delta=1", way_out)
        if delta > MAX_SAMPLED_DELTA and engine.samples:
            raise InputError(f"Sampling cannot prove delta={delta}.{way_out}")

    def explain(self, rows: Table, target: Any = None) -> Reasons:
        """Find a sufficient reason for each row.

        Args:
            rows: The rows to explain, like those of `data`.
            target: A regressor's output or a multi-label model's label: one, or one for each row.
                Any other classifier's reason is for its predicted class, and a warning says so if
                that is not the target.

        Returns:
            `Reasons`, whose `mask` is `[n, players]` and whose `precision` is at least `delta`.

        Example:
            >>> xt.PAXp(model, X, delta=0.9).explain(X[:2]).mask.shape
            torch.Size([2, 4])
        """
        encoded = self._encode(rows)
        if twin := host_twin(self, len(encoded)):
            return moved(twin.explain(Encoded(encoded), target), encoded.device)
        if self._engine.kind == "rows":
            require_other_input(self._box.schema, self._engine.possible, encoded)
        return self._by_target(
            encoded, target, lambda engine, part: finding.find_reasons(engine, encoded[part])
        )

    def precision(self, rows: Table, mask: Any, target: Any = None) -> Tensor:
        """Measure any sets of players as reasons.

        Args:
            rows, target: As for `explain`.
            mask: `[n, players]` or `[players]`, True where a player is kept.

        Returns:
            `[n]` precisions: exact on one tree or with a baseline, and else lower bounds.

        Example:
            >>> xt.PAXp(model, X).precision(X[:1], [True, True, True, True]).tolist()
            [1.0]
        """
        encoded = self._encode(rows)
        masks = mask if isinstance(mask, Tensor) else as_array("`mask`", mask).copy()
        shape = len(encoded), len(self._game.players)
        if masks.shape not in (shape, shape[1:]) or ((masks != 0) & (masks != 1)).any():
            raise InputError(
                f"mask must hold booleans in the shape {list(shape)}. It has {list(masks.shape)}."
            )
        kept = torch.as_tensor(masks, device=encoded.device).bool().expand(shape)
        return self._by_target(
            encoded,
            target,
            lambda engine, part: finding.lower_bounds(engine, encoded[part], kept[part]),
        )

    def widen(self, reasons: Reasons, contrast: Contrast | None = None) -> Reasons:
        """Grow each kept value into a range or a set of levels, so that it applies to other rows.

        A widened reason keeps `delta` on draws within its ranges, and on the rows of `data` that
        meet it. Players are added where that takes them. Each column of a group gets a range.

        Args:
            reasons: What `explain` returned.
            contrast: What `contrast` returned for the same rows; by default it is found, with
                nothing `fixed`. A row's first counterfactual never meets its widened reason.

        Returns:
            `Reasons` with `ranges()`, and `coverage`, `data_precision` and `data_rows`, each `[n]`.

        Example:
            >>> paxp = xt.PAXp(model, X)
            >>> paxp.widen(paxp.explain(X[:2])).data_precision.shape
            torch.Size([2])
        """
        batch = _batch_of(reasons)
        if cause := why_no_ranges(self):
            raise InputError(cause)
        if twin := host_twin(self, len(batch)):
            contrast = moved(contrast, HOST) if isinstance(contrast, Contrast) else contrast
            return moved(twin.widen(moved(reasons, HOST), contrast), self._box.device)
        if batch.coverage is not None:
            if contrast is not None:
                raise InputError(
                    "These reasons are widened already. Pass what `explain` returned with the "
                    "contrast."
                )
            self._by_origin(batch, lambda engine, part: widening.rechecked(engine, batch[part]))
            return reasons
        # No counterfactual can meet a proof.
        if contrast is None and not self._engine.proves:
            contrast = self._contrast_to(batch, ())
        witnesses = batch.rows
        if contrast is not None:
            batch = shutting_out(self, batch, contrast)
            witnesses = contrast._as_batch().witnesses
        wide = self._by_origin(
            batch, lambda engine, part: widening.widened(engine, batch[part], witnesses[part])
        )
        return wide if reasons.rows.ndim == 2 else wide[0]

    def contrast(
        self,
        rows: Table,
        fixed: Sequence[str] = (),
        increase: Sequence[str] = (),
        decrease: Sequence[str] = (),
        count: int = 1,
        plausible: bool = True,
        *,
        costs: Mapping[str, float] | Sequence[float] | None = None,
        target: Any = None,
    ) -> Contrast:
        """Find counterfactuals for each row: cheap, small changes that give another decision.

        With limits on what may change, this is recourse (Ustun et al., arXiv 1809.06514).

        Args:
            rows, target: As for `explain`.
            fixed: The names of players that may not change.
            increase, decrease: The names of columns or groups that may only rise, or only fall.
            count: The most options for each row. None changes all the players that another does.
            plausible: Whether to keep the ties between the data's columns, which then move
                together, and to make no value missing.
            costs: Of changing each player, in place of the explainer's.

        Returns:
            A `Contrast`. Its values come from the data's range, whatever the distribution is.

        Example:
            >>> contrast = xt.PAXp(model, X).contrast(X[:2], ["age"], increase=["income"], count=2)
            >>> contrast.counterfactuals["age"].equals(X["age"][:2])
            True
        """
        require_count("count", count, 1, MAX_OPTIONS)
        prices = self._engine.listed_costs if costs is None else costs_of(costs, self._game)
        limits = limits_of(self._game, prices, fixed, increase, decrease, plausible)
        encoded = self._encode(rows)
        if twin := host_twin(self, len(encoded)):
            options = fixed, increase, decrease, count, plausible
            found = twin.contrast(Encoded(encoded), *options, costs=costs, target=target)
            return moved(found, encoded.device)
        return self._by_target(
            encoded, target, lambda engine, part: contrast_of(engine, encoded[part], limits, count)
        )

    def enumerate(self, row: Table, limit: int = 1000, target: Any = None) -> Enumeration:
        """List a row's minimal proofs (AXps) and contrasts (CXps), whatever `delta` is.

        They hold over the data's range, within any `radius`, so no distribution or baseline has a
        part in them.

        Args:
            row: A table of one row.
            limit: The most sets of both kinds together.
            target: As for `explain`.

        Returns:
            An `Enumeration` of sets of the players' names.

        Example:
            >>> xt.PAXp(model, X).enumerate(X[:1]).complete
            True
        """
        require_count("limit", limit, 1)
        encoded = self._encode(row)
        if len(encoded) != 1:
            raise InputError(
                f"enumerate takes one row, not {len(encoded):,}. Slice it with `X[i : i + 1]`."
            )
        engine = self._engine_for(self._targets(encoded, target, 3)[0])
        return finding.all_reasons(engine, encoded, limit)

    def summary(
        self, reasons: Reasons, *, draws: int = 4000, fixed: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Assess reasons: each claim against fresh draws, its size, coverage and least contrast.

        Args:
            reasons: What `explain` or `widen` returned.
            draws: For each reason.
            fixed: As for `contrast`.

        Returns:
            A line for each reason, with `precision`, `rechecked`, `refuted`, `size`, `coverage`,
            `contrast_size`, `contrast_is_smallest` and `minimality`.
        """
        require_count("draws", draws, 1)
        batch = _batch_of(reasons)
        rechecked, refuted = recheck(self, batch, draws)
        contrast = self._contrast_to(batch, fixed)
        covered = batch.coverage
        if covered is None:
            covered = coverage(batch._regions(), batch._stated_features, self._engine.data)
        columns = {
            "precision": batch.precision,
            "rechecked": rechecked,
            "refuted": refuted,
            "size": batch._stated.sum(1),
            "coverage": covered,
            "contrast_size": contrast.mask.sum(1).double().where(contrast.found, torch.nan),
        }
        frame = pd.DataFrame({name: column.cpu().numpy() for name, column in columns.items()})
        return frame.assign(
            contrast_is_smallest=contrast.minimality == "minimum", minimality=batch.minimality
        )

    def _follow(self) -> None:
        super()._follow()
        self._engine.start_call()
        for sibling in self._siblings.values():
            sibling._engine.start_call()

    def _on_entries(self, one: OneRow) -> "PAXp":
        """For one row of a bag, with the tolerance of all the data."""
        tolerance = decision_of(self._game).tolerance
        return PAXp(one.box, one.ends, **one.options(self._options | {"tolerance": tolerance}))

    def _as_own(self, reasons: Reasons) -> Reasons:
        """Reasons among each row's entries hold in the whole table too, with the same baseline."""
        if not self._by_entries:
            return reasons
        targets = [origin.target for origin in reasons._origin]
        origins = [Origin(target, self._engine_for(target).digest) for target in targets]
        return replace(reasons, _origin=np.array(origins, object))

    def _contrast_to(self, reasons: Reasons, fixed: Sequence[str]) -> Contrast:
        rows, limits = reasons.rows, limits_of(self._game, self._engine.listed_costs, fixed)
        return self._by_origin(
            reasons, lambda engine, part: contrast_of(engine, rows[part], limits)
        )

    def _targets(self, rows: Tensor, target: Any, stacklevel: int) -> list[Any]:
        """For each row, the `target` of the explainer that serves it."""
        outputs = self._box.outputs
        if target is not None and (outputs.classes is None or outputs.depends_on_target):
            return row_targets(target, len(rows), outputs)
        if target is not None:
            decisions = self._game.using().decisions(rows)
            others = int((self._game.target.targets(decisions, target) != decisions).sum())
            if others:
                warnings.warn(
                    f"The model does not predict the target for {others:,} of {len(rows):,} rows. "
                    "Reasons and contrasts are about the class that it does predict, which the "
                    "result's `target` names.",
                    stacklevel=stacklevel + 1,
                )
        return [self._options["target"]] * len(rows)

    def _engine_for(self, target: Any) -> Engine:
        return (self if target == self._options["target"] else self._sibling(target))._engine

    def _by_target(self, rows: Tensor, target: Any, work: _Work[_Part]) -> _Part:
        return self._by_label(self._targets(rows, target, 4), work)

    def _by_origin(self, reasons: Reasons, work: _Work[_Part]) -> _Part:
        """Work on each reason with the engine for its target, which must have found it."""
        outputs = self._box.outputs.all_labels or self._box.outputs
        for origin in set(reasons._origin):
            try:
                Target(outputs.for_step(origin.target), origin.target)
            except InputError:
                is_mine = False
            else:
                is_mine = self._engine_for(origin.target).digest == origin.digest
            if not is_mine:
                raise InputError(widening.OTHER_ORIGIN)
        return self._by_label([origin.target for origin in reasons._origin], work)

    def _by_label(self, targets: list[Any], work: _Work[_Part]) -> _Part:
        """Join the work on the rows of each target."""

        def done(target: Any, rows: Any) -> Any:
            engine = self._engine_for(target)
            part = work(engine, rows)
            return part._stating(engine.game.box.outputs) if isinstance(part, Explanation) else part

        if len(set(targets)) <= 1:
            only: _Part = done(targets[0] if targets else self._options["target"], slice(None))
            return only
        positions, back = grouped(targets)
        parts: list[Any] = [done(key, rows) for key, rows in positions.items()]
        if isinstance(parts[0], Reasons) and parts[0].tolerance is not None:
            parts = _with_row_tolerances(parts)
        whole: Any = concatenated(parts) if isinstance(parts[0], Explanation) else torch.cat(parts)
        joined: _Part = whole[back]
        return joined


def why_no_ranges(paxp: PAXp) -> str | None:
    """Why this explainer cannot widen its reasons, if it cannot."""
    if paxp._box.schema.is_bag:
        return "`widen` gives ranges of columns, and a row's own entries have none."
    if not paxp._engine.has_columns:
        return (
            "`widen` gives ranges of columns, and the regions of an image or a sequence have none. "
            "Show the reason with `to_input()`."
        )
    if paxp._box.schema.token_steps and paxp._engine.kind != "marginals":
        return "`widen` gives ranges of columns, and token ids have no order to range over."
    if paxp._engine.is_constant and paxp._engine.delta > MAX_SAMPLED_DELTA:
        return (
            "With a baseline, ranges are tested on draws, which cannot prove "
            f"delta={paxp._engine.delta:g}. Use a delta of at most {MAX_SAMPLED_DELTA}."
        )
    return None


def recheck(paxp: PAXp, reasons: Reasons, draws: int) -> tuple[Tensor, Tensor]:
    """Each precision as observed on draws that no search has seen, and whether those refute it."""
    return verdicts(_fresh_counts(paxp, reasons, draws), reasons.precision)


@following
def recheck_on(paxp: PAXp, reasons: Reasons, others: Tensor) -> Tensor:
    """`[n, 2]` the hits and the tries, with the absent players from each of the `others`."""
    return paxp._by_origin(
        reasons, lambda engine, part: finding.recheck_on(engine, reasons[part], others)
    )


@following
def _fresh_counts(paxp: PAXp, reasons: Reasons, draws: int) -> Tensor:
    return paxp._by_origin(
        reasons, lambda engine, part: finding.recheck(engine, reasons[part], draws)
    )


@following
def guided_by(paxp: PAXp, shapley: Explanation) -> Reasons:
    """The reasons for the rows of some Shapley values, which spare a costly search its order."""
    support = getattr(shapley, str(shapley._weights))
    is_of_decision = (
        paxp._box.classes is not None and (shapley.target == shapley.predicted_class).all()
    )
    return finding.find_reasons(paxp._engine, shapley.rows, support if is_of_decision else None)


def recount(paxp: PAXp, reasons: Reasons, rows: Tensor) -> Tensor:
    """`[n, 2]` the possible `rows` that meet each printed reason with its outcome, and at all."""

    def count(engine: Engine, part: Any) -> Tensor:
        game, batch = engine.game.using(), reasons[part]
        outcomes = decision_of(game).outcomes(game, batch.rows)
        real_rows = RealRows(game, rows[game.rules.obeyed(rows)] if game.rules else rows)
        return real_rows.counts(batch._regions(), batch._stated_features, outcomes)

    return paxp._by_origin(reasons, count)


@following
def shutting_out(paxp: PAXp, reasons: Reasons, contrast: Contrast) -> Reasons:
    """The reasons, with players added where a counterfactual meets one, as it can below 1."""
    if not isinstance(contrast, Contrast):
        raise InputError(
            f"`contrast` takes what `PAXp.contrast` returns, not a {type(contrast).__name__}."
        )
    contrast = contrast._as_batch()
    if contrast.rows.shape != reasons.rows.shape or differs(contrast.rows, reasons.rows).any():
        raise InputError(
            "The contrast is for other rows than the reasons. Give both methods the same rows."
        )
    if contrast.target.tolist() != reasons.target.tolist():
        raise InputError("The contrast is for other targets. Give both methods the same `target`.")

    def complete(engine: Engine, part: Any) -> Reasons:
        return widening.shutting_out(engine, reasons[part], contrast.witnesses[part])

    return paxp._by_origin(reasons, complete)


def _distribution_of(
    given: Any,
    baseline: Any,
    game: Game,
    rows: Tensor,
    possible: Tensor,
) -> tuple[str, Distribution]:
    """The game's distribution, and its name in results."""
    schema = game.box.schema
    chosen = chosen_distribution(given, baseline, game.box, Encoded(possible))
    if baseline is not None and not (
        given is None or (isinstance(given, str) and given == "marginals")
    ):
        raise InputError("`baseline` and a distribution both say what is absent. Pass only one.")
    if chosen is not None:
        return "baseline" if chosen.is_constant else "custom", chosen
    if given is None:
        given = "marginals" if schema.is_table else "rows"
    if isinstance(given, Mapping | list | tuple | np.ndarray | Tensor):
        return "weights", Weighted(schema, rows, given)  # type: ignore[arg-type]
    require_choice("distribution", given, ["marginals", "uniform", "rows", JOINT])
    if given == JOINT:
        return JOINT, learned(given, schema, possible)
    if given == "uniform":
        return given, Uniform(schema, rows)
    if given == "rows":
        return "rows", Rows(possible)
    if game.players.is_identity:
        return given, Marginals(schema, rows)
    return given, PlayerMarginals(rows, game.players)


def _batch_of(reasons: Reasons) -> Reasons:
    if not isinstance(reasons, Reasons):
        raise InputError(f"This takes what `explain` returns, not a {type(reasons).__name__}.")
    return reasons._as_batch()


def _with_row_tolerances(parts: list[Reasons]) -> list[Reasons]:
    """By default each of a regressor's outputs has a tolerance of its own."""
    tolerances: list[Any] = [part.tolerance for part in parts]
    if not isinstance(tolerances[0], Tensor) and len(set(tolerances)) == 1:
        return parts
    return [
        replace(part, tolerance=torch.zeros_like(part.precision) + tolerance)
        for part, tolerance in zip(parts, tolerances, strict=True)
    ]
