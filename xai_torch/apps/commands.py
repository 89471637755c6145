"""What `xai-torch explain` and `xai-torch demo` do."""

import hashlib
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import r2_score
from torch import nn

from xai_torch.apps import job
from xai_torch.apps.columns import CohortColumn, ids_of
from xai_torch.apps.dataset import Dataset, Extras, read_dataset
from xai_torch.apps.default_models import train_default_model
from xai_torch.apps.default_rows import every_row, varied_rows
from xai_torch.apps.label_check import read_by_labels, require_honest_labels
from xai_torch.apps.options import BUNDLES_HOLD, METHODS, Options
from xai_torch.apps.report import Report
from xai_torch.core.game import Game
from xai_torch.data.inference import Hints
from xai_torch.data.levels import common_levels, level_listing
from xai_torch.data.schema import infer_schema
from xai_torch.errors import InputError, ModelError, listing, printable
from xai_torch.io import files
from xai_torch.io.bundles.explainers import save
from xai_torch.io.bundles.format import MANIFEST, require_bundle_folder
from xai_torch.io.models import load_model
from xai_torch.io.tables.columns import TypedTable
from xai_torch.models.adapters import adapted, answering_method
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.columns import stored_names
from xai_torch.models.estimators import estimator_of
from xai_torch.models.foreign import Foreign
from xai_torch.models.placement import converted_device, usable_device
from xai_torch.models.roles import ORDERING_ROLES, ROLES
from xai_torch.models.wrapping import box_for, box_for_target, with_cutoff
from xai_torch.progress import status
from xai_torch.rules.language import Rules, split_rules
from xai_torch.rules.values import ValueRules, box_under_rules
from xai_torch.wording import counted

_MUTE_CLASS = re.compile(r"[-\d.]+|true|false|yes|no", re.IGNORECASE)
_MEASURES = {"accuracy": "accuracy", "R²": "r2", "rank correlation": "spearman"}
_SUSPICIOUS_SCORE = 0.998
_LEAK = (
    "The model is almost never wrong. If a column gives the label away, leave it out with --drop."
)
_TRAINED_OR_LEAK = (
    "The model is almost never wrong. Unless the task is that easy, it was trained on these rows, "
    "or a column gives the label away."
)
_NOTICE = "ABOUT-THESE-BUNDLES.txt"
_NOTICE_HEADING = (
    "These folders are bundles, written by xai-torch for `xai-torch serve`, `xai-torch batch` and "
    "`xt.load`."
)
_NOTICE_TEXT = f"""{_NOTICE_HEADING}

{BUNDLES_HOLD}

data-*.safetensors       rows of the table; for calibration also their labels
checks-*.safetensors     further real rows, among them each level and extreme, with model outputs
reference-*.safetensors  quantiles and counts of each column
model-*.safetensors      the model's trees or weights, or those of its surrogate
manifest.json            the columns' names, all their levels, the rules and the options

Nothing is encrypted. A report can be passed on without this folder.
"""


@dataclass(frozen=True)
class _Prepared:
    """A model, and the row numbers that serve as its data, for calibration, and as unseen rows."""

    box: BlackBox
    dataset: Dataset
    data: "pd.Index[Any]"
    calibration: "pd.Index[Any]"
    unseen: "pd.Index[Any]"
    origin: str
    use: str
    extras: Extras = field(default_factory=Extras)
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Explained:
    """`unseen` are rows that the model was not trained on."""

    report: Report
    unseen: pd.DataFrame


def explain_file(path: Path, label: str, options: Options) -> Explained:
    model = None if options.model is None else load_model(options.model, options.trust)
    with status("Reading the table", options.progress):
        dataset, categorical, table, extras = read_dataset(path, label, options, model)
    rules = Rules.parse(files.read_text(Path(options.rules), "rules file") if options.rules else "")
    count = len(dataset.features)
    outside = [row for row in options.row_numbers if not 0 <= row < count]
    if outside:
        raise InputError(
            f"--rows {listing(outside)}: the table's rows are numbered from 0 to {count - 1}."
        )
    if model is None:
        ready = _with_default_model(dataset, categorical, options)
        used = list(table.frame.columns)
    else:
        box = _wrapped(model, dataset, categorical, rules, options, table)
        used = [*(column.name for column in box.schema.columns), str(dataset.labels.name)]
        table.require_typed(used)
        ready = _with_model(dataset, model, box, options)
    dataset = replace(ready.dataset, notes=[*table.notes_on(used), *ready.dataset.notes])
    ready = replace(ready, dataset=dataset, extras=extras, files=_digests(path, options.model))
    return _explain(ready, rules, path.name, options)


