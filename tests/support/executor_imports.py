"""Imported once by the shared teams' fork server, so that each of their thousands of executors need not."""

import gc
from importlib import import_module

import numpy as np

from oxteam.codecs import CODECS
from oxteam.train import TRAINER_IMPORTS

# An executor imports the test module that defines its model or dataset, and so what tests import.
for name in (*TRAINER_IMPORTS, "oxteam.ops", "timm", "commands", "hypothesis.strategies"):
    import_module(name)
CODECS["int4"].encode(np.zeros(1, np.float32))  # Numba sets itself up on first use
gc.freeze()  # or a collection in an executor would copy every page
