"""A run's figures as TensorBoard's event files."""

import time
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from oxteam import storage
from oxteam.train.checkpoint.run_folder import EVENTS

_FLUSH_SECONDS = 10


class EventLog:
    """It writes in the caller's thread: tensorboardX's own writer would wait for ever on a full disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder.resolve() / EVENTS.format(time.time_ns())
        with storage.writing(self._path):
            self._records = RecordWriter(str(self._path))
        self._flushed = time.monotonic()
        self._write(file_version="brain.Event:2")
        # TensorBoard then drops what an earlier attempt logged after its last checkpoint.
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, figures: Mapping[str, Any]) -> None:
        numbers = {tag: value for tag, value in figures.items() if isinstance(value, Real)}
        values = [Summary.Value(tag=tag, simple_value=float(value)) for tag, value in numbers.items()]
        self._write(step=step, summary=Summary(value=values))
        if time.monotonic() > self._flushed + _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        with storage.writing(self._path):
            self._records.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        with storage.writing(self._path):
            self._records.close()

    def _write(self, **content: Any) -> None:
        with storage.writing(self._path):
            self._records.write(Event(wall_time=time.time(), **content).SerializeToString())
