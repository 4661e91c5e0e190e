"""The public interface: `@oxteam.kernel` and `Kernel.over`."""

import asyncio
import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FunctionType, MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
from numpy.typing import DTypeLike

import oxteam
from oxteam.errors import UserError, require_positive, size_in_words
from oxteam.kernels import ir, lost_digits, summary
from oxteam.kernels.call import Call, StopFlag
from oxteam.kernels.cpu.engine import CpuEngine
from oxteam.kernels.distributed import lineage
from oxteam.kernels.distributed.array import DistributedArray, Lineage
from oxteam.kernels.distributed.buffer_pool import BufferPool
from oxteam.kernels.distributed.devices import registry_of
from oxteam.kernels.distributed.run import KernelProgress, RunOptions
from oxteam.kernels.faults import CellFault
from oxteam.kernels.gpu.engine import unsupported_reason
from oxteam.kernels.language.inputs import gather, normalised, type_key
from oxteam.kernels.language.source import source_of
from oxteam.kernels.language.translation import CompileOptions, Translation, translate
from oxteam.kernels.python_backend import PythonEngine
from oxteam.kernels.remote_array import RemoteArray
from oxteam.kernels.summary import Summary

if TYPE_CHECKING:
    from oxteam.team.team import Team

BACKENDS = ("auto", "cpu", "webgpu", "python")
_MOST_TRANSLATIONS = 256
_RECOMPUTED_CELLS = 2**14
_MEMORY = psutil.virtual_memory().total


