"""The program that the leader sends to a new machine: bootstrap.py, with this very oxteam as a wheel."""

import asyncio
import base64
import hashlib
import io
import re
import socket
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import oxteam
from oxteam.team.install import bootstrap
from oxteam.team.install.line import PYTHON
from oxteam.team.net import sockets
from oxteam.timeouts import TIMEOUTS

_MATCHED = ("torch", "torchvision", "timm", "dask", "distributed", "numpy", "cloudpickle")  # in their first two numbers
_WORKERS_EXTRAS = {"heic": "pillow-heif", "transformers": "transformers", "webgpu": "wgpu"}  # each with its package
_WHEEL = "Wheel-Version: 1.0\nGenerator: oxteam\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


class Installer:
    """The same files and versions give the same `digest`, so a line outlasts a restart of the leader."""

    def __init__(self) -> None:
        extras = [extra for extra, package in _WORKERS_EXTRAS.items() if any(metadata.distributions(name=package))]
        matched = [f"{name}=={'.'.join(re.findall('[0-9]+', metadata.version(name))[:2])}.*" for name in _MATCHED]
        name, wheel = own_wheel()
        arguments = PYTHON, name, base64.b64encode(wheel), [*matched, "pip"], extras  # pip is for --requirements
        self._program = Path(bootstrap.__file__).read_bytes() + f"\nmain{arguments!r}\n".encode()
        self.digest = hashlib.sha256(self._program).hexdigest()

    async def accept(self, connection: socket.socket) -> None:
        """It holds no secret, but goes only to one who knows its hash."""
        if await sockets.read_exactly(connection, len(self.digest)) != self.digest.encode():
            raise ConnectionRefusedError
        sockets.in_background(self._send(connection))

    async def _send(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            async with asyncio.timeout(TIMEOUTS.bulk_call):
                await asyncio.get_running_loop().sock_sendall(connection, self._program)


def own_wheel() -> tuple[str, bytes]:
    """Its file name and content. It is made from the installed files, as the clone and a build tool may be gone."""
    package, installed = Path(oxteam.__file__).parent, metadata.distribution("oxteam")
    stem = f"oxteam-{installed.version}"
    paths = sorted(path.relative_to(package) for path in package.rglob("*") if path.is_file())
    own = (path for path in paths if not any(part.startswith(("__pycache__", ".")) for part in path.parts))
    files = {f"oxteam/{path.as_posix()}": (package / path).read_bytes() for path in own}
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(name):
            files[f"{stem}.dist-info/{name}"] = text.encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL.encode()
    rows = [f"{name},sha256={_record_hash(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{stem}.dist-info/RECORD"] = "".join([*rows, f"{stem}.dist-info/RECORD,,\n"]).encode()
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # with no date of its own
    return f"{stem}-py3-none-any.whl", wheel.getvalue()


def _record_hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
