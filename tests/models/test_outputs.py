"""Several outputs may be classes, labels or targets.

No method gives a probability that rests on a guess.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import xai_torch as xt
from tests.explainers import METHODS, assert_same

X = torch.randn(150, 3, generator=torch.Generator().manual_seed(0))
LABELS = (X + torch.randn(150, 3, generator=torch.Generator().manual_seed(1)) / 2 > 0).long()
NAMES = ["fever", "cough", "rash"]
LOCAL = ["shapley", "reasons"]


def logits():
    layer = nn.Linear(3, 3)
    layer.weight.data = 3 * torch.eye(3) + 0.5
    return layer.requires_grad_(False)


def sigmoids():
    return nn.Sequential(logits(), nn.Sigmoid())


class SigmoidInForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = logits()

    def forward(self, rows):
        return self.layer(rows).sigmoid()


class Configured(nn.Module):
    def __init__(self, problem):
        super().__init__()
        self.layer, self.config = logits(), SimpleNamespace(problem_type=problem)

    def forward(self, rows):
        return {"logits": self.layer(rows)}


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (sigmoids, "multilabel"),
        (SigmoidInForward, "multilabel"),
        (lambda: torch.special.expit, "multilabel"),
        (lambda: nn.Sequential(logits(), nn.Softmax(1)), "probability"),
        (lambda: nn.Sequential(logits(), nn.LogSoftmax(1)), "logit"),
        (lambda: Configured("multi_label_classification"), "multilabel_logit"),
        (lambda: Configured("single_label_classification"), "logit"),
    ],
)
def test_a_model_that_shows_its_kind_needs_no_output(make, kind):
    model = make()
    raw = model(X)["logits"] if isinstance(model, Configured) else model(X)
    expected = {"logit": raw.softmax(1), "multilabel_logit": raw.sigmoid()}.get(kind, raw)
    box = xt.wrap(model, X)
    assert box.output == kind
    np.testing.assert_allclose(box.predict_proba(X), expected, atol=1e-6)


def inner_sigmoid():
    """Its outputs stay between 0 and 1, but they are no sigmoid's."""
    return lambda rows: rows.sigmoid().square()


UNSETTLED = {"logits": logits, "shares": inner_sigmoid}
NEEDS_PROBABILITIES = {
    "box": lambda model: xt.wrap(model, X).predict_proba(X),
    "explain": lambda model: xt.explain(model, X, methods=["shapley"]),
    "shapley": lambda model: xt.LogicSHAP(model, X, scale="probability"),
    "anova": lambda model: xt.MetaANOVA(model, X, scale="probability"),
    "calibrated": lambda model: xt.CalibratedExplainer(model, X, LABELS),
    "fast": lambda model: xt.FastCalibratedExplainer(model, X, LABELS),
}


@pytest.mark.parametrize("make", UNSETTLED.values(), ids=UNSETTLED)
@pytest.mark.parametrize("call", NEEDS_PROBABILITIES.values(), ids=NEEDS_PROBABILITIES)
def test_output_is_asked_for_where_nothing_settles_a_probability(call, make):
    with pytest.raises(xt.InputError, match="output='multilabel'"):
        call(make())


def test_a_field_called_logits_does_not_say_whose_they_are():
    layer = logits()
    with pytest.raises(xt.InputError, match="output='multilabel_logit'"):
        xt.wrap(lambda rows: {"logits": layer(rows)}, X).predict_proba(X)


@pytest.mark.parametrize("make", UNSETTLED.values(), ids=UNSETTLED)
def test_raw_values_need_no_output_also_from_a_bundle(make, tmp_path):
    model = make()
    explainer = xt.LogicSHAP(model, X, target=2)
    for same in (explainer, xt.load(xt.save(explainer, tmp_path), model)):
        np.testing.assert_allclose(same.explain(X[:3]).predictions, model(X[:3])[:, 2], atol=1e-6)


@pytest.mark.parametrize(
    "settling",
    [{"classes": NAMES}, {"calibration": (X, X.argmax(1))}, {"output": "logit"}],
    ids=str,
)
def test_class_names_or_one_class_a_row_settle_logits(settling):
    model = logits()
    report = xt.explain(model, X, rows=X[:2], methods=["shapley"], **settling)
    np.testing.assert_allclose(
        report.shapley.predictions, model(X[:2]).softmax(1).amax(1), atol=1e-6
    )


def test_probabilities_that_do_not_sum_to_one_are_no_classes():
    with pytest.raises(xt.InputError, match="output='multilabel'"):
        xt.wrap(sigmoids(), X, output="probability")


