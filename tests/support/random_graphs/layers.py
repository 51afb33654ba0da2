"""Motifs of dense networks and transformers, for tensors whose last size is a number."""

import numpy as np
from onnx import TensorProto

from tests.support.random_graphs.builder import Tensor
from tests.support.random_graphs.pointwise import activation, nearly, partner


def epilogue(b, y, x):
    """What may follow a product: bias, scale, activation and residual, in any order."""
    for step in b.rng.permutation(["Add", "Mul", "activation", "residual"])[: b.pick(0, 1, 2, 4)]:
        if step == "activation":
            y = activation(b, y)
        elif step == "residual" and x.shape == y.shape:
            y = Tensor(b.op("Add", y, x), y.shape)
        else:
            y = Tensor(
                b.op(b.pick("Add", "Sub") if step != "Mul" else "Mul", y, partner(b, y)), y.shape
            )
    return y


def _matrix(b, rows, columns):
    scale = rows**-0.5
    if b.chance(0.1):
        return b.op("Transpose", b.weight(columns, rows, scale=scale))
    if b.chance(0.1):
        return b.op("Mul", b.input(rows, columns), scale)
    if b.chance(0.1):
        stored = b.constant(b.rng.integers(-127, 128, (rows, columns)), np.int8)
        return b.op("DequantizeLinear", stored, b.weight(columns, scale=scale / 64), axis=1)
    if b.chance(0.1):
        half = b.constant(b.rng.standard_normal((rows, columns)) * scale, np.float16)
        return b.op("Cast", half, to=TensorProto.FLOAT)
    return b.weight(rows, columns, scale=scale)


def _project(b, x, columns):
    product = b.op("MatMul", x, _matrix(b, x.shape[-1], columns))
    result = b.op("Add", product, b.weight(columns)) if b.chance(0.7) else product
    return Tensor(result, (*x.shape[:-1], columns))


def dense(b, x):
    columns = b.pick(x.shape[-1], b.width())
    if len(x.shape) != 2 or b.chance(0.5):
        return epilogue(b, _project(b, x, columns), x)
    turned, shape = b.pick(0, 1), (x.shape[0], columns)
    weight = b.weight(*(x.shape[1], columns)[:: -1 if turned else 1], scale=x.shape[1] ** -0.5)
    factors = {"alpha": b.pick(1.0, 1.0, 0.5), "beta": b.pick(1.0, 1.0, -2.0)}
    bias = [partner(b, Tensor("", shape))] * b.pick(0, 1, 1)
    return epilogue(b, Tensor(b.op("Gemm", x, weight, *bias, transB=turned, **factors), shape), x)


def gated(b, x):
    columns = b.width()
    gate, up = activation(b, _project(b, x, columns)), _project(b, x, columns)
    return Tensor(b.op("Mul", gate, up), up.shape)


def normalization(b, x):
    if b.chance(0.4):
        x = Tensor(b.op("Add", x, _project(b, x, x.shape[-1])), x.shape)
    width, epsilon = x.shape[-1], b.pick(1e-3, 1e-2)
    if b.opset >= 17 and b.chance(0.3):
        weights = [b.weight(width) for _ in range(b.pick(1, 2))]
        return Tensor(b.op("LayerNormalization", x, *weights, epsilon=epsilon), x.shape)

    def axes():
        return [int(b.rng.integers(len(x.shape)))] if b.chance(0.12) else [-1]

    centred = b.op("Sub", x, b.reduce("ReduceMean", x, axes())) if b.chance(0.6) else x
    squared = x if b.chance(0.08) else centred
    squares = b.op("Pow", squared, 2.0) if b.chance(0.7) else b.op("Mul", squared, squared)
    deviation = b.op("Sqrt", b.op("Add", b.reduce("ReduceMean", squares, axes()), epsilon))
    y = b.pick(
        lambda: b.op("Div", centred, deviation),
        lambda: b.op("Mul", centred, b.op("Reciprocal", deviation)),
        lambda: b.op("Mul", centred, b.op("Div", nearly(b, 1.0), deviation)),
    )()
    for op_type in b.pick((), ("Mul",), ("Mul", "Add"), ("Mul", "Add"), ("Add", "Mul")):
        y = b.op(op_type, y, b.weight(width) if b.chance(0.8) else partner(b, x))
    return Tensor(y, x.shape)


