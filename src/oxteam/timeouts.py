"""How often processes show that they are alive, and how long others wait before they give one up.

Read `TIMEOUTS.name` where it is used, and not at import, so that a test can set it in its own process. Child processes
take theirs from the environment, as in `OXTEAM_TIMEOUTS="heartbeat=0.2,executor_silence=3"`.
"""

import os
from dataclasses import dataclass, fields

from oxteam.errors import UserError

VARIABLE = "OXTEAM_TIMEOUTS"


@dataclass(slots=True)
class Timeouts:
    """All in seconds. The machines of one team must agree on them."""

    # Connections within a team.
    connect: float = 8  # to open a TLS connection to a busy machine; a probe or a worker's registration gets twice this
    dial: float = 1.25  # for the first packets of a connection, one of which may be lost; a firewall is then assumed
    search: float = 2  # for a leader to answer a search on the subnet
    search_pause: float = 10  # after one that got no answer, as a leader may be off for days
    address_check: float = 1  # between a leader's looks at its own address
    long_poll: float = 2  # the leader answers this soon even without news, so after long_poll + connect it is lost
    bulk_call: float = 300  # replaces long_poll + connect for a call that carries files
    retry: float = 1  # between attempts to reach a lost leader
    enrolment: float = 5  # for one exchange with the enrolment server, whose port strangers can reach too

    # The leader's view of its members. Each must be several times long_poll.
    worker_silence: float = 15  # Dask then drops the worker; safe, as no work runs in a worker's own process
    machine_silence: float = 20  # its jobs are then queued again; over worker_silence, as a restart loses their work
    lease_silence: float = 60  # a driver then loses its workers; long, as its own code may hold the GIL
    declined_job: float = 30  # before a job is offered again to a machine that could not start it; doubles each time
    queue_tick: float = 1  # between the leader's checks of the last two, and between a driver's renewals of its lease

    # A driver and its executors.
    heartbeat: float = 1  # between an executor's signs of life
    executor_silence: float = 10  # it then counts as frozen or unplugged; many heartbeats, and under worker_silence
    executor_start: float = 300  # importing torch from a cold network disk takes minutes
    executor_unused: float = 60  # an executor that no driver has connected to then ends; well over connect
    link_probe: float = 0.2  # a test of a link's speed doubles in size until it takes this long; far under connect
    peer_silence: float = 15  # an executor then stops fetching from another; over executor_silence, so the driver knows
    rendezvous: float = 60  # for all workers to join a Gloo or NCCL group; over executor_silence, for the same reason
    stuck_step: float = 60  # the least time before a driver asks which workers of a late step are idle
    stuck_answer: float = 5  # after the last such answer, a worker that has given none counts as hung
    team_return: float = 120  # that a run which has lost every worker waits for one, as after its machine has slept
    late_start: float = 60  # that a run waits for its other workers, once one is ready; they can still join later
    unreachable_retry: float = 60  # between tries, in the background, of two machines that could not connect

    # Processes on one machine.
    job_stop: float = 5  # between asking a job to end and killing it
    training_overrun: float = 300  # past its job's time limit, for a training to score its model and write its report
    daemon_stop: float = 10  # the same for a machine's daemon; over job_stop, as it first ends its jobs
    file_in_use: float = 10  # on Windows, for another program to close a file that is to be replaced
    owner_check: float = 2  # between measurements of how much of the machine its owner uses

    # Browsers and federations.
    browser_ping: float = 30  # between pings, and for an answer; long, as one queues behind arrays on a phone's link
    party_connect: float = 10  # to open a TLS connection to a coordinator, which may be far away
    party_ping: float = 10  # between gRPC pings, which are answered even while both ends compute
    party_silence: float = 20  # for the answer to one, so a lost peer is noticed within party_ping + party_silence
    party_return: float = 30  # that the end of a federation waits for parties that a quorum let it do without

    @classmethod
    def parse(cls, text: str) -> "Timeouts":
        """The defaults, changed by `name=seconds` pairs with commas between them."""
        try:
            pairs = (pair.split("=") for pair in text.split(",") if pair)
            return cls(**{name.strip(): float(seconds) for name, seconds in pairs})
        except (TypeError, ValueError):
            names = ", ".join(field.name for field in fields(cls))
            raise UserError(f"{VARIABLE} must be like connect=8,retry=1, not {text!r}. Its names: {names}.") from None


TIMEOUTS = Timeouts.parse(os.environ.get(VARIABLE, ""))
