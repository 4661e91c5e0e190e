"""A training run at the coordinator, which resumes from whatever its folder holds."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.federate.coordinator.boosting import BoostingLoop
from oxteam.federate.coordinator.evaluation import evaluate_final_model
from oxteam.federate.coordinator.matching import read_infos
from oxteam.federate.coordinator.module_setup import set_up_modules
from oxteam.federate.coordinator.plan import FederationPlan
from oxteam.federate.coordinator.rounds import RoundLoop
from oxteam.federate.coordinator.table_setup import TableSetup
from oxteam.federate.job import FORMAT_VERSION, FederationJob
from oxteam.federate.layout import BOOSTING
from oxteam.federate.net.server import Connection, FederationServer, PartyLeft
from oxteam.federate.net.wire import Message
from oxteam.timeouts import TIMEOUTS

PLAN, CHECKPOINT, RESULT, ROUND_LOG = "plan.safetensors", "checkpoint.safetensors", "result.json", "rounds.jsonl"
_SAVE_EVERY, _REPORT_EVERY = 2.0, 5.0  # seconds
_PATIENCE, _TOLERANCE = 7, 2e-6  # a convex run ends when its objective varies by under _TOLERANCE in _PATIENCE rounds


class TrainingRun:
    def __init__(self, server: FederationServer, job: FederationJob, out: Path) -> None:
        self._server, self._job, self._out = server, job, out
        self._progress: dict[str, Any] = {"rounds": 0, "seconds": 0.0, "objectives": [], "bytes": {}, "steps": {}}

    def run(self) -> dict[str, Any]:
        plan = self._plan = FederationPlan.load(self._out / PLAN) if (self._out / PLAN).exists() else self._set_up()
        checkpoint = self._out / CHECKPOINT
        shared, stored = storage.read_tensors(checkpoint, FORMAT_VERSION, "numpy") if checkpoint.exists() else ({}, {})
        self._progress |= stored
        loop = BoostingLoop if plan.method.algorithm == BOOSTING else RoundLoop
        self._rounds = loop(self._server, self._job, plan, shared)
        self._rounds.steps.update(self._progress["steps"])
        for name, moved in self._progress["bytes"].items():
            self._server.received[name] += moved["sent"]
            self._server.sent[name] += moved["received"]
        self._server.admit = self._admit
        if not (self._out / RESULT).exists():
            try:
                self._train()
            except UserError as error:
                raise UserError(f"{error} The last good model is kept; --resume goes on from it.") from error
            finally:
                self._save()
            storage.write_json(self._out / RESULT, self._evaluate_final_model())
        return self._deliver(storage.read_json(self._out / RESULT, FORMAT_VERSION))

    def _set_up(self) -> FederationPlan:
        while True:
            with suppress(PartyLeft):
                infos = read_infos(self._server, self._job.parties)
                if any(info.samples for info in infos.values()):
                    plan = set_up_modules(self._server, self._job, infos)
                else:
                    plan = TableSetup(self._server, self._job, infos).run()
                plan.save(self._out / PLAN)
                for name, connection in self._server.connections.items():
                    connection.send(plan.setup_messages[name][-1])  # "start", now that the plan is saved
                return plan

    def _admit(self, connection: Connection) -> bool:
        name = connection.name
        if connection.hello.fields.get("fingerprint") != self._plan.fingerprints[name]:
            reason = f"{name} came back with other data, other choices or another --run folder than it began with."
            self._server.say(f"{reason} It was turned away.")
            connection.close(f"{reason} Join again with the same.")
            return False
        for message in self._plan.setup_messages[name]:
            connection.send(message)
        return True

    def _converged(self) -> bool | None:
        recent = self._progress["objectives"]
        return len(recent) == _PATIENCE and max(recent) - min(recent) < _TOLERANCE if self._plan.method.convex else None

    def _train(self) -> None:
        progress, saved = self._progress, time.monotonic()
        began, last_report = saved - progress["seconds"], saved
        with storage.writing(self._out / ROUND_LOG), self._open_round_log() as round_log:
            while progress["rounds"] < self._plan.method.rounds and not self._converged():
                objective = self._rounds.run_round(progress["rounds"])
                now = time.monotonic()
                progress["rounds"], progress["seconds"] = progress["rounds"] + 1, now - began
                if objective is not None:
                    progress["objectives"] = [*progress["objectives"], objective][-_PATIENCE:]
                line = {"version": FORMAT_VERSION, "round": progress["rounds"], "time": round(now - began, 4)}
                moved = self._server.sent.total() + self._server.received.total()
                print(json.dumps(line | {"objective": objective, "bytes": moved}), file=round_log, flush=True)
                if now - saved > _SAVE_EVERY:
                    self._save()
                    saved = now
                if now - last_report > _REPORT_EVERY:
                    detail = "" if objective is None else f": objective {objective:.6f}"
                    self._server.say(f"Round {progress['rounds']}{detail}")
                    last_report = now
        self._rounds.drain()

    def _open_round_log(self) -> Any:
        """Rounds after the checkpoint will be repeated, so their lines are dropped."""
        path = self._out / ROUND_LOG
        stored = path.read_text().splitlines(keepends=True)[: self._progress["rounds"]] if path.exists() else []
        path.write_text("".join(stored))
        return path.open("a")

    def _save(self) -> None:
        server = self._server
        moved = {name: {"sent": server.received[name], "received": server.sent[name]} for name in self._job.parties}
        self._progress |= {"bytes": moved, "steps": dict(self._rounds.steps)}
        self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        header = {"version": FORMAT_VERSION} | self._progress
        storage.write_tensors(self._out / CHECKPOINT, self._rounds.values, header, "numpy", private=True)

    def _evaluate_final_model(self) -> dict[str, Any]:
        plan, server, deadline = self._plan, self._server, time.monotonic() + TIMEOUTS.party_return
        needed = {name for exchange in plan.exchanges.values() for name in (exchange.owner, *exchange.passive_parties)}
        while True:
            absent = [name for name in self._job.parties if name not in server.connections]
            if self._rounds.missing() or needed & set(absent):
                server.next(absent)
            elif absent and time.monotonic() < deadline:
                server.next(absent, deadline)
            else:
                with suppress(PartyLeft):
                    evaluation = evaluate_final_model(server, self._job, plan, self._rounds.values)
                    break
        return {
            "version": FORMAT_VERSION,
            **{key: plan.summary[key] for key in ("layout", "matches")},
            "warnings": plan.summary.get("warnings", []),
            "algorithm": plan.method.algorithm,
            **{key: self._progress[key] for key in ("rounds", "steps", "bytes")},
            "converged": self._converged(),
            "seconds": {"matching": plan.summary["matching_seconds"], "training": self._progress["seconds"]},
            **evaluation,
        }

    def _deliver(self, result: dict[str, Any]) -> dict[str, Any]:
        """A party's own model and figures are on its disk by now, so one that comes back needs only this."""
        message = Message("finish", {key: value for key, value in result.items() if key != "stand_ins"})
        done = self._progress.setdefault("delivered", [])
        while remaining := [name for name in self._job.parties if name not in [*done, *result["absent"]]]:
            if not remaining & self._server.connections.keys():
                self._server.next(remaining)
            done += self._server.gather(dict.fromkeys(remaining, message))
            self._write_checkpoint()
        return message.fields
