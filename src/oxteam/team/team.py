"""A team, as users hold it."""

import atexit
from dataclasses import dataclass
from typing import Self

from oxteam.errors import UserError, require_positive
from oxteam.team.cluster import Cluster


@dataclass(frozen=True)
class Wishes:
    """What the user fixed about a team. Each job measures and chooses what is None."""

    workers: int | None
    threads: int | None
    device: str | None


class Team:
    """Workers that share out jobs. Make one with `Team.local`, and close it or use it in a `with`."""

    def __init__(self, cluster: Cluster, wishes: Wishes) -> None:
        self._open_cluster: Cluster | None = cluster
        self._wishes = wishes
        atexit.register(self.close)

    @classmethod
    def local(cls, workers: int | None = None, *, threads: int | None = None, device: str | None = None) -> Self:
        """Start `workers` workers on this machine; by default, as many as each job is measured to profit from.

        They share the cores equally, unless given `threads` each. They take the GPUs in turn, if there are any,
        unless given a `device` such as "cpu" or "cuda:1".
        """
        require_positive(workers=workers, threads=threads)
        team = cls(Cluster(), Wishes(workers, threads, None if device is None else str(device)))
        team._cluster.grow_to(workers or 1)
        return team

    @property
    def workers(self) -> list[str]:
        """The workers' names."""
        return self._cluster.workers()

    def close(self) -> None:
        """End every process that the team started."""
        cluster, self._open_cluster = self._open_cluster, None
        if cluster is not None:
            atexit.unregister(self.close)
            cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _cluster(self) -> Cluster:
        if self._open_cluster is None:
            raise UserError("This team is closed. Start a new one, or use it inside its `with` block.")
        return self._open_cluster
