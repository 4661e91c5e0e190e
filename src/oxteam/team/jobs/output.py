"""A job's output on one machine, in whole lines and within a bound."""

import os
import re
import threading
from typing import IO

from oxteam.errors import size_in_words

FIRST_BYTES = 8_000_000
LAST_BYTES = 200_000  # where the reason for a failure stands
_LONGEST_LINE = 65_536


class OutputCapture:
    """Writes the first FIRST_BYTES at once. Of the rest it keeps the last LAST_BYTES, which `close` writes."""

    def __init__(self, sink: IO[bytes]) -> None:
        self._sink, self._lock = sink, threading.Lock()
        self._bytes_left, self._dropped, self._tail = FIRST_BYTES, 0, b""
        self.last_lines: dict[bytes, bytes] = {}  # by prefix

    def copy(self, source: IO[bytes], prefix: bytes) -> None:
        """Until `source` ends. A progress bar's carriage return ends a line too."""
        rest = b""
        while chunk := os.read(source.fileno(), _LONGEST_LINE):
            rest += chunk
            whole = max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1)) + 1 or len(rest) * (len(rest) > _LONGEST_LINE)
            self._add(rest[:whole], prefix)
            rest = rest[whole:]
        self._add(rest + b"\n" if rest else b"", prefix)

    def close(self) -> None:
        with self._lock:
            if self._dropped:
                self._write(f"oxteam: {size_in_words(self._dropped)} of output were dropped. It ended:\n".encode())
            self._write(self._tail)

    def _add(self, lines: bytes, prefix: bytes) -> None:
        if lines.strip():
            self.last_lines[prefix] = lines[-300:].strip().splitlines()[-1] if lines[-300:].strip() else b""
        if prefix and lines:
            lines = prefix + re.sub(rb"(\r\n|\n|\r(?!\n))(?=.)", lambda end: end[0] + prefix, lines, flags=re.DOTALL)
        with self._lock:
            if self._bytes_left <= 0:
                self._dropped += max(0, len(self._tail) + len(lines) - LAST_BYTES)
                self._tail = (self._tail + lines)[-LAST_BYTES:]
                return
            self._bytes_left -= len(lines)
            if self._bytes_left <= 0:
                lines += f"\noxteam: past {size_in_words(FIRST_BYTES)}, only the end of the output is kept.\n".encode()
            self._write(lines)

    def _write(self, text: bytes) -> None:
        try:
            self._sink.write(text)
            self._sink.flush()
        except OSError:  # the agent is gone, and the job is being ended
            self._bytes_left = 0
