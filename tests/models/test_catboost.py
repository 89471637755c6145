import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from catboost import (
    CatBoost,
    CatBoostClassifier,
    CatBoostRanker,
    CatBoostRegressor,
    Pool,
    sum_models,
)
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import xai_torch as xt
from tests.models.libraries import assert_same_as_library, edgy_rows, mixed_table
from tests.oracles.shapley import interaction_matrix
from xai_torch.apps.cli import main
from xai_torch.data.level_hashes import level_hash
from xai_torch.models import grids
from xai_torch.models.lowering import diagrams

pytestmark = pytest.mark.filterwarnings("error:.*runs on the host")
long = pytest.mark.long

QUIET = {"verbose": 0, "thread_count": 1, "allow_writing_files": False, "depth": 4}
FRAME, SCORE = mixed_table(0)
FRAME["town"] = FRAME["town"].fillna("none")
SCORE = SCORE + 3 * (FRAME["town"].isin(["a", "c"]) == (FRAME["zone"] > 12)).to_numpy()
SCORE -= np.median(SCORE)
CATEGORIES = ["town", "zone", "flag"]
TARGETS = {
    "two": np.where(SCORE > 0, "yes", "no"),
    "three": np.digitize(SCORE, [-1, 1]),
    "value": SCORE,
    "positive": np.exp(SCORE / 3),
    "share": 1 / (1 + np.exp(-SCORE)),
    "targets": np.column_stack([SCORE, 5 + SCORE**2]),
}


def fitted(target="two", kind=None, frame=FRAME, **options):
    kind = kind or (CatBoostClassifier if target in ("two", "three") else CatBoostRegressor)
    categories = [name for name in CATEGORIES if name in frame]
    # Under 200 rounds, CatBoost combines no features unless it is asked to.
    usual = {"iterations": 20, "max_ctr_complexity": 4, "cat_features": categories}
    return kind(**QUIET | usual | options).fit(frame, TARGETS[target])


def strange_rows(box):
    rows = edgy_rows(box, FRAME, 500)
    rows.loc[::7, "town"], rows.loc[::5, "zone"] = "elsewhere", -1
    return rows


def saved(model, folder, **options):
    model.save_model(str(folder / "model.json"), "json", **options)
    return json.loads((folder / "model.json").read_text())


@pytest.fixture(scope="module")
def model():
    return fitted()


def test_the_usual_model_has_every_kind_of_split(model, tmp_path):
    info = saved(model, tmp_path)["features_info"]
    kinds = {tuple(part["combination_element"] for part in ctr["elements"]) for ctr in info["ctrs"]}
    level = "cat_feature_value"
    assert {(level,), (level, level), (level, "float_feature")} <= kinds
    assert any("values" in category for category in info["categorical_features"])


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("two", {}),
        ("three", {}),
        ("two", {"grow_policy": "Lossguide", "nan_mode": "Max"}),
        ("positive", {"loss_function": "Poisson", "one_hot_max_size": 5}),
        *(
            pytest.param(*case, marks=long)
            for case in [
                ("two", {"nan_mode": "Max"}),
                ("two", {"loss_function": "MultiClass"}),
                ("two", {"one_hot_max_size": 255}),
                ("two", {"depth": 1}),
                ("two", {"iterations": 300, "depth": 6}),
                ("two", {"auto_class_weights": "Balanced", "boosting_type": "Ordered"}),
                ("share", {"kind": CatBoostClassifier, "loss_function": "CrossEntropy"}),
                ("three", {"loss_function": "MultiClassOneVsAll"}),
                ("three", {"grow_policy": "Depthwise"}),
                ("value", {"simple_ctr": ["Borders:TargetBorderCount=3", "Counter"]}),
                ("value", {"combinations_ctr": ["Buckets", "BinarizedTargetMeanValue"]}),
                *(
                    ("value", {"loss_function": name})
                    for name in ("RMSE", "MAE", "Quantile:alpha=0.8", "Huber:delta=1", "LogCosh")
                ),
                ("value", {"loss_function": "MultiQuantile:alpha=0.1,0.9"}),
                ("value", {"loss_function": "RMSEWithUncertainty"}),
                ("positive", {"loss_function": "Tweedie:variance_power=1.5"}),
                ("positive", {"loss_function": "Cox"}),
                ("targets", {"loss_function": "MultiRMSE"}),
            ]
        ),
    ],
)
def test_a_converted_model_answers_as_catboost_does(target, options):
    model = fitted(target, **options)
    box = xt.wrap(model, FRAME)
    rows = strange_rows(box)
    if target == "three":
        np.testing.assert_array_equal(box.predict(rows), model.predict(rows)[:, 0])
        np.testing.assert_allclose(box.predict_proba(rows), model.predict_proba(rows), 0, 1e-12)
        assert not box.on_host
    elif options.get("loss_function") == "MultiClass":
        np.testing.assert_allclose(box.predict_proba(rows), model.predict_proba(rows), 0, 1e-12)
    else:
        assert_same_as_library(box, model, rows)


