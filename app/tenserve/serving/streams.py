"""Runs a request's generations through the service, and gives their text as it comes."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence

from tenserve.serving.request import Request
from tenserve.serving.scheduling.generation_lane import MAX_UNREAD_TOKENS, GenerationTicket
from tenserve.tasks.generation import Completion, Delta


async def generate(
    request: Request, completions: Sequence[Completion]
) -> AsyncGenerator[tuple[int, Delta], None]:
    """Each completion's index with what has been added to it, until all have finished.

    Generation keeps only a little ahead of the consumer. Closing this frees the cache.
    """
    lane, usage, news = request.model.generations, request.usage, asyncio.Event()
    assert lane is not None, "the model generates"
    arrived, usage.first_queued = request.caller.arrived, time.monotonic()
    tickets = [
        GenerationTicket(
            each.prompt.tokens, each.prompt.options, request.priority, arrived, news.set
        )
        for each in completions
    ]
    request.enqueue(lane, tickets)
    try:
        request.watch()
        while not all(completion.finish for completion in completions):
            await news.wait()
            news.clear()
            for index, (ticket, completion) in enumerate(zip(tickets, completions, strict=True)):
                if ticket.error:
                    raise ticket.error
                is_over = ticket.settled.done()
                if completion.finish or not (ticket.generation and (ticket.unread or is_over)):
                    continue
                tokens, ticket.unread = ticket.unread, []
                if len(tokens) >= MAX_UNREAD_TOKENS:
                    request.wake(lane)
                completion.reused = ticket.generation.reused
                completion.echoed = ticket.generation.echoed
                delta = completion.extend(tokens, is_over=is_over)
                if delta.finish:
                    ticket.settle()
                yield index, delta
    finally:
        request.withdraw(lane, tickets)
    usage.rows += len(tickets)
    usage.seconds_queued += tickets[0].started - usage.first_queued
    usage.seconds_computed += tickets[0].computed
    usage.last_answered = time.monotonic()
