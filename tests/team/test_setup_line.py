"""The one line that sets a machine up."""

import importlib.metadata
import io
import os
import re
import shlex
import shutil
import site
import socket
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import namespaces
import pytest
import uv
from commands import run, started, wait_until
from labs import Lab

import oxteam
from oxteam.team.auth import versions
from oxteam.team.install.installer import Installer, own_wheel
from oxteam.team.install.line import PYTHON, setup_line


def printed_line(lab):
    return next(line for line in lab.log("boss").splitlines() if line.startswith("uv run"))


def without_uv(line):
    words = shlex.split(line)
    return [sys.executable, *words[words.index("-I") :]]


def test_the_line_holds_nothing_that_sh_or_powershell_would_expand(lab):
    line = printed_line(lab)
    assert line.count('"') == 2 and not re.search(r"[$`!\\%]", line) and line.endswith(lab.invite.read_text().strip())


def test_a_download_with_another_hash_is_not_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as impostor, ThreadPoolExecutor() as thread:

        def answer():
            with impostor.accept()[0] as connection:
                connection.recv(100)
                connection.sendall(f"open({str(tmp_path / 'ran')!r}, 'w')".encode())

        thread.submit(answer)
        done = run(without_uv(setup_line(*impostor.getsockname(), "0" * 64, "team")))
    assert done.returncode == 1 and "Wrong download" in done.stderr and not (tmp_path / "ran").exists()


def test_the_wheel_has_every_file_and_is_the_same_each_time():
    names = zipfile.ZipFile(io.BytesIO(own_wheel()[1])).namelist()
    assert {"oxteam/team/page/page.js", "oxteam/py.typed", "oxteam/cli/__init__.py"} <= {*names}
    assert not any("__pycache__" in name for name in names) and Installer().digest == Installer().digest


def test_a_join_that_meets_other_versions_offers_the_line(lab, monkeypatch, tmp_path):
    monkeypatch.setenv("OXTEAM_HOME", str(tmp_path))
    ours = versions.installed()
    monkeypatch.setattr(versions, "installed", lambda: ours | {"python": "3.9.1"})
    with pytest.raises(oxteam.UserError) as refused:
        oxteam.join(lab.invite)
    assert str(refused.value).endswith("\n" + printed_line(lab))


def wheels_of_this_environment(folder):
    """Each has an installed package's name and version, and points at its files. Real ones would take gigabytes."""
    folder.mkdir()
    for package in importlib.metadata.distributions():
        stem = f"{re.sub('[-.]', '_', package.name)}-{package.version}"
        if package.name != "oxteam":
            with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
                about = f"Metadata-Version: 2.1\nName: {package.name}\nVersion: {package.version}\n"
                wheel.writestr(f"{stem}.dist-info/METADATA", about)
                wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
                wheel.writestr(f"{stem}.dist-info/RECORD", "")
                wheel.writestr(f"{stem}.pth", site.getsitepackages()[0])
    return folder


@pytest.mark.slow
def test_a_machine_with_only_uv_joins_by_the_line(tmp_path, monkeypatch):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    (programs := tmp_path / "programs").mkdir()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    (programs / "uv").symlink_to(uv.find_uv_bin())
    (programs / f"python{PYTHON}").symlink_to(os.path.realpath(sys.executable))
    wheels = wheels_of_this_environment(tmp_path / "wheels")
    (tmp_path / "uv.toml").write_text(f"no-index = true\noffline = true\nfind-links = ['{wheels}']\n")
    env = {
        "PATH": programs,
        "HOME": tmp_path / "home",
        "UV_CONFIG_FILE": tmp_path / "uv.toml",
        "UV_PYTHON_DOWNLOADS": "never",
    }
    with namespaces.Switch() as switch, Lab(tmp_path, switch.plug_in_this_process()) as lab:
        lab.lead("--no-work")
        bare = [*switch.add_machine("new").prefix, "env", "-i", *(f"{name}={value}" for name, value in env.items())]
        with started([*bare, shutil.which("sh"), "-c", f"exec {printed_line(lab)} --name new --dedicated"]) as new:
            wait_until(lambda: "new has joined" in lab.log("boss"), new)
            jobs = lab.queue()
            output = jobs.finish(jobs.add("python", "-c", "import oxteam; print(oxteam.__file__)"))[1]
            new.terminate()
            new.communicate()
    assert Path(output).is_relative_to(tmp_path / "home")
