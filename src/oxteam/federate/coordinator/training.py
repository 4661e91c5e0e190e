"""A whole training run at the coordinator, from wherever its folder says that it had got to."""

import json
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.federate.coordinator.evaluation import conclude
from oxteam.federate.coordinator.global_params import Commons
from oxteam.federate.coordinator.matching import read_offers
from oxteam.federate.coordinator.module_setup import set_up_modules
from oxteam.federate.coordinator.plan import Plan
from oxteam.federate.coordinator.rounds import Rounds
from oxteam.federate.coordinator.table_setup import Setup
from oxteam.federate.job import FORMAT_VERSION, Job
from oxteam.federate.net.server import Hub, Link, Lost
from oxteam.federate.net.wire import Message

PLAN, CHECKPOINT, RESULT, JOURNAL = "plan.safetensors", "checkpoint.safetensors", "result.json", "rounds.jsonl"
_SAVE_EVERY, _TELL_EVERY = 2.0, 5.0  # seconds
_GRACE = 30.0  # seconds that the end waits for parties that a quorum let it do without
_CALM_ROUNDS, _CALM = 7, 2e-6  # a convex run ends when its objective has stayed within this for so many rounds


class Training:
    def __init__(self, hub: Hub, job: Job, out: Path) -> None:
        self._hub, self._job, self._out = hub, job, out
        self._progress: dict[str, Any] = {"rounds": 0, "seconds": 0.0, "objectives": [], "bytes": {}, "steps": {}}

    def run(self) -> dict[str, Any]:
        plan = self._plan = Plan.load(self._out / PLAN) if (self._out / PLAN).exists() else self._set_up()
        checkpoint = self._out / CHECKPOINT
        shared, kept = storage.read_tensors(checkpoint, FORMAT_VERSION, "numpy") if checkpoint.exists() else ({}, {})
        self._progress |= kept
        self._commons = Commons(plan.pieces, shared)
        self._rounds = Rounds(self._hub, self._job, plan, self._commons)
        self._rounds.steps.update(self._progress["steps"])
        for name, moved in self._progress["bytes"].items():
            self._hub.received[name] += moved["sent"]
            self._hub.sent[name] += moved["received"]
        self._hub.admit = self._admit
        if not (self._out / RESULT).exists():
            try:
                self._train()
            except UserError as error:
                raise UserError(f"{error} The last good model is kept; --resume goes on from it.") from error
            finally:
                self._save()
            storage.write_json(self._out / RESULT, self._conclude())
        return self._deliver(storage.read_json(self._out / RESULT, FORMAT_VERSION))

    def _set_up(self) -> Plan:
        while True:
            with suppress(Lost):
                offers = read_offers(self._hub, self._job.parties)
                if any(offer.samples for offer in offers.values()):
                    plan = set_up_modules(self._hub, self._job, offers)
                else:
                    plan = Setup(self._hub, self._job, offers).run()
                plan.save(self._out / PLAN)
                for name, link in self._hub.links.items():
                    link.tell(plan.briefings[name][-1])  # the start, which only a saved plan may have
                return plan

    def _admit(self, link: Link) -> bool:
        if link.hello.fields.get("fingerprint") != self._plan.fingerprints[link.name]:
            reason = f"{link.name} came back with other data, other choices or another --run folder than it began with."
            self._hub.say(f"{reason} It was turned away.")
            link.close(f"{reason} Join again with the same.")
            return False
        for message in self._plan.briefings[link.name]:
            link.tell(message)
        return True

    def _converged(self) -> bool | None:
        recent = self._progress["objectives"]
        return len(recent) == _CALM_ROUNDS and max(recent) - min(recent) < _CALM if self._plan.method.convex else None

    def _train(self) -> None:
        progress, saved = self._progress, time.monotonic()
        began, told = saved - progress["seconds"], saved
        with storage.writing(self._out / JOURNAL), self._open_journal() as journal:
            while progress["rounds"] < self._plan.method.rounds and not self._converged():
                objective = self._rounds.play(progress["rounds"])
                now = time.monotonic()
                progress["rounds"], progress["seconds"] = progress["rounds"] + 1, now - began
                if objective is not None:
                    progress["objectives"] = [*progress["objectives"], objective][-_CALM_ROUNDS:]
                line = {"version": FORMAT_VERSION, "round": progress["rounds"], "time": round(now - began, 4)}
                moved = self._hub.sent.total() + self._hub.received.total()
                print(json.dumps(line | {"objective": objective, "bytes": moved}), file=journal, flush=True)
                if now - saved > _SAVE_EVERY:
                    self._save()
                    saved = now
                if now - told > _TELL_EVERY:
                    self._hub.say(
                        f"Round {progress['rounds']}" + ("" if objective is None else f": objective {objective:.6f}")
                    )
                    told = now
        self._rounds.drain()

    def _open_journal(self) -> Any:
        """Rounds after the checkpoint are played again, so their lines go."""
        path = self._out / JOURNAL
        kept = path.read_text().splitlines(keepends=True)[: self._progress["rounds"]] if path.exists() else []
        path.write_text("".join(kept))
        return path.open("a")

    def _save(self) -> None:
        hub = self._hub
        moved = {name: {"sent": hub.received[name], "received": hub.sent[name]} for name in self._job.parties}
        self._progress |= {"bytes": moved, "steps": dict(Counter(self._rounds.steps))}
        self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        header = {"version": FORMAT_VERSION} | self._progress
        storage.write_tensors(self._out / CHECKPOINT, self._commons.values, header, "numpy", private=True)

    def _conclude(self) -> dict[str, Any]:
        plan, hub, deadline = self._plan, self._hub, time.monotonic() + _GRACE
        needed = {name for channel in plan.channels.values() for name in (channel.owner, *channel.helpers)}
        while True:
            absent = [name for name in self._job.parties if name not in hub.links]
            if self._rounds.missing() or needed & set(absent):
                hub.next(absent)
            elif absent and time.monotonic() < deadline:
                hub.next(absent, deadline)
            else:
                with suppress(Lost):
                    verdict = conclude(hub, plan, self._commons.values)
                    break
        return {
            "version": FORMAT_VERSION,
            **{key: plan.shown[key] for key in ("layout", "matches")},
            "algorithm": plan.method.algorithm,
            **{key: self._progress[key] for key in ("rounds", "steps", "bytes")},
            "converged": self._converged(),
            "seconds": {"matching": plan.shown["matching_seconds"], "training": self._progress["seconds"]},
            **verdict,
        }

    def _deliver(self, result: dict[str, Any]) -> dict[str, Any]:
        """A party's own model and figures are on its disk by now, so one that comes back needs only this."""
        told = Message("finish", {key: value for key, value in result.items() if key != "stand_ins"})
        done = self._progress.setdefault("delivered", [])
        while owed := [name for name in self._job.parties if name not in [*done, *result["absent"]]]:
            if not owed & self._hub.links.keys():
                self._hub.next(owed)
            done += self._hub.gather(dict.fromkeys(owed, told))
            self._write_checkpoint()
        return told.fields
