import pickle
import re
import subprocess
import sys
from unittest import mock

import lightning
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import xai_torch as xt
from tests.samples import ScalarLogger
from tests.training.runs import QUIET, Task, X, Y, fitted, looped

pytestmark = pytest.mark.filterwarnings(
    "ignore:::pytorch_lightning", "ignore:::lightning", "ignore::FutureWarning"
)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    scalars = {
        tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]
    }
    return scalars | {tag: [e.step for e in events.Images(tag)] for tag in events.Tags()["images"]}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_training_is_bit_identical(tmp_path, precision):
    plain = fitted(tmp_path / "plain", [], precision=precision)
    assert_identical(
        fitted(tmp_path / "explained", [xt.ExplainCallback(X, 1)], precision=precision), plain
    )
    assert curves(tmp_path / "explained")["interactions/heat_map"] == [8, 16, 24]


def test_a_plain_loop_is_bit_identical_also_inside_autocast(tmp_path):
    assert_identical(looped(tmp_path, xt.ExplainCallback(X)), looped(tmp_path, None))
    assert list(curves(tmp_path)["feature_strength/00_x0"]) == [0, 4]


@pytest.mark.long
def test_training_in_two_processes_is_bit_identical(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.training.runs", tmp_path], capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode()
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]
    for kind in ("lightning", "loop"):
        for states in ranks:
            assert_identical(states[kind, "explained"], states[kind, "plain"])
        assert_identical(*(states[kind, "explained"]["net.1.weight"] for states in ranks))
        assert len(curves(tmp_path / f"{kind}-explained")["interactions/heat_map"]) == 2
    for kind in ("fsdp", "fully_shard", "model-parallel"):
        for states in ranks:
            assert_identical(states[kind, "explained"], states[kind, "plain"])
        sharded, whole = (curves(tmp_path / f"{kind}-{name}") for name in ("explained", "whole"))
        assert len(whole) > 10
        for tag in whole.keys() - {"interactions/heat_map"}:
            step = min(whole[tag])
            assert sharded[tag][step] == pytest.approx(whole[tag][step], rel=1e-4, abs=1e-7)


def test_the_curves_show_what_the_net_learns_every_few_epochs(tmp_path):
    callback = xt.ExplainCallback(X, 10, module=lambda task: task.net)
    fitted(tmp_path, [callback], epochs=20)
    logged = curves(tmp_path)
    pairs = {
        tag: curve[160] for tag, curve in logged.items() if tag.startswith("interaction_strength")
    }
    assert max(pairs, key=pairs.get) == "interaction_strength/00_01_x0_×_x1"
    assert list(logged["feature_strength/03_x3"]) == [80, 160]
    with SummaryWriter(tmp_path) as writer:
        callback.log(Task(), writer, 999)
    assert 999 in curves(tmp_path)["feature_strength/03_x3"]


class Formula(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.weight * x[:, 0] * x[:, 1] + x[:, 2]


def test_the_logged_numbers_are_right_and_a_faded_pair_stays_followed(tmp_path):
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3)
    frame, model = pd.DataFrame(corners.numpy(), columns=["a/b", "a b", "c"]), Formula()
    callback = pickle.loads(pickle.dumps(xt.ExplainCallback(frame, rows=frame[7:], samples=20_000)))
    with SummaryWriter(tmp_path) as writer:
        callback.log(model, writer, 1)
        model.weight.data.zero_()
        callback.log(model, writer, 2)
    logged = curves(tmp_path)
    assert logged["interaction_strength/00_01_a_b_×_a_b"] == pytest.approx({1: 0.5, 2: 0}, abs=0.03)
    assert logged["feature_strength/02_c"] == pytest.approx({1: 0.5, 2: 1}, abs=0.03)
    assert logged["shapley_row_0_the_prediction/01_a_b"] == pytest.approx({1: 0.5, 2: 0})


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"data": X[:, :3]}, xt.ModelError),
        ({"target": 5}, xt.InputError),
        ({"rows": X}, xt.InputError),
    ],
)
def test_a_mistake_shows_at_the_first_batch(tmp_path, options, error):
    with pytest.raises(error):
        fitted(
            tmp_path, [xt.ExplainCallback(**{"data": X, **options}, every_n_epochs=100)], epochs=1
        )


