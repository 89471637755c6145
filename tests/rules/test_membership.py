from itertools import product

import numpy as np
import pandas as pd
import pytest

import xai_torch as xt
from tests.oracles.shapley import satisfies
from xai_torch.rules.language import clauses_of

NAMES = list("abcd")


def random_formula(random, depth):
    """A rule, and the same as a function of the known names."""
    if not depth:
        name = random.choice(NAMES)
        return f"known({name})", lambda known: name in known
    (p, f), (q, g), (r, h) = (random_formula(random, random.integers(depth)) for _ in range(3))
    return [
        (f"not ({p})", lambda k: not f(k)),
        (f"({p}) and ({q})", lambda k: f(k) and g(k)),
        (f"({p}) or ({q})", lambda k: f(k) or g(k)),
        (f"({p}) -> ({q})", lambda k: f(k) <= g(k)),
        (f"({p}) <-> ({q})", lambda k: f(k) == g(k)),
        (f"at_most_one({p}, {q}, {r})", lambda k: f(k) + g(k) + h(k) <= 1),
        (f"exactly_one({p}, {q}, {r})", lambda k: f(k) + g(k) + h(k) == 1),
    ][random.integers(7)]


def build(rules):
    return xt.LogicSHAP(
        lambda frame: frame["a"], pd.DataFrame(np.eye(4), columns=NAMES), rules=rules
    )


def test_the_clauses_models_are_those_of_the_truth_table():
    random = np.random.default_rng(0)
    for _ in range(200):
        text, holds = random_formula(random, 3)
        truths = {
            bits: holds({n for n, bit in zip(NAMES, bits, strict=True) if bit})
            for bits in product([0, 1], repeat=4)
        }
        if not any(truths.values()):
            with pytest.raises(xt.InputError, match="No coalition"):
                build(text)
        clauses = clauses_of(*xt.Rules.parse(text), NAMES)
        assert {
            bits: satisfies(np.dot(bits, [1, 2, 4, 8]), clauses) for bits in truths
        } == truths, text


def test_a_contradiction_names_only_the_rules_in_it():
    rules = xt.Rules.parse("known(a)\nknown(c) -> known(d)\nknown(a) -> known(b)\nnot known(b)")
    with pytest.raises(xt.InputError, match=r"line 1.*line 3.*line 4") as caught:
        build(rules)
    assert "line 2" not in str(caught.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: xt.Rules.parse("known(a) -> b > 1"), "column 13: a rule is on values or on known"),
        (lambda: xt.Rules.parse("known(z)"), "column 7: there is no feature 'z'"),
        (
            lambda: xt.Rules.parse(" or ".join(["(known(a) and known(b))"] * 20)),
            "more than 20,000 clauses",
        ),
        (lambda: xt.Rules.from_cnf([[1, 5]]), "literal 5, but there are 4 features"),
        (lambda: xt.Rules.from_cnf([[0]]), "other than 0"),
    ],
)
def test_bad_membership_rules_are_refused(make, message):
    with pytest.raises(xt.InputError, match=message):
        build(make())
