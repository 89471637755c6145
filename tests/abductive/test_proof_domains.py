"""A proof is of the model as it is, and of all that it says it covers.

The nets here change their class in a pocket so narrow that no probe meets it.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils import dlpack

import xai_torch as xt
from xai_torch.models.watch import Watch

REALS = torch.rand(60, 2, generator=torch.Generator().manual_seed(0))
WHOLE = torch.cartesian_prod(torch.arange(2.0), torch.arange(500.0))
ROW = torch.tensor([[1.0, 1.0]])


class Pocket(nn.Module):
    """Class 1 where `x0 > 0.5`, unless `depth` is set and `x1` is next to `place`."""

    def __init__(self, place=0.3712, depth=5.0, join=torch.sub):
        super().__init__()
        self.place, self.depth, self.join = place, depth, join

    def dip(self, x):
        return (1 - 5000 * (x[:, 1:] - self.place).abs()).relu()

    def forward(self, x):
        x = x.float()
        return self.join(x[:, :1] - 0.5, self.depth * self.dip(x))


def prover(net, data=REALS, **options):
    return xt.PAXp(net, data, delta=1, output="logit", **options)


def finds_the_pocket(paxp, row=ROW):
    is_kept = bool(paxp.explain(row).mask[0, 1])
    assert bool(paxp.contrast(row, fixed=["x0"]).impossible) != is_kept
    return is_kept


UNWATCHED = {"depth": 0.0, "join": torch.sub}


class Delegating(Pocket):
    """It looks its `depth` and `join` up where no watch does."""

    def __init__(self, place=0.3712):
        super().__init__(place)
        del self.depth, self.join

    def __getattr__(self, name):
        return UNWATCHED[name] if name in UNWATCHED else super().__getattr__(name)


@pytest.mark.parametrize(
    "change",
    [*(pytest.param(one, marks=pytest.mark.long) for one in ("hook", "attribute")), "unwatched"],
)
@pytest.mark.parametrize(("data", "place"), [(REALS, 0.3712), (WHOLE, 371)], ids=["net", "listed"])
def test_a_proof_is_of_the_model_as_it_is_at_that_call(data, place, change, monkeypatch):
    net = Delegating(place)
    paxp = prover(net, data)
    old = paxp.explain(ROW)
    wide = paxp.widen(old)
    assert not finds_the_pocket(paxp)
    if change == "hook":
        net.register_forward_hook(lambda _, inputs, logit: logit - 5 * net.dip(inputs[0]))
    elif change == "attribute":
        net.depth = 5.0
    else:
        monkeypatch.setitem(UNWATCHED, "depth", 5.0)
    assert finds_the_pocket(paxp)
    assert paxp.enumerate(ROW).axps == [("x0", "x1")]
    for reasons in (old, wide):
        with pytest.raises(xt.InputError, match="another model"):
            paxp.widen(reasons)


def test_a_model_that_has_lost_its_proofs_is_refused(monkeypatch):
    monkeypatch.setitem(UNWATCHED, "depth", 5.0)
    paxp = prover(Delegating())
    monkeypatch.setitem(UNWATCHED, "join", lambda logit, dip: logit - dip.sin())
    with pytest.raises(xt.InputError, match=r"has changed.*`sin`"):
        paxp.explain(ROW)


def test_a_watch_sees_hooks_come_and_go():
    net = nn.Sequential(nn.ReLU())
    for register in (net[0].register_forward_hook, net.register_forward_pre_hook):
        watch = Watch(net)
        with register(lambda *_: None):
            assert watch.has_changed()
        assert not watch.has_changed()


def set_data(logit, dip):
    logit.data = logit.data - dip.data
    return logit


def through_numpy(logit, dip):
    buffer = torch.zeros(dip.shape)
    array = buffer.numpy()
    buffer.copy_(dip)
    return logit - torch.tensor(array)


def in_a_thread(logit, dip):
    with ThreadPoolExecutor(1) as pool:
        return logit - pool.submit(torch.clone, dip).result()


def after(passage):
    return lambda logit, dip: logit - passage(dip).reshape(-1, 1)


READ = {
    "data": set_data,
    "subclass": after(lambda t: t.as_subclass(torch.Tensor)),
    "parameter": after(lambda t: nn.Parameter(t, False)),
    "literals": after(lambda t: t * torch.Tensor([1]) * torch.from_numpy(np.ones(1, "f"))),
}
REFUSED = {
    "Tensor": after(lambda t: torch.Tensor([[v] for v in t[:, 0]])),
    "LongTensor": after(lambda t: torch.LongTensor(list(t[:, 0].long()))),
    "new": after(lambda t: t.new(list(t[:, 0]))),
    "new_tensor": after(lambda t: t.new_tensor(list(t[:, 0]))),
    "asarray": after(lambda t: torch.asarray(list(t[:, 0]))),
    "keyword": after(lambda t: torch.tensor(data=list(t[:, 0]))),
    "apply": after(lambda t: torch.zeros_like(t).map_(t, lambda _, v: v)),
    "dlpack": after(lambda t: dlpack.from_dlpack(dlpack.to_dlpack(t))),
    "numpy": through_numpy,
    "thread": in_a_thread,
}


@pytest.mark.parametrize("name", READ)
def test_a_value_is_followed_into_any_alias(name):
    reasons = prover(Pocket(join=READ[name])).explain(ROW)
    assert (reasons.mask.tolist(), reasons.minimality[0]) == ([[True, True]], "subset")


@pytest.mark.parametrize("name", REFUSED)
def test_a_value_that_leaves_the_operations_is_refused(name):
    with pytest.raises(xt.InputError, match=r"depends? on (its|the) input"):
        prover(Pocket(join=REFUSED[name]))


def test_a_proof_covers_the_ids_that_the_data_skips():
    ids = torch.tensor(list(product([0, 1], [0, 1, 2, 8, 9])))
    assert finds_the_pocket(prover(Pocket(5), ids), ROW.long())
    beyond = prover(Pocket(11), ids)
    assert not finds_the_pocket(beyond, ROW.long())
    assert finds_the_pocket(beyond, torch.tensor([[1, 13]]))


def test_ids_that_the_model_refuses_are_left_out_and_named():
    def lookup(ids):
        return torch.tensor([a - 0.5 - table[b] for a, b in ids.tolist()])

    table, ids = {0: 0, 1: 0, 9: 0}, torch.tensor(list(product([0, 1], [0, 1, 9])))
    paxp = prover(lookup, ids)
    assert not finds_the_pocket(paxp, ROW.long())
    for result in (paxp.explain(ROW.long()), paxp.contrast(ROW.long())):
        assert "ids of x1 that the model fails on" in " ".join(result.notes)
    table[5] = 3
    assert finds_the_pocket(paxp, ROW.long())
    table[10**7] = 0
    with pytest.raises(xt.InputError, match="only the data's ids"):
        prover(lookup, torch.cat([ids, torch.tensor([[0, 10**7]])]))


def test_a_fractional_radius_covers_all_reals_of_floats_and_is_refused_for_integers():
    flags = torch.tensor(list(product([0.0, 1.0], repeat=2)))
    paxp = prover(Pocket(0.95), flags, radius=0.1)
    assert finds_the_pocket(paxp)
    assert "all reals" in paxp.explain(ROW).notes[0]
    assert not finds_the_pocket(prover(Pocket(0.85), flags, radius=0.1))
    for radius in (0.1, {"x1": 0.5}):
        with pytest.raises(xt.InputError, match="lets no integer move"):
            prover(Pocket(), flags.long(), radius=radius)


@pytest.mark.long
@pytest.mark.parametrize("model", [LogisticRegression(C=1e4), DecisionTreeClassifier()], ids=str)
def test_a_fractional_radius_moves_the_floats_of_a_frame(model):
    data = pd.DataFrame(list(product([0.0, 1.0], [0, 1])), columns=["real", "count"])
    paxp = xt.PAXp(model.fit(data, data.real > 0), data, delta=1, radius=0.7)
    reasons, contrast = paxp.explain(data), paxp.contrast(data)
    assert reasons.mask.tolist() == [[True, False]] * 4
    assert "integers of 'count' cannot move" in reasons.notes[0]
    assert (model.predict(contrast.counterfactuals) != model.predict(data)).all()
    assert (contrast.counterfactuals - data).abs().max().max() <= 0.7


@pytest.mark.parametrize("step", [1, pytest.param(0.5, marks=pytest.mark.long)])
def test_widened_ranges_end_where_the_proof_does(step):
    data = pd.DataFrame({"x": np.arange(0, 10, step)})
    model = DecisionTreeClassifier().fit(data, data.x > 5)
    paxp = xt.PAXp(model, data, delta=1, radius=4.5)
    first, last = paxp.widen(paxp.explain(data[data.x.isin([2, 8])]))
    assert first.ranges()[0]["x"]["low"] == 0
    assert 5 <= first.ranges()[0]["x"]["high"] < 5 + step
    assert last.ranges()[0]["x"]["high"] == data.x.max()
    assert "0 <= x" in str(first)


def test_a_refusal_names_the_step_of_a_pipeline():
    data = REALS.double().numpy()
    model = make_pipeline(PCA(1), LogisticRegression()).fit(data, data[:, 0] > 0.5)
    with pytest.raises(xt.InputError, match=r"runs on the host because .*PCA"):
        xt.PAXp(model, data, delta=1)
