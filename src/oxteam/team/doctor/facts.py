"""Facts about the machine that this runs on."""

import platform
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from oxteam import storage
from oxteam.team.auth import versions
from oxteam.team.system import gpus, resources


@dataclass(frozen=True)
class Facts:
    system: str
    versions: dict[str, str]
    cores: int
    memory: int
    free_memory: int
    cache: str
    free_disk: int
    trial: gpus.DeviceTrial
    sleeps_after: float | None  # seconds


def examine() -> Facts:
    cache = storage.cache_folder()
    existing = next(folder for folder in (cache, *cache.absolute().parents) if folder.exists())
    return Facts(
        platform.system(),
        versions.installed(),
        resources.cores(),
        psutil.virtual_memory().total,
        resources.free_memory(),
        str(cache),
        shutil.disk_usage(existing).free,
        gpus.try_devices(),
        sleeps_after(platform.system(), resources.output_of),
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
