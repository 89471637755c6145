"""Each compiled kernel against the tensor path of other devices, and that path's limits."""

from collections import Counter
from functools import partial

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from sklearn import ensemble, tree
from torch.overrides import TorchFunctionMode

import xai_torch as xt
from tests.explainers import assert_same
from tests.samples import net
from xai_torch import devices, kernels
from xai_torch.devices import select
from xai_torch.shapley.estimators import LeafMasks
from xai_torch.shapley.patterns import LeafPatterns
from xai_torch.shapley.value_functions import NeighbourValue
from xai_torch.shapley.walks import Walks


def table(count, seed):
    random = np.random.default_rng(seed)
    frame = (
        pd.DataFrame(random.normal(size=(count, 4)).round(2)).add_prefix("x").assign(constant=1.0)
    )
    frame = frame.assign(
        x1=frame["x1"].mask(random.random(count) < 0.2), whole=random.integers(9, size=count)
    )
    for name, levels in {"few": 4, "many": 45}.items():
        frame[name] = pd.Categorical.from_codes(random.integers(-1, levels, count), range(levels))
    signal = (
        frame["x0"] * frame["x2"]
        + frame["x1"].fillna(2)
        + frame["many"].cat.codes % 3
        + frame["few"].cat.codes % 2
    )
    return frame, signal.to_numpy() + random.normal(size=count) / 3


(X, Y), (NEW, _) = table(1500, 0), table(1100, 1)
NUMBERS = ["x0", "x1", "x2", "x3", "constant", "whole"]
ENSEMBLES = {
    "shallow": lambda: xgboost.XGBRegressor(
        n_estimators=6, max_depth=4, enable_categorical=True, n_jobs=1
    ).fit(X, Y),
    "deep": lambda: ensemble.HistGradientBoostingRegressor(
        max_iter=3, max_leaf_nodes=400, min_samples_leaf=2
    ).fit(X, Y),
    "classes": lambda: lightgbm.LGBMClassifier(n_estimators=3, verbose=-1, n_jobs=1).fit(
        X, np.digitize(Y, [1, 2])
    ),
    "forest": lambda: ensemble.RandomForestClassifier(3, random_state=0).fit(
        X[NUMBERS], np.digitize(Y, [1, 2])
    ),
    "stump": lambda: tree.DecisionTreeRegressor().fit(X[NUMBERS], 0 * Y),
}


@pytest.fixture
def on_tensors(monkeypatch):
    def run(work):
        with monkeypatch.context() as patch:
            patch.setattr(devices, "is_host", lambda device: False)
            return work()

    return run


