"""Makes a run's outputs the caller's own: in C order, and sharing memory with nothing else."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tenserve_engine.runtime.options import RunResult


def results_of(names: Sequence[str], outputs: Sequence[Any]) -> RunResult:
    return RunResult(zip(names, _own(outputs, set())))  # noqa: B905 (`strict` is slow)


def _own(values: Sequence[Any], owners: set[int]) -> list[Any]:
    """Copy each array that views a weight, an input, or a buffer that is among the `owners`."""
    owned = []
    for value in values:
        if isinstance(value, np.ndarray):
            owner = value if value.base is None else value.base
            # A small view would take a whole buffer out of use.
            wastes = owner is not value and getattr(owner, "nbytes", 0) > 2 * value.nbytes
            # `carray` means aligned, writeable and in C order. Weights and inputs are read-only.
            if wastes or not value.flags.carray or id(owner) in owners:
                value = value.copy()
            else:
                owners.add(id(owner))
        elif isinstance(value, list) and value and type(value[0]) is not dict:
            value = _own(value, owners)
        owned.append(value)
    return owned
