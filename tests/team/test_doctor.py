"""The doctor's findings, from facts. test_across_machines.py runs it on a team."""

from dataclasses import replace

import pytest

from oxteam.team.auth import versions
from oxteam.team.doctor import facts, findings
from oxteam.team.system.gpus import DeviceTrial

VERSIONS = versions.installed()
HEALTHY = facts.Facts(
    "Linux", VERSIONS, 4, 16 * 10**9, 8 * 10**9, "cache", 10**11, DeviceTrial([], {"cpu": None}, "12.8"), None
)


@pytest.mark.parametrize(
    "changes, problem, cure",
    [
        (
            {"trial": DeviceTrial(["GTX 980"], {"cpu": None, "cuda:0": "no kernel image"}, "12.8")},
            "no kernel image",
            "older CUDA",
        ),
        ({"trial": DeviceTrial(["RTX 4070"], {"cpu": None}, None)}, "built without CUDA", "pytorch.org"),
        ({"trial": DeviceTrial(["RTX 4070"], {"cpu": None}, "12.8")}, "does not see it", "driver"),
        ({"trial": DeviceTrial([], {"cpu": "Illegal instruction"}, None)}, "torch does not run", "pip install"),
        ({"versions": VERSIONS | {"torch": "1.13.0"}}, "versions", "pip install"),
        ({"free_memory": 10**9}, "1.0 GB of memory", "Close programs"),
        ({"free_disk": 10**8}, "100 MB is free", "OXTEAM_HOME"),
        ({"sleeps_after": 1200, "system": "Windows"}, "after 20 idle minutes", "powercfg"),
    ],
)
def test_each_finding_has_its_cure(changes, problem, cure):
    assert not [*findings.of_machine("m", HEALTHY, VERSIONS)]
    (finding,) = findings.of_machine("m", replace(HEALTHY, **changes), VERSIONS)
    assert problem in finding.problem and cure in finding.cure


@pytest.mark.parametrize(
    "system, answers, seconds",
    [
        ("Linux", {"sleep-inactive-ac-type": "'suspend'", "sleep-inactive-ac-timeout": "900"}, 900),
        ("Linux", {"sleep-inactive-ac-type": "'nothing'", "IdleActionUSec": 's "ignore"\nt 1800000000'}, None),
        ("Linux", {"IdleActionUSec": 's "suspend"\nt 1800000000'}, 1800),
        ("Darwin", {"custom": "Battery Power:\n sleep 1\nAC Power:\n displaysleep 5\n sleep 10"}, 600),
        ("Darwin", {"custom": "AC Power:\n sleep 0"}, None),
        ("Windows", {"STANDBYIDLE": "Max: 0xffffffff\nAC: 0x00000708\nDC: 0x00000384"}, 1800),
    ],
)
def test_sleep_settings_are_read(system, answers, seconds):
    assert facts.sleeps_after(system, lambda *command: answers.get(command[-1], "")) == seconds
