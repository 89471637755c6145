"""Models, inputs and the NIM's training on an accelerator, with float64 and without, as on mps."""

import copy

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import xai_torch as xt
from tests.costs import brief_training
from tests.explainers import METHODS, assert_same, tensors_of
from tests.samples import net
from tests.stand_in import DEVICE

X = np.random.default_rng(0).normal(size=(60, 5))
Y = np.digitize(X[:, 0] + X[:, 1] * X[:, 2], [-0.5, 0.5])
TERMS = [("x1", "x2"), "x0"]


@pytest.fixture(params=["like cuda", "like mps"])
def results_on(request, accelerator):
    """The type of the device that does the float64 work."""
    if request.param == "like cuda":
        return accelerator
    if accelerator != DEVICE:
        pytest.skip("Only the stand-in can do without float64.")
    request.getfixturevalue("mps")
    return "cpu"


@pytest.fixture
def mps(stand_in):
    stand_in.float64 = False
    return DEVICE


@pytest.fixture
def tf32(request, accelerator, monkeypatch):
    if accelerator == DEVICE:
        request.getfixturevalue("stand_in").tf32 = True
    else:
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)


class Watched(nn.Module):
    """Notes where it is called, and so do its copies."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.devices = inner, set()
        self.note = lambda x: self.devices.add(x.device.type)

    def forward(self, x):
        self.note(x)
        return self.inner(x)


def devices_of(result):
    return {tensor.device.type for tensor in tensors_of(result).values()}


def test_without_float64_the_model_runs_on_the_device_and_the_rest_on_the_host(method, mps):
    model = Watched(net(5, 3))
    result = method.build(xt.wrap(model, X, device=mps), X, Y).explain(X[:2])
    assert (model.devices, devices_of(result)) == ({mps}, {"cpu"})
    assert_same(result, method.build(model, X, Y).explain(X[:2]), 1e-4)


@pytest.mark.parametrize("way", ["there", "copied", "wrapped again", "function", "loaded"])
def test_a_model_stays_on_a_device_without_float64_as_it_trains(way, mps, tmp_path):
    model, data = Watched(net(5, 3).eval()), torch.from_numpy(X).float()
    if way in ("there", "function"):
        model, data = model.to(mps), data.to(mps)
    box = xt.wrap(
        model.forward if way == "function" else model, data, device=mps if way == "copied" else None
    )
    if way == "wrapped again":
        box = xt.wrap(box, data, device=mps)
    shap = xt.LogicSHAP(box, data, background=4)
    if way == "loaded":
        shap = xt.load(xt.save(shap, tmp_path / "bundle"), model, device=mps)
    if way in ("there", "copied", "function"):
        with torch.no_grad():
            model.inner[4].weight.mul_(-2)
    model.devices.clear()
    result = shap.explain(data[:2])
    assert model.devices == {mps}
    expected = xt.LogicSHAP(copy.deepcopy(model).cpu(), data.cpu(), background=4)
    assert_same(result, expected.explain(data[:2].cpu()))


@pytest.mark.parametrize("model", [LogisticRegression().fit(X, Y), lambda x: x[:, 0]])
def test_a_model_in_float64_says_that_it_runs_on_the_cpu(model, mps):
    for given in (model, xt.wrap(model, X)):
        with pytest.warns(UserWarning, match="so it runs on the CPU"):
            assert xt.wrap(given, X, device=mps).device.type == "cpu"


def test_a_calibrator_inside_a_model_keeps_its_tables_on_the_host(mps):
    calibrator = xt.VennAbers(torch.from_numpy(X[:, :3]), Y)
    expected = calibrator(X[:4, :3]).point
    nn.ModuleList([nn.Linear(1, 1), calibrator]).to(mps)
    assert torch.equal(calibrator(X[:4, :3]).point, expected)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 2))


INPUTS = {
    "image": (convolutional, (1, 6, 6), None, lambda: xt.Players.patches(3)),
    "sequence": (Recurrent, (3, 2), None, lambda: None),
    "layer": (convolutional, (1, 6, 6), "1", lambda: None),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_images_sequences_and_layers_get_the_same_as_on_a_cpu(kind, accelerator, results_on):
    make, shape, layer, players = INPUTS[kind]
    model, data = make(), torch.randn(12, *shape)

    def results(model, data):
        box = xt.wrap(model, data, output="logit", layer=layer)
        explainers = (
            xt.LogicSHAP(box, data, players=players(), background=4),
            xt.IntegratedGradients(box, data, players=players(), background=2, steps=4),
            xt.PAXp(box, data, players=players(), delta=0.8),
        )
        return [explainer.explain(data[:2]) for explainer in explainers]

    found = results(copy.deepcopy(model).to(accelerator), data.to(accelerator))
    for result, expected in zip(found, results(model, data), strict=True):
        assert devices_of(result) == {results_on}
        assert_same(result, expected, 1e-4)
        torch.testing.assert_close(result.to_input().cpu(), expected.to_input(), atol=1e-4, rtol=0)


def test_a_concept_bottleneck_gets_the_same_as_on_a_cpu(accelerator, results_on):
    model = xt.ConceptBottleneck(nn.Linear(5, 3), nn.Linear(3, 1), ["a", "b", "c"])

    def results(model, data):
        box = xt.wrap(model, data, output="logit")
        explainers = (
            xt.LogicSHAP(box, data, background=4),
            xt.IntegratedGradients(box, data, background=2),
        )
        return [explainer.explain(data[:2]) for explainer in explainers]

    data = torch.from_numpy(X).float()
    found = results(copy.deepcopy(model).to(accelerator), data.to(accelerator))
    for result, expected in zip(found, results(model, data), strict=True):
        assert devices_of(result) == {results_on}
        assert_same(result, expected, 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["classifier", "causal"])
def test_a_text_gets_the_same_as_on_a_cpu(kind, accelerator, results_on):
    # transformers takes seconds to import.
    from tests.text.models import byte_pairs, tiny, word_pieces
    from tests.text.test_prompts import causal

    tokenizer = word_pieces() if kind == "classifier" else byte_pairs()
    model = tiny() if kind == "classifier" else causal(tokenizer)
    options = {} if kind == "classifier" else {"response": " not bad"}
    expected = xt.explain_text(model, tokenizer, "the film is good", **options)
    found = xt.explain_text(model.to(accelerator), tokenizer, "the film is good", **options)
    assert_same(found.shapley, expected.shapley, 1e-4)
    assert str(found)


@pytest.mark.long
def test_the_whole_report_is_made_and_saved(accelerator, results_on, tmp_path):
    with brief_training():
        report = xt.explain(
            net(5, 3).to(accelerator), X, rows=X[:2], calibration=(X, Y), check_labels=False
        )
    report.save(tmp_path)
    assert devices_of(report.shapley) == {results_on}


def test_shapley_values_as_a_loss_have_the_same_gradients(accelerator, results_on):
    def gradient(device):
        model = net(5, 3).to(device)
        shap = xt.LogicSHAP(model, X, background=4)
        shap.explain(X[:2], differentiable=True).values.square().sum().backward()
        xt.interaction_strength(
            model, torch.from_numpy(X).float().to(device), [(0, 1)]
        ).sum().backward()
        return model[0].weight.grad.cpu()

    torch.testing.assert_close(gradient(accelerator), gradient("cpu"))


@pytest.fixture
def stepped_on(monkeypatch):
    """The types of the devices that a NIM's weights were on in its training steps."""
    found, step = set(), xt.NIM.training_step

    def noted(nim, *arguments):
        found.update(weights.device.type for weights in nim.parameters())
        return step(nim, *arguments)

    monkeypatch.setattr(xt.NIM, "training_step", noted)
    return found


