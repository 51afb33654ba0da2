"""A row lane's decisions, with no server, thread or clock."""

import asyncio
import functools

import numpy as np
import pytest

from tenserve.errors import Overloaded
from tenserve.serving.budget import Budget, Hold
from tenserve.serving.calls import Call
from tenserve.serving.scheduling.admission import Admission
from tenserve.serving.scheduling.joining import Concat
from tenserve.serving.scheduling.policy import Start
from tenserve.serving.scheduling.row_lane import RowLane
from tenserve.serving.statistics import Statistics
from tenserve.settings import ModelLimits
from tenserve_engine import Batching, OutOfMemory, RunCancelled, ThreadShare, load
from tests.support.oracle import parse

SUM = "g (float[n, m] a, float[k, m] b) => (float[?, m] y) { y = Add(a, b) }"


def on_a_loop(test):
    """Tickets hold futures, which need a loop."""

    async def run(arguments):
        test(**arguments)

    return functools.wraps(test)(lambda **arguments: asyncio.run(run(arguments)))


class Bench:
    def __init__(self, text=SUM, batching=None, threads=1, budget=2**30, **limits):
        self.engine = load(parse(text))
        self.engine.prepare()
        if batching:
            self.engine.batching = batching
        self.lane = RowLane(
            "m", self.engine, [Concat(self.engine)], ModelLimits(**limits), Statistics(), threads
        )
        self.budget, self.tickets = Budget(budget), []

    def offer(self, *shapes):
        """A call for each shape, or for each pair of them where its inputs differ."""
        for shape in shapes:
            pair = shape if isinstance(shape[0], tuple) else (shape, shape)
            inputs = {name: np.ones(s, np.float32) for name, s in zip("ab", pair, strict=True)}
            ticket = self.lane.ticket(Call(inputs, frozenset("y")), Hold(self.budget), 5, 0)
            self.tickets.append(ticket)
            self.lane.offer(ticket)

    def take(self, threads=1):
        return self.lane.take(Start(self.lane, threads, 2**40, 1), 0)

    def plan(self, threads=1):
        pieces = self.take(threads).batch.pieces
        return [(self.tickets.index(ticket), rows.start, rows.stop) for ticket, rows in pieces]

    def drain(self):
        batches = []
        while self.lane.demand(0):
            work = self.take()
            work.run(ThreadShare(1))
            work.finish()
            batches.append(work.batch)
        return batches

    def fail_with(self, error):
        def broken(*_, **__):
            raise error

        self.engine.run = broken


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
@on_a_loop
def test_the_next_batch(shapes, pieces):
    bench = Bench(max_batch_size=6)
    bench.offer(*shapes)
    assert bench.plan() == pieces


@pytest.mark.parametrize(
    ("thread_seconds_a_row", "threads", "rows"),
    [(None, 1, 8), (0.001, 1, 40), (0.019, 1, 10), (0.019, 2, 21), (5, 1, 2), (1, 64, 12)],
)
@on_a_loop
def test_a_batch_is_sized_for_the_threads_that_it_gets(thread_seconds_a_row, threads, rows):
    bench = Bench(max_batch_ms=200, threads=64)
    bench.offer(*[(1, 2)] * 40)
    if thread_seconds_a_row:
        bench.lane.costs.record(bench.tickets[0].kind, 1, thread_seconds_a_row)
    assert len(bench.plan(threads)) == rows


@on_a_loop
def test_a_run_costs_the_time_of_all_its_threads(monkeypatch):
    bench = Bench(threads=32)
    bench.offer((1, 2))
    monkeypatch.setattr("time.thread_time", iter([0, 0.0009]).__next__)
    work = bench.take(32)
    work.run(ThreadShare(32))
    work.finish()
    bench.offer((1, 2))
    assert bench.lane.costs.thread_seconds(bench.tickets[0].kind, 1) == pytest.approx(0.0288)
    assert not bench.lane.run_on_loop(0)


def test_a_burst_may_queue_but_lasting_overload_may_not():
    def has_room(waiting, now):
        try:
            admission.check(waiting, now)
        except Overloaded:
            return False
        return True

    admission = Admission("m", ModelLimits(max_queue_ms=1000))
    admission.record(0.1)
    moments = [(127, 10), (128, 10), (11, 10.5), (9, 11), (11, 11.4), (100, 13)]
    assert [has_room(*moment) for moment in moments] == [True, False, False, True, False, True]


@pytest.mark.parametrize("shapes", [[(1, 2), (2, 2), (3, 2), (1, 2)], [(9, 2), (1, 2)]])
@on_a_loop
def test_after_a_wrong_proof_every_call_runs_whole_and_alone(shapes):
    text = "g (float[n, m] a, float[n, m] b) => (float[?, m] y) { y = Concat<axis = 0>(a, b) }"
    bench = Bench(text, Batching(True, "a mistake", {"a": 0, "b": 0}, {"y": 0}), max_batch_size=4)
    bench.offer(*shapes)
    assert len(bench.drain()) == 1 + len(shapes)
    assert [t.results[0]["y"].shape for t in bench.tickets] == [(2 * n, 2) for n, _ in shapes]
    assert not bench.lane.joiners


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (KeyError("a secret"), "internal"),
        (IndexError("a secret"), "internal"),
        (MemoryError("a secret"), "unavailable"),
        (OutOfMemory("a secret"), "unavailable"),
    ],
)
@on_a_loop
def test_a_fault_that_is_not_the_callers_is_logged_and_not_shown(error, reason, caplog):
    bench = Bench()
    bench.fail_with(error)
    bench.offer((1, 2))
    bench.drain()
    told = bench.tickets[0].error
    assert (told.reason, "secret" in str(told), "secret" in caplog.text) == (reason, False, True)


@on_a_loop
def test_a_timeout_is_not_multiplied_by_the_size_of_the_batch():
    bench = Bench(run_timeout=8)
    bench.fail_with(RunCancelled())
    bench.offer(*[(1, 2)] * 8)
    assert sum(min(batch.timeout, 8) for batch in bench.drain()) == 10
    assert {ticket.error.reason for ticket in bench.tickets} == {"timeout"}


@on_a_loop
def test_a_call_without_room_for_its_outputs_lets_others_by_and_then_fails():
    bench = Bench(budget=2**20, max_queue_ms=500)
    bench.offer((1, 2**17), (1, 2**17), (1, 2))
    assert [bench.plan(), bench.plan()] == [[(0, 0, 1)], [(2, 0, 1)]]
    assert bench.lane.demand(0.4).not_before > 0.4 and not bench.tickets[1].settled.done()
    bench.lane.demand(0.6)
    assert bench.tickets[1].error.reason == "overloaded"
