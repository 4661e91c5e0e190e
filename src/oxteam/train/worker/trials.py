"""Passes that are made only to learn something, and must leave no trace in the model."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from oxteam.train.core.spec import TrainSpec
from oxteam.train.core.writes import WriteTracker


@contextmanager
def attributes_kept(spec: TrainSpec) -> Iterator[None]:
    """A layer may note in one that it has been initialised, or count its calls."""
    before = {module: dict(vars(module)) for module in spec.named_modules().values()}
    try:
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


@contextmanager
def without_zero_weights(model: torch.nn.Module) -> Iterator[None]:
    """A layer that starts from zero, as a new head may, would hide whatever happens before it."""
    zeros = [parameter.data for parameter in model.parameters() if parameter.requires_grad and not parameter.any()]
    noise = torch.Generator().manual_seed(0)
    try:
        for weights in zeros:
            weights.copy_(0.05 * torch.randn(weights.shape, generator=noise))
        yield
    finally:
        for weights in zeros:
            weights.zero_()


class AccessWatcher(TorchDispatchMode):
    """Sees each parameter and buffer that a pass uses, even through `.data`. A parameter is tracked before a write."""

    supports_higher_order_operators = True

    def __init__(self, tracker: WriteTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self._names: defaultdict[int, list[str]] = defaultdict(list)  # by their memory
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.casts: set[torch.dtype] = set()  # the types to which it converts values that have gradients

    @contextmanager
    def watching(self) -> Iterator[None]:
        memory = self._tracker.memory()
        self._names.clear()
        for name, storage in memory.items():
            self._names[storage._cdata].append(name)
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # a compiled model would hide its operations
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            yield
        moved = (name for name, storage in self._tracker.memory().items() if storage is not memory.get(name))
        self.written.update(filter(self._tracker.is_parameter, moved))  # by assigning to `.data`

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
        if func is torch.ops.aten._to_copy.default and args[0].requires_grad:
            self.casts.add(kwargs.get("dtype") or args[0].dtype)
        for at, argument in enumerate(schema.arguments if schema else ()):
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            for name in self._names_in(args[at] if at < len(args) else kwargs.get(argument.name)):
                if is_written and self._tracker.is_parameter(name):
                    self._tracker.track(name)
                    self.written.add(name)
                if not is_written or func is not torch.ops.aten.copy_.default:
                    self.read.add(name)
        return func(*args, **kwargs)

    def _names_in(self, given: Any) -> Iterator[str]:
        for each in pytree.tree_leaves(given) if isinstance(given, list | tuple) else (given,):
            if type(each) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(each):
                yield from self._names.get(each.untyped_storage()._cdata, ())
