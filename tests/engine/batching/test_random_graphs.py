"""No random graph is declared safe and then gives a merged request another answer.

Graphs grow one step at a time beside a real merged run, so that every step fits. The sizes are
small and collide with the number of rows, which lets steps that mix rows fit too.
"""

from random import Random

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, printer

from tenserve_engine import InputError, load
from tenserve_engine.ops import BUILT_IN
from tests.support.batching import assert_rows_kept_apart
from tests.support.random_graphs import seeds

OPSET = 21
GRAPHS_PER_SEED = 150
ROW_COUNTS = [(1, 1), (1, 2), (2, 1, 1), (1, 3, 2)]


class GrowingGraph:
    def __init__(self, seed):
        self.random, self.rng = Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs = [], [], []
        self.arrays, self.floats = {}, []
        self.row_counts = self.random.choice(ROW_COUNTS)
        self.axes = {}
        for index in range(self.random.choice([1, 1, 2])):
            self._add_input(f"x{index}")

    def _add_input(self, name):
        shape = [self.random.choice([1, 2, 2, 3, 4]) for _ in range(self.random.randint(1, 4))]
        declared = [self.random.choice([size, size, size, None]) for size in shape]
        axis = self.random.choice([0, self.random.randrange(len(shape))])
        shape[axis], declared[axis], self.axes[name] = sum(self.row_counts), "batch", axis
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, declared))
        self.arrays[name] = self.rng.standard_normal(shape, np.float32)
        self.floats.append(name)

    def constant(self, values, dtype=np.int64):
        name = f"c{len(self.arrays)}"
        self.arrays[name] = np.array(values, dtype)
        self.weights.append(numpy_helper.from_array(self.arrays[name], name))
        return name

    def weight(self, *shape):
        return self.constant(self.rng.standard_normal(shape), np.float32)

    def op(self, op_type, *inputs, **attributes):
        operator = BUILT_IN.find("", op_type, OPSET)
        function, arrays = operator.function, [self.arrays[name] for name in inputs]
        with np.errstate(all="ignore"):
            if isinstance(function, type):
                result = function(**attributes)(*arrays)
            else:
                result = function(*arrays, **attributes)
        name = f"v{len(self.arrays)}"
        self.arrays[name] = np.asarray(result)
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def shape(self, name):
        return self.arrays[name].shape

    def axis(self, name, extra=0):
        rank = len(self.shape(name)) + extra
        return self.random.randrange(-rank, rank)

    def other(self):
        return self.random.choice(self.floats)

    def size(self, size):
        """A one-element shape: a constant, or the size of any axis that happens to be as long."""
        axes = [(v, i) for v in self.floats for i, n in enumerate(self.shape(v)) if n == size]
        if not axes or self.random.random() < 0.2:
            return self.constant([size])
        value, axis = self.random.choice(axes)
        return self.op("Shape", value, start=axis, end=axis + 1)

    def grow(self):
        source = self.floats[-1] if self.random.random() < 0.8 else self.other()
        try:
            result = self.random.choice(STEPS)(self, source)
        except (ValueError, IndexError):
            return
        if 0 < self.arrays[result].size < 2000 and np.isfinite(self.arrays[result]).all():
            self.floats.append(result)

    def model(self):
        outputs = [helper.make_empty_tensor_value_info(self.floats[-1])]
        graph = helper.make_graph(self.nodes, "random", self.inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])


def elementwise(g, x):
    own_weight = g.weight(*(g.random.choice([1, n]) for n in g.shape(x)))
    return g.op(g.random.choice(["Add", "Mul", "Max"]), x, g.random.choice([g.other(), own_weight]))


def along_an_axis(g, x):
    if g.random.random() < 0.3:
        return g.op("CumSum", x, g.constant(g.axis(x)))
    return g.op(g.random.choice(["Softmax", "LpNormalization"]), x, axis=g.axis(x))


def reduction(g, x):
    name = g.random.choice(["ReduceSum", "ReduceMax", "ReduceMean"])
    return g.op(name, x, g.constant([g.axis(x)]), keepdims=g.random.randint(0, 1))


def transpose(g, x):
    rank = len(g.shape(x))
    return g.op("Transpose", x, perm=tuple(g.random.sample(range(rank), rank))) if rank else x


def reshape(g, x):
    left, sizes = g.arrays[x].size, []
    for _ in range(g.random.randint(0, 3)):
        sizes.append(g.random.choice([n for n in range(1, 13) if left % n == 0]))
        left //= sizes[-1]
    sizes.insert(g.random.randint(0, len(sizes)), left)
    parts = [g.size(size) for size in sizes]
    for special in (0, -1, -1):
        if g.random.random() < 0.4:
            parts[g.random.randrange(len(parts))] = g.constant([special])
    return g.op("Reshape", x, g.op("Concat", *parts, axis=0))


