"""Any model as one of three kinds: a module, an estimator or a function."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xai_torch.data.conversion import take_rows_as_they_are
from xai_torch.data.layouts import Table, tensor_parts
from xai_torch.errors import InputError, listing
from xai_torch.models import boosters
from xai_torch.models.callables import ScriptedFunction, undistributed
from xai_torch.models.foreign import Predictor, StatsmodelsResults
from xai_torch.models.onnx_sessions import is_session, onnx_model
from xai_torch.models.trials import try_on

# An estimator's answer is that of the first of these that it has.
_METHODS = ("predict", "predict_proba", "decision_function", "score_samples")
_SIGNS_OF_AN_ESTIMATOR = (
    *("get_params", "classes_", "feature_names_in_", "cluster_centers_"),
    *("predict_proba", "decision_function", "_as_box"),
)


def answering_method(model: Any) -> str | None:
    """The name of an estimator's main method; None for a module or a function."""
    if isinstance(model, nn.Module):
        return None
    names = _METHODS[:1] if callable(model) else _METHODS
    return next((name for name in names if callable(getattr(model, name, None))), None)


def adapted(model: Any, data: Table, has_select: bool = False) -> Any:
    """The model itself if it is a module, an estimator or a function, and else one around it."""
    if isinstance(model, type):
        raise InputError(f"{model.__name__} is a class. Pass a trained instance of it.")
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, torch.jit.ScriptFunction | torch.ScriptMethod):
        return ScriptedFunction(model)
    if is_session(model):
        return onnx_model(model, data, has_select)
    method = answering_method(model)
    if method is None:
        if not callable(model):
            raise InputError(_why_no_model(model))
        return undistributed(model)
    if any(kind.__module__.startswith("statsmodels.") for kind in type(model).__mro__):
        return StatsmodelsResults(model)
    is_estimator = any(hasattr(model, name) for name in _SIGNS_OF_AN_ESTIMATOR)
    if is_estimator or method != "predict" or boosters.library_of(model):
        return model
    return _by_trial(model, data)


def _by_trial(model: Any, data: Table) -> Any:
    """An object with just a `predict` is an estimator if that gives labels, and else a function."""

    def answer_of(function: Predictor) -> Any:
        return try_on(lambda table: function(take_rows_as_they_are(table, [0, 0])), data)

    function = Predictor(model)
    answer = answer_of(function)
    if answer is None and tensor_parts(data) is not None:
        function = Predictor(model, takes_tensors=False)
        answer = answer_of(function)
    if answer is None or isinstance(answer, Tensor | tuple | dict):
        return function
    first = np.asarray(answer, object).ravel()[:1].tolist()
    return model if first and isinstance(first[0], str | bool) else function


def _why_no_model(model: Any) -> str:
    name = type(model).__name__
    if name == "ModelProto":
        return (
            "An ONNX model runs in a session. Pass "
            "`onnxruntime.InferenceSession(model.SerializeToString())`."
        )
    if not hasattr(model, "fit"):
        return f"A model is a torch module, an estimator or a function, not a {name}."
    if hasattr(model, "novelty"):
        return f"{name} scores new rows only if it is fitted with novelty=True."
    methods = [one for one in dir(model) if one.startswith(("predict_", "transform"))]
    methods = [f"`model.{one}`" for one in methods if callable(getattr(model, one, None))]
    if methods:
        return f"{name} has no `predict`. Pass the method to explain: {listing(methods, 6)}."
    return (
        f"{name} has no `predict`, so it has no answer for a new row, and explanations need such "
        "answers. If it is fitted, fit a classifier to its labels, and explain that."
    )
