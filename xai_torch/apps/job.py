"""`explain`: all four methods on one model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import Tensor

from xai_torch.abductive.explainer import PAXp, players_named, shutting_out
from xai_torch.anova.explainer import MetaANOVA
from xai_torch.anova.screening import DEPENDENCE_WARNING, Screening
from xai_torch.apps.assumptions import assumptions
from xai_torch.apps.checks.calibration import check_reliability
from xai_torch.apps.checks.model import check_surrogate
from xai_torch.apps.checks.reasons import check_real_rows, check_reasons
from xai_torch.apps.checks.shapley import shapley_checks
from xai_torch.apps.default_rows import varied_rows
from xai_torch.apps.label_check import require_honest_labels
from xai_torch.apps.options import METHODS, parts_of
from xai_torch.apps.report import Report
from xai_torch.calibration.local import CalibratedExplainer
from xai_torch.calibration.reliability import can_cross_validate
from xai_torch.core.game import Game
from xai_torch.data.inference import Hints
from xai_torch.data.layouts import Encoded, Table
from xai_torch.data.schema import Schema, cautions_of
from xai_torch.errors import InputError, ModelError, require_count
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.concepts import in_concepts
from xai_torch.models.targets import Target
from xai_torch.models.wrapping import box_for_target
from xai_torch.rules.boxing import box_under_rules
from xai_torch.rules.language import RulesLike, split_rules
from xai_torch.rules.membership import clauses_of
from xai_torch.rules.values import ValueRules
from xai_torch.shapley.explainer import LogicSHAP
from xai_torch.viz.findings import LOCAL_PARTS, PART_NAMES, Check, Findings, RowFindings
from xai_torch.wording import counted

if TYPE_CHECKING:
    from xai_torch.nim.module import NIM


@dataclass(frozen=True)
class Setting:
    """What is known about a job, mostly by the command line, beyond the model and its tables."""

    title: str | None = None
    n_rows: int | None = None
    facts: Mapping[str, str] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    checks: Sequence[Check] = ()
    remarks: Mapping[Any, str] = field(default_factory=dict)
    max_order: int | None = None
    fixed: Sequence[str] = ()
    test: tuple[Table, Any] | None = None
    scale: str | None = None
    progress: bool | None = None


def explain(
    model: Any,
    data: Table,
    *,
    rows: Table | None = None,
    calibration: tuple[Table, Any] | None = None,
    test: tuple[Table, Any] | None = None,
    rules: RulesLike = None,
    target: Any = None,
    scale: str | None = None,
    methods: Sequence[str] | None = None,
    output: str | None = None,
    classes: Sequence[Any] | None = None,
    fixed: Sequence[str] = (),
    check_labels: bool = True,
    random_state: int = 0,
) -> Report:
    """Explain a model overall and on some rows, with every method that applies.

    Args:
        model: A `BlackBox`, or anything that `wrap` takes; `output` and `classes` are as for `wrap`.
        data: Rows like those that the model was trained on.
        rows: The rows to explain; by default five varied ones from `data`, with the rarest classes among them.
        calibration: `(X, y)` that the model was not trained on. The reasons are checked on these rows too.
        test: Further `(X, y)` to judge the calibration on; by default each fifth of the calibration rows in turn.
        rules: Rules on values and on membership.
        target: The class, or a regressor's output index, to explain.
        scale: What Shapley values add up to: `"probability"`, which is a classifier's default, or `"raw"`, the
            model's own output. For a booster or a logistic model that is the log-odds.
        methods: Some of `"anova"`, `"reasons"`, `"shapley"` and `"calibration"`.
        fixed: Features that a contrast may not change.
        check_labels: Stop if the calibration labels show that the model was trained on those rows, or has its
            classes in another order.
    """
    for name, pair in {"calibration": calibration, "test": test}.items():
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise InputError(
                f"`{name}` is a pair (X, y) of rows that the model was not trained on, and their labels."
            )
    if test and not calibration:
        raise InputError("`test` judges the calibration, so it needs calibration=(X, y) too.")
    # Once, or every method would run the encoder again.
    data, rows = in_concepts(model, data), in_concepts(model, rows)
    calibration, test = (
        pair and (in_concepts(model, pair[0]), pair[1]) for pair in (calibration, test)
    )
    others = [rows, calibration and calibration[0], test and test[0]]
    box = box_under_rules(
        model, data, rules, output, classes, Hints(others=others, is_for_report=True)
    )
    if (
        calibration is not None
        and check_labels
        and (methods is None or "calibrated" in parts_of(methods))
    ):
        settled = box_for_target(box, target, *calibration)
        settled.outputs.require_known_kind()
        require_honest_labels(settled, *calibration, rules)
    setting = Setting(fixed=fixed, test=test, scale=scale)
    return run(box, data, rows, calibration, rules, target, methods, random_state, setting)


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
    box = box_for_target(box, target, *calibration or ())
    box.outputs.require_known_kind()
    wanted = parts_of(list(METHODS) if methods is None else methods)
    skipped = {
        part: "It was not among the methods asked for." for part in PART_NAMES if part not in wanted
    }
    if calibration is None:
        skipped.setdefault(
            "calibrated",
            "It needs labelled rows that the model was not trained on: calibration=(X, y).",
        )
    on_values, on_membership = split_rules(rules)
    value_rules = ValueRules(on_values, box.schema)
    for rule in on_membership:
        clauses_of(rule, box.schema.names)
    players_named("fixed", setting.fixed, Game(box))
    readout = Target(box.outputs, target, "raw" if box.classes is None else "probability")
    shapley_readout = (
        readout if setting.scale is None else Target(box.outputs, target, setting.scale)
    )

    whole = Encoded(encode(box, data))
    positions = varied_rows(box, whole, value_rules, target) if rows is None else None
    encoded = encode(box, rows) if positions is None else whole.rows[positions]
    if isinstance(table := data if rows is None else rows, pd.DataFrame):
        names = (table.index if positions is None else table.index[positions]).tolist()
    else:
        names = positions or list(range(len(encoded)))
    value_rules.require(encoded, names)

    # Every explainer is built before any runs, so that a mistake is refused before the long work.
    shared: dict[str, Any] = {"target": target, "random_state": seed, "progress": setting.progress}
    explainers: dict[str, Any] = {}
    if "reasons" not in skipped:
        explainers["reasons"] = PAXp(box, whole, rules=on_values, **shared)
    if "shapley" not in skipped:
        explainers["shapley"] = LogicSHAP(
            box, whole, rules=rules, scale=shapley_readout.scale, **shared
        )
    reliability = screening = surrogate = None
    if calibration is not None and "calibrated" not in skipped:
        calibrated = explainers["calibration"] = CalibratedExplainer(
            box, *calibration, rules=on_values, **shared
        )
        if setting.test or can_cross_validate(calibrated._task):
            reliability = calibrated.reliability(*setting.test or ())
    local, notes = _local_results(
        explainers, Encoded(encoded), setting.fixed, bool(on_values or on_membership)
    )
    if "screening" not in skipped:
        # One of several logits means nothing alone, so they are decomposed together.
        shared["target"] = (
            None if box.output == "logit" and box.outputs.width > 1 else readout.target
        )
        build = partial(MetaANOVA, box, whole, max_order=setting.max_order, **shared)
        anova, screening, surrogate, failures = _overall_results(
            build, "surrogate" not in skipped, calibration and calibration[0], bool(on_values)
        )
        skipped = failures | skipped
        if screening is not None:
            explainers["anova"] = surrogate or anova

    raw, decisions = Game(box).predictions(encoded)
    predictions = readout.read(raw, readout.targets(decisions))
    shapley_totals = shapley_readout.read(raw, readout.targets(decisions))
    checks = [*(Check(True, claim) for claim in box.verified), *setting.checks]
    if surrogate is not None:
        checks.append(check_surrogate(surrogate))
    if reliability is not None:
        checks.append(check_reliability(reliability))
    if "reasons" in explainers and len(encoded):
        others = [encode(box, pair[0]) for pair in (calibration, setting.test) if pair is not None]
        checks.append(check_reasons(explainers["reasons"], local["widened"]))
        checks.append(
            check_real_rows(explainers["reasons"], local["widened"], whole.rows, others, names)
        )
    if "shapley" in explainers and len(encoded):
        checks += shapley_checks(
            explainers["shapley"], local["shapley"], shapley_totals, box.outputs.epsilon
        )
    findings = Findings(
        title=setting.title or f"Explanation of {box.name}",
        facts={**_facts(box, len(whole.rows)), **setting.facts},
        model={**_model_record(box), **setting.model, "random_state": seed},
        schema=box.schema,
        n_rows=setting.n_rows or len(whole.rows),
        rules=[rule.text.strip() for rule in (*on_values, *on_membership)],
        screening=screening,
        surrogate=surrogate,
        reliability=reliability,
        rows=_row_findings(
            box.schema, readout, names, encoded, decisions, predictions, local, setting.remarks
        ),
        local_parts=list(local),
        checks=checks,
        assumptions=assumptions(
            box, [*setting.notes, *notes], bool(on_values), screening, setting.max_order, local
        ),
        skipped=skipped,
    )
    parts = {part: local.get(part) for part in LOCAL_PARTS}
    return Report(
        screening,
        surrogate,
        **parts,
        reliability=reliability,
        _findings=findings,
        _explainers=explainers,
    )


def _local_results(
    explainers: Mapping[str, Any], rows: Encoded, fixed: Sequence[str], has_rules: bool
) -> tuple[dict[str, Any], list[str]]:
    """Each part's result, and notes on any that could not be made."""
    local = {
        METHODS[method][0]: explainer.explain(rows) for method, explainer in explainers.items()
    }
    if paxp := explainers.get("reasons"):
        contrast = paxp.contrast(rows, fixed)
        reasons = shutting_out(paxp, local["reasons"], contrast)
        local |= {
            "reasons": reasons,
            "widened": paxp.widen(reasons, contrast),
            "contrast": contrast,
        }
    if (shap := explainers.get("shapley")) and has_rules:
        try:
            local["comparison"] = shap._comparison(local["shapley"])
        except ModelError as error:
            return local, [
                f"There is no comparison with ordinary Shapley values, which ignore the rules. {error}"
            ]
    return local, []


