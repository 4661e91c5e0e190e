"""A party's own folder: its secret, its part of the model, and its report."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.federate.job import FORMAT_VERSION

MODEL, LOG, RESULT = "model.safetensors", "sent.jsonl", "result.json"
REPORT, PREDICTIONS = "report.html", "predictions.csv"
COEFFICIENTS = "coefficients.csv"
_IDENTITY = "party.json"


def trained_encoding(path: Path) -> str | None:
    """The --encoding that the party with this folder trained with, if it gave one."""
    return _read_identity(path).get("encoding")


def _read_identity(path: Path) -> dict[str, Any]:
    return storage.read_json(path / _IDENTITY, FORMAT_VERSION) if (path / _IDENTITY).exists() else {}


class PartyFolder:
    """A party that comes back to the same federation finds its secret here, and so resumes."""

    def __init__(self, path: Path, federation: str, name: str) -> None:
        self.path = storage.private_folder(path)
        releases = (stored := _read_identity(path)).get("releases", {})
        if (stored.get("federation"), stored.get("name")) != (federation, name):
            if (path / MODEL).exists():
                raise UserError(f"{path} holds another federation's model, or another party's. Give a new --run.")
            stored = {"version": FORMAT_VERSION, "federation": federation, "name": name, "secret": os.urandom(32).hex()}
            stored["releases"] = releases  # an attempt that was given up has still spent them
            storage.write_json(path / _IDENTITY, stored, private=True)
        self._stored = stored
        self.secret = bytes.fromhex(stored["secret"])
        self.spent = int(stored.get("spent", 0))  # rounds of differential privacy, before this process began

    @property
    def releases(self) -> dict[str, float]:
        """The noisy histograms that were ever made here, each with its noise multiplier."""
        return dict(self._stored.get("releases", {}))

    def bind(self, key: str, value: object) -> bool:
        """Record the first value, and say whether this is the same. Reusing noise under another could leak data."""
        digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
        if key not in self._stored:
            self.record(key, digest)
        return bool(self._stored[key] == digest)

    def record(self, key: str, value: object) -> None:
        if value != self._stored.get(key):
            self._stored[key] = value
            storage.write_json(self.path / _IDENTITY, self._stored, private=True)
