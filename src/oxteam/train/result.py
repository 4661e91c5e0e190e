"""The record of a run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Result:
    """What `fit` returns. After a resume it covers the whole run."""

    losses: list[float] = field(default_factory=list)
    """One a step."""
    samples: dict[str, int] = field(default_factory=dict)
    """Worker name to training samples computed."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Worker name to time spent computing them."""
    validated: dict[str, int] = field(default_factory=dict)
    """Worker name to validation samples scored."""
    bytes_sent: dict[str, int] = field(default_factory=dict)
    """Worker name to bytes that it sent over TLS: gradients, checkpoints and messages."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """One an epoch: `epoch`, `step`, `loss`, and with validation `val_loss` and `val_<metric>`."""
    elapsed: float = 0.0
    """Wall seconds."""
    stopped_early: bool = False
    """Whether a callback stopped the run."""
    precision: str = "32"
    """What the run computed in: "32", "bf16" or "fp16"."""


def describe_workers(result: Result) -> list[dict[str, Any]]:
    """As a run's result.json lists them."""
    return [
        {
            "name": name,
            "samples": result.samples.get(name, 0),
            "seconds": result.seconds.get(name, 0.0),
            "validated": result.validated.get(name, 0),
        }
        for name in result.samples | result.validated
    ]
