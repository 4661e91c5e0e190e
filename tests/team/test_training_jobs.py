"""`oxteam train` as a job: its checkpoint is kept on the leader, and its time limit ends it well."""

import json
from pathlib import Path

import pytest
import torch
from commands import succeed, wait_until
from labs import Lab
from safetensors.torch import load_file

from oxteam.team.jobs.training import RunFolder, resuming

TINY = ["--model", "test_resnet", "--no-pretrained", "--image-size", 32, "--batch-size", 16, "--slice-size", 8]


@pytest.mark.parametrize(
    ("words", "inside"),
    [
        (["--out", "runs/a"], "runs/a"),
        (["--out=./a=b"], "a=b"),
        (["--out", "/shared/a"], None),
        (["--out", "../a"], None),
    ],
)
def test_only_a_run_within_the_jobs_folder_is_copied(tmp_path, words, inside):
    assert RunFolder(tmp_path, ["oxteam", "train", *words]).path == (inside and tmp_path / inside)
    assert resuming(["--overwrite", *words]) == [*words, "--resume"]


@pytest.mark.slow
def test_a_training_goes_on_from_the_leaders_checkpoint_when_its_machine_is_lost(photos, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    flags = [*TINY, "--epochs", 12]
    with Lab(tmp_path, machine_silence=3, long_poll=0.5, queue_tick=0.1) as lab:
        lab.lead("--no-work")
        lab.join("first")
        job = int(
            lab.invoke("boss", "submit", "--data", photos, "--", "oxteam", "train", photos, *flags, "--out", "run")
        )
        (jobs := lab.queue()).wait_for_output(job, "epoch 4 ")
        lab.kill("first")
        lab.join("second")
        shown, output = jobs.finish(job)
        assert (shown["state"], shown["machines"]) == ("done", ["second"]), output
        assert "first was lost; going on from its last checkpoint" in output and "Resuming after step" in output
        jobs.fetch(job, Path(), False)
        wait_until(lambda: not [*(tmp_path / "boss/leader/checkpoints").iterdir()])
    succeed("train", photos, *flags, "--processes", 1, "--out", "unbroken", env={"OXTEAM_CORES": "1"})
    steps = [Path(run, "steps.jsonl").read_text().splitlines() for run in ("run", "unbroken")]
    assert [json.loads(line)["step"] for line in steps[0]] == [*range(1, len(steps[1]) + 1)]
    ours, unbroken = (load_file(f"{run}/model.safetensors") for run in ("run", "unbroken"))
    torch.testing.assert_close(ours, unbroken, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "length", [["--epochs", 100_000], ["--time", "8h", "--epochs", 100_000]], ids=["epochs", "timed"]
)
def test_a_training_that_meets_its_limit_ends_with_a_model_and_a_report(lab, jobs, photos, length):
    train = ["oxteam", "train", photos, *TINY, *length, "--out", "run"]
    job = int(lab.invoke("boss", "submit", "--nodes", 1, "--time", "25s", "--data", photos, "--", *train))
    shown, output = jobs.finish(job)
    assert shown["state"] == "done", output
    assert {"model.safetensors", "report.html"} <= {file.name for file in jobs.fetch(job, Path(), False)}
    result = json.loads(Path("run/result.json").read_text())
    assert result["steps"] and result["paused"] == ("--time" not in length)
