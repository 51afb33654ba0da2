"""Graphs that look safe and are not, beside their safe twins. Every yes is also run."""

import re

import numpy as np
import pytest

from tenserve_engine import load
from tests.support.arrays import normal
from tests.support.batching import assert_rows_kept_apart
from tests.support.oracle import parse

WEIGHTS = {
    "w": normal(4, 4),
    "one_row": normal(1, 4),
    "three_rows": normal(3, 4),
    "table": normal(50, 4),
    "input_weights": normal(1, 4, 4),
    "state": normal(1, 1, 4),
    "unit": np.float32(1),
    "yes": np.bool_(True),
}
PRELUDE = {"n": "n = Shape<end = 1>(x)", "rows": "n = Shape<end = 1>(x)  rows = Squeeze(n)"}
MATRIX = "float[batch,4] x"
TOKENS = "float[batch,time,4] x"
FLAGGED = f"{MATRIX}, bool flag"
OPEN_SIZE = 3


def build(inputs, body):
    """`#[1,2]` and `#3` stand for int64 constants, `n` for `[batch]` and `rows` for `batch`."""
    constants = {}

    def constant(match):
        values = np.array(re.findall(r"-?\d+", match[1]), np.int64)
        constants[name := f"c{len(constants)}"] = values if "[" in match[1] else values[0]
        return name

    body = re.sub(r"#(\[[^\]]*\]|-?\d+)", constant, body)
    prelude = next((PRELUDE[n] for n in ("rows", "n") if re.search(rf"\b{n}\b", body)), "")
    text = f"g ({inputs}) => (y) {{ {prelude} {body} }}"
    return load(parse(text, opset=20, **WEIGHTS, **constants))


def branches(then, otherwise):
    return f"<then_branch = a () => (t) {{ {then} }}, else_branch = b () => (e) {{ {otherwise} }}>"


def loop(body, outputs="next"):
    return f"<body = b (int64 i, bool go, h) => (on, {outputs}) {{ {body} }}>"


def scan(axis):
    body = "b (h, item) => (next, out) { next = Add(h, item)  out = Tanh(next) }"
    return f"<num_scan_inputs = 1, scan_input_axes = [{axis}], body = {body}>"


GO_ON = "on = Identity(go) "
ZEROS = "s = Concat<axis = 0>(n, #[4])  zeros = ConstantOfShape(s) "
NUMBERS = "r = Range(#0, rows, #1)  column = Unsqueeze(r, #[1]) "
FLAT = "flat = Reshape(x, #[-1])  starts = Mul(column, #4) "

