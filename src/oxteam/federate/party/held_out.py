"""A label owner's figures on held-out rows: the true ones for its own report, and what others are told."""

from dataclasses import dataclass
from typing import Any

from oxteam.federate import figures, privacy
from oxteam.federate.job import FederationJob
from oxteam.federate.net.wire import Array
from oxteam.federate.tasks import LabelTask

_FEWEST_FOR_AN_ESTIMATE = 20  # rows' worth of true labels


@dataclass(frozen=True)
class HeldOut:
    job: FederationJob
    task: LabelTask
    targets: Array
    joint: Array  # outputs
    alone: Array | None

    def own(self) -> dict[str, Any]:
        task, targets, least = self.task, self.targets, self.job.min_count
        measure = figures.basic if self.job.version == 1 else figures.full
        sides = {"alone": self.alone, "joint": self.joint}
        found: dict[str, Any] = {
            side: {} if one is None else measure(task, one, targets, least) for side, one in sides.items()
        }
        if self.job.version > 1 and task.classes:
            found |= {
                "events": figures.events(task, targets),
                "calibration": figures.calibration_table(task, self.joint, targets, least),
            }
            found |= {} if "auc" in found["joint"] else {"note": figures.TOO_FEW}
        return found

    def told(self, own: dict[str, Any]) -> dict[str, Any]:
        least = self.job.min_count
        if len(self.targets) < least or "note" in own:
            return {"alone": {}, "joint": {}, "note": figures.TOO_FEW}
        has_rare = any(0 < rows < least for rows in own.get("events", {}).values())
        return {
            key: own[key] for key in ("alone", "joint", "events") if key in own and not (key == "events" and has_rare)
        }

    def estimated(self, protected: Array, epsilon: float) -> dict[str, Any]:
        """From the randomised labels alone, on which even the choice to tell nothing rests."""
        task, is_first = self.task, self.job.version == 1
        found = figures.basic(task, self.joint, protected, self.job.min_count)
        if not task.classes and not is_first:
            noise = privacy.laplace_variance(epsilon)
            error, variance = (found["rmse"] / task.scale) ** 2 - noise, float(protected.var()) - noise
            found = {"rmse": task.scale * error**0.5, "r2": 1 - error / variance} if min(error, variance) > 0 else {}
        worth = len(protected) / privacy.label_noise(task, epsilon)
        is_enough = is_first or (
            worth >= max(_FEWEST_FOR_AN_ESTIMATE, self.job.min_count) and found.keys() & {"auc", "rmse"}
        )
        entry = {"alone": {}, "joint": found, "estimated": True}
        return entry if is_enough and figures.in_range(found) else entry | {"joint": {}, "note": figures.TOO_FEW}
