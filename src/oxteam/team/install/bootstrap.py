"""What a new machine runs: it installs the leader's build with uv, and joins.

The leader sends this file's text, followed by a call of `main`. Nothing of oxteam is there yet, so it imports none.
"""

import base64
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path


def main(python: str, wheel_name: str, wheel: bytes, requirements: list[str], extras: list[str]) -> None:
    uv = os.environ.get("UV", "uv")  # `uv run` says where it is
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, wheel_name)).write_bytes(base64.b64decode(wheel))
        install = [uv, "tool", "install", "--force", "--python", python, *(f"--with={each}" for each in requirements)]
        whole = f"{file}[{','.join(extras)}]" if extras else str(file)
        attempts = {
            (whole, "--torch-backend=auto"): "Installing the leader's oxteam, with the torch that suits this machine.",
            (whole,): "That failed. Trying PyPI's torch, which on Windows cannot use a GPU.",
        }
        attempts.setdefault((str(file),), f"That failed. Trying without the leader's extras: {', '.join(extras)}.")
        for arguments, notice in attempts.items():
            print(notice, file=sys.stderr, flush=True)
            if not subprocess.run([*install, *arguments]).returncode:
                break
        else:
            sys.exit("oxteam could not be installed; uv's reason is above. `uv self update` may help.")
    programs = os.fsdecode(subprocess.check_output([uv, "tool", "dir", "--bin", "--color=never"]).strip())
    join = [str(Path(programs, "oxteam")), "join", *sys.argv[1:]]
    if sys.platform != "win32":
        os.execv(join[0], join)
    with subprocess.Popen(join) as joined:
        while True:
            with suppress(KeyboardInterrupt):  # it gets Ctrl-C too, and takes a moment to stop its jobs
                sys.exit(joined.wait())