# inputs, body, the inputs' axes, the output's axis
SAFE = {
    "row of weights broadcasts": (MATRIX, "y = Add(x, one_row)", [0], 0),
    "transposed": (MATRIX, "t = Transpose(x)  y = MatMul(w, t)", [0], 1),
    "unnamed axes": ("float[?,4] x, float[?,4] z", "y = Mul(x, z)", [0, 0], 0),
    "misleading names": ("float[batch,time] x", "y = Softmax<axis = 0>(x)", [1], 1),
    "axes differ": ("float[a,b] x, float[c,4] z", "t = Softmax<axis = 0>(x)  m = ReduceMax(t, #[0])"
                    "  u = Transpose(m)  y = Mul(u, z)", [1, 0], 0),
    "shared input": (f"{MATRIX}, float scale", "y = Mul(x, scale)", [0, None], 0),
    "shared input of open size": (f"{MATRIX}, float[4,k] v", "y = MatMul(x, v)", [0, None], 0),
    "reshape copies the batch": (TOKENS, "y = Reshape(x, #[0,-1])", [0], 0),
    "reshape infers the batch": (MATRIX, "y = Reshape(x, #[-1,2,2])", [0], 0),
    "fold and unfold": (TOKENS, "s = Shape(x)  f = Reshape(x, #[-1,4])  p = Gemm(f, w)"
                        "  y = Reshape(p, s)", [0], 0),
    "fold behind time": (TOKENS, "t = Transpose<perm = [1,0,2]>(x)  s = Shape(t)"
                         "  f = Reshape(t, #[-1,4])  p = Softmax(f)  y = Reshape(p, s)", [0], 1),
    "fold between two axes": (MATRIX, "a = Reshape(x, #[-1,2,2])  t = Transpose<perm = [1,0,2]>(a)"
                              "  f = Reshape(t, #[-1])  p = Exp(f)  y = Reshape(p, #[2,-1,2])",
                              [0], 1),
    "tf2onnx's slice to the end": (MATRIX, "y = Slice(x, #[0], #[1000000000])", [0], 0),
    "heads, with a traced length": ("float[time,batch,4] x", "b = Shape<start = 1, end = 2>(x)"
        "  h = Mul(b, #2)  s = Concat<axis = 0>(#[3], h, #[2])  f = Reshape(x, s)  p = Softmax(f)"
        "  y = Reshape(p, #[3,-1,4])", [1], 1),
    "class token": (MATRIX, "s = Concat<axis = 0>(n, #[1])  c = Expand(one_row, s)"
                    "  y = Concat<axis = 1>(c, x)", [0], 0),
    "tiled token": (MATRIX, "s = Concat<axis = 0>(n, #[1])  c = Tile(one_row, s)  y = Add(c, x)",
                    [0], 0),
    "torch's expand": (MATRIX, "s = Concat<axis = 0>(n, #[-1])  open = Equal(s, #-1)"
                       "  t = Where(open, #1, s)  c = Expand(one_row, t)  y = Add(c, x)", [0], 0),
    "zero state": (MATRIX, ZEROS + "y = Sub(zeros, x)", [0], 0),
    "other sizes as data": (TOKENS, "s = Shape(x)  t = Gather(s, #1)  f = Cast<to = 1>(t)"
                            "  y = Div(x, f)", [0], 0),
    "sizes worked out in floats": (
        "float[batch,1,height,4] x",
        "h = Shape<start = 2>(x)  f = Cast<to = 1>(h)  g = Add(f, unit)  k = Cast<to = 7>(g)"
        '  s = Concat<axis = 0>(n, #[1], k)  y = Resize<mode = "linear">(x, , , s)', [0], 0),
    "slice to the end": (MATRIX, "y = Slice(x, #[0,1], #[9223372036854775807,3])", [0], 0),
    "slice to the batch size": (MATRIX, "y = Slice(x, #[0], n)", [0], 0),
    "dropout at inference": (MATRIX, "y = Dropout(x)", [0], 0),
    "type of the rows": (MATRIX, "c = CastLike(#2, x)  y = Mul(x, c)", [0], 0),
    "unbound": (MATRIX, "s = SplitToSequence<axis = 1, keepdims = 0>(x)  y = SequenceAt(s, #2)",
                [0], 0),
    "stacked": (MATRIX, "s = SequenceConstruct(x, x)"
                "  y = ConcatFromSequence<axis = 0, new_axis = 1>(s)", [0], 1),
    "chunks joined again": (TOKENS, "s = SplitToSequence<axis = 1>(x, #2)"
                            "  y = ConcatFromSequence<axis = 1>(s)", [0], 0),
    "grid sized by the batch": ("float[batch,2,3] x", "s = Concat<axis = 0>(n, #[1,2,2])"
                                "  y = AffineGrid(x, s)", [0], 0),
    "unused mixing": (MATRIX, "m = ReduceSum(x)  y = Relu(x)", [0], 0),
    "shared branch": (FLAGGED, "y = If" + branches("t = Relu(x)", "e = Concat<axis = 1>(x, x)")
                      + "(flag)", [0, None], 0),
    "branches of two ranks": (FLAGGED, "v = If" + branches("t = Relu(x)", "e = Unsqueeze(x, #[1])")
                              + "(flag)  y = Softmax(v)", [0, None], 0),
    "branch never taken": (MATRIX, "y = If" + branches("t = Relu(x)", "e = ReduceSum(x)") + "(yes)",
                           [0], 0),
    "loop": (MATRIX, ZEROS + "y = Loop" + loop(GO_ON + "p = MatMul(h, w)  next = Add(p, x)")
             + "(#3, yes, zeros)", [0], 0),
    "loop that grows": (MATRIX, "y = Loop" + loop(GO_ON + "next = Concat<axis = 1>(h, x)")
                        + "(#3, yes, x)", [0], 0),
    "loop that emits": (MATRIX, "z, y = Loop" + loop(GO_ON + "next = Tanh(h)  out = Neg(h)",
                                                     "next, out") + "(#3, yes, x)", [0], 1),
    "scan over time": (TOKENS, ZEROS + "z, y = Scan" + scan(1) + "(zeros, x)", [0], 1),
    "own row by tuple": (MATRIX, NUMBERS + "best = ArgMax<axis = 1>(x)"
                         "  at = Concat<axis = -1>(column, best)  y = GatherND(x, at)", [0], 0),
    "torch's broadcast indices": (MATRIX, NUMBERS + "m = Max(column, #[0,3])  s = Shape(m)"
                                  "  a = Expand(column, s)  b = Expand(#[0,3], s)"
                                  "  c = Unsqueeze(a, #[2])  d = Unsqueeze(b, #[2])"
                                  "  at = Concat<axis = 2>(c, d)  y = GatherND(x, at)", [0], 0),
    "own row by offset": (MATRIX, NUMBERS + FLAT + "at = Add(starts, #[3,0])  y = Gather(flat, at)",
                          [0], 0),
}  # fmt: skip

