"""From start to the first answer over HTTP: python -m benchmarks.engine.startup [MODEL ...]"""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import resources

import httpx

from benchmarks.engine.timing import seconds_of
from benchmarks.zoo.catalog import model_folder, read_cases

BARE_SERVER = """
import sys, numpy, onnx, fastapi, uvicorn
app = fastapi.FastAPI()
app.post("/v2/models/bare/predict")(lambda: {})
app.get("/v2/health/ready")(lambda: {})
uvicorn.run(app, port=int(sys.argv[-1]))
"""
TENSERVE = [sys.executable, "-m", "tenserve"]
QUIET = subprocess.DEVNULL
ROUNDS = 3
PATIENCE_SECONDS = 180


def seconds_to_answer(command: list[str], model: str, body: object, cache: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment, content = os.environ | {"TENSERVE_CACHE_DIR": cache}, json.dumps(body)
    with httpx.Client(
        base_url=f"http://127.0.0.1:{port}/v2", trust_env=False, timeout=60
    ) as client:
        started = time.perf_counter()
        command = [*command, "--port", str(port)]
        with subprocess.Popen(command, env=environment, stdout=QUIET, stderr=QUIET) as server:
            try:
                while time.perf_counter() - started < PATIENCE_SECONDS:
                    with contextlib.suppress(httpx.TransportError):
                        if client.get("/health/ready").is_success:
                            client.post(
                                f"/models/{model}/predict", content=content
                            ).raise_for_status()
                            return time.perf_counter() - started
                    time.sleep(0.02)
                raise TimeoutError(f"{model} never answered")
            finally:
                server.terminate()


def median_seconds_to_answer(command: list[str], model: str, body: object) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return statistics.median(
            seconds_to_answer(command, model, body, cache) for _ in range(ROUNDS)
        )


def cold_and_warm(name: str) -> tuple[float, float, float]:
    """The median waits with an empty cache and with a full one, and the time to fill it."""
    folder = model_folder(name)
    source = f"model={folder / 'model.onnx'}"
    body = {"inputs": {key: x.tolist() for key, x in read_cases(folder)["inputs"].items()}}
    serve, rounds = ([*TENSERVE, "serve", source], "model", body), []
    with tempfile.TemporaryDirectory() as full:
        command = [*TENSERVE, "prepare", source, "--cache-dir", full]
        filling = seconds_of(lambda: subprocess.run(command, check=True, capture_output=True))
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as empty:
                rounds.append([seconds_to_answer(*serve, cache) for cache in (empty, full)])
    cold, warm = map(statistics.median, zip(*rounds, strict=True))
    return cold, warm, filling


def main() -> None:
    digit = json.loads((resources.files("tenserve") / "demo/request.json").read_text())
    bare = median_seconds_to_answer([sys.executable, "-c", BARE_SERVER], "bare", {})
    demo = median_seconds_to_answer([*TENSERVE, "serve"], "digits", digit)
    print(f"Bare FastAPI that imports numpy and onnx: {bare:.2f} s. The demo: {demo:.2f} s.\n")
    print("| Model | Warm cache, s | Empty cache | Ratio | `tenserve prepare` |")
    print("|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or ["minilm-fp32", "resnet50"]:
        cold, warm, filling = cold_and_warm(name)
        print(
            f"| {name} | {warm:.2f} | {cold:.2f} | {cold / warm:.2f} | {filling:.1f} |", flush=True
        )


if __name__ == "__main__":
    main()
