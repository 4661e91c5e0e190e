"""`Team.local`: a scheduler and workers on this machine alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

from oxteam import tls
from oxteam.errors import UserError
from oxteam.team.cluster.client import Cluster
from oxteam.team.cluster.scheduler import TeamScheduler, WorkerInfo
from oxteam.team.net.dask_tls import TeamSecurity, quieten_dask
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.node.supervisor import DaemonProcess
from oxteam.team.system.resources import WorkerSpec


class LocalCluster(Cluster):
    """A team of this machine alone. It listens on loopback, and admits only a key that is made for it."""

    is_local = True

    def __init__(self, workers: int | None, threads: int | None, device: str | None, cleanup: ExitStack) -> None:
        self.fixed_size, self.threads, self.device = workers is not None, threads, device
        self._size = 0
        # In a session of its own, it can tidy up even after the driver's whole group is killed.
        self._daemon = DaemonProcess(own_session=True)
        cleanup.callback(self._daemon.stop)
        quieten_dask()
        identity = tls.Authority.create().new_identity()
        scheduler, loop = TeamScheduler(TeamSecurity(identity)), BackgroundLoop("oxteam-scheduler")
        cleanup.callback(loop.close)
        # A paused driver (Ctrl-Z, a closed lid) must not lose its workers.
        address = loop.submit(scheduler.open(evict_silent=False)).result()
        cleanup.callback(lambda: loop.submit(scheduler.shutdown()).result())
        cleanup.callback(self._daemon.stop)
        super().__init__(TeamSecurity(identity), address, cleanup)
        self.grow_to(workers or 1)

    @contextmanager
    def leasing(self, notify: Callable[[str], None] | None) -> Iterator[None]:
        yield  # nobody else can use it

    def preload(self, imports: Sequence[str]) -> None:
        self._daemon.send(preload=list(imports))

    def grow_to(self, size: int) -> None:
        """Add workers until there are `size`."""
        while self._size < size:
            self._size += 1
            spec = WorkerSpec(f"worker-{self._size}", self.device, self.threads)
            self._daemon.send(scheduler=self._scheduler, identity=asdict(self.security.identity), worker=vars(spec))

    def workers(self) -> list[WorkerInfo]:
        workers = super().workers()
        while len(workers) < self._size:
            if self._daemon.process.poll() is not None:
                raise UserError("The process that holds this team's workers has ended. Start a new team.")
            workers = self.wait_until(lambda workers: len(workers) >= self._size, 0.5)
        return workers