# inputs, body, what the reason says
UNSAFE = {
    "no open size": ("float[1,4] x", "y = Relu(x)", "no input"),
    "mean over rows": (MATRIX, "m = ReduceMean(x, #[0])  y = Sub(x, m)", "ReduceMean.*mixes"),
    "running sum": (MATRIX, "y = CumSum(x, #0)", "CumSum.*mixes"),
    "rows against rows": (MATRIX, "t = Transpose(x)  y = MatMul(x, t)", "MatMul"),
    "outer sum": ("float[batch] x", "c = Unsqueeze(x, #[1])  y = Add(x, c)", "Add"),
    "a weight for each row": (MATRIX, "y = Add(x, three_rows)", "Add.*three_rows"),
    "reversed": (MATRIX, "y = Slice(x, #[-1], #[-9223372036854775807], #[0], #[-1])", "Slice"),
    "first rows": (MATRIX, "y = Slice(x, #[0], #[64])", "Slice"),
    "first row for all": (MATRIX, "f = Gather(x, #[0])  y = Add(x, f)", "Gather"),
    "rolled": (MATRIX, "p = Pad(x, #[1,0,-1,0])  y = Relu(p)", "Pad"),
    "stacked on itself": (MATRIX, "y = Concat<axis = 0>(x, x)", "Concat"),
    "fixed row joined on": (MATRIX, "y = Concat<axis = 1>(x, one_row)", "Concat"),
    "fixed initial state": ("float[5,batch,4] x", "y = RNN<hidden_size = 4>"
                            "(x, input_weights, input_weights, , , state)", "RNN.*state"),
    "lower triangle": (MATRIX, "y = Trilu(x)", "Trilu"),
    "squeeze without axes": ("float[batch,1] x", "y = Squeeze(x)", "Squeeze.*one row"),
    "squeezed batch": (MATRIX, "s = Squeeze(x, #[0])  y = Unsqueeze(s, #[0])", "Squeeze"),
    "reshape as a transpose": (MATRIX, "y = Reshape(x, #[4,-1])", "Reshape.*one row .* another"),
    "reshape across rows": (MATRIX, "y = Reshape(x, #[-1,8])", "Reshape"),
    "reshape traced with one row": (MATRIX, "y = Reshape(x, #[1,4])", "Reshape"),
    "folded output": (TOKENS.replace("time", "2"), "y = Reshape(x, #[-1,4])", "output 'y'"),
    "unfolded the other way": (MATRIX, "t = Transpose(x)  f = Reshape(t, #[-1])"
                               "  y = Reshape(f, #[-1,4])", "Reshape"),
    "folds that disagree": (MATRIX, "t = Transpose(x)  f = Reshape(t, #[-1])  g = Reshape(x, #[-1])"
                            "  a = Add(f, g)  y = Reshape(a, #[-1,4])", "Add"),
    "divided by the row count": (MATRIX, "f = Cast<to = 1>(n)  y = Div(x, f)", "Cast.*number of"),
    "divided by the size": (MATRIX, "s = Size(x)  f = Cast<to = 1>(s)  y = Div(x, f)", "number of"),
    "row count added": ("int64[batch] x", "y = Add(x, n)", "Add.*number of rows"),
    "row count returned": (MATRIX, "y = Shape(x)", "output 'y'.*number of rows"),
    "filled with the row count": (MATRIX, "y = Expand(n, n)", "Expand.*number of rows"),
    "square of rows": (MATRIX, "s = Concat<axis = 0>(n, n)  y = ConstantOfShape(s)", "number of"),
    "columns by row count": (MATRIX, "y = Slice(x, #[0], n, #[1])", "Slice.*number of rows"),
    "table by row count": (MATRIX, "p = Slice(table, #[0], n)  y = Add(x, p)", "Slice"),
    "rows counted by a sum": (MATRIX, ZEROS + "o = Add(zeros, unit)  c = ReduceSum(o)"
                              "  y = Div(x, c)", "ReduceSum"),
    "tiled in turns": (MATRIX, "t = Tile(x, #[2,1])  y = Reshape(t, #[-1,8])", "Tile"),
    "row numbers returned": (MATRIX, "y = Range(#0, rows, #1)", "output 'y'"),
    "table by row number": (MATRIX, NUMBERS + "y = Gather(table, r)", "Gather.*place"),
    "previous row by offset": (MATRIX, NUMBERS + FLAT + "at = Add(starts, #[-1])"
                               "  y = Gather(flat, at)", "Add.*place"),
    "offset from the caller": (f"{MATRIX}, int64 k", NUMBERS + FLAT + "at = Add(starts, k)"
                               "  y = Gather(flat, at)", "Add.*place"),
    "wrong stride": (MATRIX, NUMBERS + "flat = Reshape(x, #[-1])  at = Mul(column, #2)"
                     "  y = Gather(flat, at)", "Gather.*place"),
    "row number as column": (MATRIX, NUMBERS + "best = ArgMax<axis = 1>(x)"
                             "  at = Concat<axis = -1>(best, column)  y = GatherND(x, at)",
                             "Concat"),
    "rows chosen by rows": (MATRIX, "i = ArgMax<axis = 1, keepdims = 0>(x)  y = Gather(x, i)",
                            "Gather"),
    "split into rows": (MATRIX, "s = SplitToSequence(x)  f = SequenceAt(s, #0)  y = Add(x, f)",
                        "SplitToSequence"),
    "joined along the rows": (MATRIX, "s = SequenceConstruct(x, x)"
                              "  y = ConcatFromSequence<axis = 0>(s)", "ConcatFromSequence"),
    "sequence returned": (MATRIX, "y = SequenceConstruct(x)", "output 'y'"),
    "grid for two rows": ("float[batch,2,3] x", "y = AffineGrid(x, #[2,1,2,2])", "AffineGrid"),
    "shape of a sum for three rows": (MATRIX, "m = Add(x, three_rows)  s = Shape<start = 1>(m)"
                                      "  f = Cast<to = 1>(s)  y = Mul(x, f)", "Add.*three_rows"),
    "expanded for four rows": (MATRIX, "y = Expand(x, n)", "Expand.*number of rows"),
    "reshaped for three rows": (MATRIX, "m = Add(n, #1)  s = Concat<axis = 0>(#[0], m)"
                                "  y = Reshape(x, s)", "Reshape"),
    "greater of row numbers": (MATRIX, NUMBERS + "m = Max(r, #1)  y = Gather(x, m)", "Max.*place"),
    "filtered": (MATRIX, "y = NonZero(x)", "NonZero"),
    "random": (MATRIX, "e = RandomNormalLike(w)  y = MatMul(x, e)", "RandomNormalLike.*random"),
    "dropout in training": (MATRIX, "d = Dropout(w, , yes)  y = MatMul(x, d)", "Dropout.*random"),
    "random in a branch": (FLAGGED, "y = If" + branches("t = Relu(x)", "e = RandomUniformLike(x)")
                           + "(flag)", "random"),
    "branch on one row": (MATRIX, "c = Equal(rows, #1)  y = If"
                          + branches("t = Relu(x)", "e = Neg(x)") + "(c)", "Equal|If"),
    "branch on values": ("bool[batch] x", "y = If" + branches("t = Not(x)", "e = Identity(x)")
                         + "(x)", "If.*branch"),
    "one branch mixes": (FLAGGED, "y = If" + branches("t = Relu(x)", "e = Softmax<axis = 0>(x)")
                         + "(flag)", "Softmax"),
    "branches move the rows": (FLAGGED, "y = If" + branches("t = Relu(x)", "e = Transpose(x)")
                               + "(flag)", "depends on a branch"),
    "mixed after one branch": (FLAGGED, "v = If" + branches("t = Relu(x)", "e = Transpose(x)")
                               + "(flag)  y = Softmax(v)", "Softmax"),
    "a trip for each row": (MATRIX, "y = Loop" + loop(GO_ON + "next = Tanh(h)") + "(rows, yes, x)",
                            "Loop"),
    "until all rows settle": (MATRIX, "y = Loop" + loop("next = Tanh(h)  m = ReduceMax(next)"
                              "  on = Greater(m, unit)") + "(#9, yes, x)", "ReduceMax"),
    "mixed on the second trip": (MATRIX, "y = Loop" + loop(GO_ON + "s = Softmax(h)"
                                 "  next = Transpose(s)") + "(#2, yes, x)", "Loop"),
    "axis chosen by a counter": (MATRIX, "y, z = Loop<body = b (int64 i, bool go, h, k) => "
                                 "(on, next, less) { on = Identity(go)  next = CumSum(h, k)"
                                 "  less = Sub(k, #1) }>(#2, yes, x, #1)", "CumSum"),
    "scan over rows": (MATRIX, "z, y = Scan" + scan(0) + "(one_row, x)", "Scan.*one after another"),
}  # fmt: skip


