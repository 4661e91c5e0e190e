"""The environment variables that tell a job what it was given."""

import os
from collections.abc import Mapping
from typing import Any

import psutil

from oxteam.team.cluster.lease import JOB_VARIABLE
from oxteam.team.jobs.records import ResourceRequest, Resources
from oxteam.team.system.resources import THREAD_VARIABLES


def for_job(job: int, team: str, share: Resources) -> dict[str, str]:
    numbers = [int(gpu.partition(":")[2]) for gpu in share.gpus if gpu.startswith("cuda:")]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # the machine's own numbers count within these
    return {
        JOB_VARIABLE: str(job),
        "OXTEAM_TEAM": team,
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": os.environ.get("PYTHONIOENCODING", "utf-8:surrogateescape"),  # as its log is kept
        "CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[n] if visible else str(n) for n in numbers) or "-1",
        **dict.fromkeys(THREAD_VARIABLES, str(share.cores)),
    }


def for_ranks(
    ids: Mapping[str, int], request: ResourceRequest, share: Resources, host: str, rendezvous: list[Any]
) -> list[dict[str, str]]:
    """As torchrun sets them, for this machine's processes: one a GPU, or one."""
    here, node = max(1, request.gpus), ids["node"]
    shared = {
        "MASTER_ADDR": rendezvous[0],
        "MASTER_PORT": rendezvous[1],
        "WORLD_SIZE": request.nodes * here,
        "LOCAL_WORLD_SIZE": here,
        "GROUP_RANK": node,
        "NODE_RANK": node,
        "GROUP_WORLD_SIZE": request.nodes,
        "TORCHELASTIC_RUN_ID": ids["job"],
        "TORCHELASTIC_RESTART_COUNT": ids["attempt"] - 1,
        **dict.fromkeys(THREAD_VARIABLES, max(1, share.cores // here)),
    }
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            shared |= {"GLOO_SOCKET_IFNAME": name, "TP_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    if not request.gpus:
        shared["ACCELERATE_USE_CPU"] = "true"  # or Accelerate would have each rank train alone
    ranks = (shared | {"RANK": node * here + local, "LOCAL_RANK": local} for local in range(here))
    return [{name: str(value) for name, value in rank.items()} for rank in ranks]
