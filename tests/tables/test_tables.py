"""Tables by column: the same values whatever the file's format, or a message that says where the fault is."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from oxteam import UserError
from oxteam.tables.table import read_table

CLEAN = "id,Income,town\n007,1234.5,Tromsø\n7,,Oslo\n8,-0.25,?\n"
FORMATS = {
    "clean": CLEAN.encode(),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": "id;INCOME;town\n007;1.234,5;Tromsø\n7;NA;Oslo\n8;-0,25;\n".encode("utf-8-sig"),
    "spaces and quotes": 'id, income , town\n007, "$1,234.50", "Tromsø"\n7, ?, Oslo\n8, -0.25, n/a\n'.encode(),
    "title and empty rows": "Customers,,\n\nid,income,town\n007,1234.5,Tromsø\n,,\n7,,Oslo\n8,-0.25,\n,,\n".encode(),
    "short rows": "id,income,town\n007,1234.5,Tromsø\n7,,Oslo\n8,-0.25".encode(),
    "an index": ",id,income,town\n0,007,1234.5,Tromsø\n1,7,,Oslo\n2,8,-0.25,\n".encode(),
}


@pytest.mark.parametrize("file_format", [*FORMATS, "to_parquet", "to_excel"])
def test_a_table_reads_the_same_in_any_format(tmp_path, file_format):
    path = tmp_path / "table.xlsx"
    if file_format in FORMATS:
        path.write_bytes(FORMATS[file_format])
    else:
        frame = pd.DataFrame(
            {"id": ["007", "7", "8"], "income": [1234.5, None, -0.25], "town": ["Tromsø", "Oslo", None]}
        )
        getattr(frame, file_format)(path)
    columns = read_table(path).columns
    assert list(columns) == ["id", "income", "town"]
    assert columns["id"].texts() == ["007", "7", "8"]
    np.testing.assert_array_equal(columns["income"].numbers(), [1234.5, np.nan, -0.25])
    codes, values = columns["town"].categories()
    assert ([values[code] for code in codes], columns["town"].numbers()) == (["Tromsø", "Oslo", ""], None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b\n", "no rows"),
        (b"a,A\n1,2\n", "two columns named 'a'"),
        (b"a,b\n1,2\n1,2\n1,2,3\n", "line 4 has more cells"),
        (b"a,b\n1,2\n\ninf,2\n", "line 4: a is inf"),
        (b"a;b\n1,234;2\n999;2\n", "line 2: a is 1,234, where the mark"),
        (b"a,b\n" + b"".join(b"%d,2\n" % row for row in range(50)) + b"1O,2\n", "line 52: a is '1O', among numbers"),
        (b"PAR1 and no more", "not a whole Parquet file"),
        (b"1 1:2 3:4\n-1 1:2\n1 2:x\n", "'1 2:x' is not"),
        (b"1 1:2 3:4\n-1 1:2\n1 2:nan\n", "'1 2:nan' is not"),
        (b"1 1:2 3:4\n-1 1:2\n1 2 3:4\n", "'1 2 3:4' is not"),
        (b"1 1:2 3:4\n-1 99999999999:2\n", "the limit is 10,000,000"),
    ],
)
def test_a_fault_is_located(tmp_path, content, message):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_table(tmp_path / "table").columns["a"].numbers()


@given(st.integers(0, 10**6), st.booleans())
def test_libsvm_reads_back_what_scikit_learn_wrote(tmp_path_factory, seed, windows):
    path, random = tmp_path_factory.getbasetemp() / "rows", np.random.default_rng(seed)
    x = random.normal(size=(12, 9)) * 10.0 ** random.integers(-9, 9, 9) * (random.random((12, 9)) < 0.2)
    x[5, 8], y = 1, random.integers(-1, 3, 12)
    dump_svmlight_file(sparse.csr_matrix(x), y, str(path), comment="made: here", query_id=np.arange(12))
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n" if windows else b"\n"))
    table = read_table(path)
    np.testing.assert_allclose(table.sparse.toarray(), x)
    np.testing.assert_array_equal(table.columns["label"].numbers(), y)


@pytest.mark.parametrize(("first", "kept"), [("ann", [1, 2]), ("Total", [1, 2, 3])])
def test_a_spreadsheets_total_is_no_row_unless_it_is_a_category(tmp_path, first, kept):
    (path := tmp_path / "table.csv").write_text(f"who,income\n{first},1\nbob,2\nTotal,3\n")
    table = read_table(path)
    assert (table.rows, table.columns["income"].numbers().tolist()) == (len(kept), kept)