KINDS = [(sigmoids, "multilabel", "probability"), (logits, "multilabel_logit", "logit")]


@pytest.mark.parametrize(("make", "kind", "single"), KINDS)
def test_every_method_explains_a_label_as_it_does_that_column_alone(method, make, kind, single):
    model = make()
    result = method.build(
        xt.wrap(model, X, output=kind, classes=NAMES), X, LABELS, target="cough"
    ).explain(X[:3])
    alone = xt.wrap(
        lambda rows: model(rows)[:, 1], X, output=single, classes=["not cough", "cough"]
    )
    names = np.where(LABELS[:, 1] == 1, "cough", "not cough")
    assert_same(result, method.build(alone, X, names, target="cough").explain(X[:3]))


@pytest.mark.parametrize(("make", "kind", "single"), KINDS)
@pytest.mark.parametrize("target", [None, 1])
def test_a_report_gives_a_label_s_own_probability(make, kind, single, target):
    model = make()
    methods = ["screening", "calibration", *LOCAL]
    report = xt.explain(
        model, X, rows=X[:3], calibration=(X, LABELS), output=kind, target=target, methods=methods
    )
    expected = model(X[:3])[:, target or 0]
    expected = expected.sigmoid() if single == "logit" else expected
    np.testing.assert_allclose(report.shapley.predictions, expected, atol=1e-6)
    assert report.reasons.predicted_class.tolist() == [
        (target or 0) if probability > 0.5 else f"not {target or 0}" for probability in expected
    ]
    assert report.screening.candidates[report.screening.scores.argmax()] == (f"x{target or 0}",)


@pytest.mark.parametrize(("make", "kind", "single"), KINDS)
@pytest.mark.parametrize("target", [None, "rash"])
def test_a_multi_label_explainer_comes_back_from_its_bundle(make, kind, single, target, tmp_path):
    model = make()
    box = xt.wrap(model, X, output=kind, classes=NAMES)
    explainers = [
        xt.LogicSHAP(box, X, target=target, scale="probability"),
        xt.PAXp(box, X, delta=0.9, target=target),
        xt.CalibratedExplainer(box, X, LABELS, target=target),
        xt.MetaANOVA(box, X, samples=50, target=target).fit(steps=3, batch_size=16),
    ]
    for i, explainer in enumerate(explainers):
        loaded = xt.load(xt.save(explainer, tmp_path / str(i)), model)
        assert_same(loaded.explain(X[:2]), explainer.explain(X[:2]))


def test_every_method_explains_a_regressor_s_target_as_it_does_that_column_alone(method):
    model, y = logits(), 3 * X + LABELS
    result = method.build(model, X, y, output="value", target=2).explain(X[:3])
    expected = method.build(lambda rows: model(rows)[:, 2], X, y[:, 2], output="value").explain(
        X[:3]
    )
    # A sample of the background may be stratified in another way.
    error = 0 if method is not METHODS["default shapley"] else 3 * (result.stderr + expected.stderr)
    assert (
        (getattr(result, method.credit).double() - getattr(expected, method.credit).double()).abs()
        <= error + 1e-6
    ).all()
    np.testing.assert_allclose(result.predicted_class, expected.predicted_class)


@pytest.mark.parametrize(
    "labels", [LABELS[:, 1], LABELS[:, 1:2].bool(), np.where(LABELS[:, 1], "yes", "no")]
)
def test_labels_of_two_values_do_not_settle_three_outputs(labels):
    with pytest.raises(xt.InputError, match="output='multilabel_logit'"):
        xt.explain(logits(), X, calibration=(X, labels), target=1, methods=["shapley"])
    with pytest.raises(xt.InputError, match="output='multilabel_logit'"):
        xt.CalibratedExplainer(logits(), X, labels, target=1)


def test_two_outputs_are_classes_unless_the_labels_follow_one_alone():
    def two(rows):
        return 3 * rows[:, :2]

    with pytest.raises(xt.InputError, match="output='multilabel_logit'"):
        xt.CalibratedExplainer(two, X, LABELS[:, 1], target=1)
    classes = torch.bernoulli(
        two(X).softmax(1)[:, 1], generator=torch.Generator().manual_seed(2)
    ).long()
    report = xt.explain(two, X, rows=X[:2], calibration=(X, classes), methods=["shapley"])
    np.testing.assert_allclose(report.shapley.predictions, two(X[:2]).softmax(1)[:, 1], atol=1e-6)
