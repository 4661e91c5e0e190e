"""Describing the network that a `--model` names, and making it, with or without weights."""

import logging
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from oxteam.errors import UserError, in_brief
from oxteam.report.progress import say
from oxteam.vision.backbones import converted, sources, transformers_network, weights
from oxteam.vision.backbones.weights import Tensors

_USUAL_SIZE = 224
_NOT_OF_THE_NETWORK = ("id2label", "label2id", "num_labels", "_name_or_path", "auto_map", "torch_dtype", "dtype")


class Library(StrEnum):
    timm = "timm"
    converted = "converted"  # a Hugging Face model as a timm network
    transformers = "transformers"


@dataclass(frozen=True)
class Backbone:
    """A network and its preprocessing, whatever its classes."""

    architecture: str
    image_size: int
    mean: list[float]
    std: list[float]
    model_args: dict[str, Any] = field(default_factory=dict)  # timm's arguments, or else Hugging Face's config.json
    library: str = Library.timm


def describe(name: str) -> Backbone:
    """The timm model, hub id or Hugging Face folder `name`, at its own image size."""
    if own := sources.timm_name(name):
        defaults = sources.timm_defaults(own)
        return Backbone(own, defaults.input_size[-1], [*defaults.mean], [*defaults.std])
    config = sources.read_json(name, sources.CONFIG)
    try:
        describe_config = _describe_hugging_face if sources.is_for_transformers(config) else _describe_timm
        return describe_config(name, config)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"Cannot understand the configuration of {name}: {error!r}. Use another --model.") from error


def _describe_timm(name: str, config: dict[str, Any]) -> Backbone:
    if not timm.is_model(architecture := config["architecture"]):
        raise UserError(f"{name} is a {architecture}, which this timm does not know. Run: pip install -U timm")
    own = sources.timm_defaults(architecture).to_dict() | config.get("pretrained_cfg", config)
    # Arguments that say where to load weights from are not a stranger's to give.
    arguments = {
        key: value
        for key, value in (config.get("model_args") or {}).items()
        if key not in ("num_classes", "checkpoint_path", "cache_dir") and not key.startswith("pretrained")
    }
    return Backbone(architecture, int(own["input_size"][-1]), [*own["mean"]], [*own["std"]], arguments)


