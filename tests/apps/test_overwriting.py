"""A user's file is not replaced or deleted unasked, and a replaced file keeps its permissions."""

import os
import stat
from pathlib import Path

import pandas as pd
import pytest

import xai_torch as xt
from tests.commands import run
from tests.shipping.cases import FRAME, Y, forest
from xai_torch.apps import commands
from xai_torch.apps.batch import Chunks

EXPLAIN = (
    "explain t.csv --label y --teacher tree --methods reasons --rows 0 --out out --bundles kept"
)
BATCH = "batch bundle t.csv --chunk-rows 30 --out"
# Files that look a little like the product's own.
FOREIGN = [
    b"",
    b"\xff\x00",
    b"[1]",
    b'{"version": 1, "rows": [], "files": {}, "job": {}}',
    b"row,error\n0,none\n",
]


@pytest.fixture(scope="module")
def explainer():
    return xt.FastCalibratedExplainer(forest(), FRAME, Y)


@pytest.fixture(scope="module")
def report():
    return xt.explain(forest(), FRAME, rows=FRAME[:0], methods=["reasons"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, explainer):
    monkeypatch.chdir(tmp_path)
    FRAME.assign(y=Y)[:60].to_csv("t.csv", index=False)
    xt.save(explainer, "bundle")


def plant(name, content=b"mine"):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (EXPLAIN, "out/report.html"),
        (EXPLAIN, "out/results.json"),
        (EXPLAIN, "kept/reasons/manifest.json"),
        (EXPLAIN, "kept/ABOUT-THESE-BUNDLES.txt"),
        ("demo --out out", "out/results.json"),
        (f"{BATCH} o.csv", "o.csv"),
        (f"{BATCH} o.parquet", "o.parquet"),
        (f"{BATCH} o.csv", "o.csv.partial"),
        (f"{BATCH} o.csv --restart", "o.csv.partial/job.json"),
        (f"{BATCH} o.csv", "o.csv.partial/00000000.part"),
    ],
)
def test_a_command_stops_before_the_work_at_a_foreign_file(command, name, capsys, monkeypatch):
    monkeypatch.setattr(commands, "_explain", pytest.fail)
    monkeypatch.setattr(Chunks, "explained", pytest.fail)
    for content in FOREIGN:
        plant(name, content)
        before = everything()
        assert run(command) == 2
        assert "--overwrite true" in capsys.readouterr().err
        assert everything() == before


def test_explain_overwrites_when_told_to_and_then_replaces_its_own_files_unasked():
    names = [
        "out/report.html",
        "out/results.json",
        "kept/reasons/manifest.json",
        "kept/ABOUT-THESE-BUNDLES.txt",
    ]
    replaced = [plant(name) for name in names]
    others = [
        plant(name) for name in ("out/notes.txt", "kept/reasons/data-0123456789ab.safetensors")
    ]
    for path in replaced:
        path.chmod(0o640)
    for flags in ("--overwrite true", "--seed 1"):
        assert run(f"{EXPLAIN} {flags}") == 0
        assert [path.read_bytes() == b"mine" for path in replaced + others] == [False] * 4 + [
            True
        ] * 2
        assert {mode(path) for path in replaced} == {0o640}


@pytest.mark.parametrize("name", ["o.csv", "o.parquet"])
def test_batch_overwrites_when_told_to_and_then_replaces_its_own_output_unasked(name):
    (out := plant(name)).chmod(0o600)
    notes = plant(f"{name}.partial/notes.txt")
    assert run(f"{BATCH} {name} --overwrite true") == 0
    assert list(notes.parent.iterdir()) == [notes]
    first = out.read_bytes()
    notes.unlink()
    assert run(f"{BATCH} {name} --keep y") == 0
    assert b"mine" != first != out.read_bytes() and mode(out) == 0o600


def test_a_file_that_appears_while_a_batch_runs_is_kept_and_so_is_the_work(monkeypatch):
    explained = Chunks.explained
    monkeypatch.setattr(
        Chunks, "explained", lambda *arguments: plant("o.csv") and explained(*arguments)
    )
    assert run(f"{BATCH} o.csv") == 2
    Path("o.csv").rename("mine.csv")
    monkeypatch.setattr(Chunks, "explained", pytest.fail)
    assert run(f"{BATCH} o.csv") == 0
    assert Path("mine.csv").read_bytes() == b"mine"


