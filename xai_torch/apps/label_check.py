"""What true labels show about a model: swapped classes, or rows that it was trained on."""

import math
import shlex
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize, sparse, special, stats

from xai_torch.apps.free_text import knows_every_word, text_embedding
from xai_torch.apps.memorisation import MOST_CALLS, Examples, Numbers, Subject, memorisation
from xai_torch.core.game import Game
from xai_torch.data.inference import MAX_FEATURES
from xai_torch.data.layouts import Encoded, Table, label_array
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError, ModelError, listing, printable
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.callables import FunctionCall, ModuleCall
from xai_torch.models.cost import affordable_calls
from xai_torch.models.outputs import may_be_probabilities
from xai_torch.models.probes import spread_rows
from xai_torch.models.trees import TreeEnsemble
from xai_torch.models.wrapping import box_for
from xai_torch.rules.language import RulesLike, split_rules
from xai_torch.rules.values import ValueRules

_WAY_OUT = "If you know better, pass --check-labels false (`check_labels=False` in Python)."
FALSE_ALARM = 0.001
# With many rows, a model that is merely useless is significantly below 0.5 on one table or another.
_REVERSED_AUC = 0.45
_MAX_CELLS = 10**8
_MIN_LEAVES = 100
_MOST_ROWS = 2000
# Subsampling leaves a misfit on training rows too. Similar trees can halve it on others.
_MAX_SHARE = 0.25


def read_by_labels(box: BlackBox, table: Table, y: Any) -> BlackBox:
    """One number a row is a probability, if it stays between 0 and 1 and the labels are those."""
    outputs = box.outputs
    if not (outputs.guessed and outputs.model_width == 1 and outputs.classes is None):
        return box
    if set(label_array(y).ravel().tolist()) != {0, 1}:
        return box
    rows = spread_rows(encode(box, table), _MOST_ROWS)
    try:
        with torch.no_grad():
            raw = box(rows)
    except ModelError:
        # The caller reports such rows, or leaves them out by its rules.
        return box
    return box_for(box, Encoded(rows), "probability") if may_be_probabilities(raw) else box


def require_honest_labels(box: BlackBox, table: Table, y: Any, rules: RulesLike = None) -> None:
    """Stop if the labels show swapped classes, or that the model was trained on these rows.

    Labels that do not fit the model or the rows pass, as the calibration names those mistakes
    itself.
    """
    rows = encode(box, table)
    value_rules = ValueRules(split_rules(rules)[0], box.schema)
    truth = _as_outputs(box, y, len(rows))
    if truth is None:
        return
    obeyed = value_rules.obeyed(rows)
    if not obeyed.any():
        return
    rows, truth = value_rules.possible_rows(rows, "calibration set")[0], truth[obeyed.cpu().numpy()]
    predicted = _as_predicted(box, Game(box).table_outputs(rows)[0])
    if box.classes is not None:
        _require_order(box.classes, predicted, truth.argmax(1))
    # The test for training rows has forests copy the model, from many calls on mixed rows.
    if rows.shape[1] > MAX_FEATURES or box.schema.has_words or affordable_calls(box) < MOST_CALLS:
        return
    cells, features = rows.cpu().numpy(), box.schema.features
    were_leaves_fitted = partial(fits_leaves, box, cells, truth)
    # They cannot read a text, so a model that does would seem too good unless they share its
    # reading. But that of a text that it was fitted on would give the label away.
    texts = [j for j, feature in enumerate(features) if feature.is_free]
    texts = [j for j in texts if not knows_every_word(box, features[j], cells[:, j])]
    if len(texts) == len(features):
        return
    if texts:
        some = stream(0, "texts").permutation(len(cells))[:_MOST_ROWS]
        cells, truth, predicted = cells[some], truth[some], predicted[some]
    try:
        embeddings = [text_embedding(cells, j, partial(_predicted, Game(box))) for j in texts]
    except (InputError, ModelError):
        # The explainers say what is wrong with a model that fails on mixtures.
        return
    cells, predict = _embedded(cells, embeddings), _predictor(box, value_rules, embeddings)
    is_category = np.zeros(cells.shape[1], bool)
    is_category[: len(features)] = [feature.levels is not None for feature in features]
    is_fitted = not isinstance(box.core, FunctionCall | ModuleCall)
    subject = Subject(predict, is_category, box.classes is not None, is_fitted, were_leaves_fitted)
    found = memorisation(subject, cells, truth, predicted)
    if found is not None:
        measure = "mean squared error" if box.classes is None else "Brier score"
        raise InputError(
            f"The model seems to have been trained on these rows: its {measure} on them is "
            f"{found.loss:.3g}, but the best cross-validated model gets {found.reference:.3g}, and "
            "an honest model would not do so much better. Its quality and calibration would be "
            f"false. Give it held-out rows instead of its training rows. {_WAY_OUT}"
        )


