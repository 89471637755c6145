"""Proved reasons for nets, against mixed-integer programs, attacks and the models themselves."""

from copy import deepcopy
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from sklearn.neural_network import MLPClassifier
from torch import nn

import xai_torch as xt
from tests.abductive.test_net_reading import (
    NETS,
    Net,
    ids_and_numbers,
    mlp,
    numbers,
    people,
    pipeline,
    seeded,
)
from tests.oracles.nets import attack, box_of, excess, greatest
from xai_torch.abductive import finding
from xai_torch.verification.nets.activations import Rectifier

# What the solver's own tolerances may add to a maximum.
SOLVER_ERROR = 1e-6


def random_problem(seed):
    """A ReLU net, its data, and arguments: in turn a classifier, one logit and a regressor."""
    torch.manual_seed(seed)
    d, outputs = 4 + seed % 4, 1 if seed % 3 else 3
    widths = [d, *[6] * (1 + seed % 2)]
    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU())]
    net, data = nn.Sequential(*layers, nn.Linear(6, outputs)), 2 * torch.randn(30, d)
    data[:, 0] = data[:, 0].round()
    net[-1].bias.data -= net(data).mean(0).detach()
    options = {"output": "logit", "radius": [None, 1.5][seed // 2 % 2]}
    if seed % 3 == 2:
        options |= {"output": "value", "tolerance": float(net(data).detach().std())}
    return net, data, options


def checked_against_the_solver(seed, rows=3):
    """How many reasons are proved minimal. Each is sound, and each such claim true."""
    net, data, options = random_problem(seed)
    reasons = xt.PAXp(net, data, delta=1, **options).explain(data[:rows])
    known = options["radius"], options.get("tolerance")
    for row, reason in zip(data, reasons, strict=False):
        assert excess(net, data, row, reason.mask, *known) < SOLVER_ERROR, "unsound"
        for j in reason.mask.nonzero()[:, 0] if reason.minimality == "subset" else ():
            fewer = reason.mask.index_fill(0, j, False)
            assert excess(net, data, row, fewer, *known) > -SOLVER_ERROR
    return (reasons.minimality == "subset").sum()


def test_reasons_are_sound_and_minimal():
    assert sum(checked_against_the_solver(seed, 2) for seed in range(3)) == 6


@pytest.mark.long
def test_reasons_are_sound_and_minimal_on_many_nets():
    assert sum(map(checked_against_the_solver, range(3, 63))) >= 175


@pytest.fixture
def unsound_bound(monkeypatch):
    """The line over an activation passes through 0."""
    relaxed = Rectifier.relaxed

    def too_low(self, low, high):
        lines = relaxed(self, low, high)
        return lines._replace(upper_offset=0 * lines.upper_offset)

    monkeypatch.setattr(Rectifier, "relaxed", too_low)


@pytest.mark.usefixtures("unsound_bound")
def test_the_solver_catches_an_unsound_bound():
    with pytest.raises(AssertionError, match="unsound"):
        test_reasons_are_sound_and_minimal()


def attacked(name):
    """Reasons for a net whose classes all occur, and whether an attack breaks each."""
    make, shape = NETS.get(name, (wide_net, (40,)))
    net, data = seeded(make).eval(), numbers(*shape)
    last = [part for part in net.modules() if isinstance(part, nn.Linear)][-1]
    last.bias.data -= net(data.clone()).mean(0).detach()
    reasons = xt.PAXp(net, data, delta=1, radius=0.5, output="logit", budget=60).explain(data[:6])
    return reasons, attack(net, data, data[:6], reasons.mask, 0.5)


def wide_net():
    return nn.Sequential(
        nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 3)
    )


@pytest.mark.parametrize(
    "name",
    [
        "wide",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("Tanh()", "GELU(approximate='none')", "max pool", "residual", "sequence")
        ),
    ],
)
def test_no_attack_breaks_a_reason(name):
    reasons, is_broken = attacked(name)
    assert not is_broken.any()
    assert 0 < reasons.mask.double().mean() < 0.85


