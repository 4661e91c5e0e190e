"""What a `--model` names, and where its files are: a timm model, a model on the hub, or a folder."""

import difflib
import json
import re
from pathlib import Path
from typing import Any

import timm
from timm.models import _hub as timm_hub

from oxteam.errors import UserError, in_brief, some
from oxteam.vision.backbones import hub

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_HUB_ID = re.compile(r"(?:hf[-_]hub:)?(\w(?:[\w.-]{0,94}\w)?/\w(?:[\w.-]{0,94}\w)?(?:@[\w.-]+)?)", re.ASCII)


def download(name: str) -> None:
    """Fetch what the model `name` needs, unless it is here already."""
    if own := timm_name(name):
        timm_weights(own)
        return
    if is_for_transformers(read_json(name, CONFIG)) and not is_folder(name):
        file(name, PREPROCESSOR)
    file(name, *WEIGHTS)


def is_cached(name: str) -> bool:
    """Whether the model `name` can be built, with its weights, without the network."""
    if own := timm_name(name):
        defaults = timm_defaults(own)
        if defaults.hf_hub_id:
            return hub.cached(defaults.hf_hub_id, _timm_files(defaults)) is not None
        return bool(defaults.url and timm_hub.check_cached_file(defaults.url, check_hash=False))
    if is_folder(name):
        return any((Path(name) / each).is_file() for each in WEIGHTS)
    repository = _hub_id(name)
    if not (repository and hub.cached(repository, [CONFIG]) and hub.cached(repository, WEIGHTS)):
        return False
    return not is_for_transformers(read_json(name, CONFIG)) or hub.cached(repository, [PREPROCESSOR]) is not None


def timm_name(name: str) -> str | None:
    """timm's own name for the model, if it has one. Such a name wins over a folder that is called the same."""
    if "/" not in name:
        return name if timm.is_model(name) else None
    owner, _, model = (_hub_id(name) or "").partition("/")
    published = owner == "timm" and not Path(name).is_dir() and model in timm.list_pretrained()
    return model if published else None


def is_folder(name: str) -> bool:
    return bool(name) and not timm_name(name) and Path(name).is_dir()


def is_for_transformers(config: dict[str, Any]) -> bool:
    """timm writes a config.json too, of another form."""
    return "architecture" not in config


def file(name: str, *choices: str) -> Path:
    """The first of `choices` that the folder or the hub's repository `name` has."""
    if is_folder(name):
        if found := next((Path(name) / each for each in choices if (Path(name) / each).is_file()), None):
            return found
        raise UserError(
            f"The folder {name} has no {' or '.join(choices)}. "
            "Give --model the --out of a finished `oxteam train`, or the folder of a Hugging Face model."
        )
    if not (repository := _hub_id(name)):
        raise _unknown(name)
    try:
        return hub.fetch(repository, choices)
    except UserError as error:
        if CONFIG in choices and (isinstance(error, hub.NotOnHub) or Path(name).parent.is_dir()):
            raise UserError(f"Unknown model {name!r}. There is no such folder. {error}") from error
        raise


def read_json(name: str, filename: str) -> dict[str, Any]:
    path = file(name, filename)
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {in_brief(error)}. Download the model again.") from error


def timm_defaults(name: str) -> Any:
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        known = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise UserError(f"Unknown model {name!r}. Its known weights are: {some(known, 10) or 'none'}.") from error


def timm_weights(name: str) -> dict[str, Any]:
    """Fetches a timm model's published weights, and returns the `pretrained_cfg_overlay` that loads them from disk."""
    defaults = timm_defaults(name)
    if defaults.hf_hub_id:
        try:
            path = hub.fetch(defaults.hf_hub_id, _timm_files(defaults))
        except hub.NotOnHub as error:
            raise hub.cannot_download(name, error) from error
        return {"file": str(path), "custom_load": defaults.custom_load == "hf"}
    if not defaults.url:
        raise UserError(f"No pretrained weights are published for {name}. Pass --weights FILE or --no-pretrained.")
    try:
        timm_hub.download_cached_file(defaults.url, check_hash=False)
    except (OSError, RuntimeError) as error:
        raise hub.cannot_download(name, error) from error
    return {}


def _timm_files(defaults: Any) -> list[str]:
    """In the order in which timm looks for them."""
    name = defaults.hf_hub_filename or "pytorch_model.bin"
    if not name.endswith(".bin"):
        return [name]
    return [name.replace("pytorch_model.bin", "model.bin").removesuffix(".bin") + ".safetensors", name]


def _hub_id(name: str) -> str | None:
    match = _HUB_ID.fullmatch(name)
    return match[1] if match and "--" not in name and ".." not in name else None


def _unknown(name: str) -> UserError:
    close = difflib.get_close_matches(name.lower(), timm.list_models(), n=3)
    hint = "Give a name from timm.list_models(), a Hugging Face id such as facebook/dinov2-small, or a run's folder."
    if Path(name).is_file():
        hint = "For a file of weights, pass it as --weights and name its architecture with --model."
    elif close:
        hint = f"Did you mean {some(close)}?"
    return UserError(f"Unknown model {name!r}. {hint}")
