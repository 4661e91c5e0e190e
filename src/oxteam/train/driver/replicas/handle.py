"""One trainer, as the driver knows it."""

from dataclasses import dataclass, field

from oxteam.team.executors.pool import Executor
from oxteam.team.executors.runtime import Together
from oxteam.train import protocol as m
from oxteam.train.planner.load_balance import Throughput


@dataclass(eq=False)
class ReplicaHandle:
    executor: Executor
    is_set_up: bool = False  # once it has been sent the model
    ready: m.Ready | None = None  # once it has loaded the model
    is_late: bool = False  # the run did not wait for it
    sat_out: str = ""  # why it was last left out
    unsent: m.Commit | None = None  # goes with the next message, as each one costs both sides time
    throughput: Throughput = field(default_factory=Throughput)

    @property
    def name(self) -> str:
        return self.executor.name

    @property
    def machine(self) -> str:
        return self.executor.worker.machine

    @property
    def device(self) -> str:
        return self.ready.device if self.ready else ""

    @property
    def speed(self) -> float:
        """Samples a second; 0 until that is known."""
        return 1 / seconds if (seconds := self.throughput.seconds_per_sample) else 0.0

    def send(self, message: object) -> None:
        commit, self.unsent = self.unsent, None
        self.executor.send(message if commit is None else Together((commit, message)))

    def flush(self) -> None:
        if commit := self.unsent:
            self.unsent = None
            self.executor.send(commit)
