"""What the deployment checks share: a model with known answers, processes, and waiting."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import httpx
import numpy as np
import numpy.typing as npt
import onnx
from onnx import numpy_helper

ROOT = Path(__file__).resolve().parents[2]
MODEL = "mlp"
WIDTH = 2048

Floats = npt.NDArray[np.float32]
_Result = TypeVar("_Result")
_ISOLATED = "IN_LOOPBACK_NAMESPACE"
_running: list[subprocess.Popen[bytes]] = []


class Mlp:
    """32 MiB of seeded weights: enough for the engine to pack them and compile its kernels."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.weights = rng.standard_normal((2, WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)

    def write(self, folder: Path) -> Path:
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 17]>
            mlp (float[batch,{WIDTH}] x) => (float[batch,{WIDTH}] y) {{
                a = MatMul(x, w0)  b = Relu(a)  y = MatMul(b, w1)
            }}""")
        for index, weight in enumerate(self.weights):
            model.graph.initializer.append(numpy_helper.from_array(weight, f"w{index}"))
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / f"{MODEL}.onnx")
        return folder

    def example(self, seed: int) -> tuple[Floats, Floats]:
        """An input, and the answer to it."""
        x = np.random.default_rng(seed).standard_normal((1, WIDTH), np.float32)
        return x, np.maximum(x @ self.weights[0], 0) @ self.weights[1]

    def is_served_at(self, url: str, key: str = "none") -> bool:
        x, expected = self.example(0)
        body = {"inputs": {"x": x.tolist()}}
        response = httpx.post(
            f"{url}/v2/models/{MODEL}/predict", json=body, headers={"x-api-key": key}, timeout=60
        )
        answer = response.raise_for_status().json()["outputs"]["y"]
        return np.allclose(answer, expected, atol=1e-4)


def check(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def output_of(*command: object, stdin: str | None = None) -> str:
    arguments = list(map(str, command))
    result = subprocess.run(arguments, input=stdin, stdout=subprocess.PIPE, text=True, check=True)
    return result.stdout.strip()


@contextmanager
def running(
    *command: object, log: Path, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """A process that ends with the block, along with its children. A failure prints its log."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=file,
            stderr=file,
            env={**os.environ, **(env or {})},
            start_new_session=True,
        )
    _running.append(process)
    try:
        yield process
    except BaseException:
        print(log.read_text(errors="replace")[-3000:], file=sys.stderr)
        raise
    finally:
        _running.remove(process)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(what: str, attempt: Callable[[], _Result | None], seconds: float = 300) -> _Result:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            if result := attempt():
                return result
        if any(process.poll() is not None for process in _running):
            sys.exit(f"FAILED: a process ended during the wait for {what}")
        time.sleep(0.2)
    sys.exit(f"FAILED: waited {seconds:g} s for {what}")


def wait_until_ready(url: str) -> None:
    wait_for(f"{url} to be ready", lambda: httpx.get(f"{url}/v2/health/ready").is_success)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def isolate() -> None:
    """Restart this script with loopback as its only network, and no process that outlives it."""
    if _ISOLATED in os.environ:
        # The first process of a namespace ignores any signal that it does not handle.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    namespaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    as_root = ["--map-root-user"] if os.geteuid() else []
    command = ["unshare", *as_root, *namespaces, sys.executable, *sys.argv]
    os.execvpe("unshare", command, {**os.environ, _ISOLATED: "1"})
