"""Write requirements/runtime.txt from the versions installed here, which the tests ran on."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
HEADER = "# What the image installs. Written by scripts/deploy/pin_requirements.py.\n"


def installed_closure(lines: list[str], extras: set[str]) -> set[str]:
    pins = set()
    for requirement in map(Requirement, lines):
        name, marker = requirement.name, requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in {"", *extras}):
            pins.add(f"{canonicalize_name(name)}=={metadata.version(name)}\n")
            pins |= installed_closure(metadata.requires(name) or [], requirement.extras)
    return pins


if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = sorted(installed_closure(project["dependencies"], set()))
    (ROOT / "requirements/runtime.txt").write_text(HEADER + "".join(pins))
