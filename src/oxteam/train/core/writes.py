"""What a forward pass writes to parameters, and to buffers other than BatchNorm's.

Each micro-batch starts from the step's values. Its writes are reported and undone, the driver merges those of the
step's micro-batches, and every worker adopts the result. So nothing depends on which worker computed what.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from oxteam.train.core.findings import Merge
from oxteam.train.core.host_copy import download, upload
from oxteam.train.core.slots import Slot
from oxteam.train.core.spec import TrainSpec

# Comparing this many bytes of weights after each pass costs little. Of more, only those that were written are.
_ALWAYS_COMPARED = 1_000_000


@dataclass(frozen=True)
class Write:
    merge: Merge
    value: torch.Tensor | None  # the new one; or what is to be added or appended
    changed: torch.Tensor | None  # which of its elements; None if it has another shape
    attributes: dict[str, Any]  # its module's, such as the length of a cache, which must keep in step with it


@dataclass(frozen=True)
class Seen:
    """A value after a pass, and whether it changed, on its way to the host. Read it after a fence."""

    before: torch.Tensor | None
    after: torch.Tensor | None
    attributes: dict[str, Any]
    has_changed: torch.Tensor | bool

    @property
    def is_resized(self) -> bool:
        return self.before is None or self.after is None or self.before.shape != self.after.shape

    def write(self, merge: Merge, share: float) -> Write:
        """`share` is the micro-batch's part of its batch."""
        before, after = self.before, self.after
        if merge is Merge.APPEND and before is not None and after is not None:
            return Write(merge, after[len(before) :].clone(), None, self.attributes)
        if before is None or after is None or not _are_comparable(before, after):
            return Write(Merge.UNION, after, None, self.attributes)
        if merge in (Merge.SUM, Merge.MEAN):
            return Write(merge, (after - before) * (share if merge is Merge.MEAN else 1), None, self.attributes)
        return Write(Merge.UNION, after, _differences(before, after), self.attributes)


def merge(writes: Sequence[Write]) -> tuple[Write, bool]:
    """One step's, in order; and whether they agree. If they do not, the last stands."""
    last, values = writes[-1], [write.value for write in writes if write.value is not None]
    if any(write.merge is not last.merge for write in writes):
        return next(write for write in reversed(writes) if write.merge is Merge.UNION), False
    if last.merge is Merge.APPEND:
        return replace(last, value=torch.cat(values)), True
    if last.merge is not Merge.UNION:
        return replace(last, value=sum(values[1:], values[0])), True
    masks = [write.changed for write in writes if write.changed is not None]
    if len(masks) < len(writes):
        return replace(last, changed=None), True
    merged, written = values[0], masks[0]
    for value, changed in zip(values[1:], masks[1:], strict=True):
        both = written & changed
        if not torch.allclose(merged[both], value[both], rtol=1e-4 * value.is_floating_point(), equal_nan=True):
            return replace(last, changed=None), False
        merged, written = value.where(changed, merged), written | changed
    return replace(last, value=merged, changed=None), True


def applied(write: Write, before: torch.Tensor | None) -> torch.Tensor | None:
    if write.merge is Merge.UNION or before is None or write.value is None:
        return write.value
    more = write.value.to(before.device)
    return torch.cat([before, more]) if write.merge is Merge.APPEND else before + more


