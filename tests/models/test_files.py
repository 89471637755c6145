import json
import pickle
from pathlib import Path

import joblib
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
import xgboost as xgb
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.samples import loans, net
from xai_torch.apps.cli import main

FRAME, LABELS = loans(200)
CODED, NUMBERS = FRAME.astype({"housing": "category"}), FRAME[["age", "debt"]]
ROWS = [0, 5, 9]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.assign(risk=LABELS).iloc[:, ::-1].to_csv("loans.csv", index=False)
    NUMBERS.assign(risk=LABELS).to_csv("numbers.csv", index=False)


def run(flags, table="loans.csv"):
    return main(
        f"explain {table} --label risk --methods shapley --rows 0 5 9 --model {flags}".split()
    )


def assert_explains(flags, probabilities, table="loans.csv"):
    assert run(flags, table) == 0
    results = json.loads(Path("xai-report/results.json").read_text())
    assert not results["model"]["on_host"]
    np.testing.assert_allclose(
        [row["prediction"] for row in results["rows"]], probabilities[ROWS, 1], 1e-5
    )


def pipeline(frame=FRAME, labels=LABELS):
    text = [name for name in frame if name in ("housing", "zone")]
    steps = make_column_transformer((OneHotEncoder(), text), (SimpleImputer(), ["debt", "age"]))
    return make_pipeline(steps, LogisticRegression(max_iter=500)).fit(frame, labels)


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_xgboost_needs_no_trust(name):
    model = xgb.XGBClassifier(n_estimators=5, enable_categorical=True).fit(CODED, LABELS == "good")
    model.save_model(name)
    assert_explains(name, model.predict_proba(CODED))


def test_an_xgboost_file_predicts_with_the_rounds_of_what_saved_it():
    # The levels are in no order that the file of rows could suggest.
    coded = FRAME.astype({"housing": pd.CategoricalDtype(["rent", "free", "own"])})
    model = xgb.XGBClassifier(n_estimators=30, enable_categorical=True, early_stopping_rounds=3)
    model.fit(coded, LABELS == "good", eval_set=[(coded, LABELS == "bad")], verbose=False)
    model.save_model("wrapper.json")
    assert_explains("wrapper.json", model.predict_proba(coded))
    model.get_booster().save_model("bare.json")
    second = model.get_booster().predict(xgb.DMatrix(coded, enable_categorical=True))
    assert not np.allclose(second, model.predict_proba(coded)[:, 1])
    assert_explains("bare.json", np.column_stack([1 - second, second]))


def test_lightgbm_needs_no_trust():
    model = lgb.LGBMClassifier(n_estimators=5, verbose=-1, min_data_per_group=5).fit(CODED, LABELS)
    model.booster_.save_model("model.txt")
    assert_explains("model.txt", model.predict_proba(CODED))


@pytest.mark.parametrize("name", ["model.joblib", "model.pkl", "model.skops"])
def test_a_pipeline_that_can_run_code_needs_trust(name, capsys):
    model = pipeline()
    save = {
        "joblib": joblib.dump,
        "pkl": lambda thing, to: Path(to).write_bytes(pickle.dumps(thing)),
        "skops": skops.io.dump,
    }
    save[name.partition(".")[2]](model, name)
    assert run(name) == 2
    assert "add --trust" in capsys.readouterr().err
    assert_explains(f"{name} --trust", model.predict_proba(FRAME))


def test_skops_needs_no_trust_for_types_that_it_vouches_for():
    model = LogisticRegression().fit(NUMBERS, LABELS)
    skops.io.dump(model, "model.skops")
    assert_explains("model.skops", model.predict_proba(NUMBERS))


def test_an_exported_module(capsys):
    module, x = net(2, 2).eval(), torch.tensor(NUMBERS.to_numpy(), dtype=torch.float32)
    torch.export.save(torch.export.export(module, (x,)), "fixed.pt2")
    torch.export.save(
        torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim("n")},)), "model.pt2"
    )
    # The net is not trained, and happens to rank the classes the wrong way round.
    assert_explains(
        "model.pt2 --trust --check-labels false",
        module(x).softmax(1).detach().numpy(),
        "numbers.csv",
    )
    for flags, message in (
        ("model.pt2", "add --trust"),
        ("fixed.pt2 --trust", "dynamic batch dimension"),
    ):
        assert run(flags, "numbers.csv") == 2
        assert message in capsys.readouterr().err


def test_a_pickle_under_another_name_is_never_loaded(capsys):
    for name in ("model.json", "model.txt", "model.skops", "model.pt"):
        Path(name).write_bytes(b"cos\nmkdir\n(S'ran'\ntR.")
        assert run(name) == 2
        assert capsys.readouterr().err.count("\n") == 1
    assert not Path("ran").exists()


