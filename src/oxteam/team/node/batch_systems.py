"""Workers from a batch system. dask-jobqueue writes the directives and submits; each batch job runs `oxteam join`."""

import asyncio
import math
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from oxteam.errors import UserError, missing_extra

_JOB_ID = {"slurm": "${SLURM_JOB_ID}", "pbs": "${PBS_JOBID%%.*}"}


@dataclass(frozen=True)
class BatchRequest:
    system: str  # slurm or pbs
    cores: int
    memory: int
    seconds: float
    gpus: int = 0
    queue: str | None = None
    account: str | None = None
    resources: str | None = None
    directives: Sequence[str] = ()
    setup: Sequence[str] = ()


def batch_job(request: BatchRequest, token: str) -> Any:
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        from dask_jobqueue.pbs import PBSJob
        from dask_jobqueue.slurm import SLURMJob
    except ImportError as error:
        raise UserError(f"Hiring {missing_extra('batch')}") from error
    if signal.getsignal(signal.SIGINT) is not on_interrupt:  # importing it makes Ctrl-C exit with status 0
        signal.signal(signal.SIGINT, on_interrupt)
    for text in filter(None, (request.queue, request.account, request.resources, *request.directives)):
        if not text.isprintable():
            raise UserError(f"{text!r} would not stay on one line of the batch script. Remove its line break.")
    if request.resources and request.system != "pbs":
        raise UserError("--resources is for PBS. For Slurm, use --directive.")
    seconds, directives = math.ceil(request.seconds), [*request.directives]
    settings: dict[str, Any] = {}
    if request.system == "slurm":
        directives += [f"--gres=gpu:{request.gpus}"] * bool(request.gpus)
    else:
        gpus = f":ngpus={request.gpus}" if request.gpus else ""
        chunk = f"select=1:ncpus={request.cores}:mem={math.ceil(request.memory / 2**20)}mb{gpus}"
        settings["resource_spec"] = request.resources or chunk
    job = (SLURMJob if request.system == "slurm" else PBSJob)(
        scheduler="unused",
        name="oxteam",
        job_name="oxteam",
        cores=request.cores,
        processes=1,
        memory=request.memory,
        walltime=f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}",
        queue=request.queue,
        account=request.account,
        job_extra_directives=directives,
        # A home on the node: keys stay off shared disks, and the invite out of the list of processes.
        job_script_prologue=[
            *request.setup,
            'export OXTEAM_HOME="$(mktemp -d)"',
            "trap 'rm -rf \"$OXTEAM_HOME\"' EXIT",
            f'echo {shlex.quote(token)} > "$OXTEAM_HOME/invite"',
        ],
        **settings,
    )
    join = shlex.join([sys.executable, "-m", "oxteam", "join", "--dedicated", "--memory", str(request.memory)])
    share = f"--threads {request.cores} --device cpu" if not request.gpus else f"--cores {request.cores}"
    job._command_template = f'{join} {share} --name "{request.system}-{_JOB_ID[request.system]}" "$OXTEAM_HOME/invite"'
    return job


def run_batch_jobs(request: BatchRequest, token: str, workers: int, submitted: Callable[[str], None]) -> None:
    """Submit the batch jobs, wait until interrupted, then cancel them."""
    jobs = [batch_job(request, token) for _ in range(workers)]
    if not shutil.which(program := jobs[0].submit_command.split()[0]):
        raise UserError(f"{program} is not on this machine. Run this on the cluster's login node, with --team INVITE.")

    async def submit_and_wait() -> None:
        try:
            for job in jobs:
                await job.start()
                submitted(job.job_id)
            await asyncio.Event().wait()
        except RuntimeError as error:
            said = " ".join(str(error).rpartition("stderr:")[2].split())
            raise UserError(f"{program} refused the job: {said}. `--print` shows the script.") from error
        finally:
            for job in jobs:
                await job.close()

    os.umask(0o077)  # the script passes through a temporary file, and holds the invite
    asyncio.run(submit_and_wait())
