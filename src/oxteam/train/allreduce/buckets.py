"""One flat array of gradients, in buckets that can leave while the backward pass still runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oxteam.train.core.host_copy import fence

_BUCKET_BYTES = 4 << 20
_ALIGNMENT = 16  # elements


class Gradients:
    """`own` is the sum over this worker's micro-batches of a step. The all-reduce fills `total` with the whole team's.

    `own` is never summed in place, so a step that loses a worker can be summed again with nothing recomputed.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], device: torch.device, staged: bool) -> None:
        """With `staged`, gradients gather on `device`, and `own` and `total` are copies on the host."""
        self.parameters = parameters
        wide = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in parameters)
        dtype = torch.float64 if wide else torch.float32
        self.spans, self.bucket_of, self.buckets = _lay_out(parameters, _BUCKET_BYTES // dtype.itemsize)
        self._bucket_sizes = np.bincount(self.bucket_of)

        self._device = device
        self._gathered = torch.zeros(self.buckets[-1].stop, dtype=dtype, device=device)
        host = partial(torch.empty, len(self._gathered), dtype=dtype, pin_memory=device.type == "cuda")
        self.own = host() if staged else self._gathered
        self.total = host() if staged else torch.empty_like(self._gathered)
        self._own_views = self._views(self._gathered)
        self._total_views = self._own_views if staged else self._views(self.total)
        # On a GPU, a thread waits for each bucket in the backward pass's stead, and a stream of its own copies it.
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._sender = ThreadPoolExecutor(1, "oxteam-buckets")
        self._sending: list[Future[None]] = []
        self._counted: torch.Tensor | None = None

        self.used = np.zeros(len(parameters), dtype=bool)
        self.sent_too_soon = False
        self._overlap = True
        self._rows: dict[int, list[torch.Tensor]] = {}  # of each parameter whose gradients have all been sparse
        self._send: Callable[[int], None] | None = None
        for at, parameter in enumerate(parameters):
            parameter.grad = None
            parameter.register_post_accumulate_grad_hook(partial(self._gather, at))

    def send_when_whole(self, send: Callable[[int], None]) -> None:
        """Call `send` with each bucket that the next backward pass completes. Follow with `send_the_rest`."""
        self._send = send
        self._unsent = set(range(len(self.buckets)))
        self._awaited = self._bucket_sizes.copy()
        self.sent_too_soon = False

    def send_the_rest(self) -> None:
        """Returns when every bucket has been sent, and so the backward pass is over."""
        self._zero_the_unused()
        for bucket in sorted(self._unsent):
            self._release(bucket)
        self._send = None
        while self._sending:
            self._sending.pop().result()

    @contextmanager
    def counted_only_if(self, condition: torch.Tensor | bool) -> Iterator[bool]:
        """Yields whether to run the backward pass. A condition on a GPU is not waited for, but masks the gradients."""
        self._counted = condition if torch.is_tensor(condition) and not condition.is_cpu else None
        try:
            yield self._counted is not None or bool(condition)
        finally:
            self._counted = None

    def take_own(self) -> list[torch.Tensor]:
        """A copy of each parameter's gradient so far. They are then cleared."""
        self._zero_the_unused()
        self.clear()
        return self._views(self._gathered.clone())

    def hold(self, values: Iterable[torch.Tensor]) -> None:
        """Have these summed, one a parameter, in place of gradients."""
        for view, value in zip(self._own_views, values, strict=True):
            view.copy_(value)
        self.used[:] = True

    def copy_of_sum(self, exchanged: bool) -> NDArray[Any]:
        """On the host, before it is scaled."""
        return (self.total if exchanged else self._gathered).to("cpu", copy=True).numpy()

    def adopt_sum(self, flat: NDArray[Any]) -> None:
        """Hold another trainer's `copy_of_sum` as this one's own."""
        self._gathered.copy_(torch.tensor(flat))

    def summed(self, scale: float, exchanged: bool) -> list[torch.Tensor]:
        """Each parameter's part of the team's sum, on the device. For a trainer that is alone, that is its own."""
        flat, views = (self._gathered, self._own_views)
        if exchanged and self.own is self._gathered:
            flat, views = self.total, self._total_views
        elif exchanged:
            flat.copy_(self.total, non_blocking=flat.is_cuda)  # the next sum begins after the next backward pass
        if scale != 1:
            flat.mul_(scale)
        return views

    def hand_to_optimizer(
        self, scale: float, used: NDArray[np.bool_], exchanged: bool, sparse_rows: Mapping[int, Any] | None = None
    ) -> None:
        """Set each `grad` to the step's gradient. One that no micro-batch used stays None, as in a plain loop."""
        views, sparse_rows = self.summed(scale, exchanged), sparse_rows or {}
        for at in np.flatnonzero(used).tolist():
            gradient = views[at].to(self.parameters[at].dtype)
            self.parameters[at].grad = _sparse(gradient, sparse_rows[at]) if at in sparse_rows else gradient

    def sparse_rows(self) -> dict[int, NDArray[np.int64]]:
        return {at: torch.cat(rows).unique().cpu().numpy() for at, rows in self._rows.items()}

    def clear(self) -> None:
        self.used[:] = False
        self._send = None
        self._rows.clear()
        for parameter in self.parameters:
            parameter.grad = None

    def _zero_the_unused(self) -> None:
        if unused := [self._own_views[at] for at in np.flatnonzero(~self.used)]:
            torch._foreach_zero_(unused)

    @torch.no_grad()
    def _gather(self, at: int, parameter: torch.Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if gradient.is_sparse and (at in self._rows or not self.used[at]):
            self._rows.setdefault(at, []).append(gradient._indices()[0])
        elif self._rows:
            self._rows.pop(at, None)
        if self._counted is not None:
            gradient = gradient.to_dense().where(self._counted, 0)
        view = self._own_views[at]
        if self.used[at]:
            view.add_(gradient)
        elif gradient.is_sparse:
            view.zero_().add_(gradient)
        else:
            view.copy_(gradient)
        self.used[at] = True

        if self._send is None or not self._overlap:
            return
        bucket = self.bucket_of[at]
        self._awaited[bucket] -= 1
        if bucket not in self._unsent:
            # Reentrant checkpointing can deliver one parameter's gradient in several parts.
            self.sent_too_soon, self._overlap = True, False
        elif not self._awaited[bucket] and self.used[self.bucket_of == bucket].all():
            self._release(bucket)

    def _release(self, bucket: int) -> None:
        assert self._send is not None
        self._unsent.remove(bucket)
        span, send = self.buckets[bucket], partial(self._send, int(bucket))
        if self._stream is None:
            if self.own is not self._gathered:
                self.own[span].copy_(self._gathered[span])
            return send()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            self.own[span].copy_(self._gathered[span], non_blocking=True)
            arrived = fence(self._device)

        def send_on_arrival() -> None:
            arrived()
            send()

        self._sending.append(self._sender.submit(send_on_arrival))

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Each parameter's part of `flat`, in that parameter's own layout, as fused optimizers require."""
        views = []
        for parameter, span in zip(self.parameters, self.spans, strict=True):
            part = torch.view_as_complex(flat[span].view(-1, 2)) if parameter.is_complex() else flat[span]
            views.append(part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride()))
        return views


def _sparse(gradient: torch.Tensor, rows: NDArray[np.int64]) -> torch.Tensor:
    """With `rows` even where they are zero, as SparseAdam still moves those. Compression may have filled others."""
    kept = gradient.reshape(len(gradient), -1).any(1)
    kept[torch.tensor(rows)] = True
    return torch.sparse_coo_tensor(kept.nonzero().T, gradient[kept], gradient.shape, check_invariants=False).coalesce()


def _lay_out(parameters: Sequence[torch.Tensor], bucket_length: int) -> tuple[list[slice], NDArray[Any], list[slice]]:
    """Each parameter's span and bucket, and each bucket's span. The last layers come first, as they finish first."""
    spans, bucket_of, buckets = [], [], [slice(0, 0)]
    for parameter in reversed(parameters):
        start = buckets[-1].stop
        if start - buckets[-1].start >= bucket_length:
            buckets.append(slice(start, start))
        length = parameter.numel() * (2 if parameter.is_complex() else 1)
        spans.append(slice(start, start + length))
        bucket_of.append(len(buckets) - 1)
        buckets[-1] = slice(buckets[-1].start, start + length + -length % _ALIGNMENT)
    return spans[::-1], np.array(bucket_of[::-1]), buckets
