"""All that the set-up decides. It is saved, so that neither a party nor the coordinator repeats it after a restart."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from oxteam import storage
from oxteam.federate.job import FORMAT_VERSION
from oxteam.federate.layout import Block, Method
from oxteam.federate.net.wire import Arrays, Message, prefixed, under
from oxteam.federate.tasks import Task


@dataclass(frozen=True)
class Piece:
    """Parameters that several parties share."""

    size: int
    consensus: bool
    shares: dict[str, float]  # by holder: its share of the rows that train them


@dataclass(frozen=True)
class Channel:
    """A route whose rows are spread over parties."""

    part: str
    owner: str
    shape: list[int]  # of the helped rows' outputs
    helpers: list[str]


@dataclass(frozen=True)
class Plan:
    blocks: list[Block]
    tasks: list[Task]
    method: Method
    pieces: dict[str, Piece]
    briefings: dict[str, list[Message]]  # what a party is told when it comes back
    fingerprints: dict[str, str]
    shown: dict[str, Any]  # for the result
    # Where rows are spread over parties.
    channels: dict[str, Channel] = field(default_factory=dict)  # by route
    slots: Arrays = field(default_factory=dict)  # by "route/helper": where its rows are among the helped ones
    linked: list[str] = field(default_factory=list)  # parties that exchange values for rows in training
    judges: list[str] = field(default_factory=list)  # those of them that own labels
    served: dict[str, Any] = field(default_factory=dict)  # by "block/task" that no row lacks: each holder's share

    def save(self, path: Path) -> None:
        plain = {name: value for name, value in vars(self).items() if name != "slots"}
        plain |= {name: list(map(asdict, plain[name])) for name in ("blocks", "tasks")}
        plain |= {name: {key: asdict(one) for key, one in plain[name].items()} for name in ("pieces", "channels")}
        plain["method"] = asdict(self.method)
        plain["briefings"] = {name: [[one.kind, one.fields] for one in told] for name, told in self.briefings.items()}
        arrays = prefixed("slots/", self.slots)
        for name, told in self.briefings.items():
            for message in told:
                arrays |= prefixed(f"briefings/{name}/{message.kind}/", message.arrays)
        storage.write_tensors(path, arrays, {"version": FORMAT_VERSION, "plan": plain}, "numpy", private=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays, header = storage.read_tensors(path, FORMAT_VERSION, "numpy")
        plain = header["plan"]
        briefings = {
            name: [Message(kind, said, under(f"briefings/{name}/{kind}/", arrays)) for kind, said in told]
            for name, told in plain["briefings"].items()
        }
        typed = {
            "blocks": [Block(**one) for one in plain["blocks"]],
            "tasks": [Task.parse(one) for one in plain["tasks"]],
            "method": Method(**plain["method"]),
            "pieces": {name: Piece(**one) for name, one in plain["pieces"].items()},
            "channels": {name: Channel(**one) for name, one in plain["channels"].items()},
        }
        return cls(**plain | typed | {"briefings": briefings, "slots": under("slots/", arrays)})