def _describe_hugging_face(name: str, config: dict[str, Any]) -> Backbone:
    library = Library.converted if converted.supports(config) else Library.transformers
    if library == Library.transformers:
        transformers_network.require_classifier(name, config)
    usual = ([0.5] * 3, [0.5] * 3) if config["model_type"] == "vit" else (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    if sources.is_folder(name) and not (Path(name) / sources.PREPROCESSOR).exists():
        say(
            f"{name} has no {sources.PREPROCESSOR}, so images are normalised by the mean {usual[0]} and std {usual[1]}."
        )
        preprocessor = {}
    else:
        preprocessor = sources.read_json(name, sources.PREPROCESSOR)
    if any(preprocessor.get(step) for step in ("do_flip_channel_order", "rescale_offset")):
        raise UserError(
            f"{name} needs preprocessing other than a mean and a std, which oxteam lacks. Use another --model."
        )
    mean, std = preprocessor.get("image_mean", usual[0]), preprocessor.get("image_std", usual[1])
    if not preprocessor.get("do_normalize", True):
        mean, std = 0, 1
    # Our images run from 0 to 1 before they are normalised.
    white = 255 * (preprocessor.get("rescale_factor", 1 / 255) if preprocessor.get("do_rescale", True) else 1)
    mean, std = ((torch.tensor(each, dtype=torch.float64).expand(3) / white).tolist() for each in (mean, std))
    kept = {key: value for key, value in config.items() if key not in _NOT_OF_THE_NETWORK}
    return Backbone(name, _own_size(config, preprocessor), mean, std, kept, library)


def _own_size(config: dict[str, Any], preprocessor: dict[str, Any]) -> int:
    crop = preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None
    size = crop or preprocessor.get("size") or (config["model_type"] != "dinov2" and config.get("image_size"))
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    return int(size[0] if isinstance(size, list) else size or _USUAL_SIZE)


def arguments_for(backbone: Backbone, size: int) -> dict[str, Any]:
    """`model_args` for images of `size`."""
    if backbone.library != Library.timm:
        return backbone.model_args
    defaults = sources.timm_defaults(backbone.architecture)
    if "img_size" in backbone.model_args or (defaults.fixed_input_size and size != defaults.input_size[-1]):
        return backbone.model_args | {"img_size": size}
    return backbone.model_args


def create(backbone: Backbone, classes: int, initialise: bool = True) -> nn.Module:
    """With random weights. Without `initialise`, they may be any values at all."""
    if backbone.library == Library.converted:
        return converted.create(backbone.model_args, backbone.image_size, classes, initialise)
    if backbone.library == Library.transformers:
        return transformers_network.create(backbone.architecture, backbone.model_args, classes)
    return timm.create_model(backbone.architecture, num_classes=classes, **backbone.model_args)


def with_published_weights(network: nn.Module, backbone: Backbone, classes: int, name: str) -> nn.Module:
    """`network`, or another like it, with the weights of the model `name` and a new head."""
    if own := sources.timm_name(name):
        overlay = sources.timm_weights(own)
        try:
            return _timm_pretrained(backbone, classes, overlay)
        except Exception as error:  # each format's reader raises its own kinds
            raise UserError(
                f"Cannot load the pretrained weights of {name}: {in_brief(error)}. "
                f"Delete {overlay.get('file', 'them')} to download them again, or use another --model."
            ) from error
    file = sources.file(name, *sources.WEIGHTS)
    if backbone.library == Library.transformers:
        return transformers_network.pretrained(name, file, backbone.model_args, classes)
    return with_weights(network, backbone, classes, weights.read(file), str(file))


def with_weights(network: Any, backbone: Backbone, classes: int, tensors: Tensors, origin: str) -> nn.Module:
    """`network`, or another like it, with `tensors` in all but its head. `origin` names them in a refusal."""
    if backbone.library != Library.transformers:
        tensors = converted.with_timm_names(tensors)
    tensors = weights.without_prefix(tensors, network, origin)
    if backbone.library == Library.converted and "pos_embed" in tensors and hasattr(network, "pos_embed"):
        tensors["pos_embed"] = converted.resample_positions(tensors["pos_embed"], network.pos_embed.shape[1])
    loaded = weights.matching(tensors, network)
    if backbone.library == Library.timm and tensors and len(loaded) < len(weights.body(network)):
        loaded = _translated_by_timm(backbone, classes, tensors) | loaded
    network.load_state_dict(loaded, strict=False)
    weights.require_match(network, tensors, loaded, origin, backbone.architecture)
    return network  # type: ignore[no-any-return]


def _translated_by_timm(backbone: Backbone, classes: int, tensors: Tensors) -> Tensors:
    """timm knows other libraries' names and can resize position embeddings, but does not say what it has loaded."""
    with torch.random.fork_rng(devices=[]):
        untouched = weights.body(create(backbone, classes))
    try:
        with torch.random.fork_rng(devices=[]):
            # No number of classes matches -1, so timm drops the file's own head.
            network = _timm_pretrained(backbone, classes, {"state_dict": dict(tensors), "num_classes": -1})
    except Exception:  # each architecture's translation fails in its own way on the weights of another
        return {}
    return {name: tensor for name, tensor in weights.body(network).items() if not tensor.equal(untouched[name])}


def _timm_pretrained(backbone: Backbone, classes: int, overlay: dict[str, Any]) -> nn.Module:
    logging.getLogger("timm").setLevel(logging.ERROR)
    arguments = {"num_classes": classes, "pretrained_cfg_overlay": overlay, **backbone.model_args}
    return timm.create_model(backbone.architecture, pretrained=True, **arguments)
