import asyncio

import pytest

from oxteam.team.net import dask_tls, rpc
from oxteam.team.net.dask_tls import TeamSecurity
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
        calling = asyncio.create_task(
            rpc.RpcClient(lambda: "tls://127.0.0.1:1", security, retrying=True).call("assignments")
        )
        (await dials.get()).set_exception(ConnectionResetError())
        for _ in range(turns_later):
            await asyncio.sleep(0)
        calling.cancel()
        await asyncio.wait([calling, asyncio.create_task(dials.get())], return_when=asyncio.FIRST_COMPLETED)
        assert calling.cancelled()

    asyncio.run(cancel_as_it_fails())
