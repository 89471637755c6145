import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.tree import DecisionTreeRegressor
from torch import nn

import xai_torch as xt
from tests.samples import GOLDEN_FUNCTIONS, Recorder, exact, golden, loan_risk, loans, net, uniform

SMOOTH_CASES = [case for case in golden("anova")["cases"] if "derivative_higher_order" in case]
derivatives = pytest.mark.parametrize("estimator", ["central", "autograd"])


@derivatives
@pytest.mark.parametrize("case", SMOOTH_CASES, ids=lambda case: f"{case['f']} on {case['range']}")
def test_golden_derivative_variances(case, estimator):
    data = torch.linspace(*case["range"], 20_000, dtype=torch.float64)[:, None].repeat(1, 3)
    anova = xt.MetaANOVA(GOLDEN_FUNCTIONS[case["f"]], data, estimator=estimator, samples=200_000)
    for key, value in case["derivative_higher_order"].items():
        term = [f"x{i}" for i in key.split(",")]
        expected = (
            exact(value) * (np.ptp(case["range"]) ** 2 / 12) ** len(term) / exact(case["variance"])
        )
        assert float(anova.higher_order_score([term])) == pytest.approx(
            expected, rel=0.03, abs=1e-12
        )


@derivatives
@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_the_score_is_the_mean_squared_standardised_derivative(estimator, size):
    data = torch.from_numpy(uniform(2, count=20_000))

    def model(x):
        return (x[:, 0] / size).sin() * (x[:, 1] / size).exp()

    variance = float(model(size * data).var())
    anova = xt.MetaANOVA(model, size * data, estimator=estimator, samples=100_000)
    cosine, sine, exponential = (1 + np.sin(2) / 2) / 2, (1 - np.sin(2) / 2) / 2, np.sinh(2) / 2
    expected = np.array([cosine / 3, sine / 3, cosine / 9]) * exponential / variance
    np.testing.assert_allclose(anova.score([("x0",), ("x1",), ("x0", "x1")]), expected, rtol=0.04)


@pytest.mark.parametrize(
    "activation", [nn.Tanh, nn.SiLU, nn.GELU, nn.Softplus, nn.Sigmoid, nn.ELU, nn.Mish]
)
def test_autograd_agrees_with_small_steps_on_smooth_nets_up_to_order_four(activation):
    model, data = net(4, 3).double(), uniform(4)
    model[2] = activation()
    terms = [
        [f"x{j}" for j in range(order)] for order in range(1, 3 if activation is nn.ELU else 5)
    ]
    stepped = xt.MetaANOVA(model, data, estimator="central", step=0.01, samples=100).score(terms)
    with torch.inference_mode():
        followed = xt.MetaANOVA(model, data, estimator="autograd", samples=100).score(terms)
    np.testing.assert_allclose(followed, stepped, rtol=0.05)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_autograd_says_that_it_is_blind_to_a_relu_net_s_pairs_and_still_finds_them():
    data = torch.from_numpy(uniform(3))
    anova = xt.MetaANOVA(lambda x: (x[:, 0] + x[:, 1]).relu() + x[:, 2], data, estimator="autograd")
    with pytest.warns(UserWarning, match="Autograd cannot see.*: x0 × x1\\. .*ReLU") as caught:
        screening = anova.screen()
    assert caught[0].filename == __file__
    assert screening.terms[3:] == [("x0", "x1")]
    assert "Autograd cannot see" in str(screening)


def test_autograd_refuses_models_without_gradients():
    data = uniform(2)
    for model, cause in (
        (lambda x: x[:, 0], "on the host"),
        (DecisionTreeRegressor().fit(data, data[:, 0]), "trees"),
    ):
        with pytest.raises(xt.InputError, match=f"needs gradients.*{cause}.*secant"):
            xt.MetaANOVA(model, data, estimator="autograd")


@derivatives
def test_ids_and_binary_features_take_differences(estimator):
    effects = torch.tensor([0.0, 3.0, -1.0])
    random = torch.Generator().manual_seed(0)
    data = {
        "id": torch.randint(3, (3000,), generator=random),
        "flag": (torch.rand(3000, generator=random) < 0.3).double(),
        "size": torch.randn(3000, generator=random, dtype=torch.float64),
    }

    def model(id, flag, size):
        return effects[id] * size + 2 * (flag == 1) * size

    terms = [("id", "size"), ("flag", "size"), ("id", "flag")]
    # The model is linear in each number, so a derivative times its deviation is like a secant.
    expected = np.array([effects[data["id"]].var(), 4 * data["flag"].var(), 0]) * float(
        data["size"].var()
    )
    expected /= float((effects[data["id"]] + 2 * data["flag"]).square().mean() * data["size"].var())
    scores = xt.MetaANOVA(model, data, estimator=estimator, samples=50_000).score(terms)
    np.testing.assert_allclose(scores, expected, rtol=0.05, atol=1e-12)


def test_central_steps_make_only_values_that_the_column_could_hold():
    model, data = Recorder(loan_risk), loans()[0]
    assert xt.MetaANOVA(model, data, estimator="central", step=0.5).screen().terms[4:] == [
        ("housing", "debt")
    ]
    seen = pd.concat(model.tables)
    assert seen.dtypes.equals(data.dtypes)
    for name in ("age", "income", "debt"):
        assert data[name].min() <= seen[name].min() <= seen[name].max() <= data[name].max()


def test_autograd_is_not_reassured_by_a_faint_smooth_part_beside_a_kink():
    def model(x):
        return (x[:, 0] + x[:, 1]).relu() + x[:, 0] * x[:, 1] / 200 + x[:, 2] * x[:, 0]

    with pytest.warns(UserWarning, match="Autograd cannot see.*: x0 × x1\\. "):
        screening = xt.MetaANOVA(model, torch.from_numpy(uniform(3)), estimator="autograd").screen()
    assert screening.terms[3:] == [("x0", "x1"), ("x0", "x2")]


@pytest.mark.parametrize(("dtype", "offset"), [(torch.bfloat16, 0), (torch.float32, 1e5)])
def test_central_steps_do_not_take_rounding_for_an_interaction(dtype, offset):
    def model(x):
        return (x.sum(1) + x[:, 0] * x[:, 1] + offset).to(dtype)

    screening = xt.MetaANOVA(model, torch.from_numpy(uniform(4)), estimator="central").screen()
    assert screening.terms[4:] == [("x0", "x1")]


def test_an_output_that_another_dwarfs_is_named():
    anova = xt.MetaANOVA(
        lambda x: np.c_[1000 * x[:, 0], x[:, 1] * x[:, 2]], uniform(3), output="value"
    )
    for run in (anova.screen, lambda: anova.fit(["x0"], steps=20)):
        with pytest.warns(UserWarning, match="may be missed: 1\\. .*`target`"):
            run()
