"""A lowered model against the library that made it."""

import numpy as np
import pandas as pd
import torch

from xai_torch.models.trees import TreeEnsemble


def assert_same_as_library(box, model, table, tolerance=1e-12):
    assert not box.on_host, box.notes
    expected = model.predict(table)
    if box.classes is None:
        np.testing.assert_allclose(
            box.predict(table), expected, tolerance, tolerance * np.abs(expected).mean()
        )
    else:
        np.testing.assert_array_equal(box.predict(table), expected)
        if hasattr(model, "predict_proba"):
            np.testing.assert_allclose(
                box.predict_proba(table), model.predict_proba(table), 0, tolerance
            )
    if isinstance(box.core, TreeEnsemble):
        rows = box.schema.encode(table)
        torch.testing.assert_close(
            box.core.tensor_sum(rows), box.core.compiled_sum(rows), rtol=1e-12, atol=1e-12
        )


def edgy_rows(box, table, count=3000):
    """Mixed rows with some missing values, and most numbers on or next to a threshold."""
    random, frame, columns = np.random.default_rng(1), pd.DataFrame(table), {}
    for j, (name, column) in enumerate(frame.items()):
        columns[name] = column.sample(count, replace=True, random_state=j).reset_index(drop=True)
        if (
            box.schema.features[j].levels is None
            and column.dtype.kind == "f"
            and isinstance(box.core, TreeEnsemble)
        ):
            cuts = box.core.threshold[
                (box.core.feature == j) & (box.core.threshold.abs() < 1e30)
            ].numpy()
            near = [
                np.nextafter(cuts.astype(t), t(s))
                for t in (np.float32, np.float64)
                for s in (-1e30, 1e30)
            ]
            edges = random.choice(
                np.concatenate([*near, cuts, cuts.astype(np.float32), [0]]), count
            )
            columns[name] = columns[name].where(
                random.random(count) < 0.3, edges.astype(column.dtype)
            )
        if j not in box.core.refuses_missing and column.dtype.kind not in "bi":
            columns[name] = columns[name].mask(random.random(count) < 0.05)
    edgy = pd.concat([frame, pd.DataFrame(columns)], ignore_index=True)
    return edgy if isinstance(table, pd.DataFrame) else edgy.to_numpy()


def mixed_table(seed, count=400):
    """Numbers of all sizes with NaN, 0 and -999; categories of three kinds; and a score."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "huge": random.normal(3e8, 1e7, count),
            "tiny": np.where(random.random(count) < 0.15, np.nan, random.normal(0, 1e-3, count)),
            "steps": random.integers(-3, 9, count) / 10,
            "marked": np.where(random.random(count) < 0.2, -999, random.normal(-900, 200, count)),
            "town": pd.Series(random.choice(list("abcdefg"), count)).mask(
                random.random(count) < 0.1
            ),
            "zone": random.choice([70, 3, 12, 999], count),
            "flag": random.random(count) < 0.4,
        }
    )
    score = (
        (frame["huge"] - 3e8) / 1e7 * frame["flag"]
        + frame["tiny"].fillna(1e-3) * 1e3
        + (frame["steps"] == 0) * 2
    )
    score += frame["town"].isin(["b", "f"]) * 2 - frame["town"].isna() + (frame["zone"] == 12)
    score += (
        (frame["marked"] == -999) * 2
        + frame["marked"] / 300
        + frame["steps"]
        + random.normal(size=count) / 3
    )
    return frame, score.to_numpy() - score.median()
