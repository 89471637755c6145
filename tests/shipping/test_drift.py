import numpy as np
import pandas as pd
import pytest
import torch

import xai_torch as xt
from xai_torch.apps.service.monitoring import Window
from xai_torch.io.bundles.checks import DriftColumns, drift_reference


def table(count, random):
    numbers = {
        "normal": random.normal(size=count),
        "rare": 1.0 * (random.random(count) < 0.01),
        "constant": 0.0,
    }
    numbers |= {
        "gaps": np.where(random.random(count) < 0.3, np.nan, random.poisson(2, count)),
        "empty": np.nan,
    }
    return pd.DataFrame(
        {**numbers, "level": pd.Categorical.from_codes(random.zipf(1.5, count) % 30, range(30))}
    )


def drift_of(reference, recent):
    schema = xt.Schema.infer(reference)
    rows, new = schema.encode(reference), schema.encode(recent)
    columns = DriftColumns(schema, schema.partition)
    window = Window(columns, drift_reference(columns, rows, rows[:, 0].sin(), True), [], len(new))
    for line in torch.column_stack([new, new[:, 0].sin()]).numpy():
        window.add(line)
    return window.drift()


@pytest.mark.parametrize(("m", "n"), [(60, 1000), (2000, 60), (500, 500)])
def test_the_corrected_p_values_of_unshifted_rows_hold_their_level(m, n):
    random = np.random.default_rng(0)
    runs = [drift_of(table(m, random), table(n, random)) for _ in range(60)]
    least = np.array(
        [min(one["p_value"] for one in [*run["columns"].values(), run["score"]]) for run in runs]
    )
    assert (least < 0.1).mean() <= 0.1 and not any(run["drift"] for run in runs)


def test_a_constant_or_empty_column_that_changes_is_flagged_and_rounding_is_not():
    random = np.random.default_rng(0)
    reference, recent = (
        table(500, random).assign(price=0.1, tiny=1e-9 * random.random(500)),
        table(500, random),
    )
    same = recent.assign(price=float(np.float32(0.1)), tiny=1e-9 * random.random(500))
    assert drift_of(reference, same)["drifted"] == []
    assert drift_of(reference, same.assign(constant=-1.0, empty=2.0, tiny=same["tiny"] * 2))[
        "drifted"
    ] == [
        "constant",
        "empty",
        "tiny",
    ]
    assert drift_of(reference, same.assign(constant=-1.0)[:49])["drift"] is False


def test_one_row_sent_again_and_again_neither_hides_a_shift_nor_makes_one():
    random = np.random.default_rng(0)
    reference, recent = table(800, random), table(850, random).iloc[[*range(850), *[0] * 150]]
    reference.iloc[1] = reference.iloc[0]
    assert drift_of(reference, recent.assign(normal=recent["normal"] + 0.5))["drifted"] == [
        "normal"
    ]
    found = drift_of(reference, recent)
    assert found["tested"] and not found["drift"] and found["effective_rows"] > 800
