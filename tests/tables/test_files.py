import datetime
import decimal
import zipfile

import numpy as np
import pandas as pd
import pytest

import xai_torch as xt
from xai_torch.data.features import Feature
from xai_torch.io.tables import Reading
from xai_torch.io.tables.columns import KnownTypes, TypedTable
from xai_torch.io.tables.reader import open_table

CLEAN = """size,count,plan,paid,since
1.5,3,None,True,2024-01-31
,4,gold,False,2024-02-01
0.25,1500,"a, b",True,
"""
EXPECTED = pd.DataFrame(
    {
        "size": [1.5, None, 0.25],
        "count": [3, 4, 1500],
        "plan": ["None", "gold", "a, b"],
        "paid": [True, False, True],
        "since": pd.to_datetime(["2024-01-31", "2024-02-01", None]),
    }
)
BOTH = {"b": ["1.000,5"] * 3, "c": ["1,000.5"] * 3}
LINES = CLEAN.splitlines(keepends=True)


def typed(path, reading=None, label="", categorical=()):
    file = open_table(path, reading or Reading(), label)
    return TypedTable(file, file.read(), categorical)


@pytest.fixture
def read(tmp_path):
    def read(text, label="paid", categorical=(), **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        table = typed(path, Reading(**options), label, categorical)
        table.require_typed(table.frame)
        read.notes = table.notes_on(table.frame)
        return table.frame

    return read


def column(cells, separator=","):
    return f"a{separator}paid\n" + "".join(f'"{cell}"{separator}x\n' for cell in cells)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r") + "\x1a",
        "size;count;plan;paid;since\n1,5;3;None;TRUE;31.01.2024\n?;4;gold;FALSE;01.02.2024\n"
        "0,25;1.500;a, b;TRUE;\n",
        "size\tcount\tplan\tpaid\tsince\n1.5\t3\tNone\ttrue\t1/31/24\nNA\t4\tgold\tfalse\t2/1/24\n"
        "0.25\t1 500\ta, b\ttrue\tNA",
        "sep=|\nsize|count|plan|paid|since\n1.5|3|None|True|31 Jan 2024\n-|4|gold|False|1-Feb-24\n"
        ".25|1.5e3|a, b|True|-\n",
        "\n,,,,,,\n,size , count,plan,paid,since,\n, 1.5 ,3, None,True,2024/01/31,\n,,,,,,\n"
        ',#DIV/0!,4,gold ,False,2024/02/01,\n,0.25,1500, "a, b",True,,\n\n',
        "Loans of 2020\n" + CLEAN,
        "Loans, by plan; all years,,,,\nLabel,paid,,,\n,,,,\n"
        + CLEAN
        + "\nSource: our books,,,,\n",
        "# exported 2024-01-01\n" + CLEAN + "(3 rows)\n",
        "".join([*LINES[:2], LINES[0], *LINES[2:]]),
        "".join([LINES[0], "m²,pieces,,,\n", *LINES[1:]]),
        "size count plan paid since\n1.5  3\tNone True 2024-01-31\n  ?  4\tgold False 2024-02-01 \n"
        '0.25 1500\t"a, b" True NA\n',
        "# size count plan paid since\n1,5 3 None True 31.01.2024\nNA 4 gold False 01.02.2024\n"
        '0,25 1500 "a, b" True NA\n',
        "Loans\n"
        "size  count  plan   paid       since\n"
        " 1.5      3  None   True  2024-01-31\n"
        "          4  gold  False  2024-02-01\n"
        "\n"
        "0.25   1500  a, b   True\n",
        "".join(f"{line.rstrip()},{line.split(',')[1]}\n" for line in LINES),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, text):
    pd.testing.assert_frame_equal(read(text), EXPECTED)


def test_spaces_inside_cells_are_no_separator(read):
    for separator in ("\t", ",", ", ", ";"):
        lines = [("full name", "paid"), ("Ann Lee", "1"), ("Bo Diaz", "0")]
        text = "".join(separator.join(line) + "\n" for line in lines)
        assert read(text)["full name"].tolist() == ["Ann Lee", "Bo Diaz"]
    table = pd.DataFrame({"home town": ["New York", "Rome", "Oslo", "La Paz"], "paid": range(4)})
    pd.testing.assert_frame_equal(read(table.to_string(index=False)), table)
    # The spaces within these cells lie one above the other.
    text = "home town  paid\n New York     1\n     Rome     0\n"
    assert read(text)["home town"].tolist() == ["New York", "Rome"]