def quantized(b, x):
    """Starts from an input of its own, since rounding would magnify any earlier difference."""
    source, columns = b.input(*b.pick(("n",), ("n", "s")), x.shape[-1], kind="finite"), b.width()
    q, scale, zero = b.several(3, "DynamicQuantizeLinear", source)
    dtype, per_column = b.pick(np.int8, np.uint8), b.pick((), (columns,))
    # ONNX Runtime's products saturate on AVX2 with signed weights of more than 7 bits.
    limits = (-64, 64) if dtype is np.int8 else (0, 256)
    weight = b.constant(b.rng.integers(*limits, (x.shape[-1], columns)), dtype)
    weight_zero = b.constant(b.rng.integers(0, b.pick(1, 128), per_column), dtype)
    product = b.op("MatMulInteger", q, weight, *[zero, weight_zero][: b.pick(0, 1, 2, 2, 2)])
    scales = b.op("Mul", scale, b.weight(*per_column, scale=0.002))
    y = b.op("Mul", b.op("Cast", product, to=TensorProto.FLOAT), scales)
    b.outputs.append(x.name)
    return epilogue(b, Tensor(y, (*source.shape[:-1], columns)), source)


def _masked(b, scores, heads, *, has_past):
    lowest = b.pick(-1e4, np.finfo(np.float32).min, -np.inf)
    kind = b.pick("none", "padding", "where", "causal", "bias")
    if kind == "none":
        return scores
    if has_past:
        kind = "causal"
    if kind == "bias":
        shape = b.pick(("n", heads, "s", "s"), (heads, 1, "s"), ("s", "s"), ("s", 1), ())
        return b.op("Add", scores, b.input(*shape))
    if kind == "causal":
        count = b.op("Squeeze", b.size(scores, 3))
        steps = b.op("Range", b.constant(0, np.int64), count, b.constant(1, np.int64))
        newest = b.op("Slice", steps, b.op("Neg", b.size(scores, 2)), b.ints(2**62))
        visible = b.op("LessOrEqual", steps, b.op("Unsqueeze", newest, b.ints(1)))
    else:
        mask = b.op("Unsqueeze", b.input("n", "s", kind="mask"), b.ints(1, 2))
        visible = b.op("Cast", mask, to=TensorProto.BOOL)
    if kind == "where" or b.chance(0.3):
        return b.op("Where", visible, scores, lowest)
    return b.op("Add", scores, b.op("Where", visible, 0.0, lowest))


def attention(b, x):
    if x.shape[:-1] != ("n", "s"):
        b.outputs.append(x.name)
        x = b.input("n", "s", x.shape[-1])
    heads, depth = b.pick(1, 2, 3, 4), b.pick(1, 4, 5, 8, 16, 20)
    value_depth, shared_heads = b.pick(depth, depth, 6), b.pick(heads, heads, heads, 1)

    def reshaped(y, *tail):
        if b.chance(0.3):
            return b.op("Reshape", y, b.ints(0, 0, *tail))
        return b.op("Reshape", y, b.op("Concat", b.size(x, 0), b.size(x, 1), b.ints(*tail), axis=0))

    def by_head(count, size, order=(0, 2, 1, 3)):
        return b.op("Transpose", reshaped(_project(b, x, count * size), count, size), perm=order)

    def remembered(size):
        """With a cache before it, and with each head repeated for the queries that share it."""
        count = b.pick(shared_heads, heads // 2) if heads == 4 else shared_heads
        both = b.op("Concat", b.input("n", count, "past", size), by_head(count, size), axis=2)
        b.outputs.append(both)
        if count in (1, heads):
            return both
        repeated = b.op("Expand", b.op("Unsqueeze", both, b.ints(2)), b.ints(1, 1, 2, 1, 1))
        return b.op("Reshape", repeated, b.ints(0, heads, -1, size))

    has_past = b.chance(0.3)
    query = by_head(heads, depth)
    value = remembered(value_depth) if has_past else by_head(shared_heads, value_depth)
    if has_past:
        key = b.op("Transpose", remembered(depth), perm=(0, 1, 3, 2))
    elif b.chance(0.5):
        key = by_head(shared_heads, depth, (0, 2, 3, 1))
    else:
        key = b.op("Transpose", by_head(shared_heads, depth), perm=(0, 1, 3, 2))
    scaling = b.pick("before", "Div", "Mul", "after mask", "none")
    if scaling == "before":
        query, key = b.op("Mul", query, depth**-0.25), b.op("Mul", key, depth**-0.25)
    scores = b.op("MatMul", query, key)
    if scaling in ("Div", "Mul"):
        scores = b.op(scaling, scores, b.pick(depth**0.5, 0.5, -2.0))
    scores = _masked(b, scores, heads, has_past=has_past)
    if scaling == "after mask":
        scores = b.op("Mul", scores, 0.5)
    weights = b.op("Softmax", scores, axis=b.pick(-1, -1, -1, 3, 3, 2))
    if b.chance(0.2):
        weights = b.op("Where", b.op("IsNaN", weights), 0.0, weights)
    mixed = b.op("Transpose", b.op("MatMul", weights, value), perm=(0, 2, 1, 3))
    return Tensor(reshaped(mixed, heads * value_depth), ("n", "s", heads * value_depth))


MOTIFS = [dense, dense, dense, gated, normalization, normalization, quantized, attention, attention]
