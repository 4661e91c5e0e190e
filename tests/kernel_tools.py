"""What the tests of kernels share."""

import runpy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples" / "kernels"


@cache
def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


needs_webgpu = pytest.mark.usefixtures("webgpu")
