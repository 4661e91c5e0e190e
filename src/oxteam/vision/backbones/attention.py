"""On a CPU in 16 bits, the gradient of torch's fused attention takes three to five times as long as plain products."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from timm.layers import Attention
from torch import nn


@contextmanager
def fastest_attention(network: nn.Module) -> Iterator[None]:
    """Each worker chooses for its own device, pass by pass."""
    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, Attention) and module.fused_attn:
                hooks.enter_context(module.register_forward_pre_hook(_choose))
                hooks.callback(setattr, module, "fused_attn", True)
        yield


def _choose(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    tokens = inputs[0]
    is_slow = tokens.is_cpu and tokens.requires_grad and torch.is_autocast_enabled("cpu")
    module.fused_attn = not is_slow  # type: ignore[assignment]
