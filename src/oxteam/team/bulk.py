"""A TLS socket that moves large messages with few system calls and wake-ups.

Python's takes one 16 KB record a call, and the event loop wakes for each packet. On a worker that is busy computing,
that costs about as much as the encryption.
"""

import socket
import ssl
import sys
from typing import Any

_LARGE = 128 << 10  # more than Tornado reads on speculation, so a buffer of this size is one that a message will fill
_WAKE_FOR = 512 << 10


class BulkSocket(ssl.SSLSocket):
    """For event loops: it must not block."""

    _wakes_for = 1

    if sys.platform == "linux":

        def send(self, data: Any, flags: int = 0) -> int:
            if len(data) < _LARGE:
                return super().send(data, flags)
            view, done = memoryview(data), 0
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)  # records join into whole segments
            try:
                while done < len(view):
                    done += self.write(view[done:])
            except ssl.SSLWantWriteError:
                if not done:
                    raise
            finally:
                self.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
            return done

        def recv_into(self, buffer: Any, nbytes: int | None = None, flags: int = 0) -> int:
            wanted, done = nbytes or len(buffer), 0
            if wanted <= _LARGE:
                self._wake_for(1)
                return super().recv_into(buffer, nbytes, flags)
            view = memoryview(buffer)
            try:
                while done < wanted and (more := super().recv_into(view[done:], wanted - done)):
                    done += more
            except ssl.SSLWantReadError:
                self._wake_for(max(1, min(wanted - done - _LARGE, _WAKE_FOR)))
                if not done:
                    raise
            return done

        def _wake_for(self, size: int) -> None:
            if size != self._wakes_for:
                self.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
                self._wakes_for = size
