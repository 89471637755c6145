"""What the true labels of some rows show about a model, before anything is built on them."""

import shlex
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from xai_torch.apps.labels.leaves import fits_leaves
from xai_torch.apps.labels.memorisation import Subject, memorisation
from xai_torch.apps.labels.order import true_order
from xai_torch.apps.labels.students import Examples, Numbers
from xai_torch.calibration.validation import label_array
from xai_torch.core.game import Game
from xai_torch.data.layouts import Table
from xai_torch.errors import InputError, listing, printable
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.callables import FunctionCall, ModuleCall
from xai_torch.rules.language import RulesLike, split_rules
from xai_torch.rules.values import ValueRules

_WAY_OUT = "If you know better, pass --check-labels false (`check_labels=False` in Python)."


def require_honest_labels(box: BlackBox, table: Table, y: Any, rules: RulesLike = None) -> None:
    """Stop if the labels show that the model's classes are in another order, or that it was trained on these rows.

    Labels that do not fit the model or the rows pass, as the calibration names those mistakes itself.
    """
    rows, value_rules = encode(box, table), ValueRules(split_rules(rules)[0], box.schema)
    if (truth := _as_outputs(box, y, len(rows))) is None:
        return
    obeyed = value_rules.obeyed(rows)
    cells, truth = rows[obeyed].cpu().numpy(), truth[obeyed.cpu().numpy()]
    if not len(cells):
        return
    predict = _predictor(box, value_rules)
    _, predicted = predict(cells)
    if box.classes is not None:
        _require_order(box.classes, predicted, truth.argmax(1))
    is_category = np.array([feature.levels is not None for feature in box.schema.features])
    is_fitted = not isinstance(box.core, FunctionCall | ModuleCall)
    subject = Subject(
        predict,
        is_category,
        box.classes is not None,
        is_fitted,
        partial(fits_leaves, box, cells, truth),
    )
    if (found := memorisation(subject, cells, truth, predicted)) is not None:
        measure = "mean squared error" if box.classes is None else "Brier score"
        raise InputError(
            f"The model seems to have been trained on these rows: its {measure} on them is {found.loss:.3g}, but the "
            f"best cross-validated model gets {found.reference:.3g}, and an honest model would not do so much better. "
            f"Its quality and calibration would be false. Give it held-out rows instead of its training rows. "
            f"{_WAY_OUT}"
        )


def _require_order(classes: Any, probabilities: Any, labels: Any) -> None:
    order = true_order(probabilities, labels)
    if moved := [j for j in range(len(classes)) if order[j] != j]:
        names = classes.tolist()
        pairs = listing((f"its {names[j]!r} fits the label {names[order[j]]!r}" for j in moved), 6)
        flag = printable(shlex.join(str(names[i]) for i in order))
        raise InputError(
            f"The model's classes seem to be swapped: {pairs}. Mend the labels, or name the classes in the order of "
            f"its outputs: --classes {flag} (`classes=` in Python). {_WAY_OUT}"
        )


def _as_outputs(box: BlackBox, y: Any, count: int) -> Any:
    """`[rows, outputs]` what a perfect model would give; None if the labels are not of this model and these rows."""
    labels = label_array(y)
    if box.outputs.is_multilabel or labels.shape[:1] != (count,):
        return None
    if box.classes is None:
        if labels.dtype.kind not in "fiu" or labels.size != count * box.outputs.width:
            return None
        return labels.reshape(count, -1).astype(np.float64) if np.isfinite(labels).all() else None
    position = {name: j for j, name in enumerate(box.classes.tolist())}
    positions = [position.get(name, -1) for name in box.outputs.as_classes(labels).ravel().tolist()]
    return None if len(positions) != count or -1 in positions else np.eye(len(position))[positions]


def _predictor(box: BlackBox, rules: ValueRules) -> Callable[[Numbers], Examples]:
    evaluator = Game(box)

    def predict(cells: Numbers) -> Examples:
        rows = torch.from_numpy(cells).to(box.device)
        rows = rows[rules.obeyed(rows)]
        raw, _ = evaluator.predictions(rows)
        outputs = raw if box.classes is None else box.outputs.probabilities(raw)
        return rows.cpu().numpy(), outputs.double().cpu().numpy()

    return predict
