"""Ten times a server's capacity, with hang-ups, huge bodies and slow readers mixed in.

    python -m benchmarks.serving.overload [--seconds 60] [--factor 10]

It exits with 1 unless every request got a right answer or a clear refusal, liveness stayed within
250 ms at the 99th percentile, private memory stayed within its limits, latency recovered within
2 s, and a quick model beside a slow one took at most four times as long as alone.
"""

import argparse
import asyncio
import json
import math
import random
import re
import resource
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import httpx
import numpy as np

from benchmarks.serving import costly
from benchmarks.serving.processes import HOST, Running, tenserve
from benchmarks.zoo.catalog import model_folder, read_cases
from tenserve import Client
from tenserve.wire.writing import write_json

HEAD = b"POST /v2/models/model/infer HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n%b\r\n\r\n"
GIANT_MEGABYTES = 200
GIANT_EVERY_SECONDS = 5
HANG_UP_SHARE = 0.1


class Traffic:
    """Raw sockets, since an HTTP library would take the CPU that the server is meant to have."""

    def __init__(self, server: Running) -> None:
        self.port = server.port
        self.outcomes = Counter()
        self.random = random.Random(0)
        base = read_cases(model_folder("minilm-fp32"))["inputs-s128"]
        variants = [base | {"input_ids": np.roll(base["input_ids"], n)} for n in range(8)]
        with Client(server.url, trust_env=False) as client:
            self.cases = [(_request(v), *client.infer("model", v).values()) for v in variants]

    async def ask(self) -> float:
        """Send one request, judge its reply, and return the seconds to an answer, if it got one."""
        request, expected = self.random.choice(self.cases)
        started = time.monotonic()
        reader, writer = await asyncio.open_connection(HOST, self.port)
        writer.write(request)
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
        if head.startswith(b"HTTP/1.1 200"):
            start = int(re.search(rb"header-content-length: (\d+)", head)[1])
            error = np.abs(np.frombuffer(body, np.float32, offset=start) - expected.ravel()).max()
            self.outcomes["right" if error <= 1e-5 * np.abs(expected).max() else "WRONG"] += 1
            return time.monotonic() - started
        self.count_refusal(head, body)
        return math.inf

    async def hang_up(self) -> None:
        _, writer = await asyncio.open_connection(HOST, self.port)
        writer.write(self.cases[0][0])
        await asyncio.sleep(self.random.random() / 2)
        writer.close()
        self.outcomes["hung up"] += 1

    async def send_giant(self, chunked: bool) -> None:
        reader, writer = await asyncio.open_connection(HOST, self.port)
        framing = b"content-length: %d" % (GIANT_MEGABYTES * 10**6)
        writer.write(HEAD % (b"transfer-encoding: chunked" if chunked else framing))
        block = b"0," * 500_000
        for _ in range(GIANT_MEGABYTES):
            writer.write(b"%x\r\n%b\r\n" % (len(block), block) if chunked else block)
            await writer.drain()
        head = await reader.readuntil(b"\r\n\r\n")
        self.count_refusal(head, await reader.readuntil(b'"}'))
        writer.close()

    def count_refusal(self, head: bytes, body: bytes) -> None:
        status = head[9:12].decode()
        clear = status == "413" or (status == "503" and b"retry-after" in head)
        self.outcomes[
            f"refused, {status}" if clear and json.loads(body)["error"] else "UNCLEAR"
        ] += 1

    async def capacity(self, seconds: float) -> float:
        async def keep_asking() -> int:
            count = 0
            while time.monotonic() < started + seconds:
                await self.ask()
                count += 1
            return count

        started = time.monotonic()
        counts = await asyncio.gather(*(keep_asking() for _ in range(16)))
        return sum(counts) / (time.monotonic() - started)

    async def flood(self, rate: float, seconds: float) -> list[asyncio.Task]:
        """Start requests on schedule, whatever became of the earlier ones."""
        tasks, sent, giants = [], 0, 0
        started = time.monotonic()
        while (elapsed := time.monotonic() - started) < seconds:
            for _ in range(int(elapsed * rate) - sent):
                action = self.hang_up if self.random.random() < HANG_UP_SHARE else self.ask
                tasks.append(asyncio.create_task(action()))
                sent += 1
            if (giants + 0.2) * GIANT_EVERY_SECONDS < elapsed:
                tasks.append(asyncio.create_task(self.send_giant(chunked=giants % 2 == 1)))
                giants += 1
            await asyncio.sleep(0.005)
        return tasks


