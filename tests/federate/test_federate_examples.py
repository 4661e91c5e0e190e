"""The three applications run from end to end, on made-up data in the public sets' formats."""

import json
import runpy
from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples/federated"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name: Namespace(**runpy.run_path(EXAMPLES / f"{name}.py"))


def results(application, capsys, **options):
    """Each figure's mean alone, joint and pooled."""
    application.main(Namespace(seeds=1, quick=True, **options))
    rows = [line for line in capsys.readouterr().out.splitlines() if line.count("±") == 3]
    return {row[:34].strip(): [float(row[at : at + 18].split()[0]) for at in (34, 52, 70)] for row in rows}


def test_recommendation(tmp_path, capsys, example):
    random = np.random.default_rng(0)
    users, films = np.nonzero(random.random((60, 80)) < np.where(np.arange(80) < 30, 0.2, 0.8))
    ratings = 3 + np.where(users % 2, 1.5, -1.5)  # which the many dramas tell better than the few comedies
    pd.DataFrame({"userId": users, "movieId": films, "rating": ratings}).to_csv(tmp_path / "ratings.csv", index=False)
    pd.DataFrame({"movieId": range(80), "genres": ["Comedy"] * 30 + ["Drama"] * 50}).to_csv(tmp_path / "movies.csv")
    alone, joint, pooled = results(example("recommend"), capsys, data=tmp_path)["RMSE, users with few"]
    assert alone - joint > 0.8 * (alone - pooled) > 0.1


def test_phones(tmp_path, capsys, example):
    phones, random = example("phones"), np.random.default_rng(0)
    columns = [f"{sensor}.{axis}" for sensor in ("gravity", "rotationRate", "userAcceleration") for axis in "xyz"]
    for label, (activity, trials) in enumerate(phones.TRIALS.items()):
        for trial in trials:
            (folder := tmp_path / "motion" / f"{activity}_{trial}").mkdir(parents=True)
            text = pd.DataFrame(random.normal(3 * np.eye(9)[label], 1, (256, 9)).round(2), columns=columns).to_csv()
            for person in range(1, 5):
                (folder / f"sub_{person}.csv").write_text(text)
    found = results(phones, capsys, data=tmp_path, compress="loss-aware")
    assert min(*found["accuracy, held-out trials"], *found["accuracy, held-out people"]) > 0.6


@pytest.mark.slow
def test_language(tmp_path, capsys, example):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "play", "rate", "abba", "dune", "now"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    for verb, name, slot in (("play", "abba", "artist"), ("rate", "dune", "book")):
        (tmp_path / verb).mkdir()
        text = json.dumps({verb: [{"data": [{"text": verb}, {"text": name, "entity": slot}, {"text": "now"}]}] * 40})
        for file in (f"train_{verb}_full.json", f"validate_{verb}.json"):
            (tmp_path / verb / file).write_text(text)
    language = example("language")
    assert language.spans([[1, 2, 0, 2, 1]], ["O", "B-a", "I-a"]) == {(0, "a", 0, 1), (0, "a", 3, 3), (0, "a", 4, 4)}
    for few, first in (None, "intent accuracy"), (8, "slot F1 of the party with few"):
        found = results(language, capsys, data=tmp_path, examples=20, few=few, validation=False, encoder=str(tmp_path))
        assert min(*found[first], *found["slot F1"]) > 0.9
