"""Compiles a program to a function in memory, with a cache on disk."""

import ctypes
import hashlib
import os
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from oxteam import storage
from oxteam.kernels.cpu.function import NAME, llvm_text
from oxteam.kernels.cpu.plan import BlockLayout
from oxteam.kernels.ir import Program

_CACHE_BYTES = 200_000_000
_CHECKSUM_BYTES = 32
_lock = threading.Lock()


class Compiled:
    """Call `run` with the addresses of the two arrays of words. It releases the GIL."""

    def __init__(self, code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())  # which owns the code's memory
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
        self.run: Callable[[int, int], int] = signature(self._engine.get_function_address(NAME))


def vector_bytes() -> int:
    features = _processor()[1]
    return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16


@lru_cache(maxsize=512)
def compiled(program: Program, layout: BlockLayout) -> Compiled:
    key = hashlib.sha256(repr((program.digest, layout, _processor(), _compiler())).encode()).hexdigest()
    file = storage.cache_folder() / "kernels-1" / key
    with _lock:
        if (code := _stored(file)) is None:
            _store(file, code := _machine_code(llvm_text(program, layout)))
        return Compiled(code)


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
    name, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, 2, relocation, "jitdefault", jit=True)


@cache
def _processor() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ""
    with suppress(RuntimeError):  # LLVM cannot tell on every system
        features = llvm.get_host_cpu_features().flatten()
    return llvm.get_host_cpu_name(), features


@cache
def _compiler() -> str:
    own = sorted([*Path(__file__).parent.glob("*.py"), *Path(__file__).parents[1].glob("*.py")])
    return str(llvmlite.__version__) + hashlib.sha256(b"".join(file.read_bytes() for file in own)).hexdigest()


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