def _require_order(classes: Any, probabilities: Any, labels: Any) -> None:
    order = true_order(probabilities, labels)
    if moved := [j for j in range(len(classes)) if order[j] != j]:
        names = classes.tolist()
        pairs = listing((f"its {names[j]!r} fits the label {names[order[j]]!r}" for j in moved), 6)
        flag = printable(shlex.join(str(names[i]) for i in order))
        raise InputError(
            f"The model's classes seem to be swapped: {pairs}. Mend the labels, or name the "
            f"classes in the order of its outputs: --classes {flag} (`classes=` in Python). "
            f"{_WAY_OUT}"
        )


def _as_outputs(box: BlackBox, y: Any, count: int) -> Any:
    """`[rows, outputs]` of a perfect model; None if the labels fit neither it nor the rows."""
    labels = label_array(y)
    if box.outputs.is_multilabel or labels.shape[:1] != (count,):
        return None
    if box.classes is None:
        if labels.dtype.kind not in "fiu" or labels.size != count * box.outputs.width:
            return None
        return labels.reshape(count, -1).astype(np.float64) if np.isfinite(labels).all() else None
    position = {name: j for j, name in enumerate(box.classes.tolist())}
    positions = [position.get(name, -1) for name in box.outputs.as_classes(labels).ravel().tolist()]
    return None if len(positions) != count or -1 in positions else np.eye(len(position))[positions]


def _predictor(
    box: BlackBox, rules: ValueRules, embeddings: list[Callable[[Numbers], Numbers]]
) -> Callable[[Numbers], Examples]:
    game = Game(box)

    def predict(cells: Numbers) -> Examples:
        cells = cells[:, : len(box.schema.features)]
        cells = cells[rules.obeyed(torch.from_numpy(cells).to(box.device)).cpu().numpy()]
        return _embedded(cells, embeddings), _predicted(game, cells)

    return predict


def _embedded(cells: Numbers, embeddings: list[Callable[[Numbers], Numbers]]) -> Numbers:
    return np.column_stack([cells, *(embedding(cells) for embedding in embeddings)])


def _predicted(game: Game, cells: Numbers) -> Numbers:
    return _as_predicted(game.box, game.evaluate(torch.from_numpy(cells).to(game.box.device)))


def _as_predicted(box: BlackBox, raw: torch.Tensor) -> Numbers:
    outputs = raw if box.classes is None else box.outputs.probabilities(raw)
    return outputs.double().cpu().numpy()


