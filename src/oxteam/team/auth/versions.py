"""What must agree between a team's machines: code travels as pickles, which survive a patch release and no more."""

import platform
import re
from collections.abc import Mapping
from importlib import metadata

# How many leading numbers of each version must be the same.
_MUST_AGREE = {"python": 2, "oxteam": 2, "torch": 2, "timm": 2, "distributed": 2, "numpy": 1, "cloudpickle": 1}


def installed() -> dict[str, str]:
    return {name: platform.python_version() if name == "python" else metadata.version(name) for name in _MUST_AGREE}


def mismatch(machine: str, theirs: Mapping[str, str], leaders: Mapping[str, str]) -> str | None:
    """Why `machine` cannot work with the leader, and the fix; or None."""

    def release(versions: Mapping[str, str], name: str) -> str:
        return ".".join(re.findall(r"\d+", str(versions.get(name, "")))[: _MUST_AGREE[name]])

    differing = [name for name in _MUST_AGREE if release(theirs, name) != release(leaders, name)]
    if not differing:
        return None
    found = [f"{name} {theirs.get(name, 'missing')} where the leader has {leaders[name]}" for name in differing]
    if "python" in differing:
        fix = f"install oxteam under Python {release(leaders, 'python')}"
    elif "oxteam" in differing:  # it is installed from a clone, and not from a package index
        fix = f"update oxteam's folder to version {release(leaders, 'oxteam')}, and there run: pip install ."
    else:
        fix = "run: pip install " + " ".join(f'"{name}=={release(leaders, name)}.*"' for name in differing)
        fix += " torchvision" if "torch" in differing else ""  # named, so that pip picks the one that fits
    return f"{machine} has {'; '.join(found)}. On {machine}, {fix}"
