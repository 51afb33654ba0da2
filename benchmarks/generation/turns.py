"""The workload, and its timing in turns with the peers, for the library and the server alike."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.generation.peers import Peer, Timed
from tenserve_engine import available_threads

PROMPT, STEPS, STREAMS, LONG_PROMPT = 128, 128, 8, 2000
# An engine's threads spin for a while after a run, and would slow the next one's turn.
_SETTLING_SECONDS = 0.2
_seeds = count()

Engine = Callable[[list[int], int], Timed]


def new_prompt(length: int) -> list[int]:
    """Ids that no earlier prompt began with, so that nothing comes from a cache."""
    return list(np.random.default_rng(next(_seeds)).integers(3, 30_000, length).tolist())


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="an export, with model.onnx")
    parser.add_argument("--genai", metavar="PYTHON", help="a Python that has onnxruntime-genai")
    parser.add_argument("--llama", nargs=2, metavar=("PYTHON", "GGUF"), help="for llama.cpp")
    parser.add_argument("--threads", type=int, default=available_threads())
    parser.add_argument("--turns", type=int, default=7)
    return parser


def compare(arguments: argparse.Namespace, ours: Engine, together: Callable[[], float]) -> Timed:
    """Print the rates, and give our median times. `together` gives the rate of several streams."""
    peers = {"onnxruntime-genai": (arguments.genai, arguments.folder)} if arguments.genai else {}
    peers |= {"llama.cpp": arguments.llama} if arguments.llama else {}
    with ExitStack() as processes:
        engines = {"tenserve": ours}
        for name, (python, model) in peers.items():
            engines[name] = peer = Peer(name, python, model, arguments.threads)
            processes.callback(peer.close)
        times = _in_turns(engines, arguments.turns)
    own = times["tenserve"]
    print(f"{arguments.threads} threads, a prompt of {PROMPT} tokens and then {STEPS} steps\n")
    print("| Tokens a second | Prompt | tenserve over it | Steps | tenserve over it |")
    print("|---|--:|--:|--:|--:|")
    for name, (_, prompt, step) in times.items():
        cells = f"{PROMPT / prompt:.0f} | {prompt / own.prompt_seconds:.2f}"
        print(f"| {name} | {cells} | {1 / step:.0f} | {step / own.step_seconds:.2f} |")
    rate = statistics.median(together() for _ in range(min(arguments.turns, 3)))
    print(f"\n{STREAMS} streams together: {rate:.0f} tokens a second")
    if peers:
        best = min(times[name].step_seconds for name in peers)
        print(f"That is {rate * best:.2f} times the faster peer's single rate")
    return own


def report_gaps(gaps: Sequence[float], step_seconds: float) -> None:
    usual, rare = np.percentile(gaps, [50, 99]) / step_seconds
    print(
        f"While a prompt of {LONG_PROMPT:,} tokens is read, in {sum(gaps):.1f} s, another stream's "
        f"tokens are {usual:.1f} steps apart, and {rare:.1f} at the 99th percentile"
    )


def _in_turns(engines: dict[str, Engine], turns: int) -> dict[str, Timed]:
    """Each engine's median times. The first turn warms up, and a noisy machine slows all alike."""
    runs: dict[str, list[Timed]] = {name: [] for name in engines}
    for _ in range(turns + 1):
        prompt = new_prompt(PROMPT)
        for name, engine in engines.items():
            time.sleep(_SETTLING_SECONDS)
            runs[name].append(engine(prompt, STEPS + 1))
    return {
        name: Timed([], *np.median([run[1:] for run in own[1:]], 0)) for name, own in runs.items()
    }
