"""The LSTM that ONNX Runtime's dynamic quantizer writes."""

from functools import partial

from tenserve_engine.ir import Array
from tenserve_engine.ops.nn.activations import Activation
from tenserve_engine.ops.nn.quantized.linear import (
    centered,
    dequantize_linear,
    dynamic_quantize_linear,
)
from tenserve_engine.ops.nn.recurrent import LSTM, Step, recurrent_shapes
from tenserve_engine.ops.registry import MICROSOFT, op
from tenserve_engine.ops.shape_rules import input_dtype
from tenserve_engine.ops.tensor.operands import require_rank, require_shape


def _in_eight_bits(x: Array) -> Array:
    return dequantize_linear(*dynamic_quantize_linear(x))


def _dequantized(name: str, weight: Array, scale: Array, zero_point: Array) -> Array:
    """From [direction, input, gate], with scales by direction or also by gate, to LSTM's layout."""
    require_rank(name, weight, 3)
    shape = (len(weight), weight.shape[2])[: max(1, scale.ndim)]
    require_shape(f"{name}'s scale", scale, *shape)
    require_shape(f"{name}'s zero point", zero_point, *shape)
    values = centered(weight, zero_point.reshape(len(weight), 1, -1))
    values *= scale.reshape(len(weight), 1, -1)
    return values.mT


class _RoundingLSTM(LSTM):
    def _step(
        self, recurrence: Array, bias: Array, peepholes: Array | None, activations: list[Activation]
    ) -> tuple[Step, Array]:
        step, offset = super()._step(recurrence, bias, peepholes, activations)

        def rounding_step(projected: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            return step(projected, (_in_eight_bits(state[0]), state[1]))

        return rounding_step, offset


@op(
    "DynamicQuantizeLSTM",
    domain=MICROSOFT,
    shape=partial(recurrent_shapes, hidden_axis=1),
    dtype=input_dtype,
)
class DynamicQuantizeLSTM:
    """The input and each step's hidden state are quantized, each with one scale for the batch."""

    def __init__(
        self,
        *,
        activation_alpha: tuple[float, ...] = (),
        activation_beta: tuple[float, ...] = (),
        activations: tuple[str, ...] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
    ) -> None:
        self.lstm = _RoundingLSTM(
            activation_alpha=activation_alpha,
            activation_beta=activation_beta,
            activations=activations,
            clip=clip,
            direction=direction,
            hidden_size=hidden_size,
            input_forget=input_forget,
        )

    def __call__(
        self,
        x: Array,
        weight: Array,
        recurrence: Array,
        bias: Array | None,
        lengths: Array | None,
        hidden: Array | None,
        cell: Array | None,
        peepholes: Array | None,
        w_scale: Array,
        w_zero: Array,
        r_scale: Array,
        r_zero: Array,
        /,
    ) -> tuple[Array, ...]:
        weight = _dequantized("W", weight, w_scale, w_zero)
        recurrence = _dequantized("R", recurrence, r_scale, r_zero)
        return self.lstm(
            _in_eight_bits(x), weight, recurrence, bias, lengths, hidden, cell, peepholes
        )
