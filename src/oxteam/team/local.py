"""`Team.local`: a scheduler and workers on this machine alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

from oxteam import tls
from oxteam.errors import UserError
from oxteam.team.cluster.client import Cluster
from oxteam.team.cluster.scheduler import TeamScheduler, WorkerInfo
from oxteam.team.net import addresses
from oxteam.team.net.dask_tls import LOOPBACK, TeamSecurity, quieten_dask
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.node.supervisor import HostProcess
from oxteam.team.system.resources import Seat


class LocalCluster(Cluster):
    """A team of this machine alone. It listens on loopback, and admits only a key that is made for it."""

    is_local = True

    def __init__(self, workers: int | None, threads: int | None, device: str | None, held: ExitStack) -> None:
        self.fixed_size, self.threads, self.device = workers is not None, threads, device
        self._size = 0
        # In a session of its own, it can tidy up even after the caller's whole group is killed.
        self._host = HostProcess(own_session=True)
        held.callback(self._host.stop)
        quieten_dask()
        identity = tls.Authority.create().new_identity()
        head, loop = TeamScheduler(TeamSecurity(identity)), BackgroundLoop("oxteam-scheduler")
        held.callback(loop.close)
        # A paused caller (Ctrl-Z, a closed lid) must not lose its workers.
        self._address = loop.submit(head.open(LOOPBACK, addresses.ANY_PORT, evict_silent=False)).result()
        held.callback(lambda: loop.submit(head.shut()).result())
        held.callback(self._host.stop)
        super().__init__(identity, lambda: self._address, held)
        self.grow_to(workers or 1)

    @contextmanager
    def leasing(self, notify: Callable[[str], None] | None) -> Iterator[None]:
        yield  # nobody else can use it

    def preload(self, imports: Sequence[str]) -> None:
        self._host.order(preload=list(imports))

    def grow_to(self, size: int) -> None:
        """Add workers until there are `size`."""
        while self._size < size:
            self._size += 1
            seat = Seat(f"worker-{self._size}", self.device, self.threads)
            self._host.order(scheduler=self._address, identity=asdict(self.security.identity), seat=vars(seat))

    def workers(self) -> list[WorkerInfo]:
        entries = super().workers()
        while len(entries) < self._size:
            if self._host.process.poll() is not None:
                raise UserError("The process that holds this team's workers has ended. Start a new team.")
            entries = self.wait_until(lambda entries: len(entries) >= self._size, 0.5)
        return entries
