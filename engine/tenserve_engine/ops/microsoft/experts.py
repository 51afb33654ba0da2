"""Mixture-of-experts layers, with float or block-quantized weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Node
from tenserve_engine.ops.budget import interruptible
from tenserve_engine.ops.microsoft.block_quantized import BlockWeights, unpacked
from tenserve_engine.ops.nn.softmax import softmax
from tenserve_engine.ops.registry import MICROSOFT, op
from tenserve_engine.ops.shape_rules import input_dtype, like_input
from tenserve_engine.ops.tensor.activations import relu, swish
from tenserve_engine.ops.tensor.erf import gelu
from tenserve_engine.ops.tensor.operands import Positive, require_rank, require_shape
from tenserve_engine.ops.tensor.precision import widened

_Activation: TypeAlias = Literal["relu", "gelu", "silu", "identity", "swiglu", "geglu"]
_Bits: TypeAlias = Literal[2, 4, 8]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "gelu": partial(gelu, approximate="tanh"),
    "geglu": partial(gelu, approximate="tanh"),
    "silu": swish,
    "identity": np.asarray,
}


class _Layer(NamedTuple):
    """One dense layer of every expert."""

    name: str
    weights: Array
    """[expert, outputs, inputs], unless `product` unpacks them."""
    bias: Array | None
    product: Callable[["_Layer", int, Array], Array]

    def __call__(self, expert: int, x: Array) -> Array:
        y = self.product(self, expert, x)
        if self.bias is not None:
            require_shape(f"{self.name}'s bias", self.bias, len(self.weights), y.shape[1])
            y += widened(self.bias[expert])
        return y

    def matrix(self, expert: int, width: int) -> Array:
        """Early exports declare [expert, inputs, outputs] for the very same bytes."""
        if width not in self.weights.shape[1:]:
            raise OperatorError(
                f"{self.name} has shape {list(self.weights.shape)}, which does not fit its input"
            )
        rows: Array = self.weights[expert].reshape(-1, width)
        return rows


def _float_product(layer: _Layer, expert: int, x: Array) -> Array:
    y: Array = x @ widened(layer.matrix(expert, x.shape[1])).T
    return y


def _quantized_product(
    scales: Array, zero_points: Array | None, bits: int, layer: _Layer, expert: int, x: Array
) -> Array:
    """`scales` has a value for each output, or for each block of each output's inputs."""
    depth = x.shape[1]
    if layer.weights.dtype != np.uint8:
        raise OperatorError(f"{layer.name} is {layer.weights.dtype}; it must be uint8")
    packed = layer.matrix(expert, depth * bits // 8)
    width, blocks = len(packed), math.prod(scales.shape[2:])
    require_shape(f"{layer.name}'s scales", scales, len(layer.weights), width, *scales.shape[2:3])
    if not blocks or depth % blocks:
        raise OperatorError(f"{layer.name}'s {depth} inputs do not divide into {blocks} blocks")
    if zero_points is None:
        zeros = np.broadcast_to(np.float32(2 ** (bits - 1)), (width, blocks))
    else:
        name, experts = f"{layer.name}'s zero points", len(layer.weights)
        require_rank(name, zero_points, 2, 3)
        require_shape(name, zero_points, experts, *zero_points.shape[1:])
        zeros = unpacked(zero_points[expert], bits)[..., : scales.shape[-1]].reshape(width, blocks)
    steps = widened(scales[expert]).reshape(width, blocks)
    return BlockWeights(packed, steps, zeros, None, depth, bits, depth // blocks).times(x)


class _Experts:
    """Sends each token through its `k` best experts, and sums their weighted answers."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.count: int = attributes["k"]
        self.normalizes = bool(attributes["normalize_routing_weights"])
        self.activation: str = attributes["activation_type"]
        self.fusion: int = attributes["swiglu_fusion"]
        self.alpha: float = attributes["activation_alpha"]
        self.beta: float = attributes["activation_beta"]
        self.limit: float = attributes["swiglu_limit"]

    def choose(self, scores: Array) -> Array:
        """[token, k]: the best experts, the first of equals winning."""
        require_rank("router_probs", scores, 2)
        if self.count > scores.shape[1]:
            raise OperatorError(f"k is {self.count}, but there are {scores.shape[1]} experts")
        return np.argsort(-widened(scores), 1, kind="stable")[:, : self.count]

    def mix(self, x: Array, scores: Array, chosen: Array, shares: Array, *layers: _Layer) -> Array:
        require_rank("the input", x, 2, 3)
        tokens = widened(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
        for layer in layers:
            require_rank(layer.name, layer.weights, 3)
            require_shape("router_probs", scores, len(tokens), len(layer.weights))
        y = np.zeros_like(tokens)
        for expert in interruptible(np.unique(chosen).tolist()):
            rows, slots = np.nonzero(chosen == expert)
            answers = self._expert(expert, tokens[rows], *layers)
            require_shape("an expert's output", answers, len(rows), tokens.shape[1])
            y[rows] += answers * shares[rows, slots, None]
        return y.reshape(x.shape).astype(x.dtype, copy=False)

    def _expert(self, expert: int, x: Array, fc1: _Layer, fc2: _Layer, *fc3: _Layer) -> Array:
        gate = fc1(expert, x)
        if fc3:
            linear = fc3[0](expert, x)
        elif not self.activation.endswith("glu"):
            return fc2(expert, _ACTIVATIONS[self.activation](gate))
        elif self.fusion == 2:
            gate, linear = np.array_split(gate, 2, 1)
        else:
            gate, linear = gate[:, ::2], gate[:, 1::2]
        require_shape("the linear half of the gated unit", linear, *gate.shape)
        if self.activation != "swiglu":
            return fc2(expert, _ACTIVATIONS[self.activation](gate) * linear)
        gate, linear = np.minimum(gate, self.limit), linear.clip(-self.limit, self.limit)
        return fc2(expert, swish(gate, alpha=self.alpha) * (linear + self.beta))


@op("MoE", domain=MICROSOFT, shape=like_input, dtype=input_dtype)
class MoE(_Experts):
    def __init__(
        self,
        *,
        activation_alpha: float = 1.0,
        activation_beta: float = 0.0,
        activation_type: _Activation = "relu",
        k: Positive = 1,
        normalize_routing_weights: int = 0,
        swiglu_fusion: Literal[0, 1, 2] = 0,
        swiglu_limit: float = math.inf,
        swiglu_limit_after_activation: Literal[0] = 0,
        use_sparse_mixer: Literal[0] = 0,
    ) -> None:
        super().__init__(locals())

    def __call__(
        self,
        x: Array,
        scores: Array,
        fc1: Array,
        fc1_bias: Array | None,
        fc2: Array,
        fc2_bias: Array | None = None,
        fc3: Array | None = None,
        fc3_bias: Array | None = None,
        /,
    ) -> Array:
        given = ("fc1", fc1, fc1_bias), ("fc2", fc2, fc2_bias), ("fc3", fc3, fc3_bias)
        layers = [_Layer(name, w, b, _float_product) for name, w, b in given if w is not None]
        chosen = self.choose(scores)
        shares = np.take_along_axis(softmax(widened(scores)), chosen, 1)
        if self.normalizes:
            shares /= shares.sum(1, keepdims=True)
        return self.mix(x, scores, chosen, shares, *layers)


def _check_third_layer(node: Node) -> None:
    if node.input(8) is not None and node.input(9) is None:
        raise OperatorError("fc3 has weights but no scales")


@op("QMoE", domain=MICROSOFT, shape=like_input, dtype=input_dtype, check=_check_third_layer)
class QMoE(_Experts):
    """`accuracy_level` only permits less precision, and the scales' shapes give `block_size`."""

    def __init__(
        self,
        *,
        accuracy_level: int = 0,
        activation_alpha: float = 1.0,
        activation_beta: float = 0.0,
        activation_type: _Activation = "relu",
        block_size: int = 0,
        expert_weight_bits: _Bits = 4,
        fc1_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
        fc2_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
        fc3_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
        k: Positive = 1,
        normalize_routing_weights: int = 0,
        quant_type: Literal["int"] = "int",
        swiglu_fusion: Literal[0, 1, 2] = 0,
        swiglu_limit: float = math.inf,
        swiglu_limit_after_activation: Literal[0] = 0,
        use_sparse_mixer: Literal[0] = 0,
        weights_prepacked: int = -1,
    ) -> None:
        super().__init__(locals())
        if weights_prepacked > 0:
            raise OperatorError("its weights are packed for a GPU; export the model for the CPU")
        overrides = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
        self.bits = [bits or expert_weight_bits for bits in overrides]

    def __call__(
        self,
        x: Array,
        scores: Array,
        fc1: Array,
        fc1_scales: Array,
        fc1_bias: Array | None,
        fc2: Array,
        fc2_scales: Array,
        fc2_bias: Array | None = None,
        fc3: Array | None = None,
        fc3_scales: Array | None = None,
        fc3_bias: Array | None = None,
        fc1_zeros: Array | None = None,
        fc2_zeros: Array | None = None,
        fc3_zeros: Array | None = None,
        router_weights: Array | None = None,
        /,
    ) -> Array:
        given = (
            ("fc1", fc1, fc1_bias, fc1_scales, fc1_zeros),
            ("fc2", fc2, fc2_bias, fc2_scales, fc2_zeros),
            ("fc3", fc3, fc3_bias, fc3_scales, fc3_zeros),
        )
        layers = [
            _Layer(name, weights, bias, partial(_quantized_product, scales, zeros, bits))
            for (name, weights, bias, scales, zeros), bits in zip(given, self.bits, strict=True)
            if weights is not None and scales is not None
        ]
        chosen = self.choose(scores)
        if router_weights is None:
            # Unlike MoE, ONNX Runtime's QMoE normalizes these whatever its attribute says.
            shares = softmax(np.take_along_axis(widened(scores), chosen, 1))
        else:
            require_shape("router_weights", router_weights, *scores.shape)
            shares = np.take_along_axis(widened(router_weights), chosen, 1)
            if self.normalizes:
                shares /= shares.sum(1, keepdims=True)
        return self.mix(x, scores, chosen, shares, *layers)
