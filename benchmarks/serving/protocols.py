"""Requests a second over gRPC and over HTTP, by perf_analyzer, with binary tensors on both.

python -m benchmarks.serving.protocols --perf-analyzer PROGRAM [--triton ENVIRONMENT]
"""

import argparse
import re
import statistics
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

import tenserve_engine
from benchmarks.serving import peers
from benchmarks.serving.processes import HOST, Running, tenserve
from benchmarks.zoo.catalog import model_and_row
from tenserve.wire.datatypes import Array, datatype_of

MODELS = ("sklearn-mlp", "resnet50")
PROTOCOLS = ("http", "grpc")
CONCURRENCIES = (1, 32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="zoo models that batch on axis 0")
    parser.add_argument("--perf-analyzer", required=True, help="docs/clients.md says how to get it")
    parser.add_argument("--triton", type=Path, help="an environment with nvidia-pytriton 0.7.0")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    for name in options.models:
        compare(name, options)


def compare(name: str, options: argparse.Namespace) -> None:
    path, inputs = model_and_row(name)
    outputs = tenserve_engine.load(path).run(inputs)

    starters = {"tenserve": tenserve(f"model={path}", grpc=True)}
    if options.triton:
        starters["Triton + ORT"] = peers.triton(options.triton, path, inputs, outputs)
    with ExitStack() as stack:
        servers = {label: stack.enter_context(starter) for label, starter in starters.items()}
        for server in servers.values():
            check_answer(server, inputs, outputs)
        samples = {
            (label, protocol, count): []
            for count in CONCURRENCIES
            for protocol in PROTOCOLS
            for label in servers
        }
        for _ in range(options.rounds):
            for (label, protocol, count), found in samples.items():
                found.append(rate(servers[label], protocol, count, inputs, options))

    medians = {key: statistics.median(found) for key, found in samples.items()}
    print(f"\n{name}; medians of {options.rounds} rounds\n")
    print("| Server | Protocol | Concurrency | Requests/s | tenserve's ratio |")
    print("|---|---|--:|--:|--:|")
    for (label, protocol, count), found in medians.items():
        ratio = medians["tenserve", protocol, count] / found
        print(f"| {label} | {protocol} | {count} | {found:.1f} | {ratio:.2f} |")


def check_answer(server: Running, inputs: dict[str, Array], expected: dict[str, Array]) -> None:
    tensors = [
        triton.InferInput(name, list(x.shape), datatype_of(x.dtype)).set_data_from_numpy(x)
        for name, x in inputs.items()
    ]
    with triton.InferenceServerClient(f"{HOST}:{server.grpc_port}") as client:
        result = client.infer("model", tensors)
    for name, want in expected.items():
        got = result.as_numpy(name).ravel()
        np.testing.assert_allclose(got, want.ravel(), atol=1e-3 * np.abs(want).max())


def rate(
    server: Running,
    protocol: str,
    count: int,
    inputs: dict[str, Array],
    options: argparse.Namespace,
) -> float:
    port = server.grpc_port if protocol == "grpc" else server.port
    command = [
        *(options.perf_analyzer, "-m", "model", "-i", protocol, "-u", f"{HOST}:{port}"),
        f"--concurrency-range={count}",
        f"--max-threads={count}",
        # It gives the mean of three windows, each of a second or until so many have been answered.
        "--measurement-mode=count_windows",
        f"--measurement-request-count={max(2 * count, 8)}",
        "--stability-percentage=999",
        *(f"--shape={name}:{','.join(map(str, x.shape[1:]))}" for name, x in inputs.items()),
    ]
    # Its own random floats are random bits, NaN among them, which no real input resembles.
    with tempfile.TemporaryDirectory() as data:
        for name, x in inputs.items():
            x.tofile(Path(data, name))
        report = subprocess.run([*command, f"--input-data={data}"], capture_output=True, text=True)
    found = re.search(r"throughput: ([\d.e+]+) infer/sec", report.stdout)
    if report.returncode or not found:
        raise SystemExit(f"perf_analyzer failed:\n{report.stdout}{report.stderr}")
    return float(found[1])


if __name__ == "__main__":
    main()
