"""What reports, bundles, messages and the service give away, and what they send to a terminal."""

import json
import re
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import compose, linear_model, pipeline, preprocessing

import xai_torch as xt
from tests.commands import run
from tests.shipping.test_service import explain, served

RANDOM = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "holder": [f"Madeup Person{i}" for i in range(120)],
        "income": RANDOM.normal(size=120),
        "plan": RANDOM.choice(["gold", "silver"], 120),
    }
)
Y = (PEOPLE["income"] + (PEOPLE["plan"] == "gold") + RANDOM.normal(size=120) > 0.5).astype(int)
CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fitted(frame, y, texts, numbers=("income",), unknown="error"):
    encoder = preprocessing.OneHotEncoder(handle_unknown=unknown)
    steps = compose.make_column_transformer((encoder, texts), ("passthrough", list(numbers)))
    joblib.dump(
        model := pipeline.make_pipeline(steps, linear_model.LogisticRegression()).fit(frame, y),
        "m.joblib",
    )
    return model


def written(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def test_bundles_are_written_only_when_asked_for_and_say_what_they_hold(capsys):
    PEOPLE.assign(y=Y).to_csv("t.csv", index=False)
    command = "explain t.csv --label y --teacher tree --methods reasons --rows 0 --out out"
    assert run(command) == 0
    assert {path.name for path in Path("out").iterdir()} == {
        "reasons.csv",
        "report.html",
        "results.json",
        "tensorboard",
    }
    assert not list(Path().rglob("*.safetensors")) and "bundle" not in capsys.readouterr().out
    assert run(f"{command} --bundles out/bundles") == 0
    printed = capsys.readouterr()
    assert "hold rows of the table" in printed.out and "Move it away" in printed.err
    notice = Path("out/bundles/ABOUT-THESE-BUNDLES.txt").read_text()
    assert all(path.name.split("-")[0] in notice for path in Path("out/bundles/reasons").iterdir())
    assert isinstance(xt.load("out/bundles/reasons"), xt.PAXp)


def test_no_trace_is_left_of_a_column_that_the_model_does_not_read(capsys):
    # As a feature, the first would be refused and the second would get a note.
    frame = PEOPLE.assign(dial=[*map(str, range(77000, 77357, 3)), "ask Madeup"], rate="12%")
    fitted(frame, Y, ["plan"])
    Path("t.csv").write_text(
        f"Madeup's export\n{frame.assign(y=Y).to_csv(index=False)}Signed: Madeup\n"
    )
    flags = "--label y --model m.joblib --trust --methods shapley calibration --rows 0"
    flags += " --out all/out --bundles all/kept"
    assert run(f"explain t.csv {flags}") == 0
    with served("all/kept/shapley") as client:
        told = (
            "".join(capsys.readouterr())
            + client.get("/schema").text
            + client.get("/openapi.json").text
        )
        assert explain(client, PEOPLE[["income", "plan"]][:1]).status_code == 200
    assert not re.search(rb"Madeup|\bholder\b|\bdial\b|'rate'", written("all") + told.encode())


def test_a_spoilt_column_that_the_model_reads_is_still_named(capsys):
    fitted(PEOPLE, Y, ["plan"])
    PEOPLE.assign(y=Y, income=[*PEOPLE["income"][1:], "lots"]).to_csv("t.csv", index=False)
    assert run("explain t.csv --label y --model m.joblib --trust") == 2
    assert "Column 'income' has 'lots' in line 121" in capsys.readouterr().err


def test_a_teacher_s_report_quotes_no_column_that_it_left_out(capsys):
    PEOPLE.assign(y=Y, holder=["MADEUP PERSON1", *PEOPLE["holder"][1:]]).to_csv(
        "t.csv", index=False
    )
    assert run("explain t.csv --label y --teacher tree --methods reasons --rows 0") == 0
    assert b"madeup" not in (written("xai-report") + "".join(capsys.readouterr()).encode()).lower()


def test_a_wrong_label_column_is_not_listed(capsys):
    fitted(PEOPLE, Y, ["plan"])
    PEOPLE.to_csv("t.csv", index=False)
    for flags in (
        "--model m.joblib --trust",
        "--model m.joblib --trust --classes a b",
        "--task regression",
    ):
        assert run(f"explain t.csv --label holder {flags}") == 2
        assert "Madeup" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("holder", PEOPLE["holder"]),
        ("customer_id", [f"Madeup{i % 12}" for i in range(120)]),
        ("contact", [f"Madeup{i % 6}@example.org" for i in range(120)]),
        ("doctor", ["none"] * 60 + ["locum"] * 58 + ["Dr Madeup", "Dr Madeup II"]),
    ],
)
def test_schema_and_errors_list_no_value_that_could_identify_someone(column, values, capsys):
    frame = PEOPLE[["income", "plan"]].assign(**{column: values})
    explainer = xt.LogicSHAP(fitted(frame, Y, ["plan", column]), frame)
    stranger = frame[:1].assign(**{column: "nobody"})
    with pytest.raises(xt.InputError, match="'nobody'") as refusal:
        explainer.explain(stranger)
    with pytest.raises(xt.InputError) as in_rule:
        xt.LogicSHAP(explainer._box, frame, rules=f"{column} == 'nobody'")
    stranger.to_csv("t.csv", index=False)
    assert run(f"batch {xt.save(explainer, 'bundle')} t.csv --out o.csv") == 2
    texts = [
        str(refusal.value),
        str(in_rule.value),
        capsys.readouterr().err,
        Path("o.csv").read_text(),
    ]
    with served("bundle") as client:
        texts += [explain(client, rows).text for rows in (stranger, stranger.assign(**{column: 3}))]
        texts += [
            client.get(path).text for path in ("/schema", "/openapi.json", "/drift", "/metrics")
        ]
        columns = {entry["name"]: entry for entry in client.get("/schema").json()["columns"]}
    assert [text for text in texts if "Madeup" in text] == []
    assert columns["plan"]["levels"] == ["gold", "silver"]
    assert (
        len(columns[column]["levels"]) + columns[column]["unlisted_levels"]
        == frame[column].nunique()
    )