@long
def test_a_ranker_a_bare_model_a_sum_and_several_labels():
    options = QUIET | {"iterations": 10, "cat_features": CATEGORIES}
    ranker = CatBoostRanker(**options).fit(FRAME, TARGETS["three"], group_id=np.arange(400) // 10)
    poisson = CatBoost(options | {"loss_function": "Poisson"}).fit(FRAME, TARGETS["positive"])
    numbers = FRAME.iloc[:, :4]
    both = sum_models([fitted("value", frame=numbers, random_seed=i) for i in (0, 1)], [0.3, 0.7])
    for regressor, table in ((ranker, FRAME), (poisson, FRAME), (both, numbers)):
        assert_same_as_library(xt.wrap(regressor, table), regressor, table)

    bare = CatBoost(options | {"loss_function": "Logloss"}).fit(FRAME, TARGETS["two"])
    box = xt.wrap(bare, FRAME)
    assert not box.on_host and (box.predict(FRAME) == bare.predict(FRAME, "Class")).all()
    np.testing.assert_allclose(box.predict_proba(FRAME), bare.predict(FRAME, "Probability"))

    labels = np.column_stack([SCORE > 0, SCORE > 1, FRAME["flag"]]) * 1
    several = CatBoostClassifier(loss_function="MultiLogloss", **options).fit(FRAME, labels)
    assert_same_as_library(xt.wrap(several, FRAME), several, FRAME)


@long
@pytest.mark.parametrize("form", ["array", "categorical", "reordered"])
def test_other_forms_of_the_table(form):
    table = FRAME.astype(dict.fromkeys(CATEGORIES, "category")) if form == "categorical" else FRAME
    table = table.to_numpy(object) if form == "array" else table
    model = CatBoostRegressor(iterations=20, cat_features=[4, 5, 6], **QUIET).fit(table, SCORE)
    given = table.iloc[:, ::-1].assign(note="extra") if form == "reordered" else table
    box = xt.wrap(model, given)
    assert not box.on_host and box.schema.features[5].levels is not None
    np.testing.assert_allclose(box.predict(given), model.predict(table))


@long
def test_categories_in_an_array_of_integers():
    table = np.column_stack([FRAME["zone"], 10 * FRAME["steps"], FRAME["flag"]]).astype(int)
    model = CatBoostRegressor(iterations=20, cat_features=[0], **QUIET).fit(table, SCORE)
    assert_same_as_library(xt.wrap(model, table), model, table)


@long
@pytest.mark.parametrize("mode", ["Min", "Max"])
def test_infinities_beside_missing_values(mode):
    tiny = FRAME["tiny"].mask(SCORE > 3, np.inf).mask(SCORE < -3, -np.inf)
    frame = FRAME.assign(tiny=tiny)
    model = fitted(frame=frame, nan_mode=mode)
    assert_same_as_library(xt.wrap(model, frame), model, frame)


def test_behind_the_steps_of_a_pipeline():
    frame = mixed_table(0)[0][["huge", "marked", "town", "zone"]]
    steps = make_column_transformer(
        (SimpleImputer(strategy="constant", fill_value="none"), ["town"]),
        (OrdinalEncoder(dtype=int), ["zone"]),
        (OneHotEncoder(handle_unknown="ignore"), ["town"]),
        (make_pipeline(SimpleImputer(missing_values=-999), StandardScaler()), ["marked", "huge"]),
    )
    last = CatBoostClassifier(iterations=20, cat_features=[0, 1], max_ctr_complexity=4, **QUIET)
    model = make_pipeline(steps, last).fit(frame, TARGETS["two"])
    box = xt.wrap(model, frame)
    rows = edgy_rows(box, frame, 500)
    rows.loc[::7, "town"] = "elsewhere"
    assert_same_as_library(box, model, rows)


def test_levels_that_the_model_knows_but_the_data_lacks(model, tmp_path):
    few = FRAME[FRAME["town"].isin(["a", "b"]) & (FRAME["zone"] < 70)]
    box = xt.wrap(model, few)
    assert len(box.schema.features[4].levels) == 2
    assert_same_as_library(box, model, strange_rows(box))

    rows = FRAME[(FRAME["town"] == "f") & (FRAME["zone"] == 999)][:2].copy()
    rows.iloc[1, 4] = "elsewhere"
    xt.save(xt.LogicSHAP(model, few, target="yes"), tmp_path / "bundle")
    result = xt.load(tmp_path / "bundle").explain(rows)
    np.testing.assert_allclose(result.predictions, model.predict(rows, "RawFormulaVal"))
    assert not result.caution[0] and "elsewhere" in result.caution[1]
    assert "f" in result.to_frame().to_numpy()


def test_a_column_that_the_model_never_met_is_pointed_out(model):
    with pytest.warns(UserWarning, match="100% of the rows, column 'town' has a value"):
        xt.wrap(model, FRAME.assign(town=FRAME["town"] + " city"))


def test_a_missing_level_is_refused_by_name(model):
    with pytest.raises(xt.InputError, match="'town' is missing"):
        xt.wrap(model, FRAME).predict(FRAME[:2].assign(town=None))


def test_hashes_are_those_of_catboost(tmp_path):
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("abé 1"), size)) for size in range(200)]
    pool = Pool([[text] for text in texts], np.arange(200), cat_features=[0])
    listed = saved(CatBoostRegressor(1, **QUIET).fit(pool), tmp_path, pool=pool)["features_info"]
    theirs = {one["value"]: one["hash"] for one in listed["cat_features_hash"]}
    assert {text: level_hash(text) % 2**32 for text in texts} == theirs


