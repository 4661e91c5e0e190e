"""Results that stay on the workers: computing them, recomputing lost rows from their lineage, and collecting them."""

import heapq
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from oxteam.kernels.call import StopFlag
from oxteam.kernels.distributed.array import DistributedArray, Lineage
from oxteam.kernels.distributed.device import RunContext
from oxteam.kernels.distributed.devices import DeviceRegistry
from oxteam.kernels.distributed.messages import RowsUnavailable
from oxteam.kernels.distributed.run import KernelRun, RunOptions
from oxteam.kernels.distributed.transfer_plan import InputLost
from oxteam.kernels.spans import Spans

# Past either limit the driver fetches the result and drops its lineage, which bounds recovery time and memory.
_MOST_SECONDS = 60
_MOST_HELD_BYTES = 2**30


def make(output: DistributedArray, lineage: Lineage, options: RunOptions) -> None:
    started, output.lineage = perf_counter(), lineage
    complete(output, options)
    if output.is_all_local:
        output.lineage = None
        return
    # Copy the user's arrays, which may change before the lineage is needed.
    copies = {array: DistributedArray.of(array.local.copy()) for array in lineage.inputs if not array.is_kept}
    earlier = [array.lineage for array in lineage.inputs if array.lineage]
    output.lineage = lineage = replace(
        lineage,
        inputs=[copies.get(array, array) for array in lineage.inputs],
        seconds=perf_counter() - started + max((before.seconds for before in earlier), default=0),
        held_bytes=sum(copy.local.nbytes for copy in copies) + max((each.held_bytes for each in earlier), default=0),
    )
    if options.registry.pool:
        options.registry.pool.results.add(output)
    if earlier and (lineage.seconds > _MOST_SECONDS or lineage.held_bytes > _MOST_HELD_BYTES):
        collect(output, options.registry)


def collect(array: DistributedArray, registry: DeviceRegistry) -> NDArray[Any]:
    while not array.is_all_local:
        assert array.lineage and registry.pool
        complete(array, RunOptions(registry, array.lineage.backend))
        try:
            for holder in filter(None, list(array.holders)):
                for rows in array.held_by(holder) - array.held_by(None):
                    registry.pool.peers.fetch(holder.executor.address, array.key, rows, array.local, StopFlag())
                    array.add(None, Spans.of(rows))
        except RowsUnavailable as error:
            registry.pool.report_unreachable(error.args[0])
    array.lineage = None
    return array.local


def complete(array: DistributedArray, options: RunOptions) -> None:
    """Compute whichever of its rows no worker holds."""
    while array.lost(array.rows):
        steps = _steps_to(array)
        last_use = {source: step for step, _ in steps if step.lineage for source in step.lineage.inputs}
        with suppress(InputLost):
            for step, rows in steps:
                assert step.lineage
                quiet = RunOptions(options.registry, step.lineage.backend, cancelled=options.cancelled)
                context = RunContext(step.lineage.call, step.lineage.inputs, step)
                KernelRun(context, rows, options if step is array else quiet).finish()
                for source in step.lineage.inputs:
                    if source.is_released and last_use[source] is step:
                        source.release()


def _steps_to(goal: DistributedArray) -> list[tuple[DistributedArray, Spans]]:
    """The arrays and rows to compute, in order. Not recursive, as a stencil's lineage has thousands of steps."""
    wanted = defaultdict[DistributedArray, Spans](Spans, {goal: goal.rows})
    newest_first, steps = [(-goal.key, goal)], []
    while newest_first:
        array = heapq.heappop(newest_first)[1]
        if (lost := array.lost(wanted[array])) and array.lineage:
            steps.append((array, lost))
            for rows in lost:
                for source, read in zip(array.lineage.inputs, array.lineage.call.rows_read(rows), strict=True):
                    if source not in wanted:
                        heapq.heappush(newest_first, (-source.key, source))
                    wanted[source] |= read
    return steps[::-1]