def _overall_results(
    build: Callable[[], MetaANOVA], wants_copy: bool, held_out: Table | None, has_rules: bool
) -> tuple[MetaANOVA | None, Screening | None, "NIM | None", dict[str, str]]:
    """The explainer, its screening, the surrogate, and why either could not be made."""
    anova = screening = None
    try:
        anova = build()
        with warnings.catch_warnings():
            # The report says so itself.
            warnings.filterwarnings("ignore", DEPENDENCE_WARNING)
            screening = anova.screen()
        if not wants_copy:
            return anova, screening, None, {}
        from xai_torch.nim.module import purifiable  # Lightning takes seconds to import

        return (
            anova,
            screening,
            anova.fit(
                purifiable(anova._box.schema, anova._game.players, screening.terms),
                held_out=held_out,
            ),
            {},
        )
    except ModelError as error:
        if not has_rules:
            raise
        # A functional ANOVA is defined over independent features, so it cannot stay inside the rules.
        why = f"It draws each feature on its own, also where the rules forbid, and the model failed on a draw. {error}"
        failed = ["screening", "surrogate"] if screening is None else ["surrogate"]
        return anova, screening, None, dict.fromkeys(failed, why)


def _row_findings(
    schema: Schema,
    readout: Target,
    names: list[Any],
    rows: Tensor,
    decisions: Tensor,
    predictions: Tensor,
    local: dict[str, Any],
    remarks: Mapping[Any, str],
) -> list[RowFindings]:
    outputs = readout.outputs
    cautions = cautions_of(schema, rows)
    labels, targets = (
        outputs.labels(decisions).tolist(),
        outputs.labels(readout.targets(decisions)).tolist(),
    )
    return [
        RowFindings(
            name,
            rows[i],
            None if outputs.classes is None else labels[i],
            outputs.class_slot,
            readout.quantity.format(targets[i]),
            prediction,
            remarks.get(name, ""),
            **{part: local[part][i] if part in local else None for part in LOCAL_PARTS},
            caution=cautions[i],
        )
        for i, (name, prediction) in enumerate(zip(names, predictions.tolist(), strict=True))
    ]


def _facts(box: BlackBox, count: int) -> dict[str, str]:
    kind = "a regressor" if box.classes is None else f"a classifier of {len(box.classes)} classes"
    return {
        "Model": f"{box.name}, {kind}",
        "Data": f"{counted(count, 'row')}, {counted(len(box.schema.names), 'feature')}",
        **({"Note": " ".join(box.notes)} if box.notes else {}),
    }


def _model_record(box: BlackBox) -> dict[str, Any]:
    task = "regression" if box.classes is None else "classification"
    return {
        "name": box.name,
        "task": task,
        "output": box.output,
        "classes": box.classes,
        "on_host": box.on_host,
        "device": str(box.device),
    }
