"""Check that every supported Python and platform can install the project from wheels alone.

    .venv/bin/python scripts/check_no_compiler.py

It asks pip for the pins that scripts/serve installs, and for what it chooses with the extras.
"""

import email
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
EXTRAS = ("grpc", "otel")


def manylinux(machine: str) -> list[str]:
    """The tags that glibc 2.28 can run."""
    return [f"manylinux2014_{machine}", *(f"manylinux_2_{n}_{machine}" for n in range(17, 29))]


PLATFORMS = {
    "x86-64 Linux": manylinux("x86_64"),
    "Arm Linux": manylinux("aarch64"),
    "macOS 14 on Apple silicon": ["macosx_14_0_arm64"],
}


class Wheel(NamedTuple):
    name: str
    version: Version
    pythons: SpecifierSet

    @classmethod
    def read(cls, path: Path) -> "Wheel":
        with zipfile.ZipFile(path) as archive:
            member = next(n for n in archive.namelist() if n.endswith(".dist-info/METADATA"))
            metadata = email.message_from_bytes(archive.read(member))
        name, version, *_ = parse_wheel_filename(path.name)
        return cls(name, version, SpecifierSet(metadata.get("Requires-Python", "")))


class MissingWheel(Exception):
    pass


def download(python: str, platform: str, *requirements: str) -> list[Wheel]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
        command += ["--only-binary=:all:", "--python-version", python, *requirements]
        command += [f"--platform={tag}" for tag in PLATFORMS[platform]]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise MissingWheel(result.stderr.strip().splitlines()[-1])
        return [Wheel.read(path) for path in Path(folder).glob("*.whl")]


def problems() -> Iterator[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [item for name in EXTRAS for item in project["optional-dependencies"][name]]
    chosen: dict[tuple[str, str], list[Wheel]] = {}
    for target in product(PYTHONS, PLATFORMS):
        print("Python {} on {}".format(*target), flush=True)
        try:
            download(*target, "--no-deps", "--requirement", str(ROOT / "requirements/runtime.txt"))
            chosen[target] = download(*target, *project["dependencies"], *extras)
        except MissingWheel as error:
            yield "Python {} on {}: {}".format(*target, error)
    # Left to itself, pip prefers the source of a newer release to the wheel of an older one.
    releases = {wheel for wheels in chosen.values() for wheel in wheels}
    for (python, platform), wheels in chosen.items():
        for wheel, other in product(wheels, releases):
            if (
                other.name == wheel.name
                and other.version > wheel.version
                and python in other.pythons
            ):
                yield f"Python {python} on {platform}: {other.name} {other.version} has no wheel"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
