"""The cores and memory that this process may use, within its container's limits."""

import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def available_threads() -> int:
    """The thread budget: the cores in the affinity mask, capped by the cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([cores or 1, *cgroup_quotas(_CGROUPS, _MEMBERSHIP)])))


def available_memory() -> int:
    """The memory budget in bytes: the machine's, capped by the cgroup's limits.

    `memory.high` counts as a limit, since the kernel throttles a process that passes it.
    """
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *cgroup_memory_limits(_CGROUPS, _MEMBERSHIP)])


def cgroup_quotas(root: Path, membership: Path) -> list[float]:
    """The CPU quotas, in cores, of the process's cgroup and its ancestors, in version 1 or 2."""
    quotas = []
    for group in _cgroups(membership):
        version_1 = root / "cpu" / group
        fields = _read(root / group / "cpu.max").split() or [
            _read(version_1 / "cpu.cfs_quota_us"),
            _read(version_1 / "cpu.cfs_period_us"),
        ]
        if len(fields) == 2 and all(field.isdigit() for field in fields) and int(fields[1]):
            quotas.append(int(fields[0]) / int(fields[1]))
    return quotas


def cgroup_memory_limits(root: Path, membership: Path) -> Iterator[int]:
    """The memory limits, in bytes, of the process's cgroup and its ancestors."""
    for group in _cgroups(membership):
        version_1 = root / "memory" / group / "memory.limit_in_bytes"
        for path in root / group / "memory.max", root / group / "memory.high", version_1:
            if (text := _read(path)).isdigit():
                yield int(text)


def _cgroups(membership: Path) -> set[Path]:
    """The process's cgroups and all their ancestors, relative to the hierarchy's root."""
    groups = {Path()}
    for line in _read(membership).splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.update([group, *group.parents])
    return groups


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
