"""Tables that are not Unicode: the user is told how they were read, and a party keeps the encoding it trained with."""

import numpy as np
import pytest
from commands import invoke
from federations import PowerCut, at_step, cut, cut_power, people, read_csv, serving, write_csv

from oxteam import UserError, federate

TABLE = people(120)
# Windows-1252 has other letters for these bytes, so a wrong reading raises no error.
FARM = cut(TABLE, "x0 y") | {"łan": np.where(TABLE["y"], "Łubin żółty", "Żyto")}


@pytest.fixture
def farm(tmp_path):
    return write_csv(tmp_path / "farm.csv", FARM, encoding="cp1250")


def test_run_takes_the_encoding_and_predict_recalls_it(tmp_path, farm, capsys):
    invoke("federate", "run", farm, "--label-column", "y", "--out", tmp_path / "run", "--encoding", "cp1250")
    assert "łan = Łubin żółty" in (tmp_path / "run/parties/farm/report.html").read_text(encoding="utf-8")
    june = farm.rename(tmp_path / "june.csv")  # whose party is found by its columns' names
    federate.predict(tmp_path / "run", june, out=tmp_path / "p.csv", progress=False)
    assert [int(row["prediction"]) for row in read_csv(tmp_path / "p.csv")] == list(FARM["y"])
    assert capsys.readouterr().err == f"{june} is read with --encoding cp1250, as in training, unless it is Unicode.\n"


def test_the_note_of_a_party_s_process_reaches_the_user_once(tmp_path, farm, capsys):
    result = federate.run(farm, out=tmp_path / "run", label_column="y", rounds=2, progress=False)
    assert "³an" in result["layout"]
    (note,) = capsys.readouterr().err.splitlines()
    assert note.startswith(f"{farm} is not Unicode, so it was read as Windows-1252.")
    june = farm.rename(tmp_path / "june.csv")
    federate.predict(tmp_path / "run", june, out=tmp_path / "p.csv", progress=False)
    assert capsys.readouterr().err.splitlines() == [note.replace("farm.csv", "june.csv")]


def test_predict_can_be_given_another_encoding(tmp_path):
    federate.run({"farm": FARM}, out=tmp_path / "run", label_column="y", progress=False)
    new = write_csv(tmp_path / "farm.csv", FARM, encoding="iso8859_2")
    invoke("federate", "predict", tmp_path / "run", new, "--out", tmp_path / "p.csv", "--encoding", "iso8859_2")
    assert [int(row["prediction"]) for row in read_csv(tmp_path / "p.csv")] == list(FARM["y"])


def test_a_party_resumes_with_its_encoding_and_is_refused_with_another(tmp_path, farm, monkeypatch):
    at_step(monkeypatch, "farm", 2, cut_power)
    with serving(tmp_path, ["farm"]) as coordinator:
        approved = federate.dry_run(coordinator.invites["farm"], FARM)["hash"]  # the encoding is no part of it
        assert federate.dry_run(coordinator.invites["farm"], farm, encoding="cp1250")["hash"] == approved
        party = federate.Party(farm, label_epsilon="off")
        assert isinstance(coordinator.join("farm", party, encoding="cp1250").exception(), PowerCut)
        with pytest.raises(UserError, match="came back with other data"):
            coordinator.join("farm", party, encoding="cp1252").result()
        assert "łan = Żyto" in [name for _, name, _ in coordinator.join("farm", party).result()["weights"]]


def test_an_unknown_encoding_is_refused(farm):
    with pytest.raises(UserError, match="'polish' is not a known text encoding"):
        federate.Party(farm, encoding="polish")
