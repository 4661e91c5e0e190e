"""The user's own modules, as against installed packages: telling them apart, and importing them from the driver."""

import importlib.abc
import importlib.machinery
import importlib.util
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType


@dataclass(frozen=True)
class ModuleSource:
    origin: str
    is_package: bool
    code: bytes


def own_names() -> frozenset[str]:
    """Top-level modules that this process has imported, or could, from outside its installed packages."""
    folders = [folder or "." for folder in sys.path if not _is_installed(Path(folder).absolute())]
    names = {found.name for found in pkgutil.iter_modules(folders)}
    names |= {name for name in list(sys.modules) if "." not in name and _is_own(_spec(name))}
    return frozenset(names - sys.stdlib_module_names - {"oxteam", "__main__"})


def own_source(name: str) -> ModuleSource | None:
    spec = _spec(name)
    if spec is None or not _is_own(spec):
        return None
    origin, is_package = spec.origin, spec.submodule_search_locations is not None
    if origin is None:
        return ModuleSource("", is_package, b"")  # a folder with no __init__.py
    return ModuleSource(origin, is_package, Path(origin).read_bytes()) if origin.endswith(".py") else None


def install_line(module: str) -> str:
    """How to install what provides `module` here."""
    top = module.partition(".")[0]
    providers = sorted(set(metadata.packages_distributions().get(top, [])))
    pinned = (f"{name}=={metadata.version(name).partition('+')[0]}" for name in providers)
    return f"pip install {' '.join(pinned) or top}"


class DriverModuleFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports `names` from the driver, ahead of any older copies on this machine."""

    def __init__(self, names: frozenset[str], fetch: Callable[[str], ModuleSource | None]) -> None:
        self._names, self._fetch = names, fetch
        self._sources: dict[str, ModuleSource] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._names or (source := self._fetch(name)) is None:
            return None
        self._sources[name] = source
        spec = ModuleSpec(name, self, origin=source.origin, is_package=source.is_package)
        spec.has_location = bool(source.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self._sources[module.__name__]
        exec(compile(source.code, source.origin, "exec", dont_inherit=True), vars(module))

    def get_source(self, name: str) -> str:
        """For tracebacks."""
        return importlib.util.decode_source(self._sources[name].code)


def _spec(name: str) -> ModuleSpec | None:
    """Found without importing anything."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    package, _, leaf = name.rpartition(".")
    if not package:
        return importlib.machinery.PathFinder.find_spec(name)
    parent = _spec(package)
    return parent and importlib.machinery.PathFinder.find_spec(leaf, list(parent.submodule_search_locations or []))


def _is_own(spec: ModuleSpec | None) -> bool:
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location and spec.origin else list(spec.submodule_search_locations or [])
    return any(not _is_installed(Path(place).absolute()) for place in places)


@cache
def _is_installed(path: Path) -> bool:
    roots = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), *site.getsitepackages()]
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or any(map(path.is_relative_to, roots))
