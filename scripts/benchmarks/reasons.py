"""Sufficient reasons."""

import atexit
import io
import sys
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, named
from scripts.benchmarks.samples import Array, labels, table

_DELTA = 0.95


def _large_tree() -> tuple[Any, Array, Array]:
    x, y = table(21_000, 20)
    return (
        DecisionTreeClassifier(max_leaf_nodes=1000, random_state=0).fit(x[1000:], labels(y)[1000:]),
        x,
        x[:1000],
    )


def tree_proofs(setting: Setting) -> Iterator[Race]:
    yield _against_pyxai(
        "Proofs, a tree of 1,000 leaves, 1,000 rows", *_large_tree(), 50, 100, 5000, setting
    )


def forest_proofs(setting: Setting) -> Iterator[Race]:
    x, y = load_breast_cancer(return_X_y=True)
    forest = RandomForestClassifier(100, max_depth=6, random_state=0).fit(x, y)
    # PyXAI's trees vote, and scikit-learn averages probabilities. With pure leaves these agree.
    for tree in forest.estimators_:
        tree.tree_.value[:, 0] = np.eye(2)[tree.tree_.value[:, 0].argmax(1)]
    yield _against_pyxai(
        "Proofs, 100 trees of depth 6, breast cancer, 10 rows",
        forest,
        x,
        x[::57],
        10,
        1,
        10,
        setting,
    )


def _against_pyxai(
    job: str, model: Any, x: Array, rows: Array, done: int, floor: int, goal: int, setting: Setting
) -> Race:
    # PyXAI reads the command line when it is imported, and prints as it goes.
    with patch.object(sys, "argv", sys.argv[:1]), redirect_stdout(io.StringIO()):
        from pyxai import Explaining, Learning

        # One of its own imports would print a warning at the exit.
        atexit.unregister(sys.modules["pycsp3"].end)

        explainer = Explaining.initialize(
            Learning.ModelIO.import_models(model, instances_type="tabular")[1]
        )
    paxp = xt.PAXp(xt.wrap(model, x, device=setting.device), x, delta=1)

    def theirs() -> list[Any]:
        reasons = []
        with TemporaryDirectory() as folder, chdir(folder):
            for row in rows[:done]:
                explainer.set_instance(row)
                reasons.append(explainer.sufficient_reason())
        return reasons

    def agreement(ours: Any, reasons: list[Any]) -> str:
        masks = np.zeros((done, x.shape[1]), bool)
        for mask, reason in zip(masks, reasons, strict=True):
            mask[
                [
                    explainer.to_features([literal], details=True).popitem()[1][0]["id"] - 1
                    for literal in reason
                ]
            ] = True
        sizes = f"{ours.mask[:done].sum() / done:.1f} features, the peer's {masks.sum() / done:.1f}"
        is_proved = (paxp.precision(rows[:done], masks) == 1).all() and (
            ours.minimality == "subset"
        ).all()
        return agreed(is_proved, f"Its reasons are proofs here too; ours have {sizes}")

    return Race(
        job,
        named("pyxai"),
        partial(paxp.explain, rows),
        theirs,
        agreement,
        floor,
        goal,
        None,
        done / len(rows),
    )


def tree_reasons(setting: Setting) -> Iterator[Race]:
    (model, x, rows), done = _large_tree(), 50
    paxp, counter = (
        xt.PAXp(xt.wrap(model, x, device=setting.device), x, delta=_DELTA),
        _PathCounter(model, x),
    )

    def agreement(ours: Any, theirs: list[tuple[list[bool], float]]) -> str:
        masks, precisions = map(np.array, zip(*theirs, strict=True))
        error = np.abs(paxp.precision(rows[:done], masks).cpu().numpy() - precisions).max()
        size, other = ours.mask[:done].sum() / done, masks.sum() / done
        return agreed(
            error < 1e-9 and size <= other,
            f"The same precisions; {size:.1f} features, the peer's {other:.1f}",
        )

    job, theirs = (
        "Reasons at 0.95, a tree of 1,000 leaves, 1,000 rows",
        lambda: list(map(counter.reason, rows[:done].tolist())),
    )
    yield Race(
        job,
        "Path counting in plain Python",
        partial(paxp.explain, rows),
        theirs,
        agreement,
        10,
        300,
        None,
        done / len(rows),
    )


