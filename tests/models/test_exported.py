"""Models that come as TorchScript, as an `ExportedProgram` or as an ONNX Runtime session."""

import copy
import io

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn import cluster, compose, ensemble, linear_model, pipeline, preprocessing, svm
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

import xai_torch as xt

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
ROWS = torch.randn(70, 3, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([0, 4, 9, 4, 0, 9, 9] * 10)
X = pd.DataFrame(ROWS.double().numpy(), columns=["a", "b b", "3c"])
THREE = np.digitize(X.a + X["b b"], [-0.6, 0.6])
NAMES = np.array(["low", "mid", "top"])


def net():
    layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 1)
    return nn.Sequential(*layers).eval()


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def torch_session(module, example, is_dynamic=True):
    file, names = io.BytesIO(), [f"input{i}" for i in range(len(example))]
    axes = {name: {0: "n"} for name in names} if is_dynamic else None
    torch.onnx.export(module, example, file, input_names=names, dynamic_axes=axes, dynamo=False)
    return session_of(file.getvalue())


def exported(module, example, **limits):
    rows = torch.export.Dim("n", **limits)
    return torch.export.export(module, example, dynamic_shapes=[{0: rows}] * len(example))


def traced_function(module, example):
    module = copy.deepcopy(module).requires_grad_(False)
    return torch.jit.trace(lambda *inputs: module(*inputs), example)


FORMS = {
    "scripted in train mode": lambda module, _: torch.jit.script(copy.deepcopy(module).train()),
    "traced": torch.jit.trace,
    "loaded": lambda module, _: reloaded(torch.jit.script(module)),
    "frozen": lambda module, _: torch.jit.freeze(torch.jit.script(module)),
    "frozen and loaded": lambda *given: reloaded(torch.jit.freeze(torch.jit.trace(*given))),
    "optimised": lambda module, _: torch.jit.optimize_for_inference(torch.jit.script(module)),
    "traced function": traced_function,
    "scripted method": lambda module, _: torch.jit.script(module).forward,
    "exported": exported,
    "exported for few rows": lambda *given: exported(*given, min=3, max=16),
    "exported for one size": torch.export.export,
    "ONNX": torch_session,
    "ONNX for one size": lambda *given: torch_session(*given, is_dynamic=False),
}
QUICK = ("frozen", "ONNX for one size")
EACH_FORM = pytest.mark.parametrize(
    "form", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in FORMS]
)


def assert_same_values(model, module, data, first):
    ours, theirs = (xt.LogicSHAP(one, data, background=4).explain(first) for one in (model, module))
    np.testing.assert_allclose(ours.values, theirs.values, atol=1e-5)


@EACH_FORM
def test_each_form_is_explained_as_the_module_that_it_came_from(form, tmp_path):
    module = net()
    model = FORMS[form](module, (ROWS[:4],))
    for data in (ROWS, ROWS.double(), X, X.to_numpy()):
        assert_same_values(model, module, data, data[:1])
    explainer = xt.LogicSHAP(model, X, background=4)
    xt.save(explainer, tmp_path / "bundle")
    loaded = xt.load(tmp_path / "bundle", model=model)
    torch.testing.assert_close(loaded.explain(X[:2]).values, explainer.explain(X[:2]).values)
    if "ONNX" in form:
        with pytest.raises(xt.InputError, match="host"):
            xt.IntegratedGradients(model, ROWS).explain(ROWS[:1])
    elif form != "optimised":
        ours, theirs = (xt.IntegratedGradients(one, X).explain(X[:1]) for one in (model, module))
        np.testing.assert_allclose(ours.values, theirs.values, atol=1e-4)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.weights = nn.Embedding(10, 1), nn.Linear(3, 1)

    def forward(self, ids, numbers):
        return self.table(ids) * self.weights(numbers)


class Coded(TwoInputs):
    def forward(self, x):
        return self.table(x[:, 0].long()) * self.weights(x[:, 1:])


@EACH_FORM
def test_each_form_takes_ids_and_several_inputs(form):
    module = TwoInputs().eval()
    model = FORMS[form](module, (IDS[:4], ROWS[:4]))
    assert_same_values(model, module, (IDS, ROWS), (IDS[:2], ROWS[:2]))
    if "ONNX" not in form:
        table = torch.column_stack([IDS, ROWS])
        box = xt.wrap(FORMS[form](Coded().eval(), (table[:4],)), table)
        assert [feature.seen_only for feature in box.schema.features] == [True] + [False] * 3


def test_a_script_function_keeps_the_digits_of_its_table():
    @torch.jit.script
    def product(x):
        return x[:, 0] * x[:, 1]

    np.testing.assert_array_equal(xt.wrap(product, X).predict(X), X.a * X["b b"])


def test_a_layer_of_torchscript_is_refused_with_the_cause():
    with pytest.raises(xt.InputError, match="scripted"):
        xt.wrap(torch.jit.script(net()), ROWS, layer="2")


