"""A quick summary of what would be sent to the workers, by which a change to it is noticed."""

import dis
import hashlib
from collections import OrderedDict
from collections.abc import Container
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from numbers import Number
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn

from oxteam.train.core import digests, optimizers

LARGE = 1000  # entries
_SIZED, _CONSTANT = (list, dict, set, np.ndarray), (type, ModuleType)
_COLLECTIONS = frozenset({dict, OrderedDict, set})  # a module has a dozen empty ones
_ATOMS = frozenset({str, int, float, bool, bytes, type(None), tuple})


def outline(value: object, thorough: bool, stable: Container[int] = ()) -> bytes:
    """Unless `thorough`, a `LARGE` collection counts as changed only if its size or its first numbers do.

    Writes to the tensors whose ids are `stable` do not count.
    """
    digest = hashlib.sha1(usedforsecurity=False)
    with suppress(Exception):  # what cannot be pickled is reported when it is sent
        _Outliner(digest.update, thorough, stable).dump(value)
    return digest.digest()


def modules_in(value: object) -> list[nn.Module]:
    """Those that travel with `value`, such as a module that a step function refers to. Parents come first."""
    outliner = _Outliner(len, False, ())
    with suppress(Exception):
        outliner.dump(value)
    return outliner.modules


class _Outliner(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles only what can change, and nothing that it writes could be read back."""

    def __init__(self, write: Any, thorough: bool, stable: Container[int]) -> None:
        super().__init__(SimpleNamespace(write=write), protocol=5)
        self._thorough, self._stable = thorough, stable
        self.modules: list[nn.Module] = []

    def persistent_id(self, value: Any) -> str | None:
        if type(value) in _ATOMS:
            return None
        if isinstance(value, _SIZED):
            size = value.size if isinstance(value, np.ndarray) else len(value)
            is_skipped = size > LARGE and (not self._thorough or isinstance(value, np.memmap))
            return f"{size} {_first(value)}" if is_skipped else None
        if isinstance(value, torch.Tensor):
            is_data = id(value) not in self._stable and value.layout == torch.strided and not value.is_meta
            if is_data and (self._thorough or value.numel() <= LARGE):
                return f"{digests.exact(value)} {value.requires_grad}"
            writes = 0 if id(value) in self._stable or value.is_inference() else value._version
            hooks = [*(value._backward_hooks or ()), *(value._post_accumulate_grad_hooks or ())]
            return f"{id(value)} {writes} {value.requires_grad} {hooks}"
        if isinstance(value, _CONSTANT):
            return str(id(value))
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            self.modules.append(value)
            content: Any = [each for each in vars(value).values() if type(each) not in _COLLECTIONS or each]
        elif isinstance(value, FunctionType):
            content = _variables(value) if _travels_by_value(value) else []
        elif optimizers.is_optimizer(value):
            content = [[*map(id, group["params"])] for group in optimizers.param_groups(value)]
        else:
            return super().reducer_override(value)
        return object, (id(value),), content


def _first(collection: Any) -> list[Any]:
    """Its id would not do, as a `__getstate__` may make it anew each time."""
    entries = islice(collection.flat if isinstance(collection, np.ndarray) else collection, 16)
    return [each for each in entries if isinstance(each, Number | str)]


@lru_cache(maxsize=256)
def _travels_by_value(function: FunctionType) -> bool:
    return cloudpickle.Pickler(SimpleNamespace(write=len)).reducer_override(function) is not NotImplemented


def _variables(function: FunctionType) -> list[Any]:
    found = [function.__defaults__, *map(function.__globals__.get, _names(function.__code__))]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not yet assigned
            found.append(cell.cell_contents)
    return found


@lru_cache(maxsize=256)
def _names(code: CodeType) -> tuple[str, ...]:
    """Of the global variables that it reads."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return (*(each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"), *inner)
