"""A thousand generations with hang-ups, timeouts and reloads: python -m benchmarks.generation.soak

It exits with 1 if a patient request fails, if the cache is not empty after, or if memory grows.
"""

import argparse
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import httpx

from benchmarks.generation.streams import Refused, stream
from benchmarks.serving.processes import Running, tenserve

ROUNDS, CALLERS = 5, 12
MOST_GROWTH_MIB = 16


def one_request(server: Running, model: str, number: int) -> str:
    dice = random.Random(number)
    prompt = [
        *range(3, dice.choice([4, 40, 90])),
        *dice.choices(range(3, 300), k=dice.randint(1, 12)),
    ]
    ask = partial(stream, server, model, prompt, temperature=0.8, top_p=0.9, seed=number)
    kind = dice.choice(["finished", "finished", "hung up", "timed out"])
    try:
        if kind == "finished":
            list(ask(max_tokens=dice.randint(1, 8)))
        elif kind == "hung up":
            with closing(ask(max_tokens=200)) as events:
                next(events)
        else:
            list(ask(max_tokens=400, parameters={"timeout": dice.randint(1, 30_000)}))
            return "finished"
    except Refused as error:
        return kind if kind == "timed out" and "timeout" in str(error) else f"failed: {error}"
    return kind


def gauge(server: Running, start: str, end: str = "") -> float:
    lines = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
    (line,) = (line for line in lines if line.startswith(start) and end in line)
    return float(line.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an export")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--max-kv-cache", default="32MiB", help="small enough to fill at once")
    arguments = parser.parse_args()
    model, each = arguments.folder.resolve().name, arguments.requests // ROUNDS
    outcomes: Counter[str] = Counter()
    memory = []
    with (
        tenserve(arguments.folder, "--max-kv-cache", arguments.max_kv_cache) as server,
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        for turn in range(ROUNDS):
            numbers = range(turn * each, (turn + 1) * each)
            results = pool.map(partial(one_request, server, model), numbers)
            if turn:
                url = f"{server.url}/v2/repository/models/{model}/load"
                httpx.post(url, trust_env=False, timeout=300).raise_for_status()
            outcomes.update(results)
            memory.append(server.private_mib())
        time.sleep(1)
        used = gauge(server, "tenserve_kv_cache_bytes", 'state="used"')
        pending = gauge(server, "tenserve_pending_bytes")
    print(dict(outcomes))
    print("Private memory after each fifth, MiB:", ", ".join(f"{size:.0f}" for size in memory))
    checks = {
        "only hang-ups and timeouts ended early": not any("failed" in kind for kind in outcomes),
        "the cache and the byte budget are empty": used == pending == 0,
        "memory is flat from the first reload on": memory[-1] - memory[1] < MOST_GROWTH_MIB,
    }
    for text, passed in checks.items():
        print("ok  " if passed else "FAIL", text)
    raise SystemExit(not all(checks.values()))


main()
