"""The trees of XGBoost and LightGBM."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import treelite

from xai_torch.models import boosters
from xai_torch.models.arithmetic import SINGLE, Chain
from xai_torch.models.lowering.heads import Head, NoTensorForm
from xai_torch.models.lowering.treelite_forests import listed_levels, meaning, read_forest

_LIGHTGBM_ZERO = float(np.float32(1e-35))
# Bits 2 and 3 of a LightGBM decision type say what counts as missing.
_MISSING_BITS, _ZERO_IS_MISSING, _NAN_IS_MISSING = 12, 4, 8
_RAW_LOGIT = "XGBoost gives margins for binary:logitraw. Each P(...) is a logistic function of them."


def read_xgboost(estimator: Any, is_sparse: bool) -> Head:
    booster = boosters.booster_of(estimator)
    if json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] == "gblinear":
        raise NoTensorForm("XGBoost's linear booster has no tensor form")
    saved = json.loads(booster[: boosters.xgboost_rounds(estimator)].save_raw("json"))
    # treelite refuses a model that stores its categories' names.
    boosters.xgboost_trees(saved).pop("cats", None)
    model = treelite.frontend.from_xgboost_json(json.dumps(saved), allow_unknown_field=True)
    forest = read_forest(model, is_strict=True)

    missing = float(np.float32(getattr(estimator, "missing", np.nan)))
    # A cell that a sparse matrix leaves out is missing, not 0.
    chain = (*[("blank", 0.0)] * is_sparse, SINGLE, *[("blank", missing)] * (not np.isnan(missing)))
    kind, link = meaning(model, hasattr(estimator, "classes_"))
    is_raw = kind == "logit" and saved["learner"]["objective"]["name"] == "binary:logitraw"
    # The wrapper takes these margins for probabilities when it picks a class.
    border = 0.5 if is_raw and not isinstance(estimator, boosters.BareBooster) else 0.0
    categories = listed_levels(forest, boosters.category_positions(booster))
    inputs = [(j, chain) for j in range(model.num_feature)]
    return Head(forest, inputs, kind, link, border, True, categories, (_RAW_LOGIT,) * is_raw)


def read_lightgbm(estimator: Any) -> Head:
    booster = boosters.booster_of(estimator)
    text = booster.model_to_string()
    if re.search(r"^is_linear=1", text, re.MULTILINE):
        raise NoTensorForm("LightGBM's linear leaves have no tensor form")
    rewritten = re.sub(r"^decision_type=(.*)", _with_nan_as_missing, text, flags=re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.txt")
        path.write_text(rewritten, encoding="utf-8")
        model = treelite.frontend.load_lightgbm_model(path)
    forest = read_forest(model, scale=float(model.get_header_accessor().get_field("sigmoid_alpha")[0]))

    categories = listed_levels(forest, boosters.category_positions(booster))
    number: Chain = (("snap", _LIGHTGBM_ZERO), *[("blank", 0.0)] * (rewritten != text))
    inputs = [(j, () if j in categories else number) for j in range(model.num_feature)]
    return Head(forest, inputs, *meaning(model, hasattr(estimator, "classes_")), 0.0, True, categories)


def _with_nan_as_missing(line: re.Match[str]) -> str:
    """treelite misreads `zero_as_missing`, so zeros are blanked before the trees instead."""
    types = [int(number) for number in line[1].split()]
    changed = (t - _ZERO_IS_MISSING + _NAN_IS_MISSING if t & _MISSING_BITS == _ZERO_IS_MISSING else t for t in types)
    return f"decision_type={' '.join(map(str, changed))}"
