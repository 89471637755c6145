"""Screening the words of one text. A word has two values, so its differences need no donors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.anova.screening import Screening
from xai_torch.anova.terms import Term, named, subsets
from xai_torch.distributions.draws import all_subsets, stream, to_device
from xai_torch.wording import counted

_WORDS, _PAIRED_WORDS, _LEAST_CONTEXTS, _VARIANCE_SHARE = 32, 10, 8, 8
_THRESHOLD = 1e-3

Score = Callable[[Tensor], Tensor]
"""From `[..., words]` flags of presence to the `[...]` number that is explained."""


@dataclass(frozen=True, eq=False, repr=False)
class WordScreening(Screening):
    """Each word is present or absent with equal chance.

    Attributes:
        mean_differences: `[candidates]` what a word adds, or a pair beyond its two words, on average. A pair that
            only repeats itself on a model that is sure already has a high score too, but here the opposite sign.
    """

    mean_differences: Tensor

    def to_frame(self) -> pd.DataFrame:
        return super().to_frame().assign(mean_difference=self.mean_differences.cpu().numpy())


def screen_words(
    score: Score, names: Sequence[str], order: Tensor, budget: int, seed: int, quantity: str
) -> WordScreening:
    """Exact if all variants fit the `budget`. Otherwise it tests the first words of `order` and their likely pairs."""
    d, random = len(names), stream(seed, "word contexts")
    if is_exact := 2**d <= budget:
        words, paired = list(range(d)), d
        contexts = others = to_device(all_subsets(d), order)
    else:
        words, paired = sorted(order[:_WORDS].tolist()), min(d, _PAIRED_WORDS)
        each = 1 + len(words) + comb(paired, 2)
        counts = (
            max(_LEAST_CONTEXTS, (budget - budget // _VARIANCE_SHARE) // each),
            max(64, budget // _VARIANCE_SHARE),
        )
        contexts, others = (to_device(random.random((count, d)) < 0.5, order) for count in counts)
    terms: list[Term] = [(j,) for j in words]
    singles = _differences(score, contexts, terms)
    # A word whose effect is the same in every context is in no pair.
    likeliest = sorted(
        words[i] for i in singles.var(1).argsort(descending=True, stable=True)[:paired].tolist()
    )
    terms += combinations(likeliest, 2)
    differences = torch.cat([singles, _differences(score, contexts, terms[len(words) :])])
    halves = differences / differences.new_tensor([2 ** len(term) for term in terms])[:, None]
    outputs = score(others)
    spread = _squared_deviations(outputs, is_exact)
    (scores, stderr), higher = (
        _shares(own, spread, is_exact) for own in (halves**2, _squared_deviations(halves, is_exact))
    )
    note = (
        f"All {counted(len(contexts), 'variant')} of the text were run, so the scores are exact."
        if is_exact
        else f"Scores rest on {len(contexts):,} random variants of the text. Pairs were tested among the {paired} "
        f"words whose effect varied most{f', of the {_WORDS} that weigh most' * (d > _WORDS)}."
    )
    return WordScreening(
        candidates=[named(term, names) for term in terms],
        scores=scores,
        stderr=stderr,
        higher_order_scores=higher[0],
        higher_order_stderr=higher[1],
        kept=scores > _THRESHOLD,
        evaluations=len(contexts) if is_exact else len(contexts) * (1 + len(terms)) + len(others),
        estimator="secant",
        samples=len(contexts),
        threshold=_THRESHOLD,
        quantity=quantity,
        notes=(note,),
        mean_differences=differences.mean(1),
    )


def _differences(score: Score, contexts: Tensor, terms: Sequence[Term]) -> Tensor:
    """`[terms, contexts]` alternating sums over the presence of each term's words."""
    if not terms:
        return contexts.new_zeros(0, len(contexts), dtype=torch.float64)
    members = np.zeros((len(terms), 2 ** len(terms[0]), contexts.shape[1]), bool)
    for number, term in enumerate(terms):
        for place, part in enumerate(subsets(term)):
            members[number, place, list(part)] = True
    shown = to_device(members, contexts)
    outputs = score(torch.where(shown[:, -1:, None], shown[:, :, None], contexts))
    signs = outputs.new_tensor([(-1) ** (len(terms[0]) - len(part)) for part in subsets(terms[0])])
    return (signs[:, None] * outputs).sum(1)


def _squared_deviations(values: Tensor, is_exact: bool) -> Tensor:
    """Their mean over the last axis is the variance."""
    shifted, count = values - values[..., :1], values.shape[-1]
    return (shifted - shifted.mean(-1, keepdim=True)) ** 2 * (
        1 if is_exact else count / (count - 1)
    )


def _shares(squares: Tensor, spread: Tensor, is_exact: bool) -> tuple[Tensor, Tensor]:
    """The means of `squares` over that of `spread`, and their standard errors. The two are independent samples."""
    total = spread.mean().where(spread.mean() > 0, torch.inf)
    shares = squares.mean(1) / total
    variances = squares.var(1) / squares.shape[1] + shares**2 * spread.var() / len(spread)
    return shares, variances.sqrt() / total * (not is_exact)
