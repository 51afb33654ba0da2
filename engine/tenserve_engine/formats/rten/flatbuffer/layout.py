"""Descriptions of tables. A decoded table is a dict with an entry for each of its fields."""

from __future__ import annotations

from dataclasses import dataclass
from struct import Struct
from typing import Any, NamedTuple, TypeAlias

from tenserve_engine.ir import DType

# The limits of the standard verifier, which RTen runs on every file.
MAX_DEPTH = 64
MAX_TABLES = 1_000_000
MAX_BYTES = 2**31 - 1

BOOL, U8, U16, U32, U64, I32, F32 = (Struct(f"<{code}") for code in "?BHIQif")

Record: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Enum:
    """A number that stands for the item at that position."""

    items: tuple[Any, ...]
    storage: Struct = U8


@dataclass(frozen=True)
class Text:
    """A string."""


@dataclass(frozen=True)
class Vector:
    """A tuple of numbers or of tables."""

    element: Struct | Table


@dataclass(frozen=True)
class Data:
    """A vector of numbers as a numpy array, which is never copied whole."""

    dtype: DType


@dataclass(frozen=True)
class Union:
    """One of several tables, by tag, as a `Member`. It takes two slots."""

    members: dict[int, Table]


class Member(NamedTuple):
    table: Table
    record: Record


@dataclass(frozen=True)
class Field:
    name: str
    kind: Struct | Enum | Text | Vector | Data | Union | Table
    omitted: Any = None
    """What the field means when it is not stored."""
    required: bool = False


class Table:
    """Fields in the order of their slots."""

    def __init__(self, name: str, *fields: Field) -> None:
        self.name = name
        self.fields = fields