def test_cells_are_given_to_the_model_as_it_was_fitted_on_them():
    housing = " " + FRAME["housing"].mask(FRAME["age"] > 70, "?")
    frame = FRAME.assign(housing=housing, zone=np.resize(["007", "12", "None"], len(FRAME)))
    frame.assign(risk=" " + pd.Series(LABELS)).to_csv("loans.csv", index=False)
    frame = pd.read_csv("loans.csv", dtype={"zone": str})
    model = pipeline(frame.drop(columns="risk"), frame["risk"])
    joblib.dump(model, "model.joblib")
    assert_explains("model.joblib --trust", model.predict_proba(frame))


@pytest.mark.parametrize("name", ["model.sav", "model.joblib.gz"])
def test_pickles_under_their_other_names(name):
    joblib.dump(model := pipeline(), name)
    assert run(name) == 2
    assert_explains(f"{name} --trust", model.predict_proba(FRAME))


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        lgb.LGBMClassifier(n_estimators=3, verbose=-1),
        xgb.XGBClassifier(n_estimators=3),
    ],
)
def test_names_that_the_model_met_with_padding(model):
    Path("numbers.csv").write_text(Path("numbers.csv").read_text().replace(",", ", "))
    padded = pd.read_csv("numbers.csv").iloc[:, :2]
    joblib.dump(model.fit(padded, LABELS == "good"), "model.joblib")
    assert_explains(
        "model.joblib --trust --classes bad good", model.predict_proba(padded), "numbers.csv"
    )


def test_lightgbm_s_ordered_and_unused_categories_are_found_by_their_values():
    frame = FRAME.assign(grade=np.digitize(FRAME["debt"], [0.3, 0.6]) * 10 + 100, shop=7)
    frame.assign(risk=LABELS).to_csv("loans.csv", index=False)
    dtypes = {
        "housing": "category",
        "grade": pd.CategoricalDtype([120, 100, 110], ordered=True),
        "shop": "category",
    }
    coded = frame.drop(columns="debt").astype(dtypes)
    model = lgb.LGBMClassifier(n_estimators=5, verbose=-1).fit(coded, LABELS)
    model.booster_.save_model("model.txt")
    assert_explains("model.txt", model.predict_proba(coded))


def test_classes_in_the_wrong_order_are_refused_and_can_be_named(capsys):
    model = xgb.XGBClassifier(n_estimators=5).fit(NUMBERS.to_numpy(), LABELS == "bad")
    model.save_model("model.json")
    assert run("model.json", "numbers.csv") == 2
    assert "--classes good bad" in capsys.readouterr().err
    assert_explains(
        "model.json --classes good bad", model.predict_proba(NUMBERS.to_numpy()), "numbers.csv"
    )
    printed = capsys.readouterr().out
    assert "gets the file's in their order: age, debt" in printed
    assert "P(bad)" in printed
    assert "Caution" not in printed
    assert run("model.json --classes good fine", "numbers.csv") == 2


def test_a_model_finds_its_columns_as_pandas_named_them():
    header = ["age\n(years)", "debt", "debt", "risk"]
    NUMBERS.assign(copy=NUMBERS["debt"], risk=LABELS).to_csv("odd.csv", header=header, index=False)
    table = pd.read_csv("odd.csv").drop(columns="risk")
    model = lgb.LGBMClassifier(n_estimators=5, verbose=-1)
    model = make_pipeline(SimpleImputer(), model).fit(table, LABELS)
    joblib.dump(model, "model.joblib")
    assert_explains("model.joblib --trust", model.predict_proba(table), "odd.csv")


@pytest.mark.long
@pytest.mark.parametrize("name", ["model.pt", "model.onnx"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_and_onnx(name, capsys):
    module, x = net(2, 2).eval(), torch.tensor(NUMBERS.to_numpy(), dtype=torch.float32)
    flags = f"{name} --check-labels false --output logit"
    if name == "model.pt":
        torch.save(module.state_dict(), name)
        assert run(flags, "numbers.csv") == 2 and "torch.jit.save" in capsys.readouterr().err
        torch.jit.save(torch.jit.script(module), name)
        assert run(flags, "numbers.csv") == 2 and "add --trust" in capsys.readouterr().err
        flags += " --trust"
    else:
        torch.onnx.export(
            module, (x,), name, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False
        )
    assert run(flags, "numbers.csv") == 0
    rows = json.loads(Path("xai-report/results.json").read_text())["rows"]
    expected = module(x).softmax(1)[ROWS, 1].detach()
    np.testing.assert_allclose([row["prediction"] for row in rows], expected, 1e-4)
