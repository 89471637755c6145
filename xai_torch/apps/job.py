"""`explain`: all four methods on one model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.abductive.arguments import players_named
from xai_torch.abductive.explainer import PAXp, guided_by, shutting_out, why_no_ranges
from xai_torch.anova.dependence import DEPENDENCE_WARNING
from xai_torch.anova.explainer import MetaANOVA
from xai_torch.anova.screening import Screening
from xai_torch.apps.checks import (
    check_reliability,
    check_surrogate,
    on_part,
    quality_checks,
    reason_checks,
    shapley_checks,
)
from xai_torch.apps.columns import CohortColumn, cohort_columns, ids_of, without_ids
from xai_torch.apps.default_rows import every_row, varied_rows
from xai_torch.apps.disclosure import Disclosure, with_round_changes
from xai_torch.apps.effects import for_all_rows
from xai_torch.apps.label_check import read_by_labels, require_honest_labels
from xai_torch.apps.options import METHODS, parts_of
from xai_torch.apps.overall import overall_findings
from xai_torch.apps.phrases import Phrases, PhrasesLike
from xai_torch.apps.quality import provenance_of
from xai_torch.apps.reason_table import report_table
from xai_torch.apps.report import Report
from xai_torch.apps.skipping import has_many_pieces, skipped_parts
from xai_torch.apps.statements import model_facts, model_record, on_added_triples, on_terms
from xai_torch.apps.switches import region_switches
from xai_torch.apps.tie_report import tie_findings
from xai_torch.calibration.bounds import BoundsLike
from xai_torch.calibration.local import CalibratedExplainer
from xai_torch.calibration.reliability import can_cross_validate
from xai_torch.calibration.task import OfRows
from xai_torch.core.game import Game
from xai_torch.core.players import PlayersLike
from xai_torch.data.inference import Hints
from xai_torch.data.layouts import Encoded, Table, batch_shape, tensor_parts
from xai_torch.data.regions import axes_of
from xai_torch.data.schema import cautions_of
from xai_torch.distributions.baseline import is_only_input, mean_row
from xai_torch.errors import InputError, ModelError, require_count, require_type
from xai_torch.models.bags import entries_baseline
from xai_torch.models.box import BlackBox, data_positions, encode, encode_data
from xai_torch.models.concepts import has_cut, is_bottleneck, read_once
from xai_torch.models.cost import affordable_calls
from xai_torch.models.cuts import layer_notes
from xai_torch.models.probes import spread_rows
from xai_torch.models.targets import Target
from xai_torch.models.watch import OutputCache
from xai_torch.models.wrapping import box_for_target, with_cutoff
from xai_torch.rules.language import RulesLike, split_rules
from xai_torch.rules.values import box_under_rules
from xai_torch.shapley.explainer import LogicSHAP
from xai_torch.shapley.membership import clauses_by_rule
from xai_torch.viz.findings import (
    LOCAL_PARTS,
    PART_NAMES,
    Check,
    Findings,
    RowFindings,
    TieFindings,
    of_the_part,
)
from xai_torch.viz.what_if import what_if_of, why_not_embedded
from xai_torch.wording import counted

if TYPE_CHECKING:
    from xai_torch.nim.surrogate import Surrogate

_NO_CAUSES = "Every finding describes the model, not causes in the world."
_UNCHECKED = "The reasons were not checked a second time, as the table is wide and sparse."
_MOST_PAIRED = 256
# For each player.
_CALLS_FOR_A_PROBABILITY = 256
# Ranges take ten times as long as all else for a row.
_MOST_WIDENED = 100


@dataclass(frozen=True)
class Setting:
    """What is known about a job, mostly by the command line, beyond the model and its tables."""

    title: str | None = None
    n_rows: int | None = None
    split: Mapping[str, int] = field(default_factory=dict)
    facts: Mapping[str, str] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    remarks: Mapping[Any, str] = field(default_factory=dict)
    max_order: int | None = None
    players: PlayersLike = None
    baseline: Any = None
    fixed: Sequence[str] = ()
    phrases: PhrasesLike = None
    test: tuple[Table, Any] | None = None
    scale: str | None = None
    budget: int | None = None
    difficulty: OfRows = "auto"
    bounds: BoundsLike = "auto"
    progress: bool | None = None
    images: Callable[[Any], Any] | None = None
    # One for each of the rows, or of the data if no rows are given.
    ids: Sequence[Any] | None = None
    id_column: str | None = None
    cohorts: Sequence[CohortColumn] = ()
    explains_all: bool = False
    embeds_model: bool = False
    # The digests of the files that were read.
    files: Mapping[str, str] = field(default_factory=dict)


def explain(
    model: Any,
    data: Table,
    *,
    rows: Table | Literal["all"] | None = None,
    ids: str | Sequence[Any] | None = None,
    cohorts: str | Sequence[str] = (),
    calibration: tuple[Table, Any] | None = None,
    test: tuple[Table, Any] | None = None,
    rules: RulesLike = None,
    players: PlayersLike = None,
    baseline: Any = None,
    target: Any = None,
    scale: str | None = None,
    budget: int | None = None,
    difficulty: OfRows = "auto",
    bounds: BoundsLike = "auto",
    methods: Sequence[str] | None = None,
    output: str | None = None,
    classes: Sequence[Any] | None = None,
    cutoff: float | None = None,
    fixed: Sequence[str] = (),
    phrases: PhrasesLike = None,
    check_labels: bool = True,
    images: Callable[[Any], Any] | None = None,
    embed_model: bool = False,
    random_state: int = 0,
) -> Report:
    """Explain a model overall and on some rows, with every method that applies.

    Args:
        model: A `BlackBox`, or anything that `wrap` takes.
        data: Rows like those that the model was trained on.
        rows: The rows to explain; by default five varied ones from `data`, with the rarest classes
            among them. `"all"` explains every row of `data`.
        ids: The column that names the rows, or a name for each row. It is no feature, unless the
            model is known to read it.
        cohorts: Columns to break the results down by, which the model need not read. `data`,
            `rows` and the labelled rows must have them.
        calibration: `(X, y)` that the model was not trained on. Reasons are checked on them too.
        test: Further `(X, y)` to test the calibration on; by default it is cross-validated.
        rules: Rules on values and on membership.
        players: Groups of columns, or an `xt.Players`. By default each feature is a player.
        baseline: What an absent player becomes in every method, in place of values from the data.
        target: The class, or a regressor's output index, to explain.
        scale: What Shapley values add up to: `"probability"`, the default where a model has one, or
            `"raw"`, the model's own output. For a booster or a logistic model that is the log-odds.
            A costly model of images or sequences gets its logits by default.
        budget: For the Shapley values, as in `LogicSHAP`. More narrows their errors. For a costly
            model it is about the calls for each row.
        difficulty, bounds: For a regressor's intervals, as in `CalibratedExplainer`.
        methods: Some of `"anova"`, `"reasons"`, `"shapley"` and `"calibration"`.
        output, classes, cutoff: As for `wrap`.
        fixed: Players that a contrast may not change.
        phrases: Your words for the table of reasons: by player, a text or one for each decision,
            where `{value}` stands for the row's value. Or the path of a CSV file of those.
        check_labels: Stop if the calibration labels show that the model was trained on those rows,
            or has its classes in another order.
        images: Gives the picture to show for a row's name, as for a table of concepts. A concept
            model or a hidden layer that is given images shows those by itself.
        embed_model: Put the model in the page, so that what-if answers are its own and not the
            surrogate's. Whoever has the page then has the model. It works for trees, linear models
            and scikit-learn's MLP.
        random_state: The seed of all draws.

    Returns:
        A `Report` with each method's result, which prints itself and saves a page.

    Example:
        >>> groups = {"money": ["income", "debt"]}
        >>> report = xt.explain(model, X, players=groups, methods=["shapley"])
        >>> report.shapley.feature_names
        ['age', 'money', 'housing']
    """
    for name, pair in {"calibration": calibration, "test": test}.items():
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise InputError(
                f"`{name}` is a pair (X, y) of rows that the model was not trained on, and their "
                "labels."
            )
    if test and not calibration:
        raise InputError("`test` tests the calibration, so it needs calibration=(X, y) too.")
    require_type("images", images, Callable | None, "a function of a row's name")
    require_type("embed_model", embed_model, bool, "True or False")
    explains_all = isinstance(rows, str) and rows == "all"
    rows = None if explains_all else rows
    labelled = test or calibration
    tables = {"data": data, "test" if test else "calibration": labelled and labelled[0]}
    tables["rows"] = rows
    names = None
    if ids is not None:
        role = "data" if rows is None else "rows"
        names = ids_of(ids, tables[role], role)
        data, rows = without_ids(model, ids, data), without_ids(model, ids, rows)
        calibration = calibration and (without_ids(model, ids, calibration[0]), calibration[1])
        test = test and (without_ids(model, ids, test[0]), test[1])
    images = images or _pictures(model, data if rows is None else rows)
    # Once, or every method would run the model up to its layer again.
    data = read_once(model, data) if is_bottleneck(model) else data
    rows = read_once(model, rows)
    calibration = calibration and (read_once(model, calibration[0]), calibration[1])
    test = test and (read_once(model, test[0]), test[1])
    hints = Hints(
        others=[rows, calibration and calibration[0], test and test[0]], is_for_report=True
    )
    box = box_under_rules(model, data, rules, output, classes, hints)
    if calibration is not None:
        box = read_by_labels(box, *calibration)
    if cutoff is not None:
        box = with_cutoff(box_for_target(box, target, *calibration or ()), cutoff)
    if calibration is not None and not box.schema.is_hidden:
        # The label check, the explainer and the report's checks share one copy.
        calibration = Encoded(encode(box, calibration[0])), calibration[1]
    is_calibrated = methods is None or "calibrated" in parts_of(methods)
    if calibration is not None and check_labels and is_calibrated:
        box = _caching(box_for_target(box, target, *calibration))
        box.outputs.require_known_kind()
        require_honest_labels(box, calibration[0], calibration[1], rules)
    setting = Setting(
        players=players,
        baseline=baseline,
        fixed=fixed,
        phrases=phrases,
        test=test,
        scale=scale,
        budget=budget,
        difficulty=difficulty,
        bounds=bounds,
        images=images,
        ids=names,
        id_column=ids if isinstance(ids, str) else getattr(ids, "name", None),
        cohorts=cohort_columns(box, () if cohorts is None else cohorts, tables),
        explains_all=explains_all,
        embeds_model=embed_model,
    )
    return run(box, data, rows, calibration, rules, target, methods, random_state, setting)


def _pictures(model: Any, table: Table) -> Callable[[Any], Any] | None:
    """The images behind the rows, where it is not their pixels that are explained."""
    axes = axes_of(batch_shape(table)[1:])
    if not (has_cut(model) and axes and axes.is_image):
        return None
    images = table if isinstance(table, np.ndarray) else (tensor_parts(table) or [table])[0]
    # A copy, or the report would keep all the images alive.
    return lambda position: torch.as_tensor(images[position]).detach().cpu().clone()


def run(
    box: BlackBox,
    data: Table,
    rows: Table | None,
    calibration: tuple[Table, Any] | None,
    rules: RulesLike,
    target: Any,
    methods: Sequence[str] | None,
    seed: int,
    setting: Setting,
) -> Report:
    require_count("random_state", seed, 0)
    require_count("budget", 1 if setting.budget is None else setting.budget, 1)
    box = box_for_target(box, target, *calibration or ())
    box.outputs.require_known_kind()
    box = _caching(box)
    on_values, on_membership = split_rules(rules)
    scale = box.outputs.usual_scale
    game = Game(box, setting.players, target=target, rules=on_values, scale=scale)
    empty = entries_baseline(box, setting.baseline, setting.players, rules or None)
    skipped = skipped_parts(game, methods, calibration is not None)
    if empty and methods is None:
        slow = 'It is slow on so many sparse columns. Name "anova" among the methods.'
        skipped = dict.fromkeys(["screening", "surrogate"], slow) | skipped
    clauses_by_rule(on_membership, game)
    players_named("fixed", setting.fixed, game)
    if setting.embeds_model and (why := why_not_embedded(box)):
        raise InputError(f"The page cannot hold this model. {why} Leave that option out.")
    known = None if game.players.varies else game.players.names
    phrases = Phrases.of(setting.phrases, known, box.outputs)
    shapley_scale = _default_shapley_scale(game) if setting.scale is None else setting.scale
    shapley_target = Target(box.outputs, target, shapley_scale)

    data = box.schema.as_batch(data)
    whole = Encoded(encode_data(box, data))
    is_table = box.schema.axes is None
    labels = data_positions(box, data) or list(range(len(whole.rows)))
    choose = every_row if setting.explains_all else varied_rows
    positions = choose(game, whole.rows) if rows is None else None
    encoded = encode(box, rows) if positions is None else whole.rows[positions]
    table = data if rows is None else rows
    is_column = isinstance(table, pd.Series) and getattr(box.schema.layout, "container", None)
    if isinstance(table, pd.DataFrame) or is_column:
        names = (table.index if positions is None else table.index[labels][positions]).tolist()
    else:
        names = [labels[i] for i in positions] if positions else list(range(len(encoded)))
    # Each explained row's place in the table that the user gave.
    places = list(range(len(encoded))) if positions is None else [labels[i] for i in positions]
    if setting.ids is not None:
        given = len(encoded) if positions is None else _row_count(box, data, whole)
        if len(setting.ids) != given:
            raise InputError(f"`ids` has {len(setting.ids):,} names for {counted(given, 'row')}.")
    if not is_table and setting.baseline is None and is_only_input(whole.rows, encoded):
        # No other input is there to take the absent players from.
        setting = replace(setting, baseline="blur")
    elif layer_notes(box.schema) and setting.baseline is None and len(whole.rows) == 1:
        setting = replace(setting, baseline=0)
    game.rules.require(encoded, names)

    # Every explainer is built before any runs, so that a mistake is refused before the long work.
    shared: dict[str, Any] = {"target": target, "random_state": seed, "progress": setting.progress}
    shared |= {"players": setting.players, "baseline": empty or setting.baseline}
    explainers: dict[str, Any] = {}
    if "reasons" not in skipped:
        explainers["reasons"] = PAXp(box, whole, rules=on_values, **shared)
    build_shap = partial(LogicSHAP, box, whole, rules=rules, scale=shapley_target.scale, **shared)
    if "shapley" not in skipped:
        shap = build_shap(budget=setting.budget)
        if setting.explains_all and setting.budget is None:
            shap = for_all_rows(shap, build_shap, len(encoded))
        explainers["shapley"] = shap
    reliability = screening = surrogate = None
    if calibration is not None and "calibrated" not in skipped:
        options = {**shared, "rules": on_values}
        options |= {"difficulty": setting.difficulty, "bounds": setting.bounds}
        if isinstance(setting.baseline, str) and setting.baseline == "mean":
            # That of the data, as in the other methods, and not that of the calibration rows.
            possible, _ = game.rules.possible_rows(whole.rows, "data")
            options["baseline"] = Encoded(mean_row(box.schema, possible)[None])
        calibrated = CalibratedExplainer(box, *calibration, **options)
        explainers["calibration"] = calibrated
        if setting.test or can_cross_validate(calibrated._task):
            reliability = calibrated.reliability(*setting.test or ())
    has_rules = bool(on_values or on_membership)
    is_bag = box.schema.is_bag
    is_sparse = is_bag or bool(empty)
    checks_reasons = "reasons" in explainers and len(encoded) > 0 and not is_sparse
    others = []
    if checks_reasons:
        others = [encode(box, pair[0]) for pair in (calibration, setting.test) if pair is not None]
    disclosure = None
    # A bag's results hold only its own entries.
    if "reasons" in explainers and not (setting.explains_all or is_bag):
        disclosure = Disclosure(box.schema, [whole.rows, *others], encoded)
    local, notes = _local_results(explainers, Encoded(encoded), setting, has_rules, disclosure)
    written = local if disclosure is None else disclosure.written(local)
    if "screening" not in skipped:
        # One of several logits means nothing alone, so they are decomposed together.
        has_logits = box.output == "logit" and box.outputs.width > 1
        shared["baseline"] = setting.baseline
        shared["target"] = None if has_logits else game.target.argument
        build = partial(MetaANOVA, box, whole, max_order=setting.max_order, **shared)
        anova, screening, surrogate, failures = _overall_results(
            build, "surrogate" not in skipped, calibration and calibration[0], bool(on_values)
        )
        skipped = failures | skipped
        if screening is not None:
            explainers["anova"] = anova
    ties = TieFindings()
    if not empty:
        ties = tie_findings(game, whole.rows, encoded, explainers, local.get("reasons"), seed)

    raw, decisions = game.predictions(encoded)
    targets = game.target.targets(decisions)
    overall = overall_findings(
        game,
        whole.rows,
        explainers,
        build_shap,
        local.get("shapley"),
        setting.explains_all,
        calibration,
        setting.test,
        [replace(column, data=column.data[labels]) for column in setting.cohorts],
        seed,
    )
    checks = [Check(True, claim) for claim in box.verified]
    checks += on_part("quality", quality_checks(overall.quality, box.outputs.cutoff is not None))
    if surrogate is not None:
        checks += on_part("surrogate", [check_surrogate(surrogate)])
    if reliability is not None:
        checks += on_part("calibrated", [check_reliability(reliability)])
    # The results on a bag have the columns in which the explained rows have entries.
    shown = next(iter(local.values())) if is_bag and local and len(encoded) else None
    if is_bag and shown is None:
        raise InputError("A wide sparse table is explained by its rows, and none was.")
    found = _row_findings(
        game,
        names,
        places,
        encoded if shown is None else shown.rows,
        raw,
        decisions,
        written,
        setting,
    )
    if checks_reasons:
        reasons = local.get("widened", local["reasons"])
        called = [row.name for row in found]
        checks += on_part("reasons", reason_checks(explainers["reasons"], reasons, others, called))
    if "shapley" in explainers and len(encoded):
        totals = shapley_target.read(raw, targets)
        epsilon = box.relative_rounding(totals)
        checks += on_part("shapley", shapley_checks(shap, local["shapley"], totals, epsilon))
    assumptions = {"Model and data": [_NO_CAUSES, *box.notes, *setting.notes, *notes]}
    if screening is not None:
        sentences = on_terms(screening, setting.max_order, game)
        sentences += on_added_triples(screening, surrogate)
        assumptions["Terms and the surrogate"] = sentences
    for part, method in LOCAL_PARTS.items():
        if part in local:
            sentences = [*assumptions.get(PART_NAMES[method], ()), *local[part].notes]
            # These stand once, among the facts.
            facts = (*box.outputs.cutoff_notes, *box.notes)
            sentences = [one for one in sentences if one not in facts]
            assumptions[PART_NAMES[method]] = list(dict.fromkeys(sentences))
    of_part = partial(of_the_part, setting.split)
    checks = [
        replace(one, finding=of_part(one.finding), doubt=of_part(one.doubt)) for one in checks
    ]
    for heading in list(assumptions)[1:]:
        assumptions[heading] = list(map(of_part, assumptions[heading]))
    switches = (
        region_switches(game, shap, local["shapley"], whole.rows) if "shapley" in local else []
    )
    answers = partial(_some_answers, game, whole.rows)
    findings = Findings(
        title=setting.title or f"Explanation of {box.name}",
        facts={**model_facts(box, len(whole.rows), _row_count(box, data, whole)), **setting.facts},
        model={**model_record(box), **setting.model, "random_state": seed},
        schema=box.schema if shown is None else shown.schema,
        players=game.players if shown is None else shown.players,
        n_rows=setting.n_rows or len(whole.rows),
        rules=[rule.text.strip() for rule in (*on_values, *on_membership)],
        screening=screening,
        surrogate=surrogate,
        reliability=reliability,
        rows=found,
        local_parts=list(local),
        checks=checks,
        assumptions=assumptions,
        skipped=skipped,
        has_baseline=setting.baseline is not None or is_sparse,
        ties=ties,
        outputs=box.outputs,
        provenance=provenance_of(box, whole.rows, answers, setting.files),
        what_if=what_if_of(
            game,
            surrogate,
            setting.embeds_model,
            overall.domains,
            encoded,
            raw,
            targets,
            None if is_bag else written.get("contrast"),
        ),
        switches=switches,
        split=dict(setting.split),
        unchecked=_UNCHECKED if "reasons" in explainers and is_sparse else "",
        id_column=setting.id_column,
        **overall._asdict(),
    )
    parts = {part: local.get(part) for part in LOCAL_PARTS}
    parts |= {"screening": screening, "reliability": reliability}
    parts["reason_table"] = report_table([row.name for row in found], written, explainers, phrases)
    return Report(**parts, _findings=findings, _explainers=explainers)


def _row_count(box: BlackBox, data: Table, whole: Encoded) -> int:
    """Of the user's table. Of many large inputs, `whole` is a sample."""
    return len(whole.rows) if box.schema.axes is None else batch_shape(data)[0]


