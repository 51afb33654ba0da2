"""The layout of a cache entry: payload, padding, a label in JSON, the label's size, a checksum.

The payload comes first so that it starts on a page. The label repeats the entry's name, so a
file that was renamed is not taken for another.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from xxhash import xxh3_128

from tenserve_engine.ir import Array

PADDING = 64
"""Readable bytes after a payload, so that a vector load may overrun it."""
_LABEL_SIZE = struct.Struct("<I")
_CHECKSUM_SIZE = 16

Chunk: TypeAlias = bytes | memoryview


@dataclass(frozen=True)
class Draft:
    """An entry that is yet to be written."""

    name: str
    payload_size: int
    payload: Callable[[], Iterable[Chunk]]
    """Called again if the first attempt to write fails."""
    facts: Any = None
    """Anything that JSON can hold."""

    @property
    def size(self) -> int:
        return self.payload_size + len(self._trailer()) + _CHECKSUM_SIZE

    def chunks(self) -> Iterator[Chunk]:
        checksum = xxh3_128()
        for chunk in self.payload():
            checksum.update(chunk)
            yield chunk
        trailer = self._trailer()
        checksum.update(trailer)
        yield trailer + checksum.digest()

    def _trailer(self) -> bytes:
        label = json.dumps([self.name, self.facts]).encode()
        return bytes(PADDING) + label + _LABEL_SIZE.pack(len(label))


class Entry:
    """An entry in memory. It lives as long as any view of its payload does."""

    def __init__(self, whole: Array) -> None:
        label_end = whole.size - _CHECKSUM_SIZE - _LABEL_SIZE.size
        label_start = label_end - _LABEL_SIZE.unpack_from(whole.data, label_end)[0]
        self.name: str
        self.name, self.facts = json.loads(whole[label_start:label_end].tobytes())
        self.address: int = whole.ctypes.data
        self.whole = whole
        self.__array_interface__ = {
            "version": 3,
            "data": (self.address, True),
            "shape": (label_start - PADDING,),
            "typestr": "|u1",
        }

    @classmethod
    def verified(cls, whole: Array, name: str) -> Entry | None:
        """The entry in these bytes, unless they are damaged or were written for another name."""
        if xxh3_128(whole[:-_CHECKSUM_SIZE].data).digest() != whole[-_CHECKSUM_SIZE:].tobytes():
            return None
        entry = cls(whole)
        return entry if entry.name == name else None

    @staticmethod
    def behind(array: Array) -> Entry | None:
        """The entry whose payload the array is a view of, if there is one."""
        owner: object = array
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.obj if isinstance(owner, memoryview) else owner.base
        return owner if isinstance(owner, Entry) else None

    @property
    def payload(self) -> Array:
        return np.asarray(self)
