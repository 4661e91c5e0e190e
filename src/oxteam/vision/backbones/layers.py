"""A network's head and its repeated blocks, for tuning only the last of them or each at its own rate."""

import re
from typing import Any

from timm.models import group_parameters
from torch import nn

from oxteam.errors import UserError, count

_NUMBERED_BLOCK = re.compile(r".*\b(layers|blocks?)\.\d+(?=\.)|.*?\.\d+(?=\.)")
_BLOCK_OF_A_LIST = re.compile(r"\bblocks\.\d+$")
_BETWEEN_STAGES = re.compile(r"\b(downsample|pool|transition\d*)\b")


def blocks(network: nn.Module) -> list[nn.Module]:
    """From the input to the head."""
    return [network.get_submodule(name) for name in _block_names(network)]


def depths(network: nn.Module) -> dict[str, int]:
    """For each parameter, the number of blocks between it and the head. That is 0 for the head and the last block."""
    names = _block_names(network)
    return {name: max(len(names) - place, 0) for name, place in _places(network, names).items()}


def freeze_all_but_last(network: nn.Module, n: int) -> None:
    """Leave only the last `n` blocks, and what follows them, to learn."""
    names = _block_names(network)
    if not 0 <= n <= len(names):
        raise UserError(
            f"Cannot tune the last {count(n, 'block')} of a model that has {len(names)}. "
            f"Use --tune last:{len(names)} or fewer, or --tune all."
        )
    places = _places(network, names)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(places[name] > len(names) - n)


def head_tensors(network: Any) -> list[str]:
    """The names of the tensors that have a row for each class. A distilled network has two such layers."""
    layers = network.pretrained_cfg.get("classifier") or ()
    layers = [layers] if isinstance(layers, str) else [*layers]
    head = network.get_classifier()
    plain = [
        layer for layer in (head if isinstance(head, tuple) else [head]) if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    layers += [name for name, module in network.named_modules() if module in plain]
    return [name for name, _ in network.named_parameters() if name.rpartition(".")[0] in layers]


def after_the_blocks(network: nn.Module) -> set[str]:
    """The names of the layers between the last block and the output."""
    names = _block_names(network)
    if not names:
        return set()
    return {name.rpartition(".")[0] for name, place in _places(network, names).items() if place > len(names)}


def _places(network: nn.Module, block_names: list[str]) -> dict[str, int]:
    """0 before the blocks, then each block's number from 1, then one more. A layer between two joins the next."""
    numbers = {
        f"{block}.{name}": number
        for number, block in enumerate(block_names, 1)
        for name, _ in network.get_submodule(block).named_parameters()
    }
    places, passed = {}, 0
    for name, _ in network.named_parameters():
        passed = max(passed, numbers.get(name, 0))
        places[name] = numbers.get(name, passed and passed + 1)
    return places | dict.fromkeys(head_tensors(network), len(block_names) + 1)


def _block_names(network: Any) -> list[str]:
    head = set(head_tensors(network))
    if not hasattr(network, "group_matcher"):
        found = (_NUMBERED_BLOCK.match(name) for name, _ in network.named_parameters() if name not in head)
        numbered = list(dict.fromkeys(match[0] for match in found if match))
        return [path for path in numbered if not any(inner.startswith(f"{path}.") for inner in numbered)]
    modules = dict(network.named_modules())
    inside = {path: {f"{path}.{name}" for name, _ in module.named_parameters()} for path, module in modules.items()}
    groups = sorted(group_parameters(network, network.group_matcher(coarse=False)).items())
    names: list[str] = []
    for group in (set(members) for _, members in groups[1:]):  # the first is the stem
        # A group is a block or a stage, with perhaps a layer beside it, such as the final norm.
        whole = [path for path, own in inside.items() if own and own <= group - head]
        if group & head:
            whole = [path for path in whole if _BLOCK_OF_A_LIST.search(path)]
        if listed := [path for path in whole if _BLOCK_OF_A_LIST.search(path)]:
            names += [path for path in listed if not any(path.startswith(f"{outer}.") for outer in listed)]
        elif whole := [path for path in whole if not _BETWEEN_STAGES.search(path)]:
            names.append(max(whole, key=lambda path: (path.rpartition(".")[2].isdigit(), len(inside[path]))))
    return names
