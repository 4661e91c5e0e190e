"""The process that computes for one worker during one run. It does as the run's driver says."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import torch

from oxteam.errors import in_brief, is_out_of_memory
from oxteam.team.executors.runtime import ExecutorContext, Notice
from oxteam.team.net.links import Closed, Link
from oxteam.team.system import malloc
from oxteam.team.transfer.fetch import Manifest
from oxteam.train import protocol as m
from oxteam.train.allreduce.tls import TlsAllReduce
from oxteam.train.allreduce.torch_dist import TorchAllReduce
from oxteam.train.core import digests, frozen, precision
from oxteam.train.core.batches import MicroBatch
from oxteam.train.core.data import BatchLoader, load_trial
from oxteam.train.core.serialization import pack, unpack
from oxteam.train.core.spec import TRAINING, TrainSpec
from oxteam.train.worker import check, cut_check, devices, memory
from oxteam.train.worker.hand_over import HandOvers
from oxteam.train.worker.learner import LearningReplica
from oxteam.train.worker.local_sgd import LocalSteps
from oxteam.train.worker.prefetch import Prefetcher
from oxteam.train.worker.replica import Replica

_PROBED_GRADIENTS = 4  # a link is timed on no more bytes than this many have


@dataclass(frozen=True)
class _Summed:
    round: int
    failure: str | None


def serve(context: ExecutorContext) -> None:
    trainer = Trainer(context, context.inbox.get())
    while True:
        trainer.handle(context.inbox.get())


class Trainer:
    def __init__(self, context: ExecutorContext, setup: m.TrainerSetup) -> None:
        self._context, self._send, self._network = context, context.send, context.network
        self._name = setup.name
        self._order: m.Compute | None = None
        self._done: dict[int, m.MicroBatchResult] = {}  # this step's micro-batches, whose gradients are held
        self._expected: set[int] = set()
        self._overhead, self._bytes_reported = 0.0, 0
        self._hand_overs = HandOvers(context.network)
        self._ticket: int | None = None  # of the hand-over that this trainer is to receive
        self._allreduce: TlsAllReduce | TorchAllReduce | None = None
        self._local_steps: LocalSteps | None = None
        self._activations = m.ExpectActivations(0, 0, 0)
        self._digest: Any = None

        spec: TrainSpec = unpack(context.unwrap(setup.spec))
        spec.torch_settings.apply()
        self._receive_datasets(spec, setup.datasets)
        needs_float64 = any(parameter.dtype == torch.float64 for parameter in spec.model.parameters())
        device = devices.choose(setup.device, setup.slot, needs_float64)
        self._loader = Prefetcher(self._batch_loader(spec), spec, context, device)
        self._replica = (Replica if spec.optimizer is None else LearningReplica)(spec, device, self._batch)
        if spec.optimizer is not None and self._network:  # it has none in the driver's own process
            self._allreduce = self._make_allreduce(spec, device)
        context.intercept = self._intercept
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        self._send(
            m.Ready(str(device), gpus, precision.native(device) if spec.precision != precision.FULL else frozenset())
        )

    def handle(self, message: Any) -> None:
        match message:
            case m.UseThreads(threads):
                torch.set_num_threads(threads)
            case m.UsePrecision(name):
                self._replica.use_precision(name)
            case m.ExpectActivations():
                self._expect_activations(message)
            case m.Check():
                self._check(message)
            case m.CheckCut(trial):
                self._send(cut_check.check_cut(self._learner, trial))
            case m.UseFindings(findings):
                self._learner.spec.findings = findings
                self._learner.buffers.rebase()
            case m.Replace():
                self._replace(message)
            case m.EnterEvaluation():
                self._learner.set_training(False)
            case m.MeasureMemory(dataset, micro_batch):
                free = devices.free_memory(self._replica.device)
                self._send(m.MemoryEstimate(memory.estimate_memory(self._replica, dataset, micro_batch, free), free))
            case m.MeasureSpeed(dataset, micro_batch):
                started = perf_counter()
                self._replica.dry_run(dataset, micro_batch)
                self._send(m.Timing(perf_counter() - started, self._replica.time_update()))
            case m.MeasureLink(address):
                self._send(self._context.measure_link(address, self._bytes_to_probe()))
            case m.Compute():
                self._try_to_compute(message)
            case _Summed():
                self._report(message.round, message.failure)
            case m.Commit():
                self._commit(message)
            case m.Infer(ticket, dataset, micro_batch, keep_outputs):
                self._send(m.Inferred(ticket, self._replica.infer(dataset, micro_batch, keep_outputs)))
            case m.Idle():
                self._send(message)
            case _:
                self._transfer_state(message)

    def _transfer_state(self, message: Any) -> None:
        match message:
            case m.FetchState(known):
                self._send(m.ReplicaState(pack(self._learner.state(known))))
            case m.HandOver():
                self._hand_overs.begin(message, pack(self._learner.state(message.known)))
            case m.EndHandOver(ticket):
                self._hand_overs.end(ticket)
            case m.ExpectState(ticket):
                self._ticket = ticket
                self._learner.set_training(True)
                self._send(m.Holds(ticket, frozen.hashes(self._learner.spec)))
            case m.ReplicaState(state, ticket) if ticket in (None, self._ticket):
                self._drop_step()
                self._learner.load_state(unpack(state))
                if self._allreduce and ticket is not None:
                    self._network.loop.call(self._allreduce.use_gradients, self._learner.gradients)
                self._send(m.CaughtUp(ticket))
            case m.Update(ticket, commit, gradient) if ticket == self._ticket:
                self._learner.gradients.adopt_sum(gradient)
                self._learner.commit(commit, exchanged=False)
                self._send(m.CaughtUp(ticket))

    def _bytes_to_probe(self) -> float:
        """With nothing to train, the driver is planning a training, whose gradient may be as large as the model."""
        spec = self._replica.spec
        return _PROBED_GRADIENTS * (spec.gradient_bytes() or sum(each.nbytes for each in spec.model.parameters()))

    def _receive_datasets(self, spec: TrainSpec, manifests: Mapping[str, Manifest | None]) -> None:
        datasets = {name: source for name, source in spec.datasets.items() if name not in manifests}
        for name, manifest in manifests.items():
            try:
                if manifest is not None:
                    datasets[name], collate_fn = unpack(self._context.unwrap(manifest))
                    spec.collate_fns = {**spec.collate_fns, name: collate_fn}
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._tell_of_streaming(name, error)
        spec.datasets = datasets

    def _batch_loader(self, spec: TrainSpec) -> BatchLoader:
        tell = self._tell_of_streaming if self._context.fetcher else None
        return BatchLoader(spec, partial(self._context.ask, "batch"), tell)

    def _batch(self, dataset: str, micro_batch: MicroBatch) -> Any:
        return self._loader.batch(dataset, micro_batch)

    def _replace(self, order: m.Replace) -> None:
        spec, device = self._replica.spec, self._replica.device
        if order.spec is not None:
            data = {"datasets": spec.datasets, "collate_fns": spec.collate_fns, "loaders": spec.loaders}
            self._drop_step()
            self._learner.set_training(True)
            self._ticket, new = None, unpack(order.spec)
            frozen.refill(new, order.emptied, spec)
            vars(spec).update(vars(new) | data)  # in place, as the loaders hold it
            self._replica = LearningReplica(spec, device, self._batch)
            self._expect_activations(self._activations)
            if self._allreduce:
                self._network.loop.call(self._allreduce.use_gradients, self._learner.gradients)
        if order.datasets:
            self._receive_datasets(spec, order.datasets)
            self._loader = self._loader.reload(self._batch_loader(spec))

    def _expect_activations(self, expected: m.ExpectActivations) -> None:
        self._activations = expected
        on_gpu = self._replica.device.type == "cuda"
        if not on_gpu and expected.size > malloc.LARGE_ACTIVATIONS:
            malloc.hand_back_large_blocks()
        if on_gpu and isinstance(self._replica, LearningReplica) and expected.size:
            # Half the room, as the size is an estimate.
            self._replica.fuse_up_to(expected.samples * (expected.room // 2 // expected.size))

    def _check(self, order: m.Check) -> None:
        expected, arguments = self._activations, (order.trial, order.slice_size, order.is_cut)
        fits = len(order.trial.rows) * expected.size <= expected.samples * max(expected.room, expected.size)
        if self._loader.can_load(TRAINING):
            loaded = load_trial(self._learner.spec, *arguments)
        else:
            loaded = unpack(self._context.ask("trial", *arguments).result())
        self._send(check.check(self._learner, loaded, fits))

    def _tell_of_streaming(self, dataset: str, cause: BaseException) -> None:
        text = f"{self._name} cannot load the {dataset} data ({cause}), so it is sent batches from here."
        if isinstance(cause, ModuleNotFoundError) and cause.name:
            text += f" To load them itself, it needs: {self._context.ask('install_line', cause.name).result()}"
        self._send(Notice(text))

    def _make_allreduce(self, spec: TrainSpec, device: torch.device) -> TlsAllReduce | TorchAllReduce:
        def on_done(number: int, failure: str | None) -> None:
            self._context.inbox.put(_Summed(number, failure))

        parts = (self._network, self._learner.gradients, self._name, on_done)
        if spec.sync_config.transport != "tls":
            collective = TorchAllReduce(*parts)
            collective.use(spec.sync_config.transport, self._context.host, device)
            return collective
        return TlsAllReduce(*parts)

    def _intercept(self, link: Link, message: Any) -> bool:
        """On the network's thread, which starts on the data while the main thread is still busy."""
        match message:
            case Closed():
                if address := self._hand_overs.address_of(link) or (self._allreduce and self._allreduce.forget(link)):
                    self._send(m.PeerUnreachable(address, link.has_connected))
            case m.Ping():
                self._send(message)
                return True
            case m.Reach():
                threading.Thread(target=self._reach, args=(message,), daemon=True).start()
                return True
            case m.Infer() | m.MeasureSpeed():
                self._loader.expect(message.dataset, [message.micro_batch])
            case m.Compute():
                if not message.is_retry:
                    self._expected.clear()
                new = [micro_batch for micro_batch in message.micro_batches if micro_batch.index not in self._expected]
                self._expected.update(micro_batch.index for micro_batch in new)
                self._loader.expect(TRAINING, new, message.likely_next)
        return self._allreduce is not None and self._allreduce.receive(message)

    def _reach(self, order: m.Reach) -> None:
        if self._context.measure_link(order.address, enough_bytes=0).bytes_per_second:
            self._send(order)

    def _drop_step(self) -> None:
        if self._order:
            self._learner.forget_passes()
        self._order, self._done, self._local_steps = None, {}, None

    def _try_to_compute(self, order: m.Compute) -> None:
        try:
            self._compute(order)
        except Exception as error:
            if not order.is_early or is_out_of_memory(error):
                raise
            self._learner.forget_passes()
            self._done = {}
            self._report(order.round.number, in_brief(error))

    def _compute(self, order: m.Compute) -> None:
        if not order.is_retry:
            self._drop_step()
        self._order = order
        gradients = self._learner.gradients
        if self._allreduce:
            self._network.loop.call(self._allreduce.begin, order.round)
        alone = len(order.round.members) == 1
        if not self._done:  # or this is another attempt at the step, whose local steps have moved the weights
            self._learner.set_training(True)
            parameters = self._learner.spec.named_parameters().values() if order.wants_digest else None
            self._digest = None if parameters is None else digests.approximate(parameters)
        waiting = [micro_batch for micro_batch in order.micro_batches if micro_batch.index not in self._done]
        if order.local_steps:
            self._local_steps = self._local_steps or LocalSteps(self._learner)
            self._done |= self._local_steps.take(order.local_steps, waiting)
            waiting = []
        send = partial(gradients.send_when_whole, self._contribute)
        why_not_fused, expected = self._learner.why_not_fused, self._activations
        self._learner.fuses_last_two = order.is_link_slow and not alone and 0 < 4 * expected.size <= expected.room
        results = self._learner.compute(waiting, order.batch_size, (lambda: None) if alone else send)
        if not alone:
            gradients.send_the_rest()
        self._done |= {result.index: result for result in results()}
        if self._learner.why_not_fused != why_not_fused and self._learner.device.type == "cuda":
            reason = self._learner.why_not_fused
            self._send(
                Notice(
                    f"A GPU computes one slice of this model at a time, as {reason}. A larger slice size may be faster."
                )
            )
        if alone:
            self._report(order.round.number, None)

    def _contribute(self, bucket: int) -> None:
        assert self._allreduce is not None
        self._network.loop.call(self._allreduce.contribute, bucket)

    def _report(self, number: int, failure: str | None) -> None:
        if self._order is None or self._order.round.number != number:
            return
        gradients = self._learner.gradients
        if gradients.sent_too_soon and len(self._order.round.members) > 1:
            failure = "a gradient grew after it was sent"
        so_far = self._network.bytes_sent if self._network else 0
        sent, self._bytes_reported = so_far - self._bytes_reported, so_far
        buffers = self._learner.buffers.current() if self._local_steps else None
        overhead = (
            self._local_steps.update_seconds / len(self._order.local_steps) if self._local_steps else self._overhead
        )
        self._send(
            m.StepReport(
                number,
                [*self._done.values()],
                gradients.used.copy(),
                overhead,
                sent,
                failure,
                buffers,
                self._loader.lookahead,
                gradients.sparse_rows(),
                self._digest,
                self._learner.buffers.others.noticed_late,
            )
        )

    def _commit(self, commit: m.Commit) -> None:
        assert self._order is not None
        started = perf_counter()
        if exchanged := len(self._order.round.members) > 1:
            assert self._allreduce is not None
            self._network.loop.call(self._allreduce.commit)
        self._hand_overs.pass_on(commit, partial(self._learner.gradients.copy_of_sum, exchanged))
        (self._local_steps or self._learner).commit(commit, exchanged)
        self._loader.review()
        self._order, self._done, self._local_steps, self._overhead = None, {}, None, perf_counter() - started

    @property
    def _learner(self) -> LearningReplica:
        assert isinstance(self._replica, LearningReplica)
        return self._replica