def _request(inputs: dict[str, np.ndarray]) -> bytes:
    tensors = [
        {"name": n, "datatype": "INT64", "shape": x.shape, "data": x} for n, x in inputs.items()
    ]
    body = write_json({"inputs": tensors, "parameters": {"binary_data_output": True}})
    return HEAD % (b"content-length: %d" % len(body)) + body


def probe(server: Running, seconds: float) -> list[tuple[float, float]]:
    """Liveness latency and private memory, 20 times a second. It has a process of its own."""
    samples, end = [], time.monotonic() + seconds
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        while (started := time.monotonic()) < end:
            client.get("/v2/health/live").raise_for_status()
            samples.append((time.monotonic() - started, server.private_mib()))
            time.sleep(0.05)
    return samples


async def measure(server: Running, seconds: float, factor: float) -> bool:
    traffic = Traffic(server)
    capacity = await traffic.capacity(5)
    normal = statistics.median([await traffic.ask() for _ in range(20)])
    traffic.outcomes.clear()
    idle, heavy = server.private_mib(), costly.CostlyRequests(server.port)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(probe, server, 0).result()
        probes = pool.submit(probe, server, seconds)
        heavy_requests = asyncio.create_task(heavy.send_all())
        tasks = await traffic.flood(capacity * factor, seconds)
        await heavy_requests
        ended, finished = time.monotonic(), []
        outstanding = asyncio.gather(*tasks, return_exceptions=True)
        outstanding.add_done_callback(lambda _: finished.append(time.monotonic() - ended))
        while (latency := await traffic.ask()) > 2 * normal and time.monotonic() < ended + 30:
            await asyncio.sleep(0.02)
        recovery = time.monotonic() - ended - min(latency, 2 * normal)
        results = await outstanding
        latencies, memory = np.array(await asyncio.to_thread(probes.result)).T
    traffic.outcomes.update(type(r).__name__.upper() for r in results if isinstance(r, Exception))
    peaks = [round(part.max()) for part in np.array_split(memory, 4)]
    allowed = round(idle + (2 * costly.BUDGET + costly.RUN_LIMIT) / costly.MIB)
    liveness = np.percentile(latencies, 99)
    checks = {
        f"outcomes: {dict(traffic.outcomes)}": not any(map(str.isupper, traffic.outcomes)),
        f"liveness at the 99th percentile: {liveness * 1000:.0f} ms": liveness <= 0.25,
        f"costly requests: {dict(heavy.statuses)}": heavy.statuses.keys() <= {200, 413, 503},
        f"private MiB: {idle:.0f} idle, by quarter {peaks}, {allowed} allowed": max(peaks)
        <= allowed,
        f"latency back to about {normal * 1000:.0f} ms after {recovery:.2f} s": recovery <= 2,
    }
    print(f"MiniLM at 128 tokens: capacity {capacity:.0f}/s, {factor:g} times it for {seconds:g} s")
    print(f"The last of them was answered {finished[0]:.2f} s after the end.")
    for text, passed in checks.items():
        print("ok  " if passed else "FAIL", text)
    return all(checks.values())


def beside_a_slow_model(server: Running) -> bool:
    """MiniLM at 16 tokens, alone and while a second copy runs 64 rows of 512 again and again."""
    base = read_cases(model_folder("minilm-fp32"))["inputs-s128"]
    short = {name: x[:, :16] for name, x in base.items()}
    long = {name: np.tile(x, (64, 4)) for name, x in base.items()}
    done = threading.Event()

    def median() -> float:
        times = []
        for _ in range(100):
            started = time.monotonic()
            client.infer("model", short)
            times.append(time.monotonic() - started)
            time.sleep(0.01)
        return statistics.median(times) * 1000

    def keep_busy() -> None:
        while not done.is_set():
            client.infer("slow", long)

    with Client(server.url, trust_env=False) as client, ThreadPoolExecutor(1) as pool:
        alone, slow = median(), pool.submit(keep_busy)
        time.sleep(0.5)
        beside = median()
        done.set()
        slow.result()
    passed = beside <= 4 * alone
    print(
        "ok  " if passed else "FAIL", f"{alone:.1f} ms alone, {beside:.1f} ms beside a slow model"
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--factor", type=float, default=10)
    options = parser.parse_args()
    most_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 2**16)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as temporary:
        folder, minilm = (
            costly.write_models(Path(temporary)),
            model_folder("minilm-fp32") / "model.onnx",
        )
        # Each of its requests is one long run.
        (folder / "slow.onnx").symlink_to(minilm)
        (folder / "slow.toml").write_text('batching = false\nmax_run_memory = "4GiB"')
        with tenserve(f"model={minilm}", folder, *costly.FLAGS) as server:
            passed = asyncio.run(measure(server, options.seconds, options.factor))
            passed &= beside_a_slow_model(server)
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
