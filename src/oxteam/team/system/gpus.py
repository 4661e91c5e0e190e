"""Which of this machine's devices torch can compute on, and what to do about those on which it cannot."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from oxteam.errors import some
from oxteam.team.system import resources

_TORCH = "Install the build of torch that https://pytorch.org/get-started gives for it"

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
class DeviceTrial:
    cards: list[str]  # as NVIDIA's driver lists them
    devices: dict[str, str | None]  # as torch does, each with the error of a real operation
    cuda: str | None  # that torch was built for

    @property
    def usable_gpus(self) -> list[str]:
        return [device for device, error in self.devices.items() if device != "cpu" and not error]

    def problems(self) -> Iterator[tuple[str, str]]:
        """Each with its cure."""
        for device, error in self.devices.items():
            if error and device == "cpu":
                yield f"torch does not run: {error}", "Run: pip install --force-reinstall torch torchvision"
            elif error:
                cure = f"{_TORCH}; old cards need an older CUDA. Or join with --device cpu."
                yield f"torch lists {device} but cannot compute on it: {error}", cure
        if self.cards and not self.devices.get("cpu") and not any(name.startswith("cuda") for name in self.devices):
            why = f"built for CUDA {self.cuda}, does not see it" if self.cuda else "is built without CUDA"
            cure = "Update NVIDIA's driver, and check CUDA_VISIBLE_DEVICES. Or: " * bool(self.cuda) + f"{_TORCH}."
            yield f"It has a GPU ({some(self.cards)}), but its torch {why}.", cure

    def instead_of(self, device: str | None) -> str | None:
        """The device to offer when `device` was asked for, so that no worker takes a card that fails."""
        failed = {name for name, error in self.devices.items() if error}
        if device is None:
            return None if self.usable_gpus or not failed else "cpu"
        matching = [gpu for gpu in self.usable_gpus if device in (gpu, gpu.partition(":")[0])]
        return next(iter(matching), "cpu") if any(self.problems()) else device


def try_devices() -> DeviceTrial:
    cards = resources.output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()
    done = subprocess.run([sys.executable, "-P", "-c", _TRY_DEVICES], capture_output=True, text=True, errors="replace")
    with suppress(ValueError, IndexError):
        return DeviceTrial(cards, **json.loads(done.stdout.splitlines()[-1]))
    last_words = done.stderr.strip().rpartition("\n")[2] or f"{Path(sys.executable).name} ended with {done.returncode}"
    return DeviceTrial(cards, {"cpu": last_words}, None)


def try_gpus() -> DeviceTrial:
    """The same, but a machine with no sign of a GPU is spared the import of torch."""
    return try_devices() if resources.may_have_gpu() else DeviceTrial([], {}, None)
