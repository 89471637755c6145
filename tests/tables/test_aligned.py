"""Tables that are aligned with spaces, and infinities in a file."""

import numpy as np
import pandas as pd
import pytest

import xai_torch as xt
from tests.tables.test_files import read as read

RANDOM = np.random.default_rng(0)
STATUS = ["< 0 DM", "0 to 200 DM", "no checking account"]
TABLE = pd.DataFrame(
    {
        "status": RANDOM.choice(STATUS, 150),
        "age": RANDOM.integers(18, 70, 150),
        "name": [
            *RANDOM.choice(['Lee, Ann "Nan" B', "Diaz, Bo"], 149),
            "Roe, Mrs. J (Di de la Mar)",
        ],
        "whole weight": RANDOM.integers(-99, 99, 150) / 4,
        "town": ["Rome"] * 140 + ["Rio de Janeiro"] * 10,
        "paid": RANDOM.choice(["good", "bad"], 150),
    }
)


@pytest.mark.parametrize(
    "columns",
    [[0, 1, 2, 3, 4, 5], [2, 0, 5], [1, 0, 5], [5, 3, 2], [1, 4, 5], [1, 3, 5], [5, 4, 3, 2, 1, 0]],
)
def test_what_pandas_prints_is_read_back(read, columns):
    table = TABLE.iloc[:, columns]
    pd.testing.assert_frame_equal(read(table.to_string(index=False)), table)
    pd.testing.assert_frame_equal(read("Loans\n" + table.to_string(index=False)), table)
    pd.testing.assert_frame_equal(read(table.to_string()).iloc[:, 1:], table)


def test_columns_may_be_aligned_to_the_left(read):
    table = TABLE.drop(columns="whole weight")
    lines = [list(table), *table.to_numpy().tolist()]
    text = "".join("{:19} {:<3} {:26} {:14} {}\n".format(*line) for line in lines)
    pd.testing.assert_frame_equal(read(text), table)


def test_what_can_be_read_in_two_ways_is_refused_for_that(read):
    with pytest.raises(xt.InputError, match="whether 'home town' is one column"):
        read("home town paid\n New York good\n     Rome  bad\n")
    with pytest.raises(xt.InputError, match=r"starts with 3 words, line 2 has 6, .* not aligned"):
        read("age status paid\n67 0 to 200 DM good\n22 0 to 200 DM bad\n5 < 0 DM bad\n")


@pytest.mark.parametrize("finite", [["1.5"], ["1,234.5", "2"], ["0.5", "1", "2", "3", "7"], []])
def test_infinities_are_numbers_however_many_they_are(read, finite):
    cells = ["inf", "-inf", "Infinity", *finite]
    frame = read("a,b,paid\n" + "".join(f'"{cell}","{cell}",x\n' for cell in cells))
    assert frame["a"].tolist() == [float(cell.replace(",", "")) for cell in cells]


def test_among_words_inf_is_a_word(read):
    assert read("arm,paid\nInf,x\nInf,x\nCav,y\n")["arm"].tolist() == ["Inf", "Inf", "Cav"]
