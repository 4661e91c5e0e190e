"""One lab for all tests that train, as each machine that trains spends seconds on importing torch."""

import shutil

import pytest
from commands import run
from labs import Lab, hiding

import oxteam


@pytest.fixture(scope="session")
def private(tmp_path_factory):
    """A folder that the lab's machines cannot see into, where the system lets us hide one."""
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="session")
def hidden(private):
    prefix = hiding(private)
    return prefix if shutil.which("unshare") and not run([*prefix, "true"]).returncode else []


@pytest.fixture(scope="session")
def lab(tmp_path_factory, hidden, no_stray_process):
    """The leader "boss" and the member "ann", each working with one core. Tests must leave it so."""
    with Lab(tmp_path_factory.mktemp("lab"), link_probe=0.02) as lab:
        lab.lead(prefix=hidden)
        lab.join("ann", prefix=hidden)
        yield lab


@pytest.fixture
def team(lab):
    with oxteam.Team.connect(lab.invite) as team:
        yield team


@pytest.fixture
def jobs(lab, tmp_path, monkeypatch):
    """The lab's queue, used from an empty folder. Jobs that are left over are cancelled."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield (jobs := lab.queue())
    for job in jobs.jobs():
        if not job["ended"]:
            jobs.cancel(job["id"])
