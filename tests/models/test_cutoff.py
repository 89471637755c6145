"""A cutoff moves every decision, and leaves every exact algorithm in place."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from lightgbm import LGBMClassifier
from sklearn import ensemble, linear_model, neighbors, svm, tree
from sklearn.base import clone
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.multiclass import OutputCodeClassifier
from sklearn.pipeline import make_pipeline

import xai_torch as xt
from tests.commands import run
from tests.oracles.reasons import Domain, Subsets, members
from tests.samples import loans, on_raw_frame

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.integers(0, 3, (300, 4)), columns=list("abcd"))
Y = (X @ [1.2, -0.9, 0.6, 0.3] + RANDOM.logistic(size=300) > 1.4).astype(int)
MODELS = {
    "tree": tree.DecisionTreeClassifier(max_depth=4, random_state=0),
    "forest": ensemble.RandomForestClassifier(5, max_depth=4, random_state=0),
    "booster": ensemble.GradientBoostingClassifier(n_estimators=8, learning_rate=0.5),
    "xgboost": xgboost.XGBClassifier(n_estimators=8, max_depth=2),
    "logistic": linear_model.LogisticRegression(),
}


def by_cutoff(model, cutoff):
    return lambda rows: (model.predict_proba(rows)[:, 1] >= cutoff).astype(int)


def assert_reasons_are_exact(box, predict, rows):
    domain = Domain(X, predict)
    np.testing.assert_array_equal(box.predict(domain.points), domain.outcomes)
    prover = xt.PAXp(box, X, delta=1, search="minimum")
    proofs, contrasts = prover.explain(rows), prover.contrast(rows)
    for i in range(len(rows)):
        truth = Subsets(domain, rows.iloc[i])
        assert truth.is_as_claimed(members(proofs.mask[i]), "minimum", 1, np.ones(4))
        listed = prover.enumerate(rows[i : i + 1])
        for found, expected in (listed.axps, truth.axps), (listed.cxps, truth.cxps):
            assert {frozenset(map(X.columns.get_loc, names)) for names in found} == expected
    assert (predict(box.schema.decode(contrasts.witnesses)) != predict(rows)).all()


@pytest.mark.parametrize("name", MODELS)
def test_proofs_hold_under_a_cutoff_that_a_row_sits_on(name):
    model = clone(MODELS[name]).fit(X, Y)
    chances = model.predict_proba(X)[:, 1]
    on_it = np.abs(chances - 0.25).argmin()
    cutoff = float(chances[on_it])
    box = xt.wrap(model, X, cutoff=cutoff)
    assert box.cutoff == cutoff and box.predict(X)[on_it] == 1 != model.predict(X)[on_it]
    assert_reasons_are_exact(box, by_cutoff(model, cutoff), X.iloc[[on_it, 0, 1, 2]])


def test_a_booster_with_a_logit_for_each_class_follows_the_cutoff():
    settings = {"objective": "multi:softprob", "num_class": 2, "max_depth": 2}
    booster = xgboost.train(settings, xgboost.DMatrix(X, Y), 4)

    def predict(rows):
        return (booster.predict(xgboost.DMatrix(rows))[:, 1] >= 0.3).astype(int)

    assert_reasons_are_exact(xt.wrap(booster, X, cutoff=0.3), predict, X[:4])


@pytest.mark.parametrize("name", ["tree", "logistic"])
def test_precision_stays_exact_under_a_cutoff(name):
    model = clone(MODELS[name]).fit(X, Y)
    paxp = xt.PAXp(xt.wrap(model, X, cutoff=0.75), X, delta=0.8)
    reasons, domain = paxp.explain(X[:12]), Domain(X, by_cutoff(model, 0.75))
    expected = [domain.precision(X.iloc[i], reasons.mask[i].numpy()) for i in range(12)]
    assert reasons.confidence == 1
    np.testing.assert_allclose(reasons.precision, expected, atol=1e-9 if name == "tree" else 2e-3)
    with pytest.raises(xt.InputError):
        xt.PAXp(model, X, delta=0.8).widen(reasons)


@pytest.mark.parametrize("cutoff", [0.1, 0.3, 0.5, 0.7])
def test_tied_votes_go_to_the_second_class(cutoff):
    frame = X.drop_duplicates()
    model = ensemble.RandomForestClassifier(10, random_state=0).fit(frame, Y[frame.index])
    tied = frame[model.predict_proba(frame)[:, 1] == cutoff][:2]
    assert len(tied)
    assert_reasons_are_exact(xt.wrap(model, X, cutoff=cutoff), by_cutoff(model, cutoff), tied)


def test_a_float32_probability_is_at_the_cutoff_that_it_prints_as():
    rows = torch.tensor([[0.7], [0.69999], [0.9]])
    box = xt.wrap(torch.nn.Identity(), rows, output="probability", cutoff=0.7)
    assert box.predict(rows).tolist() == [1, 0, 1]


def test_a_cutoff_replaces_the_rule_of_a_model_on_the_host():
    model = neighbors.KNeighborsClassifier(10).fit(X, Y)
    thresholded = FixedThresholdClassifier(model, threshold=0.8).fit(X, Y)
    for one in model, thresholded:
        found = xt.wrap(one, X, cutoff=0.3).predict(X)
        np.testing.assert_array_equal(found, by_cutoff(model, 0.3)(X))


@pytest.mark.parametrize(
    "model",
    [
        FixedThresholdClassifier(MODELS["tree"], threshold=0.25),
        FixedThresholdClassifier(MODELS["forest"], threshold=0.7, pos_label=0),
        FixedThresholdClassifier(MODELS["logistic"], threshold=0.7, pos_label=0),
        FixedThresholdClassifier(svm.LinearSVC(), threshold=-0.4),
        FixedThresholdClassifier(
            MODELS["booster"], threshold=1.0, response_method="decision_function"
        ),
        make_pipeline(FixedThresholdClassifier(MODELS["xgboost"], threshold=0.3)),
        TunedThresholdClassifierCV(LGBMClassifier(n_estimators=8, verbose=-1), scoring="f1", cv=2),
    ],
    ids=["tree", "first of a forest", "first", "margin", "log-odds", "in a pipeline", "tuned"],
)
def test_a_threshold_classifier_is_converted(model):
    box = xt.wrap(model.fit(X, Y), X)
    assert not box.on_host and box.cutoff != 0.5
    assert_reasons_are_exact(box, model.predict, X[:3])


@pytest.mark.parametrize("inner", [svm.LinearSVC(), svm.SVC()], ids=["converted", "on the host"])
@pytest.mark.parametrize("positive", [0, 1])
def test_a_threshold_on_a_margin_is_stated_as_that_margin(inner, positive, tmp_path):
    model = FixedThresholdClassifier(inner, threshold=-0.4, pos_label=positive).fit(X, Y)
    assert xt.wrap(model, X).cutoff is None
    explainer = xt.PAXp(model, X, delta=0.6)
    stated = f'"{positive}" where the model\'s own margin for it is at least the cutoff, -0.4.'
    for one in explainer, xt.load(xt.save(explainer, tmp_path), model):
        assert one.explain(X[:1]).notes[-1].endswith(stated)
    with pytest.raises(xt.InputError, match="gives margins"):
        xt.wrap(model, X, cutoff=0.3)


@pytest.mark.filterwarnings("error:.*runs on the host")
def test_a_large_threshold_on_a_margin_loses_no_digits():
    model = FixedThresholdClassifier(linear_model.Perceptron(eta0=5), threshold=35.5).fit(X, Y)
    np.testing.assert_array_equal(xt.wrap(model, X).predict(X), model.predict(X))


def test_a_threshold_that_is_no_probability_stays_on_the_host():
    booster = ensemble.GradientBoostingClassifier(loss="exponential", n_estimators=5)
    model = FixedThresholdClassifier(booster, threshold=0.1, response_method="decision_function")
    box = xt.wrap(model.fit(X, Y), X)
    assert box.on_host and box.cutoff is None
    np.testing.assert_array_equal(box.predict(X), model.predict(X))


def test_every_result_follows_the_cutoff_and_states_it(method):
    model = clone(MODELS["logistic"]).fit(X, Y)
    result = method.build(xt.wrap(model, X, cutoff=0.2), X, Y).explain(X[:40])
    decided = by_cutoff(model, 0.2)(X[:40])
    if hasattr(result, "terms"):
        decided = (result.predictions.sigmoid() >= 0.2).long()
    assert (np.asarray(decided) != model.predict(X[:40])).any()
    assert result.predicted_class.tolist() == decided.tolist()
    assert sum("the cutoff, 0.2." in note for note in result.notes) == 1


@pytest.mark.parametrize("inner", [MODELS["tree"], neighbors.KNeighborsClassifier(10)])
def test_a_cutoff_survives_a_refit_a_pickle_and_a_bundle(inner, tmp_path):
    model = clone(inner).fit(X[:100], Y[:100])
    explainer = xt.PAXp(xt.wrap(model, X, cutoff=0.2), X, delta=0.6)
    model.fit(X, Y)
    bundle = xt.save(explainer, tmp_path)
    for one in explainer, pickle.loads(pickle.dumps(explainer)), xt.load(bundle, model):
        found = one.explain(X[:20]).predicted_class
        np.testing.assert_array_equal(found, by_cutoff(model, 0.2)(X[:20]))
    with pytest.raises(xt.InputError, match=r"its cutoff is 0\.4, and the bundle's is 0\.2"):
        xt.load(bundle, xt.wrap(model, X, cutoff=0.4))


def test_a_surrogate_keeps_the_cutoff_in_a_bundle(tmp_path):
    model = clone(MODELS["tree"]).fit(X, Y)
    nim = xt.MetaANOVA(xt.wrap(model, X, cutoff=0.2), X, samples=100).fit(steps=12)
    result = xt.load(xt.save(nim, tmp_path), model).explain(X)
    assert result.predicted_class.tolist() == (result.predictions >= 0.2).long().tolist()
    assert ((result.predictions >= 0.2) & (result.predictions < 0.5)).any()


def test_a_models_own_threshold_is_followed(tmp_path):
    frame, labels = loans()
    model = FixedThresholdClassifier(
        on_raw_frame(clone(MODELS["logistic"]), frame, labels), threshold=0.3
    )
    box = xt.wrap(model, frame)
    bundle = xt.save(xt.PAXp(box, frame), tmp_path)
    model.set_params(threshold=0.8)
    assert not box.on_host and box.cutoff == 0.8
    np.testing.assert_array_equal(box.predict(frame), model.predict(frame))
    with pytest.raises(xt.InputError, match="not the model"):
        xt.load(bundle, model)


@pytest.mark.parametrize(
    ("model", "labels", "cutoff", "cause"),
    [
        (linear_model.Ridge(), Y, 0.3, "this is a regressor"),
        (MODELS["tree"], X["a"], 0.3, "has 3 classes"),
        (OutputCodeClassifier(MODELS["logistic"], random_state=0), Y, 0.3, "labels alone"),
        (svm.LinearSVC(), Y, 0.3, "margins.*FixedThresholdClassifier.*CalibratedClassifierCV"),
        (linear_model.RidgeClassifier(), Y, 0.3, "gives margins"),
        (make_pipeline(svm.SVC()), Y, 0.3, "gives margins"),
        *[(MODELS["tree"], Y, bad, r"in \(0, 1\)") for bad in (0, 1, 30, np.nan, "0.3")],
    ],
)
def test_a_cutoff_that_cannot_apply_is_refused(model, labels, cutoff, cause):
    with pytest.raises(xt.InputError, match=cause):
        xt.explain(clone(model).fit(X, labels), X, cutoff=cutoff)


def test_the_command_and_its_bundles_decide_by_the_cutoff(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = clone(MODELS["logistic"]).fit(X, Y)
    X.assign(y=Y).to_csv("t.csv", index=False)
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(model))
    flags = "--model m.pkl --trust --check-labels false --methods calibration --bundles b"
    assert run(f"explain t.csv --label y --cutoff 0.1 {flags}") == 0
    text = capsys.readouterr().out
    assert 'Cutoff: The decision is "y = 1" where' in text and "learnt little" not in text
    record = json.loads((tmp_path / "xai-report/results.json").read_text())["model"]
    decided = by_cutoff(model, 0.1)(X)
    assert record["cutoff"] == 0.1
    assert record["test_score"]["value"] == pytest.approx((decided == Y).mean(), abs=0.05)

    assert run("batch b/calibration t.csv --out o.csv") == 0
    assert "the cutoff, 0.1." in capsys.readouterr().out
    found = pd.read_csv("o.csv").groupby("row")["predicted_class"].first()
    np.testing.assert_array_equal(found, decided)
