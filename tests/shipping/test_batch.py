import json
import os
import re
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import xai_torch as xt
from tests.samples import loan_risk, loans
from tests.shipping.cases import CASES, FRAME, Y, forest
from xai_torch.apps.batch import Chunks
from xai_torch.apps.cli import main
from xai_torch.io.bundles.checks import WEIGHTS

NEW = loans(101, 4)[0]
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    NEW.to_csv("new.csv", index=False)
    xt.save(xt.FastCalibratedExplainer(forest(), FRAME, Y), "fast")


def batch(flags):
    return main(["batch", *flags.split()])


def read(path):
    return (
        pd.read_parquet(path)
        if path.endswith("parquet")
        else pd.read_csv(path, float_precision="round_trip")
    )


@pytest.mark.parametrize("name", ["reasons", "weighted reasons", "shapley", "fast", "nim"])
@pytest.mark.parametrize(("source", "out"), [("in.csv", "out.parquet"), ("in.parquet", "out.csv")])
def test_every_row_gets_the_explainer_s_own_answer(name, source, out):
    rows = NEW[NEW["age"] > 19][:23].assign(id=[f"00{i}" for i in range(23)])
    rows.to_csv(source, index=False) if source.endswith("csv") else rows.to_parquet(
        source, row_group_size=4
    )
    explainer = CASES[name][1](CASES[name][0]())
    xt.save(explainer, "bundle")
    assert batch(f"bundle {source} --out {out} --keep id --chunk-rows 10") == 0
    found, expected, field = read(out), explainer.explain(rows), WEIGHTS[type(explainer).__name__]
    np.testing.assert_allclose(
        found.filter(regex=f"^{field}:").to_numpy(float), getattr(expected, field), atol=1e-6
    )
    assert found["row"].tolist() == list(range(23)) and found["error"].isna().all()
    assert found["predicted_class"].tolist() == expected.predicted_class.tolist()
    assert found["id"][22] == ("0022" if out.endswith("parquet") else 22)
    assert sorted(one.name for one in Path().iterdir() if "out" in one.name) == [out]


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_a_bad_row_is_reported_by_number_and_the_others_are_explained(capsys, out):
    lines = Path("new.csv").read_text().splitlines()
    lines[1 + 7], lines[1 + 40], lines[1 + 41], lines[1 + 100] = (
        "x,1,own,True,0.5",
        "30,1,boat,True,0.5",
        "30,1",
        "30,inf,own,True,0",
    )
    Path("bad.csv").write_text("\n".join([*lines[:20], "", *lines[20:]]))
    assert [
        batch(f"fast {name}.csv --out {name}-{out} --chunk-rows 20") for name in ("new", "bad")
    ] == [0, 2]
    good, bad, told = read(f"new-{out}"), read(f"bad-{out}"), capsys.readouterr().err
    assert (
        bad["error"].dropna().index.tolist() == [7, 40, 41, 100]
        and bad["prediction"].isna().sum() == 4
    )
    for words in (
        "4 rows",
        "'age' in row 7 has 'x'",
        "line 9 ",
        "Row 40: Column 'housing'",
        "Row 41: It has 2 cells",
        "line 103 ",
    ):
        assert words in told
    pd.testing.assert_frame_equal(
        *(one.drop(index=[7, 40, 41, 100], columns="error") for one in (good, bad))
    )


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_output():
    untidy = (
        NEW[NEW.columns[::-1]]
        .rename(columns=str.upper)
        .assign(HOUSING=" " + NEW["housing"].str.title())
    )
    text = untidy.to_csv(
        index=False, sep=";", decimal=",", na_rep="NA", lineterminator="\r\n"
    ).replace("True", "TRUE")
    Path("untidy.csv").write_bytes(f"Applications;;;;\r\n{text}Total;;;;9\r\n".encode("utf-8-sig"))
    NEW.to_excel("sheet.xlsx", index=False)
    for flags in (
        "new.csv --out a.csv",
        "untidy.csv --out b.csv --footer 1",
        "sheet.xlsx --out c.csv",
    ):
        assert batch(f"fast {flags}") == 0
    assert Path("a.csv").read_bytes() == Path("b.csv").read_bytes() == Path("c.csv").read_bytes()


@pytest.mark.parametrize("teacher", ["boosted", "mlp"])
def test_the_report_s_bundles_repeat_its_answers_on_the_same_file(teacher):
    frame, y = loans(200)
    days = pd.date_range("2023-01-01", periods=200, freq="3D").strftime("%d.%m.%Y")
    frame.assign(day=days, debt=frame["debt"].map("{:.1%}".format), risk=y).to_csv(
        "loans.csv", index=False
    )
    flags = f"--label risk --teacher {teacher} --methods calibration --rows 3 150 --bundles bundles"
    assert main(f"explain loans.csv {flags}".split()) == 0
    assert batch("bundles/calibration loans.csv --out out.csv") == 0
    expected = [
        one["feature_weights"]
        for one in json.loads(Path("xai-report/results.json").read_text())["calibrated"]
    ]
    weights = read("out.csv").filter(like="feature_weights:")
    np.testing.assert_allclose(weights.iloc[[3, 150]], expected, atol=1e-9)
    assert "feature_weights:day (weekday)" in weights
    rows = frame.assign(day=pd.to_datetime(days, dayfirst=True), debt=frame["debt"].round(3)).iloc[
        [3, 150]
    ]
    np.testing.assert_allclose(
        xt.load("bundles/calibration").explain(rows).feature_weights, expected, atol=1e-9
    )


