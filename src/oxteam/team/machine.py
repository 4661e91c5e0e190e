"""What this machine offers, within the limits of its container or batch job."""

import psutil
from dask.system import cpu_count
from distributed.system import memory_limit


def cores() -> int:
    """Physical cores that we may use: a core's second thread adds little to dense arithmetic."""
    allowed = int(cpu_count())
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def free_memory() -> int:
    return min(psutil.virtual_memory().available, int(memory_limit()))
