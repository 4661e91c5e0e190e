"""What trainers are given at the start, and the state that they hand back."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim import Optimizer

from oxteam.ops.cnn import support
from oxteam.train.core import gradient_hooks, optimizers
from oxteam.train.core.findings import Findings
from oxteam.train.core.outline import modules_in
from oxteam.train.core.precision import FULL
from oxteam.train.core.slots import Slot
from oxteam.train.core.sync_config import SyncConfig

TRAINING, VALIDATION = "training", "validation"


def _convolutions_use_tf32() -> bool:
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # it was set by the newer name, and torch refuses to mix the two
        return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


@dataclass(frozen=True)
class TorchSettings:
    """The global settings under which the user's own loop would run. Workers adopt the driver's."""

    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    matmul_precision: str = field(default_factory=torch.get_float32_matmul_precision)
    cudnn_tf32: bool = field(default_factory=_convolutions_use_tf32)
    cudnn_benchmark: bool = field(default_factory=lambda: torch.backends.cudnn.benchmark)
    cudnn_deterministic: bool = field(default_factory=lambda: torch.backends.cudnn.deterministic)
    cpu_kernels: bool = field(default_factory=support.are_switched_on)

    def apply(self) -> None:
        if not self.cpu_kernels:
            os.environ[support.SWITCH] = "0"
        torch.set_default_dtype(self.default_dtype)
        torch.set_float32_matmul_precision(self.matmul_precision)
        torch.backends.cudnn.allow_tf32 = self.cudnn_tf32
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        torch.backends.cudnn.deterministic = self.cudnn_deterministic


@dataclass
class TrainSpec:
    """Sent as one piece, so that the optimizer, the loss and the model still share their parameters on arrival."""

    model: nn.Module
    datasets: Mapping[str, Any]
    optimizer: Optimizer | None = None
    loss: Callable[..., Any] | None = None
    step: Callable[..., Any] | None = None
    collate_fns: Mapping[str, Callable[..., Any] | None] = field(default_factory=dict)  # by dataset
    clip_grad_norm: float | None = None
    sync_config: SyncConfig = field(default_factory=SyncConfig)
    precision: str = FULL  # "auto" until the workers are known
    loaders: int | None = None  # processes that load batches ahead; None: as many as are measured to help
    torch_settings: TorchSettings = field(default_factory=TorchSettings)
    loss_scale: dict[str, Any] = field(default_factory=dict)  # the state of fp16's GradScaler
    findings: Findings = field(default_factory=Findings)
    written: set[str] = field(default_factory=set)  # the buffers and parameters that forward passes have changed
    other_modules: dict[str, nn.Module] = field(init=False)  # those that the loss or the step holds, by a prefix
    hooks: list[gradient_hooks.Hooks] = field(init=False, default_factory=list)  # set on arrival

    def __post_init__(self) -> None:
        self.find_other_modules()

    def find_other_modules(self) -> None:
        known, self.other_modules = set(self.model.modules()), {}
        for module in modules_in((self.loss, self.step)):
            if module not in known:
                known.update(module.modules())
                kind = type(module).__name__
                number = sum(type(other).__name__ == kind for other in self.other_modules.values())
                self.other_modules[f"{kind}{number + 1 if number else ''}:"] = module

    def named_modules(self) -> dict[str, nn.Module]:
        """Each by what comes before the names of its own parameters and buffers."""
        prefixes: dict[nn.Module, str] = {}
        for root, outermost in {"": self.model, **self.other_modules}.items():
            for name, module in outermost.named_modules():
                prefixes.setdefault(module, f"{root}{name}." if name else root)
        return {prefix: module for module, prefix in prefixes.items()}

    def slot(self, name: str) -> Slot:
        root, colon, path = name.rpartition(":") if name.startswith(tuple(self.other_modules)) else ("", "", name)
        owner, _, leaf = path.rpartition(".")
        return Slot(self.other_modules.get(root + colon, self.model).get_submodule(owner), leaf)

    def parameter_slots(self) -> dict[str, Slot]:
        found: dict[torch.Tensor, tuple[str, Slot]] = {}
        for prefix, module in self.named_modules().items():
            for leaf, parameter in module.named_parameters(recurse=False):
                found.setdefault(parameter, (prefix + leaf, Slot(module, leaf)))
        return dict(found.values())

    def named_parameters(self) -> dict[str, torch.Tensor]:
        named = {name: slot.get() for name, slot in self.parameter_slots().items()}
        in_modules = set(named.values())
        loose = (each for each in self.loose_parameters() if each not in in_modules)
        return named | {f"number {at + 1} outside the model": parameter for at, parameter in enumerate(loose)}

    def named_buffers(self) -> dict[str, torch.Tensor]:
        modules = self.named_modules().items()
        return {prefix + leaf: each for prefix, module in modules for leaf, each in module.named_buffers(recurse=False)}

    def loose_parameters(self) -> list[torch.Tensor]:
        """Parameters that the optimizer has and the model has not, such as a loss's temperature."""
        in_model = set(self.model.parameters())
        return (
            [each for each in optimizers.parameters(self.optimizer) if each not in in_model] if self.optimizer else []
        )

    def trained_parameters(self) -> list[torch.Tensor]:
        every = [*self.model.parameters(), *self.loose_parameters()] if self.optimizer else []
        return [parameter for parameter in every if parameter.requires_grad]

    def gradient_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.trained_parameters())

    def state(self) -> dict[str, Any]:
        weights, slots = self.model.state_dict(), {name: self.slot(name) for name in sorted(self.written)}
        return {
            "model": weights,
            "loose": [parameter.detach() for parameter in self.loose_parameters()],
            **optimizers.state(self.optimizer),
            "loss_scale": self.loss_scale,
            "written": {name: [None if name in weights else s.get(), s.attributes()] for name, s in slots.items()},
        }

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Any]) -> None:
        device = next(self.model.parameters()).device
        for name, (stored, attributes) in state.get("written", {}).items():  # first, as they may have changed size
            slot, value = self.slot(name), state["model"].get(name, stored)
            slot.set(None if value is None else value.to(device if slot.get() is None else slot.get().device))
            slot.set_attributes(attributes)
            self.written.add(name)
        self.model.load_state_dict(state["model"])
        for parameter, value in zip(self.loose_parameters(), state["loose"], strict=True):
            parameter.copy_(value)
        optimizers.load_state(self.optimizer, state)
        for module in self.model.modules():  # these keep `weight` as an attribute, which only a forward pass renews
            for hook in module._forward_pre_hooks.values():
                if isinstance(hook, BasePruningMethod | WeightNorm):
                    hook(module, ())
        self.loss_scale = state.get("loss_scale", {})

    def __getstate__(self) -> dict[str, Any]:
        # The datasets travel apart, as they may not travel at all. Hooks are not pickled with their parameters.
        hooks, _ = gradient_hooks.of(self.named_parameters())
        return vars(self) | {"datasets": {}, "collate_fns": {}, "hooks": hooks}

    def make_buffers_resizable(self) -> None:
        """On arrival. torch loads tensors into memory that cannot grow, and some layers crash when they resize one."""
        buffers = [each for each in self.named_buffers().values() if each.layout == torch.strided]
        dense = (each for each in (*self.named_parameters().values(), *buffers) if each.layout == torch.strided)
        users = Counter(each.untyped_storage().data_ptr() for each in set(dense))
        for buffer in buffers:
            if not buffer.numel() or users[buffer.untyped_storage().data_ptr()] == 1:  # shared memory stays shared
                buffer.data = buffer.detach().clone()