def _digests(data: Path, model: str | None) -> dict[str, str]:
    """As `sha256sum` gives them. A model may be a factory's name, and no file."""
    digests = {}
    for name, path in {"model file": Path(model or ""), "data file": data}.items():
        if path.expanduser().is_file():
            with path.expanduser().open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def demo(options: Options) -> Explained:
    data = load_breast_cancer(as_frame=True)
    dataset = Dataset.of(data.data.assign(diagnosis=data.target_names[data.target]), "diagnosis")
    source = "Breast Cancer Wisconsin (Wolberg, Street and Mangasarian, 1995)"
    return _explain(_with_default_model(dataset, [], options), Rules.parse(""), source, options)


def require_bundles_folder(folder: Path, methods: Iterable[str], overwrite: bool) -> None:
    """Refuse a folder in which `--bundles` cannot be written, or would replace a user's file."""
    for method in methods:
        require_bundle_folder(folder / method, overwrite)
    files.require_replaceable(folder / _NOTICE, _is_notice, "notice", overwrite)


def save_bundles(folder: Path, done: Explained, overwrite: bool) -> None:
    """A bundle for each method, and a notice of what they hold."""
    explainers = dict(done.report._explainers)
    if done.report.surrogate is not None:
        explainers["anova"] = done.report.surrogate
    require_bundles_folder(folder, explainers, overwrite)
    with files.writing(f"the bundles to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with files.write_whole(folder / _NOTICE) as file:
            file.write(_NOTICE_TEXT.encode())
    for method in METHODS:
        if method in explainers:
            save(explainers[method], folder / method, reference=done.unseen, overwrite=overwrite)
        elif (folder / method / MANIFEST).exists():
            stale = f"{folder / method} is from an earlier run, so it may be of another model."
            warnings.warn(stale, stacklevel=1)


def _is_notice(path: Path) -> bool:
    return path.read_bytes().startswith(_NOTICE_HEADING.encode())


def _explain(ready: _Prepared, rules: Rules, source: str, options: Options) -> Explained:
    features, labels = ready.dataset.features, ready.dataset.labels
    label = str(labels.name)
    box = with_cutoff(_with_subject(ready.box, label), options.cutoff)
    if options.model is not None and options.check_labels:
        with status("Checking the model against the labels", options.progress):
            require_honest_labels(box, features.loc[labels.index], labels, rules)
    # Of a multi-label model, --target has picked the label already.
    target = options.target if box.outputs.label is None else None

    unseen = features.loc[ready.unseen]
    value_rules = ValueRules(split_rules(rules)[0], box.schema)
    encoded = encode(box, unseen)
    chosen = options.row_numbers
    game = Game(box, target=target, rules=value_rules, scale=box.outputs.usual_scale)
    if options.explains_all:
        chosen = features.index[every_row(game, encode(box, features))].tolist()
    elif not chosen:
        chosen = unseen.index[varied_rows(game, encoded)].tolist()
    # The model need not have an answer for a row that the rules forbid.
    scored = unseen.index[value_rules.obeyed(encoded).cpu().numpy()]
    measure, score = _score(box, features.loc[scored], labels.loc[scored])
    at_cutoff = "" if box.outputs.cutoff is None else " at the cutoff,"
    quality = f"{measure} {score:.3f}{at_cutoff} on {len(scored):,} rows {ready.use}"
    kind = ROLES[box.outputs.role].score or "numbers"
    if box.classes is not None:
        kind = f"classes {listing(box.classes, 6)}"
        constant_score = labels.loc[scored].value_counts(normalize=True).max()
        quality += f"; always guessing the commonest class gives {constant_score:.3f}"
    size = f"{counted(len(features), 'row')}, {counted(len(box.schema.names), 'feature')}"
    facts = {"Model": f"{ready.origin}; predicts {kind}", "Data": f"{source}: {size}"}
    facts["Quality"] = quality
    notes = [*box.notes, *ready.dataset.notes]
    if score > _SUSPICIOUS_SCORE:
        notes.append(_LEAK if options.model is None else _TRAINED_OR_LEAK)
    if notes:
        facts["Note"] = " ".join(notes)
    ids, cohorts = ready.extras
    parts = ready.data, ready.unseen, chosen
    setting = job.Setting(
        ids=None if ids is None else ids_of(ids.loc[chosen], ids, "rows"),
        cohorts=[
            CohortColumn.of(str(name), *(column.loc[part] for part in parts))
            for name, column in ({} if cohorts is None else cohorts).items()
        ],
        explains_all=options.explains_all,
        embeds_model=options.embed_model,
        files=ready.files,
        title=f"How the model predicts {label}",
        n_rows=len(features),
        split=_split(ready, options),
        facts=facts,
        model={
            "label": label,
            "teacher": options.teacher_kind,
            "source": options.model,
            "test_score": {
                "measure": _MEASURES[measure],
                "value": score,
                "rows": len(scored),
            },
        },
        notes=[*_split_notes(ready, options), *ready.dataset.notes],
        remarks={row: _remark(row, ready, options) for row in chosen},
        max_order=options.max_order,
        scale=options.scale,
        budget=options.budget,
        id_column=options.id,
        difficulty=None if options.difficulty == "constant" else options.difficulty,
        fixed=options.fixed,
        phrases=options.phrases,
        test=(unseen, labels.loc[ready.unseen]),
        progress=options.progress,
    )
    calibration = features.loc[ready.calibration], labels.loc[ready.calibration]
    data, rows = features.loc[ready.data], features.loc[chosen]
    report = job.run(
        box, data, rows, calibration, rules, target, options.methods or None, options.seed, setting
    )
    return Explained(report, unseen)


def _with_default_model(
    dataset: Dataset, categorical: Sequence[str], options: Options
) -> _Prepared:
    has_classes = dataset.has_classes(options.task)
    read = dataset.features
    dataset = dataset.for_training()
    # Before the split, so that a rare level is known wherever it falls.
    hints = Hints([name for name in categorical if name in dataset.features])
    schema = infer_schema(dataset.features, hints)
    features = [replace(one, is_date_part=one.name not in read) for one in schema.features]
    schema = replace(schema, features=tuple(features))
    train, calibration, test = dataset.split([0.6, 0.2, 0.2], has_classes, options.seed)
    device = converted_device(usable_device(options.device), "The default model")
    rows = schema.encode(dataset.features.loc[train]).to(device)
    y = dataset.labels.loc[train].to_numpy()
    box = train_default_model(
        options.teacher_kind or "", schema, rows, y, has_classes, options.seed, options.progress
    )
    origin = f"{box.name}, trained for this report"
    return _Prepared(box, dataset, train, calibration, test, origin, "that it was not trained on")


def _wrapped(
    model: Any,
    dataset: Dataset,
    categorical: Sequence[str],
    rules: Rules,
    options: Options,
    table: TypedTable,
) -> BlackBox:
    try:
        hints = Hints(categorical, is_for_report=True)
        return box_under_rules(
            model, dataset.features, rules, options.output, None, hints, options.device
        )
    except (InputError, ModelError):
        # A column that had to stay text is the likelier cause.
        table.require_typed(dataset.features.columns)
        raise


def _with_model(dataset: Dataset, model: Any, box: BlackBox, options: Options) -> _Prepared:
    if options.task != "regression":
        box = read_by_labels(box, dataset.features.loc[dataset.labels.index], dataset.labels)
    if box.outputs.guessed and box.outputs.width == 1:
        if dataset.has_classes(options.task):
            raise InputError(
                "The model gives one number a row. Say what it is: "
                "--output logit, probability or value."
            )
        box = box_for(box, dataset.features, "value")
    if box.outputs.is_multilabel:
        box = _one_label(box, str(dataset.labels.name), options.target)
    else:
        box = box_for_target(
            box, options.target, dataset.features.loc[dataset.labels.index], dataset.labels
        )
        if not options.classes:
            # The file's labels must not settle it by becoming the names of classes.
            box.outputs.require_settled()
    if box.classes is None and not options.classes:
        dataset.has_classes("regression")
    else:
        box, dataset = _matched_classes(box, dataset, model, options.classes)
    if _reads_by_position(adapted(model, dataset.features)):
        names = listing(box.schema.names)
        note = f"The model stores no column names, so it gets the file's in their order: {names}."
        dataset = replace(dataset, notes=[*dataset.notes, note])
    data, calibration = dataset.split([0.6, 0.4], box.classes is not None, options.seed)
    origin = f"{box.name} from {options.model}"
    return _Prepared(box, dataset, data, calibration, data, origin, "of the file")


def _reads_by_position(model: Any) -> bool:
    if isinstance(model, Foreign):
        return not model.columns
    if answering_method(model):
        return not stored_names(estimator_of(model))
    return isinstance(model, nn.Module)


def _one_label(box: BlackBox, label: str, target: str | None) -> BlackBox:
    """The output of a multi-label model that the file's label is, as the classes 0 and 1."""
    if target is None:
        raise InputError(
            f"The model gives {box.outputs.width} labels a row. "
            f"Say which of them {label!r} is with --target, from 0."
        )
    return box.with_outputs(replace(box.outputs.of_label(target), classes=np.arange(2), role=""))


def _matched_classes(
    box: BlackBox, dataset: Dataset, model: Any, order: Sequence[str]
) -> tuple[BlackBox, Dataset]:
    """A module, function or booster numbers its classes, and the file may name them."""
    known = [] if box.classes is None else box.classes.tolist()
    found = np.unique(dataset.labels).tolist()
    if order:
        spelled = {str(value).casefold(): value for value in found}
        classes = [spelled.get(name.casefold(), name) for name in order]
        if len(classes) != len(known) or not set(found) <= set(classes):
            raise InputError(
                f"--classes needs {len(known)} names, one for each class, "
                f"among them {_shown_labels(dataset)}."
            )
        return box_for(box, dataset.features, classes=classes), dataset
    if set(found) <= set(known):
        return box, dataset
    if hasattr(model, "classes_") or len(found) != len(known):
        raise InputError(
            f"{dataset.labels.name!r} has the values {_shown_labels(dataset)}, "
            f"but the model's classes are {listing(known)}. "
            "Name them in that order with --classes."
        )
    note = (
        "The model's classes have no names, and are taken in sorted order: "
        f"{listing(found)}. If not, pass --classes."
    )
    noted = replace(dataset, notes=[*dataset.notes, note])
    return box_for(box, dataset.features, classes=found), noted


def _shown_labels(dataset: Dataset) -> str:
    """A column that was named as the label by mistake may hold people's names."""
    counts = dataset.labels.value_counts().sort_index().to_dict()
    listed = common_levels(str(dataset.labels.name), counts)
    return level_listing(list(map(str, listed)), len(counts))


def _with_subject(box: BlackBox, label: str) -> BlackBox:
    """Classes such as 0 and 1, or yes and no, say nothing without the label's name."""
    if box.classes is None or box.outputs.naming_role:
        return box
    if not all(_MUTE_CLASS.fullmatch(str(name)) for name in box.classes):
        return box
    return box.with_outputs(replace(box.outputs, subject=label))


def _score(box: BlackBox, rows: pd.DataFrame, labels: "pd.Series[Any]") -> tuple[str, float]:
    predicted = box.predict(rows)
    if box.classes is not None:
        return "accuracy", float(np.mean(predicted == labels.to_numpy()))
    if predicted.ndim > 1:
        raise InputError(
            f"The model gives {predicted.shape[1]} values a row, but the file has one label. "
            "Use Python's xt.explain."
        )
    if box.outputs.role in ORDERING_ROLES:
        # A higher risk goes with a shorter time.
        return "rank correlation", abs(float(spearmanr(labels, predicted).statistic))
    return "R²", float(r2_score(labels, predicted))


def _split(ready: _Prepared, options: Options) -> dict[str, int]:
    data, calibration = len(ready.data), len(ready.calibration)
    if options.model is None:
        return {"training": data, "calibration": calibration, "test": len(ready.unseen)}
    return {"reference": data, "calibration": calibration}


def _split_notes(ready: _Prepared, options: Options) -> list[str]:
    data, calibration = len(ready.data), len(ready.calibration)
    notes = []
    if options.model is None:
        test = len(ready.unseen)
        split = (
            f"{data:,} rows trained the model, {calibration:,} calibrate it and {test:,} test it"
        )
    else:
        split = f"{data:,} rows are the reference data and {calibration:,} calibrate"
        notes.append(
            "The file's rows count as unseen by the model. If it was trained on them, "
            "its quality and the calibration are too hopeful."
        )
    numbering = "Rows are numbered from 0, below the header."
    return [*notes, f"In a random split (seed {options.seed}), {split}. {numbering}"]


def _remark(row: int, ready: _Prepared, options: Options) -> str:
    labels = ready.dataset.labels
    remark = printable(f"In the file, {labels.name} is {labels.get(row, 'missing')}.")
    has_interval = "calibration" in options.chosen_methods
    no_test = ", so its interval is no test" if has_interval else ""
    if row in ready.calibration and has_interval:
        return f"{remark} This row helped to calibrate{no_test}."
    if options.model is None and row in ready.data:
        return f"{remark} The model was trained on this row{no_test}."
    return remark
