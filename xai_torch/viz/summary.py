"""A page's first screen: what the model does, how well, and by what, in plain words."""

import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.isotonic import IsotonicRegression

from xai_torch.errors import listing, printable
from xai_torch.models.roles import ROLES
from xai_torch.viz.aggregates import OTHER
from xai_torch.viz.findings import Findings, noun_of, part_of, term_shares
from xai_torch.viz.highlights import ResponseFindings, shortened
from xai_torch.wording import aligned, counted, number

_DRIVERS, _NAMED_CLASSES = 5, 6
_SUSPICIOUS_SCORE = 0.998
# A trend is steady if a curve in one direction explains so much of the variance of a feature's
# effects, and one in the other direction so little.
_STEADY, _CONTRARY = 0.5, 0.04
# And if the mean effects in so many ranges of its values never turn back by this share of all.
_RANGES, _SETBACK = 12, 0.2
# A model that removes a smaller share of a guess's errors is barely better.
_LEAST_GAIN = 0.1
# A smaller share of the largest effect may be noise, and is given no trend.
_NOTABLE = 0.02
_PROBABILITY = re.compile(r"^P\((.*)\)$", re.DOTALL)
_SCORE = re.compile(r"^the (?:log-odds|logit|margin|indicator) of (.*)$", re.DOTALL)


class Driver(NamedTuple):
    """`length` is its bar's, from 0 to 1."""

    player: int
    name: str
    amount: str
    length: float
    trend: str


def words_of(findings: Findings) -> dict[str, str]:
    """What one input is called, and one of its players."""
    if findings.words is not None:
        return {"noun": "text", "part": findings.words.unit}
    return {"noun": noun_of(findings.schema), "part": part_of(findings.schema)}


def plain_quantity(findings: Findings, quantity: str) -> str:
    """`P(bad)` as `the probability of “bad”`."""
    label = findings.model.get("label")
    if quantity == "the prediction" and label:
        return printable(f"the predicted {label}")
    if quantity == "P(the predicted class)":
        return "the probability of its answer"
    if isinstance(findings, ResponseFindings):
        return "its score for that response"
    quantity = _SCORE.sub(r"its score for “\1”", quantity).replace(
        "“the predicted class”", "its answer"
    )
    return printable(_PROBABILITY.sub(r"the probability of “\1”", quantity))


def purpose(findings: Findings) -> str:
    outputs, schema, label = findings.outputs, findings.schema, findings.model.get("label")
    if isinstance(findings, ResponseFindings):
        response = shortened(printable(findings.response), 200)
        if findings.is_own:
            return f"It continues a text. This page is about its own response: “{response}”."
        return (
            "It continues a text. This page is about how likely it finds a response that was "
            f"supplied, and is not its own first choice: “{response}”."
        )
    noun = words_of(findings)["noun"]
    reads = f"It reads {'an' if noun == 'image' else 'a'} {noun}"
    if noun == "row" and schema.is_table and not schema.is_hidden and findings.domains:
        reads = f"It reads {counted(len(schema.features), 'fact')} about a case, called features,"
    if outputs.classes is None:
        output = ROLES[outputs.role].score or printable(label or "a number")
        return f"{reads} and estimates {output}."
    slot = "{}" if outputs.subject else outputs.class_slot
    names = [f"“{printable(slot.format(one))}”" for one in outputs.classes.tolist()]
    answers = f"{', '.join(names[:-1])} or {names[-1]}"
    verb = f"says whether {printable(label)} is" if label else "answers"
    if len(names) > _NAMED_CLASSES:
        answers = f"{len(names)} possible answers, such as {listing(names[:3])}"
        verb = f"picks its {printable(label)} from" if label else "picks one of"
    sentence = f"{reads} and {verb} {answers}."
    if outputs.cutoff is not None and not outputs.is_margin:
        sentence += (
            f" It says {names[outputs.cutoff_class]} when it finds that at least "
            f"{100 * outputs.cutoff:.4g}% likely."
        )
    return sentence


