"""A job's `--requirements`, as a virtual environment that is built once on each machine."""

import hashlib
import json
import os
import shutil
import site
import sys
import sysconfig
import time
import venv
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from oxteam import storage
from oxteam.tables.encoding import detect_encoding

_KEPT_SECONDS = 30 * 86_400


def environment_for(requirements: str, hashes: Mapping[str, Sequence[str]], run: Callable[[list[str]], None]) -> Path:
    """Its folder of programs. It sees this machine's packages, so torch is not fetched again."""
    # pip reads the file itself. The text only names the environment and the local packages in it.
    content = Path(requirements).read_bytes()
    text = content.decode(detect_encoding(content) or "utf-8", errors="replace")
    local = [word.removeprefix("./").rstrip("/") for word in text.split() if word.startswith(".") or word in hashes]
    named = {name: pieces for name, pieces in hashes.items() if name.startswith(tuple(local)) or "." in local}
    key = hashlib.sha256(json.dumps([text, named, sys.version, sys.prefix], sort_keys=True).encode()).hexdigest()[:16]
    home = storage.private_folder(storage.cache_folder() / "environments-1")
    paths = sysconfig.get_paths("venv", {"base": str(home / key), "platbase": str(home / key)})
    with FileLock(home / f"{key}.lock"):
        if not (whole := home / key / "whole").exists():
            venv.create(home / key, clear=True, symlinks=os.name != "nt", with_pip=find_spec("pip") is None)
            inherited = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
            Path(paths["purelib"], "machine.pth").write_text(f"import site; [*map(site.addsitedir, {inherited!a})]\n")
            pip = [str(Path(paths["scripts"], "python")), "-m", "pip", "install", "--disable-pip-version-check"]
            run([*pip, "--no-input", "-r", requirements])
        whole.touch()
    for mark in home.glob("*/whole"):
        with suppress(OSError):
            if mark.stat().st_mtime < time.time() - _KEPT_SECONDS:
                mark.unlink()
                shutil.rmtree(mark.parent)
    return Path(paths["scripts"])
