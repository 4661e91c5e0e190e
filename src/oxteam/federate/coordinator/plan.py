"""All that the set-up decides. It is saved, so that neither a party nor the coordinator repeats it after a restart."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from oxteam import storage
from oxteam.federate.job import FORMAT_VERSION
from oxteam.federate.layout import ColumnBlock, Method
from oxteam.federate.net.wire import Arrays, Message, prefixed, under
from oxteam.federate.tasks import LabelTask


@dataclass(frozen=True)
class SharedParam:
    """A flat array of weights that several parties train together."""

    size: int
    consensus: bool
    shares: dict[str, float]  # by holder: its share of the rows that train it


@dataclass(frozen=True)
class Exchange:
    """A route for which passive parties send outputs to the label owner, and get residuals back."""

    part: str
    owner: str
    shape: list[int]  # of the linked rows' outputs
    passive_parties: list[str]


@dataclass(frozen=True)
class FederationPlan:
    blocks: list[ColumnBlock]
    tasks: list[LabelTask]
    method: Method
    params: dict[str, SharedParam]
    setup_messages: dict[str, list[Message]]  # by party: replayed when it reconnects
    fingerprints: dict[str, str]
    summary: dict[str, Any]  # for the result
    # The rest is for a split by features, in which several parties compute outputs for one row.
    exchanges: dict[str, Exchange] = field(default_factory=dict)  # by route
    slots: Arrays = field(default_factory=dict)  # by "route/passive party": its rows' indices among the linked rows
    linked: list[str] = field(default_factory=list)  # parties that exchange values for rows in training
    label_owners: list[str] = field(default_factory=list)  # those of them that own labels
    # By "block/task", if every training row has that block: the share of those rows that each holder computes.
    served: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        # These keys are the file's format, and some differ from the fields' names.
        stored = {
            "blocks": list(map(asdict, self.blocks)),
            "tasks": list(map(asdict, self.tasks)),
            "method": asdict(self.method),
            "pieces": {name: asdict(param) for name, param in self.params.items()},
            "briefings": {name: [[one.kind, one.fields] for one in sent] for name, sent in self.setup_messages.items()},
            "fingerprints": self.fingerprints,
            "shown": self.summary,
            "channels": {
                route: {"part": one.part, "owner": one.owner, "shape": one.shape, "helpers": one.passive_parties}
                for route, one in self.exchanges.items()
            },
            "linked": self.linked,
            "judges": self.label_owners,
            "served": self.served,
        }
        arrays = prefixed("slots/", self.slots)
        for name, messages in self.setup_messages.items():
            for message in messages:
                arrays |= prefixed(f"briefings/{name}/{message.kind}/", message.arrays)
        storage.write_tensors(path, arrays, {"version": FORMAT_VERSION, "plan": stored}, "numpy", private=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays, header = storage.read_tensors(path, FORMAT_VERSION, "numpy")
        stored = header["plan"]
        return cls(
            blocks=[ColumnBlock(**one) for one in stored["blocks"]],
            tasks=[LabelTask.parse(one) for one in stored["tasks"]],
            method=Method(**stored["method"]),
            params={name: SharedParam(**one) for name, one in stored["pieces"].items()},
            setup_messages={
                name: [Message(kind, fields, under(f"briefings/{name}/{kind}/", arrays)) for kind, fields in sent]
                for name, sent in stored["briefings"].items()
            },
            fingerprints=stored["fingerprints"],
            summary=stored["shown"],
            exchanges={
                route: Exchange(one["part"], one["owner"], one["shape"], one["helpers"])
                for route, one in stored["channels"].items()
            },
            slots=under("slots/", arrays),
            linked=stored["linked"],
            label_owners=stored["judges"],
            served=stored["served"],
        )
