"""Columns are read as their owner would read them, or the cause is named."""

import numpy as np
import pandas as pd
import pytest

from oxteam import UserError
from oxteam.tables.reading import Reading, TableReader
from oxteam.tables.table import from_memory, read_table

NAN = np.nan
MEASURED = [f"{value}.5" for value in range(30)]


def read(tmp_path, cells, beside="x", separator=",", name="a", **choices):
    (path := tmp_path / "table").write_text(
        "".join(f'"{cell}"{separator}"{other}"\n' for cell, other in [(name, "b"), *((cell, beside) for cell in cells)])
    )
    table = read_table(path)
    return TableReader(table).read(table.columns[name.lower()], **choices)


def days(*moments):
    return [(pd.Timestamp(moment, tz="UTC") - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1) for moment in moments]


@pytest.mark.parametrize(
    ("cells", "choices", "numbers"),
    [
        (["46.077", "950", "1.200"], {"separator": ";", "beside": "2,5"}, [46077, 950, 1200]),
        (["46.077", "1.200"], {"separator": "\t", "beside": "2,5"}, [46077, 1200]),
        (["46.077", "1.200"], {"separator": ";", "beside": "2.5"}, [46.077, 1.2]),
        (["46.077", "1.200"], {"separator": ";", "like": Reading("numbers", ",")}, [46077, 1200]),
        (["46.077", "0.200"], {"separator": ";", "beside": "2,5"}, [46.077, 0.2]),
        (["46.077", "1.200"], {}, [46.077, 1.2]),
        (["1,234", "5"], {"separator": ";", "beside": "2,5"}, [1.234, 5]),
        (["None", "1.5", "n.d.", "Unknown", "--"], {}, [NAN, 1.5, NAN, NAN, NAN]),
        (["<17", "20", ">= 90", "90+"], {}, [17, 20, 90, 90]),
        (["72 kg", "80.5 kg", ""], {}, [72, 80.5, NAN]),
        (["07", "12"], {}, [7, 12]),
        (["2024-03-31", "2024-03-31T12:00:00+02:00", "NaT"], {}, [*days("2024-03-31", "2024-03-31 10:00"), NAN]),
        (["31/03/2024", "01/02/2024 13:30"], {}, days("2024-03-31", "2024-02-01 13:30")),
        (["3/31/2024", "1/2/24 1:30 PM"], {}, days("2024-03-31", "2024-01-02 13:30")),
        (
            ["01.02.2024", "3 Mar 1999", "March 4, 2001", "05-Jan-85"],
            {},
            days("2024-02-01", "1999-03-03", "2001-03-04", "1985-01-05"),
        ),
        (["01/02/2024"], {"beside": "12/25/2020"}, days("2024-01-02")),
        (["01/02/2024"], {"like": Reading("dates", day_first=True)}, days("2024-02-01")),
    ],
)
def test_numbers_and_dates_in_any_dress(tmp_path, cells, choices, numbers):
    np.testing.assert_allclose(read(tmp_path, cells, **choices).numbers, numbers, rtol=1e-12)


@pytest.mark.parametrize(
    ("cells", "choices", "categories"),
    [
        (["01067", "80331"], {}, None),
        (["10115", "80331"], {"name": "PLZ"}, None),
        (["1", "2", "3", "more"] * 5, {}, None),
        (["<50", ">=50"], {}, None),
        (["none", "mild", "severe"], {}, None),
        (["NA", "EU", "APAC"], {}, None),
        (["-", "+", "++"], {}, None),
        (["Na", "K"], {}, None),
        (["NA", "YES", "NO"], {}, ["", "YES", "NO"]),
        (["NA", "Oslo", "-"], {}, ["", "Oslo", ""]),
        (["1", "2"], {"like": Reading("categories")}, None),
    ],
)
def test_codes_and_words_are_categories(tmp_path, cells, choices, categories):
    codes, values = (column := read(tmp_path, cells, **choices)).categories()
    assert column.numbers is None and [values[code] for code in codes] == (categories or cells)


@pytest.mark.parametrize(
    ("cells", "choices", "message"),
    [
        (["46.077", "1.200"], {"separator": ";"}, "line 2: a is '46.077', where the mark may part"),
        (["1.5", "2", "oops", "4"], {}, "line 4: a is 'oops', among numbers"),
        ([*MEASURED, *["refused"] * 40], {}, "line 32: a is 'refused', among numbers"),
        (["01/02/2024", "03/04/2024"], {}, "the day or the month may come first"),
        (["13/02/2024", "02/13/2024"], {}, "other dates have the other order"),
        (["2024-01-01", "2024-01-02", "2024-02-31"], {}, "line 4: a is '2024-02-31', among dates"),
        (["low", "high"], {"like": Reading("numbers")}, "line 2: a is 'low', among numbers"),
        (["45000", "45001"], {"like": Reading("dates")}, "trained on dates"),
    ],
)
def test_what_cannot_be_read_is_located(tmp_path, cells, choices, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, cells, **choices)


def test_typed_times_free_text_and_names():
    frame = pd.DataFrame(
        {
            "at": pd.date_range("2024-01-01", periods=12, freq="6h", tz="UTC"),
            "who": [f"Ann {one}" for one in "abcdefghijkl"],
        }
    )
    table = from_memory(frame.assign(notes=[f"pain in the {one}" for one in "abcdefghijkl"]))
    at, who, notes = map(TableReader(table).read, table.columns.values())
    np.testing.assert_allclose(at.numbers, days("2024-01-01")[0] + np.arange(12) / 4)
    assert (who.reading.kind, notes.reading.kind) == ("unique", "words")


@pytest.mark.parametrize(
    "text",
    [
        "```csv\nid,a,b\np1,1,2\np2,3,4\n```\n",
        "Here it is:\r\n```\r\nid,a,b\r\np1,1,2\r\np2,3,4\r\n```\r\nHope that helps\r\n",
        "| id | a | b |\n|----|--:|---|\n| p1 | 1 | 2 |\n| p2 | 3 | 4 |\n",
        "id,a,b\np1,1,2\ndraft\np2,3,4\nEND",
        "id,a,b\np1,1,2\np2,3,4\nSource: the registry,,\n",
    ],
)
def test_markdown_and_stray_words_change_nothing(tmp_path, text):
    (tmp_path / "table").write_bytes(text.encode())
    columns = read_table(tmp_path / "table").columns
    assert {name: one.texts() for name, one in columns.items()} == {
        "id": ["p1", "p2"],
        "a": ["1", "3"],
        "b": ["2", "4"],
    }