def coalition_values(model, row, background, groups):
    frames = []
    for coalition in range(2 ** len(groups)):
        kept = [name for i, group in enumerate(groups) if coalition >> i & 1 for name in group]
        frames.append(background.assign(**{name: row[name].iloc[0] for name in kept}))
    outputs = model.predict(pd.concat(frames), "RawFormulaVal")
    return outputs.reshape(len(frames), len(background), -1)[..., -1].mean(1)


@pytest.mark.parametrize(
    ("target", "players", "by_grids"),
    [
        ("two", {"both": ["steps", "town"]}, True),
        pytest.param("two", None, True, marks=long),
        pytest.param("three", None, True, marks=long),
        pytest.param("two", None, False, marks=long),
    ],
)
def test_values_and_pairs_are_those_of_the_definition(target, players, by_grids, monkeypatch):
    monkeypatch.setattr(grids, "_FEWEST_NODES", 0 if by_grids else np.inf)
    model, background = fitted(target, iterations=40), FRAME[:60]
    box = xt.wrap(model, FRAME)
    assert (box.core.grids is not None) == by_grids
    rows = strange_rows(box).iloc[[0, 401, 402]]
    explainer = xt.LogicSHAP(box, background, players=players, target=model.classes_[-1])
    pairs, values = explainer.interactions(rows), explainer.explain(rows)
    groups = [(players or {}).get(name, [name]) for name in values.feature_names]
    for i in range(len(rows)):
        worth = coalition_values(model, rows[i : i + 1], background, groups)
        matrix = np.array(interaction_matrix(worth, len(groups)))
        np.testing.assert_allclose(pairs.values[i], matrix, atol=1e-12)
        np.testing.assert_allclose(values.values[i], matrix.sum(1), atol=1e-12)
        np.testing.assert_allclose(values.base_values[i], worth[0])


@long
def test_grids_give_the_error_bars_of_patterns(model, monkeypatch):
    results = []
    for fewest in (0, np.inf):
        monkeypatch.setattr(grids, "_FEWEST_NODES", fewest)
        results.append(xt.LogicSHAP(model, FRAME, background=80).explain(FRAME[:50]))
    assert results[0].stderr.max() > 0
    torch.testing.assert_close(results[0].values, results[1].values)
    torch.testing.assert_close(results[0].stderr, results[1].stderr)


@long
def test_grids_answer_on_any_device(model, device, monkeypatch):
    monkeypatch.setattr(grids, "_FEWEST_NODES", 0)
    monkeypatch.setattr("xai_torch.host_jobs.MOST_ROWS", 0)
    result = xt.LogicSHAP(xt.wrap(model, FRAME, device=device), FRAME).explain(FRAME[:9])
    assert result.values.device.type == torch.device(device).type
    expected = xt.LogicSHAP(model, FRAME).explain(FRAME[:9])
    torch.testing.assert_close(result.values.cpu(), expected.values)


@long
def test_a_proof_holds_for_catboost_itself(model):
    reasons = xt.PAXp(model, FRAME, delta=1).explain(FRAME[:10])
    others = pd.DataFrame({name: np.random.default_rng(j).choice(column, 3000)
                           for j, (name, column) in enumerate(FRAME.items())})  # fmt: skip
    assert not reasons.mask.all()
    for i, mask in enumerate(reasons.mask.numpy()):
        mixed = others.assign(**{name: FRAME[name][i] for name in FRAME.columns[mask]})
        assert set(model.predict(mixed)) == {model.predict(FRAME[i : i + 1])[0]}