def _some_answers(game: Game, data: Tensor) -> Tensor:
    """The outputs on a few rows, by which a model without weights is known again."""
    some = spread_rows(data)
    return game.using().evaluate(some[game.rules.obeyed(some)] if game.rules else some)


def _default_shapley_scale(game: Game) -> str:
    """With much of an input hidden a probability is near 0, so few samples tell little of it."""
    box = game.box
    is_costly = affordable_calls(box) < _CALLS_FOR_A_PROBABILITY * len(game.players)
    has_logits = box.output == "logit" and box.schema.axes is not None
    return "raw" if has_logits and is_costly else game.target.scale


def _caching(box: BlackBox) -> BlackBox:
    """A box of the job's own, so that all methods share one pass of the model over a table."""
    if box.output_cache is None:
        box = box.with_outputs(box.outputs)
        box.output_cache = OutputCache()
    return box


def _local_results(
    explainers: Mapping[str, Any],
    rows: Encoded,
    setting: Setting,
    has_rules: bool,
    disclosure: Disclosure | None,
) -> tuple[dict[str, Any], list[str]]:
    """Each part's result, and notes on any that could not be made."""
    local: dict[str, Any] = {}
    notes = []
    shap, paxp = explainers.get("shapley"), explainers.get("reasons")
    if shap is not None and _has_interactions(shap):
        local["interactions"] = shap.interactions(rows)
        local["shapley"] = local["interactions"].attribution
    is_frugal = paxp is not None and paxp._engine.is_frugal
    has_guide = "shapley" in local and not local["shapley"]._is_noise.any()
    if paxp is not None and is_frugal and has_guide:
        local["reasons"] = guided_by(paxp, local["shapley"])
    for method, explainer in explainers.items():
        if METHODS[method][0] not in local:
            local[METHODS[method][0]] = explainer.explain(rows)
    if is_frugal:
        notes.append("The model is costly, so no contrast was sought. PAXp.contrast finds one.")
    elif paxp is not None:
        contrast = with_round_changes(paxp, paxp.contrast(rows, setting.fixed))
        # A counterfactual's other players are not at the baseline, so it refutes no such reason.
        if local["reasons"].distribution != "baseline":
            local["reasons"] = shutting_out(paxp, local["reasons"], contrast)
        if setting.explains_all and len(rows.rows) > _MOST_WIDENED:
            notes.append("With so many rows, a reason gives its row's own values and no ranges.")
        elif not (why_no_ranges(paxp) or has_many_pieces(paxp._game) or paxp._by_entries):
            local["widened"] = paxp.widen(local["reasons"], contrast)
            if disclosure is not None:
                local["widened"] = disclosure.with_round_ends(local["widened"], paxp, contrast)
        local["contrast"] = contrast
    if "shapley" in explainers and has_rules:
        try:
            local["comparison"] = explainers["shapley"]._comparison(local["shapley"])
        except ModelError as error:
            lack = "There is no comparison with ordinary Shapley values, which ignore the rules."
            notes.append(f"{lack} {error}")
    return {part: local[part] for part in LOCAL_PARTS if part in local}, notes


