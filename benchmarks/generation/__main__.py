"""Times generation in process, beside its peers: python -m benchmarks.generation FOLDER"""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import tenserve_engine
from benchmarks.engine.timing import seconds_of
from benchmarks.generation.peers import timed
from benchmarks.generation.turns import (
    LONG_PROMPT,
    PROMPT,
    STEPS,
    STREAMS,
    argument_parser,
    compare,
    new_prompt,
    report_gaps,
)
from tenserve_engine import GenerateOptions, Generation, Generator, Token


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


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--contexts", type=int, nargs="*", default=[128, 1024, 4096])
    arguments = parser.parse_args()
    folder, threads = arguments.folder, arguments.threads
    generator = tenserve_engine.load(folder / "model.onnx", threads=threads).generator()
    ours = compare(
        arguments,
        partial(timed, partial(greedy, generator)),
        lambda: STREAMS / step_seconds(generator, STEPS, *[PROMPT] * STREAMS),
    )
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
    if arguments.contexts:
        report_gaps(gaps_during_a_long_prompt(generator), ours.step_seconds)


main()
