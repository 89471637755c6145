import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from sklearn.metrics import r2_score
from torch.utils.data import DataLoader, TensorDataset

import xai_torch as xt
from tests.samples import exact, golden, loan_risk, loans


@pytest.fixture(scope="module")
def loan_copy():
    return xt.MetaANOVA(loan_risk, loans(1000)[0], output="logit").fit(steps=800)


def test_purified_shares_are_the_golden_ones():
    case = golden("anova")["cases"][1]
    data = np.random.default_rng(0).random((8000, 3))
    nim = xt.MetaANOVA(lambda x: x.prod(1), data, max_order=3).fit(steps=1500)
    by_order = {
        len(key.split(",")): exact(value) / exact(case["variance"]) for key, value in case["term_variance"].items()
    }
    assert len(nim.terms) == 7
    for term, share in nim.importance().items():
        assert share == pytest.approx(by_order[len(term)], abs=0.015)


def test_the_copy_is_faithful_on_rows_it_never_saw(loan_copy):
    fresh = loans(500, seed=1)[0]
    assert r2_score(loan_risk(fresh), loan_copy.predict(fresh)[:, 0]) > 0.99
    assert min(loan_copy.fidelity, loan_copy.shuffled_fidelity) > 0.99
    assert np.mean(loan_copy.explain(fresh).predicted_class == (loan_risk(fresh) > 0)) > 0.97


def test_terms_add_up_and_are_the_closed_form_ones(loan_copy):
    data = loans(1000)[0]
    result = loan_copy.explain(data)
    torch.testing.assert_close(
        result.base_values + result.values.sum(1), loan_copy.predict(data)[:, 0], atol=1e-5, rtol=0
    )
    rents, debt, gap = (c - c.mean() for c in (1.0 * (data["housing"] == "rent"), data["debt"], data["income"].isna()))
    expected = {("housing", "debt"): 4 * rents * debt, ("income",): gap, ("housing",): 4 * data["debt"].mean() * rents}
    for term, values in expected.items():
        assert r2_score(values, result.values[:, result.terms.index(term)]) > 0.98


def test_each_term_has_mean_zero_along_each_of_its_features(loan_copy):
    data = loans(1000)[0]
    for held in ({"debt": 0.9}, {"housing": "rent"}):
        result = loan_copy.explain(data.assign(**held))
        assert abs(result.values[:, result.terms.index(("housing", "debt"))].mean()) < 5e-3


def test_fidelity_is_measured_on_the_rows_given_and_shows_a_missing_term():
    data, held_out = np.random.default_rng(0).uniform(-1, 1, (2, 500, 2))

    def model(x):
        return x[:, 0] + 2 * x[:, 0] * x[:, 1]

    nim = xt.MetaANOVA(model, data).fit(["x0"], held_out=held_out, steps=200)
    assert nim.fidelity == pytest.approx(r2_score(model(held_out), nim.predict(held_out)))
    assert 0.3 < nim.fidelity < 0.55


def test_a_near_copy_of_a_feature_takes_no_credit():
    random = np.random.default_rng(0)
    data = random.normal(size=(1000, 1)) + random.normal(size=(1000, 2)) * 0.02
    nim = xt.MetaANOVA(lambda x: np.tanh(x[:, 0]), data).fit([("x0",), ("x1",)], steps=500)
    assert nim.importance()[("x1",)] < 0.002


def test_several_classes_are_copied_together():
    data = np.random.default_rng(0).normal(size=(1000, 3))
    box = xt.wrap(lambda x: x * [1, 2, 3], data, classes=["a", "b", "c"])
    result = xt.MetaANOVA(box, data).fit(steps=400).explain(data)
    assert np.mean(result.predicted_class == box.predict(data)) > 0.95
    assert result.target.tolist() == result.predicted_class.tolist()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_users_can_train_their_own_and_reload_its_weights():
    data = loans(1000)[0]
    schema, y = xt.wrap(loan_risk, data).schema, loan_risk(data)
    terms = [("debt", "housing"), ("age",), ("income",)]
    nim, twin = xt.NIM(schema, terms), xt.NIM(schema, terms)
    assert isinstance(nim, pl.LightningModule)
    with pytest.raises(xt.InputError, match="not trained"):
        nim.predict(data)
    loader = DataLoader(TensorDataset(schema.encode(data), torch.from_numpy(y)), batch_size=100)
    pl.Trainer(max_epochs=30, barebones=True, accelerator="cpu").fit(nim, loader)
    assert r2_score(y, nim.predict(data)) > 0.98
    twin.load_state_dict(nim.state_dict())
    assert twin.importance() == nim.importance()
