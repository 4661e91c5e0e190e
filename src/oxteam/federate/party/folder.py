"""A party's own folder: its secret, its part of the model, and its report."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.federate.job import FORMAT_VERSION

MODEL, LOG, RESULT, REPORT, PREDICTIONS = (
    "model.safetensors",
    "sent.jsonl",
    "result.json",
    "report.html",
    "predictions.csv",
)
_IDENTITY = "party.json"


class Folder:
    """A party that comes back to the same federation finds its secret here, and so resumes."""

    def __init__(self, path: Path, federation: str, name: str) -> None:
        self.path = storage.private_folder(path)
        kept = storage.read_json(path / _IDENTITY, FORMAT_VERSION) if (path / _IDENTITY).exists() else {}
        if (kept.get("federation"), kept.get("name")) != (federation, name):
            if (path / MODEL).exists():
                raise UserError(f"{path} holds another federation's model, or another party's. Give a new --run.")
            kept = {"version": FORMAT_VERSION, "federation": federation, "name": name, "secret": os.urandom(32).hex()}
            storage.write_json(path / _IDENTITY, kept, private=True)
        self._kept = kept
        self.secret = bytes.fromhex(kept["secret"])

    @property
    def spent(self) -> int:
        """Rounds of differential privacy."""
        return int(self._kept.get("spent", 0))

    def record_spent(self, rounds: int) -> None:
        self._record("spent", rounds)

    def bind(self, plan: dict[str, Any]) -> bool:
        """Whether it is the plan that training began with. Under another, the same noise could give away more."""
        digest = hashlib.sha256(json.dumps(plan, sort_keys=True).encode()).hexdigest()
        if "plan" not in self._kept:
            self._record("plan", digest)
        return bool(self._kept["plan"] == digest)

    def _record(self, key: str, value: object) -> None:
        self._kept[key] = value
        storage.write_json(self.path / _IDENTITY, self._kept, private=True)
