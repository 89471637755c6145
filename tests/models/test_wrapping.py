import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import (
    cluster,
    compose,
    ensemble,
    impute,
    linear_model,
    neighbors,
    pipeline,
    preprocessing,
    svm,
)
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from torch import nn

import xai_torch as xt
from tests.samples import loans, net

X = np.random.default_rng(0).normal(size=(120, 3))
LABELS = np.array(["a", "b", "c"])[(X[:, 0] > 0) * 1 + (X[:, 1] > 0.5)]


@pytest.mark.parametrize("y", [LABELS, LABELS == "a"], ids=["three", "two"])
@pytest.mark.parametrize(
    ("model", "output"),
    [
        (linear_model.LogisticRegression(), "logit"),
        (LinearDiscriminantAnalysis(), "logit"),
        (svm.SVC(), "logit"),
        (neighbors.KNeighborsClassifier(4), "probability"),
        (GridSearchCV(ensemble.RandomForestClassifier(3), {"max_depth": [2]}, cv=2), "probability"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_classifier_answers_as_it_does_itself(model, output, y):
    box = xt.wrap(model.fit(X, y), X)
    assert box.output == output
    np.testing.assert_array_equal(box.predict(X), model.predict(X))
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(box.predict_proba(X), model.predict_proba(X), atol=1e-12)


@pytest.mark.parametrize(
    "model",
    [
        FixedThresholdClassifier(linear_model.LogisticRegression(), threshold=0.1).fit(
            X, X[:, 0] > 0
        ),
        neighbors.KNeighborsRegressor().fit(X, X[:, :2]),
        ensemble.IsolationForest(n_estimators=5, random_state=0).fit(X),
        cluster.KMeans(3, random_state=0).fit(X),
    ],
    ids=lambda model: type(model).__name__,
)
def test_an_estimator_keeps_its_own_decisions(model):
    np.testing.assert_array_equal(xt.wrap(model, X).predict(X), model.predict(X))


def test_a_pipeline_takes_the_raw_frame_in_any_column_order():
    frame, y = loans()
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    steps = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(), ["housing"]), remainder=numbers
    )
    model = pipeline.make_pipeline(steps, linear_model.LogisticRegression()).fit(frame, y)
    box = xt.wrap(model, frame.assign(label=y).iloc[:, ::-1])
    assert not box.on_host
    assert box.schema.names == list(frame)
    np.testing.assert_allclose(box(box.schema.encode(frame))[:, 0], model.decision_function(frame))


@pytest.mark.parametrize(
    ("function", "output"),
    [
        (lambda x: x[:, 0], "value"),
        (lambda x: pd.Series(x[:, 0]), "value"),
        (lambda x: pd.DataFrame(x), "logit"),
        (lambda x: torch.from_numpy(x).softmax(1), "probability"),
    ],
)
def test_the_kind_of_output_is_read_from_the_outputs(function, output):
    box = xt.wrap(function, X)
    assert box.output == output
    np.testing.assert_allclose(
        box(box.schema.encode(X)), np.asarray(function(X)).reshape(len(X), -1)
    )


def test_one_logit_is_a_classifier_of_two_named_classes():
    box = xt.wrap(lambda x: x[:, 0], X, output="logit", classes=["no", "yes"])
    assert box.predict(X).tolist() == ["yes" if value > 0 else "no" for value in X[:, 0]]
    np.testing.assert_allclose(box.predict_proba(X)[:, 0], 1 / (1 + np.exp(X[:, 0])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_module_gets_its_own_dtype_and_passes_gradients(dtype):
    module = net(3, 2).to(dtype)
    box = xt.wrap(module, X)
    rows = box.schema.encode(X).requires_grad_()
    outputs = box(rows)
    outputs.sum().backward()
    assert module.training
    assert rows.grad.abs().sum() > 0
    torch.testing.assert_close(outputs, module.eval()(torch.from_numpy(X).to(dtype)).double())


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 1)

    def forward(self, ids, numbers):
        return {"score": self.table(ids)[:, 0] + numbers.sum(1)}


def test_several_inputs_and_a_record_as_output():
    module, ids, numbers = TwoInputs(), torch.tensor([1, 9, 4]), torch.randn(3, 2)
    expected = module(ids, numbers)["score"].detach()
    for table in ((ids, numbers), {"numbers": numbers, "ids": ids}):
        box = xt.wrap(module, table, select=lambda record: record["score"])
        np.testing.assert_allclose(box.predict(table), expected)
    assert box.schema.names == ["numbers_0", "numbers_1", "ids"]


def test_a_model_that_writes_into_its_input_harms_nothing():
    data = torch.from_numpy(X.copy())
    box = xt.wrap(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 1)).double(), data)
    rows = box.schema.encode(data)
    box(rows)
    np.testing.assert_array_equal(rows, X)
    np.testing.assert_array_equal(data, X)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: np.where(x[:, 0] > 1, np.nan, 0), "returned NaN for this row: x0=1"),
        (lambda x: np.random.default_rng().random(len(x)), "differently, by up to .* dropout"),
        (lambda x: x[:, 0] - x[:, 0].mean(), "differently"),
        (lambda x: x[:1], r"shape \[1, 3\] for 120 rows"),
        (lambda x: ["yes"] * len(x), "not an array of numbers"),
        (lambda x: x[:, 5], "failed on 120 rows of 3 features. IndexError"),
    ],
)
def test_a_misbehaving_model_is_named_as_the_cause(model, message):
    with pytest.raises(xt.ModelError, match=message):
        xt.wrap(model, X)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (linear_model.Ridge(), {}, "not fitted"),
        ("model.pt", {}, "not a str"),
        (lambda x: x, {"output": "probability"}, "Are they logits"),
        (lambda x: x, {"output": "odds"}, "Choose from"),
        (lambda x: x, {"classes": ["a", "b"]}, "3 different labels"),
        (lambda x: x[:, 0], {"classes": ["a", "b"]}, "needs a classifier"),
        (lambda x: x, {"categorical": ["colour"]}, "'colour', which is no column"),
        (lambda x: x, {"device": "quantum"}, "cannot be used"),
        (linear_model.Ridge().fit(X, X[:, 0]), {"output": "logit"}, "known to give output='value'"),
    ],
)
def test_a_bad_argument_is_refused(model, options, message):
    with pytest.raises(xt.InputError, match=message):
        xt.wrap(model, X, **options)
