"""Proofs for any model on a small discrete domain, against a visit to all sets of features."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import xai_torch as xt
from tests.abductive import test_brute_force as checks
from tests.abductive.cases import random_case
from tests.explainers import assert_same
from tests.oracles.reasons import Domain, Subsets, members
from tests.test_devices import no_default_device

PROMISES = [
    checks.test_proofs_are_sound_and_minimal,
    checks.test_enumeration_lists_every_axp_and_cxp,
    checks.test_a_smallest_contrast_is_found_whenever_there_is_one,
    checks.test_a_plausible_contrast_is_the_smallest_that_makes_no_value_missing,
]


def hidden_case(family, rules, seed):
    """The same model inside a function, where nothing can be read from it."""
    case = random_case(family, rules, seed)
    box = case.box
    if box.classes is None:
        hidden = xt.wrap(lambda rows: box.predict(rows), case.frame, output="value")
    else:
        hidden = xt.wrap(lambda rows: box.predict_proba(rows), case.frame, output="probability")
    return type(case)(**vars(case) | {"box": hidden})


@pytest.mark.parametrize(
    ("family", "rules"),
    [
        ("logistic of 3 classes", "relations"),
        ("regression forest", "no rules"),
        pytest.param("logistic of 3 classes", "no rules", marks=pytest.mark.long),
        pytest.param("regression forest", "constants", marks=pytest.mark.long),
    ],
)
def test_a_function_keeps_every_promise_of_a_proof(family, rules, monkeypatch):
    case = hidden_case(family, rules, 0)
    monkeypatch.setattr(checks, "random_case", lambda *_: case)
    for promise in PROMISES:
        promise(family, rules, 0)
    checks.test_widened_reasons_hold_and_can_go_no_further(family, rules, 0, 1)


def binary_net(inputs):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(inputs, 16), nn.Softsign(), nn.Linear(16, 3, bias=False))
    return net, torch.randint(2, (200, inputs)).float()


def test_a_net_of_ten_binary_inputs_has_minimum_reasons_for_groups():
    net, data = binary_net(10)
    ids = torch.tensor([0, 0, 0, 1, 2, 3, 4, 5, 6, 6])
    paxp = xt.PAXp(
        net, data, delta=1, output="logit", players=xt.Players.mask(ids), search="minimum"
    )
    points = torch.tensor(list(product([0.0, 1.0], repeat=10)))
    classes = net(points).argmax(1)
    masks = torch.tensor(list(product([False, True], repeat=7)))
    for row, reason in zip(data[:12], paxp.explain(data[:12]), strict=True):
        differs = (points[classes != net(row).argmax()] != row).float()
        forcing = masks[(masks[:, ids].float() @ differs.T > 0).all(1)]
        assert (forcing == reason.mask).all(1).any()
        assert (reason.mask.sum(), reason.minimality) == (forcing.sum(1).min(), "minimum")


def test_a_host_estimator_sees_the_domain_once_a_call():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(3, size=(60, 4)), columns=list("abcd"))
    model = KNeighborsClassifier(3).fit(frame, frame.a + frame.b * frame.c > 2)
    sizes = []

    def scores(rows):
        sizes.append(len(rows))
        return model.predict_proba(rows)

    paxp = xt.PAXp(scores, frame, delta=1, output="probability")
    paxp.enumerate(frame[:1])
    sizes.clear()
    listed = paxp.enumerate(frame[1:2])
    assert sum(sizes) == 1 + 3**4
    truth = Subsets(Domain(frame, model.predict), frame.iloc[1])
    assert {frozenset(map("abcd".index, names)) for names in listed.axps} == truth.axps
    direct = xt.PAXp(model, frame, delta=1).explain(frame[1:2])
    assert members(direct.mask[0]) in truth.axps


def alarm(rows):
    """True only at values that the data lacks."""
    a, b = rows.a, rows.b
    return ((a == 3) & (b == 1) | (a == 0.25) | a.isna() & (b == 0)).astype(float)


FLAGS = pd.DataFrame(list(product([0.0, 1.0], repeat=3)), columns=list("abc"))


@pytest.mark.parametrize(
    ("a", "b", "axps"),
    [
        (1, 1, {()}),
        (2, 1, {()}),
        (4, 1, {("a",)}),
        (4, 0, {("a",), ("b",)}),
        (3, 1, {("a", "b")}),
        (np.nan, 1, {("b",)}),
    ],
)
def test_the_domain_is_widened_to_hold_the_row(a, b, axps):
    paxp = xt.PAXp(alarm, FLAGS, delta=1, output="value", tolerance=0.5)
    listed = paxp.enumerate(pd.DataFrame({"a": [a], "b": [b], "c": [0]}))
    assert (set(listed.axps), listed.complete) == (axps, True)


@pytest.mark.parametrize("a", [0.5, 1e9])
def test_a_row_that_makes_the_domain_too_large_keeps_that_feature_and_claims_no_minimality(a):
    paxp = xt.PAXp(alarm, FLAGS, delta=1, output="value", tolerance=0.5)
    rows = pd.DataFrame({"a": [a, 1], "b": [1, 1], "c": [0, 0]})
    reasons = paxp.explain(rows)
    assert reasons.mask.tolist() == [[True, False, False], [False] * 3]
    assert reasons.minimality.tolist() == ["none", "subset"]
    assert not paxp.contrast(rows[:1]).impossible.any()


def test_ids_take_every_value_in_the_range_of_the_data():
    seen = set()

    def lookup(ids):
        seen.update(ids[:, 0].tolist())
        return ((ids[:, 0] == 7) & (ids[:, 1] == 1)).double()

    data = torch.tensor(list(product([0, 5, 900], [0, 1])))
    paxp = xt.PAXp(lookup, data, delta=1, output="value", tolerance=0.5)
    assert paxp.enumerate(torch.tensor([[5, 0]])).axps == [("x0",), ("x1",)]
    assert paxp.enumerate(torch.tensor([[7, 0]])).cxps == [("x1",)]
    reasons = paxp.explain(torch.tensor([[7, 0]]))
    assert reasons.mask.tolist() == [[False, True]]
    assert seen == set(range(901))


def test_another_device_gives_the_same_proofs(accelerator):
    def job(device):
        box = xt.wrap(net, data, output="logit", device=device)
        return xt.PAXp(box, data, delta=1, rules="x0 or x1").explain(rows)

    net, data = binary_net(5)
    rows = data[data[:, 0] == 1][:4]
    with no_default_device():
        on_cpu = job("cpu")
    assert_same(job(accelerator), on_cpu, 1e-9)


def test_a_training_step_is_followed():
    net, data = binary_net(4)
    paxp = xt.PAXp(net, data, delta=1, output="logit")
    before = paxp.explain(data[:20]).mask
    with torch.no_grad():
        net[0].weight[:, :3] = 0
    assert before[:, :3].any()
    assert not paxp.explain(data[:20]).mask[:, :3].any()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.eye(21), "2,097,152 points, and the limit is 1,048,576"),
        (np.eye(1100), "over a trillion"),
        (np.eye(3) / 2, "'x0' is continuous"),
    ],
)
def test_a_large_domain_is_refused_with_the_cause(data, cause):
    with pytest.raises(xt.InputError, match=cause):
        xt.PAXp(lambda rows: rows.sum(1), data, delta=1, output="value")
