"""Running sums and products."""

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.site import normalize_axis
from tenserve_engine.ops.tensor.operands import integer
from tenserve_engine.ops.tensor.precision import in_float, widened
from tenserve_engine.ops.tensor.shared_rules import off_axis, same_axis_except


def _declare(name: str, ufunc: np.ufunc, since: int) -> None:
    @op(name, since=since, shape=like_input, rows=same_axis_except(lambda site: site.ints(1)))
    def running(x: Array, axis: Array, /, *, exclusive: int = 0, reverse: int = 0) -> Array:
        along = normalize_axis(integer(axis, "axis"), x.ndim)
        values = widened(x)
        result = np.empty_like(values)
        source, target = (a.swapaxes(0, along)[:: -1 if reverse else 1] for a in (values, result))
        if exclusive:
            target[:1] = ufunc.identity
            source, target = source[:-1], target[1:]
        ufunc.accumulate(source, 0, result.dtype, target)
        return result.astype(x.dtype, copy=False)


_declare("CumSum", np.add, since=11)
_declare("CumProd", np.multiply, since=26)


@op("LogCumSumExp", since=29, shape=like_input, rows=off_axis)
@in_float
def log_cum_sum_exp(x: Array, /, *, axis: int = 0) -> Array:
    return np.logaddexp.accumulate(x, normalize_axis(axis, x.ndim), np.float64).astype(x.dtype)
