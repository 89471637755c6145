"""ONNX Runtime's sessions, fed from any table. The library itself is never imported here."""

import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.frames import as_frame, is_named, labels_of
from xai_torch.data.layouts import Table
from xai_torch.errors import InputError, listing
from xai_torch.models.foreign import Foreign, as_arrays

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
_LABEL_OUTPUTS = ("label", "output_label")


class Session(Foreign):
    """Gives the model's one output, or a dict of several.

    Args:
        data: A frame's columns are matched to the inputs by name, if there is one for each.
    """

    is_net = True

    def __init__(self, session: Any, data: Table) -> None:
        super().__init__(session, "ONNX model")
        self._inputs = {one.name: (one.type, one.shape) for one in session.get_inputs()}
        self.output_names = [one.name for one in session.get_outputs()]
        sizes = (shape[0] for _, shape in self._inputs.values() if shape)
        self._fixed_batch = next((size for size in sizes if isinstance(size, int) and size), None)
        if is_named(data) and not isinstance(data, pd.Series):
            self.columns = self._matched([str(label) for label in labels_of(data)])

    def __call__(self, table: Table) -> Any:
        outputs = self.run(table)
        return outputs if len(outputs) > 1 else outputs[self.output_names[0]]

    def __deepcopy__(self, memo: Any) -> Self:
        # A session cannot be copied, and never changes.
        return self

    def output_of(self, raw: Tensor) -> str | None:
        # The converters of scikit-learn and the boosters give this name to a regressor's output.
        return "value" if self.output_names == ["variable"] else None

    def run(self, table: Table) -> dict[str, Any]:
        """Each output by its name, with the rows on its first axis."""
        parts = zip(self._inputs, self._parts(table), strict=True)
        feed = {name: self._as_input(name, part) for name, part in parts}
        count = len(next(iter(feed.values())))
        size = self._fixed_batch or count
        if size == count:
            answers = list(map(_by_row, self.model.run(None, feed)))
            return dict(zip(self.output_names, answers, strict=True))
        # The last batch is filled up with the last row.
        batches = np.arange(-(-count // size) * size).clip(max=count - 1).reshape(-1, size)
        runs = [
            self.model.run(None, {name: part[batch] for name, part in feed.items()})
            for batch in batches
        ]
        outputs = zip(self.output_names, zip(*runs, strict=True), strict=True)
        return {name: _joined(list(map(_by_row, pieces)))[:count] for name, pieces in outputs}

    def _matched(self, labels: list[str]) -> list[str]:
        """The column of each input; none if the inputs take the columns in their order."""
        # skl2onnx makes an identifier of each name.
        known = {re.sub(r"^(?=\d)|[^\w+]", "_", label): label for label in labels}
        known |= {label: label for label in labels}
        widths = [_width(shape) for _, shape in self._inputs.values()]
        absent = [repr(name) for name in self._inputs if name not in known]
        if not absent and set(widths) <= {1, None}:
            return [known[name] for name in self._inputs]
        if absent and len(widths) > 1 and set(widths) == {1}:
            raise InputError(
                f"The ONNX model has inputs that the table has no column for: {listing(absent)}."
            )
        return []

    def _parts(self, table: Table) -> list[NDArray[Any]]:
        """What each input gets of a table."""
        table, names = as_arrays(table), list(self._inputs)
        if isinstance(table, Mapping) and set(names) <= table.keys():
            return [table[name] for name in names]
        if isinstance(table, Mapping | tuple):
            if len(table) != len(names):
                raise InputError(
                    f"The ONNX model has the inputs {listing(map(repr, names))}, and the table "
                    f"has {len(table)} tensors. Pass a dict with those keys."
                )
            return list(table.values() if isinstance(table, Mapping) else table)
        if isinstance(table, pd.Series | list) and np.ndim(table) == 1:
            table = np.asarray(table, object)[:, None]
        if is_named(table):
            frame = as_frame(table).rename(columns=str)
            if self.columns:
                return [frame[[name]].to_numpy() for name in self.columns]
            table = frame.to_numpy()
        table = table.toarray() if hasattr(table, "toarray") else np.asarray(table)
        if len(names) == 1:
            return [table]
        widths = [_width(shape) or 0 for _, shape in self._inputs.values()]
        if sum(widths) != table.shape[1]:
            raise InputError(
                f"The ONNX model's inputs {listing(map(repr, names))} do not add up to the table's "
                f"{table.shape[1]} columns. Pass a dict with a tensor for each."
            )
        return np.split(table, np.cumsum(widths)[:-1], 1)

    def _as_input(self, name: str, cells: NDArray[Any]) -> NDArray[Any]:
        kind, shape = self._inputs[name]
        element = kind.removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype(_DTYPES.get(element, element))
        if cells.dtype.kind == "O" and dtype.kind != "O":
            cells = np.where(pd.isna(cells), np.nan, cells)
        with np.errstate(invalid="ignore"):
            cast = cells.astype(dtype, order="C")
        if dtype.kind in "iub" and (cast != cells).any():
            raise ValueError(f"The input {name!r} takes no fraction and no missing value.")
        if cast.ndim == len(shape) or not shape:
            return cast
        return cast.reshape(len(cast), *(one if isinstance(one, int) else -1 for one in shape[1:]))


class OnnxEstimator:
    """A session that gives a label, with an estimator's methods."""

    def __init__(self, session: Session) -> None:
        self.session = session
        if session.columns:
            self.feature_names_in_ = list(session.columns)

    def predict(self, table: Table) -> Any:
        outputs = self.session.run(table)
        return next(outputs[name] for name in _LABEL_OUTPUTS if name in outputs)


class OnnxOutlierDetector(OnnxEstimator):
    _estimator_type = "outlier_detector"

    def decision_function(self, table: Table) -> Any:
        return self.session.run(table)["scores"]


class OnnxClassifier(OnnxEstimator):
    """Its classes are found by trial."""

    def margin(self, table: Table, is_first: bool) -> Any:
        """One of its two scores."""
        return np.asarray(self.predict_proba(table))[:, 0 if is_first else 1]

    def predict_proba(self, table: Table) -> Any:
        """Its scores, which need not be probabilities."""
        outputs = self.session.run(table)
        names = [name for name in outputs if name not in (*_LABEL_OUTPUTS, "class_labels")]
        names = [name for name in names if "prob" in name] or names
        # There may be an output for each class.
        scores = [outputs[name] for name in names]
        if len(scores) > 1:
            return np.column_stack(scores)
        # With several labels a row, there is a table for each.
        return list(scores[0]) if getattr(scores[0], "ndim", 0) == 3 else scores[0]


def is_session(model: Any) -> bool:
    homes = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return "onnxruntime" in homes and hasattr(model, "get_inputs")


def onnx_model(session: Any, data: Table, is_function: bool) -> Session | OnnxEstimator:
    """`is_function` leaves it to the user to pick one of the outputs."""
    function = Session(session, data)
    names = function.output_names
    has_label = len(names) > 1 and any(name in _LABEL_OUTPUTS for name in names)
    if is_function or not has_label:
        return function
    # skl2onnx calls a classifier's scores probabilities, and gives a clustering one a cluster.
    widths = {one.name: _width(one.shape) for one in session.get_outputs()}
    return OnnxOutlierDetector(function) if widths.get("scores") == 1 else OnnxClassifier(function)


def _width(shape: list[Any]) -> int | None:
    """The numbers in one row of an input, if that is fixed."""
    is_fixed = all(isinstance(size, int) for size in shape[1:])
    return int(np.prod(shape[1:])) if is_fixed else None


def _by_row(output: Any) -> Any:
    """ZipMap gives a dict for each row, from each class to a float32."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        scores = np.array([list(row.values()) for row in output], np.float32)
        return pd.DataFrame(scores, columns=list(output[0]))
    return output


def _joined(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], pd.DataFrame):
        return pd.concat(pieces, ignore_index=True)
    return np.concatenate(list(map(np.atleast_1d, pieces)))
