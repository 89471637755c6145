"""Players, baselines, distributions and the keywords of `wrap`, in bundles and from them."""

import inspect
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
import torch

import xai_torch as xt
from tests.commands import run
from tests.explainers import assert_same
from tests.samples import net
from tests.shipping.cases import FRAME, NUMBERS, ROWS, Y, forest, nearest, two_labels
from tests.shipping.test_service import explain, metrics, served
from xai_torch.io.bundles import format as names
from xai_torch.io.bundles.checks import WEIGHTS
from xai_torch.io.bundles.format import read_contents, write_contents
from xai_torch.models.arithmetic import _OPS, LINKS
from xai_torch.models.curves import STEPS
from xai_torch.models.dense import ACTIVATIONS
from xai_torch.models.outputs import Outputs

pytestmark = pytest.mark.filterwarnings("error:This explainer")

GROUPS = {"money": ["debt", "income"]}
PLAYERS = ["age", "money", "housing", "married"]
BASELINE = FRAME[7:8].assign(housing="free", debt=0.123)
IMAGES = torch.rand(120, 2, 2, 4, generator=torch.Generator().manual_seed(0))
LOCAL = {
    "PAXp": lambda model, **options: xt.PAXp(model, FRAME, delta=0.9, **options),
    "LogicSHAP": lambda model, **options: xt.LogicSHAP(model, FRAME, **options),
    "Calibrated": lambda model, **options: xt.CalibratedExplainer(model, FRAME, Y, **options),
    "Fast": lambda model, **options: xt.FastCalibratedExplainer(model, FRAME, Y, **options),
    "NIM": lambda model, **options: xt.MetaANOVA(model, FRAME, samples=50, **options).fit(
        [(name,) for name in PLAYERS], steps=5
    ),
}


class Halves(xt.Players):
    names = ("left", "right")

    def assign(self, shape):
        return torch.arange(shape[-1]) // 2


class Noise(xt.Distribution):
    is_conditional = False

    def __init__(self, scale):
        self.scale = scale

    def sample(self, x, mask, generator):
        return self.scale * torch.randn(x.shape, generator=generator)


def total():
    return lambda images: images.sum((1, 2, 3))


def test_the_format_names_all_that_a_bundle_may_have_to_hold():
    for kind, options in names.OPTIONS.items():
        parameters = inspect.signature(getattr(xt, kind)).parameters.values()
        keywords = {one.name for one in parameters if one.default is not one.empty}
        assert keywords - {"rules", "output", "progress"} <= set(options)
    assert set(names.OUTPUTS) == {field.name for field in fields(Outputs)}
    assert set(names.OPERATIONS) == set(_OPS)
    assert set(names.LINKS) == {*LINKS, *STEPS}
    assert set(names.ACTIVATIONS) == set(ACTIVATIONS)


