"""Motifs whose rules hold for ordinary inputs, and need care for empty, huge or missing ones."""

import numpy as np

from tests.support.random_graphs.builder import SIZES, Tensor


def requantize(b, x):
    """It rounds an input, since the least error in a computed value could change its level."""
    shape = [size if isinstance(size, int) or size in SIZES else 1 for size in x.shape]
    grid = b.constant(b.pick(0.25, 0.03)), b.constant(b.pick(0, 8), b.pick(np.int8, np.uint8))
    levels = b.op("QuantizeLinear", b.input(*shape), *grid)
    return Tensor(b.op("Add", x, b.op("DequantizeLinear", levels, *grid)), x.shape)


def report_reshaped(b, x):
    """Where a size that is computed turns out to be 0, Reshape copies an axis instead."""
    sizes = [b.ints(1), b.size(x, int(b.rng.integers(len(x.shape)))), b.ints(-1)]
    target = b.op("Concat", *(sizes[i] for i in b.rng.permutation(3)), axis=0)
    b.outputs.append(b.op("Shape", b.op("Reshape", x, target)))
    return x


def slice_to_a_far_bound(b, x):
    start, end, step = b.pick(
        (-1, 2**63 - 1, -1), (-1, 2**31 - 1, -1), (10**9, -(10**9), -1), (0, 10**9, 1)
    )
    axis = int(b.rng.integers(len(x.shape)))
    result = b.op("Slice", x, b.ints(start), b.ints(end), b.ints(axis), b.ints(step))
    b.outputs.append(b.op("Shape", result))
    return Tensor(result, x.shape)


def append_nothing(b, x):
    """The part has length 0, and other sizes that do not fit."""
    axis = int(b.rng.integers(len(x.shape)))
    nothing = b.input(*(0 if other == axis else "misfit" for other in range(len(x.shape))))
    result = b.op("Concat", x, nothing, axis=axis)
    b.outputs.append(b.op("Shape", result))
    return Tensor(result, x.shape)


MOTIFS = [requantize, report_reshaped, report_reshaped, slice_to_a_far_bound, append_nothing]
