"""Optimizers, including those that wrap others, whose own `state_dict` seldom holds all that they know."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

_SCALARS = type(None), bool, int, float, str
_TORCHS_OWN = ("param_groups", "defaults", "state")
_BOOKKEEPING = "_optimizer_step", "_optimizer_state", "_optimizer_load", "_opt_called", "_zero_grad_", "_warned_"
_PARAMETER = "parameter"


class _NotData(Exception):
    pass


def is_optimizer(value: object) -> bool:
    """Wrappers need not derive from torch's class."""
    kind = type(value)
    if issubclass(kind, Optimizer | torch.nn.Module):
        return issubclass(kind, Optimizer)
    return hasattr(kind, "step") and (hasattr(kind, "zero_grad") or hasattr(kind, "param_groups"))


def nested(optimizer: Any) -> list[Any]:
    """It, and every optimizer inside it."""
    found = [optimizer]
    for outer in found:
        found += [inner for inner in _inner(outer) if not any(inner is known for known in found)]
    return found


def param_groups(optimizer: Any) -> list[dict[str, Any]]:
    groups = (group for each in nested(optimizer) for group in getattr(each, "param_groups", []))
    return list({id(group): group for group in groups}.values())


def parameters(optimizer: Any) -> list[torch.Tensor]:
    return list(dict.fromkeys(parameter for group in param_groups(optimizer) for parameter in group["params"]))


def state(optimizer: Any) -> dict[str, Any]:
    """torch's `state_dict` of each optimizer that wraps no other, and the attributes that this leaves out."""
    numbers, parts = {id(parameter): at for at, parameter in enumerate(parameters(optimizer))}, []
    for each in nested(optimizer):
        attributes = {}
        for name, value in vars(each).items():
            try:
                if _is_own(each, name, optimizer):
                    attributes[name] = _with_numbered_parameters(value, numbers)
            except _NotData:
                continue
        parts.append({"state_dict": each.state_dict() if _is_innermost(each) else None, "attributes": attributes})
    outermost, parts[0]["state_dict"] = parts[0]["state_dict"], None
    return {"optimizer": outermost, "optimizer_parts": parts}


def load_state(optimizer: Any, stored: Mapping[str, Any]) -> None:
    """The first release stored no parts."""
    if stored["optimizer"] is not None:
        _load_state_dict(optimizer, stored["optimizer"])
    known = parameters(optimizer)
    for each, part in zip(nested(optimizer), stored.get("optimizer_parts", []), strict="optimizer_parts" in stored):
        if part["state_dict"] is not None:
            _load_state_dict(each, part["state_dict"])
        for name, value in part["attributes"].items():
            vars(each)[name] = _restored(value, vars(each).get(name), known)


def _inner(optimizer: Any) -> Iterator[Any]:
    for name, value in vars(optimizer).items():
        if name in _TORCHS_OWN or name.startswith(_BOOKKEEPING):
            continue
        members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        yield from filter(is_optimizer, members)


def _is_innermost(optimizer: Any) -> bool:
    return isinstance(optimizer, Optimizer) and not any(True for _ in _inner(optimizer))


def _is_own(optimizer: Any, name: str, outermost: Any) -> bool:
    """Whether the attribute is in no `state_dict`, and is not torch's bookkeeping."""
    if name.startswith(_BOOKKEEPING) or name == "defaults":
        return False
    if name not in _TORCHS_OWN:
        return True
    innermost = filter(_is_innermost, nested(outermost))
    return not any(vars(optimizer)[name] is vars(each).get(name) for each in innermost)


def _load_state_dict(optimizer: Any, state_dict: Mapping[str, Any]) -> None:
    """torch makes new groups and a new `state`, but wrappers and callbacks hold the old ones."""
    before = [(each, each.param_groups, each.state) for each in nested(optimizer) if _is_innermost(each)]
    optimizer.load_state_dict(state_dict)
    for each, groups, moments in before:
        for group, loaded in zip(groups, each.param_groups, strict=True):
            group.update(loaded)
        loaded = dict(each.state)
        moments.clear()
        moments.update(loaded)
        each.param_groups, each.state = groups, moments
        for parameter, own in moments.items():
            own.update({key: _laid_out_like(parameter, moment) for key, moment in own.items()})


def _laid_out_like(parameter: Any, moment: Any) -> Any:
    """Fused optimizers walk memory in order, so moments laid out unlike their parameter would silently corrupt it."""
    if not (torch.is_tensor(moment) and torch.is_tensor(parameter)) or moment.is_sparse:
        return moment
    if moment.shape != parameter.shape or moment.stride() == parameter.stride():
        return moment
    return torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)


def _with_numbered_parameters(value: Any, numbers: Mapping[int, int]) -> Any:
    if isinstance(value, torch.Tensor):
        return (_PARAMETER, numbers[id(value)]) if id(value) in numbers else value.detach()
    if isinstance(value, dict):
        return dict(_with_numbered_parameters(list(value.items()), numbers))
    if type(value) in (list, tuple):
        return type(value)(_with_numbered_parameters(each, numbers) for each in value)
    if not isinstance(value, _SCALARS):
        raise _NotData
    return value


def _restored(value: Any, old: Any, known: Sequence[torch.Tensor]) -> Any:
    """Lists and dicts are filled in place, as they may be shared, or be defaultdicts."""
    if isinstance(value, torch.Tensor):
        return value.to(known[0].device if value.ndim else value.device, copy=True)
    if isinstance(value, tuple):
        is_parameter = len(value) == 2 and isinstance(value[0], str) and value[0] == _PARAMETER
        return known[value[1]] if is_parameter else tuple(_restored(each, None, known) for each in value)
    if isinstance(value, dict):
        into = old if isinstance(old, dict) else {}
        keys = [_restored(key, None, known) for key in value]
        items = [_restored(item, into.get(key), known) for key, item in zip(keys, value.values(), strict=True)]
        into.clear()
        into.update(zip(keys, items, strict=True))
        return into
    if isinstance(value, list):
        listed = old if isinstance(old, list) else []
        listed[:] = [_restored(each, listed[at] if at < len(listed) else None, known) for at, each in enumerate(value)]
        return listed
    return value
