"""Products with their bias, then a residual, then an activation."""

from typing import Any

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape
from tenserve_engine.ops.batch_rules import leading_axes
from tenserve_engine.ops.fused.formula import Formula
from tenserve_engine.ops.microsoft.block_quantized import MatMulNBits
from tenserve_engine.ops.nn.convolution import Conv, ConvTranspose
from tenserve_engine.ops.registry import BUILT_IN, FUSED, NEWEST, ShapeRule, op
from tenserve_engine.ops.shape_rules import broadcast_shapes, input_dtype
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.arithmetic import add
from tenserve_engine.ops.tensor.products import matmul


def check_depth(x: Array, depth: int) -> None:
    if x.shape[-1:] != (depth,):
        raise OperatorError(
            f"the input's last axis must have size {depth} to match the weight, "
            f"but its shape is {list(x.shape)}"
        )


def finish(y: Array, residual: Array | None, activation: Formula | None) -> Array:
    if residual is not None:
        y = add(y, residual)
    return y if activation is None else activation.function(y)


def _linear_shape(residual: int) -> ShapeRule:
    def rule(site: Site) -> Shape:
        shape = (*site.shape(0)[:-1], site.attributes.get("N") or site.shape(1)[1])
        return broadcast_shapes(shape, site.shape(residual)) if site.has(residual) else shape

    return rule


@op("Linear", domain=FUSED, shape=_linear_shape(3), dtype=input_dtype, rows=leading_axes(0, 3))
def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    /,
    *,
    activation: Formula | None = None,
) -> Array:
    if x.ndim == 2 and x.shape[1] == len(weight):
        y: Array = x.dot(weight)
    else:
        check_depth(x, len(weight))
        y = matmul(x, weight)
    if bias is not None:
        y += bias
    return finish(y, residual, activation)


@op("BlockLinear", domain=FUSED, shape=_linear_shape(5), dtype=input_dtype, rows=leading_axes(0, 5))
class BlockLinear:
    """Its attributes are MatMulNBits' own."""

    def __init__(self, *, activation: Formula | None = None, **attributes: Any) -> None:
        self.product, self._activation = MatMulNBits(**attributes), activation

    def __call__(
        self,
        x: Array,
        packed: Array,
        scales: Array,
        zero_points: Array | None = None,
        bias: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        y = self.product(x, packed, scales, zero_points, None, bias)
        return finish(y, residual, self._activation)


def _declare_convolution(name: str, convolution: type) -> None:
    """Its nodes hold every attribute of the standard operator, defaults included."""
    standard = BUILT_IN.find("", name, NEWEST)

    def shape(site: Site) -> Shape:
        assert standard is not None and standard.shape is not None
        plain: Any = standard.shape(site)
        return broadcast_shapes(plain, site.shape(3) if site.has(3) else ())

    @op(name, domain=FUSED, shape=shape, dtype=input_dtype, slides=True)
    class Fused:
        def __init__(self, *, activation: Formula | None = None, **attributes: Any) -> None:
            self._convolve, self._activation = convolution(**attributes), activation

        def __call__(
            self, x: Array, weight: Array, bias: Array | None = None, residual: Array | None = None
        ) -> Array:
            return finish(self._convolve(x, weight, bias), residual, self._activation)


_declare_convolution("Conv", Conv)
_declare_convolution("ConvTranspose", ConvTranspose)
