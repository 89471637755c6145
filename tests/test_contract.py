"""The rules that every explainer keeps. `--device` runs them on CUDA or on the stand-in."""

import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import xai_torch as xt
from tests.explainers import METHODS, Method, assert_same, tensors_of
from tests.samples import loans, net, on_raw_frame

pytestmark = pytest.mark.filterwarnings("ignore:For plain regression")

X = np.random.default_rng(0).normal(size=(120, 5))
Y = np.digitize(X[:, 0] + X[:, 1] * X[:, 2], [-0.5, 0.5])


@pytest.fixture(params=["net", "regression net", "tree", "booster", "pipeline", "function"])
def job(request, device):
    """A box, its data and its labels."""
    frame, labels = loans(120)
    frame["housing"] = frame["housing"].astype("category")
    model, data, y, options = {
        "net": lambda: (net(5, 3), X, Y, {}),
        "regression net": lambda: (net(5, 1), X, X[:, 0], {"output": "value"}),
        "tree": lambda: (DecisionTreeClassifier(max_depth=4, random_state=0).fit(X, Y), X, Y, {}),
        "booster": lambda: (
            HistGradientBoostingClassifier(max_iter=5).fit(frame, labels),
            frame,
            labels,
            {},
        ),
        "pipeline": lambda: (on_raw_frame(LogisticRegression(), frame, labels), frame, labels, {}),
        "function": lambda: (lambda x: x[:, 0] + x[:, 1] * x[:, 2], X, Y > 0, {"output": "logit"}),
    }[request.param]()
    return xt.wrap(model, data, device=device, **options), data, y


@pytest.mark.long_on_stand_in
def test_a_result_has_the_shared_shape_and_says_what_it_is(method, job, device):
    box, data, y = job
    result = method.build(box, data, y).explain(data[:3])
    assert (len(result), result.feature_names) == (3, box.schema.names)
    for tensor in tensors_of(result).values():
        assert (len(tensor), tensor.device.type, tensor.requires_grad) == (3, device, False)
        assert tensor.dtype in (torch.float64, torch.bool)
    assert result.target.shape == result.predicted_class.shape == (3,)
    if method is not METHODS["anova"]:
        assert result.predicted_class.tolist() == pytest.approx(box.predict(data[:3]).tolist())
    one = result[-2]
    assert torch.equal(getattr(one, method.credit), getattr(result, method.credit)[1])
    assert one.target == result.target[1]
    assert str(one).splitlines()[0] in str(result)
    assert one.to_frame().shape == (len(result.to_frame()) / 3, result.to_frame().shape[1])
    assert result.notes
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.target = None
    with pytest.raises(IndexError):
        result[3]


@pytest.mark.long_on_stand_in
def test_no_rows_give_an_empty_result(method, job):
    box, data, y = job
    result = method.build(box, data, y).explain(data[:0])
    assert len(result) == len(result.to_frame()) == 0
    assert getattr(result, method.credit).shape[1] > 0
    assert str(result).startswith("No rows")


@pytest.mark.long_on_stand_in
def test_a_rows_answer_depends_on_the_row_and_the_seed_alone(method, job):
    box, data, y = job
    explainer = method.build(box, data, y)
    together = explainer.explain(data[:6])
    assert_same(explainer.explain(data[4:5]), together[4:5])
    assert_same(explainer.explain(data[5::-1])[2:3], together[3:4])
    assert_same(
        method.build(xt.wrap(box, data, batch_size=97), data, y).explain(data[:6]), together, 1e-4
    )


@pytest.mark.long_on_stand_in
def test_a_rows_ranges_and_contrast_depend_on_the_row_and_the_seed_alone(job):
    box, data, _ = job
    paxp = xt.PAXp(box, data, delta=0.9)
    for run in (lambda rows: paxp.widen(paxp.explain(rows)), paxp.contrast):
        assert_same(run(data[4:5]), run(data[:6])[4:5])
        assert len(run(data[:0]).to_frame()) == 0


