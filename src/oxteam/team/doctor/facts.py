"""Facts about the machine that this runs on."""

import json
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from oxteam import storage
from oxteam.team.auth import versions
from oxteam.team.system import resources

# In a child, as a bad driver can crash it. An old card is listed, and fails only on its first kernel.
_TRY_DEVICES = """
import json, torch
names = [f"cuda:{n}" for n in range(torch.cuda.device_count())] + ["mps"] * torch.backends.mps.is_available()
found = {}
for name in ["cpu", *names]:
    try:
        ones = torch.ones(1, 1, 4, 4, device=name)
        assert torch.nn.functional.conv2d(ones @ ones, ones).item() == 64, "it gave a wrong result"
        found[name] = None
    except Exception as error:
        found[name] = str(error).strip().splitlines()[0]
print(json.dumps({"devices": found, "cuda": torch.version.cuda}))
"""


@dataclass(frozen=True)
class Facts:
    system: str
    versions: dict[str, str]
    cores: int
    memory: int
    free_memory: int
    cache: str
    free_disk: int
    cards: list[str]  # as NVIDIA's driver lists them
    devices: dict[str, str | None]  # as torch does, each with the error of a real operation
    cuda: str | None  # that torch was built for
    sleeps_after: float | None  # seconds


def examine() -> Facts:
    cache = storage.cache_folder()
    existing = next(folder for folder in (cache, *cache.absolute().parents) if folder.exists())
    tried = _try_devices()
    return Facts(
        platform.system(),
        versions.installed(),
        resources.cores(),
        psutil.virtual_memory().total,
        resources.free_memory(),
        str(cache),
        shutil.disk_usage(existing).free,
        _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines(),
        tried["devices"],
        tried["cuda"],
        sleeps_after(platform.system(), _output),
    )


def sleeps_after(system: str, output: Callable[..., str]) -> float | None:
    """Idle seconds on mains power, if it is set to sleep."""
    if system == "Darwin":
        found = re.search(r"^\s*sleep\s+(\d+)", output("pmset", "-g", "custom").rpartition("AC Power")[2], re.MULTILINE)
        return 60 * int(found[1]) or None if found else None
    if system == "Windows":  # its words are translated; the last two numbers are for mains and for battery
        numbers = re.findall(
            r"0x[0-9a-f]{8}", output("powercfg", "/query", "SCHEME_CURRENT", "SUB_SLEEP", "STANDBYIDLE")
        )
        return int(numbers[-2], 16) or None if len(numbers) >= 2 else None
    power = "gsettings", "get", "org.gnome.settings-daemon.plugins.power"
    if output(*power, "sleep-inactive-ac-type").strip("'") in ("suspend", "hibernate"):
        seconds = output(*power, "sleep-inactive-ac-timeout").rpartition(" ")[2]
        return int(seconds) or None if seconds.isdecimal() else None
    login = (
        "busctl",
        "get-property",
        "org.freedesktop.login1",
        "/org/freedesktop/login1",
        "org.freedesktop.login1.Manager",
    )
    found = re.fullmatch(
        r's "(suspend|hib|hyb|sleep|poweroff).*"\s+t (\d+)', output(*login, "IdleAction", "IdleActionUSec")
    )
    return int(found[2]) / 1e6 if found else None


def _try_devices() -> Any:
    done = subprocess.run([sys.executable, "-P", "-c", _TRY_DEVICES], capture_output=True, text=True, errors="replace")
    with suppress(ValueError, IndexError):
        return json.loads(done.stdout.splitlines()[-1])
    last_words = done.stderr.strip().rpartition("\n")[2] or f"{Path(sys.executable).name} ended with {done.returncode}"
    return {"devices": {"cpu": last_words}, "cuda": None}


def _output(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=10, check=True
        ).stdout.strip()
    return ""
