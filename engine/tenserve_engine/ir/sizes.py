"""Arithmetic on sizes that are known. `dims` has the symbolic kind."""

from typing import TypeAlias

Ints: TypeAlias = tuple[int, ...]


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_divide(size, multiple) * multiple


def runs(count: int, longest: int) -> list[slice]:
    """Splits a range into as few runs as possible, of about equal length."""
    parts = ceil_divide(count, max(1, longest))
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
