"""A server's second month: reloads under load, cycles of load and unload, and many models.

    python -m benchmarks.serving.soak [--reloads 100] [--cycles 200] [--models 100]

It exits with 1 if a request is lost or mixes two models, if anything grows with the cycles, or if
models that load on demand pass their budget.
"""

import argparse
import re
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import onnx

from benchmarks.serving.processes import Running, tenserve
from benchmarks.zoo.catalog import model_folder, read_cases
from tenserve import Client, InvalidRequest, ServiceError

WIDTH = 1024
ONES = {"x": np.ones((1, WIDTH), np.float32)}


def scaling_model(factor: int, width: int = WIDTH) -> bytes:
    """Two outputs, from two weights, that are both `factor` times the input."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 17]> scale (float[n, {width}] x) '
        f"=> (float[n, {width}] a, float[n, {width}] b) {{ a = MatMul(x, A) b = MatMul(x, B) }}"
    )
    identity = np.eye(width, dtype=np.float32)
    for name, weight in {"A": identity * factor, "B": identity[::-1] * factor}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model.SerializeToString()


def reload_under_load(client: Client, file: Path, reloads: int) -> dict[str, bool]:
    done, outcomes, stale = threading.Event(), Counter(), 0

    def factors() -> set[float]:
        return set(np.concatenate(list(client.infer("m", ONES).values()), axis=None).tolist())

    def keep_asking() -> Counter:
        counts = Counter()
        while not done.is_set():
            try:
                counts["whole" if len(factors()) == 1 else "mixed"] += 1
            except ServiceError:
                counts["lost"] += 1
        return counts

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(keep_asking) for _ in range(4)]
        try:
            serving = 1
            for turn in range(reloads):
                data, corrupt = scaling_model(turn % 7 + 2), turn % 5 == 4
                # In place, as cp writes it.
                file.write_bytes(data[: len(data) // 2] if corrupt else data)
                with suppress(InvalidRequest):
                    client.load("m")
                serving = serving if corrupt else turn % 7 + 2
                stale += factors() != {serving}
        finally:
            done.set()
    for caller in callers:
        outcomes += caller.result()
    return {
        f"{reloads} reloads, a fifth of them corrupt: {dict(outcomes)}": [*outcomes] == ["whole"],
        f"answers from the wrong model after a reload: {stale}": not stale,
    }


def load_and_unload(client: Client, server: Running, cache: Path, cycles: int) -> dict[str, bool]:
    def usage(count: int) -> dict[str, float]:
        for _ in range(count):
            client.load("m")
            client.infer("m", ONES)
            client.unload("m")
        cached = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())
        return {
            "resident MiB": round(server.resident_mib()),
            "mappings": server.count("maps"),
            "threads": server.count("task"),
            "descriptors": server.count("fd"),
            "cache MiB": round(cached / 2**20),
        }

    before, after = usage(10), usage(cycles)
    return {
        f"{name} over {cycles} cycles: {value} to {after[name]}": after[name] <= value * 1.05 + 2
        for name, value in before.items()
    }


def many_models(folder: Path, count: int) -> dict[str, bool]:
    folder.mkdir()
    for index in range(count):
        (folder / f"m{index}.onnx").write_bytes(scaling_model(index, width=16))
    row = {"x": np.ones((1, 16), np.float32)}
    cache = folder.with_name("many-cache")
    with (
        tenserve(folder, "--cache-dir", cache) as server,
        Client(server.url, trust_env=False) as client,
    ):
        right = sum((client.infer(f"m{i}", row)["a"] == i).all() for i in range(count))
        used = f"{server.resident_mib():.0f} MiB and {server.count('task')} threads"
    return {f"{right} of {count} models answer from one process, in {used}": right == count}


def more_than_fit(folder: Path, count: int) -> dict[str, bool]:
    """Models of 4 MiB each, mapped and packed, with room for a tenth of them."""
    folder.mkdir()
    for index in range(count):
        (folder / f"m{index}.onnx").write_bytes(scaling_model(index, width=512))
    row, budget = {"x": np.ones((1, 512), np.float32)}, count * 2**22 // 10
    flags = "--lazy", "--max-model-memory", budget, "--cache-dir", folder.with_name("lazy-cache")

    def keep_asking(seed: int) -> list[bool]:
        indices = np.random.default_rng(seed).integers(count, size=count // 2)
        return [(client.infer(f"m{index}", row)["a"] == index).all() for index in indices]

    with (
        tenserve(folder, *flags) as server,
        Client(server.url, trust_env=False) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        client.infer("m0", row)
        idle, held, resident = server.resident_mib(), [], []
        callers = [pool.submit(keep_asking, seed) for seed in range(8)]
        while not all(caller.done() for caller in callers):
            text = httpx.get(f"{server.url}/metrics", trust_env=False).text
            sizes = re.findall(r"^tenserve_model_(?:private|mapped)_bytes\S+ (\S+)", text, re.M)
            held.append(sum(map(float, sizes)))
            resident.append(server.resident_mib())
            time.sleep(1)
        answers = [right for caller in callers for right in caller.result()]
    most, grown, limit = max(held) / 2**20, max(resident) - idle, budget / 2**20
    return {
        f"{sum(answers)} of {len(answers)} random requests to {count} models are right": all(
            answers
        ),
        f"they hold at most {most:.0f} of {limit:.0f} MiB; the process grew {grown:.0f}": most
        <= limit,
    }


def warm_return() -> dict[str, bool]:
    """Two copies of MiniLM, with room for one."""
    folder = model_folder("minilm-fp32")
    copies, inputs = (
        [f"{name}={folder / 'model.onnx'}" for name in "ab"],
        read_cases(folder)["inputs"],
    )
    with (
        tenserve(*copies, "--lazy", "--max-model-memory", "200MB") as server,
        Client(server.url, trust_env=False) as client,
    ):
        times = []
        for name in "ab" * 5:
            started = time.monotonic()
            client.infer(name, inputs)
            times.append(time.monotonic() - started)
        loaded = sum(entry["state"] == "READY" for entry in client.index())
    seconds = np.median(times[2:])
    return {f"an unloaded MiniLM answers again in {seconds:.2f} s": loaded == 1 and seconds <= 0.5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reloads", type=int, default=100)
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--models", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        file, cache = Path(scratch, "m.onnx"), Path(scratch, "cache")
        file.write_bytes(scaling_model(1))
        with (
            tenserve(file, "--cache-dir", cache) as server,
            Client(server.url, trust_env=False) as client,
        ):
            checks = reload_under_load(client, file, options.reloads)
            file.write_bytes(scaling_model(1))
            checks |= load_and_unload(client, server, cache, options.cycles)
        checks |= many_models(Path(scratch, "many"), options.models)
        checks |= more_than_fit(Path(scratch, "lazy"), 2 * options.models) | warm_return()
    for text, passed in checks.items():
        print("ok  " if passed else "FAIL", text)
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