@pytest.mark.long
@pytest.mark.usefixtures("unsound_bound")
def test_the_attack_catches_an_unsound_bound():
    assert attacked("wide")[1].any()


def test_a_proof_allows_for_the_models_own_rounding():
    """With exact numbers the first input cancels. In float32 it swallows the second."""
    net = Net(lambda x: (x[:, 0] + x[:, 1]) - x[:, 0] - 0.1)
    data = torch.tensor([[0.5, 0.3], [1e8, 0.25], [0.0, 0.4]])
    assert (net(data) > 0).tolist() == [True, False, True]
    reason = xt.PAXp(net, data, delta=1, output="logit").explain(data[:1])
    assert reason.mask.tolist() == [[True, False]]


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1)])
def test_a_tie_that_goes_to_another_class_is_not_proved_away(last):
    net = Net(lambda last, x: last(torch.stack([0 * x[:, 1], x[:, 0].relu()], 1)), last)
    data = torch.tensor([[1.0, 0.5], [1e-9 * isinstance(last, nn.Softmax), 0.1], [0.5, 0.7]])
    assert net(data).argmax(1).tolist() == [1, 0, 1]
    reason = xt.PAXp(net, data, delta=1, output="logit").explain(data[:1])
    assert (reason.mask.tolist(), reason.minimality[0]) == ([[True, False]], "subset")


@pytest.mark.parametrize(
    ("outputs", "last", "options"),
    [
        (1, nn.Identity(), {"output": "logit"}),
        (1, nn.Sigmoid(), {"output": "probability"}),
        (2, nn.Softmax(1), {}),
        (2, nn.LogSoftmax(1), {}),
    ],
)
def test_a_cutoff_is_proved_behind_any_link(outputs, last, options):
    logits, data = seeded(lambda: mlp(nn.ReLU(), outputs=outputs)), numbers(6)
    direction = np.array([-1.0, 1.0][-outputs:])
    scores = logits(data).detach().double().numpy() @ direction
    edge = scores.mean()
    box = xt.wrap(nn.Sequential(logits, last), data, cutoff=1 / (1 + np.exp(-edge)), **options)
    reasons = xt.PAXp(box, data, delta=1, radius=1).explain(data[:2])
    assert set(reasons.minimality) == {"subset"}
    for row, mask, side in zip(data, reasons.mask, np.sign(edge - scores), strict=False):
        low, high = (end.double().numpy() for end in box_of(data, row, mask, 1))
        assert greatest(logits, low, high, side * direction) < side * edge + SOLVER_ERROR


@pytest.mark.long
def test_each_label_of_a_multilabel_net_has_its_own_proof():
    logits, data = seeded(lambda: mlp(nn.ReLU(), outputs=3)), numbers(6)
    logits[-1].bias.data -= logits(data).mean(0).detach()
    paxp = xt.PAXp(
        nn.Sequential(logits, nn.Sigmoid()), data, delta=1, radius=1, output="multilabel"
    )
    for label, reason in enumerate(paxp.explain(data[[0, 0, 0]], target=[0, 1, 2])):
        low, high = (end.double().numpy() for end in box_of(data, data[0], reason.mask, 1))
        direction = -np.eye(3)[label] * float(logits(data[0])[label].detach().sign())
        assert greatest(logits, low, high, direction) < SOLVER_ERROR
        assert reason.minimality == "subset"


