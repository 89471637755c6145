"""Proofs for nets on an accelerator, and with a default device on which nothing can be made."""

import pytest
import torch
from torch import nn

import xai_torch as xt
from tests.abductive.test_net_reading import NETS, ids_and_numbers, numbers, seeded
from xai_torch.data.layouts import map_tensors


def with_ids():
    net, data = ids_and_numbers()
    net.eval().layers[2][-1].bias.data -= net(*data).mean(0).detach()
    return net, data


def convolutional():
    make, shape = NETS["sequence"]
    net, data = seeded(make), numbers(*shape)
    net[-1].bias.data -= net(data).mean(0).detach()
    return net, data


def job(problem, device):
    net, data = problem
    box = xt.wrap(net, data, output="logit", device=device)
    paxp = xt.PAXp(box, data, delta=1, radius=1, budget=150)
    rows = map_tensors(lambda part: part[:2], data)
    reasons = paxp.explain(rows)
    assert reasons.mask.device == box.device
    return reasons.mask.tolist(), paxp.precision(rows, reasons.mask).tolist()


@pytest.mark.long_on_stand_in
@pytest.mark.parametrize("make", [with_ids, convolutional])
def test_proofs_on_a_device_are_those_on_the_host(make, accelerator):
    assert job(make(), accelerator) == job(make(), "cpu")


@pytest.mark.long_on_stand_in
def test_a_net_on_a_device_without_float64_is_bounded_on_the_host(stand_in):
    stand_in.float64 = False
    assert job(with_ids(), "standin") == job(with_ids(), "cpu")


@pytest.mark.long_on_stand_in
def test_a_radius_and_a_head_start_work_on_a_device(accelerator):
    net, data = seeded(lambda: nn.Linear(3, 2)), numbers(3)

    def results(device):
        box = xt.wrap(net, data, output="logit", device=device)
        paxp = xt.PAXp(box, data, delta=1, radius=1)
        sampled = xt.PAXp(box, data, delta=0.99).explain(data[:1])
        found = paxp.widen(paxp.explain(data[:1])), paxp.contrast(data[:2]), sampled
        return list(map(str, found))

    assert results(accelerator) == results("cpu")


def test_no_tensor_is_made_on_the_default_device():
    problem = with_ids()
    expected = job(problem, "cpu")
    with torch.device("meta"):
        assert job(problem, "cpu") == expected