def merit(findings: Findings) -> str:
    quality = findings.quality
    if quality is None:
        return "That was not measured, as no cases with known answers were given."
    measures, tested = quality.measures, f"On {counted(quality.rows, 'case')} with known answers,"
    if "accuracy" in measures:
        sentence = (
            f"{tested} it was right {measures['accuracy']:.1%} of the time. Always giving the "
            f"commonest answer would be right {quality.guess:.1%} of the time."
        )
        outputs = findings.outputs
        if quality.confusion is not None and len(quality.confusion) == 2:
            assert outputs.classes is not None
            counts = quality.confusion.sum(1)
            rarer = int(counts.argmin())
            name = printable(outputs.class_slot.format(outputs.classes[rarer]))
            if counts[rarer]:
                found = quality.confusion[rarer, rarer]
                sentence += f" Of the {counts[rarer]:,} that were “{name}”, it found {found:,}."
    elif "mae" in measures and quality.guess is not None:
        sentence = (
            f"{tested} it missed by {number(measures['mae'])} on average. Always giving the middle "
            f"value would miss by {number(quality.guess)}."
        )
    elif "spearman" in measures:
        sentence = (
            f"{tested} the order of its scores agrees with theirs by {measures['spearman']:.2f}, "
            "where 0 is chance and 1 is perfect."
        )
    else:
        return f"{tested} nothing could be measured, as the answers or its scores are all alike."
    if max(measures.get("accuracy", 0), measures.get("r2", 0)) > _SUSPICIOUS_SCORE:
        sentence += (
            " It is almost never wrong. Unless the task is that easy, it has seen these cases, or "
            "something that it reads gives the answer away."
        )
    return sentence


def weakness(findings: Findings) -> str:
    """A warning about a model that is little better than a constant answer, or nothing."""
    quality = findings.quality
    if quality is None:
        return ""
    measures, doubt = quality.measures, 0.0
    if findings.outputs.cutoff is not None:
        # A cutoff gives accuracy up on purpose.
        gain = 2 * measures.get("auc", 1) - 1
    elif quality.confusion is None or quality.guess is None:
        gain = measures.get("r2", 1)
    elif quality.guess == 1:
        return "All of these cases have one answer, so they cannot show that it beats guessing."
    else:
        gain = (measures["accuracy"] - quality.guess) / (1 - quality.guess)
        # Two standard errors of the guess's accuracy, on the same scale.
        doubt = 2 * math.sqrt(quality.guess / (1 - quality.guess) / quality.rows)
    if gain < _LEAST_GAIN:
        return f"The model does {'barely' if gain > 0 else 'no'} better than guessing."
    return "On so few cases, its lead over guessing could be chance." if gain < doubt else ""


def _player_shares(findings: Findings) -> dict[str, float]:
    """Each one's share of the variance, with its part in interactions."""
    shares: dict[str, float] = defaultdict(float)
    for term, share in term_shares(findings).items():
        # A screened player's score holds its interactions already.
        if len(term) == 1 or findings.surrogate is not None:
            for name in term:
                shares[name] += share / len(term)
    return shares


