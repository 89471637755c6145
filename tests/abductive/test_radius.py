"""`radius=` on each kind of prover, against the models' own answers on a grid."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from xai_torch.abductive import engine

GRID = pd.DataFrame(list(product(range(8), repeat=4)), columns=list("abcd"))
DATA = GRID.sample(300, random_state=0)
LABELS = DATA.a + DATA.b - DATA.c * DATA.d / 6 > 5
ROWS = DATA[:8]
MODELS = {
    "tree": DecisionTreeClassifier(random_state=0),
    "forest": RandomForestClassifier(5, max_depth=4, random_state=0),
    "linear": LogisticRegression(),
    "net": MLPClassifier((6,), solver="lbfgs", tol=0.02, alpha=1, random_state=0),
    "enumerated": KNeighborsClassifier(3),
}


@pytest.mark.parametrize(
    ("name", "radius"),
    [
        *product(["tree", "linear", "net"], [2.5]),
        ("forest", {"a": 1, "c": 0}),
        pytest.param("enumerated", 2.5, marks=pytest.mark.long),
        pytest.param("net", {"b": 1}, marks=pytest.mark.long),
    ],
)
def test_all_that_is_proved_is_about_the_rows_within_the_radius(name, radius, monkeypatch):
    if name == "net":
        monkeypatch.setattr(engine.Engine, "enumerator", None)
    model = MODELS[name].fit(DATA, LABELS)
    decisions, grid = model.predict(GRID), GRID.to_numpy()
    limits = [radius.get(c, 9) for c in GRID] if isinstance(radius, dict) else radius
    paxp = xt.PAXp(model, DATA, delta=1, radius=radius)
    reasons, contrast = paxp.explain(ROWS), paxp.contrast(ROWS)
    wide = paxp.widen(reasons)
    for i, row in enumerate(ROWS.to_numpy()):
        is_near = (np.abs(grid - row) <= limits).all(1)
        is_other = is_near & (decisions != reasons.predicted_class[i])
        changes, mask = grid[is_other] != row, reasons.mask[i].numpy()
        assert changes[:, mask].any(1).all()
        assert reasons.minimality[i] == "subset"
        assert all(
            (changes[:, mask & (np.arange(4) != j)].sum(1) == 0).any() for j in mask.nonzero()[0]
        )
        assert (contrast.found[i], contrast.impossible[i]) == (is_other.any(), not is_other.any())
        assert (np.abs(contrast.witnesses[i].numpy() - row) <= limits).all()
        assert not is_other.any() or contrast.mask[i].sum() == changes.sum(1).min()
        for column, ends in wide[i].ranges()[0].items():
            is_near &= GRID[column].between(ends["low"], ends["high"]).to_numpy()
        assert not (is_near & is_other).any()
        assert wide.coverage[i] == pytest.approx(is_near[DATA.index].mean())
    assert (wide.data_precision == 1).all()
    assert (paxp.summary(reasons, draws=100).rechecked == 1).all()
    assert (paxp.summary(wide, draws=100).rechecked == 1).all()


def test_the_radius_is_stated_saved_and_told_apart(tmp_path):
    model = MODELS["forest"].fit(DATA, LABELS)
    for radius, words in ((1, "within 1 of their own"), ({"a": 1}, "a within 1")):
        paxp = xt.PAXp(model, DATA, delta=1, radius=radius)
        reasons = paxp.explain(ROWS)
        assert words in str(reasons[0])
        again = xt.load(xt.save(paxp, tmp_path)).explain(ROWS)
        assert (again.radius, again.notes) == (radius, reasons.notes)
        assert again.mask.equal(reasons.mask)
        with pytest.raises(xt.InputError, match="other data or settings"):
            xt.PAXp(model, DATA, delta=1).widen(reasons)


def test_a_number_with_a_radius_stays_present_or_missing():
    data = pd.DataFrame({"x": [0.5, 1.5, 2.5, 3.5, np.nan, np.nan]})
    model = DecisionTreeClassifier().fit(data, data.x.isna())
    assert xt.PAXp(model, data, delta=1).explain(data).mask.all()
    assert not xt.PAXp(model, data, delta=1, radius=1).explain(data).mask.any()


def test_patches_of_an_image_have_contrasts_within_the_radius():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(100, 2, bias=False))
    images = torch.rand(30, 1, 10, 10) - 0.5
    paxp = xt.PAXp(net, images, delta=1, radius=0.1, players=xt.Players.patches(5), output="logit")
    reasons, contrast = paxp.explain(images[:6]), paxp.contrast(images[:6])
    assert contrast.found.equal(reasons.mask.any(1))
    assert (contrast.mask & reasons.mask).any(1).equal(contrast.found)
    assert (contrast.witnesses - images[:6].flatten(1)).abs().max() < 0.1 + 1e-7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": 1, "delta": 0.9}, "limits the domain of a proof"),
        ({"radius": 1, "baseline": 0}, "a baseline is one input"),
        ({"radius": -1}, "radius"),
        ({"radius": float("nan")}, "radius"),
        ({"radius": [1, 2, 3, 4]}, "radius"),
        ({"radius": {"e": 1}}, "no column"),
        ({"radius": {"d": 1}}, "have no distance"),
    ],
)
def test_a_radius_that_means_nothing_is_refused(options, message):
    box = xt.wrap(MODELS["linear"].fit(DATA, LABELS), DATA, categorical=["d"])
    with pytest.raises(xt.InputError, match=message):
        xt.PAXp(box, DATA, **{"delta": 1} | options)
