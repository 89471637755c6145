"""A fault is planted for each of the report's checks of Shapley values."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

import xai_torch as xt
from xai_torch.apps.checks import check_sampling_error, check_second_estimate
from xai_torch.shapley.patterns import LeafPatterns
from xai_torch.shapley.result import residual_of
from xai_torch.shapley.value_functions import MarginalValue

DATA = np.random.default_rng(0).normal(size=(600, 4))
RULES = [None, "x0 < x1 + 9", "known(x0) -> known(x1)", "known(x3)"]


def score(x):
    return 3 * x[:, 0] + x[:, 1] * x[:, 2] + x[:, 3]


def cautions(model=score, **options):
    report = xt.explain(
        model, DATA, methods=["shapley"], output="value" if model is score else None, **options
    )
    return " ".join(line for line in str(report).splitlines() if line.startswith("Caution"))


def plant(monkeypatch, fault, also_raw=False):
    explain = xt.LogicSHAP.explain

    def faulty(shap, rows):
        result = explain(shap, rows)
        values, raw = (
            fault(result.values),
            fault(result.raw_values) if also_raw else result.raw_values,
        )
        residual = residual_of(values, result.base_values, result.predictions)
        return replace(result, values=values, raw_values=raw, residual=residual)

    monkeypatch.setattr(xt.LogicSHAP, "explain", faulty)


@pytest.mark.parametrize("rules", RULES)
def test_right_values_pass(rules):
    assert not any(cautions(rules=rules, random_state=seed) for seed in range(5))


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("factor", [1.01, 100])
def test_values_that_do_not_add_up_fail_whatever_their_residual(rules, factor, monkeypatch):
    plant(monkeypatch, lambda values: factor * values)
    assert "differs from a fresh call of the model" in cautions(rules=rules)


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("fault", [lambda values: values.roll(1, 1), lambda values: 100 * values])
def test_values_that_are_wrong_from_the_start_fail(rules, fault, monkeypatch):
    plant(monkeypatch, fault, also_raw=True)
    assert "which is more than sampling explains" in cautions(rules=rules)


def test_a_fault_in_the_exact_algorithm_for_trees_fails(monkeypatch):
    model = HistGradientBoostingClassifier(max_iter=10).fit(DATA, score(DATA) > 0)
    assert not cautions(model, scale="raw")
    sums = LeafPatterns.values
    monkeypatch.setattr(LeafPatterns, "values", lambda *arguments: sums(*arguments).flip(-1))
    assert "which is more than sampling explains" in cautions(model, scale="raw")


def test_a_background_unlike_the_data_fails(monkeypatch):
    background = MarginalValue.sample

    def shifted(games, target):
        sample = background(games, target)
        return replace(sample, rows=sample.rows + 1)

    monkeypatch.setattr(MarginalValue, "sample", shifted)
    assert "not within four sampling errors" in cautions()


@pytest.mark.parametrize(("share", "passes"), [(0.1, True), (0.55, False)])
def test_large_errors_are_no_pass_even_where_sampling_explains_them(share, passes):
    exact = xt.LogicSHAP(score, DATA, output="value", baseline="mean").explain(DATA[:2])
    rough = replace(exact, stderr=share * exact.values.abs())
    other = replace(rough, values=(1 - share) * exact.values)
    assert check_sampling_error(rough).passed == passes
    assert check_second_estimate(other, rough, 1e-7).passed == passes
