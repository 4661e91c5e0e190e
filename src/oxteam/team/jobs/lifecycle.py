"""The state machine of jobs, from submission to their end. It saves each change at once."""

import math
import time
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

from oxteam.errors import UserError
from oxteam.team.jobs.placement import Usage
from oxteam.team.jobs.records import JobPart, JobRecord, JobSpec, JobState, LaunchMode, ResourceRequest, Resources
from oxteam.team.jobs.store import JobStore

MOST_UNFINISHED = 10_000


class JobLifecycle:
    """Changes are made to a copy of the job, so that a change that cannot be saved is never seen."""

    def __init__(self, store: JobStore) -> None:
        self.store = store
        self.unfinished = {job.id: job for job in store.unfinished()}

    def job(self, number: int) -> JobRecord:
        return self.unfinished.get(number) or self.store.job(number)

    def waiting(self) -> list[tuple[int, ResourceRequest]]:
        queued = (job for job in self.unfinished.values() if job.state is JobState.queued)
        return [(job.id, job.spec.request) for job in sorted(queued, key=lambda job: (-job.spec.priority, job.id))]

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

    def submit(self, spec: JobSpec) -> JobRecord:
        if len(self.unfinished) >= MOST_UNFINISHED:
            raise UserError(f"The queue holds {MOST_UNFINISHED:,} jobs, which is its limit. Wait, or cancel some.")
        self._save(job := JobRecord(self.store.next_id(), spec, time.time()))
        return job

    def start(self, number: int, shares: Mapping[str, Resources], agents: Mapping[str, str]) -> None:
        job = self.unfinished[number]
        attempt, everywhere = job.attempt + 1, job.spec.launch is LaunchMode.ranks
        parts = [JobPart(name, agents[name], shares[name], everywhere or not at) for at, name in enumerate(shares)]
        if job.attempt:
            self.store.add_output(job.id, attempt, -1, 0, f"oxteam: {job.reason}; trying again.\n".encode())
        self._save(JobRecord(job.id, job.spec, job.submitted, JobState.running, attempt, parts, started=time.time()))

    def cancel(self, number: int) -> None:
        job = deepcopy(self.job(number))
        if job.id not in self.unfinished and job.state is not JobState.cancelled:
            raise UserError(f"Job {number} has already ended ({job.state}).")
        if job.id in self.unfinished:
            job.next_state, job.reason = JobState.cancelled, "cancelled"
            self._advance(job)

    def assignments(self, machine: str, agent: str) -> dict[str, dict[str, Any]]:
        """All that the agent should be running now. It ends anything else."""
        return {
            f"{job.id}.{job.attempt}": {
                "job": job.id,
                "attempt": job.attempt,
                "node": node,
                "spec": asdict(job.spec),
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

    def lose(self, machine: str, except_agent: str | None = None) -> None:
        """Give up what ran on `machine`, other than what `except_agent` runs."""
        for job in deepcopy(self.running()):
            for part in job.parts:
                if part.machine == machine and part.agent != except_agent and part.runs and part.written is None:
                    part.written = []
                    # Other ranks may have failed first because this one was gone; the loss is then the real cause.
                    if job.next_state is None or (job.next_state is JobState.failed and part.exit_code is None):
                        again = job.attempt <= job.spec.retries and part.exit_code is None
                        job.next_state = JobState.queued if again else JobState.failed
                        hint = "" if again or job.spec.retries else "; --retries would run such a job again"
                        job.reason = f"{machine} was lost{hint}"
                    self._advance(job)

    def _advance(self, job: JobRecord) -> None:
        if all(part.written is not None for part in job.parts if part.runs):
            job.state, job.next_state = job.next_state or JobState.done, None
            if job.state is JobState.queued:
                job.parts, job.exit_code = [], None
            else:
                job.ended, job.exit_code = time.time(), 0 if job.state is JobState.done else job.exit_code
        self._save(job)

    def _save(self, job: JobRecord) -> None:
        self.store.save(job)
        if job.state in (JobState.queued, JobState.running):
            self.unfinished[job.id] = job
        else:
            del self.unfinished[job.id]
