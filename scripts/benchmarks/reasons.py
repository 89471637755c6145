"""Sufficient reasons, with default settings and the set-up in the time."""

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
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, named, share_of_time
from scripts.benchmarks.samples import Array, labels, table

_DELTA = 0.95
_PEER_ROWS, _ANCHOR_ROWS = 20, 5


def _large_tree() -> tuple[Any, Array, Array]:
    x, y = table(21_000, 20)
    return (
        DecisionTreeClassifier(max_leaf_nodes=1000, random_state=0).fit(x[1000:], labels(y)[1000:]),
        x,
        x[:1000],
    )


def _explainer(model: Any, x: Array, delta: float, setting: Setting) -> xt.PAXp:
    return xt.PAXp(xt.wrap(model, x, device=setting.device), x, delta=delta)


def tree_proofs(setting: Setting) -> Iterator[Race]:
    yield _against_pyxai("a tree of 1,000 leaves", *_large_tree(), 734, 5000, setting)


def forest_proofs(setting: Setting) -> Iterator[Race]:
    tables = {"breast cancer": load_breast_cancer, "wine's 3 classes": load_wine}
    for name, load in tables.items():
        x, y = load(return_X_y=True)
        forest = RandomForestClassifier(100, max_depth=6, random_state=0).fit(x, y)
        # PyXAI's trees vote, and scikit-learn averages probabilities. With pure leaves these agree.
        for tree in forest.estimators_:
            tree.tree_.value[:, 0] = np.eye(forest.n_classes_)[tree.tree_.value[:, 0].argmax(1)]
        yield _against_pyxai(f"100 trees of depth 6, {name}", forest, x, x, 5, 30, setting)


def _against_pyxai(
    name: str, model: Any, x: Array, rows: Array, floor: int, goal: int, setting: Setting
) -> Race:
    # PyXAI reads the command line when it is imported, and prints as it goes.
    with patch.object(sys, "argv", sys.argv[:1]), redirect_stdout(io.StringIO()):
        from pyxai import Explaining, Learning

        # One of its own imports would print a warning at the exit.
        atexit.unregister(sys.modules["pycsp3"].end)
    done = np.linspace(0, len(rows) - 1, _PEER_ROWS).astype(int)

    def set_up() -> Any:
        with redirect_stdout(io.StringIO()):
            imported = Learning.ModelIO.import_models(model, instances_type="tabular")
            return Explaining.initialize(imported[1])

    def theirs() -> tuple[Any, list[Any]]:
        explainer, reasons = set_up(), []
        with TemporaryDirectory() as folder, chdir(folder):
            for row in rows[done]:
                explainer.set_instance(row)
                reasons.append(explainer.sufficient_reason())
        return explainer, reasons

    def agreement(ours: Any, found: tuple[Any, list[Any]]) -> str:
        explainer, reasons = found
        masks = np.zeros((len(done), x.shape[1]), bool)
        for mask, reason in zip(masks, reasons, strict=True):
            for literal in reason:
                details = explainer.to_features([literal], details=True).popitem()[1]
                mask[details[0]["id"] - 1] = True
        size, other = ours.mask[done].sum() / len(done), masks.sum() / len(done)
        are_proofs = (_explainer(model, x, 1, setting).precision(rows[done], masks) == 1).all()
        return agreed(
            are_proofs and (ours.minimality == "subset").all() and size <= other,
            f"Its reasons are proofs here too; ours have {size:.1f} features, the peer's "
            f"{other:.1f}",
        )

    return Race(
        f"Proofs, {name}, {len(rows):,} rows, with set-up",
        named("pyxai"),
        lambda: _explainer(model, x, 1, setting).explain(rows),
        theirs,
        agreement,
        floor,
        goal,
        peer_share=share_of_time(set_up, theirs, len(done) / len(rows)),
    )


def tree_reasons(setting: Setting) -> Iterator[Race]:
    (model, x, rows), done = _large_tree(), 100

    def theirs() -> list[tuple[list[bool], float]]:
        return list(map(_PathCounter(model, x).reason, rows[:done].tolist()))

    def agreement(ours: Any, found: list[tuple[list[bool], float]]) -> str:
        masks, precisions = map(np.array, zip(*found, strict=True))
        measured = _explainer(model, x, _DELTA, setting).precision(rows[:done], masks)
        size, other = ours.mask[:done].sum() / done, masks.sum() / done
        return agreed(
            np.abs(measured.cpu().numpy() - precisions).max() < 1e-9 and size <= other,
            f"The same precisions; {size:.1f} features, the peer's {other:.1f}",
        )

    yield Race(
        "Reasons at 0.95, a tree of 1,000 leaves, 1,000 rows, with set-up",
        "Path counting in plain Python",
        lambda: _explainer(model, x, _DELTA, setting).explain(rows),
        theirs,
        agreement,
        10,
        300,
        peer_share=share_of_time(partial(_PathCounter, model, x), theirs, done / len(rows)),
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

    x, y = load_breast_cancer(return_X_y=True)
    model = GradientBoostingClassifier(n_estimators=50, max_depth=4, random_state=0).fit(x, y)
    rows = x[4:504:5]
    done = slice(None, None, len(rows) // _ANCHOR_ROWS)

    def set_up() -> Any:
        return AnchorTabularExplainer(["0", "1"], list(map(str, range(x.shape[1]))), x)

    def theirs() -> list[Any]:
        np.random.seed(0)  # noqa: NPY002
        anchors = set_up()
        # Its default risk is twice ours.
        return [anchors.explain_instance(row, model.predict, delta=0.05) for row in rows[done]]

    def agreement(ours: Any, found: list[Any]) -> str:
        claims = float(ours.precision.min()), min(anchor.precision() for anchor in found)
        size = ours.mask[done].sum() / _ANCHOR_ROWS
        other = np.mean([len({*anchor.features()}) for anchor in found])
        return agreed(
            min(claims) >= _DELTA,
            f"Each claims {min(claims):.2f} or more by its own draws; {size:.1f} features, the "
            f"peer's {other:.1f}",
        )

    yield Race(
        "Reasons at 0.95, 50 boosted trees, breast cancer, 100 rows, with set-up",
        named("anchor-exp"),
        lambda: _explainer(model, x, _DELTA, setting).explain(rows),
        theirs,
        agreement,
        329,
        1000,
        peer_share=share_of_time(set_up, theirs, _ANCHOR_ROWS / len(rows)),
    )
