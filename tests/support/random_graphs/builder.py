"""Assembles a graph whose sizes are numbers or names, and draws inputs for it."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SIZES = {
    "n": [1, 1, 2, 3, 5],
    "s": [1, 2, 7, 16, 19, 33, 70],
    "past": [0, 1, 9, 40],
    "h": [5, 8, 13, 22],
    "w": [5, 6, 12, 17, 29],
}
WIDTHS = [1, 2, 3, 7, 8, 12, 16, 17, 24, 32, 40, 64, 67, 130]


class Tensor(NamedTuple):
    """A float32 value. A size that follows from others has a name that no input has."""

    name: str
    shape: tuple


class Builder:
    def __init__(self, rng):
        self.rng = rng
        self.opset = self.pick(13, 17, 18, 20, 21)
        self.nodes, self.weights, self.inputs, self.outputs = [], [], {}, []
        self.fixed = {name: self.pick(*s) for name, s in SIZES.items() if self.chance(0.25)}
        self._count = 0

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def width(self):
        return self.pick(*WIDTHS)

    def name(self, prefix="v"):
        self._count += 1
        return f"{prefix}{self._count}"

    def input(self, *shape, kind="normal"):
        """`kind` is `normal` or `finite` for floats, or `mask` for int64 zeros and ones."""
        name = self.name("x")
        self.inputs[name] = kind, shape
        return Tensor(name, shape)

    def constant(self, value, dtype=np.float32):
        tensor = numpy_helper.from_array(np.asarray(value, dtype), self.name("c"))
        if self.chance(0.2):
            self.nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            self.weights.append(tensor)
        return tensor.name

    def ints(self, *values):
        return self.constant(values, np.int64)

    def weight(self, *shape, scale=1.0):
        return self.constant(self.rng.standard_normal(shape) * scale)

    def several(self, count, op_type, *inputs, **attributes):
        operands = [self._operand(x) for x in inputs]
        results = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, operands, results, **attributes))
        return results

    def op(self, op_type, *inputs, **attributes):
        """Now and then the result is an output too, so that no fusion may swallow it."""
        if op_type in ("Add", "Mul") and self.chance(0.5):
            inputs = inputs[::-1]
        (result,) = self.several(1, op_type, *inputs, **attributes)
        if self.chance(0.03):
            self.outputs.append(result)
        return result

    def reduce(self, op_type, x, axes, keepdims=1):
        if self.opset >= 18 or op_type == "ReduceSum":
            return self.op(op_type, x, self.ints(*axes), keepdims=keepdims)
        return self.op(op_type, x, axes=axes, keepdims=keepdims)

    def size(self, x, axis):
        """One size of x as a vector, in one of the ways that exporters get it."""
        shape = self.op("Shape", x)
        if self.chance(0.5):
            return self.op("Slice", shape, self.ints(axis), self.ints(axis + 1))
        scalar = self.op("Gather", shape, self.constant(axis, np.int64))
        return self.op("Unsqueeze", scalar, self.ints(0))

    def subgraph(self, inputs, build):
        """A graph of the nodes that `build` adds. It returns their outputs with their types."""
        outer, outputs = self.nodes, self.outputs
        self.nodes, self.outputs = [], []
        results = [(self.op("Identity", x), dtype) for x, dtype in build()]
        declared = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in results]
        graph = helper.make_graph(self.nodes, self.name("g"), inputs, declared)
        self.nodes, self.outputs = outer, outputs
        return graph

    def model(self):
        inputs = [
            helper.make_tensor_value_info(
                name,
                TensorProto.INT64 if kind == "mask" else TensorProto.FLOAT,
                [self.fixed.get(size, size) for size in shape],
            )
            for name, (kind, shape) in self.inputs.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(n) for n in dict.fromkeys(self.outputs)]
        outputs = [next((x for x in inputs if x.name == y.name), y) for y in outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def draw_sizes(self, *, empty=False):
        sizes = {name: self.pick(*options) for name, options in SIZES.items()} | {"misfit": 11}
        return sizes | ({self.pick("n", "n", "s"): 0} if empty else {}) | self.fixed

    def feeds(self, sizes, *, special=()):
        """Inputs in assorted memory layouts, with a few elements taken from `special`."""
        feeds = {}
        for name, (kind, dims) in self.inputs.items():
            shape = [sizes.get(size, size) for size in dims]
            if kind == "mask":
                array = (self.rng.random(shape) < 0.7).astype(np.int64)
                array[..., :1] = 1
            else:
                array = np.array(self.rng.standard_normal(shape), np.float32)
                for value in special if array.size and kind == "normal" else ():
                    array.flat[self.rng.integers(array.size)] = value
            feeds[name] = self._scattered(array)
        return feeds

    def with_outliers(self, feeds, *values):
        """For each value, a copy of the feeds that holds it in the same few places."""
        copies = [{name: x.copy() for name, x in feeds.items()} for _ in values]
        for name, (kind, _) in self.inputs.items():
            if kind == "normal" and feeds[name].size:
                place = self.rng.integers(feeds[name].size)
                for copy, value in zip(copies, values, strict=True):
                    copy[name].flat[place] = value
        return copies

    def _scattered(self, array):
        layout = self.pick("plain", "plain", "permuted", "reversed", "gapped")
        if layout == "plain" or array.ndim == 0:
            return array
        if layout == "permuted":
            order = self.rng.permutation(array.ndim)
            return array.transpose(order).copy().transpose(order.argsort())
        axis = int(self.rng.integers(array.ndim))
        if layout == "reversed":
            return np.flip(np.flip(array, axis).copy(), axis)
        return array.repeat(2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]

    def _operand(self, x):
        if isinstance(x, Tensor):
            return x.name
        return x if isinstance(x, str) else self.constant(x)
