"""The NIM under a user's own Trainer."""

import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from sklearn.metrics import r2_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

import xai_torch as xt
from tests.samples import loan_risk, loans, uniform
from xai_torch.data.records import schema_from, schema_record

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

DATA = loans(1000)[0]
TERMS = [("debt", "housing"), ("age",), ("income",)]
SAVED = Path(__file__).parents[1] / "saved"


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(
        **{"accelerator": "cpu", "enable_checkpointing": "callbacks" in options, **quiet, **options}
    )


def loader(schema, X, y):
    return DataLoader(TensorDataset(schema.encode(X), torch.as_tensor(y)), batch_size=100)


def loan_anova():
    return xt.MetaANOVA(xt.wrap(loan_risk, DATA, output="logit", classes=["good", "bad"]), DATA)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed"])
def test_users_can_train_their_own_and_reload_its_weights(precision):
    schema, y = xt.Schema.infer(DATA), loan_risk(DATA)
    nim, twin = xt.NIM(schema, TERMS), xt.NIM(schema, TERMS)
    with pytest.raises(xt.InputError, match="not trained"):
        nim.predict(DATA)
    runner = trainer(max_epochs=30, precision=precision, check_val_every_n_epoch=15)
    runner.fit(nim, loader(schema, DATA, y), loader(schema, DATA[:200], y[:200]))
    assert r2_score(y, nim.predict(DATA)) > 0.98
    assert runner.callback_metrics["nim/val_loss"] < 0.03
    twin.load_state_dict(nim.state_dict())
    assert twin.importance() == pytest.approx(nim.importance(), abs=1e-6)


def test_it_learns_classes_from_their_indices():
    X = uniform(3)
    schema, y = xt.Schema.infer(X), X.argmax(1)
    nim = xt.NIM(schema, ["x0", "x1", "x2"], 3, loss="cross_entropy")
    trainer(max_epochs=20).fit(nim, loader(schema, X, y))
    assert np.mean(nim.explain(X).predicted_class == y) > 0.95
    with pytest.raises(xt.InputError, match="cross_entropy"):
        trainer(max_epochs=1).fit(xt.NIM(schema, ["x0"], 3), loader(schema, X, y))


def test_a_checkpoint_opens_alone_and_holds_no_code(tmp_path):
    runner = trainer(max_epochs=1)
    nim = loan_anova().fit(trainer=runner, steps=100)
    runner.save_checkpoint(tmp_path / "nim.ckpt")
    torch.load(tmp_path / "nim.ckpt", weights_only=True)
    loaded = xt.NIM.load_from_checkpoint(tmp_path / "nim.ckpt")
    assert (loaded.terms, loaded.fidelity, loaded.importance()) == (
        nim.terms,
        nim.fidelity,
        nim.importance(),
    )
    assert str(loaded.explain(DATA[:3])) == str(nim.explain(DATA[:3]))
    assert loaded.prune(steps=300).fidelity > 0.95


def test_a_resumed_surrogate_ends_where_an_unbroken_one_does(tmp_path):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=40, save_top_k=-1)
    whole = loan_anova().fit(TERMS, trainer(max_epochs=1, callbacks=saving), steps=100)
    runner = trainer(max_epochs=1)
    resumed = loan_anova().fit(TERMS, runner, steps=100, ckpt_path=tmp_path / "step=40.ckpt")
    assert runner.global_step == 100
    torch.testing.assert_close(resumed.predict(DATA), whole.predict(DATA))
    with pytest.raises(xt.InputError, match="other terms"):
        loan_anova().fit(
            [("debt", "age"), "housing", "income"], steps=100, ckpt_path=tmp_path / "step=40.ckpt"
        )


def test_a_run_that_would_train_nothing_or_the_wrong_thing_says_so(tmp_path):
    runner = trainer(
        max_epochs=1, callbacks=ModelCheckpoint(tmp_path, "last", every_n_train_steps=20)
    )
    nim, path = loan_anova().fit(TERMS, runner, steps=20), tmp_path / "last.ckpt"
    assert xt.NIM.load_from_checkpoint(path).fidelity == nim.fidelity
    with pytest.raises(xt.InputError, match="already run"):
        loan_anova().fit(TERMS, runner)
    with pytest.warns(UserWarning, match="No step was left"):
        loan_anova().fit(TERMS, steps=20, ckpt_path=path)
    with pytest.raises(xt.InputError, match=r"hidden=\[32, 16\]"):
        loan_anova().fit(TERMS, hidden=[8], ckpt_path=path)
    with pytest.raises(xt.InputError, match="another model"):
        xt.MetaANOVA(lambda table: -loan_risk(table), DATA).fit(TERMS, ckpt_path=path)


