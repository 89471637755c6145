from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.metrics import r2_score

import xai_torch as xt
from tests.samples import exact, golden, loan_risk, loans, uniform

pytestmark = pytest.mark.filterwarnings("ignore:These columns move together")


@pytest.fixture(scope="module")
def loan_nim():
    return xt.MetaANOVA(loan_risk, loans(1000)[0], output="logit").fit()


def test_purified_shares_are_the_golden_ones():
    case = golden("anova")["cases"][1]
    data = np.random.default_rng(0).random((8000, 3))
    nim = xt.MetaANOVA(lambda x: x.prod(1), data, max_order=3).fit()
    by_order = {
        len(key.split(",")): exact(value) / exact(case["variance"])
        for key, value in case["term_variance"].items()
    }
    assert len(nim.terms) == 7
    for term, share in nim.importance().items():
        assert share == pytest.approx(by_order[len(term)], abs=0.015)


def test_the_surrogate_is_faithful_on_rows_it_never_saw(loan_nim):
    fresh = loans(500, seed=1)[0]
    assert r2_score(loan_risk(fresh), loan_nim.predict(fresh)[:, 0]) > 0.99
    assert min(loan_nim.fidelity, loan_nim.shuffled_fidelity) > 0.99
    assert np.mean(loan_nim.explain(fresh).predicted_class == (loan_risk(fresh) > 0)) > 0.97


def test_terms_add_up_and_are_the_closed_form_ones(loan_nim):
    data = loans(1000)[0]
    result = loan_nim.explain(data)
    torch.testing.assert_close(
        result.base_values + result.values.sum(1), loan_nim.predict(data)[:, 0], atol=1e-5, rtol=0
    )
    rents, debt, missing = (
        c - c.mean()
        for c in (1.0 * (data["housing"] == "rent"), data["debt"], data["income"].isna())
    )
    expected = {
        ("housing", "debt"): 4 * rents * debt,
        ("income",): missing,
        ("housing",): 4 * data["debt"].mean() * rents,
    }
    for term, values in expected.items():
        assert r2_score(values, result.values[:, result.terms.index(term)]) > 0.98


def test_each_term_has_mean_zero_along_each_of_its_features(loan_nim):
    data = loans(1000)[0]
    for held in ({"debt": 0.9}, {"housing": "rent"}):
        result = loan_nim.explain(data.assign(**held))
        assert abs(result.values[:, result.terms.index(("housing", "debt"))].mean()) < 5e-3


def test_fidelity_is_measured_on_the_rows_given_and_shows_a_missing_term():
    data, held_out = np.random.default_rng(0).uniform(-1, 1, (2, 500, 2))

    def model(x):
        return x[:, 0] + 2 * x[:, 0] * x[:, 1]

    nim = xt.MetaANOVA(model, data).fit(["x0"], held_out=held_out)
    assert nim.fidelity == pytest.approx(r2_score(model(held_out), nim.predict(held_out)))
    assert 0.3 < nim.fidelity < 0.55


def test_a_near_copy_of_a_feature_takes_no_credit():
    random = np.random.default_rng(0)
    data = random.normal(size=(1000, 1)) + random.normal(size=(1000, 2)) * 0.02
    nim = xt.MetaANOVA(lambda x: np.tanh(x[:, 0]), data).fit([("x0",), ("x1",)])
    assert nim.importance()[("x1",)] < 0.002


def test_several_classes_are_distilled_together():
    data = np.random.default_rng(0).normal(size=(1000, 3))
    box = xt.wrap(lambda x: x * [1, 2, 3], data, classes=["a", "b", "c"])
    result = xt.MetaANOVA(box, data).fit().explain(data)
    assert np.mean(result.predicted_class == box.predict(data)) > 0.95
    assert result.target.tolist() == result.predicted_class.tolist()


def test_importance_is_a_share_of_the_model_s_variance_also_where_a_term_is_left_out():
    nim = xt.MetaANOVA(lambda x: x[:, 0] + 2 * x[:, 1], uniform(2, count=20_000)).fit(["x0"])
    assert nim.importance()[("x0",)] == pytest.approx(0.2, abs=0.02)


def test_importance_on_real_rows_is_the_covariance_with_the_prediction():
    data = uniform(2) @ [[1, 1], [0, 0.3]]
    nim = xt.MetaANOVA(lambda x: 2 * x[:, 0] - x[:, 1], data).fit(["x0", "x1"])
    parts = data * [2, -1]
    expected = [np.cov(part, parts.sum(1))[0, 1] / parts.sum(1).var(ddof=1) for part in parts.T]
    assert expected[1] < -0.5
    np.testing.assert_allclose(list(nim.importance(data).values()), expected, atol=0.03)


