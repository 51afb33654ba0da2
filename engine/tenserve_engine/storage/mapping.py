"""Read-only file mappings that hold no descriptor and end with their last view."""

import ctypes
import errno
import hashlib
import mmap
import os
import stat
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from tenserve_engine.ir import Array

# Python's own mmap keeps a descriptor open for each mapping, and a server has thousands of them.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value
# File times may be this coarse, so a younger file can change again and keep its times.
_SETTLING_NS = 2 * 10**9


class Mapping:
    """A mapped file, as the base of the arrays that view it."""

    def __init__(self, descriptor: int, status: os.stat_result) -> None:
        size = status.st_size
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor, 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Other threads may still be reading when the interpreter exits.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        self.address, self.size = address, size
        self.stamp = stamp_of(status) if is_settled(status) else None
        """Identifies the file's contents, unless it changed too lately for its times to show."""
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
        }


def map_bytes(file: BinaryIO) -> Array:
    """The whole of an open file, which may then be closed."""
    status = os.fstat(file.fileno())
    if not status.st_size:
        return np.frombuffer(b"", np.uint8)
    return np.asarray(Mapping(file.fileno(), status))


def stamp_of(status: os.stat_result) -> str:
    """A name for one state of one file."""
    fields = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return "-".join(map(str, ("hash", *fields)))


def is_settled(status: os.stat_result) -> bool:
    return time.time_ns() - status.st_ctime_ns > _SETTLING_NS


def open_regular(path: Path, flags: int = 0) -> BinaryIO:
    """Open a file for reading, without waiting on a pipe or reading a device."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        kind = "a folder, not a file" if stat.S_ISDIR(mode) else "not a regular file"
        raise OSError(errno.EINVAL, f"it is {kind}")
    return os.fdopen(descriptor, "rb")


@dataclass(frozen=True)
class Contents:
    """The bytes of a file, read-only, and a way to get their hash."""

    buffer: memoryview
    sha256: Callable[[], str]

    @classmethod
    def of(cls, buffer: memoryview) -> Self:
        return cls(buffer, cache(lambda: hashlib.sha256(buffer).hexdigest()))


def map_file(path: Path) -> Contents:
    with open_regular(path) as file:
        return Contents.of(map_bytes(file).data)
