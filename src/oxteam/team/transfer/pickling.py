"""Pickling users' objects for a machine that may run another operating system."""

import io
from pathlib import Path
from typing import Any

import cloudpickle

_NATIVE_PATH = type(Path())  # which no other system can make


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is _NATIVE_PATH:
            return Path, (value.as_posix(),)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
