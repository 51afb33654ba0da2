"""Weights in the order that the register tile reads them, and what follows a product."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from tenserve_engine.device.target import PANEL
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.elementwise.bytecode import bounds_of, program_of
from tenserve_engine.kernels.registry import Request
from tenserve_engine.ops.fused.formula import Formula


def packed(
    request: Request, recipe: str, sources: list[Array], matrix: Callable[[], Array]
) -> Array:
    """The cached panels of `matrix()`, which has 4-byte elements and is [..., depth, columns]."""
    return request.cache.array(
        f"{recipe} in panels of {PANEL}", sources, lambda: panels_of(matrix())
    )


def panels_of(matrix: Array) -> Array:
    """[..., depth, columns] as [..., panel, depth, PANEL], filled out with zeros."""
    *stack, depth, columns = matrix.shape
    whole, rest = divmod(columns, PANEL)
    panels = np.zeros((*stack, ceil_divide(columns, PANEL), depth, PANEL), matrix.dtype)
    body = matrix[..., : whole * PANEL].reshape(*stack, depth, whole, PANEL)
    panels[..., :whole, :, :] = body.swapaxes(-2, -3)
    panels[..., whole:, :, :rest] = matrix[..., None, :, whole * PANEL :]
    return panels


def per_column(constant: Array | None, columns: int, default: float = 0.0) -> Array:
    """An aligned copy, which also lets go of the file's pages."""
    return np.array(np.broadcast_to(default if constant is None else constant, columns), np.float32)


class Activation(NamedTuple):
    """A clamp, which costs nothing, or a program that runs while the output is in the cache."""

    bounds: tuple[float, float] = (-math.inf, math.inf)
    program: Array | None = None

    @classmethod
    def of(cls, formula: Formula | None) -> Self:
        if formula is None:
            return cls()
        bounds = bounds_of(formula)
        return cls(bounds) if bounds else cls(program=program_of(formula))


NO_ACTIVATION = Activation()
