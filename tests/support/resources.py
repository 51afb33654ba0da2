"""What this process holds of a folder, as Linux reports it."""

from contextlib import suppress
from pathlib import Path

import pytest


def _process():
    if not Path("/proc/self/maps").exists():
        pytest.skip("needs Linux's /proc")
    return Path("/proc/self")


def mappings_under(folder):
    return [line for line in (_process() / "maps").read_text().splitlines() if str(folder) in line]


def open_descriptors(folder):
    targets = []
    for link in (_process() / "fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(link.readlink())
    return [target for target in targets if target.is_relative_to(folder)]


def folder_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
