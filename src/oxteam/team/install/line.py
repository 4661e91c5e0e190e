"""The line to paste. It is the same in sh and PowerShell, so it holds nothing that either would expand."""

import sys

FOR_INSTALLER = b"I"  # the first byte of such a connection to the leader's port; the installer's hash follows
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def setup_line(host: str, port: int, digest: str, invite: str) -> str:
    """It runs what the leader sends only if that has the hash `digest`."""
    program = (
        f"import hashlib,socket;h='{digest}';c=socket.create_connection(('{host}',{port}),30);"
        f"c.send({FOR_INSTALLER!r}+h.encode());s=c.makefile('rb').read();"
        "exec(s) if hashlib.sha256(s).hexdigest()==h else exit('Wrong download. Ask the leader for a new line.')"
    )
    return f'uv run --no-project --python {PYTHON} python -I -c "{program}" {invite}'
