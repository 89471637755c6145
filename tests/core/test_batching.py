import weakref

import numpy as np
import pytest
import torch
from sklearn.ensemble import GradientBoostingClassifier

import xai_torch as xt
from tests.samples import Recorder
from xai_torch.models.batching import batch_size_of

ROWS = torch.arange(60_000, dtype=torch.float64).reshape(-1, 2)


def test_no_call_exceeds_a_batch_and_every_row_is_counted():
    model = Recorder(lambda x: x.sum(1))
    game = xt.Game(xt.wrap(model, ROWS[:5]))
    assert torch.equal(game.evaluate(ROWS)[:, 0], ROWS.sum(1))
    assert max(map(len, model.tables)) == batch_size_of(game.box) < len(ROWS) == game.evaluations


@pytest.mark.parametrize(("batch_size", "largest"), [(None, 2048), (5000, 5000)])
def test_a_wide_net_gets_pieces_that_stay_in_the_cache_unless_told(
    batch_size, largest, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    net = torch.nn.Sequential(torch.nn.Linear(2, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
    rows = (ROWS[:9000] / 9000).float()
    box, sizes = xt.wrap(net, rows[:50], batch_size=batch_size), []
    with net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        outputs = box.predict(rows)
    assert max(sizes) == largest
    np.testing.assert_allclose(outputs, net(rows)[:, 0].detach(), atol=1e-5)


def test_rows_left_out_never_reach_the_model():
    model = Recorder(lambda x: x.sum(1))
    game = xt.Game(xt.wrap(model, ROWS[:5]))
    outputs = game.evaluate(ROWS[:4].reshape(2, 2, 2), torch.tensor([[True, False], [False, True]]))
    assert outputs[..., 0].tolist() == [[1, 0], [0, 13]]
    assert model.tables[-1].tolist() == [[0, 1], [6, 7]]


def limited(most):
    def model(x):
        if len(x) > most[0]:
            raise torch.OutOfMemoryError("out of memory")
        return x[:, 0] * x[:, 1]

    return model


def test_running_out_of_memory_shrinks_the_batch_and_changes_no_answer():
    data, most = np.random.default_rng(0).normal(size=(50, 4)), [10**9]
    explainer = xt.LogicSHAP(limited(most), data)
    expected = explainer.explain(data).values
    most[0] = 30
    torch.testing.assert_close(explainer.explain(data).values, expected)
    most[0] = 0
    with pytest.raises(torch.OutOfMemoryError):
        explainer.explain(data)


def test_a_gpu_s_batch_follows_its_free_memory(monkeypatch):
    box = xt.wrap(lambda x: x.sum(1), ROWS[:5]).to("meta")
    sizes = []
    for free in (0, 2**30, 2**32, 2**50):
        monkeypatch.setattr("xai_torch.devices.free_bytes", lambda device, free=free: free)
        sizes.append(batch_size_of(box))
    assert sizes[0] > 0 and sizes[2] == pytest.approx(4 * sizes[1], rel=0.01) and sizes[3] <= 2**21


def test_a_model_on_the_host_meets_each_masked_input_once():
    data = np.random.default_rng(0).integers(2, size=(100, 8)).astype(float)
    data[::7, 3] = np.nan
    model = Recorder(lambda x: np.nansum(x[:, :4] * x[:, 4:], 1))
    shap = xt.LogicSHAP(model, data)
    model.tables.clear()
    found = shap.explain(data[:1]).values
    assert sum(map(len, model.tables)) <= 1 + 3 * 2**7
    tensors = torch.tensor(data)
    torch.testing.assert_close(
        found,
        xt.LogicSHAP(lambda x: (x[:, :4] * x[:, 4:]).nansum(1), tensors)
        .explain(tensors[:1])
        .values,
    )


def test_features_that_no_tree_tests_cost_no_evaluation():
    x = np.random.default_rng(0).normal(size=(300, 44))
    y, counts = x[:, 0] * x[:, 1] + x[:, 2] > 0, []
    for width in (4, 44):
        model = GradientBoostingClassifier(n_estimators=5, random_state=0).fit(
            x[:, :width] * (np.arange(width) < 4), y
        )
        box, seen = xt.wrap(model, data := x[:, :width]), []
        box.core.register_forward_pre_hook(lambda _, rows, seen=seen: seen.append(len(rows[0])))
        xt.MetaANOVA(box, data).score([(name,) for name in box.schema.names])
        for explainer in (xt.CalibratedExplainer, xt.FastCalibratedExplainer):
            assert not explainer(box, data, y).explain(data[:9]).feature_weights[:, 4:].any()
        counts.append(sum(seen))
    assert counts[0] == counts[1]


def test_the_results_of_batches_are_not_kept_apart():
    game, made, alive = xt.Game(xt.wrap(lambda x: x.sum(1), ROWS[:5])), [], []

    def step(units):
        alive.append(sum(part() is not None for part in made))
        made.append(weakref.ref(part := 2 * units))
        return part

    assert game.map(step, 50, width=batch_size_of(game.box)).tolist() == list(range(0, 100, 2))
    assert len(alive) == 50
    assert max(alive) <= 2