def _has_interactions(shap: LogicSHAP) -> bool:
    """Regions show their pairs input by input. A table's pairs are in the screening."""
    game = shap._game
    is_few = len(game.players) <= _MOST_PAIRED
    return game.box.schema.axes is not None and is_few and not shap._membership


def _overall_results(
    build: Callable[[], MetaANOVA], wants_surrogate: bool, held_out: Table | None, has_rules: bool
) -> tuple[MetaANOVA | None, Screening | None, "Surrogate | None", dict[str, str]]:
    """The explainer, its screening, the surrogate, and why either could not be made."""
    anova = screening = None
    try:
        anova = build()
        with warnings.catch_warnings():
            # The report says so itself.
            warnings.filterwarnings("ignore", DEPENDENCE_WARNING)
            screening = anova.screen()
        if not wants_surrogate:
            return anova, screening, None, {}
        return anova, screening, anova._surrogate(held_out), {}
    except ModelError as error:
        if not has_rules:
            raise
        # A functional ANOVA needs independent features, so it cannot stay inside the rules.
        why = (
            "It draws each feature on its own, also where the rules forbid, and the model failed "
            f"on a draw. {error}"
        )
        failed = ["screening", "surrogate"] if screening is None else ["surrogate"]
        return anova, screening, None, dict.fromkeys(failed, why)


def _row_findings(
    game: Game,
    names: list[Any],
    places: list[int],
    rows: Tensor,
    raw: Tensor,
    decisions: Tensor,
    local: dict[str, Any],
    setting: Setting,
) -> list[RowFindings]:
    outputs, targets = game.box.outputs, game.target.targets(decisions)
    cautions = [""] * len(rows) if game.box.schema.is_bag else cautions_of(game.box.schema, rows)
    decided, explained = outputs.labels(decisions).tolist(), outputs.labels(targets).tolist()
    predictions = game.target.read(raw, targets).tolist()
    ids = [None if setting.ids is None else setting.ids[place] for place in places]
    return [
        RowFindings(
            name if ids[i] is None else ids[i],
            rows[i],
            None if outputs.classes is None else decided[i],
            outputs.class_slot,
            game.target.quantity.format(explained[i]),
            predictions[i],
            setting.remarks.get(name, ""),
            **{part: local[part][i] if part in local else None for part in LOCAL_PARTS},
            caution=cautions[i],
            image=setting.images(name) if setting.images else None,
            number=None if ids[i] is None else name,
            cohorts=tuple(column.shown[places[i]] for column in setting.cohorts),
        )
        for i, name in enumerate(names)
    ]
