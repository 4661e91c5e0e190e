"""The trainers of one run, as its driver sees them: which hold the current state, and the messages that they send."""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, Self, TypeVar

import torch

from oxteam.errors import NoWorkerLeft
from oxteam.team.cluster.client import BUSY_WITH
from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.executors.pool import Arrived, ExecutorPool, Lost, error_of
from oxteam.team.executors.runtime import Failed
from oxteam.team.team import Team, handle_of
from oxteam.timeouts import TIMEOUTS
from oxteam.train import TRAINER_IMPORTS
from oxteam.train import protocol as m
from oxteam.train.allreduce import topology
from oxteam.train.core import frozen, precision
from oxteam.train.core.cautions import Cautions
from oxteam.train.core.findings import Findings
from oxteam.train.core.serialization import pack
from oxteam.train.core.spec import TrainSpec
from oxteam.train.driver.replicas.catch_up import CatchUp
from oxteam.train.driver.replicas.handle import ReplicaHandle
from oxteam.train.driver.replicas.in_process import InProcessCluster, InProcessPool
from oxteam.train.driver.replicas.payloads import Payloads
from oxteam.train.driver.replicas.reachability import Reachability
from oxteam.train.driver.replicas.watchdog import Watchdog

T = TypeVar("T")
Event = tuple[ReplicaHandle, Any]

MOST_RESTARTS = 2  # for one piece of work, which may be what kills the workers
_ENTRY = "oxteam.train.worker.main:serve"
_LASTING_FAILURE = 10  # for a fault that trying again soon will not mend


@dataclass(frozen=True)
class Disconnected:
    """An event: these trainers, if any are left, cannot reach the one that it is of, though that one is alive."""

    reporters: list[ReplicaHandle]


