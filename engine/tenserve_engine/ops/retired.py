"""Experimental operators that ONNX dropped after opset 9, and that old vision models still hold."""

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Shape
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops.batch_rules import first_axis
from tenserve_engine.ops.nn.activations import affine, parametric_softplus, scaled_tanh
from tenserve_engine.ops.nn.normalization import mean_variance_normalization, present_axes
from tenserve_engine.ops.nn.pooling import images_and_channels
from tenserve_engine.ops.registry import Declaration, alias, op
from tenserve_engine.ops.shape_rules import input_dtype, like_input
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor import activations, slicing
from tenserve_engine.ops.tensor.operands import per_channel, require_rank
from tenserve_engine.ops.tensor.precision import in_float
from tenserve_engine.ops.tensor.shared_rules import same_axis

_ELEMENTWISE: Declaration = {"shape": like_input, "dtype": input_dtype, "rows": same_axis}

op("Affine", **_ELEMENTWISE)(in_float(affine))
op("ParametricSoftplus", **_ELEMENTWISE)(in_float(parametric_softplus))
op("ScaledTanh", **_ELEMENTWISE)(in_float(scaled_tanh))
alias(activations.thresholded_relu, "ThresholdedRelu", until=9)
alias(slicing.slice_by_inputs, "DynamicSlice")


@op("Scale", **_ELEMENTWISE)
@in_float
def scale(x: Array, /, *, scale: float = 1.0) -> Array:
    return x * scale


@op("ImageScaler", shape=like_input, dtype=input_dtype, rows=first_axis)
@in_float
def image_scaler(x: Array, /, *, bias: tuple[float, ...] = (), scale: float = 1.0) -> Array:
    require_rank("the input", x, 4)
    y = x * scale
    if bias:
        y += per_channel("the bias", np.array(bias, x.dtype), x)
    return y


@op("MeanVarianceNormalization", until=8, shape=like_input, dtype=input_dtype)
@in_float
def normalize_images(
    x: Array, /, *, across_channels: int = 0, normalize_variance: int = 1
) -> Array:
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    if normalize_variance or not x.size:
        return mean_variance_normalization(x, axes=axes)
    centered: Array = x - x.mean(present_axes(axes, x.ndim), np.float64, keepdims=True).astype(
        x.dtype
    )
    return centered


def _cropped_shape(site: Site) -> Shape:
    batch, channels, height, width = site.shape(0)
    left, top, right, bottom = site["border"]
    return batch, channels, *(site["scale"] or (height - top - bottom, width - left - right))


@op("Crop", shape=_cropped_shape, dtype=input_dtype, rows=images_and_channels)
class Crop:
    """Cuts `border` off each side or, with `scale`, takes that size from its top left corner."""

    def __init__(self, *, border: Ints, scale: Ints = ()) -> None:
        if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
            raise OperatorError(
                f"border is {list(border)} and scale {list(scale)}; they must be "
                "[left, top, right, bottom] and [height, width], and not negative"
            )
        self.border, self.size = border, scale

    def __call__(self, x: Array, /) -> Array:
        require_rank("the input", x, 4)
        left, top, right, bottom = self.border
        height, width = self.size or (x.shape[2] - top - bottom, x.shape[3] - left - right)
        y = x[:, :, top : top + height, left : left + width]
        if y.shape[2:] != (height, width):
            raise OperatorError(
                f"an image of size {list(x.shape[2:])} is too small to crop; send a larger one"
            )
        return y
