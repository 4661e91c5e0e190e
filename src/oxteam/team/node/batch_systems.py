"""Workers from a batch system. dask-jobqueue writes the directives and submits; each batch job runs `oxteam join`."""

import asyncio
import math
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from oxteam.errors import UserError, missing_extra

_JOB_ID = {"slurm": "${SLURM_JOB_ID}", "pbs": "${PBS_JOBID%%.*}"}


@dataclass(frozen=True)
class Order:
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


def batch_job(order: Order, token: str) -> Any:
    try:
        from dask_jobqueue.pbs import PBSJob
        from dask_jobqueue.slurm import SLURMJob
    except ImportError as error:
        raise UserError(f"Hiring {missing_extra('batch')}") from error
    for text in filter(None, (order.queue, order.account, order.resources, *order.directives)):
        if not text.isprintable():
            raise UserError(f"{text!r} would not stay on one line of the batch script. Remove its line break.")
    if order.resources and order.system != "pbs":
        raise UserError("--resources is for PBS. For Slurm, use --directive.")
    seconds, directives = math.ceil(order.seconds), [*order.directives]
    settings: dict[str, Any] = {}
    if order.system == "slurm":
        directives += [f"--gres=gpu:{order.gpus}"] * bool(order.gpus)
    else:
        chunk = f"select=1:ncpus={order.cores}:mem={math.ceil(order.memory / 2**20)}mb" + f":ngpus={order.gpus}" * bool(
            order.gpus
        )
        settings["resource_spec"] = order.resources or chunk
    job = (SLURMJob if order.system == "slurm" else PBSJob)(
        scheduler="unused",
        name="oxteam",
        job_name="oxteam",
        cores=order.cores,
        processes=1,
        memory=order.memory,
        walltime=f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}",
        queue=order.queue,
        account=order.account,
        job_extra_directives=directives,
        # A home on the node: keys stay off shared disks, and the invite out of the list of processes.
        job_script_prologue=[
            *order.setup,
            'export OXTEAM_HOME="$(mktemp -d)"',
            "trap 'rm -rf \"$OXTEAM_HOME\"' EXIT",
            f'echo {shlex.quote(token)} > "$OXTEAM_HOME/invite"',
        ],
        **settings,
    )
    join = shlex.join([sys.executable, "-m", "oxteam", "join", "--dedicated", "--memory", str(order.memory)])
    share = f"--threads {order.cores} --device cpu" if not order.gpus else f"--cores {order.cores}"
    job._command_template = f'{join} {share} --name "{order.system}-{_JOB_ID[order.system]}" "$OXTEAM_HOME/invite"'
    return job


def hire(order: Order, token: str, workers: int, submitted: Callable[[str], None]) -> None:
    """Keep the batch jobs until interrupted, then cancel them."""
    jobs = [batch_job(order, token) for _ in range(workers)]
    if not shutil.which(program := jobs[0].submit_command.split()[0]):
        raise UserError(f"{program} is not on this machine. Run this on the cluster's login node, with --team INVITE.")

    async def keep() -> None:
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
    asyncio.run(keep())
