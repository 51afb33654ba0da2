"""Times generation in process, beside its peers: python -m benchmarks.generation FOLDER"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

import tenserve_engine
from benchmarks.engine.timing import seconds_of
from benchmarks.generation.peers import Peer, Timed, timed
from tenserve_engine import GenerateOptions, Generation, Generator, Token

PROMPT, STEPS, STREAMS = 128, 128, 8
CONTEXTS, LONG_PROMPT = (128, 1024, 4096), 2000
# An engine's threads spin for a while after a run, and would slow the next one's turn.
_SETTLING_SECONDS = 0.2
_seeds = count()


def new_prompt(length: int) -> list[int]:
    """Ids that no earlier prompt began with, so that nothing comes from a cache."""
    return list(np.random.default_rng(next(_seeds)).integers(3, 30_000, length).tolist())


def begin(generator: Generator, prompt: list[int], tokens: int) -> Generation:
    generation = generator.add(prompt, GenerateOptions(max_tokens=tokens))
    assert generation is not None
    return generation


def greedy(generator: Generator, prompt: list[int], tokens: int) -> Iterator[int]:
    generation = begin(generator, prompt, tokens)
    while not generation.finished:
        for token in generator.step([generation]).values():
            assert isinstance(token, Token), token
            yield token.id


def past_their_prompts(generator: Generator, *lengths: int) -> list[Generation]:
    generations = [begin(generator, new_prompt(length), 4 * STEPS) for length in lengths]
    for generation in generations:
        while not generator.step([generation]):
            pass
    return generations


def step_seconds(generator: Generator, steps: int, *contexts: int) -> float:
    """The median step of sequences that start at these lengths."""
    generations = past_their_prompts(generator, *contexts)
    times = [seconds_of(partial(generator.step, generations)) for _ in range(steps)]
    for generation in generations:
        generator.drop(generation)
    return statistics.median(times)


def gaps_during_a_long_prompt(generator: Generator) -> list[float]:
    """The seconds between one sequence's tokens while another's prompt is read."""
    (talking,) = past_their_prompts(generator, PROMPT)
    for _ in range(8):
        generator.step([talking])
    long, gaps = begin(generator, new_prompt(LONG_PROMPT), 1), []
    while not long.finished and not talking.finished:
        gaps.append(seconds_of(partial(generator.step, [talking, long])))
    generator.drop(talking)
    generator.drop(long)
    return gaps


def memory_bandwidth(threads: int) -> float:
    """The best rate, in bytes a second, at which these threads read half a gigabyte."""
    matrix, vector = np.ones((2**14, 2**13), np.float32), np.ones(2**13, np.float32)
    with ThreadPoolExecutor(threads) as pool:
        parts = np.array_split(matrix, threads)
        ways = [lambda: matrix @ vector, lambda: list(pool.map(np.max, parts))]
        return matrix.nbytes / min(seconds_of(way) for way in ways for _ in range(8))


def in_turns(engines: dict[str, Callable[[list[int], int], Timed]], turns: int) -> dict[str, Timed]:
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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an export, with model.onnx")
    parser.add_argument("--genai", metavar="PYTHON", help="a Python that has onnxruntime-genai")
    parser.add_argument("--llama", nargs=2, metavar=("PYTHON", "GGUF"), help="for llama.cpp")
    parser.add_argument("--threads", type=int, default=tenserve_engine.available_threads())
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--contexts", type=int, nargs="*", default=CONTEXTS)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    folder, threads = arguments.folder, arguments.threads
    generator = tenserve_engine.load(folder / "model.onnx", threads=threads).generator()
    peers = {}
    if arguments.genai:
        peers["onnxruntime-genai"] = arguments.genai, folder
    if arguments.llama:
        peers["llama.cpp"] = arguments.llama
    with ExitStack() as processes:
        engines: dict[str, Callable[[list[int], int], Timed]] = {}
        engines["tenserve"] = partial(timed, partial(greedy, generator))
        for name, (python, model) in peers.items():
            engines[name] = peer = Peer(name, python, model, threads)
            processes.callback(peer.close)
        times = in_turns(engines, arguments.turns)

    ours = times["tenserve"]
    print(f"{threads} threads, a prompt of {PROMPT} tokens and then {STEPS} steps\n")
    print("| Tokens a second | Prompt | tenserve over it | Steps | tenserve over it |")
    print("|---|--:|--:|--:|--:|")
    for name, (_, prompt, step) in times.items():
        cells = f"{PROMPT / prompt:.0f} | {prompt / ours.prompt_seconds:.2f}"
        print(f"| {name} | {cells} | {1 / step:.0f} | {step / ours.step_seconds:.2f} |")
    together = STREAMS / step_seconds(generator, STEPS, *[PROMPT] * STREAMS)
    print(f"\n{STREAMS} streams together: {together:.0f} tokens a second")
    if peers:
        best = min(times[name].step_seconds for name in peers)
        print(f"That is {together * best:.2f} times the faster peer's single rate")

    size = sum(path.stat().st_size for path in folder.glob("model.onnx*"))
    bandwidth = memory_bandwidth(threads)
    print(
        f"Memory delivers {bandwidth / 1e9:.1f} GB/s, so reading the file's {size / 1e6:.0f} MB "
        f"for each token allows {bandwidth / size:.0f} a second. "
        f"Steps reach {size / bandwidth / ours.step_seconds:.0%} of that"
    )
    for context in arguments.contexts:
        seconds = step_seconds(generator, 32, context)
        print(f"A step at a context of {context:,}: {seconds * 1e3:.1f} ms")
    if arguments.contexts and generator.context > LONG_PROMPT:
        steps = np.percentile(gaps_during_a_long_prompt(generator), [50, 99]) / ours.step_seconds
        print(
            f"While a prompt of {LONG_PROMPT:,} tokens is read, another stream's tokens are "
            f"{steps[0]:.1f} steps apart, and {steps[1]:.1f} at the 99th percentile"
        )


main()
