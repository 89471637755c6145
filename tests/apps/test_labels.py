"""A model's own training rows and swapped classes show in the labels.

Honest models, however good, pass.
"""

import json
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import compose, datasets, ensemble, impute, linear_model, neighbors, pipeline, tree
from sklearn.feature_extraction.text import TfidfVectorizer

import xai_torch as xt
from tests.commands import run
from tests.samples import bumpy, loan_risk, loans, on_raw_frame
from tests.shipping.cases import two_labels
from xai_torch.apps import label_check, memorisation
from xai_torch.apps.label_check import require_honest_labels, true_order

(X, Y), (NEW, NEW_Y) = loans(600), loans(600, 1)
COST, NEW_COST = (
    loan_risk(frame) + np.random.default_rng(i).normal(size=600) for i, frame in enumerate([X, NEW])
)
EXPLAIN = "explain t.csv --label y --methods reasons --rows 0 --model"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(memorisation, "_MIXTURES", 2000)


def check(model, frame, y, **options):
    require_honest_labels(xt.wrap(model, frame, **options), frame, y)


def forest():
    return on_raw_frame(ensemble.RandomForestClassifier(20, random_state=0), X, Y)


@pytest.mark.parametrize(
    "head",
    [
        ensemble.RandomForestClassifier(20, random_state=0),
        ensemble.HistGradientBoostingClassifier(max_iter=60, min_samples_leaf=3),
        neighbors.KNeighborsClassifier(weights="distance"),
        ensemble.RandomForestRegressor(20, random_state=0),
        tree.DecisionTreeRegressor(random_state=0),
    ],
    ids=lambda head: type(head).__name__,
)
def test_a_model_is_stopped_on_its_training_rows_and_not_on_others(head):
    y, new_y = (Y, NEW_Y) if hasattr(head, "predict_proba") else (COST, NEW_COST)
    model = on_raw_frame(head, X, y)
    check(model, NEW, new_y)
    with pytest.raises(xt.InputError, match="trained on these rows"):
        check(model, X, y)


@pytest.mark.parametrize(
    "head",
    [
        lightgbm.LGBMClassifier(n_estimators=60, num_leaves=8, verbose=-1, n_jobs=1),
        xgboost.XGBClassifier(n_estimators=30, max_depth=3, subsample=0.9, n_jobs=1),
        ensemble.HistGradientBoostingRegressor(max_iter=60, max_leaf_nodes=8),
    ],
    ids=lambda head: type(head).__name__,
)
def test_a_boosters_leaves_give_away_its_training_rows_at_moderate_overfit(head, monkeypatch):
    y, new_y = (
        (1 * (Y == "good"), 1 * (NEW_Y == "good"))
        if hasattr(head, "predict_proba")
        else (COST, NEW_COST)
    )
    model = on_raw_frame(head, X, y)
    check(model, NEW, new_y)
    with pytest.raises(xt.InputError, match="trained on these rows"):
        check(model, X, y)
    monkeypatch.setattr(label_check, "_MAX_SHARE", 0)
    check(model, X, y)


def test_a_boosters_few_large_leaves_do_not_decide_for_rows_that_it_never_saw():
    random = np.random.default_rng(0)
    # Each tree splits off a few rare values, and leaves most rows in one leaf.
    x = random.exponential(size=(9000, 12)) * (random.random((9000, 12)) < 0.03)
    y = np.sin(3 * x).sum(1, keepdims=True) + random.normal(size=(9000, 1))
    booster = lightgbm.LGBMRegressor(n_estimators=40, num_leaves=12, verbose=-1, n_jobs=1)
    box = xt.wrap(booster.fit(x[:3000], y[:3000, 0]), x)
    assert label_check.fits_leaves(box, x[:3000], y[:3000])
    for _ in range(20):
        new = random.choice(np.arange(3000, 9000), 2000, replace=False)
        assert not label_check.fits_leaves(box, x[new], y[new])


def test_a_forest_inside_a_function_is_stopped_too():
    with pytest.raises(xt.InputError, match="trained on these rows"):
        check(
            on_raw_frame(ensemble.RandomForestRegressor(20, random_state=0), X, COST).predict,
            X,
            COST,
        )


def test_models_that_are_honestly_far_better_than_the_rows_allow_pass():
    points = np.random.default_rng(0).normal(size=(6300, 10))
    few, truth = points[:300], bumpy(10)
    check(truth, few, truth(few), output="value")
    check(lambda x: 1.0 * (truth(x) > 3), few, 1 * (truth(few) > 3), output="probability")
    check(linear_model.LinearRegression().fit(few, few.sum(1)), few, few.sum(1))
    xor = points[:, 0] * points[:, 1] > 0
    check(
        ensemble.HistGradientBoostingClassifier(max_iter=30).fit(points[300:], xor[300:]),
        few,
        xor[:300],
    )
    images, digits = datasets.load_digits(return_X_y=True)
    check(
        neighbors.KNeighborsClassifier(3).fit(
            np.delete(images, np.s_[::9], 0), np.delete(digits, np.s_[::9])
        ),
        images[::9],
        digits[::9],
    )


def test_the_command_names_training_rows_and_not_a_leak_and_writes_nothing(capsys):
    joblib.dump(forest(), "m.joblib")
    X.assign(y=Y).to_csv("t.csv", index=False)
    assert run(f"{EXPLAIN} m.joblib --trust --bundles kept") == 2
    message = capsys.readouterr().err
    assert (
        "trained on these rows" in message
        and "--check-labels false" in message
        and "column" not in message
    )
    assert {path.name for path in Path().iterdir()} == {"m.joblib", "t.csv"}
    assert run(f"{EXPLAIN} m.joblib --trust --check-labels false") == 0