def reverse_leaves(model):
    model.set_leaf_values(model.get_leaf_values()[::-1].copy())
    # Until this, CatBoost itself predicts with the old leaves.
    model.set_scale_and_bias(*model.get_scale_and_bias())


@long
def test_a_changed_model_is_followed():
    model = fitted()
    box = xt.wrap(model, FRAME)
    changes = [
        lambda: model.shrink(12, 2),
        lambda: model.set_scale_and_bias(-0.5, 0.25),
        lambda: reverse_leaves(model),
        lambda: model.set_probability_threshold(0.55),
        lambda: model.fit(FRAME, TARGETS["two"][::-1]),
    ]
    for change in changes:
        change()
        assert_same_as_library(box, model, FRAME)


@long
def test_what_cannot_be_converted_runs_on_the_host(model, monkeypatch):
    frame = FRAME.assign(note=np.where(SCORE > 1, "very late again", "quite fine") + " " + "today")
    reader = CatBoostClassifier(5, text_features=["note"], cat_features=CATEGORIES, **QUIET)
    monkeypatch.setattr(diagrams, "_MOST_ENTRIES", 100)
    cases = (reader.fit(frame, TARGETS["two"]), "text and embedding"), (model, "too many levels")
    for hosted, cause in cases:
        box = xt.wrap(hosted, frame)
        assert box.on_host and cause in box.notes[-1]
        table = frame[hosted.feature_names_]
        np.testing.assert_allclose(box.predict_proba(frame), hosted.predict_proba(table))


@long
def test_an_embedding_is_one_feature_on_the_host():
    vectors = np.random.default_rng(0).normal(size=(100, 4))
    frame = pd.DataFrame({"size": SCORE[:100], "vector": list(vectors)})
    model = CatBoostClassifier(5, embedding_features=["vector"], **QUIET)
    model.fit(frame, frame["size"] + 3 * vectors[:, 0] > 0)
    result = xt.LogicSHAP(model, frame[:50], target=True).explain(frame[90:])
    total = result.base_values + result.values.sum(1)
    np.testing.assert_allclose(total, model.predict(frame[90:], "RawFormulaVal"))


@pytest.mark.parametrize(
    ("target", "form"), [("two", "cbm"), pytest.param("positive", "json", marks=long)]
)
def test_a_file_needs_no_trust(target, form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # To CatBoost, these are levels like any other.
    frame = FRAME.replace({"town": {"none": "?", "b": "NA"}})
    model = fitted(target, frame=frame, **({} if target == "two" else {"loss_function": "Poisson"}))
    model.save_model(f"model.{form}", form)
    frame.assign(y=TARGETS[target]).to_csv("table.csv", index=False)
    rows = [int(np.argmax(frame["town"] == level)) for level in ("a", "?", "NA")]
    flags = f"--label y --methods shapley --model model.{form} --bundles bundles --rows"
    assert main(["explain", "table.csv", *flags.split(), *map(str, rows)]) == 0
    results = json.loads((tmp_path / "xai-report/results.json").read_text())
    expected = model.predict_proba(frame)[:, 1] if target == "two" else model.predict(frame)
    assert not results["model"]["on_host"] and not (tmp_path / "catboost_info").exists()
    np.testing.assert_allclose([row["prediction"] for row in results["rows"]], expected[rows], 1e-5)


@long
def test_a_bundle_works_without_importing_catboost(model, tmp_path):
    xt.save(xt.LogicSHAP(model, FRAME), tmp_path / "bundle")
    code = (
        "import sys, xai_torch as xt, xai_torch.apps.deployed, xai_torch.models.estimators\n"
        f"xt.load({str(tmp_path / 'bundle')!r})\n"
        "assert 'catboost' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@long
def test_german_credit_with_default_settings(public_data):
    table = pd.read_csv(public_data / "german_credit.csv")
    labels, texts = table.pop("credit_risk"), list(table.select_dtypes(exclude="number"))
    model = CatBoostClassifier(cat_features=texts, **QUIET | {"depth": 6, "iterations": 300})
    model.fit(table[:800], labels[:800])
    result = xt.LogicSHAP(model, table[:30], target="good").explain(table)
    assert "exact" in " ".join(result.notes)
    total = result.base_values + result.values.sum(1)
    np.testing.assert_allclose(total, model.predict(table, "RawFormulaVal"), atol=1e-10)
