"""Small networks, statically quantized by ONNX Runtime's own tool in each of its forms."""

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tests.support.oracle import parse


class Network(NamedTuple):
    input_shape: tuple
    nodes: str
    weights: dict
    """The shape of each random one, or its value."""


NETWORKS = {
    "residual": Network(
        (3, 19, 19),
        """a = Conv<pads = [2, 2, 2, 2], strides = [2, 2]>(x, stem, bias)
        b = Relu(a)
        c = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(b)
        d = Conv<pads = [1, 1, 1, 1]>(c, square, bias)
        e = Add(d, c)
        f = Relu(e)
        g = GlobalAveragePool(f)
        h = Flatten(g)
        y = Gemm<transB = 1>(h, head, last)""",
        {"stem": (20, 3, 5, 5), "bias": (20,), "square": (20, 20, 3, 3), "head": (7, 20)}
        | {"last": (7,)},
    ),
    "depthwise": Network(
        (8, 9, 9),
        """a = Conv(x, widen, bias)
        b = Clip(a, zero, six)
        c = Pad(b, margins)
        d = Conv<group = 24, strides = [2, 2]>(c, each, bias)
        e = Sigmoid(d)
        f = Mul(d, e)
        y = Conv(f, narrow)""",
        {"widen": (24, 8, 1, 1), "bias": (24,), "each": (24, 1, 3, 3), "narrow": (8, 24, 1, 1)}
        | {"zero": np.float32(0), "six": np.float32(6)}
        | {"margins": np.array([0, 0, 0, 0, 0, 0, 1, 1])},
    ),
    "branches": Network(
        (8, 6, 6),
        """a = Conv<group = 2>(x, grouped)
        b = LeakyRelu<alpha = 0.1>(a)
        c = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)
        d = Concat<axis = 1>(b, c)
        e = Conv(d, mix)
        f = Reshape(e, flat)
        y = MatMul(f, head)""",
        {"grouped": (12, 4, 1, 1), "mix": (5, 20, 1, 1), "head": (180, 9)}
        | {"flat": np.array([0, -1])},
    ),
}
# The form, the types of activations and of weights, and whether each filter has its own scale.
FORMS = {
    "qdq-s8": (QuantFormat.QDQ, QuantType.QInt8, QuantType.QInt8, True),
    "qdq-u8": (QuantFormat.QDQ, QuantType.QUInt8, QuantType.QUInt8, False),
    "qoperator-s8": (QuantFormat.QOperator, QuantType.QInt8, QuantType.QInt8, False),
    "qoperator-u8": (QuantFormat.QOperator, QuantType.QUInt8, QuantType.QInt8, True),
}


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self._feeds = iter([{"x": x}])

    def get_next(self):
        return next(self._feeds, None)


def random_input(name, rows, seed=0):
    shape = rows, *NETWORKS[name].input_shape
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@cache
def quantized_network(name, form):
    shape, nodes, weights = NETWORKS[name]
    rng = np.random.default_rng(0)

    def drawn(size):
        return rng.standard_normal(size, np.float32) / np.float32(np.prod(size[1:]) ** 0.5)

    arrays = {key: drawn(w) if isinstance(w, tuple) else w for key, w in weights.items()}
    text = f"g (float[n, {', '.join(map(str, shape))}] x) => (float[] y) {{ {nodes} }}"
    model = onnx.load_from_string(parse(text, **arrays))
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    quant_format, activation_type, weight_type, per_channel = FORMS[form]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(model, path)
        quantization.quantize_static(
            path,
            path,
            _Calibration(random_input(name, 16, seed=1)),
            quant_format=quant_format,
            per_channel=per_channel,
            activation_type=activation_type,
            weight_type=weight_type,
        )
        return path.read_bytes()
