"""How much work one round of a dispatch may hold, as Windows resets a GPU that is busy with one for two seconds.

Work is counted in cells times loop iterations. The first budget suits the slowest GPUs. It then grows to what this GPU
has been seen to do with this kernel in a fortieth of that time, which leaves room for costlier iterations to come.
"""

from oxteam.kernels import ir
from oxteam.kernels.ir import Program

_ROUND_SECONDS = 0.05
_FIRST_STATEMENTS = 2**29  # by all cells together, before the GPU has been timed
_CELL_STATEMENTS = 2**21  # by one cell, which is no faster for the GPU being large
_LEAST_ITERATIONS = 1024  # rather than pause more often, a dispatch takes fewer cells


class WorkBudget:
    """Of one program on one GPU."""

    def __init__(self, program: Program, max_iterations: int) -> None:
        statements = 1 + sum(1 for _ in ir.walk(program.body))
        self._work = _FIRST_STATEMENTS // statements
        self._max_iterations = max(1, min(max_iterations, _CELL_STATEMENTS // statements)) if program.loops else 1

    def split(self, cells: int) -> tuple[int, int]:
        """How many of those cells a dispatch may take, and how many iterations each may run in a round."""
        cells = min(cells, self._work // min(_LEAST_ITERATIONS, self._max_iterations))
        return cells, min(self._work // cells, self._max_iterations)

    def note(self, work: int, seconds: float) -> None:
        """`seconds` includes transfers and compiling, so the GPU is at least this fast."""
        self._work = max(self._work, int(work * _ROUND_SECONDS / seconds))
