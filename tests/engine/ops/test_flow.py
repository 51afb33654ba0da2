import numpy as np
import pytest

from tenserve_engine import InputError, RunOptions, load
from tenserve_engine.analysis import shapes
from tests.support.arrays import normal
from tests.support.oracle import assert_agrees_with_onnxruntime, assert_same, in_every_mode, parse

CONSTANTS = {
    "yes": np.array(True),
    "zero": np.int64(0),
    "one": np.int64(1),
    "three": np.int64(3),
    "last": np.int64(-1),
    "first_axis": np.int64([0]),
}
X = normal(5, 3)
COUNTS = [{"x": X, "n": np.array(n)} for n in (0, 1, 2, 6)]


def model(outputs, nodes, inputs="float[rows,3] x, int64 n", opset=17):
    return parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", opset, **CONSTANTS)


def body(nodes, carried="float[] v", results="float[] w", controls="int64 i, bool go"):
    signature = f"({controls}, {carried}) => (bool more, {results})"
    return f"<body = b {signature} {{ more = Identity(go) {nodes} }}>"


GROWING = body("s = Shape(v) w = Concat<axis = 0>(v, x)", results="float[] w, int64[2] s")
SUMS = """body = b (float[] v, float[] row) => (float[] w, float[] seen) {
    w = Add(v, row) seen = Mul(w, row) }"""

