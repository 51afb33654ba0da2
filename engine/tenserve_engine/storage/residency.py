"""Counts the memory that arrays keep alive, and whether other processes can share it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.storage.entries import Entry
from tenserve_engine.storage.mapping import Mapping


class Memory(NamedTuple):
    """The bytes that a model holds between runs."""

    private: int
    """On this process's heap."""
    mapped: int
    """In mapped files, which processes share and the system can page out."""


def memory_of(arrays: Iterable[Array]) -> Memory:
    """Each underlying buffer counts once and whole, however many of the arrays view it."""
    owners = {id(owner): owner for owner in map(owner_of, arrays)}.values()
    mapped = sum(owner.size for owner in owners if isinstance(owner, Mapping))
    private = sum(_size_of(owner) for owner in owners if not isinstance(owner, Mapping))
    return Memory(private, mapped)


def owned_bytes(array: Array) -> int:
    """The bytes that numpy allocated for an array or its base; none if it views a file."""
    owner = array.base if isinstance(array.base, np.ndarray) else array
    return owner.nbytes if owner.flags.owndata else 0


def owner_of(array: Array) -> Any:
    """What holds an array's memory: a `Mapping`, another array, or some other buffer."""
    owner: Any = array
    while True:
        if isinstance(owner, memoryview):
            owner = owner.obj
        elif isinstance(owner, Entry):
            owner = owner.whole
        elif isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        else:
            return owner


def _size_of(owner: Any) -> int:
    return owner.nbytes if isinstance(owner, np.ndarray) else memoryview(owner).nbytes