@pytest.mark.parametrize("kind", LOCAL)
def test_groups_and_a_baseline_reach_load_batch_and_the_service(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    explainer = LOCAL[kind](forest(), players=GROUPS, baseline=BASELINE)
    expected = explainer.explain(ROWS)
    field = WEIGHTS[type(explainer).__name__]
    assert_same(xt.load(xt.save(explainer, "bundle")).explain(ROWS), expected, 1e-9)

    ROWS.to_csv("rows.csv", index=False)
    assert run("batch bundle rows.csv --out out.csv") == 0
    found = pd.read_csv("out.csv").filter(regex=f"^{field}:")
    assert list(found) == [f"{field}:{name}" for name in PLAYERS]
    np.testing.assert_allclose(found.to_numpy(float), getattr(expected, field), atol=1e-6)

    with served("bundle") as client:
        results = explain(client, ROWS).json()["results"]
        schema = client.get("/schema").json()
        assert list(client.get("/drift").json()["columns"]) == list(FRAME)
        assert ("xai_feature_weight_mean", "money") in metrics(client)
    np.testing.assert_allclose([one[field] for one in results], found.to_numpy(float), atol=1e-6)
    assert [column["name"] for column in schema["columns"]] == list(FRAME)
    assert [feature["name"] for feature in schema["features"]] == PLAYERS
    assert schema["features"][1]["members"] == ["income", "debt"]


@pytest.mark.parametrize("baseline", [0.25, np.float32(2), "mean", "blur", IMAGES[0, :, :1]])
def test_players_of_any_kind_and_each_baseline_need_no_code_to_load(baseline, tmp_path):
    explainer = xt.LogicSHAP(total(), IMAGES, players=Halves(), baseline=baseline)
    loaded = xt.load(xt.save(explainer, tmp_path / "first"), total())
    assert_same(loaded.explain(IMAGES[:2]), explainer.explain(IMAGES[:2]), 1e-9)
    xt.save(loaded, tmp_path / "second")
    first, second = (path.read_text() for path in tmp_path.glob("*/manifest.json"))
    assert first == second


def test_a_manifest_has_one_entry_for_a_run_of_like_elements(tmp_path):
    images = IMAGES.clone()
    images.flatten(1)[:, 5] = torch.arange(len(images))
    explainer = xt.LogicSHAP(total(), images, players=Halves(), baseline=0)
    contents = read_contents(xt.save(explainer, tmp_path))
    runs = contents.manifest["schema"]["features"]
    assert [(run["name"], run.get("count")) for run in runs] == [
        ("x0", 5),
        ("x5", None),
        ("x6", 10),
    ]
    loaded = xt.load(tmp_path, total()).explain(images[:2])
    assert loaded.schema.features == explainer.explain(images[:2]).schema.features
    runs[0]["count"] = 10**12
    write_contents(tmp_path, contents)
    with pytest.raises(xt.InputError, match="more features than the stored row"):
        xt.load(tmp_path, total())


def test_an_image_drifts_by_region(tmp_path):
    explainer = xt.LogicSHAP(total(), IMAGES, players=Halves(), baseline=0)
    with served(xt.save(explainer, tmp_path), total()) as client:
        columns = [column["name"] for column in client.get("/schema").json()["columns"]]
        brighter = IMAGES + torch.tensor([0, 0, 1, 1])
        rows = pd.DataFrame(brighter.flatten(1).numpy(), columns=columns)
        values = [one["values"] for one in explain(client, rows).json()["results"]]
        assert client.get("/drift").json()["drifted"] == ["right"]
    np.testing.assert_allclose(values, brighter.view(-1, 4, 2, 2).sum((1, 3)), rtol=1e-5)


@pytest.mark.parametrize("keyword", ["distribution", "value"])
def test_a_user_s_distribution_is_passed_again_and_checked(keyword, tmp_path):
    explainer = xt.LogicSHAP(net(2, 1), NUMBERS, output="value", **{keyword: Noise(1)})
    xt.save(explainer, tmp_path)
    with pytest.raises(xt.InputError, match=f"again to `xt.load`: {keyword}"):
        xt.load(tmp_path, net(2, 1))
    loaded = xt.load(tmp_path, net(2, 1), **{keyword: Noise(1)})
    assert_same(loaded.explain(NUMBERS[:2]), explainer.explain(NUMBERS[:2]), 1e-9)
    with pytest.warns(UserWarning, match="answers its stored row differently"):
        xt.load(tmp_path, net(2, 1), **{keyword: Noise(5)})


def test_the_batch_size_and_the_names_of_wrap_hold_after_load(tmp_path):
    sizes = []

    def model(x):
        sizes.append(len(x))
        return x.prod(1)

    data = torch.tensor(NUMBERS.to_numpy())
    box = xt.wrap(model, data, batch_size=7, feature_names=["age", "debt"])
    xt.save(xt.LogicSHAP(box, data, background=20), tmp_path)
    assert xt.load(tmp_path, model).explain(data[:2]).feature_names == ["age", "debt"]
    assert max(sizes) == 7
    smaller = xt.wrap(model, data, batch_size=3)
    sizes.clear()
    xt.load(tmp_path, smaller).explain(data[:2])
    assert max(sizes) == 3


def test_a_loaded_explainer_keeps_its_names_and_baseline_when_its_model_is_refitted(tmp_path):
    model = nearest()
    xt.save(xt.LogicSHAP(model, FRAME, players=GROUPS, baseline=BASELINE), tmp_path / "frame")
    loaded = xt.load(tmp_path / "frame", model)
    model.fit(FRAME.assign(housing=FRAME["housing"].mask(FRAME["age"] > 70, "boat")), Y)
    fresh = xt.LogicSHAP(model, FRAME, players=GROUPS, baseline=BASELINE)
    np.testing.assert_allclose(loaded.explain(ROWS).values, fresh.explain(ROWS).values)

    data = NUMBERS.to_numpy()
    model = model[-1].fit(data, Y)
    box = xt.wrap(model, data, feature_names=["age", "debt"])
    loaded = xt.load(xt.save(xt.LogicSHAP(box, data, baseline=0), tmp_path / "array"), model)
    model.fit(data[:100], Y[:100])
    assert loaded.explain(data[:2]).feature_names == ["age", "debt"]


def test_a_loaded_explainer_of_one_label_explains_the_others_too(tmp_path):
    box = xt.wrap(two_labels, FRAME, output="multilabel_logit")
    explainer = xt.PAXp(box, FRAME, delta=0.9)
    loaded = xt.load(xt.save(explainer, tmp_path), two_labels)
    assert_same(loaded.explain(ROWS, target=[1, 0, 1]), explainer.explain(ROWS, target=[1, 0, 1]))
