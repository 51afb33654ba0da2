"""Builds programs whose kernels are not compiled yet, while their numpy twins answer."""

import logging
import threading
from collections.abc import Callable
from typing import NoReturn

from tenserve_engine.errors import EngineError
from tenserve_engine.runtime.program import Program

Compiler = Callable[[str], bytes]

_log = logging.getLogger(__name__)
# Models need much the same kernels, so one that waits its turn finds most of them in the cache.
_one_at_a_time = threading.Lock()


class NotCompiled(EngineError):
    """A program needs machine code that no cache has, and may not wait for it."""


def refuse_to_compile(name: str) -> NoReturn:
    """The compiler of a build that must be quick."""
    raise NotCompiled(f"the kernel {name} is not compiled yet")


class BackgroundBuilds:
    """One model's builds in progress. Each has a thread, and a child process that compiles."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._is_abandoned = False

    def start(self, build: Callable[[Compiler], Program], use: Callable[[Program], None]) -> None:
        name = "tenserve-compile"
        thread = threading.Thread(target=self._run, args=(build, use), name=name, daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def abandon(self) -> None:
        """Stop after the kernel that is being compiled. Those that are done stay in the cache."""
        self._is_abandoned = True

    def _run(self, build: Callable[[Compiler], Program], use: Callable[[Program], None]) -> None:
        from tenserve_engine.device.compiler_process import CompilerProcess  # It loads LLVM.

        def compile_in_child(name: str) -> bytes:
            return refuse_to_compile(name) if self._is_abandoned else child(name)

        try:
            with _one_at_a_time, CompilerProcess() as child:
                if not self._is_abandoned:
                    use(build(compile_in_child))
                    _log.info("the kernels are compiled, and the model has switched to them")
        except NotCompiled:
            pass
        except Exception:
            _log.exception("preparing the model's kernels failed, so it stays on numpy")
