"""Runs a tile on a GPU, split into as many dispatches as that GPU's limits require."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from numpy.typing import NDArray

from oxteam.errors import size_in_words
from oxteam.kernels import faults, ir
from oxteam.kernels.call import Call, StopFlag
from oxteam.kernels.faults import CellFault, Declined
from oxteam.kernels.gpu import underflow, wgsl
from oxteam.kernels.gpu.budget import WorkBudget
from oxteam.kernels.gpu.device import HAS_RUN, MOST_CELLS, MOST_RESULT_BYTES, WORKGROUP, Dispatch, Gpu, Status
from oxteam.kernels.ir import Program
from oxteam.kernels.spans import Spans

_MAX_ITERATIONS = 60_000  # of a cell's loops, in one round
_PROBE_ITERATIONS = 70_000
_MOST_LANES = 16  # cells that a software GPU runs in lockstep
_FLUSHED = "takes floats below 1.2e-38 for zero, and here that matters"
_LOOP_PROBE = (
    wgsl.preamble(4)
    + """
@compute @workgroup_size(1) fn main() {
  var done = 0u;
  for (var left = words[0].x; left > 0u; left -= 1u + state[0]) { done += 1u; out.values[0] = done; }
}"""
)


def unsupported_reason(call: Call) -> str | None:
    """Why no GPU can compute this call, if that is known beforehand. It completes "A GPU ..."."""
    if call.program.float_bits > 32 and call.program.uses_floats:
        return "has no float64, in which this kernel works (precision=32 changes that, unless it casts to np.float64)"
    if any(array.dtype == "float64" for array in call.program.arrays):
        return "cannot read float64"
    if not call.starts_within_32_bits:
        return "has 32-bit ints, and a number or an extent here is too large for them"
    return None


class GpuEngine:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._pausing: WeakSet[Program] = WeakSet()
        self._budgets: WeakKeyDictionary[Program, WorkBudget] = WeakKeyDictionary()
        self._uploaded: WeakKeyDictionary[StopFlag, dict[int, tuple[Spans, Any]]] = WeakKeyDictionary()  # by call

    def compute(
        self, call: Call, arrays: Sequence[NDArray[Any]], rows: range, out: NDArray[Any], stop: StopFlag
    ) -> float:
        if len(arrays) > (most := self.gpu.storage_buffers - 2):
            raise Declined(f"can read at most {most} arrays")
        read = call.rows_read(rows)
        windows = [_window(spans, len(array)) for spans, array in zip(read, arrays, strict=True)]
        for declared, array, window in zip(call.program.arrays, arrays, windows, strict=True):
            if (size := sum(array[run.start : run.stop].nbytes for run in window)) > self.gpu.buffer_bytes:
                if len(rows) == 1:
                    raise Declined(
                        f"holds {size_in_words(self.gpu.buffer_bytes)} in a buffer, and one row of the output "
                        f"may read {size_in_words(size)} of {declared.name}"
                    )
                half = len(rows) // 2
                parts = (rows[:half], out[:half]), (rows[half:], out[half:])
                return sum(self.compute(call, arrays, *part, stop) for part in parts)

        uploaded = self._uploaded.setdefault(stop, {})
        for number, (array, spans, window) in enumerate(zip(arrays, read, windows, strict=True)):
            if number not in uploaded or uploaded[number][0] != spans:
                uploaded[number] = spans, self.gpu.upload(array, window)
        buffers = [uploaded[number][1] for number in range(len(arrays))]
        firsts = [window[0].start for window in windows]
        if call.program not in self._budgets:
            self._budgets[call.program] = WorkBudget(call.program, self._max_iterations(call.program))
        flat, done, started = out.reshape(-1, len(call.program.results)), 0, perf_counter()
        while done < len(flat):
            stop.check()
            done += self._dispatch(call, rows.start * call.row_cells + done, flat[done:], buffers, firsts, stop)
        return perf_counter() - started

    def _dispatch(
        self, call: Call, first: int, out: NDArray[Any], buffers: list[Any], firsts: list[int], stop: StopFlag
    ) -> int:
        """Returns how many cells it has computed."""
        program, results = call.program, len(call.program.results)
        shader, state_words = wgsl.shader_of(program)
        state_words *= program in self._pausing
        budget = self._budgets[program]
        cells, max_iterations = budget.split(
            min(len(out), MOST_CELLS, MOST_RESULT_BYTES // (4 * results), 2**24 // max(1, state_words))
        )
        given = [wgsl.float_word(n) if isinstance(n, float) else n % 2**32 for n in call.given]
        padding = [0] * (3 - len(call.shape))
        header = [cells, max_iterations, int(state_words > 0), *_cell_at(first, call), *padding, *call.shape, *padding]
        words = [*header, 0, *firsts, *given]
        sizes = 4 * (Status.END + cells * results), 4 * cells * state_words
        dispatch = Dispatch(program.name, shader, words, buffers, -(-cells // WORKGROUP), *sizes)
        started = perf_counter()
        answer = self._run(dispatch, stop)
        # A workgroup's cells run in lockstep, so each of them takes as long as its first.
        budget.note(max(cells, WORKGROUP * int(answer[Status.ITERATIONS])), perf_counter() - started)
        if answer[Status.OUT_OF_RANGE]:
            raise Declined("cannot take the sine of an angle over 100,000, or the remainder of a huge quotient")
        if answer[Status.FAULTS]:
            raise Declined(_FLUSHED) if answer[Status.UNDERFLOWED] else _fault_in(answer, call, first, cells)
        if answer[Status.PAUSED]:
            if state_words or not program.loops:
                raise Declined("left cells unfinished")
            self._pausing.add(program)
            return 0
        kind = "f" if program.results[0].type == "float" else "u" if ir.is_uint32(program.results[0]) else "i"
        values = answer[Status.END :].view(f"<{kind}4")
        if answer[Status.UNDERFLOWED]:
            words[wgsl.Word.IS_RERUN] = 1
            # With a limit, as a loop that waits for a float to reach zero would now never end.
            again = self._run(replace(dispatch, words=words, max_rounds=int(answer[Status.ROUNDS]) + 1), stop)
            is_complete = not (again[Status.FAULTS] or again[Status.PAUSED])
            if not is_complete or not underflow.agree(values, again[Status.END :].view(values.dtype)):
                raise Declined(_FLUSHED)
        out[:cells] = values.reshape(cells, results)
        return cells

    def _run(self, dispatch: Dispatch, stop: StopFlag) -> NDArray[np.uint32]:
        answer = np.frombuffer(self.gpu.run(dispatch, stop), "<u4")
        if answer[Status.MARK] != HAS_RUN:
            raise Declined("dropped the work")
        return answer

    def _max_iterations(self, program: Program) -> int:
        """llvmpipe silently ends loops at a limit, which counts all loops and all cells in lockstep together."""
        if not program.loops or (limit := self._loop_limit) is None:
            return _MAX_ITERATIONS
        is_nested = any(ir.loops_in(loop.body) for loop in program.loops)
        return max(1, int(0.9 * limit) // (len(program.loops) * (_MOST_LANES if is_nested else 1)))

    @cached_property
    def _loop_limit(self) -> int | None:
        answer = self.gpu.run(
            Dispatch("", _LOOP_PROBE, [_PROBE_ITERATIONS], [], 1, 4 * (Status.END + 4), 0), StopFlag()
        )
        iterations = int(np.frombuffer(answer, "<u4")[Status.END])
        return None if iterations >= _PROBE_ITERATIONS else iterations


def _cell_at(place: int, call: Call) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(place, call.shape)))


def _fault_in(answer: NDArray[np.uint32], call: Call, first: int, cells: int) -> Exception:
    """It may come from a browser, and so is checked."""
    place = first + min(int(answer[Status.CELL]), cells - 1)
    fault = CellFault(int(answer[Status.CODE]), _cell_at(place, call), int(answer.view("<i4")[Status.VALUE]))
    if fault.location < len(locations := call.program.locations):
        location = locations[fault.location]
        axes = len(call.array_shapes[location.array]) if location.array >= 0 else 0
        if fault.reason < faults.BAD_INDEX + axes and (fault.reason == faults.FAILED_CHECK) == bool(location.error):
            return fault
    return Declined("reported an error that this kernel cannot have")


def _window(rows: Spans, length: int) -> list[range]:
    """The shortest range that covers `rows`. It is in two parts if it wraps from the last row to the first."""
    if not rows:
        return [range(0)]
    whole = range(rows.runs[0][0], rows.runs[-1][1])
    gap = max((range(a.stop, b.start) for a, b in itertools.pairwise(rows)), key=len, default=range(0))
    return [range(gap.stop, length), range(gap.start)] if length - len(gap) < len(whole) else [whole]