@pytest.mark.parametrize("players", [None, {"x2": ["x2", "x4"]}], ids=["columns", "groups"])
def test_a_surrogate_is_trained_and_pruned_where_its_model_is(
    players, accelerator, results_on, stepped_on
):
    def fitted(device):
        anova = xt.MetaANOVA(net(5, 3).to(device), X, players=players)
        nim = anova.fit(TERMS, steps=6, loss="cross_entropy", knots=32)
        return nim, nim.prune(max_terms=2, steps=2)

    found = fitted(accelerator)
    assert stepped_on == {accelerator}
    for nim, expected in zip(found, fitted("cpu"), strict=True):
        assert {weights.device.type for weights in nim.parameters()} == {accelerator}
        assert devices_of(nim.explain(X[:2])) == {results_on}
        assert_same(nim.explain(X[:2]), expected.explain(X[:2]), 1e-4)
        assert nim.importance() == pytest.approx(expected.importance(), abs=1e-4)


def test_a_nim_trains_under_the_users_trainer_and_its_checkpoint_opens_anywhere(
    accelerator, results_on, stepped_on, tmp_path
):
    schema = xt.Schema.infer(X)
    batches = DataLoader(TensorDataset(schema.encode(X), torch.from_numpy(X[:, 0])), 20)

    def trained(device):
        trainer = pl.Trainer(
            accelerator=device,
            strategy=pl.strategies.SingleDeviceStrategy(
                torch.device(device, 0 if device == accelerator else None)
            ),
            max_epochs=2,
            logger=pl.loggers.TensorBoardLogger(tmp_path),
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        nim = xt.NIM(schema, ["x0"], knots=32)
        trainer.fit(nim, batches, batches)
        trainer.save_checkpoint(tmp_path / f"{device}.ckpt")
        return nim

    nim = trained(accelerator)
    assert stepped_on == {accelerator}
    expected = trained("cpu").predict(X)
    opened = xt.NIM.load_from_checkpoint(tmp_path / f"{accelerator}.ckpt", map_location="cpu")
    for one in (nim, opened, copy.deepcopy(opened).to(accelerator)):
        torch.testing.assert_close(one.predict(X).cpu(), expected, atol=1e-4, rtol=0)
        assert one.grid.knots.dtype == one.centre.dtype == torch.float64


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        steps = (x * self.scale)[:, None, :, None].repeat(1, 1, 1, 8)
        return nn.functional.scaled_dot_product_attention(steps, steps, steps)[:, 0, 0, :1]


def test_attention_never_gets_more_inputs_than_its_kernels_take(accelerator):
    data = np.random.default_rng(0).normal(size=(2200, 5))
    model, sizes = Attending().to(accelerator), []
    model.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    xt.LogicSHAP(model, data, background=data, output="value").explain(data[:1])
    assert sum(sizes) > 65_535


@pytest.mark.parametrize("name", ["shapley", "reasons", "calibrated", "factual", "fast"])
def test_under_tf32_a_sound_net_is_taken_and_an_ignored_feature_gets_no_credit(
    name, accelerator, tf32
):
    method = METHODS[name]
    for seed in range(3):
        model = net(5, 3, seed).eval()
        model[0].weight.data[:, 4] = 0
        result = method.build(model.to(accelerator), X, Y).explain(X[:3])
        credit = getattr(result, method.credit).double().abs()
        assert credit[:, 4].max() <= (1e-3 * credit.max() if name == "shapley" else 0)
