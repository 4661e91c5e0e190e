"""A network with its classes and its preprocessing: building it, saving it and loading it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from oxteam import storage
from oxteam.errors import UserError, in_brief
from oxteam.ops import to_normalized, vegetation_mask
from oxteam.train.checkpoint.run_folder import MODEL
from oxteam.train.core.batches import derive_seed, generators_kept, seed_generators
from oxteam.vision.backbones import inheritance, networks, sources, weights
from oxteam.vision.backbones.networks import Backbone, Library
from oxteam.vision.data.splits import Classes
from oxteam.vision.recipe import RECIPE, ClassifierRecipe
from oxteam.vision.run_setup import TIMM_CONFIG

MODEL_VERSION = 2
START = "start.json"
START_VERSION = 1
MAX_IMAGE_SIZE = 4096
_SINCE_VERSION_2 = {"multi_label": False, "scale": None, "library": Library.timm}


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
    library: str = Library.timm

    @property
    def classes(self) -> Classes:
        return Classes(self.labels, self.names, self.multi_label)

    @property
    def backbone(self) -> Backbone:
        return Backbone(self.architecture, self.image_size, self.mean, self.std, self.model_args, self.library)

    def header(self) -> dict[str, Any]:
        """In the oldest format that can hold it, so that an older oxteam opens every model that it reads rightly."""
        fields = {key: value for key, value in asdict(self).items() if (key, value) not in _SINCE_VERSION_2.items()}
        return {"version": 2 if fields.keys() & _SINCE_VERSION_2 else 1, **fields}


class Classifier(nn.Module):
    """Takes uint8 NHWC images, which are a quarter of the bytes to cache and to move to a GPU."""

    def __init__(self, network: Any, config: ModelConfig) -> None:
        super().__init__()
        self.network: Any = network
        self.config = config
        self.inherited: list[int] = []  # the classes whose rows of the head came from an earlier run
        if config.library != Library.transformers and all(parameter.ndim <= 4 for parameter in network.parameters()):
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
    def build(
        cls,
        recipe: ClassifierRecipe,
        classes: Classes,
        load_weights: bool,
        scale: Sequence[float] | None = None,
        out: Path | None = None,
    ) -> Self:
        """Without `load_weights`, what `save_start` left in the run's folder `out` stands in for `recipe.model`."""
        if out and sources.is_folder(recipe.model) and out.is_dir() and out.samefile(recipe.model):
            raise UserError(f"--model and --out are both {out}, which would lose the earlier run. Give another --out.")
        earlier = None
        inherited: list[int] = []
        if out and not load_weights and not sources.timm_name(recipe.model) and (out / START).exists():
            backbone, mask, inherited = _read_start(out)
        elif _is_run(recipe.model):
            earlier = cls.load(Path(recipe.model))
            backbone, mask = earlier.config.backbone, earlier.config.mask
        else:
            backbone, mask = networks.describe(recipe.model), None

        usual, size = backbone.image_size, recipe.image_size or backbone.image_size
        if size > MAX_IMAGE_SIZE:
            raise UserError(f"--image-size {size} is over the limit of {MAX_IMAGE_SIZE}.")
        backbone = replace(backbone, image_size=size, model_args=networks.arguments_for(backbone, size))
        config = ModelConfig(
            labels=classes.labels,
            names=classes.names,
            mask=str(recipe.mask) if recipe.mask else mask,
            multi_label=classes.multi_label,
            scale=None if scale is None else [float(value) for value in scale],
            **asdict(backbone),
        )
        width, load_weights = len(classes.labels), load_weights and recipe.has_weights
        with generators_kept():
            seed_generators(derive_seed(recipe.seed, "weights"))
            try:
                network = networks.create(backbone, width, initialise=not load_weights or bool(recipe.weights))
            except (RuntimeError, AssertionError, TypeError, ValueError) as error:
                raise _wrong_size(config, usual, error) from error
            if load_weights and recipe.weights:
                tensors = weights.read(Path(recipe.weights))
                network = networks.with_weights(network, backbone, width, tensors, recipe.weights)
            elif load_weights and earlier:
                network = networks.with_weights(network, backbone, width, earlier.network.state_dict(), recipe.model)
                inherited = inheritance.copy_head(earlier.network, earlier.config.classes, network, classes)
            elif load_weights:
                network = networks.with_published_weights(network, backbone, width, recipe.model)
        classifier = cls(network, config)
        classifier.inherited = inherited
        classifier._check_image_size(usual)
        return classifier

    def save_start(self, run: Path) -> None:
        """What a resume needs to build this network again, should the hub or the earlier run be out of reach."""
        start = {"backbone": asdict(self.config.backbone), "mask": self.config.mask, "inherited": self.inherited}
        storage.write_json(run / START, {"version": START_VERSION, **start})

    def save(self, run: Path) -> None:
        storage.write_tensors(run / MODEL, self.network.state_dict(), self.config.header())
        storage.write_json(run / TIMM_CONFIG, self._timm_config())

    @classmethod
    def load(cls, run: Path) -> Self:
        if not (run / MODEL).is_file():
            problem = f"has no {MODEL}" if run.is_dir() else "is not a folder"
            raise UserError(f"The run {run} {problem}. Give the --out of `oxteam train`; if that stopped, --resume it.")
        tensors, header = storage.read_tensors(run / MODEL, MODEL_VERSION)
        if "kind" in header:
            raise UserError(f"The run {run} holds a model of another kind ({header['kind']}), not of photographs.")
        try:
            config = ModelConfig(**{key: value for key, value in header.items() if key != "version"})
            network = networks.create(config.backbone, len(config.labels), initialise=False)
            network.load_state_dict(tensors)
        except (TypeError, RuntimeError, KeyError, ValueError) as error:
            raise storage.damaged(run / MODEL, error) from error
        return cls(network, config)

    def _timm_config(self) -> dict[str, Any]:
        """With this, timm alone loads one of its own models. For any other it only describes, and timm refuses it."""
        config, own = self.config, self.config.library == Library.timm
        preprocessing = {
            "input_size": [3, config.image_size, config.image_size],
            "interpolation": "bilinear",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "mean": config.mean,
            "std": config.std,
            **{key: self.network.pretrained_cfg.get(key) for key in ("first_conv", "classifier")},
            # Without this, timm builds such a network for its class's default size rather than for `input_size`.
            "fixed_input_size": bool(self.network.pretrained_cfg.get("fixed_input_size")),
        }
        return {
            "architecture": config.architecture.partition(".")[0] if own else f"oxteam/{config.architecture}",
            "num_classes": len(config.names),
            "label_names": config.names,
            "model_args": config.model_args,
            "pretrained_cfg": preprocessing,
        }

    @torch.no_grad()
    def _check_image_size(self, usual: int) -> None:
        size = self.config.image_size
        if size > 512 and not self.config.model_args:
            return  # not too small for any network, and slow to try
        try:
            self.network.eval()(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise _wrong_size(self.config, usual, error) from error
        finally:
            self.network.train()


def _is_run(name: str) -> bool:
    """A Hugging Face model's folder has files of the same names."""
    if not sources.is_folder(name):
        return False
    with suppress(OSError, SafetensorError), safe_open(Path(name) / MODEL, "torch") as file:
        return "oxteam" in (file.metadata() or {})
    return (Path(name) / RECIPE).exists()


def _read_start(run: Path) -> tuple[Backbone, str | None, list[int]]:
    start = storage.read_json(run / START, START_VERSION)
    try:
        return Backbone(**start["backbone"]), start["mask"], start["inherited"]
    except (KeyError, TypeError) as error:
        raise storage.damaged(run / START, error) from error


def _wrong_size(config: ModelConfig, usual: int, error: Exception) -> UserError:
    return UserError(
        f"{config.architecture} cannot take images of {config.image_size} pixels: {in_brief(error)}. "
        f"Use another --image-size; it was made for {usual}."
    )
