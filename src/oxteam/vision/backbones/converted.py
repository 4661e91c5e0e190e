"""Hugging Face's ViT, DINOv2 and ResNet as timm networks, so that they need no transformers."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import nn

_VISION_TRANSFORMER = {"num_channels": 3, "hidden_act": "gelu"}
# The settings under which timm's network computes the same. Each is also the default of transformers.
_REQUIRED: dict[str, dict[str, Any]] = {
    "vit": _VISION_TRANSFORMER,
    "dinov2": _VISION_TRANSFORMER | {"use_swiglu_ffn": False},
    "resnet": {
        "num_channels": 3,
        "hidden_act": "relu",
        "embedding_size": 64,
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    },
}

# Applied in turn to each tensor's name.
_RENAMES = [
    (r"^(vit|dinov2|resnet)\.", ""),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer\.", "blocks."),
    (r"\.attention\.output\.dense", ".attn.proj"),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.intermediate\.dense", ".mlp.fc1"),
    (r"\.output\.dense", ".mlp.fc2"),
    (r"\.layernorm_before", ".norm1"),
    (r"\.layernorm_after", ".norm2"),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"^layernorm\.", "norm."),
    (r"^embedder\.embedder\.", "layer.0."),
    (r"^encoder\.stages\.(\d+)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"\.shortcut\.convolution", ".downsample.0"),
    (r"\.shortcut\.normalization", ".downsample.1"),
]
_FIRST_LAYER = re.compile(
    r"((vit|dinov2|resnet)\.)?(embeddings\.patch_embeddings\.projection|embedder\.embedder\.convolution)\.weight"
)


class Dinov2(VisionTransformer):
    """Its head takes the class token and the mean of the patch tokens side by side, as Hugging Face's does."""

    def __init__(self, num_classes: int, **arguments: Any) -> None:
        super().__init__(num_classes=0, **arguments)
        self.head_hidden_size = 2 * self.embed_dim
        self.reset_classifier(num_classes)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head = nn.Linear(self.head_hidden_size, num_classes) if num_classes else nn.Identity()

    def pool(self, x: torch.Tensor, pool_type: str | None = None) -> torch.Tensor:
        return torch.cat([x[:, 0], x[:, self.num_prefix_tokens :].mean(1)], dim=1)


def supports(config: Mapping[str, Any]) -> bool:
    required = _REQUIRED.get(config.get("model_type", ""))
    if required is None or any(config.get(key, value) != value for key, value in required.items()):
        return False
    return len(config.get("depths", ())) == 4 if config["model_type"] == "resnet" else "patch_size" in config


def create(config: Mapping[str, Any], image_size: int, classes: int, initialise: bool) -> nn.Module:
    """Without `initialise` the weights are left for the caller to load, which saves seconds in a transformer."""
    resnet = config["model_type"] == "resnet"
    network: Any = _resnet(config, classes) if resnet else _transformer(config, image_size, classes, initialise)
    first, last = ("conv1", "fc") if resnet else ("patch_embed.proj", "head")
    network.pretrained_cfg = {"first_conv": first, "classifier": last}
    return network  # type: ignore[no-any-return]


def _resnet(config: Mapping[str, Any], classes: int) -> nn.Module:
    block: Any = BasicBlock if config.get("layer_type") == "basic" else Bottleneck
    channels = tuple(width // block.expansion for width in config["hidden_sizes"])
    return ResNet(block, tuple(config["depths"]), num_classes=classes, channels=channels)


def _transformer(config: Mapping[str, Any], image_size: int, classes: int, initialise: bool) -> nn.Module:
    dinov2, width, patch = config["model_type"] == "dinov2", config["hidden_size"], config["patch_size"]
    if image_size % patch:
        below = max(image_size // patch, 1) * patch
        raise ValueError(f"the size must be a multiple of {patch}, such as {below} or {below + patch}")
    arguments = {
        "num_classes": classes,
        "img_size": image_size,
        "patch_size": patch,
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "qkv_bias": config.get("qkv_bias", True),
        "norm_layer": partial(nn.LayerNorm, eps=config.get("layer_norm_eps", 1e-6 if dinov2 else 1e-12)),
        "weight_init": "" if initialise else "skip",
    }
    if dinov2:
        return Dinov2(mlp_ratio=config.get("mlp_ratio", 4), init_values=config.get("layerscale_value", 1), **arguments)
    # timm rounds the product of the ratio and the width down.
    return VisionTransformer(mlp_ratio=(config["intermediate_size"] + 0.5) / width, **arguments)


def with_timm_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors of any other kind of checkpoint keep their names."""
    if not any(_FIRST_LAYER.fullmatch(name) for name in tensors):
        return dict(tensors)
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        renamed[name] = tensor
    for name in [name for name in renamed if ".attn.query." in name]:
        parts = [name.replace("query", part) for part in ("query", "key", "value")]
        if all(part in renamed and renamed[part].shape == renamed[name].shape for part in parts):
            renamed[name.replace("query", "qkv")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed


def resample_positions(embeddings: torch.Tensor, tokens: int) -> torch.Tensor:
    """Position embeddings (1, 1 + patches, width) for another square grid, as transformers interpolates them."""
    old, new = math.isqrt(embeddings.shape[1] - 1), math.isqrt(tokens - 1)
    if old == new or old * old != embeddings.shape[1] - 1:
        return embeddings
    grid = embeddings[:, 1:].float().unflatten(1, (old, old)).permute(0, 3, 1, 2)
    grid = nn.functional.interpolate(grid, size=(new, new), mode="bicubic", align_corners=False)
    return torch.cat([embeddings[:, :1].float(), grid.flatten(2).transpose(1, 2)], dim=1)
