"""Every explainer behind one signature, for the suites that all of them must pass."""

from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import torch

import xai_torch as xt
from xai_torch.abductive.finding import recheck
from xai_torch.abductive.oracles import verdicts
from xai_torch.core.explanation import Explanation
from xai_torch.data.schema import Schema


@dataclass(frozen=True)
class Method:
    """`build(model, data, y, **options)` gives an explainer, whose results have `credit`."""

    build: object
    credit: str


class Copy:
    """Meta-ANOVA as a local explainer: screen, train a NIM briefly, and read its terms."""

    def __init__(self, model, data, **options):
        self.anova = xt.MetaANOVA(model, data, samples=100, **options)

    def explain(self, rows):
        return self.anova.fit(steps=12, batch_size=32).explain(rows)


METHODS = {
    "anova": Method(lambda model, data, y, **options: Copy(model, data, **options), "values"),
    "reasons": Method(
        lambda model, data, y, **options: xt.PAXp(model, data, delta=0.9, **options), "mask"
    ),
    "shapley": Method(
        lambda model, data, y, **options: xt.LogicSHAP(model, data, background=8, **options),
        "values",
    ),
    "default shapley": Method(
        lambda model, data, y, **options: xt.LogicSHAP(model, data, **options), "values"
    ),
    "sampled shapley": Method(
        lambda model, data, y, **options: xt.LogicSHAP(
            model, data, background=8, budget=24, **options
        ),
        "values",
    ),
    "calibrated": Method(xt.CalibratedExplainer, "feature_weights"),
    "factual": Method(partial(xt.CalibratedExplainer, method="factual"), "feature_weights"),
    "fast": Method(xt.FastCalibratedExplainer, "feature_weights"),
}


def tensors_of(result):
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def assert_same(actual, expected, tolerance=1e-5, apart_from=()):
    """Every public field of two results but those that are named."""
    for field in fields(expected):
        if field.name not in apart_from and not field.name.startswith("_"):
            found, wanted = getattr(actual, field.name), getattr(expected, field.name)
            _assert_equal(found, wanted, tolerance, field.name, apart_from)


def _assert_equal(found, wanted, tolerance, name, apart_from):
    if isinstance(wanted, torch.Tensor):
        np.testing.assert_allclose(
            found.detach().cpu(), wanted.detach().cpu(), tolerance, tolerance, err_msg=name
        )
    elif isinstance(wanted, float) or (isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f"):
        np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=name)
    elif isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(found, wanted, err_msg=name)
    elif isinstance(wanted, Explanation):
        assert_same(found, wanted, tolerance, apart_from)
    elif isinstance(wanted, Schema):
        assert found.names == wanted.names, name
    elif isinstance(wanted, list | tuple):
        assert len(found) == len(wanted), name
        for pair in zip(found, wanted, strict=True):
            _assert_equal(*pair, tolerance, name, apart_from)
    else:
        assert found == wanted, name


def assert_same_as_function(method, result, build, rows):
    """`build(method)` explains the same model as a function, without exact algorithms."""
    if method is METHODS["sampled shapley"] and result.exact:
        method = METHODS["shapley"]
    if method is METHODS["default shapley"] and result.design == "trees":
        method = Method(lambda model, data, y: xt.LogicSHAP(model, data, background=data), "values")
    plain = build(method)
    expected = plain.explain(rows)
    if method is not METHODS["reasons"] or result.confidence < 1:
        assert_same(result, expected, 1e-4, apart_from=["notes", "design"])
        return
    observed = verdicts(recheck(plain._engine, result, 20_000), result.precision)[0]
    np.testing.assert_allclose(result.precision, observed, atol=0.01)
    assert result.precision.min() >= 0.9
    assert (result.mask.sum(1) <= expected.mask.sum(1)).all()