def drivers(findings: Findings) -> tuple[str, list[Driver]]:
    """A sentence on what the amounts mean, and the strongest players."""
    effects, words, names = findings.effects, words_of(findings), findings.players.names
    shares = _player_shares(findings)
    are_shares = False
    if findings.words is not None:
        shapley = findings.rows[0].shapley
        assert shapley is not None
        sizes = (shapley.values * shapley._is_sure).cpu().numpy()
        quantity = plain_quantity(findings, shapley.quantity.format(shapley.target))
        heading = f"How far each {words['part']} moves {quantity} in this text."
        if not sizes.any() and shapley.values.any():
            return f"No {words['part']}'s effect stands out from its sampling error.", []
        if not shapley.exact:
            heading += " These are estimates, and those that could be 0 are left out."
    elif effects is not None and (effects.is_sample or not shares):
        sizes = effects.sizes
        rows = counted(effects.rows, "case" if effects.is_sample else f"explained {words['noun']}")
        quantity = plain_quantity(findings, effects.quantity)
        heading = f"How far each {words['part']} moves {quantity}, on average over {rows}."
        heading += " A probability runs from 0 to 1." if effects.quantity.startswith("P(") else ""
        heading += "" if effects.is_sample else " Others may differ."
    elif shares:
        sizes, are_shares = np.array([shares.get(name, 0.0) for name in names]), True
        heading = f"Each {words['part']}'s share in how much the model's answers vary."
    else:
        return f"That is only known for each explained {words['noun']}, below.", []
    order = [int(j) for j in np.argsort(-np.abs(sizes), kind="stable")[:_DRIVERS] if sizes[j]]
    if not order:
        return f"No {words['part']} changes its answers.", []
    largest, is_signed = abs(float(sizes[order[0]])), findings.words is not None
    lines = []
    for j in order:
        amount = aligned(float(sizes[j]), largest, signed=is_signed)
        amount = f"{sizes[j]:.1%}" if are_shares else amount
        name = shortened(printable(names[j]), 80)
        lines.append(Driver(j, name, amount, abs(sizes[j]) / largest, trend(findings, j)))
    return heading, lines


def trend(findings: Findings, player: int) -> str:
    """Which of a feature's values raise the output, in a few words."""
    effects = findings.effects
    if effects is None or player not in effects.dots or "the predicted class" in effects.quantity:
        return ""
    if effects.sizes[player] < _NOTABLE * effects.sizes.max():
        return ""
    dots = effects.dots[player]
    numbers = dots.dropna(subset="value")
    if numbers["value"].nunique() > 1 and numbers["shapley"].nunique() > 1:
        x, y = numbers["value"].rank().to_numpy(float), numbers["shapley"].to_numpy(float)
        rise, fall = (
            IsotonicRegression(increasing=up).fit(x, y).score(x, y) for up in (True, False)
        )
        feature = findings.schema.features[findings.players.features[player][0]]
        turns_back = _setback(x, y if rise > fall else -y) > _SETBACK
        if max(rise, fall) < _STEADY or min(rise, fall) > _CONTRARY or turns_back:
            if feature.datetime is not None:
                return "no steady trend"
            return f"no steady trend; {_extremes(numbers['value'].to_numpy(float), x, y)}"
        is_date = feature.datetime is not None and not feature.datetime.is_duration
        verb = "raise" if rise > fall else "lower"
        return f"{'later dates' if is_date else 'higher values'} tend to {verb} it"
    means: pd.Series[float] = dots[dots["level"] != OTHER].groupby("level")["shapley"].mean()
    if len(means) < 2:
        return ""
    highest, lowest = (shortened(str(level), 40) for level in (means.idxmax(), means.idxmin()))
    return f"highest for “{highest}”, lowest for “{lowest}”"


def _range_means(ranks: NDArray[Any], numbers: NDArray[Any]) -> NDArray[Any]:
    return pd.Series(numbers).groupby((ranks - 1) * _RANGES // len(ranks)).mean().to_numpy()


def _extremes(values: NDArray[Any], ranks: NDArray[Any], effects: NDArray[Any]) -> str:
    """Where the mean effect is highest and lowest, in round numbers."""
    places, means = _range_means(ranks, values), _range_means(ranks, effects)
    spread = np.ptp(np.quantile(values, [0.25, 0.75])) or np.ptp(values)
    digits = 1 - math.floor(math.log10(spread))
    highest, lowest = (
        f"{round(float(places[k]), digits) + 0.0:,.12g}" for k in (means.argmax(), means.argmin())
    )
    return f"highest near {highest}, lowest near {lowest}"


def _setback(ranks: NDArray[Any], effects: NDArray[Any]) -> float:
    """The deepest fall of the mean effect from an earlier peak, as a share of its whole range."""
    means = _range_means(ranks, effects)
    return float((np.maximum.accumulate(means) - means).max() / (np.ptp(means) or 1))


def doubts(findings: Findings) -> list[str]:
    """What the failed checks mean."""
    failed = [check for check in findings.checks if not check.passed]
    return list(dict.fromkeys(check.doubt or check.finding for check in failed))
