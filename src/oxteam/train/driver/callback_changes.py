"""Running callbacks on the driver's own model, and finding what they changed, so that the workers can follow.

After a step, the driver's weights are fetched only when a callback first uses them, by whatever reference.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules import module as torch_modules
from torch.utils import _pytree as pytree

from oxteam.ops.function_mode import FunctionMode
from oxteam.train.core import digests, modes
from oxteam.train.core.outline import outline
from oxteam.train.driver.replicas.group import ReplicaGroup

_JOB = "the model or the loss"


@dataclass
class Changes:
    job: bool = False  # anything of the model, the loss or the optimizer but their values
    values: bool = False
    datasets: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.job or self.values or bool(self.datasets)

    def in_words(self) -> list[str]:
        """Those that a checkpoint does not hold."""
        return [*[_JOB] * self.job, *(f"the {name} dataset" for name in self.datasets)]


class CallbackChanges:
    def __init__(self, replicas: ReplicaGroup, fetch_state: Callable[[], None]) -> None:
        self._replicas, self._spec, self._fetch_state = replicas, replicas.spec, fetch_state
        self._thread: int | None = None  # while callbacks run
        self._before: dict[str, Any] | None = None  # once they have used the weights
        self._outlines: dict[tuple[str, bool], tuple[int, bytes]] = {}
        self._note_model()

    @contextmanager
    def watching_assignments(self) -> Iterator[None]:
        """A layer or a buffer that is replaced must be so after the fetch, which would otherwise overwrite it."""

        def on_assignment(module: torch.nn.Module, *_: object) -> None:
            if module in self._modules:
                self._on_use()

        with ExitStack() as hooks:
            for kind in ("module", "parameter", "buffer"):
                hooks.enter_context(getattr(torch_modules, f"register_module_{kind}_registration_hook")(on_assignment))
            yield

    def fetch(self) -> None:
        """For `run.model`."""
        self._on_use() if self._thread == threading.get_ident() else self._fetch_state()

    def run(self, calls: Sequence[Callable[[], object]], thorough: bool) -> Changes:
        """Unless `thorough`, changes inside large collections are left for a call that is."""
        parts = [_JOB, *self._replicas.payloads.sent_datasets]
        before = {name: self._known_outline(name, thorough) for name in parts}
        self._thread, self._before = threading.get_ident(), None
        try:
            with _OnUse(self._tensors, self._on_use):
                if thorough and calls:  # use of the optimizer's state cannot be seen
                    self._on_use()
                for call in calls:
                    call()
                if not self._spec.model.training:  # one evaluated it, and did not switch back
                    modes.train(self._spec.model, self._in_evaluation)
        finally:
            self._thread = None
        changed = [name for name in parts if self._new_outline(name, thorough) != before[name]]
        changes = Changes(_JOB in changed, False, [name for name in changed if name != _JOB])
        if self._before is not None:
            names = {name for name, digest in self._digests().items() if digest != self._before.get(name)}
            changes.values = bool(names)
            outside = self._spec.named_buffers().keys() | self._spec.parameter_slots().keys()
            self._spec.written |= (names & outside) - self._spec.model.state_dict().keys()
        for name in changes.datasets:
            self._forget(name)
        if changes:
            self._fetch_state()
        if changes.job:
            self._spec.find_other_modules()
            self._spec.written &= self._spec.named_buffers().keys() | self._spec.parameter_slots().keys()
        if changes or self._before is not None:
            self._note_model()
        return changes

    def _note_model(self) -> None:
        spec = self._spec
        self._held = [*spec.named_parameters().values(), *spec.named_buffers().values()]
        self._tensors, self._modules = set(map(id, self._held)), set(spec.named_modules().values())
        self._in_evaluation = modes.left_in_evaluation(spec.model)
        self._forget(_JOB)

    def _forget(self, name: str) -> None:
        self._outlines = {key: known for key, known in self._outlines.items() if key[0] != name}

    def _on_use(self) -> None:
        if self._thread == threading.get_ident() and self._before is None:
            self._before = {}  # the fetch itself uses them
            self._fetch_state()
            self._before = self._digests()

    def _digests(self) -> dict[str, Any]:
        spec = self._spec
        tensors = spec.named_parameters() | spec.named_buffers()
        state = spec.state()
        moments = (state["optimizer"] or {}).get("state"), state["optimizer_parts"]
        of_optimizer = [*map(digests.exact, pytree.tree_leaves(moments))]
        return {name: digests.exact(tensor) for name, tensor in tensors.items()} | {"": of_optimizer}

    def _known_outline(self, name: str, thorough: bool) -> bytes:
        """The last one holds, unless the driver has since done something that fills a cache or replaces a buffer."""
        if name == _JOB and self._spec.written:
            self._note_model()
        loads, known = self._outlines.get((name, thorough), (None, b""))
        return known if loads == self._loads(name) else self._new_outline(name, thorough)

    def _new_outline(self, name: str, thorough: bool) -> bytes:
        spec = self._spec
        job = spec.model, spec.loss, spec.step, spec.optimizer
        part = job if name == _JOB else (spec.datasets[name], spec.collate_fns.get(name))
        made = outline(part, thorough, self._tensors)
        self._outlines[name, thorough] = self._loads(name), made
        return made

    def _loads(self, name: str) -> int:
        return self._replicas.payloads.loads_here[name]


class _OnUse(FunctionMode):
    def __init__(self, tensors: set[int], notify: Callable[[], None]) -> None:
        super().__init__()
        self._tensors, self._notify = tensors, notify

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._tensors and not torch.compiler.is_compiling():
            given = (*args, *kwargs.values())
            lists = (each for listed in given if isinstance(listed, list | tuple) for each in listed)
            if any(id(each) in self._tensors for each in (*given, *lists)):
                self._tensors = set()
                self._notify()
        return func(*args, **kwargs)
