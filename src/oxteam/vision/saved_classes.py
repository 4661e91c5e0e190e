"""A saved model's classes, read without torch or its weights."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from oxteam import storage
from oxteam.errors import UserError
from oxteam.train.checkpoint.run_folder import MODEL
from oxteam.vision.data.splits import Classes


def saved_classes(run: Path) -> Classes:
    if not (run / MODEL).is_file():
        problem = f"has no {MODEL}" if run.is_dir() else "is not a folder"
        raise UserError(f"The run {run} {problem}. Give the --out of `oxteam train`; if that stopped, --resume it.")
    try:
        with safe_open(run / MODEL, "numpy") as file:
            header = json.loads(file.metadata()["oxteam"])
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise storage.damaged(run / MODEL, error) from error
    return Classes(header.get("labels", []), header.get("names", []), header.get("multi_label", False))