def test_without_a_header_a_tab_among_spaces_is_one_of_them(read):
    frame = read('18.0   8   307.0\t"a b"\n15.0   8   350.0\t"c"\n', header=False)
    assert frame.to_numpy().tolist() == [[18, 8, 307, "a b"], [15, 8, 350, "c"]]


def test_what_is_left_out_is_noted(read):
    read("Loans of 2020\n" + CLEAN + "Source: our books\n")
    assert read.notes == [
        "1 line left out above the table, which starts in line 2.",
        "1 line left out below the table, from line 6 on.",
    ]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "12", "1,234"], [1234.5, 12, 1234]),
        (["1.234,5", "1.234"], [1234.5, 1234]),
        (["1,234,567", "1,000"], [1234567, 1000]),
        (["0,125", "1,234"], [0.125, 1.234]),
        (["1.234", "2.000"], [1.234, 2]),
        (["12,34,567", "1'000", "2\u202f000"], [1234567, 1000, 2000]),
        (["$1.50", "-$2", "($3.25)", "$-4"], [1.5, -2, -3.25, -4]),
        (["1,5 €", "2- ", "−3 €"], [1.5, -2, -3]),
        (["12%", "0.7 %"], [0.12, 0.007]),
        (["+1", "1E-3", "\uff17", "'8", "007"], [1, 0.001, 7, 8, 7]),
        (["0.1", "0.30000000000000004"], [0.1, 0.30000000000000004]),
        ([*map(str, range(11)), "None", "n.a.", "."], [*range(11), np.nan, np.nan, np.nan]),
    ],
)
def test_spellings_of_numbers(read, cells, values):
    np.testing.assert_array_equal(read(column(cells))["a"], values)


@pytest.mark.parametrize(
    "cells",
    [
        ["None", "1", "2"],
        ["1_000", "2_000"],
        ["1.2.10", "1.3.11"],
        ["10-20", "20-30"],
        ["< 0 DM", "0 to 200 DM"],
        ["-", "a"],
        ["MS", "Ms"],
        ["May", "June"],
        ["2010-11", "2011-12"],
        ["EU", "NA", "AS"],
        ["12345678901234567890", "12345678901234567891"],
        ["0"] * 20 + ["1", "2", "3+"],
    ],
)
def test_text_that_only_resembles_numbers_or_dates_stays_text(read, cells):
    assert read(column(cells))["a"].tolist() == cells


@pytest.mark.parametrize(
    ("cells", "times"),
    [
        (["13/01/2024", "01/02/2024"], ["2024-01-13", "2024-02-01"]),
        (["01/13/99 1:05 PM", "01/02/24 12:00 AM"], ["1999-01-13 13:05", "2024-01-02 00:00"]),
        (["1/31/45", "2/1/70", "3 Feb 99"], ["1945-01-31", "1970-02-01", "1999-02-03"]),
        (["31-Jan-55", "1-Feb-80", "2-Feb-04"], ["1955-01-31", "1980-02-01", "2004-02-02"]),
        (["20141013T000000", "20150225T123000"], ["2014-10-13", "2015-02-25 12:30"]),
        (["2020-01", "2020-12"], ["2020-01-01", "2020-12-01"]),
        (["January 5, 2024", "Tue, 6 Feb 2024"], ["2024-01-05", "2024-02-06"]),
        (
            ["2024-01-01T10:00:00+02:00", "2024-07-01T10:00:00Z"],
            ["2024-01-01 08:00Z", "2024-07-01 10:00Z"],
        ),
    ],
)
def test_spellings_of_dates(read, cells, times):
    assert read(column(cells))["a"].tolist() == list(map(pd.Timestamp, times))


def test_times_in_one_zone_keep_their_hour(read):
    assert read(column(["2024-01-01 10:00+02:00", "2024-01-02 23:00+02:00"]))[
        "a"
    ].dt.hour.tolist() == [10, 23]


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        (["2024-01-01 10:00+01:00", "2024-07-01 10:00+02:00"], "read in UTC"),
        (["1/31/55", "1/31/99"], "from 1955 to 1999"),
        (["12%", "5%"], "12% is 0.12"),
        (["EU", "NA", "AS"], "--missing NA"),
        ([*range(20, 45), *["45+"] * 8] * 2, "has text in line 27, so it is read as a category"),
    ],
)
def test_a_reading_that_could_be_otherwise_is_noted(read, cells, note):
    read(column(cells))
    assert note in read.notes[0]


