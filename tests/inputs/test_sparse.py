"""Sparse tables: absent entries keep their meaning, and a wide one is never dense."""

import json
import math
import pickle
import tracemalloc
from itertools import combinations

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost as xgb
from scipy import sparse
from sklearn.ensemble import RandomForestRegressor, VotingRegressor
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import MultinomialNB
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder

import xai_torch as xt
from tests.explainers import assert_same
from xai_torch.data.feature_box import FeatureBox
from xai_torch.data.features import Feature
from xai_torch.rules.conditions import describe_box

RANDOM = np.random.default_rng(0)
DENSE = RANDOM.normal(size=(120, 5)) * (RANDOM.random((120, 5)) < 0.4)
NARROW = sparse.csr_matrix(DENSE)
Y = DENSE[:, 0] + 2 * (DENSE[:, 1] != 0) * (1 + (DENSE[:, 2] > 0))
WITH_ZEROS = NARROW.copy()
WITH_ZEROS.data[::3] = 0


def bag_of(width):
    """The same entries, far apart, and two more in each row."""
    stored, random = NARROW.tocoo(), np.random.default_rng(1)
    rows = np.r_[stored.row, np.arange(120), np.arange(120)]
    columns = np.r_[stored.col * (width // 5), 1 + random.choice(width // 5 - 1, 240, False)]
    return sparse.csr_matrix((np.r_[stored.data, np.ones(240)], (rows, columns)), (120, width))


BAG = bag_of(2500)


def totals(result):
    return result.base_values + result.values.sum(1)


@pytest.mark.parametrize(
    "kind", ["csr_array", "csc_matrix", "coo_array", "lil_matrix", "dok_array"]
)
@pytest.mark.parametrize("table", [NARROW, BAG], ids=["narrow", "wide"])
def test_a_function_gets_the_same_class_and_dtype(kind, table):
    given = getattr(sparse, kind)

    def function(x):
        assert (type(x), x.dtype) == (given, np.float32)
        return x.tocsr().power(2).sum(1)

    explainer = xt.LogicSHAP(function, given(table, dtype=np.float32), background=2)
    result = explainer.explain(given(table[:2], dtype=np.float32))
    np.testing.assert_allclose(totals(result), np.ravel(table[:2].power(2).sum(1)), atol=1e-5)


MODELS = {
    "xgboost": xgb.XGBRegressor(n_estimators=5),
    "lightgbm": lgb.LGBMRegressor(n_estimators=5, min_child_samples=3, verbose=-1),
    "forest": RandomForestRegressor(3, random_state=0),
    "linear": Ridge(),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_an_absent_entry_a_stored_zero_and_a_dense_zero_mean_what_they_do_to_the_model(
    model, tmp_path
):
    model.fit(WITH_ZEROS, Y)
    for data in (WITH_ZEROS, DENSE):
        box = xt.wrap(model, data)
        assert not box.on_host
        for rows in (WITH_ZEROS, WITH_ZEROS.toarray(), NARROW):
            np.testing.assert_allclose(box.predict(rows), model.predict(rows), atol=1e-5)
    explainer = xt.LogicSHAP(model, WITH_ZEROS)
    result = explainer.explain(WITH_ZEROS[:5])
    assert ("is missing" in str(result)) == (model is MODELS["xgboost"])
    assert_same(xt.load(xt.save(explainer, tmp_path)).explain(WITH_ZEROS[:5]), result)


def test_a_function_that_tells_a_stored_zero_apart_keeps_it():
    box = xt.wrap(lambda x: 1.0 * x.getnnz(1), WITH_ZEROS)
    np.testing.assert_array_equal(box.predict(WITH_ZEROS), WITH_ZEROS.getnnz(1))


def without(row, kept):
    chosen = list(kept)
    return sparse.csr_matrix((row.data[chosen], row.indices[chosen], [0, len(chosen)]), row.shape)


def shapley_values(predict, row):
    """By the definition, over the ways to take entries out."""
    p = row.nnz
    subsets = [some for size in range(p + 1) for some in combinations(range(p), size)]
    scores = predict(sparse.vstack([without(row, some) for some in subsets]))
    value, found = dict(zip(subsets, scores.tolist(), strict=True)), np.zeros(row.shape[1])
    for some in subsets:
        for j in set(range(p)) - set(some):
            gain = value[tuple(sorted((*some, j)))] - value[some]
            found[row.indices[j]] += gain / (p * math.comb(p - 1, len(some)))
    return found


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_bags_values_are_those_of_each_rows_own_entries(model):
    rows = sparse.vstack([BAG[:6], sparse.csr_matrix((1, 2500))]).tocsr()
    explainer = xt.LogicSHAP(model.fit(BAG, Y), BAG)
    result = explainer.explain(rows)
    expected = [shapley_values(model.predict, row) for row in rows]
    np.testing.assert_allclose(result.to_input().to_dense(), expected, atol=1e-5)
    np.testing.assert_allclose(totals(result), model.predict(rows), atol=1e-5)
    assert result.exact
    assert (result.design == "trees") == (model is not MODELS["linear"])
    assert explainer.explain(rows[:1]).feature_names == [f"x{j}" for j in rows[0].indices]
    pairs = explainer.interactions(rows[:3])
    np.testing.assert_allclose(pairs.values.sum(2), explainer.explain(rows[:3]).values, atol=1e-6)


def test_a_bag_is_never_dense():
    bag = bag_of(500_000)
    weights = np.random.default_rng(2).normal(size=500_000)
    tracemalloc.start()
    try:
        result = xt.LogicSHAP(lambda x: x @ weights, bag).explain(bag[:40])
        # One dense row takes 4 MB.
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    columns = np.unique(bag[:40].indices)
    np.testing.assert_allclose(result.values, bag[:40][:, columns].toarray() * weights[columns])


IS_HIGH = Y > 1
CLASSIFIER = LogisticRegression(C=10).fit(BAG[:60], IS_HIGH[:60])


def test_a_bags_reasons_and_contrasts_take_entries_out():
    rows = BAG[CLASSIFIER.predict(BAG)][:4]
    paxp = xt.PAXp(CLASSIFIER, BAG)
    kept = rows.multiply(paxp.explain(rows).to_input().to_dense().numpy()).tocsr()
    kept.eliminate_zeros()
    assert CLASSIFIER.predict(kept).all()
    assert 0 < kept.nnz < rows.nnz
    contrast = paxp.contrast(rows)
    left = rows - rows.multiply(contrast.to_input().to_dense().numpy())
    assert contrast.found.all()
    assert not CLASSIFIER.predict(left).any()


def test_a_bags_calibrated_weight_is_what_the_row_loses_without_the_entry():
    explainer = xt.CalibratedExplainer(CLASSIFIER, BAG[60:], IS_HIGH[60:])
    row = BAG[np.abs(CLASSIFIER.decision_function(BAG) + 0.5).argmin()]
    fewer = sparse.vstack([without(row, set(range(row.nnz)) - {j}) for j in range(row.nnz)])
    result = explainer.explain(row)
    losses = result.prediction - explainer.explain(fewer).prediction
    assert losses.any()
    np.testing.assert_allclose(result.feature_weights[0], losses, atol=1e-12)


@pytest.mark.long
def test_a_bag_may_be_sparse_columns_dicts_or_a_modules_input():
    names = [f"word {j}" for j in range(2500)]
    ridge = Ridge().fit(BAG, Y)
    expected = xt.LogicSHAP(xt.wrap(ridge, BAG, feature_names=names), BAG).explain(BAG[:1])
    linear = torch.nn.Linear(2500, 1).double()
    linear.weight.data[0], linear.bias.data[0] = torch.tensor(ridge.coef_), ridge.intercept_
    frame = pd.DataFrame(BAG[:9].toarray(), columns=names).astype(pd.SparseDtype(float, 0.0))
    dicts = [{names[j]: row[0, j] for j in row.indices} for row in BAG]
    vectorizer = DictVectorizer(sort=False).fit([dict.fromkeys(names, 1)])
    for model, table in [
        (lambda x: ridge.predict(x.sparse.to_coo()), frame),
        (make_pipeline(vectorizer, ridge), dicts),
        (xt.wrap(linear, BAG, feature_names=names), BAG),
    ]:
        result = xt.LogicSHAP(model, table).explain(table[:1])
        found = dict(zip(result.feature_names, result.values[0].tolist(), strict=True))
        wanted = zip(expected.feature_names, expected.values[0].tolist(), strict=True)
        assert found == pytest.approx(dict(wanted))


def test_a_bags_explainer_follows_a_refit_and_can_be_pickled():
    model = Ridge().fit(BAG, Y)
    explainer = xt.LogicSHAP(model, BAG[:60])
    explainer.explain(BAG[60:62])
    model.fit(BAG, -Y)
    for one in (explainer, pickle.loads(pickle.dumps(explainer))):
        np.testing.assert_allclose(totals(one.explain(BAG[60:62])), model.predict(BAG[60:62]))


@pytest.mark.parametrize(
    "call",
    [
        lambda: xt.MetaANOVA(CLASSIFIER, BAG),
        lambda: xt.LogicSHAP(CLASSIFIER, BAG, players={"both": [0, 1]}),
        lambda: xt.LogicSHAP(CLASSIFIER, BAG, value="knn").explain(BAG[:1]),
        lambda: xt.LogicSHAP(CLASSIFIER, BAG).robustness(BAG[:1]),
        lambda: xt.FastCalibratedExplainer(CLASSIFIER, BAG, IS_HIGH).explain(BAG[:1]),
    ],
)
def test_what_a_bag_does_not_have_is_refused(call):
    with pytest.raises(xt.InputError, match="not available for a sparse table of over 2,000"):
        call()


@pytest.mark.long
def test_a_bags_report(tmp_path):
    report = xt.explain(CLASSIFIER, BAG[:60], rows=BAG[:2], calibration=(BAG[60:], IS_HIGH[60:]))
    assert set(report.skipped) == {"screening", "surrogate"}
    assert " = 0 " not in str(report[0].shapley)
    report.save(tmp_path)
    record = json.loads((tmp_path / "results.json").read_text())
    assert [one["name"] for one in record["features"]] == report.shapley.feature_names
    # On the rows that it has not seen, this model is no better than a guess.
    (failed,) = (check["finding"] for check in record["checks"] if not check["passed"])
    assert f"accuracy on 60 rows is {CLASSIFIER.score(BAG[60:], IS_HIGH[60:]):.3f}" in failed


def test_a_bags_baseline_may_be_spelt_out():
    usual, spelt = (xt.LogicSHAP(CLASSIFIER, BAG, baseline=one) for one in (None, 0))
    assert_same(spelt.explain(BAG[:2].toarray()), usual.explain(BAG[:2]))
    assert len(usual.explain(BAG[:0])) == 0
    with pytest.raises(xt.InputError, match="`baseline` is not available"):
        xt.LogicSHAP(CLASSIFIER, BAG, baseline="mean")


@pytest.mark.parametrize("name", ["xgboost", "linear"])
def test_a_bags_bundle_gives_the_same_answers(name, tmp_path):
    model, names = MODELS[name].fit(BAG, Y), [f"word {j}" for j in range(2500)]
    explainer = xt.LogicSHAP(xt.wrap(model, BAG[:50], feature_names=names), BAG[:60])
    loaded = xt.load(xt.save(explainer, tmp_path), model)
    result = loaded.explain(BAG[70])
    assert_same(result, explainer.explain(BAG[70]))
    assert (result.design == "trees") == (name == "xgboost")
    with pytest.raises(xt.InputError, match="not the model"):
        xt.load(tmp_path, Ridge().fit(BAG, -Y))
    model.fit(BAG, -Y)
    result = loaded.explain(BAG[70])
    assert result.feature_names == [names[j] for j in BAG[70].indices]
    np.testing.assert_allclose(totals(result), model.predict(BAG[70]), atol=1e-5)


@pytest.mark.long
def test_a_bags_other_explainers_and_forms_have_bundles(tmp_path):
    frame = pd.DataFrame(BAG[:5].toarray()).astype(pd.SparseDtype(float, 0.0))
    dicts = [{f"w{j}": row[0, j] for j in row.indices} for row in BAG]
    keys = DictVectorizer().fit([{f"w{j}": 1 for j in range(2500)}])
    linear = torch.nn.Linear(2500, 1)

    def function(x):
        return CLASSIFIER.decision_function(x.sparse.to_coo())

    by_key = make_pipeline(keys, CLASSIFIER)
    for explainer, model, rows in [
        (xt.PAXp(CLASSIFIER, BAG), CLASSIFIER, BAG[:2]),
        (xt.CalibratedExplainer(CLASSIFIER, BAG[60:], IS_HIGH[60:]), CLASSIFIER, BAG[:2]),
        (xt.LogicSHAP(function, frame), function, frame[:1]),
        (xt.LogicSHAP(by_key, dicts), by_key, dicts[:1]),
        (xt.LogicSHAP(linear, BAG), linear, BAG[:1]),
    ]:
        loaded = xt.load(xt.save(explainer, tmp_path), model)
        assert_same(loaded.explain(rows), explainer.explain(rows))


WORDS = sparse.random(120, 110, 0.05, "csr", random_state=0)
WORDS_Y = WORDS @ RANDOM.normal(size=110) + WORDS.getnnz(1) % 2


@pytest.mark.parametrize("name", ["xgboost", "forest", "linear", "host", "net", "vote"])
@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_few_words_are_explained_by_their_entries_too_and_keep_their_columns(name):
    others = {
        "host": Ridge(),
        "net": make_pipeline(MaxAbsScaler(), MLPRegressor(hidden_layer_sizes=4, max_iter=2)),
        "vote": VotingRegressor([("a", Ridge()), ("b", MODELS["forest"])]),
    }
    model = (MODELS | others)[name].fit(WORDS, WORDS_Y)
    explainer = xt.LogicSHAP(model.predict if name == "host" else model, WORDS)
    rows = WORDS[WORDS.getnnz(1) == 4][:2]
    result = explainer.explain(rows)
    expected = [shapley_values(model.predict, row) for row in rows]
    np.testing.assert_allclose(result.values, expected, atol=1e-5)
    assert result.exact
    assert "_solver" not in vars(explainer)


def test_one_hot_columns_keep_the_whole_data_as_their_background():
    table = OneHotEncoder(drop="first").fit_transform(RANDOM.integers(0, 45, (120, 3)))
    assert table.shape[1] > WORDS.shape[1]
    model = Ridge().fit(table, Y)
    result = xt.LogicSHAP(model, table, budget=500).explain(table[:1])
    np.testing.assert_allclose(result.base_values, model.predict(table).mean(), atol=1e-6)
    assert not xt.Schema.infer(sparse.csr_array(RANDOM.random((20, 150)))).has_words


@pytest.mark.long
def test_few_words_have_every_method(tmp_path):
    labels = WORDS_Y > 0.5
    model, rows = MultinomialNB().fit(WORDS[:60], labels[:60]), WORDS[:2]
    box = xt.wrap(model, WORDS)
    paxp, shap = xt.PAXp(box, WORDS), xt.LogicSHAP(box, WORDS)
    reasons = paxp.explain(rows)
    kept = rows.toarray() * reasons.mask.numpy()
    np.testing.assert_array_equal(model.predict(kept), model.predict(rows))
    assert paxp.precision(rows, reasons.mask).tolist() == [1, 1]
    assert not paxp.summary(paxp.widen(reasons))["refuted"].any()
    assert not paxp.contrast(rows, ["x1"]).mask[:, 1].any()
    assert_same(xt.load(xt.save(shap, tmp_path)).explain(rows), shap.explain(rows))
    assert len(shap.robustness(rows, repeats=1)) == 2
    assert len(shap.check_ends(rows))
    whole = xt.LogicSHAP(box, WORDS, background=120, scale="probability").explain(rows[:1])
    assert whole.values[0, rows[0].toarray()[0] == 0].any()
    assert len(xt.LogicSHAP(box, WORDS, players={"two": [0, 1]}).explain(rows).values[0]) == 109
    report = xt.explain(box, WORDS[:60], rows=rows, calibration=(WORDS[60:], labels[60:]))
    assert_same(report.reasons, reasons)
    assert set(report.skipped) == {"screening", "surrogate"}
    report.save(tmp_path / "report")
    assert xt.MetaANOVA(box, WORDS).score(["x0"]).shape == (1,)


def test_a_scaler_before_xgboost_is_converted():
    large = WITH_ZEROS * 10
    model = make_pipeline(MaxAbsScaler(), MODELS["xgboost"]).fit(large, Y)
    box = xt.wrap(model, NARROW * 10)
    assert not box.on_host
    for rows in (large, large.toarray()):
        np.testing.assert_allclose(box.predict(rows), model.predict(rows), atol=1e-5)


def test_a_function_may_refer_to_a_dok_matrix():
    weights = sparse.dok_matrix(np.arange(5.0)[:, None])
    box = xt.wrap(lambda x: (x @ weights).toarray(), NARROW)
    explainer = xt.LogicSHAP(box, NARROW, background=2)
    np.testing.assert_allclose(totals(explainer.explain(NARROW[:2])), DENSE[:2] @ np.arange(5.0))


@pytest.mark.parametrize(
    ("low", "high", "value", "text"),
    [
        (-math.inf, 0.0, 0.0, "x <= 0"),
        (-math.inf, 5e-324, 0.0, "x <= 0"),
        (-math.inf, float(np.float32(1e-35)), 0.0, "x <= 0"),
        (-math.inf, -5e-324, -1.0, "x < 0"),
        (0.0, math.inf, 1.0, "x >= 0"),
        (5e-324, math.inf, 1.0, "x > 0"),
        (-math.inf, 1e-40, 1e-41, "x <= 1e-40"),
    ],
)
def test_a_bound_at_zero_is_written_as_zero(low, high, value, text):
    assert describe_box(Feature("x"), FeatureBox(low, high), value, [value, value], 4) == text
