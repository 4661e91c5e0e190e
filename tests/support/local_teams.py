"""Local teams that share one daemon and its fork server, as each would otherwise spend seconds importing torch."""

import os
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import oxteam
from oxteam.team import local


class LocalTeams(ExitStack):
    """Closing any of its teams ends the workers of all, so leave that to this object."""

    def __init__(self):
        super().__init__()
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
        with mock.patch.dict(os.environ, PYTHONPATH=path):
            self._daemon = local.DaemonProcess(own_session=True)
        self.callback(self._daemon.stop)
        self._daemon.send(preload=["executor_imports"])

    def start(self, size):
        with mock.patch.object(local, "DaemonProcess", return_value=self._daemon):
            return self.enter_context(oxteam.Team.local(size, threads=1, device="cpu"))
