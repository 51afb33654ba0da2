"""Guesses at the axis that carries the batch in each input. Names only order the guesses."""

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import TypeAlias

from tenserve_engine.ir import Expr, Value

Axes: TypeAlias = tuple[int | None, ...]

_MAX_HYPOTHESES = 48


def plausible_axes(inputs: Sequence[Value]) -> list[Axes]:
    """An axis or None for each input, the likeliest choice first."""
    names = [_open_dimensions(value) for value in inputs]
    guesses = dict.fromkeys(islice(_guesses(names), _MAX_HYPOTHESES))
    return [axes for axes in guesses if any(axis is not None for axis in axes)]


def _open_dimensions(value: Value) -> dict[int, str]:
    """The names of the axes of open size; those that speak of a batch come first."""
    names = [(i, str(dim)) for i, dim in enumerate(value.shape or ()) if isinstance(dim, Expr)]
    return dict(sorted(names, key=lambda item: "batch" not in item[1].lower()))


def _guesses(names: list[dict[int, str]]) -> Iterator[Axes]:
    options: list[list[int | None]] = [[*axes, None] for axes in names]
    likeliest = tuple(choices[0] for choices in options)
    yield likeliest

    for name in islice(dict.fromkeys(name for axes in names for name in axes.values()), 4):
        named = tuple(next((i for i in axes if axes[i] == name), None) for axes in names)
        yield named
        yield tuple(b if a is None else a for a, b in zip(named, likeliest, strict=True))

    for position, choices in enumerate(options):
        for choice in choices[1:]:
            yield (*likeliest[:position], choice, *likeliest[position + 1 :])

    yield from product(*options)
