"""Links kernels' machine code into the process: prebuilt, from the cache, or newly compiled."""

import hashlib
import json
import logging
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import llvmlite
from llvmlite import binding as llvm

from tenserve_engine.device.target import TRIPLE, Target
from tenserve_engine.errors import EngineError
from tenserve_engine.ops.tensor.erf import GELU_EXPONENTS
from tenserve_engine.storage.cache import Cache

ENGINE_FOLDER = Path(__file__).parents[1]
PREBUILT_FOLDER = ENGINE_FOLDER / "device" / "prebuilt"

Compiler: TypeAlias = Callable[[str], bytes]
"""Takes a routine's name, and returns its `Compiled` form as bytes."""

_PREFIX = "tenserve."
_C_LIBRARY = {"clock_gettime", "memcpy", "memmove", "memset", "read", "sched_yield", "write"}

_log = logging.getLogger(__name__)
_compiling = threading.Lock()


class KernelsUnavailable(EngineError):
    """Compiled code cannot run in this process, so numpy must do the work."""


class Compiled(NamedTuple):
    """One routine's machine code, and the names of the routines that it calls."""

    callees: list[str]
    object_file: bytes

    @classmethod
    def checked(cls, name: str, undefined: Sequence[str], object_file: bytes) -> Self:
        """Refuse code that needs numba's runtime, which a process that only links it lacks."""
        foreign = {s for s in undefined if not s.startswith((_PREFIX, "llvm."))} - _C_LIBRARY
        if foreign:
            raise RuntimeError(f"the kernel {name} may raise or allocate: it needs {foreign}")
        callees = [s.removeprefix(_PREFIX) for s in undefined if s.startswith(_PREFIX)]
        return cls(callees, object_file)

    @classmethod
    def from_bytes(cls, entry: bytes) -> Self:
        callees, _, object_file = entry.partition(b"\n")
        return cls(json.loads(callees), object_file)

    def to_bytes(self) -> bytes:
        return json.dumps(self.callees).encode() + b"\n" + self.object_file


def compile_here(name: str) -> bytes:
    """The `Compiler` that imports numba into this process."""
    with _compiling:
        return _compile_once(name)


@cache
def _compile_once(name: str) -> bytes:
    started = time.perf_counter()
    from tenserve_engine.device.jit.compiler import compile_routine

    compiled = compile_routine(name)
    _log.info("compiled the kernel %s in %.1f s", name, time.perf_counter() - started)
    return compiled.to_bytes()


class Linker:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._addresses: dict[str, int] = {}
        self._failures: dict[str, str] = {}
        self._engine: Any = None
        self._lock = threading.Lock()

    def address_of(self, name: str, cache: Cache, compiler: Compiler | None = None) -> int:
        """The entry point of a routine, named by its dotted path below `tenserve_engine`."""
        if name not in self._addresses:
            self._start_engine()
            key = f"kernel {name} {fingerprint(self._target)}"
            build = partial(self._compile, name, compiler or compile_here)
            entry = _prebuilt(self._target, name) or cache.blob(key, build)
            compiled = Compiled.from_bytes(entry)
            for callee in compiled.callees:
                self.address_of(callee, cache, compiler)
            self._load(name, compiled.object_file)
        return self._addresses[name]

    def _compile(self, name: str, compiler: Compiler) -> bytes:
        """Run the compiler. A failure is logged and remembered, since many nodes may ask again."""
        if name not in self._failures:
            try:
                return compiler(name)
            except (EngineError, MemoryError):
                raise
            except Exception as error:
                _log.warning("cannot compile the kernel %s, so numpy is used", name, exc_info=True)
                self._failures[name] = type(error).__name__
        raise KernelsUnavailable(f"compiling {name} failed with {self._failures[name]}")

    def _start_engine(self) -> None:
        with self._lock:
            if self._engine is None:
                # LLVM ignores a failure to make its pages executable, and the first call crashes.
                try:
                    llvm.check_jit_execution()
                except OSError:
                    raise KernelsUnavailable(
                        "this process may not make memory executable"
                    ) from None
                module = llvm.parse_assembly("", llvm.create_context())
                self._engine = llvm.create_mcjit_compiler(module, target_machine(self._target))

    def _load(self, name: str, object_file: bytes) -> None:
        with self._lock:
            if name not in self._addresses:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
                self._engine.finalize_object()
                self._addresses[name] = self._engine.get_function_address(symbol_of(name))


def symbol_of(name: str) -> str:
    return _PREFIX + name


def target_machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        cpu=target.cpu, features=target.llvm_features, opt=3, codemodel="jitdefault", jit=True
    )


def prebuilt_archive(target: Target) -> Path:
    """The file that holds every routine for this target, if they were compiled ahead of time."""
    return PREBUILT_FOLDER / f"{target.name}-{fingerprint(target)}.zip"


def _prebuilt(target: Target, name: str) -> bytes | None:
    try:
        with zipfile.ZipFile(prebuilt_archive(target)) as archive:
            return archive.read(name)
    except (OSError, KeyError, zipfile.BadZipFile):
        return None


@cache
def fingerprint(target: Target) -> str:
    """A hash of all that machine code depends on: target, Python, compiler and source."""
    tile = target.lanes, target.tile_rows, target.tile_vectors
    facts = TRIPLE, target.cpu, target.llvm_features, tile, llvmlite.__version__, GELU_EXPONENTS
    # The thread pool reads Python's tuples, whose layout changed in 3.14.
    digest = hashlib.sha256(repr((*facts, sys.implementation.cache_tag)).encode())
    # Reading numba's version from its file saves importing it, or scanning all that is installed.
    numba = find_spec("numba")
    if numba and numba.origin:
        digest.update(Path(numba.origin).with_name("_version.py").read_bytes())
    for package in "device", "kernels":
        for path in sorted((ENGINE_FOLDER / package).rglob("*.py")):
            digest.update(path.relative_to(ENGINE_FOLDER).as_posix().encode())
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