def true_order(probabilities: NDArray[np.float64], labels: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each output, the class whose rows it picks out: its own, unless proved otherwise.

    The evidence is in ranks, so neither rare classes nor class weights can look like a swap.

    Args:
        probabilities: `[rows, classes]`.
        labels: `[rows]` each row's true class, as a position.
    """
    count = probabilities.shape[1]
    members = [probabilities[labels == label] for label in range(count)]
    # A class without rows keeps its output if no other class needs it.
    means = np.array(
        [rows.mean(0) if len(rows) else 1e-9 * np.eye(count)[i] for i, rows in enumerate(members)]
    )
    _, matched = optimize.linear_sum_assignment(means.T, maximize=True)
    links = sparse.coo_array((np.ones(count), (np.arange(count), matched)))
    cycles = sparse.csgraph.connected_components(links, directed=False)[1]
    order = np.arange(count)
    for cycle in (np.flatnonzero(cycles == number) for number in np.unique(cycles)):
        if len(cycle) > 1 and _is_reversed(members, cycle, matched):
            order[cycle] = matched[cycle]
    return order


def _is_reversed(
    members: list[NDArray[np.float64]], cycle: NDArray[np.intp], matched: NDArray[np.intp]
) -> bool:
    """Mann-Whitney tests that each class of a cycle ranks below the one whose output it gets."""
    areas, scores = [], []
    for first, second in {tuple(sorted((output, matched[output]))) for output in cycle}:
        pair = members[first], members[second]
        margins = [rows[:, first] - rows[:, second] for rows in pair]
        n, m = map(len, margins)
        if n and m:
            ranks = stats.rankdata(np.concatenate(margins))
            areas.append((ranks[:n].mean() - (n + 1) / 2) / m)
            # The spread of the ranks allows for ties.
            error = ranks.std(ddof=1) / math.sqrt(n * m * (n + m))
            scores.append((areas[-1] - 0.5) / error if error else 0.0)
    if not areas or np.mean(areas) > _REVERSED_AUC:
        return False
    # The cycle was picked from all of its length.
    log_choices = math.log(math.perm(len(members), len(cycle)) // len(cycle))
    log_chance = special.log_ndtr(sum(scores) / math.sqrt(len(scores)))
    return bool(log_chance + log_choices < math.log(FALSE_ALARM))


def fits_leaves(box: BlackBox, rows: Numbers, truth: Numbers) -> bool:
    """Whether the encoded rows are a booster's training rows, by their `[rows, outputs]` labels."""
    share = _unexplained_share(box, rows, truth)
    return share is not None and share < _MAX_SHARE


def _unexplained_share(box: BlackBox, rows: Numbers, truth: Numbers) -> float | None:
    """The misfit of the leaves' residuals over their noise: near 0 on training rows, else 1.

    Boosting sets each leaf in proportion to the summed residuals of its training rows. On any other
    rows, however good the model, that relation is off by at least the noise in their labels.

    None for any model but a booster of the log loss or the squared error, and where there is too
    little to go by.
    """
    core = box.core
    if not isinstance(core, TreeEnsemble) or core.divisor != 1:
        return None
    if core.value.shape[1] > 1 or not core.depth:
        return None
    if core.link_name != "identity" or box.outputs.is_probability or box.outputs.label is not None:
        return None
    cells, values = torch.from_numpy(rows).to(box.device), core.value[:, 0].cpu().numpy()
    sums = np.tile(core.base.cpu().numpy(), (len(rows), 1))
    count = max(1, _MAX_CELLS // len(rows) // core.depth)
    lines: list[Numbers] = []
    for tree, output in enumerate(core.first_output[:count].tolist()):
        # The trees of one round share their residuals.
        if output == 0 or not lines:
            residuals, curvatures = _derivatives(box, sums, truth)
        roots = core.roots[tree].expand(len(rows), 1)
        reached = core.walk(cells, int(core.depths[tree]), roots)[:, 0].cpu().numpy()
        lines.append(_by_leaf(reached, values, residuals[:, output], curvatures[:, output]))
        sums[:, output] += values[reached]
    # The first trees find what is there in any rows.
    table = np.concatenate(lines[len(lines) // 2 :])
    if len(table) < _MIN_LEAVES:
        return None
    totals, predictors, noise = table[:, 0], table[:, 1:3], table[:, 3]
    misfit = totals - predictors @ np.linalg.lstsq(predictors, totals)[0]
    return float(np.square(misfit).sum() / noise.sum()) if noise.any() else None


def _derivatives(box: BlackBox, sums: Numbers, truth: Numbers) -> tuple[Numbers, Numbers]:
    """`[rows, outputs]` the negative gradient of the loss, and its second derivative."""
    if box.classes is None:
        return truth - sums, np.ones_like(sums)
    outputs = sums.shape[1]
    probabilities = box.outputs.probabilities(torch.from_numpy(sums)).numpy()[:, -outputs:]
    return truth[:, -outputs:] - probabilities, probabilities * (1 - probabilities)


def _by_leaf(
    reached: NDArray[np.int64], values: Numbers, residuals: Numbers, curvatures: Numbers
) -> Numbers:
    """For each leaf of two rows or more: its summed residuals, two predictors, their variance."""
    leaves, places, counts = np.unique(reached, return_inverse=True, return_counts=True)
    totals = np.bincount(places, residuals)
    squares = np.bincount(places, np.square(residuals - (totals / counts)[places]))
    variances = squares * counts / (counts - 1).clip(1)
    # The second predictor stands for an L2 penalty on the leaves.
    columns = totals, values[leaves] * np.bincount(places, curvatures), values[leaves], variances
    # Each leaf counts alike. A few large ones hold nearly the same rows, and can all fit by chance.
    scales = np.sqrt(counts)[:, None] ** np.array([1, 1, 1, 2])
    return np.asarray(np.column_stack(columns) / scales)[counts > 1]