class WriteTracker:
    """A trainer's side. It never waits for its device."""

    def __init__(self, spec: TrainSpec, device: torch.device, apart_from: Collection[Slot]) -> None:
        self._spec, self._device = spec, device
        self._modules, self._apart_from = spec.named_modules(), apart_from
        self._parameters = spec.parameter_slots()
        self._tracked: set[str] = set()  # parameters
        if device.type == "cpu" and sum(slot.get().nbytes for slot in self._parameters.values()) <= _ALWAYS_COMPARED:
            self._tracked.update(self._parameters)
        self.noticed_late: list[str] = []  # parameters of which one write could not be undone

    def rebase(self) -> None:
        """Take the values as they are for the step's."""
        self._tracked |= self._parameters.keys() & (self._spec.written | self._spec.findings.written_parameters)
        self._slots = self._buffer_slots() | {name: self._parameters[name] for name in sorted(self._tracked)}
        self._start = {name: _copy(slot.get()) for name, slot in self._slots.items()}
        self._memory = {name: slot.memory() for name, slot in self._slots.items()}
        self._attributes = {slot.module: slot.attributes() for slot in self._slots.values()}
        self._buffers = self._count_buffers()
        self._untracked = {name: slot.get() for name, slot in self._parameters.items() if name not in self._tracked}
        self.note_update()

    def note_update(self) -> None:
        """After the optimizer's step."""
        trained = [name for name in self._tracked if self._slots[name].get().requires_grad]
        if trained:
            with torch.no_grad():
                torch._foreach_copy_([self._start[name] for name in trained], [self._slots[n].get() for n in trained])  # type: ignore[misc]
        self._aliases = [parameter.data for parameter in self._untracked.values()]
        self._marks = self._current_marks()

    def track(self, name: str, before: torch.Tensor | None = None) -> None:
        """Compare this parameter from now on. Call it before a write, or give the value `before`."""
        if name not in self._tracked:
            at, slot = list(self._untracked).index(name), self._parameters[name]
            del self._untracked[name], self._aliases[at], self._marks[at]
            self._tracked.add(name)
            self._slots[name], self._start[name] = slot, _copy(slot.get() if before is None else before)
            self._memory[name], self._attributes[slot.module] = None, slot.attributes()

    def memory(self) -> dict[str, torch.UntypedStorage]:
        """Of every parameter, and of the buffers."""
        tensors = ((name, slot.get()) for name, slot in (self._parameters | self._slots).items())
        return {name: each.untyped_storage() for name, each in tensors if each is not None and _has_storage(each)}

    def is_parameter(self, name: str) -> bool:
        return name in self._parameters

    def version(self) -> list[tuple[int, int]]:
        tensors = [slot.get() for slot in self._slots.values()]
        return [(id(each), each._version) for each in tensors if each is not None]

    def look(self) -> dict[str, Seen]:
        """All that the pass may have changed."""
        late = self._find_new()
        seen = {}
        for name, slot in self._slots.items():
            before, now = None if name in late else self._start.get(name), slot.get()
            if before is None or now is None or not _are_comparable(before, now):
                has_changed: Any = not (before is None and now is None) and not _are_equal_sparse(before, now)
            elif now.is_cpu:
                has_changed = not now.equal(before) and bool(_differences(before, now).any())
            else:
                has_changed = download(_differences(before, now).any())
            if has_changed is not False:
                seen[name] = Seen(before, _copy(now), slot.attributes(), has_changed)
        return seen

    def undo(self, seen: Mapping[str, Seen]) -> None:
        for name, each in seen.items():
            if name not in self._start:
                self._slots[name].remove()
                continue
            self._set(name, self._start[name])
            if each.has_changed is True:  # on a GPU that is not yet known, unless its shape changed
                self._slots[name].set_attributes(self._attributes[self._slots[name].module])

    def keep_writes(self) -> None:
        """In local steps, which undo nothing."""
        self._find_new()
        self.noticed_late.clear()

    def everything(self) -> dict[str, Write]:
        """For after local steps, which average the trained parameters by themselves."""
        seen, trained = self.look(), {name for name in self._tracked if self._slots[name].get().requires_grad}
        names = (seen.keys() | self._slots.keys() - self._tracked | self._spec.written & self._slots.keys()) - trained
        slots = {name: self._slots[name] for name in sorted(names)}
        return {name: Write(Merge.UNION, _copy(slot.get()), None, slot.attributes()) for name, slot in slots.items()}

    def adopt(self, writes: Mapping[str, Write]) -> None:
        for name, write in writes.items():
            if name in self._parameters:
                self.track(name)
            slot = self._slots.setdefault(name, self._spec.slot(name))
            before = self._start.get(name)
            self._start[name] = upload(applied(write, before), self._device if before is None else before.device)
            self._set(name, self._start[name])
            slot.set_attributes(write.attributes)
            self._attributes[slot.module] = write.attributes
            self._spec.written.add(name)

    def _find_new(self) -> set[str]:
        """Buffers that the pass has registered, and parameters that it has written for the first time."""
        if self._count_buffers() != self._buffers:
            self._slots |= self._buffer_slots()
        late = set()
        if (marks := self._current_marks()) != self._marks:
            for name, alias, old, new in list(zip(self._untracked, self._aliases, self._marks, marks, strict=True)):
                if old[0] != new[0]:
                    late.add(name)
                if old != new:
                    self.track(name, None if name in late else alias)
        self.noticed_late += sorted(late)
        return late

    def _current_marks(self) -> list[tuple[int, int]]:
        return [(each._version, each.data_ptr()) for each in self._untracked.values()]

    def _count_buffers(self) -> int:
        return sum([len(module._buffers) for module in self._modules.values()])

    def _buffer_slots(self) -> dict[str, Slot]:
        slots = {at + leaf: Slot(module, leaf) for at, module in self._modules.items() for leaf in module._buffers}
        return {name: slot for name, slot in slots.items() if slot not in self._apart_from}

    def _set(self, name: str, value: torch.Tensor | None) -> None:
        slot = self._slots[name]
        # The forward pass may have pointed it at another tensor's memory, which must then not be written to.
        slot.set(value, in_place=slot.memory() is not None and slot.memory() is self._memory.get(name))
        self._memory[name] = slot.memory()


def _has_storage(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)


def _copy(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach().clone()


def _are_comparable(one: torch.Tensor, other: torch.Tensor) -> bool:
    same_kind = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
    return same_kind and one.layout == other.layout == torch.strided


def _are_equal_sparse(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None or one.shape != other.shape or torch.strided in (one.layout, other.layout):
        return False
    one, other = one.to_sparse().coalesce(), other.to_sparse().coalesce()
    return one.indices().equal(other.indices()) and one.values().equal(other.values())


def _differences(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    return before.ne(after) & ~(before.isnan() & after.isnan())
