"""How many operations a job launches on an accelerator, and how often the host waits for it."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.costs import long
from tests.explainers import assert_same, tensors_of
from tests.samples import net
from tests.stand_in import DEVICE

X = np.random.default_rng(0).normal(size=(300, 10))
Y = (X[:, 0] + X[:, 1] * X[:, 2] > 0).astype(int)
ROWS = X[:10]


def on_net():
    return xt.wrap(net(10, 2).to(DEVICE), X, output="logit")


def on_tree(device=DEVICE):
    return xt.wrap(DecisionTreeClassifier(max_depth=6, random_state=0).fit(X, Y), X, device=device)


def explaining(explainer, rows=ROWS):
    return lambda: explainer.explain(rows)


def screening(box):
    return lambda: xt.MetaANOVA(box, X, samples=100).screen()


# By their names in docs/devices.md, which holds the budgets.
JOBS = {
    "Shapley values, all coalitions": (
        on_net,
        lambda box: explaining(xt.LogicSHAP(box, X, background=8)),
    ),
    "Shapley values, sampled": (
        on_net,
        lambda box: explaining(xt.LogicSHAP(box, X, background=8, budget=200)),
    ),
    "Integrated gradients": (
        on_net,
        lambda box: explaining(xt.IntegratedGradients(box, X, background=4)),
    ),
    "Sampled reasons": (on_net, lambda box: explaining(xt.PAXp(box, X))),
    "Screening, with set-up": (on_net, screening),
    "A NIM's terms": (
        on_net,
        lambda box: explaining(xt.MetaANOVA(box, X).fit([("x1", "x2"), "x0"])),
    ),
    "A NIM's terms, after training": (
        on_net,
        lambda box: explaining(xt.MetaANOVA(box, X).fit([("x1", "x2"), "x0"], steps=2)),
    ),
    "Calibrated weights": (on_net, lambda box: explaining(xt.CalibratedExplainer(box, X, Y))),
    "Factual calibrated weights": (
        on_net,
        lambda box: explaining(xt.CalibratedExplainer(box, X, Y, method="factual")),
    ),
    "Fast calibrated weights": (
        on_net,
        lambda box: explaining(xt.FastCalibratedExplainer(box, X, Y)),
    ),
    "Shapley values of a tree": (on_tree, lambda box: explaining(xt.LogicSHAP(box, X))),
    "Reasons on a tree": (on_tree, lambda box: explaining(xt.PAXp(box, X))),
}


def documented(job):
    page = (Path(__file__).parents[2] / "docs" / "devices.md").read_text()
    cells = re.search(rf"^\| {re.escape(job)} \|(.*)\|$", page, re.MULTILINE)[1].split("|")
    return [int(cell.replace(",", "")) for cell in cells[-2:]]


@pytest.mark.parametrize("job", JOBS)
def test_each_method_keeps_its_budget(job, stand_in):
    wrapped, prepared = JOBS[job]
    box, calls = wrapped(), []
    work = prepared(box)
    work()
    box.core.register_forward_hook(lambda *_: calls.append(1))
    stand_in.reset()
    work()
    operations, synchronisations = documented(job)
    assert stand_in.operations <= operations
    assert stand_in.synchronisations <= synchronisations


@pytest.mark.parametrize(
    "options",
    [
        {},
        long({"search": "minimum", "budget": 40}),
        {"rules": "x0 < x1 + 3"},
        {"distribution": "rows", "players": {"pair": ["x1", "x2"]}},
        {"baseline": "mean"},
        long({"costly": True}),
        {"costly": True, "distribution": "rows"},
    ],
    ids=str,
)
def test_a_search_for_sampled_reasons_waits_once_a_model_call(options, stand_in):
    options = dict(options)
    box, on_cpu = on_net(), xt.wrap(net(10, 2), X, output="logit")
    if options.pop("costly", False):
        box.core.flops = on_cpu.core.flops = 1e9
    paxp, marks = xt.PAXp(box, X[:60], delta=0.9, **options), []
    assert paxp._engine.is_frugal == (box.core.flops == 1e9)
    paxp.explain(X[:1])
    box.core.register_forward_hook(lambda *_: marks.append(stand_in.synchronisations))
    reasons = paxp.explain(X[:3])
    # The first calls find the rows' decisions and the order of the search.
    waits = np.diff(marks)[2:]
    assert len(waits) > 5 and waits.max() <= 1
    assert_same(reasons, xt.PAXp(on_cpu, X[:60], delta=0.9, **options).explain(X[:3]))


def test_an_output_that_is_not_finite_still_stops_a_search(stand_in):
    data = torch.tensor([[1.0, 2.0], [3.0, 4.0]] * 20).to(DEVICE)
    box = xt.wrap(lambda x: 1 / (x[:, 0] + x[:, 1] - 5), data, output="logit")
    with pytest.raises(xt.ModelError, match="returned inf for this row"):
        xt.PAXp(box, data).explain(data[:1])


def tree_jobs(box):
    paxp, shap = xt.PAXp(box, X, delta=0.9), xt.LogicSHAP(box, X, background=4)

    def work():
        reasons, contrast = paxp.explain(X[:2]), paxp.contrast(X[:2], ["x1"], costs={"x0": 3})
        wide = paxp.widen(reasons, contrast), paxp.widen(reasons[0])
        return reasons, contrast, *wide, shap.explain(X[:2], target=0), shap.interactions(X[:2])

    return work


def test_small_tree_jobs_run_on_the_host_and_their_results_on_the_device(stand_in):
    work = tree_jobs(on_tree())
    stand_in.reset()
    results = work()
    # All that the device does is to encode the rows, and to cut a result.
    assert stand_in.operations < 40
    for result, expected in zip(results, tree_jobs(on_tree("cpu"))(), strict=True):
        assert {tensor.device.type for tensor in tensors_of(result).values()} == {DEVICE}
        assert_same(result, expected, 1e-12)
        assert str(result) == str(expected)


def test_a_large_tree_job_runs_on_the_device_and_takes_reasons_from_the_host(stand_in):
    paxp = xt.PAXp(on_tree(), X)
    reasons = paxp.explain(X[:2])
    stand_in.reset()
    assert_same(paxp.explain(X[:2].repeat(300, 0))[::300], reasons)
    assert stand_in.operations > 100
    assert not paxp.summary(reasons, draws=50)["refuted"].any()


def test_the_host_follows_a_refitted_model(stand_in):
    model = GradientBoostingClassifier(n_estimators=2, random_state=0).fit(X, Y)
    shap = xt.LogicSHAP(xt.wrap(model, X, device=DEVICE), X)
    shap.explain(ROWS)
    model.fit(X, X[:, 5] > 0)
    assert_same(shap.explain(ROWS), xt.LogicSHAP(model, X).explain(ROWS))
