"""Arrays with a versioned JSON description, in one safetensors file that is written whole or not at all."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from oxteam import storage
from oxteam.federate.net.wire import Arrays

VERSION = 1


def save(path: Path, description: dict[str, Any], arrays: Arrays) -> None:
    metadata = {"oxteam": json.dumps({"version": VERSION} | description)}
    content = safetensors.numpy.save({name: np.ascontiguousarray(one) for name, one in arrays.items()}, metadata)
    with storage.replacing(path, private=True) as draft:
        draft.write_bytes(content)


def load(path: Path) -> tuple[dict[str, Any], Arrays]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            description = json.loads(file.metadata()["oxteam"])
            storage.check_version(path, description["version"], VERSION)
            return description, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise storage.damaged(path, error) from error


def under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): values for name, values in arrays.items() if name.startswith(prefix)}


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: values for name, values in arrays.items()}
