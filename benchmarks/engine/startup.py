"""From process start to the first answer over HTTP: python -m benchmarks.engine.startup"""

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
from pathlib import Path

import httpx

from benchmarks.zoo.catalog import model_folder, read_cases

BARE_SERVER = """
import sys, numpy, onnx, fastapi, uvicorn
app = fastapi.FastAPI()
app.post("/v2/models/bare/predict")(lambda: {})
uvicorn.run(app, port=int(sys.argv[-1]))
"""
ROUNDS = 5
PATIENCE_SECONDS = 180


def seconds_to_answer(command: list[str], model: str, body: object, cache: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}/v2/models/{model}/predict", subprocess.DEVNULL
    environment = os.environ | {"TENSERVE_CACHE_DIR": cache}
    with httpx.Client(trust_env=False) as client:
        started = time.perf_counter()
        command = [*command, "--port", str(port)]
        with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as server:
            try:
                while time.perf_counter() - started < PATIENCE_SECONDS:
                    with contextlib.suppress(httpx.TransportError):
                        if client.post(url, json=body).is_success:
                            return time.perf_counter() - started
                    time.sleep(0.02)
                raise TimeoutError(f"{model} never answered")
            finally:
                server.terminate()


def main() -> None:
    serve, folder = (
        [str(Path(sys.executable).with_name("tenserve")), "serve"],
        model_folder("minilm-fp32"),
    )
    sentence = {"inputs": {name: x.tolist() for name, x in read_cases(folder)["inputs"].items()}}
    digit = json.loads((resources.files("tenserve") / "demo/request.json").read_text())
    minilm = [*serve, f"minilm={folder / 'model.onnx'}"], "minilm", sentence
    servers = {
        "Bare FastAPI that imports numpy and onnx": (
            [sys.executable, "-c", BARE_SERVER],
            "bare",
            {},
        ),
        "The demo": (serve, "digits", digit),
        "MiniLM, warm caches": minilm,
    }
    with tempfile.TemporaryDirectory() as cache:
        cold = seconds_to_answer(*minilm, cache)
        rounds = [[seconds_to_answer(*s, cache) for s in servers.values()] for _ in range(ROUNDS)]
    medians = dict(zip(servers, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    bare = next(iter(medians.values()))
    print("| Server | Seconds | Beyond the bare one |\n|---|--:|--:|")
    for name, seconds in (medians | {"MiniLM, empty caches": cold}).items():
        print(f"| {name} | {seconds:.2f} | {seconds - bare:.2f} |")


if __name__ == "__main__":
    main()
