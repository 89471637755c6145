import numpy as np
import pytest
import torch

import xai_torch as xt
from tests.samples import Recorder
from xai_torch.sampling.evaluator import Evaluator, chunk_rows

ROWS = torch.arange(60_000, dtype=torch.float64).reshape(-1, 2)


def test_no_call_exceeds_a_chunk_and_every_row_is_counted():
    model = Recorder(lambda x: x.sum(1))
    evaluator = Evaluator(xt.wrap(model, ROWS[:5]))
    assert torch.equal(evaluator.outputs(ROWS)[:, 0], ROWS.sum(1))
    assert max(map(len, model.tables)) == chunk_rows(evaluator.box) < len(ROWS) == evaluator.evaluations


def test_rows_left_out_never_reach_the_model():
    model = Recorder(lambda x: x.sum(1))
    evaluator = Evaluator(xt.wrap(model, ROWS[:5]))
    outputs = evaluator.outputs(ROWS[:4].reshape(2, 2, 2), torch.tensor([[True, False], [False, True]]))
    assert outputs[..., 0].tolist() == [[1, 0], [0, 13]]
    assert model.tables[-1].tolist() == [[0, 1], [6, 7]]


def limited(most):
    def model(x):
        if len(x) > most[0]:
            raise torch.OutOfMemoryError("out of memory")
        return x[:, 0] * x[:, 1]

    return model


def test_running_out_of_memory_shrinks_the_chunk_and_changes_no_answer():
    data, most = np.random.default_rng(0).normal(size=(50, 4)), [10**9]
    explainer = xt.LogicSHAP(limited(most), data)
    expected = explainer.explain(data).values
    most[0] = 30
    torch.testing.assert_close(explainer.explain(data).values, expected)
    most[0] = 0
    with pytest.raises(torch.OutOfMemoryError):
        explainer.explain(data)
