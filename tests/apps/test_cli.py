import json
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier

import xai_torch as xt
from tests.samples import loan_risk, loans
from xai_torch.apps.cli import main

PARTS = ("screening", "surrogate", "reasons", "shapley", "calibrated")


def risk_model():
    return loan_risk


def nan_model():
    return lambda frame: np.full((len(frame), 2), np.nan)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, y = loans(500)
    frame.assign(
        name=[f"person {i}" for i in range(500)], risk=y, cost=loan_risk(frame) * 1e4
    ).to_csv("loans.csv", index=False)
    return tmp_path


def explain(flags):
    assert main(["explain", *flags.split()]) == 0
    return json.loads(Path("xai-report/results.json").read_text())


def test_contrasts_leave_fixed_columns_alone(folder):
    results = explain(
        "loans.csv --label risk --drop cost --teacher tree --methods reasons --fixed age income"
    )
    assert any(contrast["found"] for contrast in results["contrast"])
    for row, contrast, reason in zip(
        results["rows"], results["contrast"], results["widened"], strict=True
    ):
        assert contrast["values"][:2] == row["values"][:2]
        assert (contrast["values"] != row["values"]) == contrast["found"]
        assert len(reason["ranges"]) == len(reason["conditions"])
    assert (
        main(["explain", "loans.csv", "--label", "risk", "--teacher", "tree", "--fixed", "agee"])
        == 2
    )


@pytest.mark.parametrize("teacher", ["boosted", "forest", "tree", "mlp"])
@pytest.mark.parametrize(
    ("label", "other", "least"), [("risk", "cost", 0.7), ("cost", "risk", 0.6)]
)
@pytest.mark.long
def test_each_teacher_learns_and_is_explained(folder, teacher, label, other, least):
    results = explain(
        f"loans.csv --label {label} --drop {other} --teacher {teacher} --rows 7 "
        "--methods reasons shapley"
    )
    assert results["model"]["test_score"]["value"] > least
    assert not results["model"]["on_host"]
    assert results["reasons"][0]["exact"] == (teacher == "tree")
    assert all(check["passed"] for check in results["checks"])
    assert results["rows"][0]["values"][0] == loans(500)[0]["age"][7]


def test_flags_rules_and_a_config_file_together(folder, capsys):
    frame = pd.read_csv("loans.csv")
    frame.assign(
        risk=frame["risk"].mask(frame.index < 3).mask(frame.index.isin([8, 9]), "rare")
    ).to_csv("loans.csv", index=False)
    (folder / "rules.txt").write_text(
        "\ufeffage >= 18\r\nknown(debt) -> known(housing)\r\n", encoding="utf-8"
    )
    (folder / "job.yaml").write_text(
        "label: RISK\ndrop: [cost]\nrules: rules.txt\nrows: [1, 2]\ntarget: good\n"
    )
    results = explain("loans.csv --config job.yaml --rows 0 17 --methods shapley calibration")
    assert results["n_rows"] == 500
    assert [feature["name"] for feature in results["features"]] == [
        "age",
        "income",
        "housing",
        "married",
        "debt",
    ]
    assert [feature["kind"] for feature in results["features"]] == ["numeric"] * 2 + [
        "categorical"
    ] * 2 + ["numeric"]
    assert [(row["row"], row["quantity"]) for row in results["calibrated"]] == [
        (0, "P(good)"),
        (17, "P(good)"),
    ]
    assert results["rules"] == ["age >= 18", "known(debt) -> known(housing)"]
    printed = capsys.readouterr()
    assert "3 rows without a value of risk" in printed.out
    assert "free text: name" in printed.out
    (warning,) = printed.err.splitlines()
    assert warning.startswith("xai-torch: warning: No calibration row is of the class 'rare'")


def test_a_column_that_only_looks_like_an_identifier_can_be_kept(folder):
    pd.read_csv("loans.csv").assign(year=range(1500, 2000), dose=range(500)).to_csv(
        "loans.csv", index=False
    )
    for flag, kept in (("", ["year"]), ("--keep DOSE", ["year", "dose"])):
        results = explain(
            f"loans.csv --label risk --drop cost --teacher tree --rows 1 --methods reasons {flag}"
        )
        assert [feature["name"] for feature in results["features"][5:]] == kept