def fold_and_unfold(g, x):
    folded = g.random.choice(STEPS)(g, g.op("Flatten", x, axis=g.axis(x)))
    return g.op("Reshape", folded, g.op("Shape", g.random.choice([x, x, g.other()])))


def unit_axes(g, x):
    if g.random.random() < 0.5:
        return g.op("Unsqueeze", x, g.constant([g.axis(x, extra=1)]))
    return g.op("Squeeze", x, *[g.constant([g.axis(x)])] * g.random.randint(0, 1))


def product(g, x):
    weight = g.weight(g.shape(x)[-1], g.random.randint(1, 3))
    return g.op("MatMul", *g.random.choice([(x, weight), (x, g.other()), (g.other(), x)]))


def concat(g, x):
    return g.op("Concat", x, g.random.choice([x, g.other()]), axis=g.axis(x))


def sliced(g, x):
    axis = g.axis(x)
    start, step = g.random.choice([(0, 1), (0, 1), (1, 1), (0, 2), (-1, -1), (-2, 1)])
    ends = [g.constant([step * 2**31]), g.constant([4]), g.size(g.shape(x)[axis])]
    bounds = g.constant([start]), g.random.choice(ends), g.constant([axis]), g.constant([step])
    return g.op("Slice", x, *bounds)


def pad(g, x):
    pads = [g.random.choice([0, 0, 0, 1, -1]) for _ in g.shape(x) * 2]
    return g.op("Pad", x, g.constant(pads))


def gather(g, x):
    best = g.op("ArgMax", g.random.choice([x, g.other()]), axis=g.axis(x))
    if g.random.random() < 0.4:
        return g.op("GatherElements", x, best, axis=g.axis(x))
    return g.op("Gather", x, g.random.choice([best, g.constant([0, -1])]), axis=g.axis(x))


def repeated(g, x):
    shape = g.shape(x)
    sizes = g.op("Concat", *(g.size(g.random.choice([1, n, n])) for n in (1, *shape)), axis=0)
    seed = g.weight(*(g.random.choice([1, 1, 2]) for _ in (1, *shape)))
    name = g.random.choice(["Expand", "Tile"])
    return g.op("Add", x, g.op(name, g.random.choice([seed, g.other()]), sizes))


def size_as_data(g, x):
    return g.op("Mul", x, g.op("Cast", g.size(g.shape(x)[g.axis(x)]), to=TensorProto.FLOAT))


def own_row(g, x):
    count = g.op("Squeeze", g.size(g.shape(x)[0]))
    numbers = g.op("Range", g.constant(0), count, g.constant(1))
    column = g.op("Unsqueeze", numbers, g.constant([1]))
    if g.random.random() < 0.3:
        return g.op("GatherND", x, column)
    starts = g.op("Mul", column, g.size(g.random.choice([g.arrays[x][0].size, 1, 2])))
    offsets = g.op("Add", starts, g.constant([0, g.random.randint(-1, 2)]))
    return g.op("Gather", g.op("Reshape", x, g.constant([-1])), offsets)


STEPS = [
    *(elementwise, along_an_axis, reduction, transpose, transpose, reshape, reshape),
    *(fold_and_unfold, unit_axes, product, concat, sliced, pad, gather, repeated),
    *(size_as_data, own_row),
]


def check(seed):
    """Whether the graph was declared safe and could be checked."""
    graph = GrowingGraph(seed)
    for _ in range(graph.random.randint(2, 6)):
        graph.grow()
    model = load(graph.model().SerializeToString(), optimize=False)
    batching = model.batching
    if not batching.safe:
        return False

    whole = {name: graph.arrays[name] for name in graph.axes}
    sizes = {whole[name].shape[a] for name, a in batching.input_axes.items() if a is not None}
    if len(sizes) > 1 or not batching.admits(whole):
        return False
    counts = graph.row_counts if batching.input_axes == graph.axes else [1] * sizes.pop()
    parts = {
        name: [whole[name]] * len(counts)
        if axis is None
        else np.split(whole[name], np.cumsum(counts)[:-1], axis)
        for name, axis in batching.input_axes.items()
    }
    requests = [
        dict(zip(parts, arrays, strict=True)) for arrays in zip(*parts.values(), strict=True)
    ]
    try:
        assert_rows_kept_apart(model.run, batching, requests, may_refuse=InputError)
    except Exception as error:
        error.add_note(f"seed {seed}, {batching}\n{printer.to_text(graph.model())}")
        raise
    return True


@pytest.mark.parametrize("seed", seeds("0:4"))
def test_no_graph_is_wrongly_declared_safe(seed):
    checked = sum(check(seed * GRAPHS_PER_SEED + index) for index in range(GRAPHS_PER_SEED))
    assert 0.1 < checked / GRAPHS_PER_SEED < 0.9, "the graphs no longer test both verdicts"
