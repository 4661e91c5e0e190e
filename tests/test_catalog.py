"""Folders and label tables."""

from collections import Counter

import pytest
from photos import COLOURS, make_photos

from oxteam import UserError
from oxteam.tables import csv_text
from oxteam.vision.catalog import Sources, read_catalog, reader

CLEAN = "Filename,Label\ngrass00.jpg,0\nsoil00.jpg,10\nsoil01.jpg,10\nwater00.jpg,2\n"
EXPECTED = {"grass00.jpg": "0", "soil00.jpg": "10", "soil01.jpg": "10", "water00.jpg": "2"}
DRESSES = {
    "clean": CLEAN.encode(),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "title and empty rows": ("Relevé, 2024\n,\n\n" + CLEAN + ",\n").encode("cp1252"),
    "spaces and case": CLEAN.upper().replace(",", " , ").encode(),
    "no header": CLEAN.partition("\n")[2].encode(),
    "other names": CLEAN.replace("Filename,Label", "photo,weed").encode(),
    "no extension": CLEAN.replace(".jpg", "").encode(),
    "Windows folders": CLEAN.replace("\ns", "\nC:\\field\\soil\\s").encode(),
    "full-width digits": CLEAN.replace(",10\nw", ",\uff11\uff10\nw").encode(),
    "floats": CLEAN.replace("0\n", "0.0\n").encode(),
    "index and other order": "".join(
        [",label,file\n", *(f"{at},{label},{name}\n" for at, (name, label) in enumerate(EXPECTED.items()))]
    ).encode(),
}


@pytest.mark.parametrize("dress", DRESSES)
def test_a_table_in_another_dress_gives_the_same_labels(photos, tmp_path, dress):
    (tmp_path / "t.csv").write_bytes(DRESSES[dress])
    assert {path.name: label for path, label in reader(photos)(tmp_path / "t.csv").labels.items()} == EXPECTED


def test_numbers_sort_as_numbers_and_species_name_them(photos, tmp_path):
    (tmp_path / "t.csv").write_text("Filename,Label,Species\nsoil00.jpg,10,Açaí\ngrass00.jpg,2,Lantana\n", "utf-8")
    (tmp_path / "v.csv").write_text("Filename,Label\nsoil01.jpg,10\ngrass01.jpg,lantana\n")
    catalog = read_catalog(Sources(photos, tmp_path / "t.csv", tmp_path / "v.csv"), 0)
    assert (catalog.classes.labels, catalog.classes.names) == (["2", "10"], ["Lantana", "Açaí"])
    assert catalog.train.targets == catalog.val.targets == [1, 0]


@pytest.mark.parametrize(
    "table, message",
    [
        (CLEAN + "gone.jpg,2\n", r"1 row with no image in .*gone.jpg \(line 6\)"),
        (CLEAN.replace("grass00.jpg", "gone"), r"gone \(line 2\)"),
        (CLEAN + "soil02.jpg,\n", "line 6: soil02.jpg has no label"),
        (CLEAN + "soil02.jpg,#N/A\n", "line 6: soil02.jpg has no label"),
        ("file,label\nsoil00.jpg,Weed\nsoil01.jpg,weed\n", "only one class"),
        (CLEAN + "soil00.jpg,2\n", "labelled 2, and further up 10"),
        ("file,label\nsoil00.jpg,a\nsoil01.jpg,a\n", r"only one class \(a\)"),
        ("file,site,day\nsoil00.jpg,a,b\n", "which column .* site, day"),
        ("file\nsoil00.jpg\n", "no labels"),
        ("", "No column"),
    ],
)
def test_faults_in_a_table_are_named(photos, tmp_path, table, message):
    (tmp_path / "t.csv").write_text(table)
    with pytest.raises(UserError, match=message):
        read_catalog(Sources(photos, tmp_path / "t.csv"), 0)


def test_the_validation_split_is_stratified_and_seeded(tmp_path):
    for name, each in {"grass": 40, "soil": 7, "water": 1}.items():
        make_photos(tmp_path, {name: COLOURS[name]}, each)
    catalog = read_catalog(Sources(tmp_path), 0)
    assert Counter(catalog.val.targets) == {0: 6, 1: 1}
    assert len({*catalog.train.paths, *catalog.val.paths}) == len(catalog.train) + len(catalog.val) == 48
    assert read_catalog(Sources(tmp_path), 0) == catalog != read_catalog(Sources(tmp_path), 1)


def test_hidden_files_and_looping_links_are_passed_over(tmp_path):
    make_photos(tmp_path, each=2)
    expected = read_catalog(Sources(tmp_path), 0)
    make_photos(tmp_path, {".ipynb_checkpoints": (0, 0, 0), "__MACOSX": (0, 0, 0)}, each=1)
    (tmp_path / "soil" / "._soil00.jpg").write_bytes(b"resource fork")
    (tmp_path / "soil" / "up").symlink_to(tmp_path)
    assert read_catalog(Sources(tmp_path), 0) == expected


def test_csv_keeps_formulas_as_text():
    assert csv_text([["=1+1", "-1", "a,b", "@x"]]) == "'=1+1,-1,\"a,b\",'@x\n"