def test_the_users_own_model(folder):
    frame, y = loans(500)
    model = RandomForestClassifier(5, random_state=0).fit(frame[["debt", "age"]], y)
    joblib.dump(model, "model.joblib")
    results = explain(
        "loans.csv --label risk --model model.joblib --trust --rows 4 --methods shapley"
    )
    assert results["shapley"][0]["predictions"] == pytest.approx(
        model.predict_proba(frame[["debt", "age"]])[4, 1]
    )
    assert "count as unseen" in (folder / "xai-report/report.html").read_text()
    results = explain(
        "loans.csv --label cost --model tests.apps.test_cli:risk_model --rows 4 --methods reasons"
    )
    assert results["rows"][0]["prediction"] == pytest.approx(loan_risk(frame)[4])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("absent.csv --label risk", "Cannot read the table absent.csv: No such file"),
        (
            "loans.csv --label rsk",
            "--label 'rsk' is not a column. Did you mean 'risk'? Columns: age, income",
        ),
        ("loans.csv", "label"),
        ("loans.csv --label risk --rules bad.txt", "line 2, column 7"),
        ("loans.csv --label risk --rules absent.txt", "Cannot read the rules file"),
        (
            "loans.csv --label risk --model tests.apps.test_cli:nan_model",
            "The model returned NaN for this row: age=",
        ),
        ("loans.csv --label risk --model tests.apps.test_cli:risk_model", "--output logit"),
        ("loans.csv --label risk --model model.pkl", "add --trust"),
        ("loans.csv --label risk --model model.pkl --trust", "Cannot load the model"),
        ("loans.csv --label risk --model model.pkl --teacher mlp", "not both"),
        ("loans.csv --label risk --rows 500", "numbered from 0 to 499"),
        ("loans.csv --label risk --target fine", "Classes: bad, good"),
        ("loans.csv --label risk --methods lime", "Choose from"),
        ("loans.csv --label risk --teacher svm", "svm"),
        ("loans.csv --label name", "limit is 100 classes"),
        ("loans.csv --label risk --device quantum", "cannot be used"),
        ("loans.csv --label risk --out bad.txt", "not a folder"),
        ("loans.csv --label risk --config absent.yaml", "absent.yaml"),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_earlier_output_whole(folder, capfd, flags, message):
    (folder / "bad.txt").write_text("age > 1\nage > > 2\n")
    (folder / "model.pkl").write_text("not a pickle")
    earlier = folder / "xai-report" / "report.html"
    earlier.parent.mkdir()
    earlier.write_text(text := "<footer>Made with xai_torch 0.1.0</footer>")
    assert main(["explain", *flags.split()]) == 2
    printed = capfd.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("xai-torch: ")) == ("", 1)
    assert [(path, path.read_text()) for path in earlier.parent.iterdir()] == [(earlier, text)]


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


def test_help_loads_no_torch_and_a_report_no_lightning():
    assert python("import sys, xai_torch.apps.cli; print('torch' in sys.modules)") == "False\n"
    code = """import sys, numpy as np, xai_torch as xt
x = np.random.default_rng(0).normal(size=(50, 2))
report = xt.explain(lambda x: x, x, calibration=(x, x.argmax(1)))
xt.plot(report)
print("pytorch_lightning" in sys.modules, type(report.surrogate) is xt.NIM)"""
    assert python(code) == "False True\n"


def assert_whole_report(arguments, out):
    done = subprocess.run(
        [sys.executable, "-m", "xai_torch", *arguments, "--out", out],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    results = json.loads((out / "results.json").read_text())
    assert all(results[part] for part in PARTS)
    assert [check for check in results["checks"] if not check["passed"]] == []
    assert results["surrogate"]["fidelity"] > 0.9
    assert (out / "report.html").read_text().count("<article>") == 5
    return results


@pytest.mark.long
def test_the_demo(tmp_path):
    assert assert_whole_report(["demo"], tmp_path)["n_rows"] == 569


@pytest.mark.long
@pytest.mark.parametrize(
    ("table", "flags", "leader"),
    [
        ("titanic.csv", "--label Survived", "Sex"),
        ("german_credit.csv", "--label credit_risk", "checking_status"),
        ("california_housing.csv", "--label median_house_value", "median_income"),
        ("california_housing.csv", "--label median_house_value --teacher mlp", "latitude"),
        ("abalone.csv", "--label rings", "shell_weight"),
        ("bike_sharing_hourly.csv", "--label cnt --drop casual registered", "hr"),
        ("adult.csv", "--label income --drop split", "age"),
        ("letter_recognition.csv", "--label letter", "xedge"),
    ],
)
def test_public_tables(public_data, tmp_path, table, flags, leader):
    results = assert_whole_report(["explain", public_data / table, *flags.split()], tmp_path)
    assert [leader] in [entry["term"] for entry in results["surrogate"]["importance"][:4]]


def product_model():
    return lambda frame: frame["a"] * frame["b"] * frame["c"]


def test_terms_go_on_to_triples_unless_the_order_is_limited(folder):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=["a", "b", "c"])
    frame.assign(y=product_model()(frame)).to_csv("t.csv", index=False)
    flags = "t.csv --label y --model tests.apps.test_cli:product_model --methods screening --rows 0"
    assert ["a", "b", "c"] in explain(flags)["screening"]["terms"]
    assert all(len(term) <= 2 for term in explain(f"{flags} --max-order 2")["screening"]["terms"])


def test_the_scale_is_that_of_the_report_and_of_its_bundle(folder):
    flags = "loans.csv --label risk --drop cost --rows 7 --methods shapley --bundles kept"
    raw, usual = (explain(f"{flags} {scale}")["shapley"][0] for scale in ("--scale raw", ""))
    assert (raw["quantity"], usual["quantity"]) == ("the log-odds of good", "P(good)")
    log_odds = raw["base_values"] + sum(raw["values"])
    assert 1 / (1 + np.exp(-log_odds)) == pytest.approx(usual["predictions"])
    np.testing.assert_allclose(
        xt.load("kept/shapley").explain(loans(500)[0][7:8]).values[0], usual["values"]
    )
