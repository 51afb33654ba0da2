"""Starts servers on loopback, and reads what they use from /proc."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

HOST = "127.0.0.1"


@dataclass
class Running:
    pid: int
    port: int
    grpc_port: int = 0

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def cpu_seconds(self) -> float:
        """Of the process and its living children."""
        ticks = 0
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                fields = stat.read_text().rpartition(")")[2].split()
                if self.pid in (int(stat.parent.name), int(fields[1])):
                    ticks += int(fields[11]) + int(fields[12])
        return ticks / os.sysconf("SC_CLK_TCK")

    def resident_mib(self) -> float:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20

    def private_mib(self) -> float:
        """Resident memory that no file backs."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) / 2**10

    def count(self, what: str) -> int:
        """Of `maps`, `task` or `fd`."""
        path = Path(f"/proc/{self.pid}/{what}")
        return len(list(path.iterdir()) if path.is_dir() else path.read_text().splitlines())


@contextmanager
def running(command: Sequence[object], env: Mapping[str, str] | None = None) -> Iterator[Running]:
    """Start a server and wait until it is ready. PORT and GRPC_PORT stand for free ports."""
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        ports = {"PORT": first.getsockname()[1], "GRPC_PORT": second.getsockname()[1]}
    arguments = [str(ports.get(word, word)) for word in command]
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **(env or {})}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=environment)
        server = Running(process.pid, *ports.values())
        try:
            while not _is_ready(server):
                if process.poll() is not None:
                    raise SystemExit(f"{arguments[0]} exited:\n{Path(log.name).read_text()}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)
            process.kill()


def tenserve(
    *arguments: object, grpc: bool = False, checkout: Path | None = None
) -> AbstractContextManager[Running]:
    """A server whose cache is warm: with a cold one it would answer from numpy for a while."""
    env = {"PYTHONPATH": f"{checkout / 'app'}:{checkout / 'engine'}"} if checkout else {}
    prepare = [sys.executable, "-m", "tenserve", "prepare", *map(str, arguments)]
    subprocess.run(prepare, check=True, capture_output=True, env=os.environ | env)
    ports = ["--port", "PORT", *(["--grpc-port", "GRPC_PORT"] if grpc else [])]
    return running([sys.executable, "-m", "tenserve", "serve", *ports, *arguments], env)


def _is_ready(server: Running) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{server.url}/v2/health/ready", trust_env=False).status_code == 200
    return False