@pytest.mark.parametrize("name", ["o.csv", "o.csv.partial"])
def test_a_link_is_never_followed(name):
    assert run(f"{BATCH} elsewhere/o.csv") == 0
    before = Path("elsewhere/o.csv").read_bytes()
    Path(name).symlink_to("elsewhere/o.csv" if name == "o.csv" else "elsewhere")
    assert [
        run(f"{BATCH} o.csv --keep y --overwrite {choice}") for choice in ("false", "true")
    ] == [2, 0]
    assert [path.read_bytes() for path in Path("elsewhere").iterdir()] == [before]


def test_the_data_is_not_replaced_even_when_told_to():
    os.link("t.csv", "same.csv")
    assert [run(f"{BATCH} {name} --overwrite true") for name in ("t.csv", "same.csv")] == [2, 2]


@pytest.mark.parametrize("name", ["report.html", "results.json", "manifest.json"])
def test_python_saves_over_a_foreign_file_only_when_told_to(name, explainer, report):
    def save(**options):
        return (
            xt.save(explainer, "out", **options)
            if name == "manifest.json"
            else report.save("out", **options)
        )

    for content in FOREIGN:
        path, before = plant(f"out/{name}", content), everything()
        with pytest.raises(xt.InputError, match=f"{name} exists.*overwrite=True"):
            save()
        assert everything() == before
    save(overwrite=True)
    assert path.read_bytes() not in FOREIGN


def test_a_bundle_deletes_only_the_files_that_it_wrote_and_stays_as_private(explainer):
    (earlier_model,) = Path("bundle").glob("model-*")
    earlier_model.write_bytes(b"mine")
    others = {
        earlier_model,
        plant("bundle/data-0123456789ab.safetensors"),
        plant("bundle/w-0123456789ab.safetensors"),
    }
    for path in Path("bundle").iterdir():
        path.chmod(0o600)
    # The first has no model inside, so the second adds a kind of file.
    for other in (
        xt.LogicSHAP(lambda frame: frame["debt"], FRAME[:50]),
        xt.PAXp(forest(1), FRAME[:99]),
    ):
        xt.save(other, "bundle")
    files = set(Path("bundle").iterdir())
    assert {path for path in files if path.read_bytes() == b"mine"} == others
    assert len(files - others) == 5 and {mode(path) for path in files} == {0o600}


def test_a_foreign_file_with_the_very_name_of_a_bundle_s_is_kept(explainer):
    (name,) = (path.name for path in Path("bundle").glob("data-*"))
    path = plant(f"other/{name}")
    with pytest.raises(xt.InputError, match=name):
        xt.save(explainer, "other")
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"mine"


def test_a_report_s_event_file_keeps_its_permissions_and_a_foreign_one_stays(report):
    report.save("out")
    (events,) = Path("out/tensorboard").iterdir()
    events.chmod(0o600)
    mine = plant(events.with_name(events.name.replace("tfevents.", "tfevents.0")))
    report.save("out")
    (new,) = set(events.parent.iterdir()) - {mine}
    assert mode(new) == 0o600 and mine.read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("name", "has_attributes"), [("o.csv", True), ("o.csv", False), ("o.parquet", True)]
)
def test_an_edited_batch_output_is_the_user_s(name, has_attributes, monkeypatch):
    if not has_attributes:
        monkeypatch.delattr(os, "setxattr", raising=False)
    command = f"batch bundle t.csv --chunk-rows 60 --out {name}"
    assert [run(command), run(command)] == [0, 0]
    lines = pd.read_csv(name) if name == "o.csv" else pd.read_parquet(name)
    annotated = lines.copy()
    annotated.insert(1, "notes", "by hand")
    for edited in (annotated, lines.assign(error="checked"), lines[:5]):
        (edited.to_csv if name == "o.csv" else edited.to_parquet)(name, index=False)
        before = everything()
        assert run(command) == 2
        assert everything() == before


def test_an_edited_report_is_the_user_s(report):
    report.save("out")
    for name, old, new in [
        ("report.html", b"<footer>", b"<p>Mine</p><footer>"),
        ("results.json", b"{", b'{"a": 1,'),
    ]:
        content = (path := Path("out", name)).read_bytes()
        path.write_bytes(content.replace(old, new, 1))
        with pytest.raises(xt.InputError, match=f"{name} exists.*edited"):
            report.save("out")
        path.write_bytes(content)
