"""Requests a second beside other servers, by wrk, with JSON bodies. Servers take turns.

python -m benchmarks.serving.throughput [--triton ENVIRONMENT] [--against CHECKOUT] [--rounds 3]
"""

import argparse
import re
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np

import tenserve_engine
from benchmarks.serving import peers
from benchmarks.serving.processes import Running, tenserve
from benchmarks.zoo.catalog import model_and_row
from tenserve.wire.datatypes import Array, datatype_of
from tenserve.wire.writing import write_json

MODELS = ("sklearn-mlp", "minilm-fp32")
CONNECTIONS = (1, 32)
ROUTE = "/v2/models/model/infer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="zoo models that batch on axis 0")
    parser.add_argument("--triton", type=Path, help="an environment with nvidia-pytriton 0.7.0")
    parser.add_argument("--against", type=Path, help="another checkout, to serve beside this one")
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not shutil.which("wrk"):
        raise SystemExit("this needs wrk on the PATH")
    for name in options.models:
        compare(name, options)


def compare(name: str, options: argparse.Namespace) -> None:
    path, inputs = model_and_row(name)
    engine = tenserve_engine.load(path)
    outputs = engine.run(inputs)
    tensors = [
        {"name": key, "datatype": datatype_of(x.dtype), "shape": x.shape, "data": x.ravel()}
        for key, x in inputs.items()
    ]
    body = write_json({"inputs": tensors})

    starters = {"tenserve": tenserve(f"model={path}"), "FastAPI + ORT": peers.fastapi(path)}
    if options.against:
        starters["Other checkout"] = tenserve(f"model={path}", checkout=options.against)
    if options.triton:
        starters["Triton + ORT"] = peers.triton(options.triton, path, inputs, outputs)
    with ExitStack() as stack:
        servers = {label: stack.enter_context(starter) for label, starter in starters.items()}
        for server in servers.values():
            check_answer(server, body, outputs)
            load(server, body, max(CONNECTIONS), 1)
        samples = {(label, count): [] for count in CONNECTIONS for label in servers}
        engine_rounds = []
        for _ in range(options.rounds):
            for (label, count), found in samples.items():
                found.append(load(servers[label], body, count, options.seconds))
            engine_rounds.append(engine_rates(engine, inputs, options.seconds / 10))

    medians = {key: np.median(found, axis=0) for key, found in samples.items()}
    shapes = ", ".join(str(list(x.shape)) for x in inputs.values())
    print(f"\n{name}, {shapes}; medians of {options.rounds} rounds of {options.seconds} s\n")
    print("| Server | Connections | Requests/s | tenserve's ratio | Server's CPU µs a request |")
    print("|---|--:|--:|--:|--:|")
    for (label, count), (rate, cpu) in medians.items():
        ratio = medians["tenserve", count][0] / rate
        print(f"| {label} | {count} | {rate:.0f} | {ratio:.2f} | {cpu * 1e6:.0f} |")
    ceiling = np.median(engine_rounds, axis=0).max()
    share = medians["tenserve", max(CONNECTIONS)][0] / ceiling
    print(f"\nThe engine alone does at best {ceiling:.0f} rows/s; the server reaches {share:.0%}.")


def check_answer(server: Running, body: bytes, expected: dict[str, Array]) -> None:
    headers = {"content-type": "application/json"}
    response = httpx.post(
        server.url + ROUTE, content=body, headers=headers, timeout=60, trust_env=False
    )
    answer = {output["name"]: output["data"] for output in response.json()["outputs"]}
    for name, want in expected.items():
        np.testing.assert_allclose(answer[name], want.ravel(), atol=1e-3 * np.abs(want).max())


def load(server: Running, body: bytes, connections: int, seconds: int) -> tuple[float, float]:
    """Requests a second, and the server's CPU seconds for each."""
    with tempfile.NamedTemporaryFile(suffix=".lua", buffering=0) as script:
        script.write(
            b'wrk.method = "POST"\nwrk.headers["Content-Type"] = "application/json"\n'
            b"wrk.body = [==[%b]==]\n" % body
        )
        flags = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", f"-s{script.name}"]
        before = server.cpu_seconds()
        report = subprocess.check_output(["wrk", *flags, server.url + ROUTE], text=True)
        cpu = server.cpu_seconds() - before
    if "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(f"some requests failed:\n{report}")
    # Servers that finish abandoned requests must not do so in the next one's turn.
    while server.cpu_seconds() - before > 0.05:
        before = server.cpu_seconds()
        time.sleep(0.2)
    count = int(re.search(r"(\d+) requests in", report)[1])
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1]), cpu / max(count, 1)


def engine_rates(
    engine: tenserve_engine.Model, row: dict[str, Array], seconds: float
) -> list[float]:
    """Rows a second at each batch size, with one run on all threads and with one on each."""
    cores = tenserve_engine.available_threads()

    def rate(rows: int, threads: int) -> float:
        batch = {name: np.repeat(x, rows, axis=0) for name, x in row.items()}
        options = tenserve_engine.RunOptions(threads=threads)
        engine.run(batch, options=options)
        start, runs = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            engine.run(batch, options=options)
            runs += 1
        return runs * rows / elapsed

    with ThreadPoolExecutor(cores) as pool:
        return [
            sum(pool.map(rate, [rows] * (cores // threads), [threads] * cores))
            for threads in {1, cores}
            for rows in (8, 16, 32)
        ]


if __name__ == "__main__":
    main()
