import asyncio

import pytest

from oxteam.team.net import dask_tls, rpc
from oxteam.team.net.dask_tls import TeamSecurity
from oxteam.team.net.pending import PendingRequests
from oxteam.tls import Authority


@pytest.mark.parametrize("turns_later", range(4))
def test_a_retrying_call_that_is_cancelled_just_as_its_connection_fails_ends(monkeypatch, turns_later):
    """Else it goes on dialling for ever. No real socket can be made to fail at a given turn."""

    async def cancel_as_it_fails():
        dials = asyncio.Queue()

        def connect(address, **_):
            dials.put_nowait(dial := asyncio.Future())
            return dial

        monkeypatch.setattr(dask_tls, "connect", connect)
        security = TeamSecurity(Authority.create().new_identity())
        calling = asyncio.create_task(rpc.RpcClient("tls://127.0.0.1:1", security, retrying=True).call("assignments"))
        (await dials.get()).set_exception(ConnectionResetError())
        for _ in range(turns_later):
            await asyncio.sleep(0)
        calling.cancel()
        await asyncio.wait([calling, asyncio.create_task(dials.get())], return_when=asyncio.FIRST_COMPLETED)
        assert calling.cancelled()

    asyncio.run(cancel_as_it_fails())


def test_replies_find_their_requests_in_any_order_and_only_once():
    pending = PendingRequests()
    (first, answered), (second, refused), (third, abandoned) = (pending.add() for _ in range(3))
    pending.discard(third)
    pending.resolve(second, None, error := OSError())
    for ticket, value in [(first, "a"), (first, "again"), (third, "late")]:
        pending.resolve(ticket, value)
    assert answered.result(0) == "a" and refused.exception(0) is error and not abandoned.done()


def test_losing_the_peer_fails_pending_and_later_requests():
    pending = PendingRequests()
    _, before = pending.add()
    pending.close(ConnectionError)
    _, after = pending.add()
    assert isinstance(before.exception(0), ConnectionError) and isinstance(after.exception(0), ConnectionError)
