import gc
import os
import signal
from functools import cache
from pathlib import Path

import psutil
import pytest
from hypothesis import settings
from local_teams import LocalTeams
from photos import make_photos

from oxteam.kernels.faults import Declined
from oxteam.kernels.gpu.native import close_gpus, open_gpu

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or torch.compile leaves a pool of processes running
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

LONGEST_FILES_FIRST = ["cli", "team", "train", "vision", "release", "bench", "kernels"]  # by their folders


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries that tests import make a million lasting objects, which the garbage collector need not visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """So that no runner is left alone with a long file at the end."""
    places = {folder: place for place, folder in enumerate(LONGEST_FILES_FIRST)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


@pytest.fixture(scope="session", autouse=True)
def no_stray_process():
    yield
    close_gpus()
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
    # From Python 3.14, any library's lock starts Python's resource tracker, which ends with this process.
    assert not [command for command in commands if "multiprocessing.resource_tracker" not in command]


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_as_in_a_terminal():
    """A shell starts background jobs with Ctrl-C ignored, which the tests and their commands would inherit."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(scope="module", autouse=True)
def private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OXTEAM_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.delenv("OXTEAM_TEAM", raising=False)
        yield


@pytest.fixture(scope="session")
def local_teams(no_stray_process):
    """`local_teams.start(size)` gives a test that changes its team one of its own."""
    with LocalTeams() as teams:
        yield teams


@pytest.fixture(scope="session")
def team_of(local_teams):
    """Teams by size, shared by all tests."""
    return cache(local_teams.start)


@pytest.fixture
def one_thread():
    """For many small steps in this process, in which threads would only wait for cores that other tests are using."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes of 20 pictures, a folder each."""
    return make_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def weeds():
    folder = Path(os.environ.get("OXTEAM_DATA", "unset")) / "deepweeds"
    if not folder.is_dir():
        pytest.skip("OXTEAM_DATA does not name a folder with deepweeds/ in it")
    return folder


@pytest.fixture(scope="session")
def webgpu():
    try:
        return open_gpu()[0]
    except Declined as reason:
        pytest.skip(f"this machine {reason}; Debian's mesa-vulkan-drivers has a software GPU")


@pytest.fixture(params=["cpu", "python", "webgpu"])
def backend(request):
    if request.param == "webgpu":
        request.getfixturevalue("webgpu")
    return request.param
