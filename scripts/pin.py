"""Write requirements/*.txt from the versions installed here: .venv/bin/python scripts/pin.py"""

import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
HEADER = "# Written by scripts/pin.py from pyproject.toml.\n"
IMAGE_EXTRAS = ("grpc", "otel")


def closure(requirements: Iterable[str]) -> set[str]:
    """The names of these distributions and of all that they need."""
    seen: set[tuple[str, str]] = set()
    pending = [(Requirement(text), "") for text in requirements]
    while pending:
        requirement, wanted_for = pending.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": wanted_for}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                pending += [(Requirement(text), extra) for text in metadata.requires(name) or ()]
    return {name for name, _ in seen}


def pins(names: set[str]) -> str:
    return "".join(f"{name}=={metadata.version(name)}\n" for name in sorted(names))


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    runtime = closure(project["project"]["dependencies"])
    optional = project["project"]["optional-dependencies"]
    extras = closure(text for name in IMAGE_EXTRAS for text in optional[name]) - runtime
    development = closure(project["dependency-groups"]["dev"]) - runtime - extras
    (ROOT / "requirements/runtime.txt").write_text(HEADER + pins(runtime))
    (ROOT / "requirements/image.txt").write_text(f"{HEADER}-r runtime.txt\n{pins(extras)}")
    (ROOT / "requirements/dev.txt").write_text(f"{HEADER}-r image.txt\n{pins(development)}")


if __name__ == "__main__":
    main()
