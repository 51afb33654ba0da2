"""Reductions over any set of axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tenserve_engine.ir import Array, Dim, DType, dims
from tenserve_engine.ops.registry import PartialShape, ValuesRule, op
from tenserve_engine.ops.site import Site, Unknown, normalize_axis
from tenserve_engine.ops.tensor.arithmetic import div
from tenserve_engine.ops.tensor.operands import integers
from tenserve_engine.ops.tensor.precision import in_float, widened
from tenserve_engine.ops.tensor.shared_rules import RulesWithValues, element_count, is_known
from tenserve_engine.ops.tensor.strided import reduce_axes

Axes: TypeAlias = tuple[int, ...]
_Reduction: TypeAlias = Callable[[Array, Axes, bool], Any]


def _chosen_axes(axes: Sequence[int], rank: int, noop_with_empty_axes: int) -> Axes:
    if not axes:
        return () if noop_with_empty_axes else tuple(range(rank))
    if not rank and set(axes) <= {0, -1}:  # torch and ONNX Runtime reduce a scalar to itself.
        return ()
    return tuple({normalize_axis(axis, rank) for axis in axes})


def _reduced_axes(site: Site) -> Axes:
    named = site.has(1) and element_count(site, 1)
    axes = site.ints(1) if named else site.attributes.get("axes", ())
    return _chosen_axes(axes, site.rank(0), site.attributes.get("noop_with_empty_axes", 0))


def _reduced_shape(site: Site) -> PartialShape:
    shape = site.shape(0)
    if site["keepdims"] and site.has(1) and not is_known(site, 1) and element_count(site, 1):
        return tuple(1 if size == 1 else None for size in shape)
    axes = _reduced_axes(site)
    if site["keepdims"]:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _reduced_rows(site: Site, position: int, axis: int) -> int | None:
    axes = _reduced_axes(site)
    if position or axis in axes:
        return None
    return axis if site["keepdims"] else axis - sum(other < axis for other in axes)


def _folded(function: Callable[[Dim, Dim], Dim] | None) -> ValuesRule:
    def rule(site: Site) -> Array:
        elements = site.elements(0)
        if function is None or elements.dtype != object:
            raise Unknown
        ufunc = np.frompyfunc(function, 2, 1)
        for axis in _reduced_axes(site):
            elements = ufunc.reduce(elements, axis, keepdims=True)
        return elements if site["keepdims"] else elements.squeeze(_reduced_axes(site))

    return rule


def _reduction(
    name: str, *, axes_input_since: int = 18, on_dimensions: Callable[[Dim, Dim], Dim] | None = None
) -> Callable[[_Reduction], _Reduction]:
    """Declare both forms of a reduction: with its axes as an attribute, then as an input."""
    values = _folded(on_dimensions)
    rules: RulesWithValues = {"shape": _reduced_shape, "rows": _reduced_rows, "values": values}

    def declare(function: _Reduction) -> _Reduction:
        def reduced(x: Array, axes: Axes, keepdims: int) -> Array:
            return np.asarray(function(widened(x), axes, bool(keepdims)), x.dtype)

        @op(name, until=axes_input_since - 1, **rules)
        def by_attribute(x: Array, /, *, axes: Sequence[int] = (), keepdims: int = 1) -> Array:
            return reduced(x, _chosen_axes(axes, x.ndim, 0), keepdims)

        @op(name, since=axes_input_since, **rules)
        def by_input(
            x: Array,
            axes: Array | None = None,
            /,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Array:
            named = () if axes is None else integers(axes, "axes")
            return reduced(x, _chosen_axes(named, x.ndim, noop_with_empty_axes), keepdims)

        return function

    return declare


def _limits(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


@_reduction("ReduceSum", axes_input_since=13, on_dimensions=lambda a, b: a + b)
def _sum(x: Array, axes: Axes, keepdims: bool) -> Any:
    return reduce_axes(np.add, x, axes, keepdims)


@_reduction("ReduceProd", on_dimensions=lambda a, b: a * b)
def _product(x: Array, axes: Axes, keepdims: bool) -> Any:
    return reduce_axes(np.multiply, x, axes, keepdims)


@_reduction("ReduceMax", on_dimensions=dims.maximum)
def _largest(x: Array, axes: Axes, keepdims: bool) -> Any:
    return reduce_axes(np.maximum, x, axes, keepdims, initial=_limits(x.dtype)[0])


@_reduction("ReduceMin", on_dimensions=dims.minimum)
def _smallest(x: Array, axes: Axes, keepdims: bool) -> Any:
    return reduce_axes(np.minimum, x, axes, keepdims, initial=_limits(x.dtype)[1])


@_reduction("ReduceMean")
def _mean(x: Array, axes: Axes, keepdims: bool) -> Any:
    count = max(math.prod([x.shape[axis] for axis in axes]), 1)
    if x.dtype.kind == "f":
        return _sum(x, axes, keepdims) / count
    total = x.sum(axes, keepdims=keepdims)
    return div(total, np.array(count, total.dtype))


@_reduction("ReduceL1")
def _l1_norm(x: Array, axes: Axes, keepdims: bool) -> Any:
    return _sum(abs(x), axes, keepdims)


@_reduction("ReduceSumSquare")
def _sum_of_squares(x: Array, axes: Axes, keepdims: bool) -> Any:
    return _sum(x * x, axes, keepdims)


@_reduction("ReduceL2")
@in_float
def _l2_norm(x: Array, axes: Axes, keepdims: bool) -> Any:
    return np.sqrt(_sum_of_squares(x, axes, keepdims))


@_reduction("ReduceLogSum")
@in_float
def _log_sum(x: Array, axes: Axes, keepdims: bool) -> Any:
    return np.log(_sum(x, axes, keepdims))


@_reduction("ReduceLogSumExp")
@in_float
def _log_sum_exp(x: Array, axes: Axes, keepdims: bool) -> Any:
    peak = _largest(x, axes, True)
    shift = np.where(np.isfinite(peak), peak, 0)
    result = _log_sum(np.exp(x - shift), axes, True) + shift
    return result if keepdims else result.squeeze(axes)
