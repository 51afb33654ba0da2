"""Weights in the order that the register tile reads them."""

from collections.abc import Callable

import numpy as np

from tenserve_engine.device.target import PANEL
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.registry import KernelSite


def packed(
    site: KernelSite,
    recipe: str,
    sources: list[Array],
    matrix: Callable[[], Array],
    width: int = PANEL,
) -> Array:
    """The cached panels of `matrix()`, which has 4-byte elements and is [..., depth, columns]."""
    name = f"{recipe} in panels of {width}"
    return site.cache.array(name, sources, lambda: panels_of(matrix(), width))


def panels_of(matrix: Array, width: int = PANEL) -> Array:
    """[..., depth, columns] as [..., panel, depth, width], filled out with zeros."""
    *stack, depth, columns = matrix.shape
    whole, rest = divmod(columns, width)
    panels = np.zeros((*stack, ceil_divide(columns, width), depth, width), matrix.dtype)
    body = matrix[..., : whole * width].reshape(*stack, depth, whole, width)
    panels[..., :whole, :, :] = body.swapaxes(-2, -3)
    panels[..., whole:, :, :rest] = matrix[..., None, :, whole * width :]
    return panels


def per_column(constant: Array | None, columns: int, default: float = 0.0) -> Array:
    """One float32 for each column. It is an aligned copy, so it holds none of the file's pages."""
    return np.array(np.broadcast_to(default if constant is None else constant, columns), np.float32)