def test_text_stays_text_in_a_spreadsheet():
    xt.save(xt.PAXp(xt.wrap(forest(), FRAME, classes=["=bad()", "-1"]), FRAME, delta=1), "bundle")
    NEW[:12].assign(**{"@note": "+cmd|' /C calc'!A0"}).to_csv("in.csv", index=False)
    assert batch("bundle in.csv --out out.csv --keep @note") == 0
    found = pd.read_csv("out.csv", dtype=str)
    assert set(found["predicted_class"]) == {"'=bad()", "-1"} and found["'@note"][0].startswith(
        "'+cmd"
    )


def test_a_file_without_rows_gives_a_header():
    NEW[:0].to_csv("none.csv", index=False)
    assert [batch(f"fast none.csv --out out.{kind}") for kind in ("csv", "parquet")] == [0, 0]
    assert list(read("out.csv")) == list(read("out.parquet")) and "prediction_interval_low" in read(
        "out.csv"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("fast new.csv --out out.txt", "must end in"),
        ("fast new.csv --out new.csv", "data file itself"),
        ("fast less.csv --out out.csv", "lacks these columns: 'debt'"),
        ("fast new.csv --out out.csv --keep id", "no column"),
        ("fast absent.csv --out out.csv", "Cannot read"),
        ("slow new.csv --out out.csv", "no bundle"),
        ("fast new.csv --out out.csv --model tests.shipping.cases:nearest", "not the model"),
        ("fast new.csv --out new.csv/out.csv", "Cannot write"),
    ],
)
def test_a_mistake_gives_one_message_and_no_file(capsys, flags, message):
    NEW.drop(columns="debt").to_csv("less.csv", index=False)
    assert batch(flags) == 2
    assert message in capsys.readouterr().err
    assert {one.name for one in Path().iterdir()} == {"fast", "new.csv", "less.csv"}


def mortal():
    """A model that kills its process when it is asked about the row that the environment names."""

    def model(frame):
        if (frame["debt"] == float(os.environ.get("FATAL_DEBT", "nan"))).any():
            os.kill(os.getpid(), signal.SIGKILL)
        return loan_risk(frame)

    return model


@pytest.mark.long
def test_a_killed_run_resumes_in_two_processes_that_each_take_their_share(capsys):
    xt.save(xt.LogicSHAP(mortal(), FRAME, background=3), "bundle")
    flags = "bundle new.csv --model tests.shipping.test_batch:mortal --out"
    assert batch(f"{flags} whole.csv") == 0
    arguments = ["-m", "xai_torch", "batch", *flags.split(), "out.csv"]
    killed = subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"FATAL_DEBT": str(NEW["debt"][30])}
    )
    assert killed.returncode == -signal.SIGKILL and not Path("out.csv").exists()
    assert batch(f"{flags} out.csv --keep age") == 2 and "--restart" in capsys.readouterr().err

    # Row 5 is done, and would be fatal now.
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
    ]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"FATAL_DEBT": str(NEW["debt"][5])}
    done = subprocess.run(
        [*launch, *arguments], capture_output=True, text=True, env=environment, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert dict(re.findall(r"Process (\d) of 2 explained (\d+)", done.stdout)) == {
        "0": "37",
        "1": "36",
    }
    assert "Resumed after 28 rows" in done.stdout
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize("step", range(8))
def test_a_stop_between_any_two_writes_loses_and_repeats_nothing(monkeypatch, step):
    assert batch("fast new.csv --out whole.parquet --chunk-rows 40") == 0
    replace, calls = Path.replace, iter(range(99))

    def stopping(source, target):
        moved = replace(source, target)
        if next(calls) == step:
            raise KeyboardInterrupt
        return moved

    monkeypatch.setattr(Path, "replace", stopping)
    assert [batch("fast new.csv --out out.parquet --chunk-rows 40") for _ in range(2)] == [130, 0]
    assert read("out.parquet").equals(read("whole.parquet"))


def test_changed_data_is_not_resumed(monkeypatch, capsys):
    explained = Chunks.explained
    with monkeypatch.context() as patch:
        patch.setattr(
            Chunks,
            "explained",
            lambda self, n, chunk: explained(self, n, chunk) if n < 3 else sys.exit(9),
        )
        with pytest.raises(SystemExit):
            batch("fast new.csv --out out.csv")
    NEW[::-1].to_csv("new.csv", index=False)
    assert (
        batch("fast new.csv --out out.csv") == 2 and "another data file" in capsys.readouterr().err
    )
    assert batch("fast new.csv --out out.csv --restart") == 0
    np.testing.assert_allclose(
        read("out.csv")["prediction"], xt.load("fast").explain(NEW[::-1]).prediction
    )


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr("xai_torch.apps.batch._HEAD_CELLS", 500)
    peaks = []
    for count in (101, 600, 6000):
        loans(count)[0].to_csv("many.csv", index=False)
        tracemalloc.start()
        assert batch("fast many.csv --out out.parquet --chunk-rows 300") == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def explained_numbers(text, flags=""):
    """The numbers that the model was given for the column `debt`."""
    frame = FRAME[["age", "debt"]]
    xt.save(xt.LogicSHAP(debt_model(), frame, background=1), "debts")
    Path("in.csv").write_text(text)
    batch(f"debts in.csv --out out.csv --model tests.shipping.test_batch:debt_model {flags}")
    return read("out.csv")["predictions"].fillna(-1).tolist()


def debt_model():
    return lambda frame: frame["debt"].fillna(0)


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ('age,debt\n1,7.925\n2,"7,5"\n3,71.283\n', "", [7.925, -1, 71.283]),
        ('age,debt\n1,7.925\n"2,5",7\n', "", [7.925, -1]),
        ("age;debt\n1;1.250\n2;7.5\n", "--decimal ,", [1250, -1]),
        ("age;debt\n1;1.250\n2;7,5\n3;0,5\n4;1,25\n", "", [1250, 7.5, 0.5, 1.25]),
        ("age,debt\n1,5\n,\n\n3,7\n,\n,\n", "", [5, 0, 7]),
        ("age,debt\nyears,euros\n1,5\nage,debt\n3,7\n", "", [-1, 5, -1, 7]),
    ],
)
def test_a_stray_cell_or_line_neither_changes_nor_moves_the_other_rows(text, flags, expected):
    assert explained_numbers(text, flags) == expected