@pytest.mark.parametrize(
    ("separator", "cells", "other", "decimal", "expected"),
    [
        (",", ["1,234", "2,500", "7"], ["0.5", "1.25", "2.5"], None, None),
        (",", ["1,234", "2,500", "7"], ["0.5", "1,250.5", "2.5"], None, [1234, 2500, 7]),
        (";", ["1,234", "2,500", "7"], ["0.5", "1.25", "2.5"], None, None),
        (";", ["1,234", "2,500", "7"], ["0,5", "1,25", "2,5"], None, [1.234, 2.5, 7]),
        ("\t", ["1.234", "2.500", "7"], ["0,5", "1,25", "2,5"], None, [1234, 2500, 7]),
        (",", ["1,234", "0,125", "7"], ["1", "2", "3"], None, [1.234, 0.125, 7]),
        (";", ["1.234", "2.5", "7.25"] * 2, ["1,234", "2", "3"] * 2, ",", [1.234, 2.5, 7.25] * 2),
        # A file that shows both separators settles nothing, however few cells show one of them.
        (",", ["1,234", "2,500", "7"], {"b": ["2,4", "3", "1"], "c": ["1,000.5"] * 3}, None, None),
        (";", ["1.234", "2.500", "7"], {"b": ["2,4", "3", "1"], "c": ["0.5"] * 3}, None, None),
        ("|", ["1,234", "9,75", "7"], BOTH, None, [1.234, 9.75, 7]),
        # One slip of the hand makes no thousands of the other cells.
        (",", ["7.925", "7,5", "71.283"], ["1", "2", "3"], None, None),
        (",", ["7.925", "7,5", "71.283"], ["1", "2", "3"], ",", [7925, 7.5, 71283]),
        (",", [*["1,234"] * 99, "1,23"], ["1"] * 100, None, None),
    ],
)
def test_explain_and_batch_settle_a_decimal_separator_alike(
    read, tmp_path, separator, cells, other, decimal, expected
):
    columns = {"a": cells, **(other if isinstance(other, dict) else {"b": other})}
    text = pd.DataFrame(columns).assign(paid="x").to_csv(sep=separator, index=False)

    def whole():
        return read(text, decimal=decimal, footer=0)["a"]

    def by_chunk():
        file = open_table(tmp_path / "table.csv", Reading(decimal=decimal), "paid")
        chunk = file.chunk(file.names, next(file.blocks(file.names, 100)))
        features = list(map(Feature, columns))
        types = KnownTypes(file, features, chunk.columns, chunk.lines)
        values, wrong = types.typed(features[0], chunk.columns["a"])
        if wrong:
            raise xt.InputError("A row is reported.")
        return values

    for values in (whole, by_chunk):
        if expected is None:
            with pytest.raises(xt.InputError, match=r"--decimal|reported"):
                values()
        else:
            assert values().tolist() == expected


@pytest.mark.parametrize(
    ("cell", "other", "decimal", "note"),
    [
        ("1,234", "1,000.5", None, "1,234 as 1234"),
        ("1,234", "0,5", None, "1,234 as 1.234"),
        ("1.234", "0,5", None, "1.234 as 1234"),
        ("1,234", "1,000.5", ",", "1,234 as 1.234"),
        ("1,234", "0,5", ",", None),
        ("1.234", "0.5", None, None),
    ],
)
def test_a_separator_that_other_columns_lend_or_contradict_is_noted(
    read, cell, other, decimal, note
):
    read("a\tb\tpaid\n" + f"{cell}\t{other}\tx\n" * 3, decimal=decimal)
    assert [note in one for one in read.notes] == ([True] if note else [])


def test_a_cell_may_span_lines(read):
    assert read('a,b,paid\n"one, two\nthree",1,x\nfour,2,y\n')["a"].tolist() == [
        "one, two\nthree",
        "four",
    ]


def test_a_spoilt_row_number_is_an_identifier_but_a_spoilt_measurement_is_refused(read):
    serials = [*map(str, range(100)), "C100"]
    assert read(column(serials))["a"].tolist() == serials
    for cells in ([*range(0, 1000, 10), "C100"], [*range(100), 7, "C100"]):
        with pytest.raises(xt.InputError, match="'C100' in line"):
            read(column(cells))


