"""What stays true of a value that may have come by either of two paths."""

from collections.abc import Callable, Sequence

import numpy as np

from tenserve_engine.analysis.batching.facts import Fact, Role, Rows, Shared
from tenserve_engine.ir import Dim, TensorType


def join(a: Fact, b: Fact, some_size: Callable[[int], Dim]) -> Fact | None:
    """One fact that covers both, or None. `some_size(axis)` stands in for sizes that differ."""
    role = _joined_role(a.role, b.role)
    if role is None:
        return None
    elements = a.elements if _same_elements(a, b) else None
    if not isinstance(role, Rows | Shared) and (a.type != b.type or not _same_elements(a, b)):
        return None
    if a.type == b.type:
        return Fact(role, a.type, elements)
    if not (isinstance(a.type, TensorType) and isinstance(b.type, TensorType)):
        return Fact(role, None) if isinstance(role, Shared) else None

    dtype = a.type.dtype if _same(a.type.dtype, b.type.dtype) else None
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Fact(role, TensorType(dtype)) if isinstance(role, Shared) else None
    if isinstance(role, Rows) and a.shape[role.axis] != b.shape[role.axis]:
        return None
    pairs = enumerate(zip(a.shape, b.shape, strict=True))
    shape = tuple(x if x == y else some_size(axis) for axis, (x, y) in pairs)
    return Fact(role, TensorType(dtype, shape))


def same_facts(first: Sequence[Fact], second: Sequence[Fact]) -> bool:
    return all(
        a.role == b.role and a.type == b.type and _same_elements(a, b)
        for a, b in zip(first, second, strict=True)
    )


def _joined_role(a: Role, b: Role) -> Role | None:
    if isinstance(a, Rows) and isinstance(b, Rows) and a.axis == b.axis:
        if a.outer is None:
            return b
        if b.outer is None:
            return a
    return a if a == b else None


def _same_elements(a: Fact, b: Fact) -> bool:
    if a.elements is b.elements:
        return True
    if a.elements is None or b.elements is None:
        return False
    return a.type == b.type and np.array_equal(a.elements, b.elements)


def _same(a: object, b: object) -> bool:
    """Whether both are known and equal. `==` alone would take None for float64."""
    return a is not None and b is not None and a == b