def test_the_service_does_not_show_the_bundle_s_rows_when_the_model_fails(caplog):
    def model(table):
        return np.where((table["plan"] == "new") & (table["income"] != 7), np.nan, table["income"])

    frame = PEOPLE[["income", "plan"]].assign(income=0.123456)
    with served(xt.save(xt.LogicSHAP(model, frame), "bundle"), model) as client:
        answer = explain(client, [{"income": 7, "plan": "new"}])
    assert answer.status_code == 422 and "0.1234" not in answer.text


METHODS = ["screening", "reasons", "shapley", "calibration"]
ESCAPE = "\x1b]0;x\x07\x9b2J\r\u202e\nforged"


def escaping():
    """Control characters in a level, a column's name and a class."""
    frame = PEOPLE[["income"]].assign(**{f"plan{ESCAPE}": PEOPLE["plan"] + ESCAPE})
    y = np.where(PEOPLE["plan"] == "gold", f"yes{ESCAPE}", f"no{ESCAPE}")
    return frame, y, fitted(frame, y, [f"plan{ESCAPE}"], unknown="ignore")


def assert_inert(texts):
    lines = [line for text in texts for line in text.split("\n")]
    assert [line for line in lines if CONTROLS.search(line) or line.startswith("forged")] == []


def test_no_control_character_is_printed_in_python():
    frame, y, model = escaping()
    rows = pd.concat([frame[:2], frame[:1].assign(**{f"plan{ESCAPE}": ESCAPE})])
    with warnings.catch_warnings(record=True, action="always") as caught:
        report = xt.explain(model, frame, rows=rows, calibration=(frame, y), methods=METHODS)
        report.save("out")
    parts = [
        report.screening,
        report.reasons,
        report.widened,
        report.contrast,
        report.shapley,
        report.calibrated,
    ]
    texts = [
        show(part) for part in [report, *report, *parts, report.reliability] for show in (str, repr)
    ]
    assert "gold\\x1b]0;x" in texts[0] or "silver\\x1b]0;x" in texts[0]
    assert_inert([*texts, *(str(warning.message) for warning in caught)])


def test_no_control_character_is_printed_by_a_command(capsys):
    frame, y, _ = escaping()
    frame.assign(y=y).to_parquet("t.parquet")
    frame.assign(income="x", y=y).to_parquet("bad.parquet")
    commands = {
        "explain t.parquet --label y --teacher tree --methods reasons --rows 0 --bundles kept": 0,
        "explain t.parquet --label y --teacher tree --target maybe": 2,
        "explain t.parquet --label z": 2,
        "batch kept/reasons bad.parquet --out o.csv": 2,
    }
    assert {command: run(command) for command in commands} == commands
    printed = capsys.readouterr()
    assert "\\x1b" in printed.out and "\\x1b" in printed.err
    assert_inert(printed)
    # Files hold the value itself.
    assert json.loads(Path("xai-report/results.json").read_text())["rows"][0]["values"][1].endswith(
        ESCAPE
    )
