"""Folders of photographs, and the one list of what is wrong with them."""

import shutil
from collections import Counter

import pytest
from photos import COLOURS, make_photos
from PIL import Image

from oxteam import UserError
from oxteam.vision.data import images
from oxteam.vision.data.sources import Part, Sources, for_scoring
from oxteam.vision.data.splits import read_splits, read_unsplit


def test_the_validation_split_is_stratified_and_seeded(tmp_path):
    for name, each in {"grass": 40, "soil": 7, "water": 1}.items():
        make_photos(tmp_path, {name: COLOURS[name]}, each)
    splits = read_splits(Sources(tmp_path), 0)
    assert Counter(splits.val.targets) == {0: 6, 1: 1}
    assert len({*splits.train.paths, *splits.val.paths}) == len(splits.train) + len(splits.val) == 48
    assert read_splits(Sources(tmp_path), 0) == splits != read_splits(Sources(tmp_path), 1)


def test_hidden_files_and_looping_links_are_passed_over(tmp_path):
    make_photos(tmp_path, each=2)
    expected = read_splits(Sources(tmp_path), 0)
    make_photos(tmp_path, {".ipynb_checkpoints": (0, 0, 0), "__MACOSX": (0, 0, 0)}, each=1)
    (tmp_path / "soil" / "._soil00.jpg").write_bytes(b"resource fork")
    (tmp_path / "Thumbs.db").write_bytes(b"thumbnails")
    (tmp_path / ".DS_Store").write_bytes(b"")
    (tmp_path / "soil" / "up").symlink_to(tmp_path)
    assert read_splits(Sources(tmp_path), 0) == expected


@pytest.fixture
def divided(tmp_path):
    for seed, (name, each) in enumerate({"Train": 4, "valid": 2, "test": 1}.items()):
        make_photos(tmp_path / "set" / name, each=each, seed=seed)
    return tmp_path / "set"


def sizes(splits):
    return len(splits.train), len(splits.val), len(splits.test)


def test_a_folder_that_is_already_divided(divided, tmp_path):
    splits = read_splits(Sources(divided), 0)
    assert splits == read_splits(Sources(divided / "Train", val=divided / "valid", test=divided / "test"), 0)
    assert splits.classes.names == [*COLOURS] and sizes(splits) == (12, 6, 3)
    assert sizes(read_unsplit(Sources(divided), None, skip_bad=False)) == (18, 0, 0)
    assert [*for_scoring(Sources(divided), skip_bad=False).parts[Part.test].labels] == splits.test.paths

    rows = (f"{path.relative_to(divided)},{path.parent.name}\n" for path in sorted(divided.rglob("*.jpg")))
    (tmp_path / "all.csv").write_text("".join(rows))
    assert read_splits(Sources(divided, tmp_path / "all.csv"), 0) == splits


def test_folds_take_a_class_folder_in_another_case_for_the_same_class(divided):
    (divided / "valid" / "soil").rename(divided / "valid" / "Soil")
    assert read_unsplit(Sources(divided), None, skip_bad=False).classes.names == [*COLOURS]


def test_what_lies_beside_the_divided_folders_is_not_taken_for_a_class(divided):
    make_photos(divided, {"unsorted": (0, 0, 0)}, each=2)
    splits = read_splits(Sources(divided), 0)
    assert sizes(splits) == (12, 6, 3) and "unsorted is not used" in splits.notes[0]


def test_a_divided_folder_with_no_validation_and_unlabelled_tests(divided):
    shutil.rmtree(divided / "valid")
    for path in [*(divided / "test").rglob("*.jpg")]:
        path.rename(divided / "test" / path.name)
    splits = read_splits(Sources(divided), 0)
    assert sizes(splits) == (9, 3, 0) and "has no class folders" in splits.notes[0]


def test_classes_may_be_called_train_and_test(tmp_path):
    make_photos(tmp_path, {"train": (0, 0, 0), "test": (200, 0, 0)}, each=3)
    assert read_splits(Sources(tmp_path), 0).classes.names == ["test", "train"]


def test_copies_across_classes_and_across_train_and_test(divided):
    expected = read_splits(Sources(divided), 0)
    shutil.copy(divided / "test/soil/soil00.jpg", divided / "Train/soil/leaked.jpg")
    shutil.copy(disputed := divided / "Train/grass/grass00.jpg", divided / "Train/water/misfiled.jpg")
    with pytest.raises(
        UserError, match=r"misfiled.jpg: labelled water, and its copy .* grass\n.*\n.*leaked.jpg: a copy"
    ):
        read_splits(Sources(divided), 0)
    splits = read_splits(Sources(divided), 0, skip_bad=True)
    assert splits.train.paths == [path for path in expected.train.paths if path != disputed]
    assert splits.test == expected.test