def test_a_model_that_fails_later_does_not_end_the_run(tmp_path):
    def pick(task):
        return task if task.global_step < 2 else lambda x: x[:, 0] * torch.nan

    with pytest.warns(UserWarning, match="at epoch 0, step 8. The model returned NaN"):
        assert_identical(
            fitted(tmp_path, [xt.ExplainCallback(X, module=pick)], 1), fitted(tmp_path, [], 1)
        )


def test_a_trainer_without_a_logger_is_told(tmp_path):
    with pytest.warns(UserWarning, match="no logger"):
        fitted(tmp_path, [xt.ExplainCallback(X)], epochs=1, logger=False)


def test_weights_that_a_forward_rescales_are_put_back_and_odd_buffers_are_left(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 4, max_norm=0.1), nn.Flatten(), nn.Linear(8, 1))
    model[2].register_buffer("graph", torch.eye(3).to_sparse())
    model[2].spare, before = nn.LazyBatchNorm1d(), model[0].weight.detach().clone()
    with SummaryWriter(tmp_path) as writer:
        xt.ExplainCallback(torch.arange(18).reshape(9, 2) % 9).log(model, writer, 0)
    assert_identical(model[0].weight.detach(), before)


def task_of(package, net):
    class Regression(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    return Regression()


@pytest.mark.parametrize("package", [pl, lightning.pytorch], ids=["pytorch_lightning", "lightning"])
def test_either_package_takes_the_callback_with_any_logger_and_the_nim(package, tmp_path):
    loggers = [
        package.loggers.CSVLogger(tmp_path, "csv", ""),
        package.loggers.TensorBoardLogger(tmp_path, "board", ""),
    ]
    callback = xt.ExplainCallback(X, every_n_steps=3, feature_names=list("abcd"), samples=20)
    trainer = package.Trainer(max_steps=7, callbacks=[callback], logger=loggers, **QUIET)
    trainer.fit(task_of(package, nn.Linear(4, 1)), torch.utils.data.DataLoader(X, 32))
    table, board = pd.read_csv(tmp_path / "csv/metrics.csv"), curves(tmp_path / "board")
    assert table["step"].tolist() == board["interactions/heat_map"] == [3, 6]
    np.testing.assert_allclose(
        table["feature_strength/01_b"], list(board["feature_strength/01_b"].values()), rtol=1e-6
    )

    logger = package.loggers.TensorBoardLogger(tmp_path, "nim", "")
    anova = xt.MetaANOVA(Formula(), X)
    nim = anova.fit(trainer=package.Trainer(logger=logger, **QUIET), steps=10)
    assert any("importance" in tag for tag in curves(tmp_path / "nim"))
    assert torch.equal(nim.predict(X), anova.fit(steps=10).predict(X))
    own = pickle.loads(pickle.dumps(xt.NIM(nim.schema, nim.terms)))
    trainer = package.Trainer(max_steps=2, logger=False, **QUIET)
    trainer.fit(own, torch.utils.data.DataLoader(list(zip(X.double(), Y, strict=True)), 32))
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    assert torch.equal(
        xt.NIM.load_from_checkpoint(tmp_path / "own.ckpt").predict(X), own.predict(X)
    )


def test_a_fabric_loop_logs_what_a_plain_one_does():
    plain, in_fabric = ScalarLogger(), ScalarLogger()
    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed", loggers=[in_fabric])
    xt.ExplainCallback(X).log(Formula(), plain, 5)
    xt.ExplainCallback(X).log(fabric.setup(Formula()), fabric, 5)
    assert in_fabric.logs == plain.logs and plain.logs[5]


def test_curves_are_few_however_wide_the_table():
    recorder, wide = ScalarLogger(), torch.randn(100, 56)
    callback = xt.ExplainCallback(wide, samples=16)
    for step in range(4):
        callback.log(nn.Sequential(nn.Linear(56, 4), nn.Tanh(), nn.Linear(4, 1)), recorder, step)
    assert len(recorder.logs[0]) == 20 < len(recorder.logs[3]) <= 32


@pytest.mark.parametrize("players", [None, xt.Players.superpixels(4)], ids=["grid", "superpixels"])
def test_images_get_heat_maps(players, tmp_path):
    net, images = nn.Sequential(nn.Flatten(), nn.Linear(144, 1)), torch.rand(20, 1, 12, 12)
    with SummaryWriter(tmp_path) as writer:
        xt.ExplainCallback(images, rows=images[:1], players=players, samples=16).log(net, writer, 1)
    logged = curves(tmp_path)
    assert logged["shapley/heat_maps"] == [1]
    assert any("patch" in tag for tag in logged) == (players is None)


@pytest.mark.parametrize("name", ["WandbLogger", "MLFlowLogger", "CometLogger"])
def test_pictures_and_text_go_to_the_loggers_that_take_them(name):
    logger = type(name, (ScalarLogger,), {})()
    logger.experiment = logger.run_id = service = mock.Mock()
    logger.log_image, logger.log_text = service.log_image, service.log_text
    xt.ExplainCallback(X, samples=16).log(Formula(), logger, 2)
    assert service.log_image.call_count == 1 and service.log_text.call_count == 2
    assert any("×" in tag for tag in logger.logs[2]) == (name != "MLFlowLogger")


def test_by_default_logs_take_a_small_share_of_the_work_and_the_last_is_at_the_end(tmp_path):
    """The model passes for one whose passes are all that a run costs."""
    net, inputs = nn.Linear(4, 1), {True: 0, False: 0}

    def count(module, arguments):
        inputs[module.training] += len(arguments[0])

    net.register_forward_pre_hook(count)
    logger = pl.loggers.CSVLogger(tmp_path, "", "")
    trainer = pl.Trainer(max_steps=300, callbacks=[xt.ExplainCallback(X)], logger=logger, **QUIET)
    with mock.patch("xai_torch.models.callable_boxes.flops_of", return_value=1e8):
        trainer.fit(task_of(pl, net), torch.utils.data.DataLoader([X.repeat(2, 1)] * 300, None))
    steps = pd.read_csv(tmp_path / "metrics.csv")["step"].tolist()
    assert len(steps) >= 4 and steps[-1] == 300
    assert inputs[False] < 0.1 * 3 * inputs[True]


def test_a_run_that_is_stopped_early_still_gets_a_log(tmp_path):
    stop = pl.callbacks.LambdaCallback(
        on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True)
    )
    fitted(tmp_path, [xt.ExplainCallback(X), stop], epochs=1000)
    assert curves(tmp_path)["interactions/heat_map"] == [8]


def test_logged_values_stand_for_all_the_data_within_their_errors():
    data, recorder = (
        torch.randn(1000, 6) * torch.arange(1, 7),
        type("CometLogger", (ScalarLogger,), {})(),
    )
    recorder.experiment = mock.Mock()
    xt.ExplainCallback(data, samples=128).log(lambda x: x.sum(1), recorder, 0)
    truth = (data[:4] - data.mean(0)).tolist()
    text = recorder.experiment.log_text.call_args_list[0].args[0]
    lines = re.findall(r"x(\d) = \S+ +(\S+) ± (\S+)", text)
    errors = [
        (float(value) - truth[i // 6][int(j)]) / float(error)
        for i, (j, value, error) in enumerate(lines)
    ]
    assert len(errors) == 24 and 0.3 < np.std(errors) < 2


def test_a_rare_flag_that_carries_the_variance_is_logged_as_the_strongest():
    data, recorder = torch.randn(2000, 3), ScalarLogger()
    data[:, 0] = torch.arange(2000) % 400 == 0
    xt.ExplainCallback(data).log(lambda x: 60 * x[:, 0] + x[:, 1], recorder, 0)
    assert recorder.logs[0]["feature_strength/00_x0"] == pytest.approx(0.9, abs=0.05)
