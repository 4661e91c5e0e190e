"""The state machine of jobs, from submission to their end. It saves each change at once."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any

from oxteam.errors import UserError
from oxteam.team.jobs.placement import Usage
from oxteam.team.jobs.records import (
    JobPart,
    JobRecord,
    JobSpec,
    JobState,
    LaunchMode,
    ListingHashes,
    ResourceRequest,
    Resources,
)
from oxteam.team.jobs.store import JobStore
from oxteam.team.jobs.working_dir import UNSENT

MOST_UNFINISHED = 10_000
_LAST_ENDED_KEPT = 20
_TRAINING_RETRIES = 2  # since its last checkpoint


class JobLifecycle:
    """Changes are made to a copy of the job, so that a change that cannot be saved is never seen."""

    def __init__(self, store: JobStore) -> None:
        self.store = store
        self.unfinished = {job.id: job for job in store.unfinished()}
        latest_first = sorted(store.finished(), key=lambda job: -(job.ended or 0))
        self.last_ended = deque(latest_first[:_LAST_ENDED_KEPT], _LAST_ENDED_KEPT)
        self.inputs = lru_cache(maxsize=256)(self._inputs)

    def job(self, number: int) -> JobRecord:
        return self.unfinished.get(number) or self.store.job(number)

    def find(self, number: int) -> JobRecord | None:
        """For ids that a machine remembers, perhaps from a queue that has since been moved away."""
        return self.job(number) if number < self.store.next_id() else None

    def waiting(self) -> list[tuple[int, ResourceRequest]]:
        queued = (job for job in self.unfinished.values() if job.state is JobState.queued and not self.awaited_by(job))
        return [(job.id, job.spec.request) for job in sorted(queued, key=lambda job: (-job.spec.priority, job.id))]

    def awaited_by(self, job: JobRecord) -> list[int]:
        return [earlier for earlier in job.spec.after if earlier in self.unfinished]

    def _inputs(self, after: tuple[int, ...]) -> list[dict[int, list[ListingHashes]]]:
        """What these finished jobs wrote, and what those before them did: by generation, the earliest first."""
        generations: list[dict[int, list[ListingHashes]]] = []
        while after:
            jobs = [self.job(number) for number in after]
            generations.append({job.id: [part.written or [] for part in job.parts] for job in jobs})
            after = tuple(sorted({earlier for job in jobs for earlier in job.spec.after}))
        return generations[::-1]

    def needed_files(self) -> list[ListingHashes]:
        """By the jobs that have not ended."""
        jobs = self.unfinished.values()
        finished = tuple(sorted({earlier for job in jobs for earlier in job.spec.after} - self.unfinished.keys()))
        written = (each for generation in self._inputs(finished) for parts in generation.values() for each in parts)
        return [*(job.spec.files for job in jobs), *filter(None, written)]

    def needing_ports(self) -> list[int]:
        """The jobs whose ranks dial each other themselves."""
        ranked = (job for job in self.unfinished.values() if job.spec.launch is LaunchMode.ranks)
        return [job.id for job in ranked if job.spec.request.nodes > 1]

    def running(self) -> list[JobRecord]:
        running = (job for job in self.unfinished.values() if job.state is JobState.running)
        return sorted(running, key=lambda job: job.started or 0)

    def uses(self) -> list[Usage]:
        return [
            Usage(part.machine, part.resources, (job.started or 0) + (job.spec.request.seconds or math.inf))
            for job in self.running()
            for part in job.parts
        ]

    def submit(self, spec: JobSpec, array: Sequence[int] = ()) -> list[JobRecord]:
        """One job, or one for each index of the `array`, with consecutive ids."""
        spec = replace(spec, retries=max(spec.retries, _TRAINING_RETRIES * spec.is_training))
        specs = [replace(spec, array_index=index) for index in array] or [spec]
        if len(self.unfinished) + len(specs) > MOST_UNFINISHED:
            raise UserError(
                f"The queue holds {len(self.unfinished):,} jobs, and its limit is {MOST_UNFINISHED:,}. "
                "Wait, or cancel some."
            )
        for earlier in map(self.job, spec.after):
            if earlier.state in (JobState.failed, JobState.cancelled):
                raise UserError(f"Job {earlier.id} did not end well ({earlier.state}), so nothing can run after it.")
        jobs = [JobRecord(number, each, time.time()) for number, each in enumerate(specs, self.store.next_id())]
        self._save(*jobs)
        return jobs

    def start(self, number: int, shares: Mapping[str, Resources], agents: Mapping[str, str]) -> None:
        job = self.unfinished[number]
        attempt, everywhere = job.attempt + 1, job.spec.launch is LaunchMode.ranks
        parts = [JobPart(name, agents[name], shares[name], everywhere or not at) for at, name in enumerate(shares)]
        if job.attempt:
            plan = "going on from its last checkpoint" if job.checkpoint else "trying again"
            self.store.add_output(job.id, attempt, -1, 0, f"oxteam: {job.reason}; {plan}.\n".encode())
        self._save(replace(job, state=JobState.running, attempt=attempt, parts=parts, reason="", started=time.time()))

    def cancel(self, number: int, by: str) -> None:
        job = deepcopy(self.job(number))
        if job.id not in self.unfinished and job.state is not JobState.cancelled:
            raise UserError(f"Job {number} has already ended ({job.state}).")
        if job.id in self.unfinished:
            job.next_state, job.reason, job.cancelled_by = JobState.cancelled, f"cancelled by {by}", by
            self._advance(job)

    def assignments(self, machine: str, agent: str) -> dict[str, dict[str, Any]]:
        """All that the agent should be running now. It ends anything else."""
        return {
            f"{job.id}.{job.attempt}": {
                "job": job.id,
                "attempt": job.attempt,
                "node": node,
                "spec": asdict(job.spec),
                "inputs": self.inputs(tuple(job.spec.after)),
                "checkpoint": job.checkpoint,
                "resources": asdict(part.resources),
                "rendezvous": job.parts[0].rendezvous if all(each.rendezvous for each in job.parts) else None,
                "stop": job.next_state is not None,
                "cancelled": job.next_state is JobState.cancelled,
            }
            for job in self.running()
            for node, part in enumerate(job.parts)
            if (part.machine, part.agent) == (machine, agent) and part.runs and part.written is None
        }

    def record_report(self, report: Mapping[str, Any]) -> None:
        """An agent's report on its part. A repeated one, or one on an attempt that was given up, changes nothing."""
        job = deepcopy(self.unfinished.get(report["job"]))
        if job is None or job.state is not JobState.running or job.attempt != report["attempt"]:
            return
        part = job.parts[report["node"]]
        part.rendezvous, part.written = report.get("rendezvous", part.rendezvous), report.get("written", part.written)
        if part.exit_code is None and "exit_code" in report:
            part.exit_code = report["exit_code"]
        if "declined" in report and job.next_state is None:  # it never ran, so this uses up none of its retries
            job.next_state, job.reason = JobState.queued, report["declined"]
            job.spec = replace(job.spec, retries=job.spec.retries + 1)
        problem = report.get("problem")
        if part.exit_code and job.next_state is None:
            problem = problem or f"it was stopped on {part.machine}"
        if problem and problem not in job.reason and job.next_state in (None, JobState.failed):
            job.reason = f"{job.reason}; then {problem}" if job.next_state else problem
            job.next_state, job.exit_code = JobState.failed, job.exit_code or part.exit_code
        elif problem and job.next_state is JobState.cancelled and "written" in report:
            job.reason += f"; {problem}"
        self._advance(job)

    def has_files_of(self, report: Mapping[str, Any]) -> bool:
        job = self.find(report["job"])
        parts = job.parts if job and job.attempt == report["attempt"] else []
        return bool(parts) and parts[report["node"]].written == report.get("written")

    def record_checkpoint(self, report: Mapping[str, Any]) -> bool:
        """Whether it counts, as its attempt has not been given up."""
        job = self.unfinished.get(report["job"])
        if job is None or job.state is not JobState.running or job.attempt != report["attempt"]:
            return False
        retries = max(job.spec.retries, job.attempt - 1 + _TRAINING_RETRIES)
        self._save(replace(job, checkpoint=report["files"], spec=replace(job.spec, retries=retries)))
        return True

    def lose(self, machine: str, except_agent: str | None = None) -> None:
        """Give up what ran on `machine`, other than what `except_agent` runs."""
        for job in deepcopy(self.running()):
            for part in job.parts:
                if part.machine == machine and part.agent != except_agent and part.runs and part.written is None:
                    part.written = job.checkpoint or []
                    # Other ranks may have failed first because this one was gone; the loss is then the real cause.
                    if job.next_state is None or (job.next_state is JobState.failed and part.exit_code is None):
                        again = job.attempt <= job.spec.retries and part.exit_code is None
                        job.next_state = JobState.queued if again else JobState.failed
                        hint = "" if again or job.spec.retries else "; --retries would run such a job again"
                        if part.exit_code is not None:
                            hint = f" before it had sent its files. Its cache keeps them, in {UNSENT}/job-{job.id}-*"
                        job.reason = f"{machine} was lost{hint}"
                    self._advance(job)

    def _advance(self, job: JobRecord) -> None:
        if all(part.written is not None for part in job.parts if part.runs):
            job.state, job.next_state = job.next_state or JobState.done, None
            if job.state is JobState.queued:
                job.parts, job.exit_code = [], None
            else:
                job.ended, job.exit_code = time.time(), 0 if job.state is JobState.done else job.exit_code
        self._save(job, *(self._cancelled_with(job) if job.state in (JobState.failed, JobState.cancelled) else ()))

    def _cancelled_with(self, job: JobRecord) -> list[JobRecord]:
        """All that were to run after it. A job's id is higher than those of the jobs that it awaits."""
        doomed = {job.id: job}
        reason = (
            f"job {job.id}, which had to come first, {'failed' if job.state is JobState.failed else 'was cancelled'}"
        )
        for number, later in sorted(self.unfinished.items()):
            if not doomed.keys().isdisjoint(later.spec.after):
                doomed[number] = replace(later, state=JobState.cancelled, reason=reason, ended=time.time())
        return [*doomed.values()][1:]

    def _save(self, *jobs: JobRecord) -> None:
        self.store.save(*jobs)
        for job in jobs:
            if job.state in (JobState.queued, JobState.running):
                self.unfinished[job.id] = job
            else:
                del self.unfinished[job.id]
                self.last_ended.appendleft(job)