class ReplicaGroup:
    """The `active` replicas, or members, hold the current state. `standbys` do not, and are activated between steps."""

    def __init__(self, team: Team, spec: TrainSpec, notify: Callable[[str], None]) -> None:
        self.team, self.spec, self.notify = handle_of(team), spec, notify
        self.active: dict[str, ReplicaHandle] = {}
        self.standbys: dict[str, ReplicaHandle] = {}
        self.catching_up: dict[str, CatchUp] = {}  # by standby
        self.on_standby: Callable[[ReplicaHandle, Any], None] = lambda standby, message: None
        self.can_work: Callable[[ReplicaHandle], Any] = lambda standby: standby.speed
        self.under_way = False  # until then, every trainer has the state that it was set up with
        self.compression = spec.sync_config.first_compression
        self.is_link_slow = False  # by the forecast, the members wait for the exchange
        self.reachability = Reachability(notify)
        imports = [*TRAINER_IMPORTS, *(name for name in ("torchvision", "timm") if name in sys.modules)]
        self.held = ExitStack()
        self.held.enter_context(self.team.cluster.leasing(notify))
        self.is_in_process = in_process = isinstance(self.team.cluster, InProcessCluster)
        self.pool = InProcessPool(notify) if in_process else ExecutorPool(self.team.cluster, _ENTRY, imports, notify)
        self.payloads = Payloads(spec, self.pool)
        self._is_hopeless = False  # to wait for the worker that was last dropped
        self._topics: set[str] = set()
        self._dropped: dict[str, str] = {}  # and why
        self._tickets, self._commits, self._has_unsent = itertools.count(), 0, False

    def __enter__(self) -> Self:
        self.held.callback(self.pool.close)
        return self

    def __exit__(self, *exception: object) -> None:
        self.held.close()

    @property
    def everyone(self) -> list[ReplicaHandle]:
        return [*self.active.values(), *self.standbys.values()]

    def start(self, workers: Iterable[WorkerInfo]) -> None:
        self.pool.start(workers)
        for name, executor in self.pool.executors.items():
            if name not in self.active and name not in self.standbys:
                self.standbys[name] = ReplicaHandle(executor)

    def wait_for_standbys(
        self, is_done: Callable[[ReplicaHandle], Any], can_work: Callable[[ReplicaHandle], Any] | None = None
    ) -> None:
        """Before step 1. Once one could work, the others are waited for only so long."""
        deadline = math.inf
        while waiting := [each for each in self.standbys.values() if not is_done(each)]:
            if not (self.active or any(map(can_work or is_done, self.standbys.values()))):
                deadline = math.inf
            elif monotonic() > (deadline := min(deadline, monotonic() + TIMEOUTS.late_start)):
                for standby in (each for each in waiting if not each.is_late):
                    standby.is_late = True
                    self.notify(
                        f"{standby.name} is still not ready, {TIMEOUTS.late_start:g} s after the first worker. Its "
                        "work may hang. The run starts without it, and it joins if it gets ready."
                    )
                return
            elif all(each.is_late for each in waiting):
                return
            self._poll()

    def settle_precision(self) -> None:
        """Decide what "auto" means, by the workers that were started. They are not measured until then."""
        if self.spec.precision != precision.AUTO:
            return
        self.wait_for_standbys(lambda standby: standby.ready)
        ready = {each: each.ready for each in self.standbys.values() if each.ready}
        devices = [(each.device, each.precisions) for each in ready.values()]
        # Autocast leaves a model of any other type as it is, or cannot scale its gradients.
        plain = all(parameter.dtype == torch.float32 for parameter in self.spec.trained_parameters())
        chosen = precision.choose(devices, allow_fp16=not self.spec.sync_config.compress)
        self.spec.precision = chosen if plain else precision.FULL
        for standby in ready:
            self._on_ready(standby)

    def activate(self, standby: ReplicaHandle) -> None:
        """Between steps. Once the run is under way, the standby first catches up, and `admit` then activates it."""
        if not (self.under_way and self.spec.optimizer):
            return self._make_member(standby)
        sources = [each for each in self.active.values() if self.reachability.connects(each, standby)]
        if sources and standby.name not in self.catching_up:
            busy = Counter(each.source for each in self.catching_up.values())
            source = min(sources, key=lambda each: (each.machine != standby.machine, busy[each], -each.speed))
            # A link that needs compression or local steps could not also carry a whole gradient at each step.
            in_background = not self.compression and self.spec.sync_config.every == 1
            self.catching_up[standby.name] = CatchUp(standby, source, next(self._tickets), in_background)

    def admit(self, everyone: bool = False) -> None:
        """Between steps: activate the standbys that have all but caught up, or wait for `everyone` to."""
        for name, each in list(self.catching_up.items()):
            if everyone or each.is_worth_a_wait(self._commits, self.spec.gradient_bytes()):
                while name in self.catching_up and each.applied < self._commits:
                    self.receive(1, each.standby)
                if self.catching_up.pop(name, None):
                    each.end()
                    self._make_member(each.standby)

    def deactivate(self, member: ReplicaHandle, reason: str | None = None) -> None:
        self.standbys[member.name] = self.active.pop(member.name)
        self._end_catch_ups(member)
        if reason:
            member.sat_out = reason
            self.notify(f"{member.name} is left out: {reason}.")

    def cut_off(self, speeds: Iterable[tuple[str, float]]) -> set[str]:
        """Of the machines of workers with these speeds: those to leave out, so that the rest can sum."""
        if not self.reachability.blocked:
            return set()
        totals: dict[str, float] = {}
        for machine, speed in speeds:
            totals[machine] = totals.get(machine, 0.0) + speed
        holding = {member.machine for member in list(self.active.values())}
        return topology.cut_off(totals, self.reachability.blocked, self.spec.sync_config.transport == "tls", holding)

    def start_over(self) -> bool:
        """With no member left: activate the fastest standby, if any, with the driver's own copy of the state."""
        while not self.pool.is_local and (able := self._await_able_standbys()):
            successor, ticket = max(able, key=lambda standby: standby.speed), next(self._tickets)
            self.active[successor.name] = self.standbys.pop(successor.name)
            if self.spec.optimizer is None:
                return True
            with suppress(NoWorkerLeft):
                successor.send(m.ExpectState(ticket))
                while (holds := self.answer_of(successor, m.Holds)) and holds.ticket != ticket:
                    pass
                if holds:
                    successor.send(m.ReplicaState(pack(frozen.leave_out(self.spec.state(), holds.known)), ticket))
                    if self.answer_of(successor, m.CaughtUp):
                        return True
        return False

    def _await_able_standbys(self) -> list[ReplicaHandle]:
        """Workers come back after this machine has slept, or the leader has moved. One fold's worker is not awaited."""
        since = monotonic()
        while not (able := [*filter(self.can_work, self.standbys.values())]):
            granted, patience = self.team.granted(), TIMEOUTS.team_return
            if self.standbys:
                patience += TIMEOUTS.late_start
            elif self._is_hopeless or (self.team.only and not granted):
                break
            elif not granted and self.team.cluster.workers():  # they are busy with others' work
                since = monotonic()
            if monotonic() > since + patience:
                break
            self.pool.tell_once(f"No worker is left. Waiting up to {TIMEOUTS.team_return:g} s for one to come back.")
            self.start(granted)
            with suppress(NoWorkerLeft):
                self._poll()
        return able

    def release_taken_workers(self) -> None:
        """Between steps: leave the workers that the leader has taken away, unless nobody else holds the state."""
        cluster = self.team.cluster
        taken = {worker.name for worker in cluster.workers()} - {worker.name for worker in cluster.granted()}
        for member in [each for each in self.everyone if each.name in taken]:
            if [*self.active] != [member.name]:
                self.drop(member, "is needed by its owner", failures=0)

    def absences(self) -> dict[str, str]:
        """Why each other worker takes no part."""
        if self.team.only:
            return {}
        reasons = dict.fromkeys((each.name for each in self.team.cluster.workers()), f"it is busy with {BUSY_WITH}")
        reasons |= {name: each.sat_out or "it is getting ready" for name, each in self.standbys.items()}
        reasons |= {name: f"it {reason}" for name, reason in self._dropped.items() if name not in self.standbys}
        reasons |= dict.fromkeys(self.catching_up, "it is catching up")
        return {name: reason for name, reason in reasons.items() if name not in self.active}

    def begin(self) -> None:
        self.under_way = True
        if self.pool.is_local:
            self.payloads.forget(True, self.spec.datasets)  # copies that only a newcomer would need

    def caution(self, cautions: Cautions) -> None:
        for topic, text in cautions.items():
            if topic not in self._topics:
                self._topics.add(topic)
                self.notify(f"Warning: {text}")

    def use_findings(self, findings: Findings) -> None:
        self.spec.findings = findings
        self.payloads.forget(job=True)
        self._tell_everyone(m.UseFindings(findings))

    def replace(self, job: bool, datasets: Collection[str], known: frozen.Hashes) -> None:
        """Between steps, and with the driver's state current: send what a callback changed."""
        self._tell_everyone(self.payloads.replacement(job, datasets, known))

    def ask(self, question: object, answer_type: type[T], samples_due: float = 0) -> T:
        """Put `question` to the nearest, then fastest, member, and to the next if that one is lost."""
        while True:
            asked = min(self.active.values(), key=lambda each: (each.machine != self.team.machine, -each.speed))
            asked.send(question)
            if answer := self.answer_of(asked, answer_type, samples_due):
                return answer

    def answer_of(self, asked: ReplicaHandle, answer_type: type[T], samples_due: float = 0) -> T | None:
        """Wait for it. None if `asked` is lost first."""
        while self.pool.executors.get(asked.name) is asked.executor:
            sender, message = self.receive(samples_due, asked)
            if sender is asked and isinstance(message, answer_type):
                return message
        return None

    def broadcast(self, message: object) -> None:
        for member in self.active.values():
            member.send(message)

    def commit(self, commit: m.Commit) -> None:
        """It leaves with the next message, or at `flush`."""
        self._commits += 1
        for member in self.active.values():
            member.unsent = commit
        self._has_unsent = True
        if self.is_in_process:
            self.flush()

    def flush(self) -> None:
        if self._has_unsent:
            self._has_unsent = False
            for each in self.everyone:
                each.flush()

    def receive(self, samples_due: float = 0, *also_watched: ReplicaHandle) -> Event:
        """Wait for a trainer's next message. One that dies, freezes or runs out of memory gives `Lost`.

        So does a member that hangs, if the most samples that any has to compute are given.
        """
        watched = self.active | {each.name: each for each in also_watched}
        slowest = min((each.speed for each in watched.values()), default=0)
        watchdog = Watchdog(samples_due / slowest if samples_due and slowest else math.inf)
        while not (event := self._poll()) or isinstance(event[1], m.Idle):
            if event:
                watchdog.note_idle(event[0].name)
            elif watchdog.time_to_ask():
                for each in (each for each in self.everyone if each.speed):  # a standby could take over too
                    each.send(m.Idle())
            elif stuck := watchdog.stuck(watched):
                return self.drop(watched[stuck], "is stuck in its work")
        return event

    def drop(self, member: ReplicaHandle, reason: str, failures: int = 1) -> tuple[ReplicaHandle, Lost]:
        was_working = self.active.pop(member.name, None) is not None
        self.standbys.pop(member.name, None)
        self._dropped[member.name] = reason
        self._is_hopeless = failures >= _LASTING_FAILURE
        self._end_catch_ups(member)
        self.reachability.forget(member)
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

    def _poll(self) -> Event | None:
        """None after a moment without an event, or with one that is dealt with here."""
        self.flush()
        if not (event := self.pool.receive()):
            return None
        executor, message = event
        sender = self.active.get(executor.name) or self.standbys[executor.name]
        match message:
            case Arrived():
                worker, sender.is_set_up = executor.worker, True
                sender.send(m.TrainerSetup(*self.payloads.for_newcomer(), worker.name, worker.slot, worker.device))
                return None
            case Lost(reason):
                return self.drop(sender, reason)
            case Failed(out_of_memory=True):
                return self.drop(sender, "ran out of memory", _LASTING_FAILURE)
            case Failed() if self.under_way and sender.name in self.standbys:
                return self.drop(sender, f"cannot join: {error_of(executor, message)}", _LASTING_FAILURE)
            case Failed():
                raise error_of(executor, message)
            case m.PeerUnreachable() | m.Reach() | m.Ping():
                return self._on_link_news(sender, message)
            case m.Ready():
                sender.ready = message
                if self.spec.precision != precision.AUTO:
                    self._on_ready(sender)
                return sender, message
        if sender.name in self.catching_up:
            self.catching_up[sender.name].hear(message, self._commits)
        if sender.name in self.standbys:
            self.on_standby(sender, message)
        return sender, message

    def _on_link_news(self, sender: ReplicaHandle, news: m.PeerUnreachable | m.Reach | m.Ping) -> Event | None:
        if isinstance(news, m.Ping):
            reporters = self.reachability.confirm(sender)
            if sender.name in self.catching_up and self.catching_up[sender.name].source in reporters:
                self._end_catch_ups(sender)
            return sender, Disconnected(reporters)
        for peer in (each for each in self.everyone if each.executor.links and each.executor.address == news.address):
            if isinstance(news, m.Reach):
                self.reachability.unblock(sender, peer)
            else:
                self.reachability.report(sender, peer, news.had_connected)
        return None

    def _make_member(self, standby: ReplicaHandle) -> None:
        self.active[standby.name] = self.standbys.pop(standby.name)
        if self.under_way:
            self.notify(f"{standby.name} {'now takes part' if standby.sat_out else 'has joined'}.")

    def _end_catch_ups(self, party: ReplicaHandle) -> None:
        for name in [name for name, each in self.catching_up.items() if party in (each.standby, each.source)]:
            self.catching_up.pop(name).end()

    def _tell_everyone(self, message: object) -> None:
        for member in self.everyone:
            if member.is_set_up:
                member.send(message)

    def _on_ready(self, standby: ReplicaHandle) -> None:
        assert standby.ready is not None
        if (name := self.spec.precision) not in (precision.FULL, *standby.ready.precisions):
            self.pool.tell_once(f"{standby.name} has no hardware for {name}, and is slower in it than in precision 32.")
        standby.send(m.UsePrecision(name))
        self.on_standby(standby, standby.ready)
