"""The client that `team.client()` returns."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import dask
from dask.sizeof import sizeof
from distributed import Client

from oxteam.team.handle import TeamHandle
from oxteam.team.tasks.cluster import TaskCluster

_LARGEST_KEPT = 1_000_000_000
_SCATTERED_BY_ITEM = dict, list, tuple, set, frozenset, range


class TeamClient(Client):
    """Closing it ends its cluster too."""

    def __init__(self, team: TeamHandle) -> None:
        with ExitStack() as unless_started:
            self._team_cluster = unless_started.enter_context(ExitStack())
            cluster = TaskCluster(team, self._team_cluster)
            super().__init__(cluster.address, security=team.cluster.security)
            unless_started.pop_all()

    def scatter(self, data: Any, *arguments: Any, **keywords: Any) -> Any:
        """Dask loses scattered data with its worker, and joblib scatters every array. So one object becomes a task."""
        is_placed = arguments or keywords.get("workers") or keywords.get("broadcast")
        if is_placed or isinstance(data, _SCATTERED_BY_ITEM) or sizeof(data) > _LARGEST_KEPT:
            return super().scatter(data, *arguments, **keywords)
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": 2 * _LARGEST_KEPT}):
            future = self.submit(_Kept(data), pure=False)

        async def awaitable() -> Any:
            return future

        return awaitable() if keywords.get("asynchronous") or self.asynchronous else future

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        with self._team_cluster:
            return super().close(*arguments, **keywords)


@dataclass(frozen=True, eq=False, repr=False)
class _Kept:
    data: Any

    def __call__(self) -> Any:
        return self.data
