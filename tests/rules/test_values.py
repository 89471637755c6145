import sqlite3

import numpy as np
import pandas as pd
import pytest

import xai_torch as xt
from xai_torch.data.schema import infer_schema
from xai_torch.rules.values import ValueRules

PEOPLE = pd.DataFrame(
    {
        "age": [17, 30, 50],
        "income": [10.5, np.nan, 0],
        "home town": ["O'Neill", "Bath", None],
        "order": ["Bath", "Bath", "Ely"],
        "retired": [False, False, True],
        "rate": np.array([0.1, 0.2, 0.3], np.float32),
        "größe": pd.Categorical([40, 10, 20], [20, 40, 10]),
    }
)


def obeyed(text, frame=PEOPLE):
    schema = infer_schema(frame)
    return ValueRules(xt.Rules.parse(text), schema).obeyed(schema.encode(frame)).tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("age<18 & income>0", [1, 0, 0]),
        ("age > 20 -> income > 5", [1, 1, 0]),
        ("age > 20 -> age > 40 -> income > 5", [1, 1, 0]),
        ("retired <-> age > 20", [1, 0, 1]),
        ("retired<->age>40", [1, 1, 1]),
        ("not retired and age > 20 or age < 18", [1, 1, 0]),
        ("age >= 2 * (income + 1) - -1e1 / 2", [0, 1, 1]),
        ("age / income > 2", [0, 1, 1]),
        ("`home town` == 'O''Neill'  # a comment", [1, 0, 1]),
        ('`home town` is missing or order not in ("Bath",)', [0, 0, 1]),
        ("`home town` == order", [0, 1, 1]),
        ("income is not missing", [1, 0, 1]),
        ("retired == true", [0, 0, 1]),
        ("rate <= 0.1", [1, 0, 0]),
        ("größe > 15 and größe != 40", [0, 0, 1]),
        ("age in [17, 50]", [1, 0, 1]),
        ("at_most_one(age > 20, age > 25, income > 5)", [1, 0, 0]),
        ("exactly_one(age > 60, income > 5)", [1, 1, 0]),
        ("# only a comment\n\nage > 20\r\nage < 40", [0, 1, 0]),
    ],
)
def test_a_rule_means_what_it_says(text, expected):
    assert obeyed(text) == expected


def random_rule(random, depth):
    """The same formula in the rule language and in SQL."""
    if not depth:
        a, b = random.permutation(["a", "b", "c"])[:2]
        atom = random.choice(
            [f"{a} < {b}", f"{a} + 1 != {b}", f"{a} in (0, 2)", f"{a} is missing", f"{a} >= 1"]
        )
        return atom, atom.replace("missing", "null")
    (p, sql_p), (q, sql_q) = (
        random_rule(random, depth - 1),
        random_rule(random, random.integers(depth)),
    )
    return [
        (f"not ({p})", f"not ({sql_p})"),
        (f"({p}) and ({q})", f"({sql_p}) and ({sql_q})"),
        (f"({p}) or ({q})", f"({sql_p}) or ({sql_q})"),
        (f"({p}) -> ({q})", f"not ({sql_p}) or ({sql_q})"),
        (f"({p}) <-> ({q})", f"({sql_p}) = ({sql_q})"),
        (f"at_most_one({p}, {q})", f"not (({sql_p}) and ({sql_q}))"),
        (f"exactly_one({p}, {q})", f"({sql_p}) != ({sql_q})"),
    ][random.integers(7)]


def test_missing_values_behave_as_in_an_sql_check():
    frame = pd.MultiIndex.from_product([[0, 1, 2, np.nan]] * 3, names=list("abc")).to_frame(
        index=False
    )
    database = sqlite3.connect(":memory:")
    frame.to_sql("t", database)
    random = np.random.default_rng(0)
    for _ in range(200):
        rule, sql = random_rule(random, 3)
        assert obeyed(rule, frame) == [
            truth != 0 for (truth,) in database.execute(f"select {sql} from t")
        ], rule
    database.close()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age > 1\n\nage > > 2", "line 3, column 7: unexpected '>'"),
        ("age = 3", "column 5: unexpected '='. Compare with =="),
        ("(age > 3", "column 9: the rule ends too early"),
        ("order == 'Bath", "column 10: .* closing quote"),
        ("age > 1 and agee > 2", "column 13: there is no feature 'agee'"),
        ("order == 'Hull'", "column 10: 'order' has no level 'Hull'. Its levels: 'Bath', 'Ely'"),
        ("order > 3", "column 1: 'order' holds text"),
        ("age == 'old'", "column 8: expected a number"),
        ("age + 1", "expected a condition"),
        ("order and retired", "'order' is not true or false"),
        ("__import__('os')", "column 11: unexpected"),
        ("not " * 200 + "retired", "nested more than 100"),
        ("age > 1\n" * 2001, "limit is 2,000"),
        ("age > " + "1" * 10_000, "limit is 10,000"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_rule_is_refused_with_its_place(text, message):
    with pytest.raises(xt.InputError, match=message):
        obeyed(text)
