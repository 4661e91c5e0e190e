"""What trainers are given at the start, and the state that they hand back."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from oxteam.ops.cnn import support
from oxteam.train.core.precision import FULL
from oxteam.train.core.sync_config import SyncConfig

TRAINING = "training"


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
    collate_fn: Callable[..., Any] | None = None
    clip_grad_norm: float | None = None
    sync_config: SyncConfig = field(default_factory=SyncConfig)
    precision: str = FULL  # "auto" until the workers are known
    loaders: int | None = None  # processes that load batches ahead; None: as many as are measured to help
    torch_settings: TorchSettings = field(default_factory=TorchSettings)
    loss_scale: dict[str, Any] = field(default_factory=dict)  # the state of fp16's GradScaler

    def loose_parameters(self) -> list[torch.Tensor]:
        """Parameters that the optimizer has and the model has not, such as a loss's temperature."""
        groups = self.optimizer.param_groups if self.optimizer else []
        in_model = set(self.model.parameters())
        return [parameter for group in groups for parameter in group["params"] if parameter not in in_model]

    def trained_parameters(self) -> list[torch.Tensor]:
        every = [*self.model.parameters(), *self.loose_parameters()] if self.optimizer else []
        return [parameter for parameter in every if parameter.requires_grad]

    def gradient_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.trained_parameters())

    def wire_bytes(self, sync_config: SyncConfig) -> float:
        return sync_config.wire_bytes(sum(p.numel() for p in self.trained_parameters()), self.gradient_bytes())

    def state(self) -> dict[str, Any]:
        assert self.optimizer is not None
        return {
            "model": self.model.state_dict(),
            "loose": [parameter.detach() for parameter in self.loose_parameters()],
            "optimizer": self.optimizer.state_dict(),
            "loss_scale": self.loss_scale,
        }

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Any]) -> None:
        assert self.optimizer is not None
        self.model.load_state_dict(state["model"])
        for parameter, value in zip(self.loose_parameters(), state["loose"], strict=True):
            parameter.copy_(value)
        self.optimizer.load_state_dict(state["optimizer"])
        self.loss_scale = state.get("loss_scale", {})
        # Fused optimizers walk memory in order, so moments laid out unlike their parameter would silently corrupt it.
        for parameter, moments in self.optimizer.state.items():
            for key, moment in moments.items():
                if torch.is_tensor(moment) and moment.shape == parameter.shape and not moment.is_sparse:  # noqa: SIM102
                    if moment.stride() != parameter.stride():
                        moments[key] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)

    def __getstate__(self) -> dict[str, Any]:
        # An optimizer pickles none of a subclass's own attributes. A scheduler's patch of `step` stays behind.
        attributes = vars(self.optimizer) if self.optimizer else {}
        kept = {name: value for name, value in attributes.items() if name != "step"}
        return vars(self) | {"attributes": kept, "datasets": {}}  # those travel apart, as they may not travel at all

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = state.pop("attributes")
        vars(self).update(state)
        if self.optimizer:
            vars(self.optimizer).update(attributes)
