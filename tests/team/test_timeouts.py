from dataclasses import replace

import pytest

from oxteam import UserError
from oxteam.timeouts import Timeouts


def test_the_defaults_keep_the_order_that_their_comments_give():
    t = Timeouts()
    assert 3 * t.heartbeat <= t.executor_silence < min(t.worker_silence, t.peer_silence, t.rendezvous)
    assert 3 * t.long_poll <= t.worker_silence < t.machine_silence < t.lease_silence
    assert t.connect < t.executor_unused and t.job_stop < t.daemon_stop


def test_only_the_named_ones_are_replaced():
    assert Timeouts.parse("heartbeat=0.2, retry=3") == replace(Timeouts(), heartbeat=0.2, retry=3)


@pytest.mark.parametrize("text", ["heartbeet=1", "heartbeat", "heartbeat=soon"])
def test_a_mistake_is_refused_with_the_names(text):
    with pytest.raises(UserError, match=f"not '{text}'. Its names: connect, "):
        Timeouts.parse(text)
