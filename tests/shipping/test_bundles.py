import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.explainers import assert_same
from tests.samples import loan_risk, net, on_raw_frame
from tests.shipping.cases import (
    CASES,
    FRAME,
    NUMBERS,
    ROWS,
    Y,
    answers,
    by_age,
    forest,
    nearest,
    two_labels,
)
from tests.text.models import Planted, sentences, word_pieces
from xai_torch.io.bundles.format import FORMAT, read_contents, write_contents
from xai_torch.viz.record import row_records

SAVED = Path(__file__).parents[1] / "saved"
FORMAT_1 = SAVED / "bundles-format-1"


@pytest.fixture
def bundle(tmp_path):
    return xt.save(xt.LogicSHAP(forest(), FRAME), tmp_path / "bundle")


def test_every_explainer_answers_alike_in_a_new_process(tmp_path):
    expected = {}
    for name, (model, build, _, _) in CASES.items():
        xt.save(explainer := build(model()), tmp_path / name)
        expected[name] = answers(name, explainer)
    command = [sys.executable, "-W", "error:This explainer", "-m", "tests.shipping.cases", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == expected
    assert {path.suffix for path in tmp_path.glob("*/*")} == {".json", ".safetensors"}
    assert len(xt.load(tmp_path / "fast").tuning) == 2


@pytest.mark.filterwarnings("error:This explainer")
@pytest.mark.parametrize(
    "folder",
    sorted(SAVED.glob("bundles-format-*/*/")),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_saved_bundles_open_without_alarm_and_give_their_answers(folder):
    expected = json.loads((folder.parent / "answers.json").read_text())[folder.name]
    explainer = xt.load(folder, {"function": loan_risk, "label": two_labels}.get(folder.name))
    result = explainer.explain(pd.DataFrame(expected["rows"]))
    found = row_records(result)
    # Its weights are from before each bin counted by its share of the rows.
    tolerance = 0.02 if folder == FORMAT_1 / "teacher" else 1e-6
    if folder == FORMAT_1 / "sampled":
        # Its values are from plain least squares on the same coalitions.
        tolerance = 2 * float(result.stderr.max())
    np.testing.assert_allclose(
        [one[expected["field"]] for one in found], expected["values"], atol=tolerance
    )


def test_every_format_has_saved_bundles():
    versions = {
        read_contents(folder).manifest["format_version"]
        for folder in SAVED.glob("bundles-format-*/*/")
    }
    assert versions == set(range(1, FORMAT + 1))


@pytest.mark.parametrize("name", ["trees", "sampled", "teacher"])
def test_a_change_that_no_correction_explains_still_raises_an_alarm_in_an_earlier_bundle(
    name, tmp_path
):
    contents = read_contents(FORMAT_1 / name)
    contents.tensors["checks"]["answer"][-1] += 0.01
    write_contents(tmp_path, contents)
    with pytest.warns(UserWarning, match="answers its stored row differently"):
        xt.load(tmp_path)


@pytest.mark.parametrize("name", ["trees", "nim"])
def test_an_earlier_bundle_learns_which_levels_may_be_listed(name):
    housing = xt.load(FORMAT_1 / name).explain(ROWS).schema.features[2]
    assert housing.common_levels == ("free", "own", "rent")


def test_a_bundle_saved_again_is_the_same_bundle(bundle, tmp_path):
    again = xt.save(xt.load(bundle), tmp_path / "again")
    assert read_contents(again).version == read_contents(bundle).version


def test_levels_that_only_the_explainer_s_data_has_are_kept(tmp_path):
    boats = FRAME.assign(housing=FRAME["housing"].replace("free", "boat"))
    explainer = xt.LogicSHAP(xt.wrap(lambda frame: frame["housing"].str.len(), FRAME), boats)
    explainer.explain(ROWS.assign(housing="secret"))
    xt.save(explainer, tmp_path)
    assert "secret" not in (tmp_path / "manifest.json").read_text()
    assert_same(
        xt.load(tmp_path, lambda frame: frame["housing"].str.len()).explain(ROWS),
        explainer.explain(ROWS),
    )


def nudged():
    (other := net(2, 3))[4].weight.data *= 1.002
    return other


def memorising(seed):
    return on_raw_frame(DecisionTreeClassifier(splitter="random", random_state=seed), FRAME, Y)


@pytest.mark.parametrize(
    ("right", "data", "wrong"),
    [
        (net(2, 3), NUMBERS, [nudged(), net(2, 2), net(3, 3), forest(), "model.pt"]),
        (
            nearest(),
            FRAME,
            [nearest(8), forest(), loan_risk, on_raw_frame(nearest()[-1], FRAME, Y == "good")],
        ),
        (memorising(0), FRAME, [memorising(1), xt.wrap(memorising(1), FRAME), net(2, 2)]),
        (loan_risk, FRAME, [lambda frame: loan_risk(frame) + 0.01, lambda frame: frame["x"]]),
    ],
    ids=["module", "host", "lowered", "function"],
)
def test_the_wrong_model_is_refused(tmp_path, right, data, wrong):
    xt.save(xt.LogicSHAP(right, data, background=3), tmp_path)
    for model in wrong:
        with pytest.raises(xt.InputError, match="not the model"):
            xt.load(tmp_path, model)
    assert_same(
        *(xt.load(tmp_path, one).explain(data[:2]) for one in (right, xt.wrap(right, data)))
    )


def test_a_model_that_differs_on_one_rare_level_or_extreme_is_refused(tmp_path):
    frame = pd.DataFrame({"country": ["a"] * 2000, "age": np.arange(2000.0) % 50})
    frame.loc[7, "country"], frame.loc[9, "age"], frame.loc[11, "age"] = "b", 99, np.nan
    xt.save(xt.LogicSHAP(lambda one: one["age"].fillna(0), frame), tmp_path)
    for differs in (
        lambda one: one["country"] == "b",
        lambda one: one["age"] > 90,
        lambda one: one["age"].isna(),
    ):
        with pytest.raises(xt.InputError, match="not the model"):
            xt.load(tmp_path, lambda one, differs=differs: one["age"].fillna(0) + differs(one))


def test_a_nim_knows_the_model_that_it_copies(tmp_path):
    xt.save(xt.MetaANOVA(forest(), FRAME, samples=50).fit(steps=12), tmp_path)
    assert xt.load(tmp_path, forest()).fidelity is not None
    with pytest.raises(xt.InputError, match="not the model"):
        xt.load(tmp_path, forest(1))


def test_a_corpus_is_saved_and_tied_to_its_model(tmp_path):
    anova = xt.WordANOVA(Planted(), word_pieces(), sentences(200), top_words=4)
    xt.save(anova, tmp_path)
    model = Planted()
    assert str(xt.load(tmp_path, model, tokenizer=word_pieces()).screen()) == str(anova.screen())
    model.scale.data *= 2
    with pytest.raises(xt.InputError, match="not the model"):
        xt.load(tmp_path, model, tokenizer=word_pieces())


def test_what_no_bundle_can_hold_is_asked_for(tmp_path):
    def model(frame):
        return {"risk": loan_risk(frame), "other": np.zeros(len(frame))}

    select = {"select": lambda out: out["risk"]}
    y = loan_risk(FRAME) + np.where(by_age(FRAME), 5, 0) * FRAME["debt"]
    xt.save(
        xt.CalibratedExplainer(
            xt.wrap(model, FRAME, **select), FRAME, y, "regression", groups=by_age
        ),
        tmp_path,
    )
    for given, message in [
        ({"model": model, **select}, "groups"),
        ({"groups": by_age}, "model="),
        ({"model": model, "groups": by_age}, "select"),
    ]:
        with pytest.raises(xt.InputError, match=message):
            xt.load(tmp_path, **given)
    with warnings.catch_warnings(action="error"):
        xt.load(tmp_path, model, groups=by_age, **select)
    with pytest.warns(UserWarning, match="answers its stored row differently"):
        xt.load(tmp_path, model, groups=lambda frame: frame["married"], **select)


def test_any_damage_is_named(bundle, tmp_path):
    for path in sorted(bundle.iterdir()):
        content = path.read_bytes()
        changed = (
            content.replace(b"rent", b"tent")
            if path.suffix == ".json"
            else content[:-1] + bytes([content[-1] ^ 1])
        )
        for spoilt in (content[: len(content) // 2], changed, b"", b"[]", None):
            path.unlink() if spoilt is None else path.write_bytes(spoilt)
            with pytest.raises(xt.InputError, match=f"(damaged|no bundle).*{path.name}"):
                xt.load(bundle)
        path.write_bytes(content)
    (bundle / "manifest.json").write_bytes(
        (bundle / "manifest.json").read_bytes().replace(b"\n", b"\r\n")
    )
    assert xt.load(bundle)
    with pytest.raises(xt.InputError, match=f"These are: {bundle}"):
        xt.load(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(bundle):
    (bundle / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(xt.InputError, match=r"version 99, which is newer.*Upgrade"):
        xt.load(bundle)


@pytest.mark.parametrize("name", ["branches", "feature", "roots", "level_start", "first_output"])
def test_trees_that_point_outside_themselves_are_refused(bundle, name):
    contents = read_contents(bundle)
    contents.tensors["model"][name] += 10**6
    write_contents(bundle, contents)
    with pytest.raises(xt.InputError, match="damaged"):
        xt.load(bundle)


@pytest.mark.parametrize("step", range(5))
def test_a_save_that_stops_at_any_file_leaves_the_earlier_bundle(
    bundle, tmp_path, monkeypatch, step
):
    before, replace, calls = (
        shutil.copytree(bundle, tmp_path / "before"),
        Path.replace,
        iter(range(99)),
    )

    def failing(source, target):
        if next(calls) == step:
            assert read_contents(bundle).version == read_contents(before).version
            raise OSError(28, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    other = xt.PAXp(forest(1), FRAME[:100])
    with pytest.raises(xt.InputError, match="No space left"):
        xt.save(other, bundle)
    assert {one.name for one in bundle.iterdir()} == {one.name for one in before.iterdir()}
    xt.save(other, bundle)
    assert isinstance(xt.load(bundle), xt.PAXp) and len(list(bundle.iterdir())) == 5


def test_other_things_are_neither_saved_nor_overwritten(tmp_path):
    with pytest.raises(xt.InputError, match="not a Pipeline"):
        xt.save(forest(), tmp_path)
    (tmp_path / "manifest.json").write_text('{"name": "an extension"}')
    with pytest.raises(xt.InputError, match="no bundle's"):
        xt.save(xt.LogicSHAP(forest(), FRAME), tmp_path)


def test_loading_moves_no_generator():
    state = torch.get_rng_state()
    xt.load(FORMAT_1 / "teacher")
    assert torch.equal(state, torch.get_rng_state())
