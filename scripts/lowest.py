"""Print the tests' requirements, with each of the project's own at its lower bound."""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parents[1] / "pyproject.toml"
# Ray pins much of the rest, and the tests do not use it.
UNTESTED_EXTRAS = {"ray"}
# The generated code of later releases refuses to run on the lowest grpcio and protobuf.
OLDER_TOOLS = ["tritonclient==2.60.0"]


def lowest_requirements() -> list[str]:
    settings = tomllib.loads(PYPROJECT.read_text())
    requirements = list(settings["project"]["dependencies"])
    for name, extra in settings["project"]["optional-dependencies"].items():
        if name not in UNTESTED_EXTRAS:
            requirements += extra
    return [*map(at_lower_bound, requirements), *settings["dependency-groups"]["dev"], *OLDER_TOOLS]


def at_lower_bound(requirement: str) -> str:
    bounded = re.match(r"([^<>=]+)>=([^,;]+)", requirement)
    if bounded is None:
        raise SystemExit(f"{requirement} has no lower bound")
    return "==".join(bounded.groups())


if __name__ == "__main__":
    print(*lowest_requirements(), sep="\n")