def test_ids_are_proved_for_every_one():
    net, (ids, values) = ids_and_numbers()
    net.eval().layers[2][-1].bias.data -= net(ids, values).mean(0).detach()
    reasons = xt.PAXp(net, (ids, values), delta=1, output="logit").explain((ids[:6], values[:6]))
    lines = [torch.linspace(column.min(), column.max(), 25).tolist() for column in values.T]
    assert set(reasons.minimality) == {"subset"}
    grid = torch.tensor(list(product(range(4), range(3), *lines)))
    for row, reason in zip(torch.cat([ids, values], 1), reasons, strict=False):
        points = row.where(reason.mask, grid)
        assert (net(points[:, :2].long(), points[:, 2:]).argmax(1) == reason.predicted_class).all()


@pytest.fixture(scope="module")
def lender():
    frame, score = people()
    last = MLPClassifier((8,), solver="lbfgs", tol=0.05, alpha=1, random_state=0)
    return pipeline(last).fit(frame, score > 0), frame


def mixtures(frame, count=4000):
    """Rows whose columns are drawn each on its own, half of the numbers at an end."""
    random = np.random.default_rng(0)
    drawn = frame.apply(lambda column: random.choice(column, count)).astype(frame.dtypes)
    for name in ("age", "income", "debt"):
        ends = random.choice([frame[name].min(), frame[name].max()], count)
        drawn[name] = drawn[name].where(random.random(count) < 0.5, ends)
    return drawn


def test_a_pipeline_has_widened_proofs_under_a_rule(lender):
    model, frame = lender
    rule = "debt < age / 50"
    rows, drawn = frame.query(rule)[:2], mixtures(frame).query(rule)
    paxp = xt.PAXp(model, frame, delta=1, rules=rule)
    reasons = paxp.explain(rows)
    assert set(reasons.minimality) == {"subset"}
    wide = paxp.widen(reasons)
    assert (wide.coverage > 0.02).all()
    decisions = model.predict(drawn)
    for ranges, decision in zip(wide.ranges(), wide.predicted_class, strict=True):
        meets = np.ones(len(drawn), bool)
        for name, allowed in ranges.items():
            column = drawn[name]
            if "levels" in allowed:
                inside = column.isin(allowed["levels"])
            else:
                inside = column.between(allowed["low"], allowed["high"])
            meets &= inside.where(column.notna(), allowed["missing"]).to_numpy(bool)
        assert set(decisions[meets]) == {decision}


def test_a_rule_lets_a_feature_go():
    net, data = Net(lambda x: (x[:, 0] - x[:, 1]).relu() - 0.4), numbers(2).abs().clamp(max=3)
    data[0] = torch.tensor([0.2, 1.0])
    sizes = [
        xt.PAXp(net, data, delta=1, output="logit", rules=rules).explain(data[:1]).mask.sum()
        for rules in (None, "x0 <= x1")
    ]
    assert sizes == [1, 0]


def test_enumeration_and_the_minimum_agree_with_the_solver():
    net, data, options = random_problem(4)
    masks = torch.tensor(list(product([False, True], repeat=4)))
    enough = [mask for mask in masks if excess(net, data, data[0], mask) < 0]
    sets = [frozenset(f"x{j}" for j in mask.nonzero()[:, 0]) for mask in enough]
    paxp = xt.PAXp(net, data, delta=1, search="minimum", **options)
    listed, reason = paxp.enumerate(data[:1]), paxp.explain(data[:1])[0]
    assert listed.complete
    assert set(map(frozenset, listed.axps)) == {s for s in sets if not any(t < s for t in sets)}
    assert (reason.mask.sum(), reason.minimality) == (min(map(len, sets)), "minimum")


@pytest.mark.parametrize("delta", [0.95, pytest.param(1, marks=pytest.mark.long)])
def test_no_recourse_is_proved_exactly_where_none_exists(delta):
    net, data, options = random_problem(1)
    kept = torch.tensor([True, True, False, True, False])
    contrast = xt.PAXp(net, data, delta=delta, **options).contrast(data[:12], ["x0", "x1", "x3"])
    exists = [excess(net, data, row, kept) > 0 for row in data[:12]]
    assert contrast.found.tolist() == (~contrast.impossible).tolist() == exists
    assert 0 < sum(exists) < 12