def test_a_term_of_four_features_is_found_distilled_and_pure():
    data = np.random.default_rng(0).choice([-1.0, 1.0], (2000, 5))
    nim = xt.MetaANOVA(lambda x: x[:, :4].prod(1) + x[:, 4], data, max_order=4).fit()
    shares = nim.importance()
    assert [shares["x0", "x1", "x2", "x3"], shares["x4",]] == pytest.approx([0.5, 0.5], abs=0.02)


@pytest.mark.parametrize("kind", ["logit", "probability"])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.long
def test_cross_entropy_recovers_the_logits_terms(kind, width):
    data = uniform(3)

    def logits(x):
        return (
            2
            * np.column_stack([x[:, 0] * x[:, 1], x[:, 2], -x[:, 2] - x[:, 0] * x[:, 1]])[:, :width]
        )

    def model(x):
        return (
            logits(x)
            if kind == "logit"
            else expit(logits(x))
            if width == 1
            else softmax(logits(x), 1)
        )

    nim = xt.MetaANOVA(model, data, output=kind).fit(
        [("x0", "x1"), ("x2",)], loss="cross_entropy", steps=600
    )
    assert r2_score(model(data), nim.predict(data)) > 0.99
    assert nim.fidelity > 0.99
    assert nim.importance()["x0", "x1"] == pytest.approx(1 if width == 1 else 0.25, abs=0.02)


def test_cross_entropy_needs_a_classifier():
    with pytest.raises(xt.InputError, match="needs a classifier"):
        xt.MetaANOVA(lambda x: x[:, 0], uniform(2)).fit(loss="cross_entropy")


def test_pruning_keeps_the_terms_that_matter_and_refits():
    def model(x):
        return 3 * x[:, 0] * x[:, 1] + x[:, 2] + 0.02 * x[:, 3]

    data = uniform(4)
    nim = xt.MetaANOVA(model, data).fit(list(combinations(["x0", "x1", "x2", "x3"], 2)))
    before, pruned = nim.predict(data), nim.prune()
    assert pruned.terms == [("x0",), ("x1",), ("x2",), ("x0", "x1")]
    assert pruned.fidelity > 0.99
    assert r2_score(model(data), pruned.predict(data)) > 0.99
    assert nim.prune(max_terms=3, steps=20).terms == [("x0",), ("x1",), ("x0", "x1")]
    assert torch.equal(nim.predict(data), before)


def test_smoothing_removes_a_ripple_and_keeps_the_trend():
    data = uniform(1, count=5000)
    nim = xt.MetaANOVA(lambda x: x[:, 0] + np.sin(40 * x[:, 0]) / 5, data).fit()
    (x, rough), (_, smooth) = (
        xt.plot(nim, terms=["x0"], smooth=s).axes[0].lines[1].get_data() for s in (0, True)
    )
    assert np.std(rough - x - np.sin(40 * x) / 5) < 0.03
    assert np.std(smooth - x) < 0.03


def test_a_triple_is_drawn_as_slices_on_one_scale():
    nim = xt.MetaANOVA(lambda x: x.prod(1), uniform(3), max_order=3).fit()
    figure = xt.plot(nim, terms=[("x2", "x0", "x1")])
    low, middle, high = (axes.images[0] for axes in figure.axes if axes.images)
    assert low.get_clim() == middle.get_clim() == high.get_clim()
    corners = [float(image.get_array()[-3, -3]) for image in (low, middle, high)]
    assert corners == pytest.approx([-0.72, 0, 0.72], abs=0.15)
    with pytest.raises(xt.InputError, match="no term x0 × x1"):
        xt.plot(xt.MetaANOVA(lambda x: x[:, 0], uniform(2)).fit(steps=20), terms=[("x0", "x1")])


def test_smoothing_keeps_a_step_in_a_column_of_mostly_zeros():
    random = np.random.default_rng(0)
    data = (random.uniform(0, 10, 8000) * (random.random(8000) < 0.08))[:, None]
    nim = xt.MetaANOVA(lambda x: 1.0 * (x[:, 0] > 5), data).fit()
    x, y = xt.plot(nim, terms=["x0"], smooth=True).axes[0].lines[1].get_data()
    assert np.abs(y - y[0] - (x > 5))[np.abs(x - 5) > 1.5].max() < 0.1


def test_a_long_tail_does_not_inflate_a_share():
    random = np.random.default_rng(0)
    data = np.c_[random.lognormal(size=5000), random.uniform(-1, 1, 5000)]
    share = data[:, 0].var() / (data[:, 0].var() + 25 * data[:, 1].var())
    nim = xt.MetaANOVA(lambda x: x[:, 0] + 5 * x[:, 1], data).fit()
    assert nim.importance()["x0",] == pytest.approx(share, abs=0.015)