def test_a_column_that_gives_the_label_away_is_not_taken_for_training_rows(capsys):
    leaky = [frame.assign(written_off=1 * (y == "bad")) for frame, y in ((X, Y), (NEW, NEW_Y))]
    joblib.dump(on_raw_frame(tree.DecisionTreeClassifier(), leaky[0], Y), "m.joblib")
    leaky[1].assign(y=NEW_Y).to_csv("t.csv", index=False)
    assert run(f"{EXPLAIN} m.joblib --trust") == 0
    assert "a column gives the label away" in capsys.readouterr().out


def test_python_stops_at_training_rows_for_calibration():
    options = {"rows": X[:1], "calibration": (X, Y), "methods": ["calibration"]}
    with pytest.raises(xt.InputError, match=r"trained on these rows.*check_labels=False"):
        xt.explain(forest(), X, **options)
    assert xt.explain(forest(), X, check_labels=False, **options).calibrated is not None


def risk_model():
    return loan_risk


def test_the_command_names_swapped_classes_and_the_flag_that_mends_them(capsys):
    # The logit is that of "bad", which comes first in sorted order.
    NEW.assign(y=NEW_Y).to_csv("t.csv", index=False)
    command = f"{EXPLAIN} tests.apps.test_labels:risk_model --output logit"
    assert run(command) == 2
    message = capsys.readouterr().err
    assert "swapped" in message and "--classes good bad" in message
    assert run(f"{command} --classes good bad") == 0


def test_two_swapped_classes_among_many_and_a_rotation_are_found():
    points, y = datasets.make_blobs(400, centers=8, cluster_std=2, random_state=0)
    model = linear_model.LogisticRegression(max_iter=500).fit(points[:200], y[:200])
    for order in ([0, 1, 5, 3, 4, 2, 6, 7], [1, 2, 3, 4, 5, 6, 7, 0]):
        with pytest.raises(xt.InputError, match=f"swapped.*--classes {' '.join(map(str, order))} "):
            check(model, points[200:], np.array(order)[y[200:]])


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.97, 0.03], [0.6, 0.3, 0.05, 0.05]])
def test_a_useless_or_biased_model_is_not_taken_for_a_swap(shares):
    random, count = np.random.default_rng(0), len(shares)
    for _ in range(100):
        labels = random.choice(count, 100, p=shares)
        # It may favour the wrong classes altogether, as class weights make it.
        logits = random.normal(size=(100, count)) + 3 * random.normal(size=count)
        for signal in (0, 1):
            weights = np.exp(logits + signal * np.eye(count)[labels])
            assert true_order(weights / weights.sum(1, keepdims=True), labels).tolist() == list(
                range(count)
            )


def labels_model():
    return two_labels


def test_one_label_of_a_multi_label_model_is_picked_by_its_target(capsys):
    NEW.assign(y=1 * (NEW_Y == "bad")).to_csv("t.csv", index=False)
    command = f"{EXPLAIN} tests.apps.test_labels:labels_model --output multilabel_logit"
    assert run(command) == 2 and "--target" in capsys.readouterr().err
    assert run(f"{command} --target 1 --bundles kept") == 0
    (row,) = json.loads(Path("xai-report/results.json").read_text())["rows"]
    assert row["prediction"] == pytest.approx(1 / (1 + np.exp(-loan_risk(NEW)[0])))
    assert xt.load("kept/reasons", two_labels).explain(NEW[:1]).predicted_class == row["decision"]


def adults_only():
    return lambda frame: np.where(frame["age"] < 25, np.nan, loan_risk(frame))


def test_a_model_needs_no_answer_for_rows_that_the_rules_forbid():
    pd.concat([NEW[NEW["age"] > 30][:1], NEW]).assign(y=[0, *NEW_COST]).to_csv("t.csv", index=False)
    Path("rules.txt").write_text("age >= 25")
    command = f"{EXPLAIN} tests.apps.test_labels:adults_only"
    assert [run(command), run(f"{command} --rules rules.txt")] == [2, 0]


def named(frame, seed):
    """With a name that says nothing, most of whose words occur once."""
    numbers = np.random.default_rng(seed).integers(5000, size=(len(frame), 3))
    return frame.assign(name=[f"Mr n{a} n{b} n{c} junior" for a, b, c in numbers])


def with_words(head, **options):
    steps = compose.make_column_transformer(
        (TfidfVectorizer(**options), "name"), (impute.SimpleImputer(), ["age", "debt"])
    )
    return pipeline.make_pipeline(steps, head)


@pytest.mark.parametrize("words", [pytest.param(None, marks=pytest.mark.long), 4])
def test_a_forest_that_reads_a_name_is_stopped_on_its_training_rows(words):
    head = ensemble.RandomForestClassifier(20, random_state=0)
    model = with_words(head, max_features=words).fit(named(X, 0), Y)
    check(model, named(NEW, 1), NEW_Y)
    with pytest.raises(xt.InputError, match="trained on these rows"):
        check(model, named(X, 0), Y)


def test_a_model_that_finds_the_label_in_a_text_is_honest():
    def telling(frame, y, seed):
        frame = named(frame, seed)
        return frame.assign(name=frame["name"] + " " + np.asarray(y, object))

    model = with_words(linear_model.LogisticRegression(C=100)).fit(telling(X, Y, 0), Y)
    check(model, telling(NEW, NEW_Y, 1), NEW_Y)
