"""An explainer that has been used can be shared among threads, pickled and copied."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import discriminant_analysis, ensemble, linear_model, tree
from torch import nn

import xai_torch as xt
from tests.explainers import METHODS, assert_same
from tests.samples import loans, net, on_raw_frame
from tests.text.models import Planted, sentences, word_pieces

X = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
FRAME, RISK = loans(120)
FRAME = FRAME.drop(columns="married")


def saved_by_torch(thing):
    torch.save(thing, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def copies(thing):
    return [pickle.loads(pickle.dumps(thing)), copy.deepcopy(thing), saved_by_torch(thing)]


def score(table):
    return torch.column_stack([table[:, 0] * table[:, 1], table[:, 2]])


def concept_model():
    return xt.ConceptBottleneck(nn.Linear(4, 3), nn.Linear(3, 2), list("abc"))


def pipeline(head):
    return on_raw_frame(head, FRAME, RISK), FRAME, RISK


MODELS = {
    "tree": lambda: pipeline(tree.DecisionTreeClassifier(max_depth=3, random_state=0)),
    "booster": lambda: pipeline(ensemble.HistGradientBoostingClassifier(max_iter=4)),
    "linear": lambda: pipeline(linear_model.LogisticRegression()),
    "host": lambda: (
        discriminant_analysis.QuadraticDiscriminantAnalysis().fit(X.numpy(), Y),
        X.numpy(),
        Y,
    ),
    "module": lambda: (xt.wrap(net(4, 2), X, output="logit"), X, Y),
    "function": lambda: (xt.wrap(score, X, output="logit"), X, Y),
    "concepts": lambda: (xt.wrap(concept_model(), X, output="logit"), X, Y),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("name", ["reasons", "shapley", "calibrated", "fast"])
def test_a_used_explainer_and_its_result_can_be_copied(name, make):
    model, data, y = make()
    explainer = METHODS[name].build(model, data, y)
    result = explainer.explain(data[:1])
    if name == "reasons":
        explainer.summary(explainer.widen(result), draws=50)
    if name == "calibrated":
        explainer.alternatives(data[:1])
    for twin in copies(explainer):
        assert_same(twin.explain(data[:1]), result)
    assert all(str(twin) == str(result) for twin in copies(result))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"budget": 16, "background": 4},
        {"rules": "x0 > 2 -> x1 > 0"},
        {"rules": "known(x0) -> known(x1)"},
        *({"value": value} for value in ("gaussian", "copula", "knn", "kernel")),
    ],
    ids=str,
)
def test_every_shapley_game_can_be_copied(options):
    explainer = xt.LogicSHAP(net(4, 1), X, **options)
    result = explainer.explain(X[:1])
    for twin in copies(explainer):
        assert_same(twin.explain(X[:1]), result)


@pytest.mark.parametrize("name", ["tree", "booster", "linear"])
def test_an_explainer_that_has_proved_reasons_can_be_copied(name):
    model, data, _ = MODELS[name]()
    paxp = xt.PAXp(model, data, delta=1, rules="age < 20 -> debt < 0.99")
    reasons, listed = paxp.explain(data[:2]), paxp.enumerate(data[:1])
    for twin in copies(paxp):
        assert_same(twin.explain(data[:2]), reasons)
        assert str(twin.enumerate(data[:1])) == str(listed)


def test_a_screening_its_surrogate_and_a_report_can_be_copied():
    model, data, _ = MODELS["linear"]()
    anova = xt.MetaANOVA(model, data, samples=50)
    screening, nim = anova.screen(), anova.fit(steps=3, batch_size=16)
    result = nim.explain(data[:2])
    report = xt.explain(
        model, data, rows=data[:1], calibration=(data, RISK), methods=["shapley", "reasons"]
    )
    for anova_twin, nim_twin, report_twin in copies((anova, nim, report)):
        assert anova_twin.score([("age",)]).equal(anova.score([("age",)]))
        assert anova_twin.screen().terms == screening.terms
        assert_same(nim_twin.explain(data[:2]), result)
        assert str(report_twin[0]) == str(report[0])


def test_a_used_explainer_of_a_corpus_can_be_copied():
    anova = xt.WordANOVA(Planted(), word_pieces(), sentences(60), min_count=3)
    frame = anova.screen().to_frame()
    for twin in copies(anova):
        pd.testing.assert_frame_equal(twin.screen().to_frame(), frame)
        assert twin.fit().fidelity == anova.fit().fidelity


def test_a_copy_follows_its_own_model_and_no_other():
    data = pd.DataFrame(X.numpy(), columns=list("abcd"))
    model = linear_model.LinearRegression().fit(data, data["a"])
    explainer = xt.LogicSHAP(model, data)
    for model_twin, twin in copies((model, explainer)):
        model_twin.fit(data, data["b"])
        np.testing.assert_allclose(twin.explain(data[:2]).predictions, data["b"][:2], atol=1e-5)
    np.testing.assert_allclose(explainer.explain(data[:2]).predictions, data["a"][:2], atol=1e-5)


def test_a_module_that_holds_its_explainer_can_be_copied():
    module = net(4, 2)
    module.explainer = xt.CalibratedExplainer(module, X, Y, output="logit")
    for twin in copies(module):
        assert_same(twin.explainer.explain(X[:1]), module.explainer.explain(X[:1]))


class Turnstile(nn.Module):
    """Once it is shut, it holds the first call halfway through the net until that is released."""

    def __init__(self):
        super().__init__()
        # A plain attribute that is set would be a change of the model.
        self.shut, self.entered, self.released = (threading.Event() for _ in range(3))

    def forward(self, rows):
        if self.shut.is_set():
            self.shut.clear()
            self.entered.set()
            assert self.released.wait(30)
        return rows


@pytest.mark.parametrize("name", ["reasons", "shapley", "sampled shapley", "calibrated", "fast"])
@pytest.mark.parametrize("is_encoder", [False, True], ids=["module", "encoder"])
def test_a_thread_that_leaves_first_does_not_put_another_in_train_mode(name, is_encoder):
    early, late = Turnstile(), Turnstile()
    module = nn.Sequential(late, early, net(4, 2))
    module[2][3].eval()
    flags, statistics = (
        [part.training for part in module.modules()],
        copy.deepcopy(module.state_dict()),
    )
    model = xt.ConceptBottleneck(module, nn.Linear(2, 2), ["a", "b"]) if is_encoder else module
    explainer = METHODS[name].build(model, X, Y, output="logit")
    expected = explainer.explain(X[:2])
    with ThreadPoolExecutor(2) as pool:
        # The first thread enters, then the second, and the first leaves while the second is before
        # the BatchNorm.
        jobs = []
        for turnstile in (early, late):
            turnstile.shut.set()
            jobs.append(pool.submit(explainer.explain, X[:2]))
            assert turnstile.entered.wait(30)
        for turnstile, job in zip((early, late), jobs, strict=True):
            turnstile.released.set()
            assert_same(job.result(), expected)
    assert [part.training for part in module.modules()] == flags
    torch.testing.assert_close(module.state_dict(), statistics, rtol=0, atol=0)


def test_threads_get_the_gradients_that_one_thread_does():
    module = net(4, 1)
    explainer, statistics = (
        xt.LogicSHAP(module, X, background=4),
        copy.deepcopy(module.state_dict()),
    )

    def gradient(i):
        values = explainer.explain(X[i : i + 1], differentiable=True).values
        return torch.autograd.grad(values.square().sum(), module[0].weight)[0]

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(
            list(pool.map(gradient, range(24))), list(map(gradient, range(24)))
        )
    assert all(part.training for part in module.modules())
    torch.testing.assert_close(module.state_dict(), statistics, rtol=0, atol=0)


@pytest.mark.parametrize(
    "around", [lambda module: lambda rows: module(rows), lambda module: module.forward]
)
def test_a_refused_function_leaves_its_module_s_statistics_alone(around):
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Flatten())
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(xt.ModelError, match="train mode"):
        xt.wrap(around(module), X)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training
