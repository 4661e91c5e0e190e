"""What oxteam's other packages may use of a team. None of it is public."""

import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

from distributed.comm import get_address_host

from oxteam.report.run_status import RunStatus, current_run
from oxteam.team.auth.credentials import Membership
from oxteam.team.cluster.client import Cluster
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.local import LocalCluster


@dataclass(frozen=True)
class TeamHandle:
    cluster: Cluster
    membership: Membership | None  # None for `Team.local`
    cleanup: ExitStack  # unwound when the team closes
    only: str | None = None  # the one worker that this view of the team is limited to

    @property
    def machine(self) -> str | None:
        """This machine's name in a team of several."""
        return self.membership.name if self.membership else None

    @property
    def local(self) -> LocalCluster | None:
        """The cluster, if it is this machine alone and so can be resized."""
        return self.cluster if isinstance(self.cluster, LocalCluster) else None

    def leads(self, worker: WorkerInfo) -> bool:
        """Whether it is on the leader's machine."""
        return self.membership is not None and get_address_host(worker.address) == self.membership.host

    def showing(self, out: Path | None, model: str = "") -> AbstractContextManager[RunStatus]:
        """Show a training on the status page, unless it is a stage of one that is shown already."""
        if run := current_run():
            run.model = run.model or model
            return nullcontext(run)
        name = out.absolute().name if out else Path(sys.argv[0]).name if sys.argv[0].endswith(".py") else "fit"
        return self.cluster.showing(RunStatus(name, model, out))

    def granted(self) -> list[WorkerInfo]:
        """The workers that may be used now."""
        return [worker for worker in self.cluster.granted() if self.only in (None, worker.name)]
