"""The exchange over torch.distributed (Gloo or NCCL), for a fast network that the user trusts. It is not encrypted."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import psutil
import torch
import torch.distributed as dist

from oxteam.errors import UserError
from oxteam.team.net.links import Network
from oxteam.timeouts import TIMEOUTS
from oxteam.train.allreduce.buckets import Gradients
from oxteam.train.allreduce.tls import PeerLinks, Round

_POLL_SECONDS = 1e-4
_PATIENCE = timedelta(hours=2)  # a peer may compute for that long; the driver notices a lost one far sooner


@dataclass(frozen=True)
class StoreEntry:
    generation: int
    key: str
    value: bytes


class _LinkStore(dist.Store):
    """Where a group's members find each other. torch's own TCPStore would admit anyone, so entries go over TLS."""

    def __init__(self, publish: Callable[[str, bytes], None]) -> None:
        super().__init__()
        self._publish = publish
        self._entries: dict[str, bytes] = {}
        self._posted = threading.Condition()

    def post(self, key: str, value: bytes) -> None:
        with self._posted:
            self._entries[key] = value
            self._posted.notify_all()

    def set(self, key: str, value: Any) -> None:
        self.post(key, bytes(value))
        self._publish(key, bytes(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: list[str], timeout: object = None) -> None:
        with self._posted:
            if not self._posted.wait_for(lambda: self.check(keys), TIMEOUTS.rendezvous):
                raise TimeoutError("a member of the group did not appear")


class TorchAllReduce(PeerLinks):
    """Like `TlsAllReduce`. A group that loses a member is abandoned with its thread.

    NCCL sums on the GPUs, on a stream of its own, so that a sum that never ends holds up no other work.
    """

    def __init__(self, network: Network, gradients: Gradients, name: str, on_done: Callable[[int, str | None], None]):
        super().__init__(network, name)
        self._gradients, self._on_done = gradients, on_done
        self._round = Round(0, 0, {})
        self._stores: dict[int, _LinkStore] = {}
        self._work: SimpleQueue[tuple[int, int] | None] = SimpleQueue()

    def use(self, backend: str, host: str, device: torch.device) -> None:
        if backend == "nccl" and (device.type != "cuda" or not dist.is_nccl_available()):
            raise UserError("The nccl transport needs an NVIDIA GPU on every worker. Use gloo or tls.")
        self._backend, self._host, self._device = backend, host, device if backend == "nccl" else torch.device("cpu")
        if backend == "nccl":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={_interface_of(host)}")
            # By default torch ends the process when a member is lost, but the survivors can go on without it.
            os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_ENABLE_MONITORING="0")

    def use_gradients(self, gradients: Gradients) -> None:
        """Between steps. The next round that this trainer is in must be of a new generation."""
        self._gradients = gradients

    def begin(self, now: Round) -> None:
        self._peers = self.link_to(now.members, range(len(now.members)))
        if now.generation != self._round.generation:
            self._work.put(None)
            self._work = SimpleQueue()
            self._stores = {number: store for number, store in self._stores.items() if number >= now.generation}
            if len(now.members) > 1:
                arguments = (now, self._store(now.generation), self._work)
                threading.Thread(target=self._reduce, args=arguments, daemon=True).start()
        self._round, self._ready, self._next = now, set[int](), 0

    def contribute(self, bucket: int) -> None:
        self._ready.add(bucket)
        while self._next in self._ready:  # every member must take them in one order
            self._work.put((self._round.number, self._next))
            self._next += 1

    def receive(self, message: object) -> bool:
        if isinstance(message, StoreEntry) and message.generation >= self._round.generation:
            self._store(message.generation).post(message.key, message.value)
        return isinstance(message, StoreEntry)

    def commit(self) -> None:
        """It keeps nothing between steps."""

    def _store(self, generation: int) -> _LinkStore:
        def publish(key: str, value: bytes) -> None:
            for link in self._peers.values():
                link.send(StoreEntry(generation, key, value))

        return self._stores.setdefault(generation, _LinkStore(publish))

    def _reduce(self, first: Round, store: _LinkStore, work: SimpleQueue[tuple[int, int] | None]) -> None:
        buckets, own = self._gradients.buckets, self._gradients.own
        try:
            with ExitStack() as stack:
                group = self._group(store, list(first.members).index(self.name), len(first.members))
                if self._backend == "nccl":
                    stack.enter_context(torch.cuda.stream(torch.cuda.Stream(self._device)))
                    stack.callback(group.abort)  # ends a kernel that waits for a lost member
                scratch = torch.empty_like(own)  # a failed all-reduce leaves it half summed
                while task := work.get():
                    number, bucket = task
                    part = scratch[buckets[bucket]].copy_(own[buckets[bucket]])
                    summing = group.allreduce([part])
                    while self._backend == "nccl" and not summing.is_completed():  # its `wait` would not block
                        if first.generation != self._round.generation:
                            return
                        time.sleep(_POLL_SECONDS)
                    summing.wait()
                    self.network.loop.call(self._accept, number, bucket, part)
        except Exception as error:
            self.network.loop.call(self._fail, first.generation, f"{self._backend} failed: {error}")

    def _group(self, store: _LinkStore, rank: int, size: int) -> Any:
        if self._backend == "nccl":
            torch.cuda.set_device(self._device)
            return dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=self._host)], _PATIENCE
        return gloo(store, rank, size, options)

    def _accept(self, number: int, bucket: int, summed: torch.Tensor) -> None:
        if number == self._round.number:
            self._gradients.total[self._gradients.buckets[bucket]] = summed
            if bucket == len(self._gradients.buckets) - 1:
                self._on_done(number, None)

    def _fail(self, generation: int, reason: str) -> None:
        if generation == self._round.generation:
            self._on_done(self._round.number, reason)


def _interface_of(host: str) -> str:
    """The network interface that has this address, as NCCL takes no address itself."""
    return next(name for name, found in psutil.net_if_addrs().items() if any(each.address == host for each in found))
