"""Products of tall float32 matrices with small ones, for AVX2. They check nothing: their callers do.

BLAS first copies the tall one and clears the result, waiting on memory as it does so. These read it where it lies,
fetch ahead while they multiply, and add the bias and apply ReLU before a result leaves its register.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import binding
from torch.utils.flop_counter import register_flop_formula

from oxteam.ops import row_kernels, threads
from oxteam.ops.cpu_kernels import compile_kernel
from oxteam.ops.vectors import LINE, TILE_COLUMNS, copy_line, fetch, multiply_tile

_ROWS = 6  # of a tile, whose 12 registers leave just enough for the factors
_AHEAD = 2 * _ROWS
_DEPTH = 64  # rows of both tall matrices that stay in the cache while their product is added up
_GRAIN = 8  # tiles' rows; fewer do not repay waking a thread
_NOTHING = torch.zeros(1024, dtype=torch.float32, device="cpu")


def are_faster() -> bool:
    """Than BLAS, which is tuned for wider and other vector units, and can always use every thread."""
    return _has_just_avx2() and threads.are_available()


@cache
def _has_just_avx2() -> bool:
    features = binding.get_host_cpu_features()
    return bool(features.get("avx2") and features.get("fma") and not features.get("avx512f"))


def in_panels(small: torch.Tensor) -> torch.Tensor:
    """As `product` reads it. Its width is a multiple of 16."""
    return small.reshape(len(small), -1, TILE_COLUMNS).transpose(0, 1).contiguous()


def product(out: torch.Tensor, tall: torch.Tensor, panels: torch.Tensor, term: torch.Tensor | None, relu: bool) -> None:
    """`out = tall @ small + term`, and then ReLU if asked. `term` may be one row, or `out` itself."""
    term = _NOTHING if term is None else term
    where = [*row_kernels.where(out, tall), term.data_ptr(), 4 * term.stride(0) * (term.ndim - 1), panels.data_ptr()]
    row_kernels.run(_compiled("product"), -(-len(out) // _ROWS), _GRAIN, *out.shape, tall.shape[1], relu, *where)


def add_cross_product(parts: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Add `left.T @ right` to the sum of `parts`, one for each thread. Widths are even, and multiples of 16."""
    task = (len(left), *parts.shape, parts.data_ptr(), *row_kernels.where(left, right))
    row_kernels.run(_compiled("cross"), len(parts), 1, *task)


@cache
def _compiled(name: str) -> Any:
    def product(begin: int, end: int, task: Any) -> None:
        rows, width, depth, floor = min(task[0], end * _ROWS), task[1], task[2], np.float32(0 if task[3] else -np.inf)
        out_step, tall_step, term_step = task[5], task[7], task[9]
        row, panels = begin * _ROWS, width // TILE_COLUMNS
        lines = -(-4 * depth // LINE // panels)  # of each row of `tall`, to fetch beside each panel
        while row < rows:
            whole = rows - row >= _ROWS
            for panel in range(panels):
                out, term = task[4] + row * out_step + panel * LINE, task[8] + row * term_step + panel * LINE
                tall, small = task[6] + row * tall_step, task[10] + panel * depth * LINE
                for ahead in range(_AHEAD, _AHEAD + _ROWS):
                    fetch(out + ahead * out_step)
                    fetch(term + ahead * term_step)
                    for line in range(panel * lines, (panel + 1) * lines):
                        fetch(tall + ahead * tall_step + line * LINE)
                if whole:
                    multiply_tile(_ROWS, depth, (tall, tall_step, 4), small, (term, term_step), (out, out_step), floor)
                else:
                    multiply_tile(1, depth, (tall, tall_step, 4), small, (term, term_step), (out, out_step), floor)
            row += _ROWS if whole else 1

    def cross(begin: int, end: int, task: Any) -> None:
        rows, parts, height, width, left_step, right_step = task[0], task[1], task[2], task[3], task[6], task[8]
        tiles, panels, floor = -(-height // _ROWS), width // TILE_COLUMNS, np.float32(-np.inf)
        # The next rows are fetched a few at a time: so many rows beside each tile, and so many lines of each.
        fetched, lines = -(-_DEPTH // tiles), -(-4 * height // LINE // panels)
        space = np.empty((panels * _DEPTH + 1) * LINE, np.uint8)
        packed = -(-np.int64(space.ctypes.data) // LINE) * LINE
        for part in range(begin, end):
            last = rows * (part + 1) // parts
            for first in range(rows * part // parts, last, _DEPTH):
                depth = min(_DEPTH, last - first)
                left, right = task[5] + first * left_step, task[7] + first * right_step
                for k in range(depth):
                    for panel in range(panels):
                        copy_line(right + k * right_step + panel * LINE, packed + (panel * _DEPTH + k) * LINE)
                for tile in range(tiles):
                    at = tile * _ROWS
                    for panel in range(panels):
                        for k in range(_DEPTH + tile * fetched, _DEPTH + (tile + 1) * fetched):
                            fetch(right + k * right_step + panel * LINE)
                            for line in range(panel * lines, (panel + 1) * lines):
                                fetch(left + k * left_step + line * LINE)
                        columns, small = (left + 4 * at, 4, left_step), packed + panel * _DEPTH * LINE
                        out = task[4] + (part * height + at) * 4 * width + panel * LINE, 4 * width
                        if height - at >= _ROWS:
                            multiply_tile(_ROWS, depth, columns, small, out, out, floor)
                        elif height - at == 4:
                            multiply_tile(4, depth, columns, small, out, out, floor)
                        else:
                            multiply_tile(2, depth, columns, small, out, out, floor)
        space[0] = 0  # keeps it alive, as only its address was used

    return compile_kernel(product if name == "product" else cross)


row_kernels.register(product, "Tensor(a!) out, Tensor tall, Tensor panels, Tensor? term, bool relu")
row_kernels.register(add_cross_product, "Tensor(a!) parts, Tensor left, Tensor right")


@register_flop_formula([torch.ops.oxteam.product, torch.ops.oxteam.add_cross_product])
def _flops(out: torch.Size, tall: torch.Size, other: torch.Size, *rest: Any, **more: Any) -> int:
    return 2 * tall.numel() * out[-1]
