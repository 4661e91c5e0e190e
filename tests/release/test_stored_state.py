"""What earlier releases stored still opens, and gives the answers that they gave. README.md says how it was made."""

import json
from pathlib import Path

import pytest
import torch
from reopen import CASES, unpack

ANSWERS = sorted(Path(__file__).parent.glob("*/answers/*.json"))

WITH_DROPOUT = "fit", "folds", "linear-probe"


def draws_as_the_releases_torch():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return torch.dropout(torch.ones(16), 0.5, True).nonzero().flatten().tolist() == [2, 6, 7, 9, 10, 11, 12, 14, 15]


def leaves(value, path=""):
    if not isinstance(value, dict | list) or not value:
        return {path: value if isinstance(value, float) else repr(value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {where: leaf for key, item in items for where, leaf in leaves(item, f"{path}/{key}").items()}


@pytest.mark.parametrize("answers", ANSWERS, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_stored_state_gives_the_releases_answers(answers, team_of, tmp_path, monkeypatch):
    if answers.stem in WITH_DROPOUT and not draws_as_the_releases_torch():
        pytest.skip("this torch draws other dropout masks, so the resumed steps must differ")
    archive, reopen = CASES[answers.stem]
    unpack(answers.parents[1] / f"{archive}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    found = json.loads(json.dumps(reopen(team_of(1))))
    # Another processor rounds float32 differently, and predictions are printed to four places.
    assert leaves(found) == pytest.approx(leaves(json.loads(answers.read_text())), abs=3e-4)


def test_every_case_has_stored_state():
    assert {path.stem for path in ANSWERS} == set(CASES)
