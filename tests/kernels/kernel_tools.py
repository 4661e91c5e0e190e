"""What the tests of kernels share."""

import runpy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from oxteam import kernel

EXAMPLES = Path(__file__).parents[2] / "examples" / "kernels"


@cache
def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


needs_webgpu = pytest.mark.usefixtures("webgpu")


@kernel
def endless(at, x):
    while x > 0:
        x = 3 - x
    return x


@kernel
def churn(at, seeds, turns):
    """Slow, exact on every device, and different in every cell."""
    x = seeds[at[0]] + at[1]
    for _ in range(turns):
        x = (75 * x + 74) % 65537
    return x


def churned(seeds, columns, turns):
    scale = pow(75, turns, 65537)  # x + 1 is multiplied by 75 each turn
    return ((seeds[:, None] + np.arange(columns) + 1) * scale - 1) % 65537