@pytest.fixture(params=[1, 3], ids=["one thread", "three"])
def threads(request, monkeypatch):
    monkeypatch.setattr(kernels, "_THREAD_NANOSECONDS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


@pytest.fixture(scope="module", params=ENSEMBLES)
def box(request):
    box = xt.wrap(ENSEMBLES[request.param](), X)
    assert not box.on_host
    return box


def test_the_sum_of_leaves_at_any_number_of_rows(box, threads, on_tensors):
    rows = box.schema.encode(pd.concat([NEW, X[:200]]))
    expected = on_tensors(lambda: box(rows))
    torch.testing.assert_close(whole := box(rows), expected, rtol=1e-12, atol=1e-12)
    for count in (1, 23, 24, 129, 513):
        assert torch.equal(box(rows[:count]), whole[:count])


@pytest.mark.parametrize("background", [7, X[:12]], ids=["a sample", "a table"])
@pytest.mark.parametrize("slots", [-1, 32], ids=["walks", "patterns"])
def test_shapley_values_of_trees(box, threads, on_tensors, background, slots, monkeypatch):
    monkeypatch.setattr("xai_torch.shapley.patterns._MOST_SLOTS", slots)

    def explained():
        shap = xt.LogicSHAP(box, X, background=background, players={"some": ["x0", "whole"]})
        return shap.explain(NEW[:9]), shap.interactions(NEW[:3])

    found, expected = explained(), on_tensors(explained)
    assert found[0].design == "trees"
    for result, other in zip(found, expected, strict=True):
        assert_same(result, other, 1e-11)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("leaves", [6, 100])
def test_a_boosters_probabilities_along_permutations(classes, leaves, threads, on_tensors):
    model = lightgbm.LGBMClassifier(
        n_estimators=35,
        num_leaves=leaves,
        min_child_samples=2,
        colsample_bytree=0.6,
        verbose=-1,
        n_jobs=1,
    )
    box = xt.wrap(model.fit(X, np.digitize(Y, [1, 2][: classes - 1])), X)
    assert LeafMasks.of(box) is not None

    def explained():
        return xt.LogicSHAP(box, X, scale="probability", budget=40).explain(NEW[:3])

    assert_same(found := explained(), on_tensors(explained), 1e-11)
    assert found.design == "permutations"


@pytest.mark.parametrize("delta", [0.9, 1])
def test_reasons_and_ranges_on_one_tree(threads, on_tensors, delta):
    model = ensemble.HistGradientBoostingClassifier(
        max_iter=1, learning_rate=1, max_leaf_nodes=150, min_samples_leaf=2
    ).fit(X, Y > 2)

    def explained():
        paxp = xt.PAXp(model, X, delta=delta)
        reasons = paxp.explain(NEW[:40].assign(x0=NEW["x0"] * 2))
        return reasons, paxp.widen(reasons[:3])

    for found, expected in zip(explained(), on_tensors(explained), strict=True):
        assert_same(found, expected, 1e-11)


@pytest.mark.parametrize(("neighbours", "most"), [(1, 1500), (50, 1500), (400, 1500), (20, 300)])
def test_the_nearest_rows_with_ties_gaps_and_a_sampled_pool(
    on_tensors, monkeypatch, neighbours, most
):
    monkeypatch.setattr("xai_torch.shapley.value_functions.MAX_ROWS", most)
    data = X[["x0", "x1", "whole", "few", "constant"]]
    shap = xt.LogicSHAP(
        lambda frame: frame["x0"] * frame["whole"], data, value="knn", neighbours=neighbours
    )
    assert_same(shap.explain(NEW[:4]), on_tensors(lambda: shap.explain(NEW[:4])), 1e-11)


@pytest.mark.parametrize("far", [1.0, 1e7, 1e30])
def test_the_nearest_rows_on_many_players_where_float32_cannot_order_them(on_tensors, far):
    data = np.random.default_rng(0).normal(size=(700, 31))
    rows = data[:2] + np.eye(31)[3] * far
    options = {"players": {"both": ["x0", "x7"]}, "value": "knn", "budget": 200}
    shap = xt.LogicSHAP(lambda x: np.tanh(x).sum(1), data, **options)
    assert_same(shap.explain(rows), on_tensors(lambda: shap.explain(rows)), 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("masks", "samples"), [((9, 64), (9, 1)), ((9, 1), (64,)), ((9, 1), (9, 64))]
)
def test_a_large_mask_selects_every_bit(dtype, masks, samples):
    values = torch.tensor([0.0, -0.0, 1e-40, -3.0, torch.inf, torch.nan], dtype=dtype)
    random = np.random.default_rng(0)
    first = values[torch.from_numpy(random.integers(0, 6, (9, 1, 50)))]
    second = values[torch.from_numpy(random.integers(0, 6, (*samples, 50)))]
    mask = torch.from_numpy(random.random((*masks, 50)) < 0.5)
    found, expected = select(mask, first, second), torch.where(mask, first, second)
    assert found.numpy().tobytes() == expected.numpy().tobytes()


class Counted(TorchFunctionMode):
    """Counts torch's calls, and those among them that would make a GPU wait for the host."""

    READS = frozenset(
        [
            "item",
            "tolist",
            "numpy",
            "cpu",
            "nonzero",
            "unique",
            "equal",
            "allclose",
            "__bool__",
            "__int__",
            "__float__",
            "__index__",
        ]
    )

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        masks = [
            part
            for part in (index if isinstance(index, tuple) else [index])
            if getattr(part, "dtype", 0) == torch.bool
        ]
        self.counts.update(calls=1, reads=name in self.READS or bool(masks))
        return function(*args, **(kwargs or {}))


def counted(work):
    with Counted() as mode:
        work()
    return mode.counts


ROWS = torch.tensor(np.random.default_rng(0).normal(size=(200, 6)))
LABELS = (ROWS[:, 0] * ROWS[:, 1] > 0).long().numpy()
# Splits on features at random, as hybrids are never made for those that no tree tests.
BOOSTER = ensemble.GradientBoostingClassifier(n_estimators=4, max_features=1, random_state=0)
MODELS = {"net": net(6, 2), "trees": BOOSTER.fit(ROWS.numpy(), LABELS)}


def test_the_count_sees_a_read():
    assert counted(lambda: [float(ROWS[ROWS > 0].sum()), ROWS + 1])["reads"] == 2


@pytest.mark.parametrize("model", MODELS)
def test_ten_times_the_rows_take_no_more_calls_and_no_more_waits(method, model, on_tensors):
    def counts():
        explainer = method.build(xt.wrap(MODELS[model], ROWS, batch_size=2**20), ROWS, LABELS)
        explainer.explain(ROWS[:4])
        return [
            counted(lambda repeats=repeats: explainer.explain(ROWS[:4].repeat(repeats, 1)))
            for repeats in (1, 10)
        ]

    few, many = on_tensors(counts)
    assert many == few


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("job", ["enumeration", "sampling", "screening"])
def test_nothing_is_read_inside_a_chunk(model, job, on_tensors):
    def counts(chunk):
        box, chunks = (
            xt.wrap(
                MODELS[model], ROWS, output="logit" if model == "net" else None, batch_size=chunk
            ),
            [],
        )
        if job == "screening":
            work = xt.MetaANOVA(box, ROWS, samples=64).screen
        else:
            budget = {"enumeration": 64, "sampling": 24}[job]
            work = partial(
                xt.LogicSHAP(box, ROWS, background=4, budget=budget, scale="probability").explain,
                ROWS[:20],
            )
        box.core.register_forward_hook(lambda *_: chunks.append(1))
        return counted(work)["reads"], len(chunks)

    (reads, chunks), (more_reads, more_chunks) = (
        on_tensors(partial(counts, chunk)) for chunk in (2**20, 64)
    )
    assert more_reads == reads and more_chunks > 2 * chunks


def outside_the_model(job):
    if job == "knn":
        return xt.LogicSHAP(MODELS["net"], ROWS, value="knn")
    wide = np.random.default_rng(0).normal(size=(1000, 12))
    forest = ensemble.RandomForestRegressor(
        10, max_depth=14 if job == "walks" else 5, random_state=0
    )
    forest.fit(wide, np.sin(wide).sum(1))
    return xt.LogicSHAP(forest, wide, background=wide[:10] if job == "walks" else None)


@pytest.mark.parametrize(("job", "d"), [("walks", 12), ("patterns", 12), ("knn", 6)])
def test_work_outside_the_model_fills_a_device_and_is_redone_if_it_overflows(
    job, d, on_tensors, monkeypatch
):
    monkeypatch.setattr("xai_torch.shapley.patterns._MOST_SLOTS", -1 if job == "walks" else 32)
    shap, rows = outside_the_model(job), np.random.default_rng(1).normal(size=(10, d))
    monkeypatch.setattr("xai_torch.devices.free_bytes", lambda device: 2**36)
    expected = shap.explain(rows)
    on_tensors(partial(shap.explain, rows))
    few, many = (
        on_tensors(partial(counted, partial(shap.explain, np.tile(rows, (k, 1))))) for k in (1, 10)
    )
    assert many == few

    owners = {"knn": (NeighbourValue, "_in_blocks"), "walks": (Walks, "_on_tensors")}
    owner, name = owners.get(job, (LeafPatterns, "_on_tensors"))
    work, tried = getattr(owner, name), []

    def cramped(*arguments):
        tried.append(arguments[-1])
        if arguments[-1] > 16:
            raise torch.OutOfMemoryError
        return work(*arguments)

    monkeypatch.setattr(owner, name, cramped)
    assert_same(on_tensors(partial(shap.explain, rows)), expected, 1e-6)
    assert tried[:3] == [64, 32, 16]


def test_a_booster_of_uneven_trees_matches_enumeration():
    data = np.random.default_rng(0).normal(size=(3000, 10))
    model = ensemble.HistGradientBoostingRegressor(max_iter=30).fit(data, np.exp(data.sum(1) / 2))
    shap = xt.LogicSHAP(model, data, background=data[:20])
    expected = xt.LogicSHAP(model.predict, data, background=data[:20]).explain(data[:2])
    assert expected.design == "enumeration"
    torch.testing.assert_close(shap.explain(data[:100]).values[:2], expected.values)


def test_an_output_that_is_not_finite_is_still_named(on_tensors):
    data = torch.tensor([[1.0, 2.0], [3.0, 4.0]] * 20)
    shap = xt.LogicSHAP(xt.wrap(lambda x: 1 / (x[:, 0] + x[:, 1] - 5), data, batch_size=8), data)
    with pytest.raises(xt.ModelError, match="returned inf for this row: x0=1, x1=4"):
        on_tensors(lambda: shap.explain(data[:1]))
