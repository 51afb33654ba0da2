"""Loads kernels' machine code from the cache, compiling what it lacks."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Sequence
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

import llvmlite
from llvmlite import binding as llvm

from tenserve_engine.device import target
from tenserve_engine.ops.tensor.erf import GELU_EXPONENTS
from tenserve_engine.storage.cache import Cache

_PREFIX = "tenserve."
_C_LIBRARY = {"memcpy", "memmove", "memset", "read", "sched_yield", "write"}

_log = logging.getLogger("tenserve_engine")
_lock = threading.RLock()
_addresses: dict[str, int] = {}


class Compiled(NamedTuple):
    callees: list[str]
    object_file: bytes

    @classmethod
    def checked(cls, name: str, undefined: Sequence[str], object_file: bytes) -> Self:
        """Code that needs numba's runtime would work now and crash a process that lacks it."""
        foreign = {s for s in undefined if not s.startswith((_PREFIX, "llvm."))} - _C_LIBRARY
        if foreign:
            raise RuntimeError(f"the kernel {name} may raise or allocate: it needs {foreign}")
        callees = [s.removeprefix(_PREFIX) for s in undefined if s.startswith(_PREFIX)]
        return cls(callees, object_file)


def symbol_of(name: str) -> str:
    return _PREFIX + name


def address_of(name: str, store: Cache) -> int:
    """The entry point of a routine, named by its dotted path below `tenserve_engine`."""
    if name not in _addresses:
        with _lock:
            if name not in _addresses:
                _link(name, store)
    return _addresses[name]


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(target.TRIPLE).create_target_machine(
        cpu=target.CPU_NAME, features=target.FEATURES, opt=3, codemodel="jitdefault", jit=True
    )


def _link(name: str, store: Cache) -> None:
    entry = store.blob(f"kernel {name} {_fingerprint()}", partial(_compile, name))
    callees, _, object_file = entry.partition(b"\n")
    for callee in json.loads(callees):
        address_of(callee, store)
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    _addresses[name] = engine.get_function_address(symbol_of(name))


def _compile(name: str) -> bytes:
    started = time.perf_counter()
    from tenserve_engine.device.jit.compiler import compile_routine

    compiled = compile_routine(name)
    _log.info("compiled the kernel %s for this CPU in %.1f s", name, time.perf_counter() - started)
    return json.dumps(compiled.callees).encode() + b"\n" + compiled.object_file


@cache
def _engine() -> Any:
    module = llvm.parse_assembly("", llvm.create_context())
    return llvm.create_mcjit_compiler(module, target_machine())


@cache
def _fingerprint() -> str:
    """A hash of all that machine code depends on: the CPU, the compiler and every source file."""
    digest = hashlib.sha256()
    digest.update(f"{target.TRIPLE} {target.CPU_NAME} {target.FEATURES}".encode())
    digest.update(f"{target.LANES} {target.TILE_ROWS} {target.TILE_VECTORS}".encode())
    digest.update(f"{llvmlite.__version__} {version('numba')} {GELU_EXPONENTS}".encode())
    engine = Path(__file__).parents[1]
    for package in "device", "kernels":
        for path in sorted((engine / package).rglob("*.py")):
            digest.update(f"{path.relative_to(engine)} {path.stat().st_size}".encode())
            digest.update(path.read_bytes())
    return digest.hexdigest()