class _PathCounter:
    """Each leaf as the interval and mass of each feature on its path, and a search by deletion."""

    def __init__(self, model: Any, x: Array) -> None:
        tree, ordered, self._leaves = model.tree_, np.sort(x.astype(float), 0).T, []
        waiting: list[tuple[int, dict[int, tuple[float, float]]]] = [(0, {})]
        while waiting:
            node, box = waiting.pop()
            if tree.children_left[node] < 0:
                masses = {
                    j: np.diff(np.searchsorted(ordered[j], ends, "right"))[0] / len(x)
                    for j, ends in box.items()
                }
                self._leaves.append(
                    (int(tree.value[node].argmax()), [(j, *box[j], float(masses[j])) for j in box])
                )
                continue
            j, cut = int(tree.feature[node]), float(tree.threshold[node])
            low, high = box.get(j, (-np.inf, np.inf))
            waiting += [
                (tree.children_left[node], box | {j: (low, cut)}),
                (tree.children_right[node], box | {j: (cut, high)}),
            ]

    def reason(self, row: list[float]) -> tuple[list[bool], float]:
        label, path = next(
            leaf
            for leaf in self._leaves
            if all(low < row[j] <= high for j, low, high, _ in leaf[1])
        )
        kept, before = {j for j, *_ in path}, set[int]()
        while kept != before:
            before = kept
            for j, *_ in reversed(path):
                if j in kept and self._precision(row, kept - {j}, label) >= _DELTA:
                    kept = kept - {j}
        return [j in kept for j in range(len(row))], self._precision(row, kept, label)

    def _precision(self, row: list[float], kept: set[int], label: int) -> float:
        total = 0.0
        for decision, path in self._leaves:
            if decision == label:
                weight = 1.0
                for j, low, high, mass in path:
                    if j not in kept:
                        weight *= mass
                    elif not low < row[j] <= high:
                        break
                else:
                    total += weight
        return total


def sampled_reasons(setting: Setting) -> Iterator[Race]:
    from anchor.anchor_tabular import AnchorTabularExplainer

    (x, y), done = load_breast_cancer(return_X_y=True), 10
    model, rows = (
        GradientBoostingClassifier(n_estimators=50, max_depth=4, random_state=0).fit(x, y),
        x[4:504:5],
    )
    box = xt.wrap(model, x, device=setting.device)
    paxp, anchors = (
        xt.PAXp(box, x, delta=_DELTA),
        AnchorTabularExplainer(["0", "1"], box.schema.names, x),
    )

    def theirs() -> list[Any]:
        np.random.seed(0)  # noqa: NPY002
        return [
            anchors.explain_instance(row, model.predict, threshold=_DELTA, delta=0.05)
            for row in rows[:: len(rows) // done]
        ]

    def agreement(ours: Any, found: list[Any]) -> str:
        claims = float(ours.precision.min()), min(anchor.precision() for anchor in found)
        size, other = (
            ours.mask[:: len(rows) // done].sum() / done,
            np.mean([len({*anchor.features()}) for anchor in found]),
        )
        sizes = f"{size:.1f} features, the peer's {other:.1f}"
        return agreed(
            min(claims) >= _DELTA,
            f"Each claims {min(claims):.2f} or more by its own draws; {sizes}",
        )

    job = "Reasons at 0.95, 50 boosted trees, breast cancer, 100 rows"
    yield Race(
        job,
        named("anchor-exp"),
        partial(paxp.explain, rows),
        theirs,
        agreement,
        100,
        1000,
        box.core,
        done / len(rows),
    )
