"""A run's plan.json: what was decided by the clock, so that a resume or another team can do the same."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from oxteam import storage

PLAN = "plan.json"
PLAN_VERSION = 1


@dataclass
class Plan:
    """The rest, such as the model and the blocks to tune, is in the run's recipe."""

    head_images: int  # the training images on whose frozen features the head was fitted
    head_penalty: float | None
    patches: float  # the share of each image's patches that a training step sees
    images_per_second: float  # the team's forward passes
    ends: list[tuple[int, int]] = field(default_factory=list)  # after this step, the run was set to end at that one
    text: str = ""
    is_repeat: bool = False

    @property
    def last_step(self) -> int:
        return self.ends[-1][1] if self.ends else 0

    def write(self, run: Path) -> None:
        storage.write_json(run / PLAN, {"version": PLAN_VERSION, **asdict(self)})

    @classmethod
    def read(cls, run: Path) -> Self:
        saved = storage.read_json(run / PLAN, PLAN_VERSION)
        try:
            saved["ends"] = [(int(step), int(end)) for step, end in saved["ends"]]
            return cls(**{key: value for key, value in saved.items() if key != "version"})
        except (KeyError, TypeError, ValueError) as error:
            raise storage.damaged(run / PLAN, error) from error
