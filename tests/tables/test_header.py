"""The one header finder."""

import pytest

from oxteam.tables import Row
from oxteam.tables.header import columns_named, find_header

LINES = ["Class,", "site,north,2024,May", "Hit ID,X,Label,", "1,2,3,4", "hit_id,x,label,"]
ROWS = [Row(number, tuple(line.split(","))) for number, line in enumerate(LINES, 1)]


@pytest.mark.parametrize(
    ("wanted", "first_data_row", "header"),
    [
        ([], None, 1),
        ([["hit_id"], ["x"], ["class"]], None, 2),
        ([["class", "label"]], 3, 2),
        ([["class"]], 3, 0),
        ([["absent"]], 3, 2),
    ],
    ids=["the first full row", "most names", "nearest above the data", "further up", "no name matches"],
)
def test_which_row_is_the_header(wanted, first_data_row, header):
    assert find_header(ROWS, wanted, first_data_row) == header


def test_columns_come_in_the_order_of_their_names_however_spelt():
    assert columns_named(ROWS[2], ["label", "absent", "hit_id"]) == [2, 0]
