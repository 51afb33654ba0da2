"""Entries by name: from this process if it has them, else from the folder, else in memory."""

import logging
import mmap
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from tenserve_engine.storage.entries import Draft, Entry
from tenserve_engine.storage.folder import Folder

_log = logging.getLogger(__name__)


class Store:
    """The entries of one cache folder. A name must determine its entry's contents."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root = root
        self._folder = Folder(root, max_bytes)
        self._alive: WeakValueDictionary[str, Entry] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._warned = False

    def get(self, name: str) -> Entry | None:
        entry = self._alive.get(name) or self._folder.read(name)
        if entry is None:
            return None
        self._folder.mark_used(name)
        return self._shared(entry)

    def put(self, draft: Draft) -> Entry:
        try:
            entry = self._folder.write(draft)
        except OSError as error:
            entry = _in_memory(draft)  # Raises again if the fault was in reading the payload.
            self._warn(error)
        return self._shared(entry)

    def remember(self, name: str, digest: str) -> None:
        """Keep a hash that was slow to compute. If the folder cannot take it, nothing is said."""
        with suppress(OSError):
            self._folder.write(Draft(name, 0, list, digest))

    def _shared(self, entry: Entry) -> Entry:
        with self._lock:
            return self._alive.setdefault(entry.name, entry)

    def _warn(self, error: OSError) -> None:
        with self._lock:
            warned, self._warned = self._warned, True
        if not warned:
            _log.warning(
                "cannot write to the cache folder %r (%s), so memory is used instead and "
                "restarts are slower; set TENSERVE_CACHE_DIR to a folder of your own with room",
                str(self._root),
                error.strerror or error,
            )


@lru_cache(maxsize=64)
def store_at(root: Path, max_bytes: int) -> Store:
    """The process's one store for a folder, so that its models share mappings and warn once."""
    return Store(root, max_bytes)


def _in_memory(draft: Draft) -> Entry:
    pages = mmap.mmap(-1, draft.size, mmap.MAP_PRIVATE)
    for chunk in draft.chunks():
        pages.write(chunk)
    return Entry(np.frombuffer(pages, np.uint8))
