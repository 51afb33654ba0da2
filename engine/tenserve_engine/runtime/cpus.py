"""How many cores this process may use."""

import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def available_threads() -> int:
    """The thread budget: the cores in the affinity mask, capped by the cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([cores or 1, *cgroup_quotas(_CGROUPS, Path("/proc/self/cgroup"))])))


def cgroup_quotas(root: Path, membership: Path) -> list[float]:
    """The quotas, in cores, of the process's cgroup and its ancestors, in version 1 or 2."""
    groups = {Path()}
    for line in _read(membership).splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.update([group, *group.parents])
    quotas = []
    for group in groups:
        old = root / "cpu" / group
        fields = _read(root / group / "cpu.max").split() or [
            _read(old / "cpu.cfs_quota_us"),
            _read(old / "cpu.cfs_period_us"),
        ]
        if len(fields) == 2 and all(field.isdigit() for field in fields):
            quotas.append(int(fields[0]) / int(fields[1]) if int(fields[1]) else math.inf)
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
