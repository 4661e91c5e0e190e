"""A module's parameter or buffer, by its place: the tensor there may be replaced, resized or None."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_UNSAVED = "_non_persistent_buffers_set"


@dataclass(frozen=True)
class Slot:
    module: nn.Module
    leaf: str

    def get(self) -> Any:
        module = self.module
        return module._parameters[self.leaf] if self.leaf in module._parameters else module._buffers.get(self.leaf)

    @torch.no_grad()
    def set(self, value: torch.Tensor | None, in_place: bool = True) -> None:
        """In place where the shape allows, so that other references to it stay true."""
        now = self.get()
        fits = now is not None and value is not None and (now.shape, now.dtype) == (value.shape, value.dtype)
        if in_place and fits and self.memory() is not None:
            now.copy_(value)
        elif self.leaf in self.module._parameters and value is not None:
            now.data = value.to(now.device, copy=True)
        else:
            self.module._buffers[self.leaf] = None if value is None else value.clone()

    def remove(self) -> None:
        self.module._buffers.pop(self.leaf, None)

    def memory(self) -> torch.UntypedStorage | None:
        """None unless it can be written in place."""
        now = self.get()
        return now.untyped_storage() if now is not None and now.layout == torch.strided and all(now.stride()) else None

    def attributes(self) -> dict[str, Any]:
        """The module's plain numbers."""
        own = vars(self.module)
        numbers = {name: value for name, value in own.items() if isinstance(value, int | float) and name != "training"}
        return numbers | {_UNSAVED: set(own[_UNSAVED])}

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        vars(self.module).update(attributes, **{_UNSAVED: set(attributes[_UNSAVED])})