def request(model, rows, flag):
    def value(spec):
        shape = [size if isinstance(size, int) else OPEN_SIZE for size in spec.shape]
        axis = model.batching.input_axes[spec.name]
        if axis is None:
            return np.full(shape, flag, spec.dtype)
        shape[axis] = rows
        return normal(*shape, dtype=spec.dtype)

    return {spec.name: value(spec) for spec in model.inputs}


@pytest.mark.parametrize(("inputs", "body", "input_axes", "output_axis"), SAFE.values(), ids=SAFE)
def test_proved_safe(inputs, body, input_axes, output_axis):
    model = build(inputs, body)
    assert model.batching.safe, model.batching.reason
    assert list(model.batching.input_axes.values()) == input_axes
    assert model.batching.output_axes == {"y": output_axis}
    for flag in (True, False):
        requests = [request(model, rows, flag) for rows in (2, 1, 3)]
        assert_rows_kept_apart(model.run, model.batching, requests)


@pytest.mark.parametrize(("inputs", "body", "reason"), UNSAFE.values(), ids=UNSAFE)
def test_refused_with_its_reason(inputs, body, reason):
    batching = build(inputs, body).batching
    assert not batching.safe
    assert re.search(reason, batching.reason), batching.reason


def test_an_output_without_rows_goes_whole_to_every_request():
    model = load(parse("g (float[n,4] x) => (y, z) { y = Relu(x)  z = Neg(w) }", w=WEIGHTS["w"]))
    assert model.batching.output_axes == {"y": 0, "z": None}


