"""Which workers of a local team take part in a run."""

from collections.abc import Callable

from oxteam.errors import count
from oxteam.team.system import resources
from oxteam.train import protocol as m
from oxteam.train.core.batches import MicroBatch
from oxteam.train.driver.replicas.group import ReplicaGroup
from oxteam.train.planner import local_sizing
from oxteam.train.planner.load_balance import idle_workers_advice


class OneMachine:
    """If the user gave a number of workers, all take part. Otherwise, as many as are measured to be fastest."""

    def __init__(
        self, replicas: ReplicaGroup, dataset: str, sample: MicroBatch, run_size: local_sizing.RunSize
    ) -> None:
        assert replicas.team.local is not None
        self._replicas, self._cluster = replicas, replicas.team.local
        self._dataset, self._sample, self._run_size = dataset, sample, run_size
        self._wanted: int | None = None if self._cluster.fixed_size or replicas.team.only else 1
        self._activations = m.ExpectActivations(0, 0, 0)
        self._told: list[object] = []  # the members that have the settings
        every = replicas.spec.sync_config.every
        self.sync_every = 1 if every == "auto" else every
        self.largest_slice = run_size.slice_size

    def gather(self, check: Callable[[], bool]) -> None:
        replicas = self._replicas
        self._wait_for_all()
        estimate = replicas.ask(m.MeasureMemory(self._dataset, self._sample), m.MemoryEstimate)
        first = next(iter(replicas.active.values()))
        sharing = sum(member.device == first.device for member in replicas.active.values())
        place = "this machine" if first.device == "cpu" else first.device
        local_sizing.check_fit(estimate.footprint, len(self._sample.rows), sharing, estimate.free_memory, place)
        self._activations = estimate.activations(len(self._sample.rows), sharing)
        self._send_settings()
        if replicas.is_in_process:
            self.largest_slice = local_sizing.largest_slice(estimate.footprint, self._run_size.slice_size)
        if self._wanted is not None:
            assert first.ready is not None
            gpus = (
                min(first.ready.gpus, self._run_size.slices_per_step) if self._cluster.device in (None, "cuda") else 1
            )
            self._wanted = self._best_for_cpu(estimate) if first.device == "cpu" else max(1, gpus)
            self._cluster.grow_to(self._wanted)
            self._wait_for_all()
        self._by_sample = check()

    def describe(self) -> list[str]:
        workers, work = len(self._replicas.active), self._run_size
        devices = ", ".join(sorted({member.device for member in self._replicas.active.values()}))
        slices, size = (work.batch_size, 1) if self._by_sample else (work.slices_per_step, work.slice_size)
        if advice := idle_workers_advice(workers, slices, work.batch_size, size):
            self._replicas.notify(advice)
        return [f"Training on {count(workers, 'worker')} ({devices}; {count(self._threads(workers), 'thread')} each)."]

    def review(self, by_sample: bool) -> None:
        replicas = self._replicas
        replicas.start(replicas.team.granted()[: self._wanted])
        for standby in [standby for standby in replicas.standbys.values() if standby.device]:
            replicas.activate(standby)
        replicas.admit()
        if any(member not in self._told for member in replicas.active.values()):
            self._send_settings()

    def _wait_for_all(self) -> None:
        replicas = self._replicas
        replicas.start(replicas.team.granted()[: self._wanted])
        replicas.settle_precision()
        replicas.wait_for_standbys(lambda standby: standby.ready)
        for standby in [standby for standby in replicas.standbys.values() if standby.ready]:
            replicas.activate(standby)
        self._send_settings()

    def _send_settings(self) -> None:
        self._replicas.broadcast(m.UseThreads(self._threads(len(self._replicas.active))))
        self._replicas.broadcast(self._activations)
        self._told = [*self._replicas.active.values()]

    def _threads(self, workers: int) -> int:
        sharing = len(self._cluster.workers()) if self._replicas.team.only else workers
        return self._cluster.threads or max(1, resources.cores() // sharing)

    def _best_for_cpu(self, estimate: m.MemoryEstimate) -> int:
        replicas, run_size, trial = self._replicas, self._run_size, m.MeasureSpeed(self._dataset, self._sample)
        cores = max(1, resources.cores() // (self._cluster.threads or 1))
        counts = local_sizing.process_counts(cores, run_size, estimate.footprint, estimate.free_memory)
        if len(counts) == 1 or run_size.steps * run_size.slices_per_step < 4 * sum(counts):
            return 1  # measuring would cost more than it could save
        replicas.ask(trial, m.Timing)  # the first pass plans the convolutions and faults memory in
        seconds = {}
        for processes in counts:
            replicas.broadcast(m.UseThreads(self._threads(processes)))
            seconds[processes] = replicas.ask(trial, m.Timing).seconds
        return local_sizing.fastest_count(seconds, run_size)
