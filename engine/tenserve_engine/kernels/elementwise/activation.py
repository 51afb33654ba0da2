"""The elementwise formula that follows a product or a convolution, in the form that it runs."""

import math
from typing import NamedTuple, Self

from tenserve_engine.ir import Array
from tenserve_engine.kernels.elementwise.bytecode import bounds_of, program_of
from tenserve_engine.ops.fused.formula import Formula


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
