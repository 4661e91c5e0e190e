"""What the check at the start of a run learns about the job. Every worker then follows it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

Site = tuple[str, int, int]  # where the user's code takes a mean: its function and line, and which of that line's
SAMPLES: Site = ("", 0, 0)


class Merge(Enum):
    """How the slices' changes to a buffer make up the whole batch's."""

    UNION = "each value is the same in every slice that changes it"
    SUM = "a count"
    MEAN = "a running average"
    APPEND = "a list that grows"


@dataclass(frozen=True)
class Findings:
    is_sum: bool = False  # the loss is a sum over the samples, and not a mean
    weighted_by: Site | None = None  # whose divisor is a slice's weight; by default, that of the first torch loss
    ignored: frozenset[Site] | None = None  # need not be in proportion to that; by default, all but torch losses
    returns_outputs: bool = False  # as the second of a pair, even where they are one number
    merges: Mapping[str, Merge] = field(default_factory=dict)  # by buffer, if not UNION
    written_parameters: frozenset[str] = frozenset()
    draws: bool = False  # the forward pass draws random numbers, and they can be drawn for each sample by itself
