"""One run of a call. It starts on the driver's CPU, and uses other devices if there is enough work."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import perf_counter
from types import MappingProxyType
from typing import TYPE_CHECKING

from oxteam.errors import UserError, count
from oxteam.kernels import faults
from oxteam.kernels.call import StopFlag
from oxteam.kernels.distributed import tiling
from oxteam.kernels.distributed.device import Device, LocalDevice, RunContext
from oxteam.kernels.distributed.devices import DeviceRegistry
from oxteam.kernels.distributed.messages import RowsUnavailable, TileResult
from oxteam.kernels.distributed.tile_scheduler import Tile, TileScheduler
from oxteam.kernels.distributed.transfer_plan import InputLost, Transfer, TransferPlanner
from oxteam.kernels.distributed.worker_proxy import WorkerLost
from oxteam.kernels.faults import Cancelled, CellFault, Declined
from oxteam.kernels.gpu.engine import unsupported_reason
from oxteam.kernels.spans import Spans

if TYPE_CHECKING:
    from oxteam.kernels.distributed.pool import DevicePool

_POLL_SECONDS = 0.02  # between checks for late tiles
_GPU_SECONDS = 0.5  # with this much work left, opening a GPU is worth its cost
_LEASE_SECONDS = 1
_SETTLE_SECONDS = 60


@dataclass(frozen=True)
class KernelProgress:
    done: int
    total: int
    cells: Mapping[str, int]  # by worker


@dataclass(frozen=True)
class RunOptions:
    """How the user wants a call run."""

    registry: DeviceRegistry
    backend: str
    spread: bool = False
    workers: int = 0
    timeout: float | None = None
    on_progress: Callable[[KernelProgress], object] | None = None
    on_join: Callable[[str], object] | None = None
    cancelled: StopFlag = field(default_factory=StopFlag)


class KernelRun:
    def __init__(self, context: RunContext, wanted: Spans, options: RunOptions) -> None:
        self._context, self._wanted, self._options, self._registry = context, wanted, options, options.registry
        self._events = SimpleQueue[tuple[Tile, Future[TileResult]] | None]()
        self._served_blocks: dict[str, memoryview] = {}
        self._scheduler = TileScheduler(context, wanted, TransferPlanner(context, self._served_blocks))
        self._declined: dict[Device, str] = {}
        self._joined: set[Device] = set()
        self._no_gpu = unsupported_reason(context.call)
        self._suits_gpu = options.backend == "auto" and not self._no_gpu
        self._has_remote_input = not all(array.is_all_local for array in context.inputs)
        needs_team = options.spread or bool(options.workers) or self._has_remote_input
        self._with_team = options.backend != "python" and (self._registry.has_team or needs_team)
        self._starts_locally = options.backend != "webgpu" and not (needs_team or self._scheduler.partition)

    @property
    def _pool(self) -> "DevicePool | None":
        return self._registry.pool if self._with_team else None

    def finish(self) -> None:
        """Raises `InputLost` if an input has lost rows. Output rows that are finished by then are kept."""
        try:
            self._options.cancelled.follower = self._context.stop
            self._options.cancelled.check()
            if not self._starts_locally or not self._finish_locally():
                with self._registry.in_use(self._wake, self._with_team, self._served_blocks):
                    self._wait_for_devices()
                    self._distribute()
                    if self._wanted == self._context.output.rows:
                        self._scheduler.close(self._devices()[0])
        except CellFault as fault:
            raise self._context.call.error_of(fault, 32 if self._options.backend == "webgpu" else 64) from None
        finally:
            self._context.end()

    def _finish_locally(self) -> bool:
        """Compute tiles of growing size. Returns False as soon as the rest is worth distributing."""
        context, scheduler, options = self._context, self._scheduler, self._options
        device = self._registry.local_devices(options.backend)[0]
        assert isinstance(device, LocalDevice)
        total, may_use_gpu = context.call.shape[0], self._suits_gpu and self._registry.may_have_gpu
        row_bytes = context.output.row_bytes + sum(array.row_bytes * array.shape[0] for array in context.inputs) / total
        is_split = (
            self._with_team
            or options.on_progress
            or (may_use_gpu and (context.call.program.loops or context.call.bins))
        )
        grain = tiling.grain_of(context.call.shape)
        size, spent = grain if is_split else total, 0.0
        self._report_joined([device])
        while scheduler.unfinished:
            rows = next(iter(scheduler.unfinished))[:size]
            scheduler.assign(tile := Tile(device, rows, Transfer(), 0, 0))
            self._accept(tile, computed := device.compute(context, rows))
            left, rate = scheduler.unfinished.size, len(rows) / max(computed.seconds, 1e-6)
            spent += computed.seconds
            repays_team = context.output.is_kept or tiling.repays_sharing(left / rate, left * row_bytes / 2)
            repays = (self._with_team and repays_team) or (may_use_gpu and left / rate > _GPU_SECONDS)
            if repays and min(spent, left / rate) > tiling.MEASURABLE_SECONDS:
                return False
            size = tiling.trial_size(grain, total, rate, len(rows))
        return True

    def _wait_for_devices(self) -> None:
        """Wait for the devices that must take part from the start."""
        options, pool = self._options, self._pool
        if options.backend == "webgpu" or (self._suits_gpu and self._registry.may_have_gpu):
            self._registry.open_gpu()
        if pool and not self._starts_locally:
            self._wait(lambda: pool.is_leased, _LEASE_SECONDS)
        if options.spread or options.backend == "webgpu":
            self._wait(self._is_settled, _SETTLE_SECONDS)

        def present() -> int:
            return len({device.name.removesuffix(" (GPU)") for device in self._devices()[0]})

        if not self._wait(lambda: present() >= options.workers, options.timeout):
            ready = count(present(), "worker")
            raise UserError(f"After {options.timeout} s, {ready} can compute this kernel, not {options.workers}.")

    def _is_settled(self) -> bool:
        self._devices()  # which opens the executors' GPUs
        pool, gpu = self._pool, self._registry.gpu_is_hardware
        return (pool is None or pool.is_settled) and (gpu is None or gpu.done())

    def _wait(self, condition: Callable[[], bool], seconds: float | None) -> bool:
        started = perf_counter()
        while not condition():
            if seconds is not None and perf_counter() > started + seconds:
                return False
            self._next_event()
        return True

    def _devices(self) -> tuple[list[Device], list[Device]]:
        """The devices that work, and the driver's own if they only stand by."""
        context, pool, backend = self._context, self._pool, self._options.backend
        own, others = self._registry.local_devices(backend), pool.devices(backend) if pool else []
        is_pipeline = context.output.is_kept or self._has_remote_input
        for device in (*own, *others):
            if device not in self._declined and device.on_gpu and self._no_gpu:
                self._decline(device, self._no_gpu)
            elif device not in self._declined and device.is_remote and not device.host and is_pipeline:
                self._decline(device, "cannot hold a pipeline's rows")
            elif device not in self._declined and device.is_remote and not device.host and context.call.bins:
                self._decline(device, "would have to send every cell's bin")
        own, others = ([device for device in devices if device not in self._declined] for devices in (own, others))
        stands_by = pool is not None and pool.own_worker is None
        # Remote devices first, as their tiles take longer to arrive.
        working, standing_by = (others, own) if stands_by else (others + own, [])
        self._report_joined(working)
        return working, standing_by

    def _distribute(self) -> None:
        scheduler = self._scheduler
        while scheduler.unfinished:
            working, standing_by = self._devices()
            devices = working or standing_by
            self._report_joined(devices)
            for _ in range(scheduler.depth):
                for device in devices:
                    if scheduler.pending and scheduler.has_room(device):
                        is_reserved = self._options.spread and not scheduler.device_stats[device].taken
                        self._assign(scheduler.next_tile(device, devices, is_reserved))
            for device in (*working, *standing_by):
                if not scheduler.running:
                    self._assign(scheduler.next_tile(device, ()))
                elif not scheduler.pending or device not in devices:
                    self._assign(scheduler.backup_tile(device, stands_by=device not in devices))
            if not scheduler.running and self._is_settled() and not any(self._devices()):
                raise self._no_device_error()
            self._next_event()

    def _assign(self, tile: Tile | None) -> None:
        if tile:
            self._scheduler.assign(tile)
            future = tile.device.start(self._context, tile.rows, tile.transfer.sources)
            events = self._events  # not through `self`: a late tile would then keep the run's arrays alive
            future.add_done_callback(lambda done: events.put((tile, done)))

    def _wake(self) -> None:
        self._events.put(None)

    def _next_event(self) -> None:
        self._options.cancelled.check()
        with suppress(Empty):
            if event := self._events.get(timeout=_POLL_SECONDS):
                tile, future = event
                try:
                    computed = future.result()
                except (CellFault, Declined, RowsUnavailable, Cancelled) as error:
                    self._scheduler.running.remove(tile)
                    self._handle_error(tile.device, error)
                else:
                    self._accept(tile, computed)

    def _accept(self, tile: Tile, computed: TileResult) -> None:
        scheduler, output, device = self._scheduler, self._context.output, tile.device
        scheduler.running.remove(tile)
        completed = scheduler.complete(tile, computed.seconds)
        for rows in completed if computed.values is not None else ():
            output.local[rows.start : rows.stop] = computed.values[rows.start - tile.rows.start :][: len(rows)]  # type: ignore[index]
        output.add(device.host if output.is_kept else None, completed)
        if completed and self._options.on_progress:
            cells = dict(scheduler.cells())
            total = self._wanted.size * self._context.call.row_cells
            self._options.on_progress(KernelProgress(sum(cells.values()), total, MappingProxyType(cells)))
        self._options.cancelled.check()

    def _handle_error(self, device: Device, error: Exception) -> None:
        pool = self._registry.pool
        if isinstance(error, CellFault) and device.on_gpu and self._options.backend == "auto":
            # The error may be the GPU's alone. If it is the kernel's, a CPU will meet it too and raise it.
            is_overflow = error.reason == faults.OVERFLOW
            self._decline(device, "has 32-bit ints, which this kernel outgrows" if is_overflow else "met an error")
        elif isinstance(error, RowsUnavailable) and pool:
            if device.host is None:
                pool.report_unreachable(error.args[0])
            else:
                device.host.cannot_reach.add(error.args[0])
            raise InputLost  # restart the run, as that device's later tiles relied on those rows
        elif isinstance(error, Declined):
            self._decline(device, str(error), quietly=isinstance(error, WorkerLost))
        else:
            raise error

    def _decline(self, device: Device, reason: str, quietly: bool = False) -> None:
        self._declined[device] = reason
        if not quietly and self._registry.pool:
            name = self._context.call.program.name
            device.show_reason(f"Left out of {name}: a browser {reason}.")
            self._registry.pool.tell_once(f"{device.name} is left out of {name}: it {reason}.")

    def _no_device_error(self) -> UserError:
        reasons = [f"{device.name} {reason}" for device, reason in self._declined.items()]
        if (gpu := self._registry.gpu_is_hardware) and gpu.exception():
            reasons.append(f"this machine {gpu.exception()}")
        name = self._context.call.program.name
        return UserError(f'No GPU can compute {name}: {"; ".join(reasons)}. Use backend="cpu" or "auto".')

    def _report_joined(self, devices: list[Device]) -> None:
        for device in [device for device in devices if device not in self._joined]:
            self._joined.add(device)
            if self._options.on_join:
                self._options.on_join(device.name)
