"""Turning models, datasets and batches into bytes for other members of the team, who alone ever unpack them."""

import io
import itertools
import struct
import zipfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.utils import parametrize

from oxteam.team.transfer import pickling
from oxteam.train.core.optimizers import is_optimizer

Packed = NDArray[np.uint8]

_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the padding that follow it


class TooLarge(Exception):
    pass


class _BoundedFile(io.BytesIO):
    limit: int | None = None

    def write(self, content: Any) -> int:
        if self.limit is not None and self.tell() + len(content) > self.limit:
            self.limit = None  # torch goes on to finish the file
            raise TooLarge
        return super().write(content)


class _Pickler(pickling.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # torch refuses to pickle these
            kind: Any = parametrize.type_before_parametrizations(value)
            return _parametrized, (kind, list(value.parametrizations)), kind.__getstate__(value)  # type: ignore[arg-type]
        if is_optimizer(value) and hasattr(value, "__dict__"):
            # torch would drop a subclass's own attributes. A scheduler's patch of `step` stays behind.
            attributes = {name: each for name, each in vars(value).items() if name != "step"}
            return object.__new__, (type(value),), attributes, None, None, _set_optimizer
        return super().reducer_override(value)


_PICKLE_MODULE = SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler)


def _parametrized(kind: type[nn.Module], names: list[str]) -> nn.Module:
    module = kind.__new__(kind)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


def _set_optimizer(optimizer: Any, attributes: dict[str, Any]) -> None:
    vars(optimizer).update(attributes)
    if "_zero_grad_profile_name" in attributes:
        optimizer._patch_step_function()  # so that its hooks run


def pack(value: object, limit: int | None = None) -> Packed:
    """A copy of `value`, with its tensors and any code that is defined in the user's script."""
    file = _BoundedFile()
    file.limit = limit
    try:
        torch.save(value, file, pickle_module=_PICKLE_MODULE, pickle_protocol=5)
    except RuntimeError:
        if file.limit != limit:
            raise TooLarge from None
        raise
    return np.frombuffer(file.getbuffer(), dtype=np.uint8)


def unpack(packed: Packed | bytes) -> Any:
    return torch.load(
        io.BytesIO(packed if isinstance(packed, bytes) else packed.data), map_location="cpu", weights_only=False
    )


def cut_at_tensors(packed: Packed) -> Iterator[memoryview]:
    """`packed` in pieces, each tensor's bytes one of them: the same weights then hash the same in any run."""
    content, cuts = packed.data, [0]
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for record in archive.infolist():
            start = (
                record.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(content, record.header_offset))
            )
            cuts += [start, start + record.compress_size]
    for start, stop in itertools.pairwise([*sorted(cuts), len(content)]):
        yield content[start:stop]
