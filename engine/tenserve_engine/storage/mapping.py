"""Read-only file mappings that hold no descriptor and end with their last view."""

import ctypes
import errno
import hashlib
import mmap
import os
import stat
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


class Mapping:
    """A mapped file, as the base of the arrays that view it."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor, 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Other threads may still be reading when the interpreter exits.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        self.size = size
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
        }


def map_bytes(file: BinaryIO) -> Array:
    """The whole of an open file, which may then be closed."""
    size = os.fstat(file.fileno()).st_size
    return np.asarray(Mapping(file.fileno(), size)) if size else np.frombuffer(b"", np.uint8)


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
