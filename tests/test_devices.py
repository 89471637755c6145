"""Makes device mistakes fail: with `meta` as the default device, and on an accelerator."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import xai_torch as xt
from tests.explainers import METHODS, assert_same, tensors_of
from tests.samples import net
from tests.stand_in import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:For plain regression")

RANDOM = np.random.default_rng(0)
X = np.column_stack([RANDOM.normal(size=(60, 4)), RANDOM.choice([2, 5, 9], 60)])
Y = np.digitize(X[:, 0] + (X[:, 4] == 5), [0, 1])
VALUE_RULE, MEMBERSHIP_RULE = "x0 < x1 + 9 and (x4 == 5 -> x2 + x4 > 0)", "known(x0) -> known(x1)"


def logistic(y):
    steps = make_column_transformer((OneHotEncoder(), [4]), remainder=StandardScaler())
    return make_pipeline(steps, LogisticRegression()).fit(X, y)


MODELS = {
    "net": (net(5, 3), Y, None),
    "regression net": (net(5, 1), X[:, 0], "value"),
    "tree": (DecisionTreeClassifier(max_depth=3, random_state=0).fit(X, Y), Y, None),
    "booster": (
        HistGradientBoostingClassifier(
            max_iter=2, min_samples_leaf=5, categorical_features=[4]
        ).fit(X, Y > 0),
        Y > 0,
        None,
    ),
    "pipeline": (logistic(Y), Y, None),
    "two-class pipeline": (logistic(Y > 0), Y > 0, None),
    "function": (lambda x: x[:, 0] * x[:, 1], Y > 0, "logit"),
}
CASES = [
    *((method, model, {}) for method in METHODS for model in MODELS),
    *((method, "net", {"rules": VALUE_RULE}) for method in ("reasons", "shapley", "calibrated")),
    ("sampled shapley", "net", {"rules": "known(x0) or known(x1) or known(x2)"}),
    ("shapley", "net", {"rules": MEMBERSHIP_RULE}),
    ("sampled shapley", "net", {"rules": MEMBERSHIP_RULE, "design": "gibbs"}),
    *(("shapley", "net", {"value": value}) for value in ("knn", "kernel", "gaussian", "copula")),
    ("shapley", "net", {"value": "joint"}),
    ("reasons", "tree", {"distribution": "joint"}),
    ("shapley", "tree", {"value": "abductive"}),
    ("anova", "net", {"estimator": "central", "selection": "relative"}),
    ("anova", "regression net", {"pair_search": "groups"}),
    ("anova", "regression net", {"players": {"g": ["x0", "x4"]}, "baseline": "mean"}),
    ("reasons", "tree", {"distribution": "uniform"}),
    ("reasons", "net", {"distribution": "uniform"}),
    ("factual", "regression net", {"difficulty": "forest", "groups": "x4", "confidence": 0.5}),
    ("calibrated", "regression net", {"threshold": 0.0, "groups": "x4"}),
    ("fast", "regression net", {"threshold": 0.0, "noise_type": "gaussian"}),
]
every_case = pytest.mark.parametrize(("method", "model", "options"), CASES, ids=str)


def explained(method, model, options, device):
    model, y, output = MODELS[model]
    box = xt.wrap(model, X, output=output, categorical=["x4"], device=device)
    return METHODS[method].build(box, X, y, **options).explain(X[:2])


class RejectMeta(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if any(
            isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves((args, result))
        ):
            raise AssertionError(f"{function} met a tensor that was made without a device")
        return result


@contextmanager
def no_default_device():
    with torch.device("meta"), RejectMeta():
        yield


@pytest.fixture(autouse=True)
def trees_on_the_device(monkeypatch):
    """Jobs as small as these would stay on the host."""
    monkeypatch.setattr("xai_torch.host_jobs.MOST_ROWS", -1)


@pytest.mark.first
def test_all_that_takes_a_device_passes_on_the_stand_in(pytestconfig):
    turn = pytestconfig.getoption("--long")
    files = ["tests/accelerators", "tests/test_contract.py", "tests/test_devices.py"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--device={DEVICE}", *files]
    if turn:
        command.append(f"--long={turn}")
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_first_check_catches_a_planted_mistake():
    with no_default_device(), pytest.raises(AssertionError, match="without a device"):
        torch.arange(3)


@every_case
def test_no_tensor_is_made_on_the_default_device(method, model, options):
    with no_default_device():
        result = explained(method, model, options, "cpu")
    assert_same(result, explained(method, model, options, "cpu"))


@every_case
def test_a_second_device_keeps_the_results_and_gives_the_same(method, model, options, accelerator):
    result = explained(method, model, options, accelerator)
    assert {tensor.device.type for tensor in tensors_of(result).values()} == {accelerator}
    assert_same(result, explained(method, model, options, "cpu"), 1e-4)
    assert all(parameter.device.type == "cpu" for parameter in MODELS["net"][0].parameters())


def test_autograd_stability_and_pruning_make_no_tensor_on_the_default_device():
    def job():
        anova = xt.MetaANOVA(MODELS["net"][0], X, estimator="autograd", samples=50)
        nim = anova.fit(steps=12, loss="cross_entropy").prune(max_terms=3)
        return anova.stability(2), nim.importance(X)

    # Forward-mode autograd works out shapes on meta tensors itself, so only the default is changed.
    with torch.device("meta"):
        guarded = job()
    assert guarded == job()


def test_proofs_and_the_whole_job_pass_both_checks(accelerator):
    def job(device):
        box = xt.wrap(MODELS["tree"][0], X, device=device)
        report = xt.explain(
            box, X, calibration=(X, Y), methods=["screening", "reasons", "shapley", "calibration"]
        )
        return str(report[0]), str(xt.PAXp(box, X, delta=1).explain(X[:2]))

    with no_default_device():
        on_cpu = job("cpu")
    assert job(accelerator) == on_cpu


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (
            "tree",
            {"rules": "x4 == 5 -> x2 > -9", "search": "minimum", "distribution": {"x4": [1, 2, 3]}},
        ),
        ("booster", {"delta": 1, "rules": VALUE_RULE, "search": "minimum"}),
        ("pipeline", {"delta": 1}),
        ("two-class pipeline", {"search": "subset"}),
        ("regression net", {"delta": 0.7}),
        ("tree", {"players": {"pair": ["x0", "x2"]}}),
    ],
    ids=str,
)
@pytest.mark.long_on_stand_in
def test_every_engine_of_reasons_passes_both_checks(model, options, accelerator):
    def job(device):
        box = xt.wrap(
            MODELS[model][0], X, output=MODELS[model][2], categorical=["x4"], device=device
        )
        paxp = xt.PAXp(box, X, **options)
        return paxp.widen(paxp.explain(X[:2])), paxp.contrast(X[:2], ["x1"])

    with no_default_device():
        on_cpu = job("cpu")
    for result, expected in zip(job(accelerator), on_cpu, strict=True):
        assert {tensor.device.type for tensor in tensors_of(result).values()} == {accelerator}
        assert_same(result, expected, 1e-4)


def test_the_work_around_shapley_values_passes_both_checks(accelerator):
    def job(device):
        box = xt.wrap(MODELS["net"][0], X, device=device)
        shap = xt.LogicSHAP(box, X, rules=[VALUE_RULE, MEMBERSHIP_RULE], background=8)
        frames = shap.compare(X[:2]).to_frame(), shap.two_stage(X[:3], top_rows=1).to_frame()
        return *frames, shap.check_ends(X[:2]), shap.robustness(X[:2], repeats=1)

    with no_default_device():
        on_cpu = job("cpu")
    for frame, expected in zip(job(accelerator), on_cpu, strict=True):
        pd.testing.assert_frame_equal(frame, expected, atol=1e-4)


def test_calibrators_alternatives_and_tuning_pass_both_checks(accelerator):
    def job(device):
        box, scores = xt.wrap(MODELS["net"][0], X, device=device), torch.from_numpy(X).to(device)
        local, tuned = (
            xt.CalibratedExplainer(box, X, Y),
            xt.FastCalibratedExplainer.tune(box, X, Y, perturbation_factor=1, severity=1),
        )
        system = xt.ConformalPredictiveSystem(scores[:, 0], predictions=scores[:, 1])
        estimates = (
            xt.VennAbers(scores[:, :3], Y)(X[:, :3]),
            system(X[:, 1]),
            system.probability(X[:, 1], 0),
        )
        assert {part.device.type for estimate in estimates for part in estimate} == {device}
        points = pd.DataFrame(np.column_stack([estimate.point.cpu() for estimate in estimates]))
        return (
            points,
            local.alternatives(X[:2]).to_frame(),
            local.reliability().to_frame(),
            tuned.tuning,
        )

    with no_default_device():
        on_cpu = job("cpu")
    for frame, expected in zip(job(accelerator), on_cpu, strict=True):
        pd.testing.assert_frame_equal(frame, expected, atol=1e-4)


def test_the_walks_through_deep_trees_pass_both_checks(accelerator, monkeypatch):
    monkeypatch.setattr("xai_torch.shapley.patterns._MOST_SLOTS", 0)
    expected = explained("shapley", "tree", {}, "cpu").values
    torch.testing.assert_close(explained("shapley", "tree", {}, accelerator).values.cpu(), expected)
    monkeypatch.setattr("xai_torch.devices.is_host", lambda device: False)
    with no_default_device():
        found = explained("shapley", "tree", {}, "cpu").values
    torch.testing.assert_close(found, expected)


def test_pairs_gradients_and_faithfulness_pass_both_checks(accelerator):
    def job(device):
        box = xt.wrap(MODELS["net"][0], X, device=device)
        values = xt.IntegratedGradients(box, X, background=2, steps=5).explain(X[:2])
        listed = xt.LogicSHAP(box, X, background=4).interactions(X[:2])
        fitted = xt.LogicSHAP(box, X, background=4, budget=24).interactions(X[:1])
        return values, listed, fitted, xt.faithfulness(box, X, X[:2], values, background=4)

    with no_default_device():
        on_cpu = job("cpu")
    for result, expected in zip(job(accelerator), on_cpu, strict=True):
        assert {tensor.device.type for tensor in tensors_of(result).values()} == {accelerator}
        assert_same(result, expected, 1e-4)
