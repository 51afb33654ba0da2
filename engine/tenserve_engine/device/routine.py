"""The declaration that a kernel's planning half and compiled half share.

A `Routine` names the compiled function, its job and its operands. A `Job` holds the sizes of one
launch and the layout of its scratch memory.
"""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from tenserve_engine.errors import EngineError
from tenserve_engine.ir import Array, DType
from tenserve_engine.ir.dtypes import FLOAT32, INT64
from tenserve_engine.ir.sizes import round_up

MAX_OPERANDS = 14
JOBS_KEPT = 2048
"""The size of each planning function's cache of jobs."""
POINTER = INT64
"""The element type of a region that holds addresses."""
_REGION_ALIGNMENT = 64


class Region(NamedTuple):
    """A part of a task's private scratch memory. It starts on a cache line.

    Planning gives its size, and compiled code finds it at `scratch + job.<field>`.
    """

    elements: int
    dtype: DType = FLOAT32


def lay_out(*regions: Region) -> list[int]:
    """The offset of each region and then the total, in the 4-byte elements of `scratch`."""
    offsets = [0]
    for elements, dtype in regions:
        offsets.append(offsets[-1] + round_up(elements * dtype.itemsize, _REGION_ALIGNMENT) // 4)
    return offsets


@dataclass(frozen=True, kw_only=True)
class Job:
    """The parameters of one launch, which compiled code reads as a C struct.

    Fields are `int`, `float` or `Region`. Sizes and strides count elements, not bytes.
    """

    tasks: int
    """The routine is called once for each task, on any thread."""
    cost: int
    """The work of all tasks, roughly, in multiply-adds."""
    keeps_subnormals: int = False
    """Subnormal floats, which are slow, count as zero unless this is set."""

    packed: bytes = field(init=False, repr=False, compare=False)
    """The struct. Queues and tapes hold its address, so it is made once, with the job."""
    scratch_bytes: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        kind: type = type(self)
        layout, values_of, regions = _struct_of(kind)
        values = list(values_of(self))
        *offsets, total = lay_out(*[values[index] for index in regions])
        for index, offset in zip(regions, offsets, strict=True):
            values[index] = offset
        object.__setattr__(self, "packed", layout.pack(*values))
        object.__setattr__(self, "scratch_bytes", 4 * total)


def struct_fields(job: type) -> dict[str, type]:
    """The names and types of a job's fields, in the struct's order. Each takes 8 bytes."""
    types = get_type_hints(job)
    return {member.name: types[member.name] for member in fields(job) if member.init}


@cache
def _struct_of(job: type) -> tuple[struct.Struct, Callable[[Job], Any], list[int]]:
    members = struct_fields(job)
    layout = "".join({int: "q", Region: "q", float: "f4x"}[kind] for kind in members.values())
    regions = [index for index, kind in enumerate(members.values()) if kind is Region]
    return struct.Struct(layout), attrgetter(*members), regions


class Operand(NamedTuple):
    """An array that a routine takes, as a pointer to its first element."""

    dtypes: tuple[DType, ...]
    is_optional: bool = False


def optional(*dtypes: DType) -> Operand:
    """An operand that a launch may leave out. Compiled code then gets a null pointer."""
    return Operand(dtypes, is_optional=True)


ROUTINES: dict[str, "Routine"] = {}
"""Every routine that has been declared, by name."""


class Routine:
    """A compiled function that does one task of a job.

    `name` is its dotted path below `tenserve_engine`. Each keyword names an operand, in the
    function's order, and gives its element type or a tuple of the types that it may have.
    """

    def __init__(
        self, name: str, job: type[Job], /, **operands: DType | tuple[DType, ...] | Operand
    ) -> None:
        if len(operands) > MAX_OPERANDS:
            raise TypeError(f"{name} has {len(operands)} operands; the most is {MAX_OPERANDS}")
        self.name, self.job = name, job
        self.operands = {key: _as_operand(declared) for key, declared in operands.items()}
        ROUTINES[name] = self

    def arrange(self, job: Job, given: Mapping[str, Array | None]) -> tuple[Array | None, ...]:
        """The operands of a launch in the function's order, checked against the declaration."""
        if type(job) is not self.job:
            raise self._misused(f"takes a {self.job.__name__}, not a {type(job).__name__}")
        if not given.keys() <= self.operands.keys():
            raise self._misused(f"has no operand {min(given.keys() - self.operands.keys())!r}")
        arrays = tuple(map(given.get, self.operands))
        for array, (key, (dtypes, is_optional)) in zip(arrays, self.operands.items(), strict=True):
            if array is None:
                if not is_optional:
                    raise self._misused(f"needs its operand {key!r}")
            elif array.dtype not in dtypes:
                wanted = " or ".join(dtype.name for dtype in dtypes)
                raise self._misused(f"takes {wanted} for {key!r}, not {array.dtype}")
        return arrays

    def _misused(self, problem: str) -> EngineError:
        return EngineError(f"the kernel {self.name} {problem}")


def _as_operand(declared: DType | tuple[DType, ...] | Operand) -> Operand:
    if isinstance(declared, np.dtype):
        return Operand((declared,))
    return declared if isinstance(declared, Operand) else Operand(declared)


class Code(NamedTuple):
    """A routine whose machine code has been linked into this process."""

    routine: Routine
    address: int