def test_a_contrast_makes_up_no_id():
    table = nn.Embedding.from_pretrained(torch.tensor([[1.0], [-5.0], [1.0]]))
    net = Net(lambda table, ids, x: table(ids[:, 0]) + x / 10, table)
    data = 2 * (torch.arange(40) % 2)[:, None], numbers(1)
    contrast = xt.PAXp(net, data, delta=1, output="logit").contrast((data[0][:1], data[1][:1]))
    assert not (contrast.found | contrast.impossible).any()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_net_and_the_random_state_are_untouched(mode):
    net, data = seeded(NETS["train mode"][0]), numbers(6)
    weights, state = deepcopy(net.state_dict()), torch.get_rng_state()
    with mode():
        xt.PAXp(net, data, delta=1, radius=0.5, output="logit", budget=1).explain(data[:2])
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert net.training
    assert torch.get_rng_state().equal(state)
    assert data.equal(numbers(6))


def test_what_a_net_never_reads_is_not_needed_even_at_a_tie():
    data = numbers(3)
    constant = xt.PAXp(Net(lambda x: 0 * x), data, delta=1, output="logit")
    assert not constant.explain(data[:2]).mask.any()
    assert constant.contrast(data[:2]).impossible.all()
    exact = xt.PAXp(Net(lambda x: x[:, 1].tanh()), data, delta=1, output="value", tolerance=0)
    reason = exact.explain(data[:1])[0]
    assert (reason.mask.tolist(), reason.minimality) == ([False, True, False], "subset")


def test_a_small_budget_gives_a_longer_reason_and_claims_no_minimality():
    net, data = seeded(wide_net), numbers(40)
    net[-1].bias.data -= net(data).mean(0).detach()
    reasons = xt.PAXp(net, data, delta=1, radius=1, output="logit", budget=1).explain(data[:3])
    assert set(reasons.minimality) == {"none"}
    assert reasons.out_of_budget.all()
    assert not attack(net, data, data[:3], reasons.mask, 1).any()


def test_a_rows_reason_depends_on_no_other_row_and_can_be_proved_again():
    net, data, options = random_problem(3)
    paxp = xt.PAXp(net, data, delta=1, **options)
    together = paxp.explain(data[:8]).mask
    assert torch.cat([paxp.explain(data[[i]]).mask for i in (7, 2)]).equal(together[[7, 2]])
    assert (paxp.precision(data[:8], together) == 1).all()
    assert paxp.explain(data[:0]).mask.shape == (0, 7)


def test_a_training_step_and_a_new_hook_are_followed():
    net, data, options = random_problem(0)
    paxp = xt.PAXp(net, data, delta=1, **options)
    assert paxp.explain(data[:4]).mask[:, :2].any()
    net[0].weight.data[:, :2] = 0
    assert not paxp.explain(data[:4]).mask[:, :2].any()
    net[0].register_forward_pre_hook(lambda module, inputs: inputs[0].flip(1))
    assert not paxp.explain(data[:4]).mask[:, 2:].any()


@pytest.mark.long
def test_bounds_spare_a_sampled_search_its_first_tests(monkeypatch):
    net, data = (
        seeded(lambda: nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 1))),
        numbers(12),
    )
    net[0].weight.data[:, 3:] /= 30
    net[-1].bias.data -= net(data).mean().detach()
    calls = []
    net.register_forward_pre_hook(lambda module, inputs: calls.append(len(inputs[0])))

    def masks_and_calls():
        paxp = xt.PAXp(net, data, delta=0.999, output="logit")
        calls.clear()
        return paxp.explain(data[:4]).mask, sum(calls)

    masks, with_bounds = masks_and_calls()
    monkeypatch.setattr(finding, "_HEAD_START_DELTA", 2)
    same, without = masks_and_calls()
    assert masks.equal(same)
    assert with_bounds < 0.8 * without
