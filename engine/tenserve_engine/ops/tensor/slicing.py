"""Slice."""

from collections.abc import Sequence

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, dims
from tenserve_engine.ir.assumptions import assume_nonnegative
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.operands import distinct_axes, integers
from tenserve_engine.ops.tensor.shared_rules import (
    RulesWithValues,
    dims_or_none,
    is_known,
    moves_elements,
)

_WHOLE = slice(None)
# ONNX Runtime reads these ends as "as far as there is", in either direction.
_NO_END = (2**31 - 1, 2**63 - 1)
# Exporters also write "to the end" as any number from this up; tf2onnx writes just this.
_FAR = 10**9
_LONGER_THAN_ANY_AXIS = 2**62


def _span(size: int, start: int, end: int, step: int) -> slice:
    if step == 0:
        raise OperatorError("a step is 0")
    # Going backward from before the beginning, Python takes nothing and ONNX the first element.
    return slice(0 if start < -size else start, None if end in _NO_END else end, step)


def _slice_length(size: int, start: int, end: int, step: int) -> int:
    return len(range(size)[_span(size, start, end, step)])


def _reaches(bound: Dim, size: Dim) -> bool:
    """Whether the bound is known, or may be assumed, to be at least the size."""
    if isinstance(bound, int) and bound >= _FAR:
        return bound >= _LONGER_THAN_ANY_AXIS or assume_nonnegative(bound - size)
    return dims.is_nonnegative(bound - size)


def _length(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    """A polynomial where the signs of the bounds are known, so that equal sizes look equal."""
    if isinstance(step, int) and step > 0 and dims.symbols_of(size, start, end):
        to_the_end = end in _NO_END or _reaches(end, size)
        length: Dim | None = None
        if dims.is_nonnegative(start):
            if to_the_end:
                length = size - start
            elif dims.is_nonnegative(end):
                length = dims.minimum(end, size) - start
            elif dims.is_nonnegative(-end - 1):
                length = size + end - start
        elif to_the_end and dims.is_nonnegative(-start - 1):
            length = dims.minimum(-start, size)
        if length is not None:
            whole = length == size
            return ((size if whole else dims.maximum(length, 0)) + step - 1) // step
    from_the_last = step == -1 and (start == -1 or _reaches(start, size))
    if from_the_last and (end in _NO_END or _reaches(-end, size + 1)):
        return size
    return dims.apply(_slice_length, size, start, end, step)


def _bounds(site: Site) -> dict[int, tuple[Dim | None, ...]]:
    """The start, end and step on each sliced axis."""
    if "starts" in site.attributes:
        starts, ends, axes = site["starts"], site["ends"], site["axes"]
    else:
        starts, ends = dims_or_none(site, 1), dims_or_none(site, 2)
        axes = site.ints(3) if site.has(3) else None
    steps = dims_or_none(site, 4) if site.has(4) else [1] * len(starts)
    axes = distinct_axes(axes or range(len(starts)), site.rank(0))
    return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))


def _slice_shape(site: Site) -> PartialShape:
    if site.has(3) and not is_known(site, 3):
        return (None,) * site.rank(0)
    shape = site.shape(0)
    sizes: list[Dim | None] = list(shape)
    for axis, (start, end, step) in _bounds(site).items():
        if start is None or end is None or step is None:
            sizes[axis] = None
        else:
            sizes[axis] = _length(shape[axis], start, end, step)
    return tuple(sizes)


def _slice_rows(site: Site, position: int, axis: int) -> int | None:
    if position:
        return None
    start, _, step = _bounds(site).get(axis, (0, None, 1))
    whole = start == 0 and step == 1 and site.output_shape()[axis] == site.shape(0)[axis]
    return axis if whole else None


_SLICE: RulesWithValues = {"shape": _slice_shape, "values": moves_elements, "rows": _slice_rows}


def _sliced(
    x: Array,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None,
    steps: Sequence[int] | None,
) -> Array:
    count = len(starts)
    axes, steps = axes or range(count), steps or (1,) * count
    if not count == len(ends) == len(axes) == len(steps):
        raise OperatorError(
            f"starts {list(starts)}, ends {list(ends)}, axes {list(axes)} and steps {list(steps)} "
            "must be equally long"
        )
    index = [_WHOLE] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        if index[normalize_axis(axis, x.ndim)] is not _WHOLE:
            distinct_axes(axes, x.ndim)
        index[axis] = _span(x.shape[axis], start, end, step)
    return x[tuple(index)] if index else x


@op("Slice", until=9, view=True, **_SLICE)
def slice_by_attributes(
    x: Array, /, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Array:
    return _sliced(x, starts, ends, axes, None)


@op("Slice", since=10, view=True, **_SLICE)
def slice_by_inputs(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None, /
) -> Array:
    return _sliced(
        x,
        integers(starts, "starts"),
        integers(ends, "ends"),
        None if axes is None else integers(axes, "axes"),
        None if steps is None else integers(steps, "steps"),
    )
