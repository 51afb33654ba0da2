"""Runs a task's steps through the service, a window at a time."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tenserve.serving.calls import Answer, Call
from tenserve.serving.request import Request
from tenserve.tasks.steps import Step, next_window
from tenserve.wire.datatypes import TEXT

T = TypeVar("T")
U = TypeVar("U")


@dataclass(slots=True)
class Results(Generic[T]):
    """The encoded answers of a request's steps, in order."""

    answers: list[T] = field(default_factory=list)
    tokens: int = 0
    truncated: list[int] = field(default_factory=list)
    """The indices of the texts that were cut."""
    warning: str | None = None
    """The first warning that a step gave."""


async def run_steps(
    request: Request, steps: Iterator[Step[T]], encode: Callable[[T], U], *, quick: bool = False
) -> Results[U]:
    """Run steps and gather their answers. Other requests can run between any two windows.

    Each answer is passed through `encode` at once, and only that is kept. If the request is
    `quick`, making and finishing its steps is too little work for a thread.
    """
    results: Results[U] = Results()
    is_large = not quick and any(spec.dtype == TEXT for spec in request.model.inputs)

    def advance(window: list[Step[T]], answers: Sequence[Answer]) -> list[Step[T]]:
        for step, answer in zip(window, answers, strict=True):
            if step.truncated:
                results.truncated.append(len(results.answers))
            results.warning = results.warning or step.warning
            results.tokens += step.tokens
            results.answers.append(encode(step.finish(answer.values)))
            request.release(answer.size)
            request.reserve(sys.getsizeof(results.answers[-1]))
        return next_window(steps, request.model.threads)

    window = await request.compute(advance, [], [], quick=quick)
    while window:
        calls = [Call(step.inputs, is_large=is_large) for step in window]
        window = await request.compute(advance, window, await request.infer_all(calls), quick=quick)
    return results


async def check_steps(request: Request, steps: Iterator[Step[T]]) -> None:
    """Make every step and run none, so that a bad input far down a list is refused early."""
    while await request.compute(next_window, steps, request.model.threads):
        pass
