import pandas as pd
import pytest

import xai_torch as xt
from xai_torch.tables.files import read_cells, typed

CLEAN = 'size,count,plan,paid\n1.5,3,None,True\n,4,gold,False\n0.25,5,"a, b",True\n'


def read(tmp_path, text, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return typed(read_cells(path), **options)


def test_columns_get_their_types_and_none_stays_a_category(tmp_path):
    expected = {"size": [1.5, None, 0.25], "count": [3, 4, 5], "plan": ["None", "gold", "a, b"]}
    pd.testing.assert_frame_equal(read(tmp_path, CLEAN), pd.DataFrame({**expected, "paid": [True, False, True]}))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "size;count;plan;paid\n1,5;3;None;TRUE\n?;4;gold;FALSE\n0,25;5;a, b;TRUE\n",
        "size\tcount\tplan\tpaid\n1.5\t3\tNone\tTrue\nNA\t4\tgold\tFalse\n0.25\t5\ta, b\tTrue",
        '\n,,,,\nsize , count,plan,paid,\n 1.5 ,3, None,True,\n,,,,\n,4,gold ,False,\n0.25,5, "a, b",True,\n\n',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    pd.testing.assert_frame_equal(read(tmp_path, text), read(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must begin with a header"),
        ("Loans of 2020\n" + CLEAN, "must begin with a header"),
        ("a,b\n", "no rows"),
        ("a,a\n1,2\n", "more than once"),
        ("a,b\n1,2\n1,2,3\n", "line 3"),
        ("a,b,c\n1,2,3\n1,2\n", "line 3"),
        ("a,b\n1,2\na,b\n3,4\n", "repeats the header"),
        ('a,b\n"1,234",1\n"12,345",2\n', "'a' looks like numbers, but row 0 has '1,234'.*--categorical a"),
        ("a,b\n" + "1,2\n" * 20 + "oops,2\n", "row 20 has 'oops'"),
        ("k,a,b\nx,1,2\ny,2,3\nz,2,3\nTotal,5,8\n", "totals of a, b"),
        ("a,b\né,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_ambiguous_file_gets_a_message(tmp_path, text, message):
    with pytest.raises(xt.InputError, match=message):
        read(tmp_path, text)


def test_the_flag_that_a_message_names_settles_it(tmp_path):
    frame = read(tmp_path, "rooms,b\n" + "1,2\n" * 20 + "4 or more,2\n", categorical=["rooms"])
    assert frame["rooms"].unique().tolist() == ["1", "4 or more"]
