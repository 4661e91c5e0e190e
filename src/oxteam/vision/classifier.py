"""A timm network with its classes and its preprocessing: building it, saving it and loading it."""

import difflib
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import timm
import torch
from torch import nn

from oxteam import storage
from oxteam.errors import UserError, some
from oxteam.ops import to_normalized, vegetation_mask
from oxteam.train.checkpoint.run_folder import MODEL
from oxteam.train.core.batches import derive_seed, generators_kept, seed_generators
from oxteam.vision.data.splits import Classes
from oxteam.vision.recipe import ClassifierRecipe
from oxteam.vision.run_setup import TIMM_CONFIG

MODEL_VERSION = 1
MAX_IMAGE_SIZE = 4096


@dataclass(frozen=True)
class ModelConfig:
    """All that it takes, beside the weights, to rebuild a classifier."""

    architecture: str
    labels: list[str]
    names: list[str]
    image_size: int
    mean: list[float]
    std: list[float]
    model_args: dict[str, Any] = field(default_factory=dict)
    mask: str | None = None
    multi_label: bool = False
    scale: list[float] | None = None  # the values of a scientific image that become 0 and 255

    @property
    def classes(self) -> Classes:
        return Classes(self.labels, self.names, self.multi_label)


class Classifier(nn.Module):
    """Takes uint8 NHWC images, which are a quarter of the bytes to cache and to move to a GPU."""

    def __init__(self, network: Any, config: ModelConfig) -> None:
        super().__init__()
        self.network: Any = network
        self.config = config
        if all(parameter.ndim <= 4 for parameter in network.parameters()):
            network.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.config.mask:
            images = torch.where(vegetation_mask(images, self.config.mask)[..., None], images, 0)
        inputs = None
        if not torch.compiler.is_compiling():  # which chooses its own layout
            inputs = torch.empty(images.shape, dtype=torch.float32, device=images.device).permute(0, 3, 1, 2)
        scores: torch.Tensor = self.network(to_normalized(images, self.config.mean, self.config.std, out=inputs))
        return scores

    @classmethod
    def build(cls, recipe: ClassifierRecipe, classes: Classes, load_weights: bool) -> Self:
        defaults = _timm_defaults(recipe.model)
        size = recipe.image_size or defaults.input_size[-1]
        if size > MAX_IMAGE_SIZE:
            raise UserError(f"--image-size {size} is over the limit of {MAX_IMAGE_SIZE}.")
        model_args = {"img_size": size} if defaults.fixed_input_size and size != defaults.input_size[-1] else {}
        mean, std, mask = [*defaults.mean], [*defaults.std], recipe.mask and str(recipe.mask)
        config = ModelConfig(
            recipe.model, classes.labels, classes.names, size, mean, std, model_args, mask, classes.multi_label
        )
        with generators_kept():
            seed_generators(derive_seed(recipe.seed, "weights"))
            classifier = cls(_create(recipe, config, load_weights), config)
        classifier._check_image_size()
        return classifier

    def save(self, run: Path) -> None:
        config = self.config
        storage.write_tensors(run / MODEL, self.network.state_dict(), {"version": MODEL_VERSION, **asdict(config)})
        preprocessing = {
            "input_size": [3, config.image_size, config.image_size],
            "interpolation": "bilinear",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "mean": config.mean,
            "std": config.std,
            **{key: self.network.pretrained_cfg.get(key) for key in ("first_conv", "classifier")},
        }
        timm_config = {
            "architecture": config.architecture.partition(".")[0],
            "num_classes": len(config.names),
            "label_names": config.names,
            "model_args": config.model_args,
            "pretrained_cfg": preprocessing,
        }
        storage.write_json(run / TIMM_CONFIG, timm_config)

    @classmethod
    def load(cls, run: Path) -> Self:
        if not (run / MODEL).is_file():
            problem = f"has no {MODEL}" if run.is_dir() else "is not a folder"
            raise UserError(f"The run {run} {problem}. Give the --out of `oxteam train`; if that stopped, --resume it.")
        weights, header = storage.read_tensors(run / MODEL, MODEL_VERSION)
        if "kind" in header:
            raise UserError(f"The run {run} holds a model of another kind ({header['kind']}), not of photographs.")
        try:
            config = ModelConfig(**{key: value for key, value in header.items() if key != "version"})
            network = timm.create_model(config.architecture, num_classes=len(config.labels), **config.model_args)
            network.load_state_dict(weights)
        except (TypeError, RuntimeError) as error:
            raise storage.damaged(run / MODEL, error) from error
        return cls(network, config)

    @torch.no_grad()
    def _check_image_size(self) -> None:
        size = self.config.image_size
        if size > 512 and not self.config.model_args:
            return  # not too small for any network, and slow to try
        try:
            self.network.eval()(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise _wrong_size(self.config, error) from error
        finally:
            self.network.train()


def _timm_defaults(name: str) -> Any:
    if not timm.is_model(name):
        close = difflib.get_close_matches(name.lower(), timm.list_models(), n=3)
        hint = f"Did you mean {some(close)}?" if close else "timm.list_models() gives the names."
        if Path(name).is_file():
            hint = "For a file of weights, pass it as --weights and name its architecture with --model."
        raise UserError(f"Unknown model {name!r}. {hint}")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        known = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise UserError(f"Unknown model {name!r}. Its known weights are: {some(known, 10) or 'none'}.") from error


def _create(recipe: ClassifierRecipe, config: ModelConfig, load_weights: bool) -> nn.Module:
    arguments: dict[str, Any] = {"num_classes": len(config.labels), **config.model_args}
    try:
        network = timm.create_model(recipe.model, **arguments)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise _wrong_size(config, error) from error
    if not load_weights or not recipe.has_weights:
        return network

    for noisy in ("huggingface_hub", "timm"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    if recipe.weights:
        if not Path(recipe.weights).is_file():
            raise UserError(f"The weights file {recipe.weights} does not exist. Check the path.")
        # No number of classes matches -1, so timm drops the file's own head.
        arguments["pretrained_cfg_overlay"] = {"file": recipe.weights, "custom_load": False, "num_classes": -1}
    try:
        return timm.create_model(recipe.model, pretrained=True, **arguments)
    except Exception as error:
        cause = in_brief(error)
        if recipe.weights:
            raise UserError(
                f"Cannot load {recipe.weights} into {recipe.model}: {cause}. "
                "It must be that architecture's state dict, as .safetensors or .pth. Check --model."
            ) from error
        raise UserError(
            f"Cannot download pretrained weights for {recipe.model}: {cause}. "
            "Connect to the internet, pass a file with --weights, or train from scratch with --no-pretrained."
        ) from error


def _wrong_size(config: ModelConfig, error: Exception) -> UserError:
    usual = _timm_defaults(config.architecture).input_size[-1]
    return UserError(
        f"{config.architecture} cannot take images of {config.image_size} pixels: {in_brief(error)}. "
        f"Use another --image-size; it was made for {usual}."
    )


def in_brief(error: BaseException) -> str:
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
