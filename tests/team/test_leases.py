"""Which machines a training gets, beside jobs and other trainings."""

import json
import threading
from pathlib import Path

import pytest
import torch.nn.functional as F
from commands import wait_until
from labs import FOR_EVER
from toys import mlp, points

import oxteam
from oxteam.team.jobs.records import LaunchMode

# Its rows take time without taking a core, so every worker that it is granted is worth using.
SLOW_TRAINING = """
import json, time, torch, oxteam

class Slow(torch.utils.data.TensorDataset):
    def __getitem__(self, row):
        time.sleep(0.01)
        return super().__getitem__(row)

with oxteam.Team.connect() as team:
    rows, loss = Slow(torch.ones(48, 1), torch.ones(48, 1)), torch.nn.functional.mse_loss
    result = oxteam.fit(torch.nn.Linear(1, 1), rows, loss=loss, batch_size=48, slice_size=8, team=team, progress=False)
print(json.dumps(sorted(name for name, samples in result.samples.items() if samples)))
"""


@pytest.mark.slow
def test_a_training_keeps_off_the_cores_of_jobs_and_of_other_trainings(lab, jobs, capsys):
    jobs.wait_for_output(holder := jobs.add(*FOR_EVER), "started")
    order, second = [], None

    def train(name, on_step):
        with oxteam.Team.connect(lab.invite) as team:
            hooks = [lambda run: order.append(name), on_step]
            return oxteam.fit(mlp(), points(64), loss=F.cross_entropy, batch_size=32, callbacks=hooks, team=team)

    def start_second(run):
        nonlocal second
        if run.step == 1:
            assert jobs.shown(job := jobs.add("true"))["state"] == "queued" and jobs.cancel(job)
            (second := threading.Thread(target=train, args=("second", lambda run: None))).start()
            wait_until(lambda: "Every machine is busy" in capsys.readouterr().err)

    assert not train("first", start_second).samples.keys() & set(jobs.shown(holder)["machines"])
    second.join()
    assert order == ["first", "first", "second", "second"]


@pytest.mark.slow
def test_a_submitted_training_works_only_on_the_machine_that_it_was_given(lab, jobs, photos):
    tiny = ["--model", "test_resnet", "--no-pretrained", "--image-size", 32, "--batch-size", 16, "--slice-size", 8]
    train = ["oxteam", "train", photos, *tiny, "--epochs", 1, "--out", "run"]
    job = int(lab.invoke("boss", "submit", "--nodes", 1, "--data", photos, "--", *train))
    shown, output = jobs.finish(job)
    assert shown["state"] == "done", output
    assert Path("run/model.safetensors") in jobs.fetch(job, Path(), False)
    (given,) = shown["machines"]
    steps = [json.loads(line) for line in Path("run/steps.jsonl").read_text().splitlines()]
    assert {name for step in steps for name in step["samples"]} == {given}
    assert "is left out" not in output  # the other machine was not even measured


@pytest.mark.slow
def test_a_training_on_two_of_three_machines_works_on_both_and_on_no_other(lab, jobs):
    Path("train.py").write_text(SLOW_TRAINING)
    with lab.joined("spare"):
        shown, output = jobs.finish(jobs.add("train.py", nodes=2, cores=None, launch=LaunchMode.training))
    assert shown["state"] == "done" and len(shown["machines"]) == 2, output
    assert json.loads(output.splitlines()[-1]) == sorted(shown["machines"])
