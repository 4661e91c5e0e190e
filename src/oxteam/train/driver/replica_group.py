"""The trainers of one run, as its driver sees them: which hold the current state, and the messages that they send."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch

from oxteam.errors import NoWorkerLeft, UserError, size_in_words
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.executors.pool import Arrived, Executor, ExecutorPool, Lost, error_of
from oxteam.team.executors.runtime import Failed
from oxteam.team.team import Team, handle_of
from oxteam.team.transfer.fetch import Manifest
from oxteam.train import TRAINER_IMPORTS
from oxteam.train import protocol as m
from oxteam.train.core import data, precision
from oxteam.train.core.batches import MicroBatch, generators_kept
from oxteam.train.core.cautions import Cautions
from oxteam.train.core.findings import Findings
from oxteam.train.core.serialization import Packed, TooLarge, cut_at_tensors, pack
from oxteam.train.core.spec import TRAINING, TrainSpec
from oxteam.train.core.stream import StreamedSamples
from oxteam.train.driver.in_process import InProcessCluster, InProcessPool
from oxteam.train.driver.watchdog import Watchdog
from oxteam.train.planner.load_balance import Throughput

T = TypeVar("T")

_ENTRY = "oxteam.train.worker.main:serve"
_LARGEST_DATASET_SENT = 64_000_000  # to another machine; a larger one is streamed, so that training starts at once
_LASTING_FAILURE = 10  # for a fault that trying again soon will not mend


@dataclass(eq=False)
class ReplicaHandle:
    executor: Executor
    is_set_up: bool = False  # once it has been sent the model
    ready: m.Ready | None = None  # once it has loaded the model
    throughput: Throughput = field(default_factory=Throughput)

    @property
    def name(self) -> str:
        return self.executor.name

    @property
    def device(self) -> str:
        return self.ready.device if self.ready else ""

    def send(self, message: object) -> None:
        self.executor.send(message)


class ReplicaGroup:
    """The `active` replicas, or members, hold the current state. `standbys` do not, and are activated between steps."""

    def __init__(self, team: Team, spec: TrainSpec, notify: Callable[[str], None]) -> None:
        self.team, self.spec, self.notify = handle_of(team), spec, notify
        self.active: dict[str, ReplicaHandle] = {}
        self.standbys: dict[str, ReplicaHandle] = {}
        self.on_standby: Callable[[ReplicaHandle, Any], None] = lambda standby, message: None
        self.under_way = False  # until then, every trainer has the state that it was set up with
        imports = [*TRAINER_IMPORTS, *(name for name in ("torchvision", "timm") if name in sys.modules)]
        self._held = ExitStack()
        self._held.enter_context(self.team.cluster.leasing(notify))
        in_process = isinstance(self.team.cluster, InProcessCluster)
        self.pool = InProcessPool(notify) if in_process else ExecutorPool(self.team.cluster, _ENTRY, imports, notify)
        services = {"batch": self._load_for_worker, "trial": self._load_trial, "training_data": self._training_data}
        self.pool.services |= services  # type: ignore[arg-type]
        self.sent_datasets: set[str] = set()
        self.loads_here = Counter[str]()  # by dataset
        self._topics: set[str] = set()
        self._spec_manifest: Manifest | None = None
        self._dataset_manifests: dict[str, Manifest | None] = {}

    def __enter__(self) -> Self:
        self._held.callback(self.pool.close)
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def start(self, workers: Iterable[WorkerInfo]) -> None:
        self.pool.start(workers)
        for name, executor in self.pool.executors.items():
            if name not in self.active:
                self.standbys.setdefault(name, ReplicaHandle(executor))

    def settle_precision(self) -> None:
        """Decide what "auto" means, by the workers that were started. They are not measured until then."""
        if self.spec.precision != precision.AUTO:
            return
        while not all(standby.ready for standby in self.standbys.values()):
            self.receive()
        devices = [(each.ready.device, each.ready.precisions) for each in self.standbys.values() if each.ready]
        # Autocast leaves a model of any other type as it is, or cannot scale its gradients.
        plain = all(parameter.dtype == torch.float32 for parameter in self.spec.trained_parameters())
        chosen = precision.choose(devices, allow_fp16=not self.spec.sync_config.compress)
        self.spec.precision = chosen if plain else precision.FULL
        for standby in self.standbys.values():
            self._on_ready(standby)

    def activate(self, standby: ReplicaHandle) -> None:
        """Between steps. Once the run is under way, the standby first gets the state from a member."""
        if self.under_way and self.spec.optimizer:
            machine, caught_up = standby.executor.worker.machine, None
            peer = min(self.active.values(), key=lambda peer: peer.executor.worker.machine != machine)
            peer.send(m.FetchState(to=standby.executor.address))
            try:
                caught_up = self.answer_of(standby, m.CaughtUp, also_needed=peer)
            finally:
                # The lost peer's copy might yet arrive, steps too late, so the standby's process starts again.
                if not caught_up and standby.name in self.standbys:
                    del self.standbys[standby.name]
                    self.pool.stop(standby.executor)
        if self.standbys.get(standby.name) is standby:
            self.active[standby.name] = self.standbys.pop(standby.name)

    def start_over(self) -> bool:
        """With no member left: activate the fastest standby, if any, with the driver's own copy of the state."""
        while timed := [standby for standby in self.standbys.values() if standby.throughput.seconds_per_sample]:
            successor = min(timed, key=lambda standby: standby.throughput.seconds_per_sample or 0.0)
            self.active[successor.name] = self.standbys.pop(successor.name)
            successor.send(m.ReplicaState(pack(self.spec.state())))
            with suppress(NoWorkerLeft):
                if self.answer_of(successor, m.CaughtUp):
                    return True
        return False

    def release_taken_workers(self) -> None:
        """Between steps: leave the workers that the leader has taken away, unless nobody else holds the state."""
        cluster = self.team.cluster
        taken = {worker.name for worker in cluster.workers()} - {worker.name for worker in cluster.granted()}
        for member in [each for each in (*self.standbys.values(), *self.active.values()) if each.name in taken]:
            if [*self.active] != [member.name]:
                self.drop(member, "is needed by its owner", failures=0)

    def deactivate(self, member: ReplicaHandle) -> None:
        self.standbys[member.name] = self.active.pop(member.name)

    def begin(self) -> None:
        self.under_way = True
        if self.pool.is_local:
            self._spec_manifest, self._dataset_manifests = None, {}  # copies that only a newcomer would need

    def caution(self, cautions: Cautions) -> None:
        for topic, text in cautions.items():
            if topic not in self._topics:
                self._topics.add(topic)
                self.notify(f"Warning: {text}")

    def use_findings(self, findings: Findings) -> None:
        self.spec.findings, self._spec_manifest = findings, None
        self._tell_everyone(m.UseFindings(findings))

    def replace(self, job: bool, datasets: Collection[str]) -> None:
        """Between steps, and with the driver's state current: send what a callback changed."""
        manifests = {name: self._wrap_dataset(name) for name in datasets}
        self._tell_everyone(m.Replace(self._pack_spec() if job else None, manifests))
        self._spec_manifest = None if job else self._spec_manifest
        self._dataset_manifests = {name: each for name, each in self._dataset_manifests.items() if name not in datasets}

    def ask(self, question: object, answer_type: type[T]) -> T:
        """Put `question` to the nearest, then fastest, member, and to the next if that one is lost."""
        here = self.team.machine

        def remoteness(member: ReplicaHandle) -> tuple[bool, float]:
            return member.executor.worker.machine != here, member.throughput.seconds_per_sample or 0.0

        while True:
            asked = min(self.active.values(), key=remoteness)
            asked.send(question)
            if answer := self.answer_of(asked, answer_type):
                return answer

    def answer_of(
        self, asked: ReplicaHandle, answer_type: type[T], also_needed: ReplicaHandle | None = None
    ) -> T | None:
        """Wait for it. None if `asked`, or the one `also_needed`, is lost first."""
        while all(self.pool.executors.get(needed.name) is needed.executor for needed in (asked, also_needed or asked)):
            sender, message = self.receive()
            if sender is asked and isinstance(message, answer_type):
                return message
        return None

    def broadcast(self, message: object) -> None:
        for member in self.active.values():
            member.send(message)

    def receive(self, samples_due: float = 0) -> tuple[ReplicaHandle, Any]:
        """Wait for a trainer's next message. One that dies, freezes or runs out of memory gives `Lost`.

        So does one that hangs, if the most samples that any has to compute are given.
        """
        throughputs = [member.throughput.seconds_per_sample or math.inf for member in self.active.values()]
        watchdog = Watchdog(samples_due * max(throughputs) if samples_due and throughputs else math.inf)
        while True:
            if not (event := self.pool.receive()):
                if watchdog.time_to_ask():
                    self.broadcast(m.Idle())
                if stuck := watchdog.stuck(self.active):
                    return self.drop(self.active[stuck], "is stuck in its work")
                continue
            executor, message = event
            sender = self.active.get(executor.name) or self.standbys[executor.name]
            match message:
                case Arrived():
                    worker, sender.is_set_up = executor.worker, True
                    sender.send(m.TrainerSetup(*self._spec_manifests(), worker.name, worker.slot, worker.device))
                    continue
                case m.Idle():
                    watchdog.note_idle(sender.name)
                    continue
                case Lost(reason):
                    return self.drop(sender, reason)
                case Failed(out_of_memory=True):
                    return self.drop(sender, "ran out of memory", _LASTING_FAILURE)
                case Failed() if self.under_way and sender.name in self.standbys:
                    return self.drop(sender, f"cannot join: {error_of(executor, message)}", _LASTING_FAILURE)
                case Failed():
                    raise error_of(executor, message)
                case m.PeerUnreachable(address):
                    everyone = (*self.active.values(), *self.standbys.values())
                    if peer := next((p for p in everyone if p.executor.links and p.executor.address == address), None):
                        return self.drop(peer, "stopped answering")
                    continue
                case m.Ready():
                    sender.ready = message
                    if self.spec.precision != precision.AUTO:
                        self._on_ready(sender)
                    return sender, message
            if sender.name in self.standbys:
                self.on_standby(sender, message)
            return sender, message

    def drop(self, member: ReplicaHandle, reason: str, failures: int = 1) -> tuple[ReplicaHandle, Lost]:
        was_working = self.active.pop(member.name, None) is not None
        self.standbys.pop(member.name, None)
        if self.pool.executors.get(member.name) is member.executor:
            self.pool.stop(member.executor, failures)
        if not self.active and (self.under_way or was_working or not self.standbys):
            raise NoWorkerLeft(
                f"{member.name} {reason}, and no worker is left. A worker ends when it is unplugged or killed, crashes "
                "in compiled code, or runs out of memory. For memory, use a smaller slice size (--slice-size), fewer "
                "workers (--processes) or smaller inputs. A run with a checkpoint can be resumed."
            )
        if was_working:
            self.notify(f"{member.name} {reason}. The others take over its work.")
        else:
            self.pool.tell_once(f"{member.name} {reason}.")
        return member, Lost(reason)

    def _tell_everyone(self, message: object) -> None:
        for member in (*self.active.values(), *self.standbys.values()):
            if member.is_set_up:
                member.send(message)

    def _on_ready(self, standby: ReplicaHandle) -> None:
        assert standby.ready is not None
        if (name := self.spec.precision) not in (precision.FULL, *standby.ready.precisions):
            self.pool.tell_once(f"{standby.name} has no hardware for {name}, and is slower in it than in precision 32.")
        standby.send(m.UsePrecision(name))
        self.on_standby(standby, standby.ready)

    def _training_data(self) -> Manifest:
        """For a worker's loaders. Its own copy may hold open files by now."""
        spec = self.spec
        content = spec.datasets[TRAINING], spec.collate_fns.get(TRAINING), spec.torch_settings.default_dtype
        try:
            return self.pool.wrap(pack(content), cut_at_tensors)
        except Exception as error:
            raise UserError(f"it cannot be sent ({error})") from error

    def _spec_manifests(self) -> tuple[Manifest, dict[str, Manifest]]:
        self._spec_manifest = self._spec_manifest or self.pool.wrap(self._pack_spec(), cut_at_tensors)
        for name in self.spec.datasets.keys() - self._dataset_manifests.keys():
            self._dataset_manifests[name] = self._wrap_dataset(name)
        return self._spec_manifest, {name: each for name, each in self._dataset_manifests.items() if each}

    def _pack_spec(self) -> Packed:
        try:
            return pack(self.spec)
        except Exception as error:
            raise UserError(
                f"The model, loss or optimizer cannot be sent to the workers: {error}. "
                "Open files, locks and connections do not travel: open them on first use."
            ) from error

    def _wrap_dataset(self, name: str) -> Manifest | None:
        content = self.spec.datasets[name], self.spec.collate_fns.get(name)
        if isinstance(content[0], StreamedSamples):
            return None
        try:
            packed = pack(content, None if self.pool.is_local else _LARGEST_DATASET_SENT)
            self.sent_datasets.add(name)
            return self.pool.wrap(packed, cut_at_tensors)
        except TooLarge:
            reason = f"holds over {size_in_words(_LARGEST_DATASET_SENT)}"
        except Exception as error:
            reason = f"cannot be sent to workers ({error})"
        self.pool.tell_once(f"The {name} data {reason}, so they are sent batches from here.")
        return None

    def _load_for_worker(self, dataset: str, micro_batch: MicroBatch) -> Packed:
        with generators_kept():
            self.loads_here[dataset] += 1
            return pack(data.load_from(self.spec, dataset, micro_batch))

    def _load_trial(self, trial: MicroBatch, slice_size: int, is_cut: bool) -> Packed:
        with generators_kept():
            return pack(data.load_trial(self.spec, trial, slice_size, is_cut))
