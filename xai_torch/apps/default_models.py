"""The models that the command line trains when it is given none."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn import ensemble, tree
from torch import Tensor

from xai_torch.data.inference import Hints
from xai_torch.data.schema import Schema, coded
from xai_torch.models import probes
from xai_torch.models.box import BlackBox
from xai_torch.models.estimators import Estimator
from xai_torch.models.outputs import class_array
from xai_torch.models.wrapping import box_for
from xai_torch.progress import status

MAX_DEFAULT_MODEL_LEVELS = 255
_MOST_TREES = 1200
_DESCRIPTIONS = {
    "boosted": "gradient-boosted trees",
    "forest": "a random forest",
    "tree": "one decision tree",
    "mlp": "a neural network",
}


def train_default_model(
    kind: str,
    schema: Schema,
    rows: Tensor,
    y: NDArray[Any],
    is_classifier: bool,
    seed: int,
    progress: bool | None,
) -> BlackBox:
    """A model of encoded `rows`. It is trained on codes, and boxed in the user's words."""
    if is_classifier:
        classes, targets = np.unique(y, return_inverse=True)
    else:
        classes, targets = np.empty(0), y.astype(np.float64)
    codes = rows.cpu().numpy()
    if kind == "mlp":
        from xai_torch.apps.mlp import train_mlp  # Lightning takes seconds to import

        net = train_mlp(schema, rows, torch.from_numpy(targets).to(rows.device), seed, progress)
        inner = box_for(net, rows, "logit" if is_classifier else "value")
    else:
        estimator = _estimator(kind, schema, len(rows), len(classes), seed)
        with status("Training the model", progress):
            estimator.fit(codes, targets)
        probe_rows = probes.spread_rows(rows).cpu()
        inner = Estimator(estimator, codes, Hints()).box(coded(schema), probe_rows).to(rows.device)
    outputs = inner.outputs
    if is_classifier:
        outputs = replace(outputs, classes=class_array(classes.tolist(), len(classes)))
    name = _DESCRIPTIONS[kind]
    return BlackBox(schema, inner.core, outputs, name, rows.device, inner.verified, inner.notes)


def _estimator(kind: str, schema: Schema, count: int, classes: int, seed: int) -> Any:
    is_classifier = classes > 0
    if kind == "tree":
        single = tree.DecisionTreeClassifier if is_classifier else tree.DecisionTreeRegressor
        return single(max_depth=8, min_samples_leaf=max(2, min(20, count // 40)), random_state=seed)
    if kind == "forest":
        forest = ensemble.RandomForestRegressor
        if is_classifier:
            forest = ensemble.RandomForestClassifier
        share = "sqrt" if is_classifier else 0.5
        return forest(
            100, max_features=share, max_leaf_nodes=1000, min_samples_leaf=2, random_state=seed
        )
    booster = ensemble.HistGradientBoostingRegressor
    if is_classifier:
        booster = ensemble.HistGradientBoostingClassifier
    return booster(
        # A small table supports only small trees.
        max_depth=3 if count < 2000 else 6,
        # Each round adds a tree for every class.
        max_iter=min(100 if count < 5000 else 200, max(30, _MOST_TREES // max(classes, 1))),
        min_samples_leaf=max(2, min(20, count // 10)),
        l2_regularization=1.0,
        early_stopping=False,
        categorical_features=[feature.levels is not None for feature in schema.features],
        random_state=seed,
    )