def test_thousands_need_a_flag_unless_the_bundle_knows_whole_numbers(capsys):
    assert explained_numbers('age,debt\n"1,234",0.5\n') == [0.5]
    assert "'age' is read with 1,234 as 1234" in capsys.readouterr().out
    explained_numbers("age,debt\n1.234,5\n")
    assert "'age' is read with 1.234 as 1.234" in capsys.readouterr().out
    explained_numbers('age,debt\n0.5,"1,234"\n')
    assert "Say which the file uses: --decimal" in capsys.readouterr().err


def length_model():
    return lambda frame: frame["sex"].str.len()


@pytest.mark.parametrize("source", ["in.csv", "in.parquet"])
def test_levels_that_differ_in_padding_stay_apart(source):
    frame = pd.DataFrame({"sex": ["male", "male ", "female "], "age": [1, 2, 3]})
    xt.save(xt.LogicSHAP(length_model(), frame), "bundle")
    frame = frame.assign(sex=["male", "male ", "female"])
    frame.to_csv(source, index=False) if source.endswith("csv") else frame.to_parquet(source)
    assert (
        batch(f"bundle {source} --out out.csv --model tests.shipping.test_batch:length_model") == 0
    )
    assert read("out.csv")["predictions"].tolist() == [4, 5, 7]


def birth_model():
    return lambda rows: rows["born"].dt.year + rows["debt"]


def test_two_digit_years_are_those_of_explain_whatever_the_other_rows():
    born = pd.Series(pd.date_range("1941-01-13", "2003-01-13", periods=len(FRAME))).dt.normalize()
    frame = pd.DataFrame({"born": born, "debt": FRAME["debt"].fillna(0)})
    xt.save(xt.LogicSHAP(birth_model(), frame), "bundle")
    rows = frame.iloc[[0, 5, -1]]
    for part in (rows, rows[:1]):
        part.assign(born=part["born"].dt.strftime("%d.%m.%y")).to_csv("in.csv", index=False)
        flags = "--model tests.shipping.test_batch:birth_model --day-first true --overwrite true"
        assert batch(f"bundle in.csv --out out.csv {flags}") == 0
        np.testing.assert_allclose(read("out.csv")["predictions"], birth_model()(part))


def test_a_header_with_a_line_break_and_a_column_twice():
    frame = FRAME[["age", "debt"]].dropna().set_axis(["age\n(years)", "debt"], axis=1)
    explainer = xt.LogicSHAP(Ridge().fit(frame, frame.sum(axis=1)), frame)
    xt.save(explainer, "bundle")
    rows = frame[:3].assign(copy=[*frame["debt"][:2], -1])
    rows.set_axis([*frame, "debt"], axis=1).to_csv("in.csv", index=False)
    assert batch("bundle in.csv --out out.csv") == 2
    found = read("out.csv")
    np.testing.assert_allclose(found["predictions"][:2], explainer.explain(frame[:2]).predictions)
    assert "two columns named 'debt' have different cells" in found["error"][2]