@pytest.mark.parametrize("value", ["knn", "kernel", "gaussian", "copula", "joint"])
@pytest.mark.long_on_stand_in
def test_in_every_game_a_rows_values_depend_on_the_row_and_the_seed_alone(job, value):
    box, data, _ = job
    shap = xt.LogicSHAP(box, data, value=value, background=20, neighbours=5)
    together = shap.explain(data[:6])
    small = xt.wrap(box, data, batch_size=97)
    shap = xt.LogicSHAP(small, data, value=value, background=20, neighbours=5)
    # A note of the neighbour games is about the call's worst row.
    assert_same(
        shap.explain(data[4:5]),
        together[4:5],
        apart_from=["notes"] if value in ("knn", "kernel") else [],
    )
    assert len(shap.explain(data[:0]).to_frame()) == 0


def world(module, data):
    parts = [
        (part.training, len(part._forward_hooks), len(part._forward_pre_hooks))
        for part in module.modules()
    ]
    gradients = [
        (p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in module.parameters()
    ]
    weights = {name: tensor.tolist() for name, tensor in module.state_dict().items()}
    states = (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),  # noqa: NPY002
        np.random.get_state()[2],  # noqa: NPY002
    )
    modes = (
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_num_threads(),
    )
    return parts, gradients, weights, states, random.getstate(), modes, data.tolist()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_callers_world_is_untouched(method, device, mode, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    module, data = net(5, 3).to(device), torch.from_numpy(X.copy())
    module(data.float().to(device)).sum().backward()
    module[3].eval()
    expected = method.build(copy.deepcopy(module).eval(), data, Y).explain(data[:2])
    with mode():
        before = world(module, data)
        result = method.build(module, data, Y).explain(data[:2])
        assert world(module, data) == before
    assert_same(result, expected)
    assert not list(tmp_path.iterdir())
    assert tuple(capfd.readouterr()) == ("", "")


class Fragile(nn.Sequential):
    """Fails on any row that is not in the data."""

    def forward(self, rows):
        if not (rows[:, None] == torch.from_numpy(X).to(rows)).all(-1).any(1).all():
            raise KeyError("unheard of")
        return super().forward(rows)


def test_the_world_is_untouched_after_an_exception(method, device):
    module = Fragile(*net(5, 3)).to(device)
    before = world(module, X)
    with pytest.raises(xt.ModelError, match="unheard of"):
        method.build(module, X, Y).explain(X[:2])
    assert world(module, X) == before


def test_a_nan_on_hybrids_alone_is_reported_with_its_row(method, device):
    data = np.hstack([X[:, :1], X[:, :4]])
    box = xt.wrap(
        lambda x: np.where(x[:, 0] == x[:, 1], x[:, 2], np.nan), data, output="logit", device=device
    )
    with pytest.raises(xt.ModelError, match="returned NaN for this row: x0="):
        method.build(box, data, Y > 0).explain(data[:2])


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("weights_of", [lambda p: p, lambda p: p.data], ids=["step", "data"])
@pytest.mark.long_on_stand_in
def test_training_the_module_redoes_what_was_cached(method, device, outputs, weights_of):
    module, y = net(5, outputs).to(device), Y if outputs > 1 else X[:, 0]
    options = {} if outputs > 1 else {"output": "value"}
    explainer = method.build(module, X, y, **options)
    explainer.explain(X[:3])
    with torch.no_grad():
        weights_of(module[4].weight).mul_(-5)
    assert_same(explainer.explain(X[:3]), method.build(module, X, y, **options).explain(X[:3]))


@pytest.mark.parametrize("size", [1e-9, 1e9])
@pytest.mark.long_on_stand_in
def test_no_tolerance_is_absolute(method, size, device):
    def credit(scale):
        box = xt.wrap(
            lambda x: x[:, 0] + x[:, 1] * x[:, 2] / scale, X * scale, output="value", device=device
        )
        explainer = method.build(box, X * scale, X[:, 0] * scale)
        values = getattr(explainer.explain(X[:4] * scale), method.credit)
        return values if values.dtype == torch.bool else values / scale

    torch.testing.assert_close(credit(size), credit(1.0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "model",
    [lambda x: np.full(len(x), 0.1), DecisionTreeClassifier(min_samples_split=999).fit(X, Y)],
)
def test_a_constant_model_credits_nothing(method, model, device):
    y, options = (Y, {}) if hasattr(model, "fit") else (X[:, 0], {"output": "value"})
    result = method.build(xt.wrap(model, X, device=device, **options), X, y).explain(X[:3])
    assert not getattr(result, method.credit).any()
    assert "nan" not in str(result)


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(
            torch.tensor([-4.0, torch.nan, torch.nan, 4.0])[:, None]
        )

    def forward(self, ids, numbers):
        return self.table(ids)[:, 0] + numbers[:, 0]


def test_ids_are_only_replaced_by_ids_that_were_seen_and_get_credit(method, device):
    data = torch.from_numpy(3 * (X[:, 0] > 0)), torch.from_numpy(X[:, 1:])
    result = method.build(Embedded().to(device), data, X[:, 0] > 0, output="logit").explain(data)
    assert getattr(result, method.credit).double().abs().mean(0).argmax() == 0


@pytest.mark.long_on_stand_in
def test_memory_is_bounded_by_the_batch_size(method, device):
    sizes = []
    box = xt.wrap(
        lambda x: sizes.append(len(x)) or x[:, 0] * x[:, 1],
        X,
        output="logit",
        batch_size=64,
        device=device,
    )
    method.build(box, X, Y > 0).explain(X[:70])
    assert max(sizes) <= 64


@pytest.mark.long_on_stand_in
def test_a_bar_appears_when_asked_for(method, device, capfd):
    method.build(net(5, 3).to(device), X, Y, progress=True).explain(X[:2])
    assert "model calls" in capfd.readouterr().err


@pytest.mark.parametrize("as_module", [False, True])
def test_a_model_gets_rows_that_it_can_view(as_module, device):
    class Viewing(nn.Module):
        def forward(self, x):
            assert x.is_contiguous()
            return x.view(-1).view(len(x), -1).prod(1)

    # A batch of one unit is a view of the masked inputs as they were built.
    data = torch.from_numpy(X).to(device)
    found = xt.LogicSHAP(
        xt.wrap(Viewing() if as_module else Viewing().forward, data, batch_size=8),
        data,
        background=3,
        budget=20,
    ).explain(data[:2])
    assert found.design == "paired"
    assert torch.allclose(found.base_values + found.values.sum(1), data[:2].prod(1))


# It takes only models with gradients and inputs without categories.
GRADIENTS = Method(
    lambda model, data, y, **options: xt.IntegratedGradients(model, data, background=8, **options),
    "values",
)


def test_integrated_gradients_give_results_like_the_others(device):
    job = xt.wrap(net(5, 3), X, device=device), X, Y
    test_a_result_has_the_shared_shape_and_says_what_it_is(GRADIENTS, job, device)
    test_no_rows_give_an_empty_result(GRADIENTS, job)
    test_a_rows_answer_depends_on_the_row_and_the_seed_alone(GRADIENTS, job)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_integrated_gradients_leave_the_world_untouched(device, mode, tmp_path, monkeypatch, capfd):
    test_the_callers_world_is_untouched(GRADIENTS, device, mode, tmp_path, monkeypatch, capfd)


@pytest.mark.long_on_stand_in
def test_integrated_gradients_keep_the_other_rules(device, capfd):
    test_the_world_is_untouched_after_an_exception(GRADIENTS, device)
    test_training_the_module_redoes_what_was_cached(GRADIENTS, device, 3, lambda p: p.data)
    test_a_bar_appears_when_asked_for(GRADIENTS, device, capfd)
    sizes, data = [], torch.from_numpy(X).to(device)

    def values(scale):
        def model(x):
            sizes.append(len(x))
            return (x[:, 0] / scale).tanh() * x[:, 1]

        box = xt.wrap(model, data * scale, output="value", batch_size=16)
        return xt.IntegratedGradients(box, data * scale).explain(data[:1] * scale).values / scale

    torch.testing.assert_close(values(1e-9), values(1e9))
    assert max(sizes) <= 16