def test_a_length_taken_from_another_input_is_checked_on_each_request():
    body = "t = Shape<start = 1>(z)  s = Concat<axis = 0>(#[-1], t)  y = Reshape(x, s)"
    model = build("float[batch,time] x, float[batch,time] z", body)
    assert model.batching.input_axes == {"x": 0, "z": 0}
    fitting = [{"x": normal(rows, 3), "z": normal(rows, 3)} for rows in (1, 2)]
    assert all(map(model.batching.admits, fitting))
    assert_rows_kept_apart(model.run, model.batching, fitting)
    assert not model.batching.admits({"x": normal(2, 3), "z": normal(2, 2)})


def test_a_custom_operator_is_not_trusted():
    text = "g (float[n,4] x) => (y) { y = my.Center(x) }"
    custom = {"my.Center": lambda x: x - x.mean(0)}
    batching = load(parse(text, domains={"my": 1}), custom_ops=custom).batching
    assert not batching.safe
    assert "custom operator" in batching.reason


def test_paths_that_multiply_end_in_a_no():
    fork = branches("t = Relu(x)", "e = Unsqueeze(x, #[1])")
    forks = " ".join(f"v{i} = If{fork}(flag)  s{i} = Shape<start = -1>(v{i})" for i in range(30))
    sizes = ", ".join(f"s{i}" for i in range(30))
    body = f"{forks}  m = Max({sizes})  s = Concat<axis = 0>(#[-1], m)  y = Reshape(x, s)"
    assert "too many paths" in build(FLAGGED, body).batching.reason