def test_every_kind_of_fault_stands_in_one_list_and_can_be_skipped(tmp_path):
    folder = make_photos(tmp_path / "images", each=6)
    (cut := folder / "soil/soil00.jpg").write_bytes(cut.read_bytes()[:-300])
    (folder / "water/water00.jpg").write_text("<html>Not found</html>")
    rows = [f"{path.name},{path.parent.name}" for path in sorted(folder.rglob("*.jpg"))]
    extra = ["grass01.jpg,soil", "grass02.jpg,", *(f"gone{number}.jpg,soil" for number in range(30))]
    (tmp_path / "train.csv").write_text("\n".join(["file,label", *rows[:2], *rows[3:], *extra]))
    (tmp_path / "test.csv").write_text("file,label\nwater05.jpg,water")
    sources = Sources(folder, tmp_path / "train.csv", test=tmp_path / "test.csv")

    with pytest.raises(UserError, match=r"Found 35 problems.*--skip-bad") as refusal:
        read_splits(sources, 0)
    said = str(refusal.value)
    for part in ["soil00.jpg: image file is truncated", "water00.jpg: it is empty", "no image (30)", "and 10 more"]:
        assert part in said
    for part in ["grass01.jpg: labelled soil, and further up grass", "grass02.jpg: has no label", "it stands in both"]:
        assert part in said
    with open(said.rpartition("The whole list is in ")[2]) as whole_list:  # noqa: PTH123
        assert len(whole_list.readlines()) == 1 + 35

    splits = read_splits(sources, 0, skip_bad=True)
    left_out = {path.stem for path in {*folder.rglob("*.jpg")} - {*splits.train.paths, *splits.val.paths}}
    assert left_out == {"soil00", "water00", "grass01", "grass02", "water05"} and len(splits.test) == 1


def test_an_image_is_checked_again_only_once_it_has_changed(tmp_path, monkeypatch):
    checked, check = [], images.check
    monkeypatch.setattr(images, "check", lambda path: (checked.append(path), check(path)))
    make_photos(tmp_path, each=3)
    assert read_splits(Sources(tmp_path), 0) == read_splits(Sources(tmp_path), 0) and len(checked) == 9
    (tmp_path / "soil/soil00.jpg").write_bytes(b"")
    with pytest.raises(UserError, match="soil00"):
        read_splits(Sources(tmp_path), 0)
    assert len(checked) == 10


@pytest.mark.parametrize(
    "train, test",
    [
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training Set", "TestSet"),
        ("01-train-images", "02-test-images"),
        ("train2017", "test2017"),
        ("archive/Training", "archive/Testing"),
        ("train/images", "test/images"),
    ],
)
def test_split_folders_under_other_names_are_the_splits(tmp_path, train, test):
    make_photos(tmp_path / train, each=3)
    make_photos(tmp_path / test, each=1, seed=1)
    splits = read_splits(Sources(tmp_path), 0)
    assert splits.classes.names == [*COLOURS] and sizes(splits) == (6, 3, 3)
    assert all(path.is_relative_to(tmp_path / test) for path in splits.test.paths)
    assert "holds the test images" in splits.notes[0]


def test_a_training_folder_beside_unlabelled_images(tmp_path):
    make_photos(tmp_path / "seg_train", each=2)
    make_photos(tmp_path, {"seg_pred": (0, 0, 0)}, each=2)
    splits = read_splits(Sources(tmp_path), 0)
    assert splits.classes.names == [*COLOURS] and "seg_pred is not used" in splits.notes[0]


@pytest.mark.parametrize("names", [("train_a", "train_b", "test"), ("val", "test"), ("train1", "train2")])
def test_unclear_parts_are_refused(tmp_path, names):
    for seed, name in enumerate(names):
        make_photos(tmp_path / name, each=2, seed=seed)
    with pytest.raises(UserError, match=f"seems divided into parts .*{names[0]}"):
        read_splits(Sources(tmp_path), 0)


def test_parts_without_class_folders_are_refused_but_a_freight_train_is_a_class(tmp_path):
    make_photos(tmp_path / "a", {"seg_train": (0, 0, 0), "seg_test": (200, 0, 0)}, each=2)
    with pytest.raises(UserError, match="seg_test, seg_train, which have no class folders"):
        read_splits(Sources(tmp_path / "a"), 0)
    for seed, folder in enumerate(["freight train/may", "test tube/june"]):
        make_photos(tmp_path / "b" / folder, {"x": (0, 0, 0)}, each=2, seed=seed)
    assert read_splits(Sources(tmp_path / "b"), 0).classes.names == ["freight train", "test tube"]


def test_parts_in_another_language_get_a_note(tmp_path):
    for seed, name in enumerate(["apprentissage", "essai"]):
        make_photos(tmp_path / name, each=2, seed=seed)
    assert "(grass, soil, water) are not classes" in read_splits(Sources(tmp_path), 0).notes[0]


def test_avif_is_read_and_what_is_passed_over_is_named(tmp_path):
    make_photos(tmp_path, each=2)
    for folder, suffix in {"soil": ".avif", "water": ".gif"}.items():
        for path in [*(tmp_path / folder).iterdir()]:
            with Image.open(path) as image:
                image.save(path.with_suffix(suffix))
            path.unlink()
    (tmp_path / "grass/raw.NEF").touch()
    (tmp_path / "grass/notes.txt").touch()
    (tmp_path / "clay").mkdir()
    (tmp_path / "clay/.clay00.jpg.icloud").touch()
    splits = read_splits(Sources(tmp_path), 0)
    assert splits.classes.names == ["grass", "soil"]
    assert "water (2 files with .gif)" in splits.notes[0] and "raw.NEF" in splits.notes[1]
    assert "all their files are hidden: clay" in splits.notes[2]
    assert "notes.txt" not in str(splits.notes)
