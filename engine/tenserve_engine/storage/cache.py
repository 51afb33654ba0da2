"""The disposable disk cache: prepared weights, compiled code and snapshots of model files."""

import hashlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from tenserve_engine.errors import EngineError
from tenserve_engine.ir import Array
from tenserve_engine.storage.entries import PADDING, Draft, Entry
from tenserve_engine.storage.mapping import Contents, Mapping
from tenserve_engine.storage.residency import owner_of
from tenserve_engine.storage.snapshots import take_snapshot
from tenserve_engine.storage.store import Store, store_at
from tenserve_engine.units import parse_size

_DEFAULT_MAX_BYTES = "16GiB"
_ALIGNMENT = 64
_WORTH_A_FILE = 2**16
_WORTH_REMEMBERING = 2**18
_LARGEST_COPY = 2**20


class Cache:
    """A model's handle on the cache, safe in many threads and processes. Making one is free."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        chosen = folder or os.environ.get("TENSERVE_CACHE_DIR") or _default_folder()
        # Path.expanduser raises for a user with no home, as in many containers.
        self.folder = Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111
        self._store = store_at(self.folder, _max_bytes())
        self._in_use: WeakValueDictionary[int, Array] = WeakValueDictionary()

    def array(self, recipe: str, sources: Sequence[Array], build: Callable[[], Array]) -> Array:
        """`build()`, a function of `recipe` and `sources` alone.

        The result is read-only and in C order. Unless it holds strings, it starts on a 64-byte
        boundary, and 64 bytes after its end may be read.
        """
        array = self._array(recipe, sources, build)
        # Every view of the array keeps its base alive, but not the array itself.
        base = array.base if isinstance(array.base, np.ndarray) else array
        self._in_use[id(base)] = base
        return array

    def arrays_in_use(self) -> list[Array]:
        """The buffers behind the results of `array` that something still refers to."""
        return [array for ref in self._in_use.valuerefs() if (array := ref()) is not None]

    def _array(self, recipe: str, sources: Sequence[Array], build: Callable[[], Array]) -> Array:
        fingerprints = (_fingerprint(source, self._store) for source in sources)
        name = _name("array", _engine_hash(), recipe, *fingerprints)
        entry = self._store.get(name)
        if entry is None:
            built = np.asarray(build())
            if built.nbytes < _WORTH_A_FILE or built.dtype.hasobject:
                return _frozen_copy(built)
            facts = built.dtype.name, built.shape
            entry = self._store.put(Draft(name, built.nbytes, partial(_in_c_order, built), facts))
        dtype, shape = entry.facts
        return np.ndarray(shape, dtype, entry.payload)

    def blob(self, key: str, build: Callable[[], bytes]) -> bytes:
        """`build()`, a function of `key` alone, verified by a checksum."""
        name = _name("blob", key)
        entry = self._store.get(name)
        if entry is None:
            built = build()
            entry = self._store.put(Draft(name, len(built), lambda: [built]))
        return entry.payload.tobytes()

    def snapshot(self, path: Path) -> Contents:
        """The file as it is now, whatever happens to it later."""
        return take_snapshot(path, self._store)


def _default_folder() -> str:
    fallback = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return f"{os.environ.get('XDG_CACHE_HOME') or fallback}/tenserve"


def _max_bytes() -> int:
    setting = os.environ.get("TENSERVE_CACHE_MAX_BYTES") or _DEFAULT_MAX_BYTES
    try:
        return parse_size(setting)
    except ValueError:
        raise EngineError(
            f"TENSERVE_CACHE_MAX_BYTES is {setting!r}, not a size such as 500MB or 8GiB"
        ) from None


def _name(kind: str, *key: object) -> str:
    return f"{kind}-{hashlib.sha256(ascii(key).encode()).hexdigest()}"


@cache
def _engine_hash() -> str:
    """A hash of the engine's source. Unlike a version number, any edit changes it."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _fingerprint(array: Array, store: Store) -> tuple[object, ...]:
    """A key that only equal arrays share. It is cryptographic, since anyone may write a model."""
    if array.dtype.hasobject:
        return array.shape, array.ravel().tolist()
    form = str(array.dtype), array.shape
    entry = Entry.behind(array)
    if entry is not None:  # Its name vouches for its content, so nothing need be read.
        return *form, entry.name, array.ctypes.data - entry.address, array.strides
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return *form, axes, _remembered_hash(array.transpose(axes), store)


def _remembered_hash(array: Array, store: Store) -> str:
    """A large weight's hash is kept by its place in its file, so a later load need not read it."""
    owner = owner_of(array)
    if array.nbytes < _WORTH_REMEMBERING or not isinstance(owner, Mapping) or not owner.stamp:
        return _hash(array)
    place = array.ctypes.data - owner.address, array.itemsize, array.shape, array.strides
    name = _name("hash", owner.stamp, place)
    if entry := store.get(name):
        return str(entry.facts)
    digest = _hash(array)
    store.remember(name, digest)
    return digest


def _hash(array: Array) -> str:
    digest = hashlib.sha256()
    for chunk in _in_c_order(array):
        digest.update(chunk)
    return digest.hexdigest()


def _in_c_order(array: Array) -> Iterator[memoryview]:
    """The array's bytes, with no large copy."""
    if array.flags.c_contiguous or array.nbytes <= _LARGEST_COPY:
        yield array.ravel().view(np.uint8).data
    elif len(array) == 1:
        yield from _in_c_order(array[0])
    else:
        for part in np.array_split(array, min(len(array), math.ceil(array.nbytes / _LARGEST_COPY))):
            yield from _in_c_order(part)


def _frozen_copy(array: Array) -> Array:
    if array.dtype.hasobject:
        copy = array.copy()
    else:
        room = np.zeros(_ALIGNMENT + array.nbytes + PADDING, np.uint8)
        copy = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % _ALIGNMENT)
        copy[...] = array
    copy.flags.writeable = False
    return copy
