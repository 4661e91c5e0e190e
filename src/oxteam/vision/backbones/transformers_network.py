"""Any other image classifier that transformers has, behind the part of timm's interface that oxteam uses."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from oxteam.errors import UserError, in_brief, missing_extra, some
from oxteam.vision.backbones import layers


class TransformersNetwork(nn.Module):
    def __init__(self, model: Any, classes: int) -> None:
        super().__init__()
        self.model, self.num_classes = model, classes
        heads = [
            f"model.{name}"
            for name, layer in model.named_modules()
            if "classifier" in name and isinstance(layer, nn.Linear) and layer.out_features == classes
        ]
        self.pretrained_cfg = {"classifier": heads}
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}

    def get_classifier(self) -> nn.Module:
        heads = self.pretrained_cfg["classifier"]
        return self.get_submodule(heads[0]) if len(heads) == 1 else nn.Identity()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Some of its models take a view of their input, which fails if the channels come last.
        logits: torch.Tensor = self.model(pixel_values=images.contiguous(), **self._options).logits
        return logits


def require_classifier(name: str, config: Mapping[str, Any]) -> None:
    kind = config["model_type"]
    _transformers(name)
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    if kind not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        raise UserError(
            f"{name} is a {kind} model, which transformers cannot make an image classifier of, and oxteam runs no code "
            "that comes with a model. Use another --model, such as facebook/dinov2-small."
        )


def create(name: str, config: Mapping[str, Any], classes: int) -> nn.Module:
    factory = _transformers(name).AutoModelForImageClassification
    return TransformersNetwork(factory.from_config(_config(name, config, classes), trust_remote_code=False), classes)


def pretrained(name: str, file: Path, config: Mapping[str, Any], classes: int) -> nn.Module:
    """transformers reads the file itself, since the names in it may not be those of its present modules."""
    factory = _transformers(name).AutoModelForImageClassification
    try:
        model, report = factory.from_pretrained(
            file.parent,
            config=_config(name, config, classes),
            ignore_mismatched_sizes=True,  # for the head; any other is refused below
            output_loading_info=True,
            trust_remote_code=False,
            local_files_only=True,
        )
    except Exception as error:  # each format's reader raises its own kinds
        raise UserError(f"Cannot load {file}: {in_brief(error)}. Download the model again.") from error
    network = TransformersNetwork(model.float().train(), classes)
    mismatched = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    optional = layers.after_the_blocks(network)
    keys = sorted({*report["missing_keys"], *mismatched})
    if missing := [key for key in keys if f"model.{key}".rpartition(".")[0] not in optional]:
        total = len(model.state_dict())
        raise UserError(
            f"Cannot load {file} into {name}: {total - len(keys):,} of the model's {total:,} tensors matched by name "
            f"and shape. It lacks {some(missing, 2)}. Use another --model."
        )
    for head in network.pretrained_cfg["classifier"]:  # kept if it happens to have as many classes
        network.get_submodule(head).reset_parameters()  # type: ignore[operator]
    return network


def _config(name: str, config: Mapping[str, Any], classes: int) -> Any:
    return _transformers(name).AutoConfig.for_model(**config, num_labels=classes)


def _transformers(name: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise UserError(f"{name} is not a ViT, DINOv2 or ResNet, so it {missing_extra('transformers')}") from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
