"""Motifs that move, cut or reduce the axes of a tensor of rank 1 or more."""

from onnx import TensorProto

from tests.support.random_graphs.builder import Tensor
from tests.support.random_graphs.pointwise import activation


def _axis(b, x):
    return int(b.rng.integers(len(x.shape)))


def _replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def transpose(b, x):
    for _ in range(b.pick(1, 1, 2)):
        order = b.rng.permutation(len(x.shape)).tolist()
        x = Tensor(b.op("Transpose", x, perm=order), tuple(x.shape[axis] for axis in order))
    return x


def fold_and_unfold(b, x):
    flat = Tensor(b.op("Flatten", x, axis=_axis(b, x)), (b.name("rows"), b.name("columns")))
    sizes = b.op("Concat", *(b.size(x, axis) for axis in range(len(x.shape))), axis=0)
    exact = {"allowzero": 1} if b.opset >= 14 else {}
    return Tensor(b.op("Reshape", activation(b, flat), sizes, **exact), x.shape)


def cut(b, x):
    axis = _axis(b, x)
    half = b.op("Div", b.op("Add", b.size(x, axis), b.ints(1)), b.ints(2))
    start, stop, step = b.pick(
        (b.ints(0), half, 1),
        (b.op("Neg", half), b.ints(2**63 - 1), 1),
        (b.ints(-1), b.ints(-(2**63)), -1),
        (b.ints(0), b.ints(1000), 2),
    )
    result = b.op("Slice", x, start, stop, b.ints(axis), b.ints(step))
    size = x.shape[axis]
    if step != -1:
        size = (size + 1) // 2 if isinstance(size, int) else b.name("half")
    return Tensor(result, _replaced(x.shape, axis, size))


def concatenate(b, x):
    axis = _axis(b, x)
    size = 2 * x.shape[axis] if isinstance(x.shape[axis], int) else b.name("twice")
    both = b.op("Concat", activation(b, x), x, axis=axis - b.pick(0, len(x.shape)))
    if b.chance(0.5):
        return Tensor(both, _replaced(x.shape, axis, size))
    halves = b.op("Concat", b.size(x, axis), b.size(x, axis), axis=0)
    left, right = b.several(2, "Split", both, halves, axis=axis)
    return Tensor(b.op("Mul", b.op("Sigmoid", left), right), x.shape)


def reduce(b, x):
    axis, keepdims = _axis(b, x), b.pick(0, 1)
    op_type = b.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2")
    result = b.reduce(op_type, x, [axis - b.pick(0, len(x.shape))], keepdims)
    if keepdims and b.chance(0.5):
        return Tensor(b.op("Sub", x, result), x.shape)
    return Tensor(result, _replaced(x.shape, axis, *[1] * keepdims))


def softmax(b, x):
    return Tensor(b.op(b.pick("Softmax", "LogSoftmax"), x, axis=b.pick(-1, _axis(b, x))), x.shape)


def add_positions(b, x):
    count = b.op("Squeeze", b.size(x, len(x.shape) - 1))
    positions = b.op("Range", b.constant(0, "int64"), count, b.constant(1, "int64"))
    return Tensor(
        b.op("Add", x, b.op("Cos", b.op("Cast", positions, to=TensorProto.FLOAT))), x.shape
    )


MOTIFS = [transpose, transpose, fold_and_unfold, cut, concatenate, reduce, softmax, add_positions]
