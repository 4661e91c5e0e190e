"""The process that computes for one worker during one job. It does as the job's leader says."""

import asyncio
import os
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import torch

from oxteam.errors import UserError
from oxteam.team.helpers import Post
from oxteam.team.network import Closed, Link, Network
from oxteam.train import devices, footprint
from oxteam.train import messages as m
from oxteam.train.exchange import Exchange, Shard
from oxteam.train.job import TRAINING, Job
from oxteam.train.replica import LearningReplica, Replica


@dataclass(frozen=True)
class _Summed:
    round: int


def serve(post: Post) -> None:
    Trainer(post).run()


class Trainer:
    _leader: Link
    _replica: Replica

    def __init__(self, post: Post) -> None:
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._exchange: Exchange | None = None
        self._order: m.Compute | None = None
        self._done: dict[int, m.SliceResult] = {}  # this step's slices, whose gradients are held
        self._overhead = 0.0
        self._network = Network(post.security, self._deliver)
        post.announce(self._network.listen(post.host))

    def run(self) -> None:
        try:
            while True:
                self._obey(self._inbox.get())
        except BaseException as error:
            text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            self._leader.send(m.Failed(text, traceback.format_exc(), devices.is_out_of_memory(error)))
        while True:  # until the leader hangs up
            self._inbox.get()

    # On the network's thread

    def _deliver(self, link: Link, message: Any) -> None:
        match message:
            case Shard() if self._exchange:
                self._exchange.receive(message)
            case Closed():
                if link is getattr(self, "_leader", None):
                    os._exit(0)
                if self._exchange and (peer := self._exchange.forget(link)):
                    self._leader.send(m.Unreachable(peer))
            case _:
                match message:
                    case m.Setup():
                        self._leader = link
                        self._network.loop.submit(self._beat())
                    case m.Infer():
                        self._prefetch(message.dataset, message.piece.rows)
                    case m.Compute():
                        self._prefetch(TRAINING, [row for piece in message.slices for row in piece.rows])
                        self._prefetch(TRAINING, message.likely_next)
                self._inbox.put(message)

    async def _beat(self) -> None:
        while True:
            self._leader.send(m.Heartbeat())
            await asyncio.sleep(m.HEARTBEAT_SECONDS)

    def _prefetch(self, dataset: str, rows: Sequence[int]) -> None:
        if prefetch := getattr(self._replica.job.datasets[dataset], "prefetch_rows", None):
            with suppress(Exception):  # only a hint: a real fault shows when the row is read
                prefetch(rows)

    # On the main thread

    def _obey(self, message: Any) -> None:
        match message:
            case m.Setup():
                self._set_up(message)
            case m.UseThreads(threads):
                torch.set_num_threads(threads)
            case m.Weigh(dataset, piece):
                free = devices.free_memory(self._replica.device)
                self._leader.send(m.Weighed(footprint.weigh(self._replica, dataset, piece, free), free))
            case m.Time(dataset, piece):
                started = perf_counter()
                self._replica.rehearse(dataset, piece)
                self._leader.send(m.Timed(perf_counter() - started))
            case m.Compute():
                self._compute(message)
            case _Summed():
                self._report(message.round)
            case m.Commit():
                self._commit(message)
            case m.Infer(ticket, dataset, piece, keep_outputs):
                self._leader.send(m.Inferred(ticket, self._replica.infer(dataset, piece, keep_outputs)))
            case m.Fetch():
                self._leader.send(m.State(m.pack(self._replica.job.state())))
            case m.State(state):
                self._learner.load_state(m.unpack(state))

    def _set_up(self, setup: m.Setup) -> None:
        warnings.showwarning = lambda message, *_, **__: self._leader.send(m.Notice(str(message)))
        job: Job = m.unpack(setup.job)
        torch.set_default_dtype(job.default_dtype)
        torch.set_float32_matmul_precision(job.matmul_precision)
        needs_float64 = any(parameter.dtype == torch.float64 for parameter in job.model.parameters())
        device = devices.choose(setup.device, setup.slot, needs_float64)
        if job.optimizer is None:
            self._replica = Replica(job, device)
        else:
            self._replica = LearningReplica(job, device)
            self._exchange = Exchange(
                self._network, self._replica.gradients, setup.name, lambda number: self._inbox.put(_Summed(number))
            )
        self._leader.send(m.Ready(str(device), torch.cuda.device_count() if device.type == "cuda" else 0))

    def _compute(self, order: m.Compute) -> None:
        assert self._exchange is not None
        self._order = order
        gradients, on_network = self._learner.gradients, self._network.loop.call
        on_network(self._exchange.begin, order.round, order.roster)
        alone = len(order.roster) == 1
        waiting = [piece for piece in order.slices if piece.index not in self._done]
        for piece in waiting[:-1]:
            self._done[piece.index] = self._learner.compute(piece, order.batch_size)
        if not alone:
            gradients.send_when_whole(partial(on_network, self._exchange.contribute))
        for piece in waiting[-1:]:
            self._done[piece.index] = self._learner.compute(piece, order.batch_size)
        if alone:
            self._report(order.round)
        else:
            gradients.send_the_rest()

    def _report(self, number: int) -> None:
        if self._order is not None and self._order.round == number:
            gradients = self._learner.gradients
            too_soon = gradients.sent_too_soon and len(self._order.roster) > 1
            self._leader.send(
                m.Computed(number, list(self._done.values()), gradients.used.copy(), self._overhead, too_soon)
            )

    def _commit(self, commit: m.Commit) -> None:
        assert self._order is not None
        started = perf_counter()
        self._learner.commit(commit, exchanged=len(self._order.roster) > 1)
        self._order, self._done, self._overhead = None, {}, perf_counter() - started

    @property
    def _learner(self) -> LearningReplica:
        assert isinstance(self._replica, LearningReplica)
        return self._replica
