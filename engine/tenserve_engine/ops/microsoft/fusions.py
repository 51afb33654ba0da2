"""Activations, products and normalizations that ONNX Runtime's optimizers fuse."""

from functools import partial

import numpy as np

from tenserve_engine.ir import Array, Shape, dtypes
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops import batch_rules
from tenserve_engine.ops.batch_rules import batch_first
from tenserve_engine.ops.nn.activations import named_activation
from tenserve_engine.ops.nn.convolution import Convolution, convolved_shape, with_bias
from tenserve_engine.ops.nn.normalization import layer_normalization, rms_normalization
from tenserve_engine.ops.registry import MICROSOFT, Declaration, PartialShape, alias, op
from tenserve_engine.ops.shape_rules import input_dtype, like_input
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor import activations, erf, products
from tenserve_engine.ops.tensor.operands import require_broadcast_to, require_shape
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.products import product_shape

_ELEMENTWISE: Declaration = {
    "domain": MICROSOFT,
    "shape": like_input,
    "dtype": input_dtype,
    "rows": batch_rules.broadcasting,
}


def _plus_bias(x: Array, bias: Array | None) -> Array:
    if bias is None:
        return widened(x)
    require_shape("the bias", bias, *x.shape[-1:])
    total: Array = widened(x) + widened(bias)
    return total


@op("Gelu", **_ELEMENTWISE)
@op("BiasGelu", **_ELEMENTWISE)
def gelu(x: Array, bias: Array | None = None, /) -> Array:
    return erf.gelu(_plus_bias(x, bias)).astype(x.dtype, copy=False)


@op("FastGelu", **_ELEMENTWISE)
def fast_gelu(x: Array, bias: Array | None = None, /) -> Array:
    return erf.gelu(_plus_bias(x, bias), approximate="tanh").astype(x.dtype, copy=False)


@op("QuickGelu", **_ELEMENTWISE)
def quick_gelu(x: Array, /, *, alpha: float = 1.702) -> Array:
    return activations.swish(x, alpha=alpha)


def _operand_axes(rank: int, transposed: int, batch_transposed: int) -> list[int]:
    axes = list(range(rank))
    if batch_transposed and rank > 2:
        axes = [*axes[1:-1], 0, rank - 1]
    return [*axes[:-2], *axes[:-3:-1]] if transposed else axes


def _axes_at(site: Site, position: int) -> list[int]:
    letter = "AB"[position]
    return _operand_axes(site.rank(position), site[f"trans{letter}"], site[f"transBatch{letter}"])


def _fused_matmul_shape(site: Site) -> Shape:
    a, b = (tuple(site.shape(p)[axis] for axis in _axes_at(site, p)) for p in (0, 1))
    return product_shape(a, b)


def _fused_matmul_rows(site: Site, position: int, axis: int) -> int | None:
    rank, other_rank = site.rank(position), site.rank(1 - position)
    moved = _axes_at(site, position).index(axis)
    if min(rank, other_rank) < 2 or moved == rank - 1 - position:
        return None
    return moved + max(other_rank - rank, 0)


@op(
    "FusedMatMul",
    domain=MICROSOFT,
    shape=_fused_matmul_shape,
    dtype=input_dtype,
    rows=_fused_matmul_rows,
)
def fused_matmul(
    a: Array,
    b: Array,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    y = products.matmul(
        widened(a).transpose(_operand_axes(a.ndim, transA, transBatchA)),
        widened(b).transpose(_operand_axes(b.ndim, transB, transBatchB)),
    )
    if alpha != 1:
        y *= alpha
    return y.astype(a.dtype, copy=False)


alias(fused_matmul, "TransposeMatMul", domain=MICROSOFT)


@op(
    "FusedGemm",
    domain=MICROSOFT,
    shape=products.gemm_shape,
    dtype=input_dtype,
    rows=products.gemm_rows,
)
class FusedGemm:
    def __init__(
        self,
        *,
        activation: str,
        activation_alpha: float | None = None,
        activation_beta: float | None = None,
        activation_gamma: float | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        transA: int = 0,
        transB: int = 0,
    ) -> None:
        second = activation_gamma if activation_beta is None else activation_beta
        self.activation = named_activation(activation, iter([activation_alpha]), iter([second]))
        self.gemm = partial(products.gemm, alpha=alpha, beta=beta, transA=transA, transB=transB)

    def __call__(self, a: Array, b: Array, c: Array | None = None, /) -> Array:
        return self.activation(self.gemm(a, b, c))


@op(
    "FusedConv",
    domain=MICROSOFT,
    shape=convolved_shape,
    dtype=input_dtype,
    rows=batch_first(0, 3),
    slides=True,
)
class FusedConv:
    def __init__(
        self,
        *,
        activation: str = "",
        activation_params: tuple[float, ...] = (),
        auto_pad: str = "NOTSET",
        dilations: Ints = (),
        group: int = 1,
        kernel_shape: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
    ) -> None:
        self.convolution = Convolution(
            auto_pad=auto_pad,
            dilations=dilations,
            group=group,
            kernel_shape=kernel_shape,
            pads=pads,
            strides=strides,
        )
        parameters = iter(activation_params)
        self.activation = (
            named_activation(activation, parameters, parameters) if activation else None
        )

    def __call__(
        self, x: Array, weight: Array, bias: Array | None = None, residual: Array | None = None, /
    ) -> Array:
        y = with_bias(self.convolution.convolve(widened(x), widened(weight)), bias)
        if residual is not None:
            require_shape("Z", residual, *y.shape)
            y += widened(residual)
        return (y if self.activation is None else self.activation(y)).astype(x.dtype, copy=False)


def _skip_shapes(site: Site) -> list[PartialShape | None]:
    shape = site.shape(0)
    return [shape, (*shape[:-1], 1), (*shape[:-1], 1), shape]


_SKIP: Declaration = {
    "domain": MICROSOFT,
    "shape": _skip_shapes,
    "dtype": lambda site: [site.dtype(0), dtypes.FLOAT32, dtypes.FLOAT32, site.dtype(0)],
    "rows": batch_rules.leading_axes(*range(5)),
}


def _with_skip(x: Array, skip: Array, bias: Array | None) -> Array:
    require_broadcast_to(skip, x.shape, "skip")
    total: Array = _plus_bias(x, bias) + widened(skip)
    return total


@op("SkipLayerNormalization", **_SKIP)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    /,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    total = _with_skip(x, skip, bias)
    y, mean, inverse = layer_normalization(total, gamma, beta, epsilon=epsilon, output_count=3)
    return y.astype(x.dtype, copy=False), mean, inverse, total.astype(x.dtype, copy=False)


@op("SkipSimplifiedLayerNormalization", **_SKIP)
def skip_rms_normalization(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, /, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _with_skip(x, skip, bias)
    y, inverse = rms_normalization(total, widened(gamma), epsilon=epsilon, output_count=2)
    mean = np.zeros_like(inverse)
    return y.astype(x.dtype, copy=False), mean, inverse, total.astype(x.dtype, copy=False)
