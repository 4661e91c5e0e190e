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
        stored = _read_identity(path)
        if (stored.get("federation"), stored.get("name")) != (federation, name):
            if (path / MODEL).exists():
                raise UserError(f"{path} holds another federation's model, or another party's. Give a new --run.")
            stored = {"version": FORMAT_VERSION, "federation": federation, "name": name, "secret": os.urandom(32).hex()}
            storage.write_json(path / _IDENTITY, stored, private=True)
        self._stored = stored
        self.secret = bytes.fromhex(stored["secret"])
        self.spent = int(stored.get("spent", 0))  # rounds of differential privacy, before this process began

    def bind(self, plan: dict[str, Any]) -> bool:
        """Record the first plan, and say whether `plan` is the same. Reusing noise under another could leak data."""
        digest = hashlib.sha256(json.dumps(plan, sort_keys=True).encode()).hexdigest()
        if "plan" not in self._stored:
            self.record("plan", digest)
        return bool(self._stored["plan"] == digest)

    def record(self, key: str, value: object) -> None:
        if value != self._stored.get(key):
            self._stored[key] = value
            storage.write_json(self.path / _IDENTITY, self._stored, private=True)
