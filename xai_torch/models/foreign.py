"""Models of libraries that have no estimator's methods, as functions of a table."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from xai_torch.data.frames import as_frame, is_named
from xai_torch.data.layouts import Table, map_tensors, tensor_parts
from xai_torch.errors import InputError
from xai_torch.models.outputs import may_be_probabilities

# Keras predicts 32 rows at a time, with a progress bar.
_KERAS_OPTIONS = {"verbose": 0, "batch_size": 1024}


class Foreign:
    """A function that runs on the host, with what its library tells of the model.

    Attributes:
        columns: The only ones that it reads of a frame, if it knows them by name.
        categorical: Those of them that it reads as categories.
        is_net: Whether its kernels may round otherwise in another batch.
        classes, role: As in `Outputs`, if it has the kind that `output_of` says.
    """

    columns: Sequence[str] = ()
    categorical: Sequence[str] = ()
    classes: Sequence[Any] | None = None
    role = ""
    is_net = False

    def __init__(self, model: Any, name: str) -> None:
        self.model, self.__name__ = model, name

    def output_of(self, raw: Tensor) -> str | None:
        """The kind of the outputs `[n, k]`; None to read it from them as for any function."""
        raise NotImplementedError


class Predictor(Foreign):
    """An object with a `predict` that gives numbers, such as a Keras model."""

    def __init__(self, model: Any, takes_tensors: bool = True) -> None:
        super().__init__(model, type(model).__name__)
        self._takes_tensors = takes_tensors
        self.is_net = _KERAS_OPTIONS.keys() <= _parameters(model.predict)
        self._options = _KERAS_OPTIONS if self.is_net else {}

    def __call__(self, table: Table) -> Any:
        return self.model.predict(
            table if self._takes_tensors else as_arrays(table), **self._options
        )

    def output_of(self, raw: Tensor) -> str | None:
        layers = getattr(self.model, "layers", None)
        last = layers[-1] if isinstance(layers, list) and layers else None
        if getattr(getattr(last, "activation", None), "__name__", "") == "sigmoid":
            return "multilabel"
        if getattr(getattr(self.model, "loss", None), "from_logits", False):
            return "logit" if raw.shape[1] == 1 else None
        # Whole numbers may be labels, and numbers between 0 and 1 probabilities.
        is_value = raw.is_floating_point() and not may_be_probabilities(raw)
        return "value" if is_value and raw.shape[1] == 1 else None


class StatsmodelsResults(Foreign):
    """What `fit` returns in statsmodels. Its `predict` gives the mean of the response."""

    def __init__(self, results: Any) -> None:
        if not hasattr(results, "params"):
            raise InputError(
                f"This {type(results).__name__} is not fitted. Pass what its `fit()` returns."
            )
        model = results.model
        super().__init__(results, type(model).__name__)
        kinds = {kind.__name__ for kind in type(model).__mro__}
        self._is_cox = "PHReg" in kinds
        self.role = "log hazard" if self._is_cox else ""
        self._formula = getattr(model, "formula", None)
        if self._formula is None:
            self.columns = _fitted_columns(model)
        elif isinstance(self._formula, str):
            terms = self._formula.partition("~")[2]
            frame = getattr(model.data, "frame", None)
            names = [] if frame is None else list(map(str, frame))
            self.columns = [name for name in names if _is_in(terms, r"(?<![\w.])", name)]
            self.categorical = [name for name in self.columns if _is_in(terms, r"\bC\(\s*", name)]
        is_binomial = type(getattr(model, "family", None)).__name__ == "Binomial"
        if "OrderedModel" in kinds:
            self.classes = list(model.labels)
        elif "MultinomialModel" in kinds:
            # After `remove_data`, only this has the classes.
            response = model.data.orig_endog
            self.classes = (
                _named(model._ynames_map.values()) if response is None else _levels(response)
            )
        elif "BinaryModel" in kinds or is_binomial:
            self.classes = _two_classes(model)

    def __call__(self, table: Table) -> Any:
        if isinstance(table, pd.Series):
            table = table.to_frame()
        if is_named(table):
            table = as_frame(table)
            if self._formula is None and self.columns:
                table = table.rename(columns=str)[list(self.columns)].astype(float)
        answer = self.model.predict(exog=as_arrays(table))
        return answer.predicted_values if self._is_cox else answer

    def output_of(self, raw: Tensor) -> str:
        return "probability" if self.classes and may_be_probabilities(raw) else "value"


def _fitted_columns(model: Any) -> list[str]:
    """Their names, unless statsmodels made them up for an array."""
    if model.data.orig_exog is not None:
        return list(map(str, getattr(model.data.orig_exog, "columns", ())))
    # The data has been removed. An ordered model lists its thresholds after its columns.
    names = list(map(str, model.data.xnames or ()))[: getattr(model, "k_vars", None)]
    return [] if all(re.fullmatch(r"const|x\d+", name) for name in names) else names


def _is_in(terms: str, before: str, name: str) -> bool:
    """Whether a formula has the variable, and not just a function of that name."""
    return re.search(rf"{before}{re.escape(name)}(?![\w(.])", terms) is not None


def _levels(response: Any) -> list[Any]:
    """The classes of a response, in order."""
    if np.ndim(response) == 1 or np.shape(response)[1] == 1:
        column = response if isinstance(response, pd.Series) else pd.Series(np.ravel(response))
        levels = pd.Categorical(column).categories.tolist()
        # A formula makes floats of all numbers.
        is_whole = all(isinstance(level, float) and level.is_integer() for level in levels)
        return list(map(int, levels) if is_whole else levels)
    return _named(getattr(response, "columns", range(np.shape(response)[1])))


def _named(columns: Iterable[Any]) -> list[Any]:
    """A formula makes columns such as `y[no]` and `y[yes]` of text and flags."""
    names = list(columns)
    found = [re.fullmatch(r".*?\[(.*)\]", str(name)) for name in names]
    levels = [match[1] for match in found if match]
    if len(levels) < len(names):
        return names
    return [False, True] if levels == ["False", "True"] else levels


def _two_classes(model: Any) -> list[Any] | None:
    """The second is the one whose probability is predicted. None if the response is a share."""
    if model.endog is not None and not np.isin(model.endog, (0, 1)).all():
        return None
    # Of two columns, statsmodels takes the first for the successes.
    names = model.endog_names
    return _named(names)[::-1] if isinstance(names, list) and len(names) == 2 else [0, 1]


def as_arrays(table: Table) -> Any:
    """Any tensors as NumPy arrays."""
    if isinstance(table, np.ndarray) or tensor_parts(table) is None:
        return table
    return map_tensors(lambda part: part.detach().cpu().numpy(), table)  # type: ignore[arg-type, return-value]


def _parameters(function: Callable[..., Any]) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        # Compiled code may not show its signature.
        return set()
