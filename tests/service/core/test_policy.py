"""The sharing of threads and memory, as tables."""

import math

import pytest

from tenserve.serving.scheduling.policy import (
    Capacity,
    Demand,
    Running,
    Start,
    next_start,
    share_threads,
)

NOW = 100.0
MEMORY = 2**32
NEVER = math.inf


def run(lane, threads=1, age=0.0, memory=0):
    return Running(lane, threads, memory, NOW - age)


def wide(**fields):
    return Demand(**{"threads": 64} | fields)


THREADS = {
    "a lone run gets the one thread": (1, [], {"a": wide()}, ("a", 1, 1)),
    "a lone run gets both threads": (2, [], {"a": wide()}, ("a", 2, 1)),
    "a lone run gets all 64": (64, [], {"a": wide()}, ("a", 64, 1)),
    "a run holds only what it can use": (64, [], {"a": Demand(threads=3)}, ("a", 3, 1)),
    "the first in turn goes first": (1, [], {"b": wide(), "a": wide()}, ("b", 1, 1)),
    "two lanes halve two threads": (2, [], {"a": wide(), "b": wide()}, ("a", 1, 1)),
    "two lanes halve 64": (64, [], {"a": wide(), "b": wide()}, ("a", 32, 1)),
    "a long queue is not spread over one thread": (1, [], {"a": wide(runs=4)}, ("a", 1, 1)),
    "a long queue is spread over two": (2, [], {"a": wide(runs=4)}, ("a", 1, 2)),
    "a long queue is spread over 64": (64, [], {"a": wide(runs=4)}, ("a", 16, 4)),
    "a free thread takes a second run": (2, [run("a")], {"a": wide()}, ("a", 1, 1)),
    "a batch grows behind its lane's run": (2, [run("a", 2)], {"a": wide()}, NOW + 0.25),
    "but not behind a long one": (2, [run("a", 2, age=1)], {"a": wide()}, ("a", 1, 1)),
    "another lane takes a thread at once": (2, [run("a", 2)], {"b": wide()}, ("b", 1, 1)),
    "one of 64 too": (64, [run("a", 64)], {"b": wide()}, ("b", 1, 1)),
    "on one thread it waits for a short run": (1, [run("a")], {"b": wide()}, NOW + 0.01),
    "and shares with a long one": (1, [run("a", age=1)], {"b": wide()}, ("b", 1, 1)),
    "one lane cannot take every place": (1, [run("a", age=1)] * 2, {"a": wide()}, NEVER),
    "so another finds one": (1, [run("a", age=1)] * 2, {"a": wide(), "b": wide()}, ("b", 1, 1)),
    "places do run out": (2, [run("a", age=1), run("b", age=1)] * 2, {"c": wide()}, NEVER),
    "on 64 threads too": (64, [run(n, age=1) for n in range(128)], {"c": wide()}, NEVER),
    "a delay is kept": (64, [], {"a": wide(not_before=NOW + 3)}, NOW + 3),
    "and holds nobody up": (2, [], {"a": wide(not_before=NOW + 3), "b": wide()}, ("b", 2, 1)),
    "nothing waits": (2, [], {}, NEVER),
}


@pytest.mark.parametrize(
    ("threads", "running", "demands", "expected"), THREADS.values(), ids=THREADS
)
def test_what_starts_next(threads, running, demands, expected):
    start = next_start(Capacity(threads, MEMORY), running, demands, NOW)
    actual = (start.lane, start.threads, start.spread) if isinstance(start, Start) else start
    assert actual == expected


HALF = run("x", memory=MEMORY // 2, age=1)
SMALL = Capacity(2, MEMORY).small_run
MEMORY_CASES = {
    "a run gets room to grow": ([], {"a": Demand()}, ("a", MEMORY // 2)),
    "or what it needs": ([], {"a": Demand(memory=MEMORY)}, ("a", MEMORY)),
    "even more than there is, alone": ([], {"a": Demand(memory=2 * MEMORY)}, ("a", 2 * MEMORY)),
    "the next gets less": ([HALF], {"a": Demand()}, ("a", MEMORY // 4)),
    "one that does not fit waits": ([HALF], {"a": Demand(memory=MEMORY)}, NEVER),
    "a large one behind it too": (
        [HALF],
        {"a": Demand(memory=MEMORY), "b": Demand(memory=MEMORY // 4)},
        NEVER,
    ),
    "a small one does not": ([HALF], {"a": Demand(memory=MEMORY), "b": Demand()}, ("b", SMALL)),
    "nor do small ones hold it up": (
        [run("b", memory=SMALL)],
        {"a": Demand(memory=MEMORY)},
        ("a", MEMORY),
    ),
}


@pytest.mark.parametrize(
    ("running", "demands", "expected"), MEMORY_CASES.values(), ids=MEMORY_CASES
)
def test_runs_share_the_memory(running, demands, expected):
    start = next_start(Capacity(2, MEMORY), running, demands, NOW)
    assert ((start.lane, start.memory) if isinstance(start, Start) else start) == expected


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_runs_never_hold_much_more_than_the_limit(threads):
    capacity, running = Capacity(threads, MEMORY), []
    while isinstance(start := next_start(capacity, running, {len(running): wide()}, NOW), Start):
        running.append(run(start.lane, start.threads, age=1, memory=start.memory))
    assert len(running) == capacity.max_runs
    assert sum(each.memory for each in running) <= MEMORY * 17 / 16


@pytest.mark.parametrize(
    ("threads", "usable", "shares"),
    [
        (1, [8], [1]),
        (1, [8, 8], [1, 1]),
        (2, [8], [2]),
        (2, [8, 8], [1, 1]),
        (2, [8, 8, 8], [1, 1, 1]),
        (64, [64, 1], [63, 1]),
        (64, [64, 4, 64], [30, 4, 30]),
        (64, [2, 3], [2, 3]),
        (64, [], []),
    ],
)
def test_shares_of_the_threads(threads, usable, shares):
    assert share_threads(threads, usable) == shares
