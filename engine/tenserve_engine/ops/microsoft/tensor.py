"""Tensor operators that exporters took from ONNX Runtime before the standard had them."""

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape, dims, dtypes
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.nn.vision import warping
from tenserve_engine.ops.registry import MICROSOFT, PartialShape, alias, op
from tenserve_engine.ops.shape_rules import input_dtype, like_input
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor import creation, gathering, layout, padding, reshaping, selection
from tenserve_engine.ops.tensor.operands import Positive, integer, require_square
from tenserve_engine.ops.tensor.precision import in_float
from tenserve_engine.ops.tensor.shared_rules import same_axis_except

alias(gathering.gather_nd, "GatherND", domain=MICROSOFT)
alias(warping.grid_sample_2d, "GridSample", domain=MICROSOFT)
alias(padding.pad, "Pad", domain=MICROSOFT)
alias(layout.trilu, "Trilu", domain=MICROSOFT)


@op(
    "Inverse",
    domain=MICROSOFT,
    shape=like_input,
    dtype=input_dtype,
    rows=same_axis_except(lambda site: (-2, -1)),
)
@in_float
def inverse(x: Array, /) -> Array:
    require_square(x)
    try:
        return np.linalg.inv(x)
    except np.linalg.LinAlgError:
        raise OperatorError("a matrix is singular, so it has no inverse") from None


@op("Range", domain=MICROSOFT, shape=lambda site: (None,), dtype=input_dtype)
def arange(start: Array, limit: Array, delta: Array | None = None, /) -> Array:
    return creation.arange(start, limit, np.ones((), start.dtype) if delta is None else delta)


def _expanded_shape(site: Site) -> Shape:
    shape, (axis,) = site.shape(0), site.ints(1)
    axis = normalize_axis(axis, len(shape) + 1)
    return *shape[:axis], 1, *shape[axis:]


@op("ExpandDims", domain=MICROSOFT, shape=_expanded_shape, dtype=input_dtype)
def expand_dims(x: Array, axis: Array, /) -> Array:
    return reshaping.unsqueeze_by_attribute(x, axes=[integer(axis, "axis")])


def _unique_shapes(site: Site) -> list[PartialShape | None]:
    count = dims.unknown()
    return [(count,), (dims.product(site.shape(0)),), (count,)]


@op(
    "Unique",
    domain=MICROSOFT,
    shape=_unique_shapes,
    dtype=lambda site: [site.dtype(0), dtypes.INT64, dtypes.INT64],
)
def unique(x: Array, /) -> tuple[Array, Array, Array]:
    distinct, _, positions, counts = selection.unique(x, sorted=0)
    return distinct, positions, counts


def _unfolded_shape(site: Site) -> Shape:
    shape = list(site.shape(0))
    axis = normalize_axis(site["dim"], len(shape))
    shape[axis] = (shape[axis] - site["size"]) // site["step"] + 1
    return *shape, site["size"]


@op(
    "UnfoldTensor",
    domain=MICROSOFT,
    shape=_unfolded_shape,
    dtype=input_dtype,
    rows=same_axis_except(lambda site: [site["dim"]]),
)
def unfold(x: Array, /, *, size: Positive, dim: int = -1, step: Positive = 1) -> Array:
    """Sliding windows along one axis, on a new last axis."""
    axis = normalize_axis(dim, x.ndim)
    if size > x.shape[axis]:
        raise OperatorError(f"axis {axis} of size {x.shape[axis]} is shorter than a window, {size}")
    windows = np.lib.stride_tricks.sliding_window_view(x, size, axis)
    return windows[(slice(None),) * axis + (slice(None, None, step),)].copy()


@op("DynamicTimeWarping", domain=MICROSOFT, shape=lambda _: (2, None), dtype=lambda _: dtypes.INT32)
def dynamic_time_warping(x: Array, /) -> Array:
    """The cheapest path through a matrix of costs, by which Whisper gives words their times."""
    if x.ndim < 2 or x.shape[:-2] not in ((), (1,)) or not x.size:
        raise OperatorError(f"the costs have shape {list(x.shape)}; it must be [M, N] or [1, M, N]")
    height, width = x.shape[-2:]
    costs = x.reshape(height, width)
    reserve((height + 1) * (width + 1) * 5)
    totals = np.full((height + 1, width + 1), np.inf, np.float32)
    totals[0, 0] = 0
    moves = np.zeros(totals.shape, np.int8)
    # A cell needs only the two antidiagonals before its own.
    for diagonal in range(2, height + width + 1):
        i = np.arange(max(1, diagonal - width), min(height, diagonal - 1) + 1)
        j = diagonal - i
        both, down, across = before = totals[i - 1, j - 1], totals[i - 1, j], totals[i, j - 1]
        move = np.select(
            [(both < down) & (both < across), (down < both) & (down < across)], [0, 1], 2
        )
        moves[i, j], totals[i, j] = move, costs[i - 1, j - 1] + np.choose(move, before)
    path, row, column = [], height, width
    while row and column:
        path.append((row - 1, column - 1))
        step = int(moves[row, column])
        row, column = row - (step != 2), column - (step != 1)
    return np.array(path[::-1], np.int32).T
