"""Private copies of files, named by their content, which nothing can change under a mapping."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

from tenserve_engine.errors import LoadError
from tenserve_engine.storage.entries import Draft, Entry
from tenserve_engine.storage.mapping import Contents, is_settled, open_regular, stamp_of
from tenserve_engine.storage.store import Store

_CHUNK_SIZE = 2**20
_WORTH_REMEMBERING = 2**24


def take_snapshot(path: Path, store: Store) -> Contents:
    with open_regular(path) as file:
        original = _Original(file, path.name)
        remembered = store.get(original.stamp)
        entry = remembered and store.get(_name(remembered.facts))
        if entry is None:
            entry = _find_or_copy(original, store)
            if original.size >= _WORTH_REMEMBERING and original.is_settled:
                store.remember(original.stamp, entry.facts)
    sha256: str = entry.facts
    return Contents(entry.payload.data, lambda: sha256)


class _Original:
    """An open file that someone may be writing to. It is read, since a mapping could fault."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        status = os.fstat(file.fileno())
        self.size = status.st_size
        self.stamp = stamp_of(status)
        self.is_settled = is_settled(status)

    def changed(self) -> LoadError:
        return LoadError(
            f"{self._name!r} changed while it was being read; load it once it is whole"
        )

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, _CHUNK_SIZE):
            wanted = min(_CHUNK_SIZE, self.size - offset)
            chunk = os.pread(self._file.fileno(), wanted, offset)
            if len(chunk) != wanted:
                raise self.changed()
            yield chunk
        if stamp_of(os.fstat(self._file.fileno())) != self.stamp:
            raise self.changed()


def _find_or_copy(original: _Original, store: Store) -> Entry:
    sha256, first_reading = hashlib.sha256(), xxh3_128()
    for chunk in original.chunks():
        sha256.update(chunk)
        first_reading.update(chunk)

    def same_again() -> Iterator[bytes]:
        second_reading = xxh3_128()
        for chunk in original.chunks():
            second_reading.update(chunk)
            yield chunk
        if second_reading.digest() != first_reading.digest():
            raise original.changed()

    digest = sha256.hexdigest()
    name = _name(digest)
    return store.get(name) or store.put(Draft(name, original.size, same_again, digest))


def _name(sha256: str) -> str:
    return f"snapshot-{sha256}"
