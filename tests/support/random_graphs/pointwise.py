"""Motifs for tensors of any shape. Each takes a builder and a tensor, and gives a tensor."""

import math

import numpy as np
from onnx import TensorProto, helper

from tests.support.random_graphs.builder import SIZES, Tensor


def nearly(b, value):
    """Usually the constant that a fusion looks for, and sometimes one that it must refuse."""
    return value * 1.25 if b.chance(0.12) else value


def partner(b, x):
    """A weight or an input that broadcasts to x."""
    is_input = b.chance(0.4)
    tail = x.shape[b.rng.integers(len(x.shape) + 1) :]
    usable = [isinstance(size, int) or (is_input and size in SIZES) for size in tail]
    shape = [size if ok and b.chance(0.7) else 1 for size, ok in zip(tail, usable, strict=True)]
    return b.input(*shape) if is_input else b.weight(*shape)


def _halved_product(b, x, gate):
    first, second, third = b.pick((x, gate, 0.5), (x, 0.5, gate), (gate, 0.5, x))
    return b.op("Mul", b.op("Mul", first, second), third)


def _gelu(b, x):
    op_type, factor = b.pick(("Div", math.sqrt(2)), ("Mul", math.sqrt(0.5)))
    error = b.op("Erf", b.op(op_type, x, nearly(b, factor)))
    return _halved_product(b, x, b.op("Add", error, nearly(b, 1.0)))


def _tanh_gelu(b, x):
    cube = b.op("Pow", x, 3.0) if b.chance(0.5) else b.op("Mul", x, b.op("Mul", x, x))
    inner = b.op("Add", x, b.op("Mul", cube, nearly(b, 0.044715)))
    tanh = b.op("Tanh", b.op("Mul", inner, nearly(b, math.sqrt(2 / math.pi))))
    return _halved_product(b, x, b.op("Add", tanh, 1.0))


def _hard_swish(b, x):
    gate = b.op("Clip", b.op("Add", x, nearly(b, 3.0)), 0.0, nearly(b, 6.0))
    return b.op("Div", b.op("Mul", x, gate), 6.0)


_ACTIVATIONS = [
    _gelu,
    _tanh_gelu,
    _hard_swish,
    lambda b, x: b.op("Relu", x),
    lambda b, x: b.op("Relu", x),
    lambda b, x: b.op(b.pick("Tanh", "Sigmoid", "Erf", "Abs", "Neg", "Softplus", "Elu"), x),
    lambda b, x: b.op("Clip", x, *b.pick((0.0, 6.0), (-0.5,), ("", 0.25), (0.5, -0.5))),
    lambda b, x: b.op("LeakyRelu", x, alpha=b.pick(0.1, 1.5, -0.3)),
    lambda b, x: b.op("Mul", x, b.op("Sigmoid", x)),
    lambda b, x: b.op("Mul", x, b.op("Sigmoid", b.op("Mul", x, 1.702))),
    lambda b, x: b.op("Mul", x, b.op("HardSigmoid", x, alpha=b.pick(1 / 6, 0.2))),
    lambda b, x: (
        b.op("Gelu", x, approximate=b.pick("none", "tanh")) if b.opset >= 20 else b.op("Sin", x)
    ),
]


def activation(b, x):
    return Tensor(b.pick(*_ACTIVATIONS)(b, x), x.shape)


def chain(b, x):
    seen = [x]
    for _ in range(b.pick(1, 2, 3, 6)):
        last, other = seen[-1], b.pick(*seen) if b.chance(0.4) else partner(b, x)
        pair = b.pick((last, other), (other, last))
        kind = b.pick("Add", "Sub", "Mul", "Max", "Min", "Div", "Where", "Exp", "neutral")
        if kind == "Div":
            result = b.op("Div", pair[0], b.op("Sqrt", b.op("Add", b.op("Abs", pair[1]), 1.0)))
        elif kind == "Where":
            result = b.op("Where", b.op("Greater", partner(b, x), 0.0), *pair)
        elif kind == "Exp":
            result = b.op("Exp", b.op("Neg", b.op("Pow", last, 2.0)))
        elif kind == "neutral":
            op_type, value = b.pick(("Add", 0), ("Mul", 1), ("Mul", 0), ("Sub", 0), ("Pow", 1))
            result = b.op(op_type, last, np.full((1,) * b.pick(0, len(x.shape)), value))
        else:
            result = b.op(kind, *pair)
        seen.append(Tensor(result, x.shape))
    return seen[-1]


def widen(b, x):
    """A constant of size 1 and of higher rank still changes the shape."""
    op_type, value = b.pick(("Add", 0), ("Mul", 1), ("Mul", 0.5))
    return Tensor(b.op(op_type, x, np.full((1,) * (len(x.shape) + 1), value)), (1, *x.shape))


def copy(b, x):
    if b.chance(0.3):
        return Tensor(b.op(b.pick("Identity", "Dropout"), x), x.shape)
    if b.chance(0.5):
        return Tensor(b.op("Expand", x, b.op("Shape", x)), x.shape)
    other = b.op("Cast", x, to=b.pick(TensorProto.FLOAT, TensorProto.DOUBLE))
    return Tensor(b.op("Cast", other, to=TensorProto.FLOAT), x.shape)


def branch(b, x):
    """Takes one side or the other by a constant, a size or an input's value."""
    measure = b.pick(
        lambda: b.constant(b.pick(0.0, 100.0)),
        lambda: b.op("Cast", b.op("Size", x), to=TensorProto.FLOAT),
        lambda: b.op("Mul", b.input(), 50.0),
    )()
    condition = b.op("Greater", measure, 30.5)
    sides = {
        side: b.subgraph([], lambda: [(activation(b, x), TensorProto.FLOAT)])
        for side in ("then_branch", "else_branch")
    }
    return Tensor(b.op("If", condition, **sides), x.shape)


def loop(b, x):
    """Reads x from outside while it carries a value that starts as x and may grow."""
    counter, going, carried = b.name(), b.name(), b.name()
    grows = bool(x.shape) and b.chance(0.4)

    def step():
        if grows:
            scale = b.op("Cast", b.size(carried, 0), to=TensorProto.FLOAT)
            result = b.op("Concat", carried, b.op("Div", x, b.op("Add", scale, 1.0)), axis=0)
        else:
            result = b.op("Add", activation(b, Tensor(carried, x.shape)), x)
        return [(going, TensorProto.BOOL), (result, TensorProto.FLOAT)]

    inputs = [
        helper.make_tensor_value_info(counter, TensorProto.INT64, []),
        helper.make_tensor_value_info(going, TensorProto.BOOL, []),
        helper.make_tensor_value_info(carried, TensorProto.FLOAT, None),
    ]
    trips = b.constant(b.pick(0, 1, 3), np.int64)
    result = b.op("Loop", trips, b.constant(True, bool), x, body=b.subgraph(inputs, step))
    return Tensor(result, (b.name("grown"), *x.shape[1:]) if grows else x.shape)


MOTIFS = [activation, activation, chain, chain, chain, widen, copy, branch, loop]
