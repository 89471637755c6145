"""Each method on each model family, through public names alone.

`python -m tests.recorded.cases [WORD ...]` lists the answers that moved beyond rounding, sampled
ones included, in the cases whose name has one of the words. `--record` writes them anew.
"""

import json
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import xai_torch as xt
from tests.recorded import models
from tests.text.models import word_pieces

ANSWERS = Path(__file__).with_name("answers.json")
ROUNDING = 2e-5
_SEEDS = 12


class Sampled(NamedTuple):
    """An estimate. Where the result states no error, its spread over seeds is recorded."""

    values: object
    stderr: object = None


def screening(box, data, labels, seed):
    anova = xt.MetaANOVA(box, data, samples=300, max_order=2, random_state=seed)
    found = anova.screen()
    mains = [found.candidates.index((name,)) for name in data.columns]
    first, second, third, fourth = data.columns[:4]
    return {
        "mains": Sampled(found.scores[mains], found.stderr[mains]),
        "pairs": Sampled(anova.score([(first, second), (third, fourth)])),
    }


def nim(box, data, labels, seed):
    names = list(data.columns)
    terms = [(name,) for name in names] + [tuple(names[:2])]
    anova = xt.MetaANOVA(box, data, samples=100, random_state=seed)
    found = anova.fit(terms, steps=15, batch_size=32).explain(data[:3])
    return {"values": Sampled(found.values), "predictions": Sampled(found.predictions)}


def reasons(box, data, labels, seed, delta=0.9):
    tolerance = 0.75 if box.classes is None else None
    found = xt.PAXp(box, data, delta=delta, tolerance=tolerance, random_state=seed).explain(
        data[:4]
    )
    if found.exact.all():
        return {"mask": found.mask, "precision": found.precision}
    return {"size": Sampled(found.mask.sum(1)), "precision": Sampled(found.precision)}


def shapley(box, data, labels, seed, **options):
    found = xt.LogicSHAP(box, data, random_state=seed, **options).explain(data[:3])
    values = Sampled(found.values, found.stderr) if found.stderr.any() else found.values
    return {"values": values, "predictions": found.predictions}


def exact_shapley(box, data, labels, seed, **options):
    found = xt.LogicSHAP(box, data, background=data[20:44], random_state=seed, **options).explain(
        data[:3]
    )
    assert found.exact
    return {"values": found.values, "base": found.base_values, "residual": found.residual}


def calibrated(explainer, box, data, labels, seed):
    found = explainer(box, data[40:], labels[40:], random_state=seed).explain(data[:3])
    return {
        "prediction": found.prediction,
        "interval": found.prediction_interval,
        "weights": Sampled(found.feature_weights),
        "weight intervals": Sampled(found.feature_intervals),
    }


def losses(seed):
    net = models.net()
    batch = torch.tensor(models.NUMBERS.to_numpy(), dtype=torch.float32)
    strength = xt.interaction_strength(net, batch, [(0,), (0, 1), (1, 2, 3)])
    explainer = xt.LogicSHAP(net, batch, background=batch[20:28], output="logit")
    values = explainer.explain(batch[:3], differentiable=True).values
    return {
        "strength": strength,
        "strength gradient": torch.autograd.grad(strength.sum(), net[0].weight)[0],
        "shapley": values,
        "shapley gradient": torch.autograd.grad(values.square().sum(), net[0].weight)[0],
    }


def short_text(seed):
    report = xt.explain_text(models.BagOfWords(), word_pieces(), "the film is not unbelievably bad")
    frame = report.screening.to_frame()
    return {
        "shapley": report.shapley.values,
        "reason": report.reasons.mask,
        "precision": report.reasons.precision,
        "largest scores": np.sort(frame["score"])[-8:],
    }


def long_text(seed):
    text = "the plot was very good and the cast is not so bad here"
    found = xt.explain_text(models.BagOfWords(), word_pieces(), text, budget=256, random_state=seed)
    return {"shapley": Sampled(found.shapley.values, found.shapley.stderr)}


def _on(family, method, seed):
    build, data, labels = models.FAMILIES[family]
    output = {"net": "logit", "function": "value"}.get(family)
    return method(xt.wrap(build(), data, output=output), data, labels, seed)


_ALL = list(models.FAMILIES)
_METHODS = {
    "anova": (screening, _ALL),
    "nim": (nim, ["forest", "function"]),
    "reasons": (reasons, _ALL),
    "proved reasons": (partial(reasons, delta=1), ["tree", "forest", "booster", "linear"]),
    "shapley": (exact_shapley, _ALL),
    "probability shapley": (partial(exact_shapley, scale="probability"), ["booster", "linear"]),
    "shapley under rules": (
        partial(exact_shapley, rules="known(debt) -> known(housing)\nage < 25 -> debt < 2"),
        ["linear", "function"],
    ),
    "sampled shapley": (partial(shapley, background=16, budget=20), ["net"]),
    "default shapley": (shapley, ["booster", "net", "function"]),
    "calibrated": (partial(calibrated, xt.CalibratedExplainer), _ALL),
    "fast calibrated": (partial(calibrated, xt.FastCalibratedExplainer), _ALL),
}
CASES = {
    f"{name}, {family}": partial(_on, family, method)
    for name, (method, families) in _METHODS.items()
    for family in families
}
CASES |= {"losses": losses, "short text": short_text, "long text": long_text}


def array(values):
    return np.asarray(values.detach() if isinstance(values, torch.Tensor) else values, float)


def answers_of(case, seed=0):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return CASES[case](seed)


def values_of(answer):
    return array(answer.values if isinstance(answer, Sampled) else answer)


def rounding_of(values):
    return ROUNDING * np.abs(values[np.isfinite(values)]).max()


def _rounded(values, digits):
    return np.vectorize(lambda value: float(f"{value:.{digits}g}"))(values).tolist()


def _record(case):
    answers = answers_of(case)
    record = {name: {"values": _rounded(values_of(answers[name]), 8)} for name in answers}
    sampled = {name: answer for name, answer in answers.items() if isinstance(answer, Sampled)}
    if any(answer.stderr is None for answer in sampled.values()):
        reruns = [answers, *(answers_of(case, seed) for seed in range(1, _SEEDS))]
    for name, answer in sampled.items():
        if answer.stderr is None:
            spread = np.std([values_of(rerun[name]) for rerun in reruns], 0, ddof=1)
            # So few seeds can miss the rare step of a single value.
            error = np.maximum(spread, spread.mean())
        else:
            error = array(answer.stderr)
        record[name]["stderr"] = _rounded(error, 2)
    return record


def main(words):
    if words == ["--record"]:
        if not models.TREES.exists():
            models.record_trees()
        lines = [f"{json.dumps(case)}: {json.dumps(_record(case))}" for case in CASES]
        ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return
    recorded = json.loads(ANSWERS.read_text())
    cases = [case for case in CASES if not words or any(word in case for word in words)]
    for case in cases:
        for name, answer in answers_of(case).items():
            expected = array(recorded[case][name]["values"])
            if not np.allclose(values_of(answer), expected, 0, rounding_of(expected)):
                print(f"{case}: {name} moved by {np.abs(values_of(answer) - expected).max():.3g}")
    print(f"Compared {len(cases)} cases.")


if __name__ == "__main__":
    main(sys.argv[1:])
