"""The commands for photographs: in real processes, and in this one where a new process would show no more."""

import csv
import io
import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import OXTEAM, refusal, run, started, succeed, wait_until
from photos import make_photos
from PIL import Image
from safetensors.torch import load_file

from oxteam.vision.data import digits

TINY = ["--model", "test_resnet", "--no-pretrained", "--image-size", 32, "--batch-size", 16, "--slice-size", 8]
PROJECT = Path(__file__).parents[2]


def steps_logged(out):
    return (out / "steps.jsonl").read_text().count("\n") if (out / "steps.jsonl").exists() else 0


def test_help_imports_nothing_heavy():
    done = run([sys.executable, "-X", "importtime", "-m", "oxteam", "train", "--help"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--slice-size" in done.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "distributed", "PIL"}


@pytest.fixture(scope="module")
def trained(photos, team_of, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    succeed("train", photos, *TINY, "--epochs", 12, "--out", out, in_process=True, team=team_of(2))
    return out


@pytest.mark.slow
def test_a_run_in_a_terminal_shows_its_progress_and_holds_its_files(photos, tmp_path):
    out = tmp_path / "run"
    ours, theirs = pty.openpty()
    command = [*OXTEAM, "train", photos, *TINY, "--epochs", 4, "--processes", 2, "--out", out]
    with started(command, stderr=theirs, env={"TERM": "xterm", "COLUMNS": "100"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
        os.close(ours)
        assert process.wait() == 0, shown.decode()
    assert {"model.safetensors", "result.json", "report.html", "checkpoint.safetensors"} < {
        p.name for p in out.iterdir()
    }
    first = json.loads((out / "steps.jsonl").read_text().splitlines()[0])
    assert (first["step"], first["epoch"], first["samples"]) == (1, 1, {"worker-1": 8, "worker-2": 8})
    assert all(word in shown.decode() for word in ("share", "speed", "worker-2", " left"))


def test_predict_and_evaluate(trained, photos, tmp_path):
    rows = list(csv.DictReader(io.StringIO(succeed("predict", trained, photos).stdout)))
    assert list(rows[0]) == ["file", "label", "confidence"] and len(rows) == 60
    right = sum(Path(row["file"]).parent.name == row["label"] for row in rows)
    assert (
        json.loads(succeed("evaluate", trained, photos, "--json", in_process=True).stdout)["accuracy"]
        == right / 60
        > 0.9
    )
    assert not succeed("predict", trained, rows[0]["file"], "--out", tmp_path / "one.csv", in_process=True).stdout
    assert list(csv.DictReader((tmp_path / "one.csv").read_text().splitlines())) == rows[:1]


def test_bad_images_are_listed_or_skipped_and_masks_are_pictured(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = make_photos(tmp_path / "images", each=2)
    (images / "soil" / "soil00.jpg").rename(tmp_path / "=cmd.jpg")
    (images / "soil" / "empty.jpg").touch()
    assert "empty.jpg: it is empty" in refusal("evaluate", trained, images, in_process=True)
    done = succeed("predict", trained, images, "=cmd.jpg", "--skip-bad", in_process=True)
    assert "empty.jpg" in done.stderr and len(rows := done.stdout.splitlines()) == 1 + 6
    assert rows[-1].startswith("'=cmd.jpg,soil,")

    shown = succeed(
        "mask", images / "grass", images / "water", "--mask", "hsv", "--out", "masks", in_process=True
    ).stdout
    assert len(shown.splitlines()) == 4
    for name, kept in (("grass", 1), ("water", 0)):
        both = np.asarray(Image.open(tmp_path / "masks" / f"{name}00-hsv.png"))
        np.testing.assert_array_equal(both[:, :48], Image.open(images / name / f"{name}00.jpg"))
        assert both[:, -48:].any(-1).mean() == pytest.approx(kept, abs=0.05)


@pytest.mark.slow
def test_ctrl_c_then_kill_9_then_resume(trained, photos, team_of, tmp_path):
    one_thread_each = {"OXTEAM_CORES": "2"}  # as the shared team has, so that sums round alike
    out = tmp_path / "run"
    command = [*OXTEAM, "train", photos, *TINY, "--epochs", 12, "--processes", 2, "--out", out, "--resume"]
    for steps, stop, code, grace in ((6, signal.SIGINT, 130, 0), (18, signal.SIGKILL, -signal.SIGKILL, 20)):
        with started(command, grace, one_thread_each, start_new_session=True) as process:
            wait_until(lambda steps=steps: steps_logged(out) >= steps, process)
            os.killpg(process.pid, stop)
            assert "Traceback" not in process.communicate()[1]
            assert process.returncode == code
    resumed = succeed("train", photos, "--out", out, "--resume", in_process=True, team=team_of(2))
    assert "Resuming after step" in resumed.stderr
    assert steps_logged(out) == 48
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in (out, trained)), rtol=0, atol=1e-9)


def test_mistakes_exit_with_2_and_one_message(photos, team_of, tmp_path):
    out, refusal_here = tmp_path / "run", partial(refusal, in_process=True, team=team_of(2))
    (tmp_path / "t.csv").write_text("file,label\nsoil00.jpg,a\ngone.jpg,b\n")
    one_class = make_photos(tmp_path / "one", {"soil": (0, 0, 0)}, each=3)
    for words, message in [
        ([tmp_path / "nowhere"], "nowhere does not exist"),
        ([one_class], "only one class (soil)"),
        ([photos / "soil"], "pass a table of labels with --labels"),
        ([photos, "--model", "resnet81"], "Unknown model 'resnet81'"),
        ([photos, "--lr", "-1"], "--lr must be"),
    ]:
        said = refusal_here("train", *words, "--out", out)
        assert message in said and said.count("\n") == 1
        assert not out.exists()
    said = refusal("train", photos, "--labels", tmp_path / "t.csv", "--out", out)
    assert "gone.jpg" in said and "line 3" in said and not out.exists()
    assert "NaN" in refusal_here("train", photos, *TINY, "--lr", "1e30", "--out", out)


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(trained, photos, tmp_path):
    """On a real, small file system, mounted where only the command sees it."""
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or run([*private_mounts, "mount", "-t", "tmpfs", "x", tmp_path]).returncode:
        pytest.skip("this user cannot mount a file system")
    (disk := tmp_path / "disk").mkdir()
    room = sum(path.stat().st_size for path in trained.iterdir()) + 200_000
    script = (
        f'mount -t tmpfs -o size={room} small "{disk}" && cp -r "{trained}" "{disk}/run" && "$@"; code=$?; '
        f'cp -r "{disk}/run" "{tmp_path}/after"; exit $code'
    )
    train = [*OXTEAM, "train", photos, "--out", disk / "run", "--resume", "--epochs", 14]
    done = run([*private_mounts, "sh", "-c", script, "sh", *train])
    assert done.returncode == 2 and "the disk is full" in done.stderr and "Traceback" not in done.stderr
    for name in ("checkpoint.safetensors", "model.safetensors"):
        assert (tmp_path / "after" / name).read_bytes() == (trained / name).read_bytes()


@pytest.mark.slow
def test_the_demo_takes_a_new_folder_and_suggests_a_command_that_works(team_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("oxteam.cli.photographs.local_team", lambda workers, device: nullcontext(team_of(workers)))
    monkeypatch.setitem(digits.CHOICES, "epochs", 1)
    Path("runs/demo").mkdir(parents=True)
    suggested = shlex.split(succeed("demo", in_process=True).stdout.partition("try:")[2])
    assert suggested == ["oxteam", "predict", "runs/demo-2", "runs/demo-2/digits/test"]
    assert len(succeed(*suggested[1:], in_process=True).stdout.splitlines()) == 1 + 300


@pytest.mark.slow
def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    """In an environment that has the wheel, and borrows only the dependencies from this one."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    install = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python", "install", "--no-deps", PROJECT]
    subprocess.run(install, check=True, capture_output=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "oxteam" / "cli").is_dir()

    done = run([tmp_path / "env/bin/oxteam", "demo"], cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "runs/demo/result.json").read_text())
    assert result["test"]["accuracy"] > 0.95
    assert len(result["workers"]) == 2 and all(worker["samples"] for worker in result["workers"])
