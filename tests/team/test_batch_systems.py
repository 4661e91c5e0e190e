"""Workers from batch systems: Slurm for real, inside a network namespace; PBS by its script alone."""

import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import namespaces
import pytest
from commands import OXTEAM, run, started, wait_until
from labs import Lab

from oxteam import UserError
from oxteam.team.node import batch_systems

SETTINGS = """
ClusterName=test
SlurmctldHost=node({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=node NodeAddr={address} CPUs=2 RealMemory=8000
PartitionName=short Nodes=node Default=YES
"""


@pytest.fixture
def slurm(tmp_path):
    """Its login node's prefix and environment, and a lab that its node can reach."""
    if reason := namespaces.unavailable() or (
        not all(map(shutil.which, ["slurmctld", "slurmd", "munged"])) and "needs Slurm"
    ):
        pytest.skip(reason)
    with namespaces.Switch() as switch, Lab(tmp_path, switch.plug_in_this_process()) as lab, ExitStack() as daemons:
        node = switch.add_machine("node")
        (tmp_path / "slurm.conf").write_text(SETTINGS.format(folder=tmp_path, address=node.address))
        (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but looking for one would fail
        (tmp_path / "spool").mkdir()
        (tmp_path / "munge.key").write_bytes(bytes(range(64)))
        prefix = [*node.prefix, "unshare", "--uts", "sh", "-c", 'hostname node && exec "$@"', "sh"]
        env = {"SLURM_CONF": str(tmp_path / "slurm.conf")}
        log = daemons.enter_context((tmp_path / "slurm.log").open("w"))
        files = [f"--{kind}-file={tmp_path}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        munge = [
            "munged",
            "--foreground",
            "--force",
            f"--origin={node.address}",
            f"--socket={tmp_path}/munge.socket",
            *files,
        ]
        for daemon in (munge, ["slurmctld", "-D"], ["slurmd", "-D"]):
            process = daemons.enter_context(started([*prefix, *daemon], 20, env, stdout=log, stderr=log))
            daemons.callback(lambda process=process: (process.terminate(), process.wait()))
            wait_until((tmp_path / "munge.socket").exists, process)
        lab.lead("--no-work")
        yield prefix, env, lab


def test_slurm_jobs_join_work_and_are_cancelled(slurm, tmp_path, monkeypatch):
    prefix, env, lab = slurm
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    hire = [*prefix, *OXTEAM, "hire", "slurm", "--cores", 1, "--memory", "1GB", "--time", "10m", "--team", lab.invite]
    refused = run([*hire, "--queue", "none-such"], env=env)
    assert refused.returncode == 2 and "invalid partition" in refused.stderr.lower()

    with started([*hire, "--workers", 2, "--queue", "short"], 20, env) as process:
        names = {f"slurm-{process.stdout.readline().strip()}" for _ in range(2)}
        jobs = lab.queue()
        shown, _ = jobs.finish(jobs.add("true", nodes=2))
        assert shown["state"] == "done" and set(shown["machines"]) == names
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].count("\n") == 1 and process.returncode == 0
    wait_until(lambda: not run([*prefix, "squeue", "--noheader"], env=env).stdout)
    wait_until(lambda: not lab.workers())


def test_the_pbs_script_has_qsubs_documented_directives():
    request = batch_systems.BatchRequest(
        "pbs", 8, 2**34, 5400, 1, "long", "weeds", directives=["-m n"], setup=["module load cuda"]
    )
    script = batch_systems.batch_job(request, "oxteam1abc").job_script()
    directives = [line.removeprefix("#PBS ") for line in script.splitlines() if line.startswith("#PBS")]
    resources = ["-l select=1:ncpus=8:mem=16384mb:ngpus=1", "-l walltime=01:30:00"]
    assert directives == ["-N oxteam", "-q long", "-A weeds", *resources, "-m n"]
    assert (
        script.rindex("#PBS") < script.index("module load cuda") < script.index("oxteam join")
    )  # qsub stops at a command
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)

    for_torque = batch_systems.BatchRequest("pbs", 4, 2**33, 60, resources="nodes=1:ppn=4,mem=8gb")
    assert "#PBS -l nodes=1:ppn=4,mem=8gb\n" in batch_systems.batch_job(for_torque, "oxteam1abc").job_script()
    with pytest.raises(UserError, match="line break"):
        batch_systems.batch_job(batch_systems.BatchRequest("pbs", 1, 2**30, 60, queue="a\nrm x"), "oxteam1abc")


def test_writing_a_job_leaves_ctrl_c_as_it_was():
    code = "import signal; from oxteam.team.node.batch_systems import BatchRequest, batch_job\n"
    code += "batch_job(BatchRequest('pbs', 1, 2**30, 60), 'oxteam1abc'); signal.raise_signal(signal.SIGINT)"
    assert "KeyboardInterrupt" in run([sys.executable, "-c", code]).stderr
