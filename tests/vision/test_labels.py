"""Label tables, as people and programs save them."""

import csv
import io
import zipfile

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oxteam import UserError
from oxteam.tables import csv_text, read_sheets
from oxteam.vision.data.folders import ImageFinder, list_images
from oxteam.vision.data.labels import from_table
from oxteam.vision.data.sources import Sources
from oxteam.vision.data.splits import read_splits

CLEAN = "Filename,Label\ngrass00.jpg,0\nsoil00.jpg,10\nsoil01.jpg,10\nwater00.jpg,2\n"
EXPECTED = {"grass00.jpg": "0", "soil00.jpg": "10", "soil01.jpg": "10", "water00.jpg": "2"}
SPECIES = {"0": "Açaí, young", "10": "Chinee apple", "2": "Lantana"}


def read(table, folder):
    found = from_table(table, ImageFinder(folder, list_images(folder)))
    assert not found.faults
    return {path.name: label for path, label in found.labels.items()}, found.names


def workbook(sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


@st.composite
def resavings(draw):
    """One table's bytes with many changes at once, and whether it kept its column of names."""

    def one_of(*choices):
        return draw(st.sampled_from(choices))

    file_of = one_of(
        str,
        str.upper,
        lambda name: name.removesuffix(".jpg"),
        lambda name: f"./{name[:-6]}/{name}",
        lambda name: f"C:\\My field\\{name[:-6]}\\{name}",
    )
    label_of = one_of(str, int, float, "{:0>2}".format, lambda label: label.replace("1", "\u00a01"))
    columns = [
        [one_of("Filename", "image_id", "Photo", "Datei"), *map(file_of, EXPECTED)],
        [one_of("Label", "CLASS", "class_id", "target"), *map(label_of, EXPECTED.values())],
    ]
    if with_names := draw(st.booleans()):
        columns.append([one_of("Species", "class name"), *(SPECIES[label] for label in EXPECTED.values())])
    columns += one_of([], [["Notes", "", 'say "wet"; or dry', "two\nlines", ""]], [["", 0, 1, 2, 3]])
    header, *rows = map(list, zip(*draw(st.permutations(columns)), strict=True))
    above = one_of([], [["Relevé 2024"], []], [["Site:", "north, upper"]], [[], []])
    below = one_of([], [[], [""] * len(header)], [["Total", 4]], [header], [rows[0]])
    rows = [*above, header, *draw(st.permutations(rows + one_of([], [[]]))), *below]
    pad = one_of("", " ")
    rows = [[f"{pad}{cell}{pad}" if isinstance(cell, str) else cell for cell in row] for row in rows]

    if (separator := one_of(",", ";", "\t", "|", "xlsx")) == "xlsx":
        return workbook({"Read me": [["Taken in May"]], "Labels": [[None, *row] for row in rows]}), with_names
    text, quoting = io.StringIO(), one_of(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(rows)
    text = text.getvalue().replace("\r\n", one_of("\r\n", "\n", "\r"))
    return text.encode(one_of("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")), with_names


@pytest.mark.parametrize("examples", [80, pytest.param(400, marks=pytest.mark.slow)])
def test_a_table_in_any_format_gives_the_same_labels(photos, tmp_path, examples):
    @settings(max_examples=examples)
    @given(resavings())
    def check(resaving):
        (table := tmp_path / "labels").write_bytes(resaving[0])
        assert read(table, photos) == (EXPECTED, SPECIES if resaving[1] else {})

    check()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.partition("\n")[2],
        CLEAN.replace("Filename,Label", "photo,weed"),
        CLEAN.replace(",", " "),
        CLEAN.replace(",10\nw", ",\uff11\uff10\nw"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "# from the field\n" + CLEAN + "# the end\n",
        "".join([",photo,weed\n", *(f"{at},{name},{label}\n" for at, (name, label) in enumerate(EXPECTED.items()))]),
    ],
    ids=["no header", "unknown titles", "spaces", "full-width digits", "Excel's hint", "comments", "an index"],
)
def test_plainer_tables(photos, tmp_path, text):
    (tmp_path / "t.csv").write_text(text, "utf-8")
    assert read(tmp_path / "t.csv", photos)[0] == EXPECTED


@pytest.mark.parametrize("title", [[], [["May survey"]]])
def test_files_named_by_numbers_that_a_spreadsheet_has_shortened(tmp_path, title):
    for number in range(4):
        (tmp_path / f"{number:04}.jpg").touch()
    (tmp_path / "t.xlsx").write_bytes(workbook({"a": [*title, ["label", "id"], [1, 0], [1, 1], [0, 2], [0, 3]]}))
    assert read(tmp_path / "t.xlsx", tmp_path)[0] == {
        "0000.jpg": "1",
        "0001.jpg": "1",
        "0002.jpg": "0",
        "0003.jpg": "0",
    }


def test_numbers_sort_as_numbers_and_species_name_them(photos, tmp_path):
    (tmp_path / "t.csv").write_text("Filename,Label,Species\nsoil00.jpg,10,Açaí\ngrass00.jpg,2,Lantana\n", "utf-8")
    (tmp_path / "v.csv").write_text("Filename,Label\nsoil01.jpg,10\ngrass01.jpg,lantana\n")
    splits = read_splits(Sources(photos, tmp_path / "t.csv", tmp_path / "v.csv"), 0)
    assert (splits.classes.labels, splits.classes.names) == (["2", "10"], ["Lantana", "Açaí"])
    assert splits.train.targets == splits.val.targets == [1, 0]


@pytest.mark.slow
def test_deepweeds_own_table(weeds):
    splits = read_splits(Sources(weeds / "images", weeds / "labels" / "labels.csv"), 0, skip_bad=True)
    assert len(splits.train) + len(splits.val) == 2200 and len(splits.skipped) == 17_509 - 2200
    assert [splits.classes.names[at].casefold() for at in (0, 1, 8)] == ["chinee apple", "lantana", "negative"]


@pytest.mark.parametrize(
    "table, message",
    [
        (CLEAN + "gone.jpg,2\n", r"rows with no image \(1\):\s+gone.jpg: not in .*line 6"),
        (CLEAN.replace("grass00.jpg", "gone"), r"gone: not in .*line 2"),
        (CLEAN + "water/soil02.jpg,2\n", "water/soil02.jpg: not in"),
        (CLEAN + "soil02.jpg,\n", "soil02.jpg: has no label .*line 6"),
        (CLEAN + "soil02.jpg,#N/A\n", "soil02.jpg: has no label"),
        (CLEAN + "soil02.jpg,about 2\n", "'about 2', where the other labels are numbers"),
        ("file,label\nsoil00.jpg,Weed\nsoil01.jpg,weed\n", r"only one class \(Weed\)"),
        (CLEAN + "soil00.jpg,2\n", "labelled 2, and further up 10"),
        (
            "file,label,species\ngrass00,1,Lantana\nwater00,0,Lantana\n" + "soil00,0,Siam weed\n" * 9,
            "water00: labelled 0, but named Lantana",
        ),
        ("file,site,day\nsoil00.jpg,a,b\n", "which column .* site, day"),
        ("file,label,Label\nsoil00.jpg,a,b\n", "several columns named label"),
        ("file\nsoil00.jpg\n", "no labels"),
        ("", "No column"),
        (workbook({"May": [["soil00.jpg", 1]], "June": [["soil01.jpg", 2]]}), "Several sheets .* May, June"),
        (workbook({})[:-99], "not a whole xlsx workbook"),
        (b"\xd0\xcf\x11\xe0" + bytes(99), "old Excel file"),
        (bytes(range(256)), "not text"),
        ("file,label\nsoil00.jpg,Ѓ\n".encode("cp1251"), "--encoding, or save it as CSV UTF-8"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_faults_in_a_table_are_named(photos, tmp_path, table, message):
    (tmp_path / "t.csv").write_bytes(table.encode() if isinstance(table, str) else table)
    with pytest.raises(UserError, match=message):
        read_splits(Sources(photos, tmp_path / "t.csv"), 0)


def test_tables_past_the_limit_are_refused_unread(tmp_path):
    with (tmp_path / "vast.csv").open("wb") as file:
        file.truncate(10**10)
    with zipfile.ZipFile(tmp_path / "vast.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(257_000_000))
    for name in ("vast.csv", "vast.xlsx"):
        with pytest.raises(UserError, match="over 256 MB, the limit"):
            read_sheets(tmp_path / name)


def test_csv_keeps_formulas_as_text():
    assert csv_text([["=1+1", "-1", "a,b", "@x"]]) == "'=1+1,-1,\"a,b\",'@x\n"