def test_times_of_day_are_durations(read):
    assert read(column(["9:30", "23:00:05"]))["a"].dt.total_seconds().tolist() == [34200, 82805]


def test_a_level_typed_in_another_way_is_the_same_level(read):
    assert read(column(["very good", "very good", "Very\xa0good.", "bad"]))["a"].nunique() == 2
    assert "as 'very good'" in read.notes[0]


STRAY_QUOTES = 'a\tb\tpaid\n"big\t1\tx\nmid\t2\ty\n12"\t3\tx\nend\t4\ty\n'
TOTALS = "k,a,paid\nx,1,2\ny,2,3\nz,2,3\n{},5,8\n"


@pytest.mark.parametrize(
    ("text", "message", "options", "first"),
    [
        (
            column(["1,234", "12,345"]),
            r"'1,234' in line 2.*--decimal",
            {"decimal": "."},
            [1234, 12345],
        ),
        (column(["1,234", "12,345"]), "--decimal", {"decimal": ","}, [1.234, 12.345]),
        (column(["1.234", "5"], ";"), r"'1.234' in line 2.*--decimal", {"decimal": ","}, [1234, 5]),
        (
            column(["01/02/2024"]),
            "line 2.*--day-first",
            {"day_first": True},
            [pd.Timestamp("2024-02-01")],
        ),
        (
            column([*range(0, 200, 10), "oops"]),
            "'oops' in line 22.*--missing",
            {"missing": ["oops"]},
            [*range(0, 200, 10), None],
        ),
        (
            column([*range(0, 200, 10), "oops"]),
            "--categorical",
            {"categorical": ["a"]},
            [*map(str, range(0, 200, 10)), "oops"],
        ),
        ("1,2.5,x\n3,4.5,x\n", "no header.*--header false", {"header": False}, [1, 3]),
        ("0,1,2\n3,4,5\n", "--header true", {"header": True}, [3]),
        (TOTALS.format("Total"), "Line 5.*totals.*--footer", {"footer": 1}, list("xyz")),
        (TOTALS.format("all"), "Line 5.*sums a, paid", {"footer": 0}, [*"xyz", "all"]),
        (
            "a,paid,c\n1,2,3\n4,5\n6,7,8\n",
            "2 cells in line 3.*--ragged",
            {"ragged": True},
            [1, 4, 6],
        ),
        ("a,paid\né,1\n".encode("utf-16"), "not UTF-8.*--encoding", {"encoding": "utf-16"}, ["é"]),
        ("a,paid\né,1\n".encode("cp1252"), "not UTF-8.*--encoding", {"encoding": "cp1252"}, ["é"]),
        (
            STRAY_QUOTES,
            "line 2 .* to line 4.*--quotes",
            {"quotes": False},
            ['"big', "mid", '12"', "end"],
        ),
        (
            STRAY_QUOTES.replace('12"', "12"),
            "to line 5.*--quotes",
            {"quotes": False},
            ['"big', "mid", "12", "end"],
        ),
        ("a:paid\n1:2\n", "--separator", {"separator": ":"}, [1]),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(read, text, message, options, first):
    with pytest.raises(xt.InputError, match=message):
        read(text)
    assert [
        None if pd.isna(value) else value for value in read(text, **options).iloc[:, 0]
    ] == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b\n1,2\n".encode("utf-16-le").decode(), "not plain text.*--encoding"),
        ("a,a\n1,1\n1,2\n", "more than once .* line 3"),
        ("a b paid\n1 2 3\n10 20 30\n4 5\n100 2 3\n1 200 3\n7 8 9\n", "2 cells in line 4"),
        ("a,paid\n1,2\n1,2,3\n", "3 cells in line 3"),
        ("a,paid\n1,5,x\n2,6,y\n", "row names"),
        (column(["$1", "€2"]), "mixes the units"),
        (column(["13/01/2024", "01/13/2024"]), "no date like its others"),
        (column(["2024-02-30", "2024-02-01"]), "'2024-02-30' in line 2"),
        (",".join(f"c{j}" for j in range(20_001)), "limit is 20,000"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_broken_file_gets_a_message(read, text, message):
    with pytest.raises(xt.InputError, match=message):
        read(text)


def test_a_workbook_with_a_title_and_other_sheets(tmp_path):
    path, expected = tmp_path / "book.xlsx", EXPECTED.assign(rate=[1.234, 2.345, 3.0])
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Read me": ["text"]}).to_excel(book, sheet_name="About")
        expected.assign(size=["1,5", None, "0,25"]).to_excel(
            book, sheet_name="Data", startrow=3, startcol=1, index=False
        )
        book.sheets["Data"]["A1"] = "Loans"
    for reading, label in ((Reading(), "PAID"), (Reading(sheet="data"), "")):
        pd.testing.assert_frame_equal(typed(path, reading, label).frame, expected)
    with pytest.raises(xt.InputError, match=r"--sheet\. Sheets: About, Data"):
        open_table(path, Reading(), "other")


def test_an_open_document_workbook_with_merged_cells(tmp_path):
    def cell(text, more=""):
        return f'<table:table-cell office:value-type="string" office:string-value="{text}" {more}/>'

    def sheet(name, *lines):
        margin = '<table:table-cell table:number-columns-repeated="2"/>'
        empty = f'<table:table-row table:number-rows-repeated="3">{margin}</table:table-row>'
        rows = "".join(f"<table:table-row>{margin}{line}</table:table-row>" for line in lines)
        return f'<table:table table:name="{name}">{empty}{rows}</table:table>'

    tall, covered = 'table:number-rows-spanned="2"', "<table:covered-table-cell/>"
    about = sheet("About", cell("a", tall), covered, cell("b", tall), covered)
    loans = sheet(
        "Loans",
        cell("size") + cell("town") + cell("y"),
        cell("3") + cell("Oslo", tall) + cell("u"),
        cell("5") + covered + cell("v", tall),
        "<table:table-cell/>" + cell("Bergen") + covered,
    )
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table")
    )
    with zipfile.ZipFile(tmp_path / "book.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f"<office:body {spaces}>{about}{loans}</office:body>")
    expected = {"size": [3, 5, None], "town": ["Oslo", "Oslo", "Bergen"], "y": ["u", "v", "v"]}
    found = typed(tmp_path / "book.ods", Reading(), "y").frame
    pd.testing.assert_frame_equal(found, pd.DataFrame(expected))


def test_a_cell_that_is_merged_down_a_column_fills_its_rows(tmp_path):
    frame = pd.DataFrame({"town": list("aabbb"), "shop": list("vwxyz"), "paid": [1, 0, 1, 1, 0]})
    frame.set_index(["town", "shop"]).to_excel(
        tmp_path / "book.xlsx", merge_cells=True, startrow=2, startcol=1
    )
    pd.testing.assert_frame_equal(typed(tmp_path / "book.xlsx").frame, frame)


def test_parquet_gives_what_the_text_file_does(tmp_path):
    stored = EXPECTED.astype({"count": "Int64", "plan": "category", "paid": "boolean"}).assign(
        size=[decimal.Decimal("1.5"), None, decimal.Decimal("0.25")],
        since=[datetime.date(2024, 1, 31), datetime.date(2024, 2, 1), None],
    )
    stored.set_axis([7, 3, 9]).to_parquet(tmp_path / "table.parquet")
    pd.testing.assert_frame_equal(typed(tmp_path / "table.parquet").frame, EXPECTED)


@pytest.mark.parametrize("name", ["table.xlsx", "table.parquet"])
def test_a_file_that_is_not_what_its_name_says(tmp_path, name):
    with pytest.raises(xt.InputError, match="No such file"):
        open_table(tmp_path / name, Reading())
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(xt.InputError, match="that can be read"):
        open_table(tmp_path / name, Reading())


@pytest.mark.parametrize(
    "name", ["abalone", "adult", "bike_sharing_hourly", "german_credit", "titanic"]
)
def test_public_tables_read_as_in_pandas_however_they_are_saved(public_data, read, name):
    dates = ["dteday"] if name.startswith("bike") else None
    expected = pd.read_csv(public_data / f"{name}.csv", parse_dates=dates)[:1500]
    for title, options in (
        ("", {}),
        (
            "\ufeffA title\r\n\r\n",
            {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "lineterminator": "\r\n"},
        ),
        ("", {"sep": "\t", "na_rep": "?", "date_format": "%m/%d/%y", "quoting": 1}),
    ):
        frame = read(title + expected.to_csv(index=False, **options), expected.columns[-1])
        pd.testing.assert_frame_equal(frame, expected, check_exact=True)
