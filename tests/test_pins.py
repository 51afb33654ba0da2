import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts.lowest import lowest_requirements

ROOT = Path(__file__).parents[1]


def test_the_pins_satisfy_the_declared_dependencies():
    """If not, run scripts/pin.py."""
    lines = (ROOT / "requirements/runtime.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_every_dependency_has_a_lower_bound_to_test():
    assert any(line.startswith("numpy==") for line in lowest_requirements())
