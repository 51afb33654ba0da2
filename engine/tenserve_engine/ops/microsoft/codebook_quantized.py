"""MatMulBnb4: weights in the two 4-bit formats of bitsandbytes."""

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.ops.batch_rules import all_but_last
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.registry import MICROSOFT, op
from tenserve_engine.ops.shape_rules import input_dtype
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import positive, require_choice, require_shape
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.products import matmul

_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
# NormalFloat's levels are quantiles of the normal distribution.
_NF4 = (
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)
_CODEBOOKS = np.array([(*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES), _NF4], np.float32)


def _shape(site: Site) -> Shape:
    return *site.shape(0)[:-1], site["N" if site["transB"] else "K"]


@op("MatMulBnb4", domain=MICROSOFT, shape=_shape, dtype=input_dtype, rows=all_but_last)
class MatMulBnb4:
    """`training_mode` changes no result."""

    def __init__(
        self,
        *,
        K: int,
        N: int,
        block_size: int,
        quant_type: int,
        training_mode: int = 0,
        transB: int = 1,
    ) -> None:
        require_choice("quant_type", quant_type, (0, 1))
        self._shape, self._transposes = (positive("N", N), positive("K", K)), transB
        self._block_size, self._codebook = (
            positive("block_size", block_size),
            _CODEBOOKS[quant_type],
        )

    def matrix(self, packed: Array, scales: Array) -> Array:
        """The right operand in float32. Blocks run on from one row of [N, K] into the next."""
        count = self._shape[0] * self._shape[1]
        if packed.dtype != np.uint8:
            raise OperatorError(f"B is {packed.dtype}; it must be uint8")
        require_shape("B", packed, ceil_divide(count, 2))
        require_shape("absmax", scales, ceil_divide(count, self._block_size))
        reserve(12 * count)
        levels = self._codebook[np.stack([packed >> 4, packed & 15], 1).ravel()[:count]]
        levels *= widened(scales).repeat(min(self._block_size, count))[:count]
        matrix: Array = levels.reshape(self._shape)
        return matrix.T if self._transposes else matrix

    def __call__(self, x: Array, packed: Array, scales: Array, /) -> Array:
        return matmul(widened(x), self.matrix(packed, scales)).astype(x.dtype, copy=False)
