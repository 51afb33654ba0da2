"""A compiler in a child process, so that a server neither stalls on numba nor keeps it in memory.

The parent writes a routine's name on a line. The child answers with a line that holds the length
of the machine code, and then the code; or with the negated length of a traceback, and then that.
"""

import os
import subprocess
import sys
import traceback
from contextlib import suppress
from typing import IO, Self

from tenserve_engine.device.linker import compile_here, fingerprint
from tenserve_engine.device.target import TARGET


class CompilerProcess:
    """A `Compiler` and a context manager. The child starts at the first request."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.kill()
            with suppress(OSError), self._child:
                pass  # Leaving closes its pipes and reaps it.

    def __call__(self, name: str) -> bytes:
        child = self._child = self._child or _start_child()
        assert child.stdin is not None and child.stdout is not None
        child.stdin.write(f"{name} {fingerprint(TARGET)}\n".encode())
        child.stdin.flush()
        length = int(child.stdout.readline() or 0)
        answer = child.stdout.read(abs(length))
        if not length or len(answer) < abs(length):
            raise RuntimeError(f"the compiler's process ended with status {child.wait()}")
        if length < 0:
            raise RuntimeError(answer.decode())
        return answer


def _start_child() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the parent. The child ends when its input does.
    )


def _serve(requests: IO[str], answers: IO[bytes]) -> None:
    for request in requests:
        name, wanted = request.split()
        try:
            if wanted != fingerprint(TARGET):
                raise RuntimeError("the engine's files have changed since the process started")
            answer = compile_here(name)
            length = len(answer)
        except Exception:
            answer = traceback.format_exc().encode()
            length = -len(answer)
        answers.write(b"%d\n%s" % (length, answer))
        answers.flush()


if __name__ == "__main__":
    _serve(sys.stdin, sys.stdout.buffer)
