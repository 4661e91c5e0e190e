"""A team, as users hold it."""

import atexit
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

from distributed import Client

from oxteam.errors import UserError, count, require_positive
from oxteam.team import INVITE_HOURS, leader
from oxteam.team.auth import credentials
from oxteam.team.auth.authority import TeamAuthority
from oxteam.team.auth.credentials import Membership
from oxteam.team.cluster.client import Cluster
from oxteam.team.handle import TeamHandle
from oxteam.team.local import LocalCluster
from oxteam.team.map import map_over
from oxteam.team.net.routing import SCHEDULER, RoutedSecurity
from oxteam.team.node import supervisor
from oxteam.team.system.limits import NodeLimits
from oxteam.team.tasks.client import TeamClient

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_START_SECONDS = 120  # for the leader's own worker


class Team(AbstractContextManager["Team"]):
    """Workers that share out jobs. Get one from `local`, `connect` or `lead`, and close it or use it in a `with`."""

    def __init__(self, handle: TeamHandle) -> None:
        self._handle, self._closed = handle, False
        self._leader: leader.Leader | None = None
        atexit.register(self.close)

    @classmethod
    def local(cls, workers: int | None = None, *, threads: int | None = None, device: str | None = None) -> Self:
        """Start `workers` workers on this machine; by default, as many as each job is measured to profit from.

        They share the cores equally, unless given `threads` each. They take the GPUs in turn, if there are any,
        unless given a `device` such as "cpu" or "cuda:1".
        """
        require_positive(workers=workers, threads=threads)
        with ExitStack() as cleanup:
            cluster = LocalCluster(workers, threads, None if device is None else str(device), cleanup)
            return cls(TeamHandle(cluster, None, cleanup.pop_all()))

    @classmethod
    def connect(cls, invite: str | os.PathLike[str] | None = None) -> Self:
        """Use a running team: that of `invite` (a token, a file or a team's name), or the one this machine is in."""
        membership = credentials.for_driver(None if invite is None else os.fspath(invite))
        with ExitStack() as cleanup:
            return cls(TeamHandle(_cluster_of(membership, cleanup), membership, cleanup.pop_all()))

    @classmethod
    def lead(
        cls,
        *,
        host: str | None = None,
        port: int | None = None,
        name: str | None = None,
        threads: int | None = None,
        device: str | None = None,
        work: bool = True,
        share_page: bool = False,
        browsers: bool = True,
        certificate: str | os.PathLike[str] | None = None,
        key: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Lead a team from this process until it is closed, as `oxteam lead` does."""
        limits = NodeLimits(threads, device, dedicated=True)
        web = leader.WebOptions(share_page, browsers, *(Path(file) if file else None for file in (certificate, key)))
        with ExitStack() as cleanup:
            leading = leader.Leader(host, port, name, web, cleanup)
            cluster = _cluster_of(membership := leading.membership, cleanup)
            if work:
                supervisor.Supervisor(membership, limits, cleanup)
                cluster.wait_until(lambda listed: any(w.machine == membership.name for w in listed), _START_SECONDS)
            team = cls(TeamHandle(cluster, membership, cleanup.pop_all()))
            team._leader = leading
            return team

    @property
    def workers(self) -> list[str]:
        """The workers' names."""
        return [worker.name for worker in self._cluster.workers()]

    @property
    def page(self) -> str | None:
        """The status page's address, if this object leads the team."""
        return self._link("page")

    @property
    def browser_link(self) -> str | None:
        """What a browser opens to compute kernels, if this object leads the team and admits them."""
        return self._link("browser")

    def status(self) -> dict[str, Any]:
        """What `oxteam status --json` prints."""
        shown = ("name", "machine", "device", "threads", "cores", "memory", "system", "address")
        membership = self._handle.membership
        return {
            "team": membership.team if membership else None,
            "leader": f"{membership.host}:{membership.port}" if membership else None,
            "workers": [{key: getattr(worker, key) for key in shown} for worker in self._cluster.workers()],
        }

    def wait_for(self, workers: int, *, timeout: float | None = None) -> None:
        """Wait until the team has that many workers."""
        if (present := len(self._cluster.wait_until(lambda listed: len(listed) >= workers, timeout))) < workers:
            raise UserError(f"After {timeout} s the team has {count(present, 'worker')}, not {workers}.")

    def invite(self, *, hours: float = INVITE_HOURS) -> str:
        """A token with which any number of machines can join for `hours`. On the leader's machine only."""
        self._require_leading()
        return TeamAuthority().invite(hours).token()

    def revoke(self, name: str) -> None:
        """Cut the machine `name` off, and void the invite that it joined with. On the leader's machine only."""
        self._require_leading()
        leader.revoke(name)

    def map(self, function: Callable[[Item], Answer], items: Iterable[Item]) -> list[Answer]:
        """`[function(item) for item in items]`, across the workers. An item whose worker is lost runs again."""
        return map_over(self._cluster, function, list(items))

    def client(self) -> Client:
        """A Dask client, whose tasks run on the cores that the queue grants. It closes with the team."""
        client = TeamClient(handle_of(self))
        self._handle.cleanup.callback(client.close)
        return client

    def close(self) -> None:
        """End every process that this object started. A team that was only connected to goes on."""
        self._closed = True
        atexit.unregister(self.close)
        self._handle.cleanup.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _cluster(self) -> Cluster:
        return handle_of(self).cluster

    def _link(self, page: str) -> str | None:
        return self._leader.link(page) if self._leader else None

    def _require_leading(self) -> None:
        certificate = TeamAuthority().read()["authority"]["certificate"]
        if (own := self._handle.membership) is None or own.identity.authority != certificate:
            raise UserError("This machine does not lead that team. Invite and revoke on its leader.")


def handle_of(team: Team) -> TeamHandle:
    """The way in for oxteam's other packages."""
    if team._closed:
        raise UserError("This team is closed. Start a new one, or use it inside its `with` block.")
    return team._handle


def one_worker_of(team: Team, worker: str) -> Team:
    """One of the workers, as a team of its own. Closing it leaves `team` open."""
    return Team(replace(handle_of(team), cleanup=ExitStack(), only=worker))


def _cluster_of(membership: Membership, cleanup: ExitStack) -> Cluster:
    return Cluster(
        RoutedSecurity(membership.identity, membership.leader), SCHEDULER, cleanup, membership.name, membership.greet
    )