def test_an_onnx_model_of_images_takes_arrays():
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 3), nn.Softmax(1)).eval()
    images = torch.rand(9, 1, 4, 4)
    box = xt.wrap(torch_session(module, (images[:1],), is_dynamic=False), images.numpy())
    np.testing.assert_allclose(box.predict_proba(images), module(images).detach(), atol=1e-6)


def converted(model, table, **options):
    return session_of(to_onnx(model, table[:1], options=options or None).SerializeToString())


@pytest.mark.parametrize("zipmap", [True, False, pytest.param("columns", marks=pytest.mark.long)])
@pytest.mark.parametrize("y", [NAMES[THREE], (THREE > 0) * 7], ids=["words", "numbers"])
def test_an_onnx_pipeline_takes_a_frame_with_text_by_name(zipmap, y):
    frame = X.astype(np.float32).assign(town=np.array(list("uvw"))[IDS % 3], rooms=IDS.numpy())
    steps = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(), ["town"]),
        (preprocessing.OneHotEncoder(), ["rooms"]),
        (preprocessing.StandardScaler(), ["a"]),
    )
    model = pipeline.make_pipeline(steps, linear_model.LogisticRegression()).fit(frame, y)
    session = converted(model, frame.astype({"town": object}), zipmap=zipmap)
    table = frame.assign(label=y).iloc[:, ::-1]
    box = xt.wrap(session, table)
    assert "label" not in box.schema.names
    np.testing.assert_array_equal(box.predict(table), model.predict(frame))
    np.testing.assert_allclose(box.predict_proba(table), model.predict_proba(frame), atol=1e-5)
    with pytest.raises(xt.InputError, match="no column for: 'town'"):
        xt.wrap(session, table.drop(columns="town"))


def test_an_onnx_model_of_raw_text_takes_a_series():
    texts = pd.Series(["late and rude", "kind", "late", "fine and kind"] * 5, name="text")
    steps = CountVectorizer(), linear_model.LogisticRegression()
    model = pipeline.make_pipeline(*steps).fit(texts, texts.str.contains("late") * 1)
    inputs, options = [("input", StringTensorType([None]))], {CountVectorizer: {"locale": "C"}}
    session = session_of(to_onnx(model, initial_types=inputs, options=options).SerializeToString())
    box = xt.wrap(session, texts)
    np.testing.assert_allclose(box.predict_proba(texts), model.predict_proba(texts), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "y", "output"),
    [
        (ensemble.RandomForestRegressor(3, random_state=0), X.a, "value"),
        (linear_model.Ridge(), X.iloc[:, :2], "value"),
        (svm.LinearSVC(), NAMES[THREE], "logit"),
        (cluster.KMeans(3, n_init=1, random_state=0), None, "probability"),
        (svm.OneClassSVM(), None, "logit"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_onnx_estimator_answers_as_the_original(model, y, output, tmp_path):
    array = ROWS.numpy()
    session = converted(model.fit(array, y), array)
    for table in (array, X):
        box = xt.wrap(session, table)
        assert box.output == output
        box.outputs.require_known_kind()
        if output == "value":
            np.testing.assert_allclose(box.predict(table), model.predict(array), atol=1e-5)
        else:
            # On the border, float32 may decide otherwise.
            assert np.mean(box.predict(table) == model.predict(array)) > 0.95
    explainer = xt.LogicSHAP(session, X, background=4)
    xt.save(explainer, tmp_path / "bundle")
    loaded = xt.load(tmp_path / "bundle", model=session)
    assert str(loaded.explain(X[:1])) == str(explainer.explain(X[:1]))


@pytest.mark.parametrize(
    ("model", "y", "options", "quantity"),
    [
        (svm.SVC(), (THREE > 0) * 1, {}, "the margin of 1"),
        (svm.SVC(), NAMES[(THREE > 0) * 1], {"zipmap": False}, "the margin of mid"),
        (svm.LinearSVC(), (THREE > 0) * 1, {}, "the margin of 1"),
        (svm.OneClassSVM(), None, {}, "the anomaly score (higher means inlier)"),
        (
            ensemble.IsolationForest(n_estimators=1, max_samples=8, random_state=0),
            None,
            {},
            "the anomaly score (higher means inlier)",
        ),
    ],
)
def test_an_onnx_score_has_the_sign_and_the_name_of_the_original(
    model, y, options, quantity, tmp_path
):
    array = ROWS.numpy()
    opsets = {"": 17, "ai.onnx.ml": 3}
    graph = to_onnx(model.fit(array, y), array[:1], options=options or None, target_opset=opsets)
    session = session_of(graph.SerializeToString())
    explainer = xt.LogicSHAP(session, array, background=4)
    result = explainer.explain(array[:3])
    np.testing.assert_allclose(result.predictions, model.decision_function(array[:3]), atol=1e-5)
    assert quantity in str(result)
    xt.save(explainer, tmp_path / "bundle")
    assert str(xt.load(tmp_path / "bundle", model=session).explain(array[:3])) == str(result)
