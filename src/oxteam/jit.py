"""Compiles LLVM IR for this processor and loads it, with a cache on disk. It needs no compiler on the machine."""

import hashlib
import os
import threading
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from oxteam import storage

_CACHE_BYTES = 200_000_000
_CHECKSUM_BYTES = 32
_lock = threading.Lock()


class Function:
    """Its code stays at `address` for as long as this object lives."""

    def __init__(self, code: bytes, name: str) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(name)


def load(name: str, key: object, write: Callable[[], str]) -> Function:
    """The function `name` in the IR that `write` returns. The repr of `key` must determine that IR."""
    digest = hashlib.sha256(repr((key, processor(), llvmlite.__version__)).encode()).hexdigest()
    file = storage.cache_folder() / "kernels-1" / digest
    with _lock:
        if (code := _stored(file)) is None:
            _store(file, code := _machine_code(write()))
        return Function(code, name)


def digest_of(sources: Iterable[Path]) -> str:
    """For a key, so that code is compiled afresh when its generator changes."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted([*sources, Path(__file__)]))).hexdigest()


@cache
def processor() -> tuple[str, str]:
    """Its name and its features, as LLVM spells them."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ""
    with suppress(RuntimeError):  # LLVM cannot tell on every system
        features = llvm.get_host_cpu_features().flatten()
    return llvm.get_host_cpu_name(), features


def vector_bytes() -> int:
    features = processor()[1]
    return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16


def _machine_code(text: str) -> bytes:
    machine, module = _machine(), llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _machine() -> llvm.TargetMachine:
    name, features = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, 2, relocation, "jitdefault", jit=True)


def _stored(file: Path) -> bytes | None:
    with suppress(OSError):
        content = file.read_bytes()
        if hashlib.sha256(content[_CHECKSUM_BYTES:]).digest() == content[:_CHECKSUM_BYTES]:
            os.utime(file)
            return content[_CHECKSUM_BYTES:]
    return None


def _store(file: Path, code: bytes) -> None:
    with suppress(OSError):  # the cache is optional
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        storage.trim(file.parent, _CACHE_BYTES, len(code))
        (draft := file.with_name(uuid.uuid4().hex)).write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(file)