def kernel(function: Callable[..., Any]) -> "Kernel":
    """Make a kernel of a function that computes one cell. Its first argument is the cell's indices, as a tuple."""
    return function if isinstance(function, Kernel) else Kernel(function)


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType) or function.__code__.co_argcount < 1:
            raise UserError("A kernel is a plain function whose first argument is the cell: def name(at, ...).")
        if inspect.iscoroutinefunction(function):
            raise UserError("A kernel is not `async`. To await one, use `await name.over(...).run_async(...)`.")
        source_of(function)  # read it now, before its file can change
        functools.update_wrapper(self, function)
        self.__kernel_function__, self._signature = function, inspect.signature(function, follow_wrapped=False)
        self._translations: dict[Hashable, Translation] = {}

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """The function itself, for one cell."""
        return self.__kernel_function__(*args, **keywords)

    def over(
        self,
        shape: int | Sequence[int],
        team: "Team | None" = None,
        backend: str = "auto",
        dtype: DTypeLike | None = None,
        *,
        precision: int | None = None,
        reduce: str | None = None,
        bins: int | None = None,
        keep: bool = False,
        image: bool = False,
        spread: bool = False,
        workers: int | None = None,
        timeout: float | None = None,
        on_progress: Callable[[KernelProgress], object] | None = None,
        on_join: Callable[[str], object] | None = None,
    ) -> "BoundKernel":
        """A function that takes the kernel's other arguments, and computes every cell of `shape`."""
        extents = _extents(shape)
        require_positive(workers=workers)
        if backend not in BACKENDS:
            raise UserError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
        if precision not in (None, 32, 64):
            raise UserError(f"precision is the bits of a float, 32 or 64, not {precision!r}.")
        if image and (len(extents) != 2 or dtype is not None or keep):
            raise UserError("An image's shape is (height, width), and it takes neither dtype nor keep.")
        bins = _checked_summary(reduce, bins, math.prod(extents), image or keep)
        if team is not None and not isinstance(team, oxteam.Team):
            raise UserError(f"team must be a Team, such as oxteam.Team.connect() gives, not {team!r}.")
        if workers and (team is None or backend == "python"):
            raise UserError('Waiting for workers needs a team, and a backend other than "python".')
        options = RunOptions(registry_of(team), backend, spread, workers or 0, timeout, on_progress, on_join)
        compile_options = CompileOptions(len(extents), _dtype_name(dtype), precision, image, backend, reduce, bins)
        return BoundKernel(self, extents, compile_options, options, BufferPool() if keep else None)

    def _prepare(
        self, compile_options: CompileOptions, args: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[ir.Program, list[Any], list[Any]]:
        """The program for these arguments, with its numbers and its arrays."""
        try:
            bound = self._signature.bind(None, *args, **keywords)
        except TypeError as error:
            raise UserError(f"The arguments do not fit {self.__kernel_function__.__name__}: {error}.") from None
        bound.apply_defaults()
        arguments = {name: normalised(value, name, True) for name, value in list(bound.arguments.items())[1:]}
        key = compile_options, type_key(values := tuple(arguments.values()), True)
        known = self._translations.get(key)
        numbers, arrays = list[Any](), list[Any]()
        gather(values, True, numbers, arrays)
        outside = known.captured_arrays() if known else None
        if known is None or outside is None or not known.holds_for(numbers, arrays + outside):
            if len(self._translations) >= _MOST_TRANSLATIONS:
                self._translations = {}
            known = self._translations[key] = translate(self.__kernel_function__, arguments, compile_options)
            outside = known.captured_arrays() or []
        if wide := [number for number in numbers if isinstance(number, int) and not ir.fits(number, 64)]:
            raise UserError(f"A kernel's whole numbers must fit in 64 bits, and {wide[0]} does not.")
        return known.program, numbers, arrays + outside


@dataclass(frozen=True)
class BoundKernel:
    _kernel: Kernel
    _shape: tuple[int, ...]
    _compile_options: CompileOptions
    _options: RunOptions
    _buffers: BufferPool | None  # None unless results are kept

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        program, numbers, arrays = self._kernel._prepare(self._compile_options, args, keywords)
        call, compiling = self._call(program, numbers, arrays), self._compile_options
        if program.float_bits == 32 and not compiling.precision:
            lost_digits.warn(program, call.numbers, arrays)
        if not call.summary:
            return self._computed(call, arrays, self._options)
        try:
            partials = self._computed(call, arrays, self._in_cells(call.summary))
        except UserError as error:
            if compiling.reduce and (cell := vars(error).get("_cell")):
                self._raise_at_its_cell(call.summary.places(range(cell[0], cell[0] + 1)), args, keywords)
            raise
        if compiling.reduce:
            return summary.reduced(compiling.reduce, partials, program, compiling.dtype)
        return summary.binned(partials, compiling.dtype)

    def _call(self, program: ir.Program, numbers: list[Any], arrays: list[Any]) -> Call:
        shapes = tuple(array.shape for array in arrays)
        if not self._compile_options.is_summary:
            return Call(program, self._shape, tuple(numbers), shapes)
        plan = Summary.of(self._shape, self._compile_options.bins, len(program.results))
        return Call(program, plan.shape, (*plan.numbers, *numbers), shapes, plan)

    def _in_cells(self, plan: Summary) -> RunOptions:
        """The options, with progress counted in the user's cells and not in partial results."""
        if not (report := self._options.on_progress):
            return self._options

        def scaled(progress: KernelProgress) -> None:
            ends = [plan.cells * done // progress.total for done in itertools.accumulate(progress.cells.values())]
            cells = dict(zip(progress.cells, map(operator.sub, ends, [0, *ends]), strict=True))
            report(KernelProgress(ends[-1], plan.cells, MappingProxyType(cells)))

        return replace(self._options, on_progress=scaled)

    def _raise_at_its_cell(self, places: range, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        """Compute a failed part of a reduction again, a cell at a time, to learn which of them fails."""
        compiling = replace(self._compile_options, reduce=None, is_flat=True)
        program, numbers, arrays = self._kernel._prepare(compiling, args, keywords)
        plan, engine = (
            Summary.of(self._shape, None, 1),
            PythonEngine() if compiling.backend == "python" else CpuEngine(1),
        )
        call = Call(program, (plan.cells,), (*plan.numbers, *numbers), tuple(array.shape for array in arrays), plan)
        arrays = [np.asarray(array, known.dtype) for array, known in zip(arrays, program.arrays, strict=True)]
        for start in range(0, len(places), _RECOMPUTED_CELLS):
            some = places[start : start + _RECOMPUTED_CELLS]
            try:
                engine.compute(call, arrays, some, call.new_output(len(some)), self._options.cancelled)
            except CellFault as fault:
                raise call.error_of(fault) from None

    def _computed(self, call: Call, arrays: list[Any], options: RunOptions) -> Any:
        program = call.program
        if options.backend == "webgpu" and (reason := unsupported_reason(call)):
            raise UserError(f'{program.name} cannot run with backend="webgpu": a GPU {reason}. Or use backend="cpu".')
        no_rows = call.new_output(0)
        output = DistributedArray((call.shape[0], *no_rows.shape[1:]), no_rows.dtype, bool(self._buffers))
        if (size := math.prod(output.shape) * output.dtype.itemsize) > _MEMORY:
            raise UserError(
                f"The output would take {size_in_words(size)}, and this machine has {size_in_words(_MEMORY)}."
            )
        remote = None
        if self._buffers:
            remote = RemoteArray(output, options.registry)  # made first, so that a failure frees the output's rows
            output.local = self._buffers.empty(output.shape, output.dtype)
        if size:
            inputs = [self._input(array, known.dtype) for array, known in zip(arrays, program.arrays, strict=True)]
            lineage.make(output, Lineage(call, inputs, options.backend), options)
        else:
            output.add(None, output.rows)
        if self._compile_options.image:
            from PIL import Image

            return Image.fromarray(output.local)
        return remote or output.local

    async def run_async(self, /, *args: Any, **keywords: Any) -> Any:
        """The same call, awaited. Cancelling it stops the work. Callbacks run on another thread."""
        cancelled = StopFlag()
        launch = replace(self, _options=replace(self._options, cancelled=cancelled))
        try:
            return await asyncio.to_thread(launch, *args, **keywords)
        finally:
            cancelled.set()

    def _input(self, array: Any, dtype: str) -> DistributedArray:
        if isinstance(array, RemoteArray) and array.dtype == dtype:
            return array._array_for(self._options.registry)
        with np.errstate(over="ignore"):
            return DistributedArray.of(np.asarray(array, dtype))


def _checked_summary(reduce: str | None, bins: Any, cells: int, is_image_or_kept: bool) -> int | None:
    if reduce is None and bins is None:
        return None
    if is_image_or_kept or (reduce is not None and bins is not None):
        raise UserError("Give only one of reduce, bins, image and keep.")
    if cells >= 2**62:
        raise UserError(f"The shape has {cells} cells, and the most is 2**62.")
    if bins is None and reduce not in summary.REDUCTIONS:
        raise UserError(f"reduce must be one of {', '.join(summary.REDUCTIONS)}, not {reduce!r}.")
    if reduce is None and not (isinstance(bins, int | np.integer) and 1 <= bins <= summary.MOST_BINS):
        raise UserError(f"bins is how many there are, from 1 to {summary.MOST_BINS:,}, not {bins!r}.")
    return bins and int(bins)  # type: ignore[no-any-return]


def _extents(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        extents = ()
    if not 1 <= len(extents) <= 3 or min(extents) < 0:
        raise UserError(f"The shape must be 1, 2 or 3 whole numbers, none negative, not {shape!r}.")
    return extents


def _dtype_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    with suppress(TypeError):
        if (found := np.dtype(dtype)).kind in "biu" or found.name in ("float32", "float64"):
            return str(found.name)
    raise UserError(f"dtype must be bool, a whole-number type, float32 or float64, not {dtype!r}.")
