"""The cache's files: private, written atomically and bounded in size."""

import errno
import fcntl
import logging
import os
import secrets
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tenserve_engine.ir.sizes import round_up
from tenserve_engine.storage.entries import Draft, Entry
from tenserve_engine.storage.mapping import map_bytes, open_regular

_ENTRY, _UNFINISHED = ".entry", ".unfinished"
_SHARED = stat.S_IWGRP | stat.S_IWOTH
_BLOCK_SIZE = 4096
_SECONDS_TO_LOCK = 60

_log = logging.getLogger(__name__)


class Folder:
    """Any number of threads and processes may use one folder at once.

    A finished file never changes. It is only replaced or deleted, which harms no mapping of it.
    """

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._path = root / "entries-v1"
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._warned = False
        self._allowance = 0  # Bytes that may be written before the folder is measured again.

    def read(self, name: str) -> Entry | None:
        """The entry, unless it is missing or damaged or another user could have written it."""
        try:
            with open_regular(self._path / f"{name}{_ENTRY}", os.O_NOFOLLOW) as file:
                folder = self._path.stat()
                if doubt := _doubt(folder, folder) or _doubt(os.fstat(file.fileno()), folder):
                    self._warn_once(doubt)
                    return None
                return Entry.verified(map_bytes(file), name)
        except OSError:
            return None

    def mark_used(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self._path / f"{name}{_ENTRY}")

    def write(self, draft: Draft) -> Entry:
        """Raises OSError, and leaves nothing behind, if the folder cannot take the entry."""
        self._create()
        self._make_room(_on_disk(draft.size))
        unfinished = self._path / f"{secrets.token_hex(8)}{_UNFINISHED}"
        descriptor = os.open(unfinished, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
        try:
            with os.fdopen(descriptor, "r+b") as file:
                with suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
                file.writelines(draft.chunks())
                file.flush()  # No fsync: the checksum exposes whatever a power cut leaves.
                # If another process was faster, its file is the one that all will share.
                with self._locked():
                    entry = self.read(draft.name)
                    if entry is None:
                        entry = Entry(map_bytes(file))
                        unfinished.replace(self._path / f"{draft.name}{_ENTRY}")
                return entry
        finally:
            unfinished.unlink(missing_ok=True)

    def _warn_once(self, doubt: str) -> None:
        with self._lock:
            warned, self._warned = self._warned, True
        if not warned:
            _log.warning(
                "entries in the cache folder %r are not used, and starts are slower, because %s; "
                "they hold code, so let only this user write to them",
                str(self._path),
                doubt,
            )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _create(self) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._path.mkdir(0o755, exist_ok=True)
        status = self._path.lstat()
        is_own = status.st_uid == os.geteuid() and stat.S_ISDIR(status.st_mode)
        if is_own and _doubt(status, status):
            self._path.chmod(stat.S_IMODE(status.st_mode) & ~_SHARED)
        status = self._path.stat()
        if doubt := _doubt(status, status):
            raise OSError(errno.EPERM, doubt)

    def _make_room(self, size: int) -> None:
        if size > self._max_bytes:
            raise OSError(
                errno.EFBIG,
                f"{size:,} bytes are more than TENSERVE_CACHE_MAX_BYTES, {self._max_bytes:,}",
            )
        # Measuring visits every file, so it waits for a sixteenth of the limit to be written.
        step = self._max_bytes // 16
        with self._lock:
            if size > self._allowance:
                room = self._max_bytes - self._sweep(self._max_bytes - max(size, step))
                self._allowance = max(size, min(room, step))
            self._allowance -= size

    def _sweep(self, target: int) -> int:
        """Delete what killed writers left, then the least recently used. Returns the size left."""
        total, entries = 0, []
        for path in self._path.iterdir():
            with suppress(FileNotFoundError):
                status = path.lstat()
                if path.suffix == _UNFINISHED and _is_abandoned(path, status):
                    path.unlink()
                    continue
                total += _on_disk(status.st_size)
                if path.suffix == _ENTRY:
                    entries.append((status.st_mtime_ns, _on_disk(status.st_size), path))
        for _, size, path in sorted(entries):
            if total <= target:
                break
            path.unlink(missing_ok=True)
            total -= size
        return total


def _doubt(status: os.stat_result, folder: os.stat_result) -> str | None:
    """Why an entry or its folder cannot be trusted: whoever writes one can act as this process."""
    if status.st_uid not in (os.geteuid(), 0):
        return "another user owns them"
    if status.st_mode & stat.S_IWOTH:
        return "any user can write to them"
    if status.st_mode & stat.S_IWGRP and not _is_volume_group(status.st_gid, folder):
        return "their group can write to them"
    return None


def _is_volume_group(group: int, folder: os.stat_result) -> bool:
    """Whether the folder was handed to one of this process's groups, as Kubernetes' fsGroup does.

    At each mount it makes every file on the volume group-writable, and every folder set-group-ID.
    """
    is_handed_over = bool(folder.st_mode & stat.S_ISGID) and folder.st_gid == group
    return is_handed_over and group in (os.getegid(), *os.getgroups())


def _is_abandoned(path: Path, status: os.stat_result) -> bool:
    """Whether an unfinished file has no writer. One holds a lock from before its first byte."""
    if status.st_size == 0:
        return time.time() - status.st_mtime > _SECONDS_TO_LOCK
    try:
        with open_regular(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _on_disk(size: int) -> int:
    return round_up(size, _BLOCK_SIZE)
