"""Two network namespaces with no shared disk: scripts written for torchrun, and the doctor."""

import json
import re
import shutil
from pathlib import Path

import namespaces
import pytest
import torch
from commands import succeed
from labs import Lab, hiding

from oxteam.team.jobs.records import LaunchMode

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def wired(tmp_path_factory):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    private = shutil.copytree(EXAMPLES, tmp_path_factory.mktemp("private") / "work")
    with namespaces.Switch() as switch, Lab(tmp_path_factory.mktemp("wired"), switch.plug_in_this_process()) as lab:
        lab.lead("--no-work")
        machines = {name: switch.add_machine(name) for name in "ab"}
        for name, machine in machines.items():
            lab.join(name, prefix=[*machine.prefix, *hiding(private)], env={"HF_HUB_OFFLINE": "1"})
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(private)
            yield lab, machines


@pytest.mark.slow
@pytest.mark.parametrize("script", ["ddp_script.py", "accelerate_script.py"])
def test_an_unchanged_script_trains_as_one(wired, tmp_path, script):
    lab, jobs = wired[0], wired[0].queue()
    job = int(lab.invoke("boss", "submit", "--nodes", 2, "--", "python", script))
    shown, output = jobs.finish(job)
    assert shown["state"] == "done", output
    weights = dict(re.findall(r"^\[rank (\d)\] rank \1 of 2: weights (.*)", output, re.MULTILINE))
    assert weights["0"] == weights["1"]
    assert jobs.fetch(job, tmp_path, False) == [tmp_path / "model.pt"]
    torch.testing.assert_close(torch.load(tmp_path / "model.pt")["weight"], torch.ones(1, 4), atol=1e-3, rtol=0)


def test_ranks_get_torchruns_environment_and_keep_their_own_files(wired, tmp_path):
    jobs = wired[0].queue()
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR GLOO_SOCKET_IFNAME"
    shown, _ = jobs.finish(jobs.add("sh", "-c", f"printenv {names} > seen", nodes=2, launch=LaunchMode.ranks))
    master = wired[1][shown["machines"][0]].address
    seen = [file.read_text().split() for file in jobs.fetch(shown["id"], tmp_path, False)]
    assert seen == [[rank, "0", "2", "1", master, "eth0"] for rank in "01"]


def test_one_failing_rank_stops_all_and_is_named(wired):
    jobs, script = wired[0].queue(), "[ $RANK = 0 ] && exec tail -f /dev/null; echo out of cheese; exit 7"
    shown, _ = jobs.finish(jobs.add("sh", "-c", script, nodes=2, launch=LaunchMode.ranks))
    assert (shown["state"], shown["exit_code"]) == ("failed", 7)
    assert shown["reason"] == f"rank 1 exited with 7 on {shown['machines'][1]}: out of cheese"


@pytest.mark.slow
def test_the_doctor_measures_links_and_finds_one_that_is_relayed(wired):
    lab, machines = wired
    machines["a"].limit("100mbit")
    # "b" can neither dial the team's ports on "a", nor be called back by it.
    for ports in (f"dport {lab.port}-{lab.port + 31}", f"sport {lab.port + 20}-{lab.port + 31}"):
        machines["b"].run(*f"ip rule add to {machines['a'].address} ipproto tcp {ports} prohibit".split())
    found = json.loads(succeed("doctor", "--json", env=lab.home("boss")).stdout)
    assert {machine["name"]: machine["devices"]["cpu"] for machine in found["machines"]} == dict.fromkeys(
        ["a", "b", "boss"]
    )
    links = {link["from"] + link["to"]: link for link in found["links"]}
    assert 0 < links["ab"]["megabits"] < 130 and links["ab"]["route"] == "direct"
    assert links["ba"]["megabits"] and links["ba"]["route"] == "relay"
    cures = {finding["problem"][:18]: finding["cure"] for finding in found["findings"] if finding["machine"] == "a"}
    assert f"ufw allow {lab.port}:{lab.port + 31}/tcp" in cures["Its traffic with b"]
    assert any("--sync-every" in cure for cure in cures.values())