# Most take the Shape of a value, which the optimizer folds if it believes that it knows it.
CASES = {
    "loop-grows-its-value": model(
        "int64[] shape, int64[] history",
        f"y, history = Loop(n, yes, x) {GROWING} shape = Shape(y)",
    ),
    "loop-changes-rank": model(
        "int64[] shape",
        f"y = Loop(n, yes, x) {body('w = Unsqueeze(v, first_axis)')} shape = Shape(y)",
    ),
    "loop-passes-a-change-along": model(
        "int64[] shape",
        "a, b, c, d, e, y = Loop(n, yes, x, x, x, x, x, x)"
        + body(
            "w0 = Concat<axis = 1>(v0, v0) " + " ".join(f"w{k + 1} = Neg(v{k})" for k in range(5)),
            ", ".join(f"float[] v{k}" for k in range(6)),
            ", ".join(f"float[] w{k}" for k in range(6)),
        )
        + " shape = Shape(y)",
    ),
    "loop-ends-early": model(
        "int64[] steps, int64[] shape",
        """y, steps = Loop(three, "", x) <body = b (int64 i, bool go, float[] v)
            => (bool more, float[] w, int64 step) { more = Less(i, n) w = Neg(v) step = Neg(i) }>
        shape = Shape(steps)""",
    ),
    "loop-with-vector-counter": model(
        "int64[] steps",
        "y, steps = Loop(three, yes, x)"
        + body(
            "w = Neg(v) s = Neg(i)", results="float[] w, int64[1] s", controls="int64[1] i, bool go"
        ),
    ),
    "loop-fills-a-sequence": model(
        "float[] y, int64[] shape",
        "start = SequenceConstruct(x) all = Loop(n, yes, start)"
        + body(
            "top = SequenceAt(v, last) t = Concat<axis = 0>(top, x) w = SequenceInsert(v, t)",
            "seq(float[]) v",
            "seq(float[]) w",
        )
        + "y = ConcatFromSequence<axis = 0>(all) end = SequenceAt(all, last) shape = Shape(end)",
    ),
    "branches-differ-in-size": model(
        "int64[] shape",
        """big = Greater(n, one)
        y = If(big) <then_branch = a () => (float[] p) { p = Concat<axis = 1>(x, x) },
                     else_branch = b () => (float[] q) { q = Neg(x) }>
        shape = Shape(y)""",
    ),
    "elements-differ-in-size": model(
        "bool[] same, int64[] count, float[] y",
        """parts = SplitToSequence(x, three)
        a = SequenceAt(parts, zero) b = SequenceAt(parts, last)
        p = Shape(a) q = Shape(b) same = Equal(p, q)
        longer = SequenceInsert(parts, x, last) shorter = SequenceErase(longer, zero)
        count = SequenceLength(shorter) y = ConcatFromSequence<axis = -2>(shorter)""",
    ),
    "scalars-in-a-sequence": model(
        "float[] y",
        """row = Gather(x, zero) parts = SplitToSequence<keepdims = 0>(row)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(parts)""",
    ),
    "sequence-map": model(
        "seq(int64[]) sizes, seq(float[]) sums",
        """parts = SplitToSequence(x, three) row = Gather(x, zero)
        sizes, sums = SequenceMap(parts, row) <body = b (float[] v, float[] r)
            => (int64[] s, float[] w) { s = Shape(v) w = Add(v, r) }>""",
    ),
    "scan-backward-along-columns": model(
        "float[] y, float[] all, int64[] shape",
        f"""start = Gather<axis = 1>(x, zero)
        y, all = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1],
            scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
            {SUMS}>
        shape = Shape(all)""",
    ),
    "optional": model(
        "bool[] has, bool[] lacks, float[] y",
        """full = Optional(x) empty = Optional<type = float[]>()
        has = OptionalHasElement(full) lacks = OptionalHasElement(empty)
        y = OptionalGetElement(full)""",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime(name):
    for feeds in COUNTS:
        assert_agrees_with_onnxruntime(CASES[name], feeds)


def test_scan_8_stops_each_row_at_its_length():
    graph = model(
        "float[] y, float[] all",
        f"y, all = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [1], {SUMS}>",
        "int64[2] lengths, float[2,3] start, float[2,4,3] x",
        opset=8,
    )
    feeds = {"lengths": np.int64([4, 2]), "start": normal(2, 3), "x": normal(2, 4, 3)}
    assert_agrees_with_onnxruntime(graph, feeds)


@in_every_mode
def test_scan_of_nothing_keeps_the_other_sizes(mode):
    graph = model(
        "float[] y, float[] all",
        f"y, all = Scan(start, x) <num_scan_inputs = 1, {SUMS}>",
        "float[width] start, float[steps,width] x",
    )
    actual = load(graph, **mode).run({"start": X[0], "x": X[:0]})
    assert_same(actual, {"y": X[0], "all": X[:0]})


def test_analysis_of_nested_loops_is_not_exponential(monkeypatch):
    def bodies_analysed(depth):
        nodes = f"w{depth} = Concat<axis = 0>(v{depth}, v{depth})"
        for k in range(depth, 0, -1):
            nodes = f"""w{k - 1} = Loop(n, yes, v{k - 1}) <body = b (int64 i{k}, bool go{k},
                float[] v{k}) => (bool more{k}, float[] w{k}) {{
                more{k} = Identity(go{k}) {nodes} }}>"""
        calls.clear()
        loaded = load(model("float[] w0", nodes, "float[5,3] v0, int64 n"), optimize=False)
        assert loaded.run({"v0": X, "n": np.array(1)})["w0"].shape == (10, 3)
        return len(calls)

    calls, infer = [], shapes._infer_subgraph
    monkeypatch.setattr(shapes, "_infer_subgraph", lambda *a: calls.append(1) or infer(*a))
    assert 0 < bodies_analysed(14) < 4 * bodies_analysed(7)


REFUSALS = {
    "changed from float32": "all, y = Loop(three, yes, x)"
    + body("w = Concat<axis = 0>(v, x) s = Neg(v)", results="float[] w, float[] s"),
    "memory limit": 'last_x, y = Loop("", yes, x)'
    + body("w = Neg(v) s = Neg(v)", results="float[] w, float[] s"),
    "the memory limit": 'start = SequenceConstruct(x) all = Loop("", yes, start)'
    + body("w = SequenceInsert(v, x)", "seq(float[]) v", "seq(float[]) w")
    + "y = SequenceAt(all, zero)",
    "position 6 is outside a sequence of length 5": "s = SplitToSequence(x) y = SequenceAt(s, n)",
    "nothing to concatenate": "s = SequenceEmpty() y = ConcatFromSequence<axis = 0>(s)",
    "the optional is empty": "o = Optional<type = float[]>() y = OptionalGetElement(o)",
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_refuses(reason):
    loaded = load(model("float[] y", REFUSALS[reason]))
    with pytest.raises(InputError, match=reason):
        loaded.run(COUNTS[-1], options=RunOptions(memory_limit=50_000))
