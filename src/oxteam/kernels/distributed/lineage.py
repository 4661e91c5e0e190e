"""Results that stay on the workers: making them, making lost rows again, and bringing them home."""

import heapq
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from oxteam.kernels.call import Stop
from oxteam.kernels.distributed.array import Recipe, Stock
from oxteam.kernels.distributed.device import Job
from oxteam.kernels.distributed.devices import Roster
from oxteam.kernels.distributed.messages import Unreachable
from oxteam.kernels.distributed.run import Manner, Run
from oxteam.kernels.distributed.transfer_plan import Starved
from oxteam.kernels.spans import Spans

# Past either, the caller takes a copy, which bounds what a lost worker costs and what is held to make up for one.
_MOST_SECONDS = 60
_MOST_HELD_BYTES = 2**30


def make(output: Stock, recipe: Recipe, manner: Manner) -> None:
    started, output.recipe = perf_counter(), recipe
    complete(output, manner)
    if output.is_all_here:
        output.recipe = None
        return
    # The user may change their arrays, and the recipe must outlast that.
    copies = {stock: Stock.of(stock.here.copy()) for stock in recipe.inputs if not stock.is_kept}
    earlier = [stock.recipe for stock in recipe.inputs if stock.recipe]
    output.recipe = recipe = replace(
        recipe,
        inputs=[copies.get(stock, stock) for stock in recipe.inputs],
        seconds=perf_counter() - started + max((before.seconds for before in earlier), default=0),
        held_bytes=sum(copy.here.nbytes for copy in copies) + max((before.held_bytes for before in earlier), default=0),
    )
    if manner.roster.fleet:
        manner.roster.fleet.results.add(output)
    if earlier and (recipe.seconds > _MOST_SECONDS or recipe.held_bytes > _MOST_HELD_BYTES):
        bring_home(output, manner.roster)


def bring_home(stock: Stock, roster: Roster) -> NDArray[Any]:
    while not stock.is_all_here:
        assert stock.recipe and roster.fleet
        complete(stock, Manner(roster, stock.recipe.backend))
        try:
            for holder in filter(None, list(stock.holders)):
                for rows in stock.at(holder) - stock.at(None):
                    roster.fleet.peers.fetch(holder.executor.address, stock.key, rows, stock.here, Stop())
                    stock.add(None, Spans.of(rows))
        except Unreachable as error:
            roster.fleet.suspect(error.args[0])
    stock.recipe = None
    return stock.here


def complete(stock: Stock, manner: Manner) -> None:
    """See that somebody holds each of its rows."""
    while stock.lost(stock.rows):
        steps = _steps_to(stock)
        last_use = {source: step for step, _ in steps if step.recipe for source in step.recipe.inputs}
        with suppress(Starved):
            for step, rows in steps:
                assert step.recipe
                how = (
                    manner if step is stock else Manner(manner.roster, step.recipe.backend, cancelled=manner.cancelled)
                )
                Run(Job(step.recipe.call, step.recipe.inputs, step), rows, how).finish()
                for source in step.recipe.inputs:
                    if source.is_released and last_use[source] is step:
                        source.release()


def _steps_to(goal: Stock) -> list[tuple[Stock, Spans]]:
    """What must be computed, in order. Not by recursion, as a stencil's past is thousands of steps long."""
    wanted, newest_first, steps = defaultdict[Stock, Spans](Spans, {goal: goal.rows}), [(-goal.key, goal)], []
    while newest_first:
        stock = heapq.heappop(newest_first)[1]
        if (lost := stock.lost(wanted[stock])) and stock.recipe:
            steps.append((stock, lost))
            for rows in lost:
                for source, read in zip(stock.recipe.inputs, stock.recipe.call.rows_read(rows), strict=True):
                    if source not in wanted:
                        heapq.heappush(newest_first, (-source.key, source))
                    wanted[source] |= read
    return steps[::-1]
