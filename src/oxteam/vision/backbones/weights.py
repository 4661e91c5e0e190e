"""Reading a file of weights, and making sure that a network really takes them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from oxteam.errors import UserError, in_brief, some
from oxteam.report.progress import say
from oxteam.vision.backbones import layers

Tensors = dict[str, torch.Tensor]


def read(path: Path) -> Tensors:
    """The tensors of a .safetensors or .pth file. No code in the file is run."""
    if not path.is_file():
        cure = "Give a run's or a model's folder as --model." if path.is_dir() else "Check the path."
        raise UserError(f"The weights file {path} {'is a folder' if path.is_dir() else 'does not exist'}. {cure}")
    try:
        return _flattened(timm.models.load_state_dict(str(path)))
    except Exception as error:  # each format's reader raises its own kinds
        raise UserError(
            f"Cannot load {path}: {in_brief(error)}. It must be a state dict, as .safetensors or .pth, such as "
            "torch.save(model.state_dict(), path) writes."
        ) from error


def _flattened(content: Mapping[Any, Any], prefix: str = "") -> Tensors:
    """A training script's checkpoint holds the model's state under a key of its author's choosing."""
    tensors = {}
    for key, value in content.items():
        if isinstance(value, torch.Tensor):
            tensors[f"{prefix}{key}"] = value
        elif isinstance(value, Mapping):
            tensors |= _flattened(value, f"{prefix}{key}.")
    return tensors


def without_prefix(tensors: Tensors, network: nn.Module, origin: str) -> Tensors:
    """Drop what a wrapper put before every name, such as `module.` or `backbone.`."""
    wanted, votes = network.state_dict().keys(), Counter[str]()
    for name in tensors:
        starts = [0, *(separator.end() for separator in re.finditer(r"[./]", name))]
        votes.update(name[:start] for start in starts if name[start:] in wanted)
    most = max(votes.values(), default=0)
    best = [prefix for prefix, number in votes.items() if number == most]
    if "" in best or 2 * most < len(wanted):  # the names may be another library's, which timm can translate
        return tensors
    if len(best) > 1:
        raise UserError(f"{origin} holds several models, under {some(best)} Save the state dict of one of them alone.")
    return {name.removeprefix(best[0]): tensor for name, tensor in tensors.items() if name.startswith(best[0])}


def matching(tensors: Tensors, network: nn.Module) -> Tensors:
    """Those that the network has by the same name and shape, but for its head."""
    return {
        name: tensors[name]
        for name, own in body(network).items()
        if name in tensors and tensors[name].shape == own.shape
    }


def body(network: nn.Module) -> Tensors:
    head = layers.head_tensors(network)
    return {name: tensor for name, tensor in network.state_dict().items() if name not in head}


def require_match(network: nn.Module, tensors: Tensors, loaded: Collection[str], origin: str, model: str) -> None:
    """Refuse `tensors` unless those `loaded` from them are all of the network up to the end of its last block."""
    state = body(network)
    # Whole numbers are counters and indices, which nothing learns.
    wanted = [name for name, tensor in state.items() if tensor.is_floating_point()]
    missing = [name for name in wanted if name not in loaded]
    cannot = f"Cannot load {origin} into {model}"
    cure = "It must be that architecture's state dict. Check --model."
    if missing:
        optional = layers.after_the_blocks(network)
        if any(name in tensors or name.rpartition(".")[0] not in optional for name in missing):
            raise UserError(
                f"{cannot}: {len(wanted) - len(missing):,} of the model's {len(wanted):,} tensors matched by name and "
                f"shape. It lacks {some(missing, 2)}, and holds {some([*tensors], 2) or 'no tensors'}. {cure}"
            )
    # Every tensor of resnet18 is in resnet34 too, but the first blocks of a network are not a trained network.
    kinds, head = {_unnumbered(name) for name in wanted}, layers.head_tensors(network)
    stages = {name.rpartition(".")[0] for name, module in network.named_modules() if name.rpartition(".")[2].isdigit()}
    modules = dict(network.named_modules())
    further = [
        name
        for name in tensors
        if name not in state and name not in head and _unnumbered(name) in kinds
        if any(
            name.startswith(f"{stage}.") and f"{stage}.{name[len(stage) + 1 :].partition('.')[0]}" not in modules
            for stage in stages
        )
    ]
    if further:
        raise UserError(f"{cannot}: it holds a deeper network, with {some(further, 2)}. {cure}")
    if broken := [name for name, tensor in state.items() if name in loaded and tensor.isnan().any()]:
        raise UserError(f"{cannot}: {some(broken, 2)} holds NaN, as after training that diverged. Use other weights.")
    if missing:
        say(f"{origin} lacks {some(missing, 3)}, of the head. These start untrained.")


def _unnumbered(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)
