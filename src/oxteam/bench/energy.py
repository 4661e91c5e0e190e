"""A device's power, from the counters that it keeps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

POWERCAP = Path("/sys/class/powercap")


@dataclass
class Meter:
    source: str
    read: Callable[[], list[float]]  # joules, by counter
    ranges: list[float]  # at which each starts again from 0
    _joules: float = 0.0
    _seconds: float = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        before, started = self.read(), perf_counter()
        yield
        self._seconds += perf_counter() - started
        self._joules += sum((now - then) % top for then, now, top in zip(before, self.read(), self.ranges, strict=True))

    def take_watts(self) -> float | None:
        """The mean while it ran, since this was last asked. A virtual machine's counters may never move."""
        joules, seconds, self._joules, self._seconds = self._joules, self._seconds, 0.0, 0.0
        return joules / seconds if joules else None


def no_meter() -> Meter:
    return Meter("", list, [])


def of_processors() -> Meter:
    """RAPL's count for each package and its memory. Since 2020, Linux lets only root read it unless told otherwise."""
    with suppress(OSError, ValueError):
        zones = sorted(POWERCAP.glob("intel-rapl:*"))  # AMD's too
        zones = [zone for zone in zones if (zone / "name").read_text().startswith(("package", "dram"))]

        def read(name: str = "energy_uj") -> list[float]:
            return [int((zone / name).read_text()) / 1e6 for zone in zones]

        if read():
            return Meter("RAPL", read, read("max_energy_range_uj"))
    return no_meter()


def of_nvidia_card(uuid: str) -> Meter:
    """By its id, as CUDA and NVML number cards differently. Cards before Volta keep no count."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        meter = Meter("NVML", lambda: [pynvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1e3], [2.0**64])
        meter.read()
        return meter
    return no_meter()