def test_users_can_resume_their_own_for_longer(tmp_path):
    schema, y = xt.Schema.infer(DATA), loan_risk(DATA)
    first, short, longer = trainer(max_epochs=2), xt.NIM(schema, TERMS), xt.NIM(schema, TERMS)
    first.fit(short, loader(schema, DATA, y))
    first.save_checkpoint(tmp_path / "nim.ckpt")
    second = trainer(max_epochs=30)
    second.fit(longer, loader(schema, DATA, y), ckpt_path=tmp_path / "nim.ckpt")
    assert second.global_step == 300
    assert r2_score(y, short.predict(DATA)) < 0.98 < r2_score(y, longer.predict(DATA))


def test_a_checkpoint_of_format_1_still_opens():
    nim = xt.NIM.load_from_checkpoint(SAVED / "nim-format-1.ckpt")
    expected = json.loads((SAVED / "nim-format-1.json").read_text())
    rows = pd.DataFrame(expected["rows"])
    np.testing.assert_allclose(nim.explain(rows).values, expected["values"], atol=1e-5)
    assert nim.explain(rows).predicted_class.tolist() == expected["predicted_class"]
    assert nim.fidelity == expected["fidelity"]


def test_a_checkpoint_of_a_later_format_is_refused(tmp_path):
    saved = torch.load(SAVED / "nim-format-1.ckpt")
    saved["hyper_parameters"]["schema"] = {"format": 1000}
    torch.save(saved, tmp_path / "later.ckpt")
    with pytest.raises(xt.InputError, match="later version"):
        xt.NIM.load_from_checkpoint(tmp_path / "later.ckpt")


def test_curves_importances_and_shapes_reach_tensorboard(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    runner = trainer(max_epochs=1, logger=logger)
    nim = loan_anova().fit(trainer=runner, steps=200)
    board = EventAccumulator(logger.log_dir).Reload()
    losses = [event.value for event in board.Scalars("nim/loss")]
    assert len(losses) == 4 and max(losses) < 1e-4
    assert board.Scalars("nim/fidelity")[-1].value == pytest.approx(nim.fidelity)
    shares = [
        board.Scalars(tag)[0].value
        for tag in sorted(board.Tags()["scalars"])
        if tag.startswith("importance/")
    ]
    assert shares == pytest.approx(list(nim.importance().values()))
    (age,) = (tag for tag in board.Tags()["scalars"] if tag.endswith("age_by_percentile"))
    assert board.Scalars(age)[0].value - board.Scalars(age)[-1].value == pytest.approx(
        61 / 20, abs=0.3
    )
    assert board.Tags()["images"][0].endswith("housing_×_debt")
    assert "housing" in board.Tags()["tensors"][0]


ODD_COLUMNS = pd.DataFrame(
    {
        "band": pd.cut([1, 5, 9], 3),
        "when": pd.to_datetime(["2024-01-01", None, "2024-07-01"]).tz_localize("Europe/Paris"),
        "day": [datetime.date(2024, 1, day) for day in (1, 2, 3)],
        "count": pd.array([1, None, 3], "Int64"),
        "word": pd.Series(["a", None, "b"], dtype=object),
        7: [True, False, True],
    }
)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (ODD_COLUMNS, {}),
        (np.eye(3, dtype=np.float32), {"one_hot": {"colour": [0, 1, 2]}}),
        (
            {"ids": torch.tensor([[3, 1], [0, 2]]), "size": torch.tensor([0.5, 1.5]).half()},
            {"categorical": ["ids_0"]},
        ),
    ],
    ids=["frame", "one-hot", "tensors"],
)
def test_a_schema_survives_json(table, options):
    schema = xt.Schema.infer(table, **options)
    again = schema_from(json.loads(json.dumps(schema_record(schema))))
    torch.testing.assert_close(rows := again.encode(table), schema.encode(table), equal_nan=True)
    pd.testing.assert_frame_equal(again.decode(rows), schema.decode(rows))


def test_a_nim_of_one_label_keeps_that_label_in_its_bundle(tmp_path):
    data, model = torch.randn(100, 2), torch.nn.Linear(2, 3)
    nim = xt.MetaANOVA(model, data, output="multilabel_logit", target=2).fit(steps=5)
    xt.save(nim, tmp_path)
    assert xt.load(tmp_path)._target.outputs.label == (2, 3)
