"""A run knows its photographs by their content."""

import pytest
from photos import make_photos

from oxteam.errors import UserError
from oxteam.train.checkpoint.run_folder import CHECKPOINT
from oxteam.vision.data.sources import Sources
from oxteam.vision.run_setup import ClassifierOptions, prepare


@pytest.fixture
def resume(tmp_path):
    for seed, part in enumerate(("train", "val", "test")):
        make_photos(tmp_path / "photos" / part, each=3, seed=seed)
    setup = prepare(Sources(tmp_path / "photos"), {"epochs": 1}, ClassifierOptions(out := tmp_path / "run"))
    setup.write_recipe(setup.recipe, ())
    (out / CHECKPOINT).write_text("only its presence counts here")
    return lambda photos: prepare(Sources(tmp_path / photos), {}, ClassifierOptions(out, resume=True))


@pytest.mark.parametrize("part, word", [("train", "training"), ("val", "validation")])
def test_other_pictures_under_the_same_names_are_refused(resume, tmp_path, part, word):
    new = make_photos(tmp_path / "new", each=1, seed=9)
    (new / "soil" / "soil00.jpg").replace(tmp_path / "photos" / part / "soil" / "soil00.jpg")
    with pytest.raises(UserError, match=f"its {word} images have the same names, but their pictures have changed"):
        resume("photos")


def test_a_moved_folder_is_the_same_and_a_changed_test_picture_is_mentioned(resume, tmp_path, capsys):
    (tmp_path / "photos").rename(tmp_path / "moved")
    resume("moved")
    assert "changed" not in capsys.readouterr().err
    new = make_photos(tmp_path / "new", each=1, seed=9)
    (new / "soil" / "soil00.jpg").replace(tmp_path / "moved" / "test" / "soil" / "soil00.jpg")
    resume("moved")
    assert "test images have changed" in capsys.readouterr().err
