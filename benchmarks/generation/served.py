"""Times generation over HTTP, beside peers in process: python -m benchmarks.generation.served"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np

from benchmarks.generation.peers import Timed
from benchmarks.generation.streams import stream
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
from benchmarks.serving.processes import Running, tenserve


def one_stream(server: Running, model: str, prompt: list[int], count: int) -> Timed:
    started = time.perf_counter()
    times = list(stream(server, model, prompt, max_tokens=count))
    return Timed([], times[0] - started, (times[-1] - times[0]) / (count - 1))


def streams_together(server: Running, model: str) -> float:
    """New tokens a second, from the first that any stream gets to the last.

    Their prompts share a prefix, so that they start within a step or two of each other.
    """
    prompt = new_prompt(PROMPT)
    list(stream(server, model, prompt, max_tokens=1))

    def times(seed: int) -> list[float]:
        return list(stream(server, model, [*prompt[:-1], seed], max_tokens=STEPS + 1))

    with ThreadPoolExecutor(STREAMS) as pool:
        arrivals = list(pool.map(times, range(3, 3 + STREAMS)))
    return STREAMS * STEPS / (max(own[-1] for own in arrivals) - min(own[0] for own in arrivals))


def gaps_during_a_long_prompt(server: Running, model: str) -> list[float]:
    # With log probabilities, every token has an event, even one that ends no character.
    talking = stream(server, model, new_prompt(PROMPT), max_tokens=2000, logprobs=0)
    with closing(talking), ThreadPoolExecutor(1) as pool:
        times = list(islice(talking, 16))[-1:]
        long = pool.submit(list, stream(server, model, new_prompt(LONG_PROMPT), max_tokens=1))
        while not long.done():
            times.append(next(talking))
        long.result()
    return list(np.diff(times))


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    model = arguments.folder.resolve().name
    with tenserve(arguments.folder, "--threads", arguments.threads) as server:
        ours = compare(
            arguments, partial(one_stream, server, model), partial(streams_together, server, model)
        )
        report_gaps(gaps_during_a_long_prompt(server, model), ours.step_seconds)


main()
