"""Several labels an image, in the forms that tables give them, and columns that are not labels."""

import shutil
from pathlib import Path

import pytest
from photos import make_photos

from oxteam import UserError
from oxteam.vision.data.sources import Part, Sources, for_scoring
from oxteam.vision.data.splits import Classes, Split, read_splits, read_unsplit, stratify
from oxteam.vision.recipe import ClassifierRecipe, SavedRun

NAMES = ["Chinee apple", "Lantana"]
TARGETS = {"grass00": (0, 1), "grass01": (1, 1), "soil00": (1, 0), "soil01": (0, 0)}


def cells(both, apple="Chinee apple", lantana="Lantana", none=""):
    return f"file,label\ngrass00.jpg,{lantana}\ngrass01.jpg,{both}\nsoil00.jpg,{apple}\nsoil01.jpg,{none}\n"


def one_label(*labels):
    return "file,label\n" + "".join(f'grass{at:02}.jpg,"{label}"\n' for at, label in enumerate(labels))


@pytest.fixture
def sources(photos, tmp_path):
    def write(text):
        (tmp_path / "t.csv").write_text(text, "utf-8")
        return Sources(photos, tmp_path / "t.csv")

    return write


COLUMNS = "file,Lantana,Chinee apple\ngrass00.jpg,1,0\ngrass01.jpg,1,1\nsoil00.jpg,0,1\nsoil01.jpg,0,0\n"
FORMS = {
    "semicolons": cells("Lantana;Chinee apple"),
    "untidy": cells(" Chinee  apple ; LANTANA;lantana;"),
    "bars": cells("Lantana|Chinee apple"),
    "commas": cells('"Lantana, Chinee apple"'),
    "unquoted commas": cells("Lantana,Chinee apple"),
    "a table of semicolons": cells("Lantana,Chinee apple").replace(",", ";"),
    "plus": cells("Lantana + Chinee apple"),
    "lines": cells('"Lantana\nChinee apple"'),
    "lists": cells("\"['Lantana', 'Chinee apple']\"", "['Chinee apple']", "['Lantana']", "[]"),
    "repeated rows": cells("Lantana") + "grass01.jpg,Chinee apple\n",
    "numbered columns": cells("Lantana,Chinee apple").replace("label", "Species 1,Species 2"),
    "a column a class": COLUMNS,
    "ticks": COLUMNS.replace(",1", ",x").replace(",0", ","),
    "NumPy's floats": COLUMNS.replace(",1", ",1.000e+00").replace(",0", ",0.000e+00"),
    "beside other columns": COLUMNS.replace("file,", "file,site,").replace(".jpg,", ".jpg,north,"),
    "codes": cells("2;1,Lantana;Chinee apple", "1,Chinee apple", "2,Lantana").replace("label", "label,species"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_targets_and_needs_the_flag(sources, form):
    splits = read_unsplit(sources(FORMS[form]), None, False, multi_label=True)
    assert splits.classes.names == NAMES and splits.classes.multi_label
    assert {path.stem: target for path, target in zip(splits.train.paths, splits.train.targets, strict=True)} == TARGETS

    labelled = sources("\n".join(line for line in FORMS[form].split("\n") if not line.startswith("soil01")))
    if form == "plus":
        assert "--multi-label" in read_unsplit(labelled, None, False).notes[0]
    else:
        with pytest.raises(UserError, match="--multi-label"):
            read_unsplit(labelled, None, False)


@pytest.mark.parametrize(
    "labels, classes",
    [
        (["Siam weed", "Snake weed", "Rubber vine"], ["Rubber vine", "Siam weed", "Snake weed"]),
        (["rust", "scab rust", "scab"], ["rust", "scab"]),
        (["3 10", "3", "7 3"], ["3", "7", "10"]),
        (["Açaí, young;Lantana", "Lantana"], ["Açaí, young", "Lantana"]),
    ],
)
def test_spaces_and_commas_separate_only_where_the_table_shows_it(sources, labels, classes):
    assert read_unsplit(sources(one_label(*labels)), None, False, True).classes.names == classes


@pytest.mark.parametrize(
    "labels",
    [
        ["Lantana", "Lantana, young", "Lantana, old"],
        ["grass", "soil", "grass/soil"],
        ["Plantae;Verbenaceae;Lantana", "Plantae;Rhamnaceae;Ziziphus"],
    ],
)
def test_a_name_with_a_separator_in_it_is_one_class(sources, labels):
    assert {*read_unsplit(sources(one_label(*labels)), None, False).classes.names} == {*labels}


def test_a_joined_class_is_refused_unless_a_run_already_has_it(sources):
    given = sources(one_label("Lantana;Chinee apple", "Parthenium", "Parthenium"))
    with pytest.raises(UserError, match=r'"Lantana;Chinee apple"\. Pass --multi-label'):
        read_splits(given, 0, skip_bad=True)
    classes = read_splits(given, 0, resumed=SavedRun(ClassifierRecipe(), "", None, None)).classes
    assert classes.names == ["Lantana;Chinee apple", "Parthenium"]
    assert classes.encode(for_scoring(given, False).parts[Part.test]).targets == [0, 1, 1]


def test_scoring_splits_by_the_classes_of_the_model(sources):
    names = ["Açaí, young", "Lantana", "Siam weed"]
    found = for_scoring(sources(one_label("Açaí, young", "lantana, Siam weed")), False, True, names)
    assert Classes(names, names, True).encode(found.parts[Part.test]).targets == [(1, 0, 0), (0, 1, 1)]


@pytest.mark.parametrize(
    "table, message",
    [(cells("NA"), "grass01.jpg: has no label but 'NA'"), (COLUMNS.replace("1,1", "1,l"), "Chinee apple is 'l'")],
)
def test_an_unknown_is_not_taken_for_absence(sources, table, message):
    with pytest.raises(UserError, match=message):
        read_unsplit(sources(table), None, False, True)


def test_a_picture_in_two_class_folders_has_both_labels(tmp_path):
    make_photos(tmp_path, each=1)
    shutil.copy(tmp_path / "grass/grass00.jpg", tmp_path / "water")
    assert read_unsplit(Sources(tmp_path), None, False, True).train.targets == [(1, 0, 1), (0, 1, 0), (0, 0, 1)]


def test_validation_takes_its_share_of_rare_labels_and_of_empty_images():
    targets = [(1.0, 0.0, 0.0)] * 60 + [(1.0, 1.0, 0.0)] * 20 + [(0.0, 0.0, 0.0)] * 20 + [(1.0, 1.0, 1.0)]
    _, val = stratify(Split([Path(str(at)) for at in range(101)], targets), 0)
    assert [sum(column) for column in zip(*val.targets, strict=True)] == [12, 3, 0] and len(val) == 15


@pytest.mark.parametrize("titles", ["x,y,species", "X,Y,weed", "pos_x,y,Label", "lat,lon,plant", "x,z,y"])
def test_coordinates_are_not_labels(sources, titles):
    table = f"image,{titles}\ngrass00.jpg,10,100,cat\ngrass01.jpg,20.5,101,dog\n"
    assert read_unsplit(sources(table), None, False).classes.names == ["cat", "dog"]


@pytest.mark.parametrize(
    "titles, cells", [("y,species", "20{}"), ("xpos,y,species", "5,{}"), ("x,y,weed", "5px,{}px"), ("x,y,weed", ",")]
)
def test_a_y_that_is_not_the_code_of_a_species_is_not_a_label(sources, titles, cells):
    rows = [f"grass0{at}.jpg,{cells.format(at % 3)},{name}" for at, name in enumerate(["cat", "dog"] * 2)]
    assert read_unsplit(sources("\n".join([f"image,{titles}", *rows])), None, False).classes.labels == ["cat", "dog"]


@pytest.mark.parametrize(
    "titles, first, second, note",
    [
        ("y,weed", "0,cat", "1,dog", "the labels are the column y. To use weed, name it Label"),
        ("label,label2", "cat,", "dog,cat", "without label2; for several labels"),
        ("label,set", "cat,Train", "dog,Test", "the column set does not divide the images"),
        ("cat,dog,fox", "1,0,7", "0,1,3", "are the classes: cat, dog. These are not: fox"),
        ("y,species", "0,cat\ngrass01.jpg,1,cat", "1,dog", "the column species, not y"),
        ("y,species", "0,cat", "1,dog", None),
        ("label,site", '"Siam\nweed",north', "Siam,south", None),
    ],
)
def test_a_column_that_may_have_been_meant_is_named(sources, titles, first, second, note):
    table = sources(f"file,{titles}\ngrass00.jpg,{first}\nsoil00.jpg,{second}\n")
    notes = read_unsplit(table, None, False, multi_label="fox" in titles).notes
    assert note in notes[0] if note else not notes


def test_y_alone_is_a_label_and_a_column_a_class_may_give_one_label(sources):
    assert read_unsplit(sources("x,y\ngrass00.jpg,0\nsoil00.jpg,1\n"), None, False).classes.names == ["0", "1"]
    assert read_unsplit(sources("file,a,b\ngrass00.jpg,0,1\nsoil00.jpg,1,0\n"), None, False).train.targets == [1, 0]
    with pytest.raises(UserError, match="no labels"):
        read_unsplit(sources("image,x,y\ngrass00.jpg,3,4\nsoil00.jpg,5,6\n"), None, False)
