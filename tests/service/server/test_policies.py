"""The scheduler's decisions, without its threads."""

import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

from tenserve.errors import Overloaded
from tenserve.serving.model import Report, ServedModel
from tenserve.serving.repository.config import ModelConfig
from tenserve.serving.repository.discovery import ModelFile
from tenserve.serving.scheduling.tickets import Call, Ticket
from tenserve.serving.statistics import Statistics
from tenserve_engine import Batching, load
from tests.support.oracle import parse

SUM = "g (float[n, m] a, float[k, m] b) => (float[?, m] y) { y = Add(a, b) }"


def served(text=SUM, batching=None, **limits):
    engine = load(parse(text))
    if batching:
        engine.batching = batching
    return ServedModel(ModelFile("m", 1, Path()), engine, ModelConfig(**limits), Statistics())


def enqueue(model, *shapes):
    """A request for each shape, or for each pair of them where its inputs differ."""
    for shape in shapes:
        pair = shape if isinstance(shape[0], tuple) else (shape, shape)
        inputs = {name: np.ones(s, np.float32) for name, s in zip("ab", pair, strict=True)}
        ticket = Ticket(Call(inputs, model.output_names), Future(), 0, (0, 0))
        ticket.classify(model.batching)
        model.queue.append(ticket)


def plan(model):
    return [(model.queue.index(t), start, stop) for t, start, stop in model.peek()[0].pieces]


@pytest.mark.parametrize(
    ("shapes", "pieces"),
    [
        ([(1, 2), (1, 3), (2, 2)], [(0, 0, 1), (2, 0, 2)]),
        ([(4, 2), (3, 2), (1, 2)], [(0, 0, 4)]),
        ([(7, 2), (1, 2)], [(0, 0, 4)]),
        ([(0, 2), (0, 2)], [(0, 0, 1)]),
        ([(2**31, 0)], [(0, 0, 1)]),
        ([((9, 2), (1, 2)), (1, 2)], [(0, 0, 1)]),
        ([(1, 2), ((1, 2), (2, 2)), (1, 2)], [(0, 0, 1), (2, 0, 1)]),
    ],
    ids=[
        "equal shapes",
        "no overtaking",
        "even cut",
        "no rows",
        "empty rows",
        "broadcast",
        "broadcast behind",
    ],
)
def test_the_next_batch(shapes, pieces):
    model = served(max_batch_size=6)
    enqueue(model, *shapes)
    assert plan(model) == pieces


@pytest.mark.parametrize(("seconds_a_row", "rows"), [(None, 8), (0.001, 40), (0.019, 10), (5, 2)])
def test_batches_are_bounded_in_time(seconds_a_row, rows):
    model = served(max_batch_ms=200)
    enqueue(model, *[(1, 2)] * 40)
    if seconds_a_row:
        model.costs.record(model.peek()[0].kind, 1, seconds_a_row)
    assert len(plan(model)) == rows


def test_a_burst_may_queue_but_lasting_overload_may_not(monkeypatch):
    def has_room(waiting, now):
        model.queue = [None] * waiting
        monkeypatch.setattr(time, "monotonic", lambda: now)
        try:
            model.check_room()
        except Overloaded:
            return False
        return True

    model = served(max_queue_ms=1000)
    model.seconds_per_request = 0.1
    moments = [(127, 10), (128, 10), (11, 10.5), (9, 11), (11, 11.4), (100, 13)]
    assert [has_room(*moment) for moment in moments] == [True, False, False, True, False, True]


def test_a_wrong_proof_is_caught_before_any_answer_is_split():
    text = "g (float[n, m] a, float[n, m] b) => (float[?, m] y) { y = Concat<axis = 0>(a, b) }"
    model = served(text, Batching(True, "a mistake", {"a": 0, "b": 0}, {"y": 0}))
    enqueue(model, (1, 2), (2, 2))
    report = Report()
    model.run_to_the_end(model.peek()[0], 1, report)
    assert [result["y"].shape for _, result in report.outcomes] == [(2, 2), (4, 2)]
    assert model.batching is None


def test_a_fault_of_ours_is_logged_and_not_shown(caplog):
    def broken(*_, **__):
        raise KeyError("a secret")

    model = served()
    model.engine.run = broken
    enqueue(model, (1, 2))
    report = Report()
    model.run_to_the_end(model.peek()[0], 1, report)
    ((_, error),) = report.outcomes
    assert (error.reason, "secret" in str(error), "secret" in caplog.text) == (
        "internal",
        False,
        True,
    )
