"""Files from rten-convert, as they are and as older or other writers would have made them."""

import numpy as np
import pytest
from rten_convert import schema_generated as upstream

from tenserve_engine import InputError, load
from tenserve_engine.formats import read_model
from tests.support.arrays import normal
from tests.support.oracle import Case, assert_same, in_every_mode, parse, run_onnxruntime
from tests.support.rten import edited, named, narrowed, rten_convert


def values_of(model):
    return [node for node in model.graph.nodes if isinstance(node.data, upstream.ValueNodeT)]


def without_declared_types(model):
    model.metadata = None
    for node in values_of(model):
        node.data.dtype = None
    for node in model.graph.nodes:
        if isinstance(node.data, upstream.ConstantNodeT) and node.data.dataOffset is None:
            node.data.dtype = None


def with_operators_reversed(model):
    nodes = model.graph.nodes
    places = [at for at, node in enumerate(nodes) if isinstance(node.data, upstream.OperatorNodeT)]
    for at, node in zip(places, [nodes[at] for at in reversed(places)], strict=True):
        nodes[at] = node


def with_names_lost_or_repeated(model):
    for name, replacement in {"rows": None, "flat": "", "sum": "x", "table": "masked"}.items():
        named(model.graph, name).name = replacement and replacement.encode()


def with_a_weight_among_the_inputs(model):
    weight = model.graph.nodes.index(named(model.graph, "weight"))
    model.graph.inputs = [weight, *model.graph.inputs]


@in_every_mode
@pytest.mark.parametrize("flags", [[], ["--v1"], ["--no-infer-shapes"]], ids=str)
def test_gives_the_answers_of_the_source(sample, feeds, flags, mode, tmp_path):
    model = load(rten_convert(sample, tmp_path, *flags), **mode)
    assert_same(model.run(feeds), narrowed(run_onnxruntime(sample, feeds)))


@pytest.mark.parametrize(
    "edit",
    [
        without_declared_types,
        with_operators_reversed,
        with_names_lost_or_repeated,
        with_a_weight_among_the_inputs,
    ],
)
def test_reads_what_other_writers_make(sample, feeds, edit, tmp_path):
    model = load(edited(rten_convert(sample, tmp_path), edit))
    types = ["float32[batch, 4]", "int32[batch, 2]", "int32[batch, 1]", "int32[]"]
    assert list(map(str, model.inputs)) == types
    assert_same(model.run(feeds), narrowed(run_onnxruntime(sample, feeds)))


UNDECLARED = {
    "weights": ("float", "y = Mul(x, one)"),
    "float-only operator": ("float", "t = Transpose(x) y = Sigmoid(t)"),
    "nothing to go by": ("float", "y = Neg(x)"),
    "mask": ("int32", "u = Identity(x) y = Cast<to = 1>(u)"),
    "shape": ("int32", "y = Expand(one, x)"),
    "quantized": ("int8", "y = DequantizeLinear(x, one, zero_point)"),
}


@pytest.mark.parametrize(("dtype", "body"), UNDECLARED.values(), ids=UNDECLARED)
def test_infers_input_types_from_their_use(dtype, body, tmp_path):
    weights = {"one": np.float32(1), "zero_point": np.int8(0)}
    source = parse(f"g ({dtype}[2] x) => (float[] y) {{ {body} }}", **weights)
    model = load(edited(rten_convert(source, tmp_path), without_declared_types))
    assert model.inputs[0].dtype == load(source).inputs[0].dtype


def test_inputs_take_int64_only_if_it_fits(sample, feeds, tmp_path):
    model = load(rten_convert(sample, tmp_path))
    with pytest.raises(InputError, match=r"'ids'.*4294967296"):
        model.run(feeds | {"ids": feeds["ids"] + 2**32})


def test_values_keep_their_names_and_casts_are_few(sample, feeds, tmp_path):
    path = rten_convert(sample, tmp_path)
    inner = ["rows", "shape", "masked"]
    assert_same(load(path).run(feeds, outputs=inner), load(sample).run(feeds, outputs=inner))
    nodes = read_model(path).graph.all_nodes()
    casts = [node.outputs[0].name for node in nodes if node.op_type == "Cast"]
    assert sorted(casts) == ["best", "go:bool", "go:bool", "keep:bool", "positive"]


@pytest.mark.parametrize("flags", [[], ["--v1"]], ids=str)
def test_weights_are_views_of_the_file(flags, tmp_path):
    weights = {"w": normal(40, 40), "order": np.arange(100) % 40}
    text = (
        "g (float[2, 40] x) => (float[2, 100] y) { p = MatMul(x, w) y = Gather<axis=1>(p, order) }"
    )
    path = rten_convert(parse(text, **weights), tmp_path, *flags)
    constants = {value.name: value.constant for value in read_model(path).graph.constants}
    with path.open("r+b") as file:
        contents = file.read()
        for name, array in narrowed(weights).items():
            file.seek(contents.index(array.tobytes()))
            file.write(bytes(array.nbytes))
            file.flush()
            assert not constants[name].any()


def test_the_format_is_known_by_content(sample, tmp_path):
    for flags in [], ["--v1"]:
        path = rten_convert(sample, tmp_path, *flags).replace(tmp_path / "model.onnx")
        assert load(path).metadata.format == "rten"


def test_an_unnamed_size_takes_any_size(tmp_path):
    model = load(rten_convert(parse("g (float[?] x) => (float[?] y) { y = Neg(x) }"), tmp_path))
    assert model.inputs[0].shape == (None,)
    assert model.run({"x": normal(5)})["y"].shape == (5,)


def int32(*items):
    return np.array(items, np.int32)


FLOATS = np.array([np.nan, -np.inf, -3e9, -200.7, -0.9, 1.9, 300, 3e9], np.float32)
MEANINGS = {
    "logic takes any non-zero": (
        "t = And(a, b) y = Not(t)",
        [int32(2, 0, -1), int32(1, 5, 4)],
        [0, 1, 0],
    ),
    "comparisons can be added": (
        "t = Less(a, b) y = Add(t, t)",
        [int32(1, 7), int32(2, 3)],
        [2, 0],
    ),
    "and summed": ("t = Less(a, b) y = ReduceSum(t)", [int32(1, 1), int32(2, 3)], [2]),
    "and joined with numbers": (
        "t = Less(a, b) y = Concat<axis = 0>(t, seven)",
        [int32(1), int32(2)],
        [1, 7],
    ),
    "and scattered into sums": (
        't = Less(a, b) y = ScatterElements<reduction = "add">(t, a, t)',
        [int32(0, 0), int32(1, 1)],
        [3, 1],
    ),
    "and used as indices": ("t = Less(a, b) y = Gather(b, t)", [int32(9, 1), int32(5, 6)], [5, 6]),
    "a loop may count with a mask": (
        """t = Less(a, b)
        y = Loop(seven, "", t) <body = g (int32 i, int32 go, int32[] n) => (int32 go, int32[] m) {
            m = Add(n, t)
        }>""",
        [int32(1, 7), int32(2, 3)],
        [8, 0],
    ),
    "branches may differ in kind": (
        """y = If(a) <then_branch = t () => (int32[] r) { r = Less(a, b) },
                      else_branch = e () => (int32[] r) { r = Shape(b) }>""",
        [int32(5), int32(9, 1)],
        [1, 0],
    ),
    "a cast to bool keeps the number": ("y = Cast<to = 9>(a)", [int32(2, 0), int32(0)], [2, 0]),
}


@pytest.mark.parametrize(("body", "inputs", "expected"), MEANINGS.values(), ids=MEANINGS)
def test_int32_means_what_it_does_in_rten(body, inputs, expected, tmp_path):
    source = parse(f"g (int32[] a, int32[] b) => (int32[] y) {{ {body} }}", seven=[7])
    model = load(rten_convert(source, tmp_path, "--no-infer-shapes"))
    assert_same(model.run(dict(zip("ab", inputs, strict=True)))["y"], int32(*expected))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (6, int32(0, -(2**31), -(2**31), -200, 0, 1, 300, 2**31 - 1)),
        (3, np.int8([0, -128, -128, -128, 0, 1, 127, 127])),
        (2, np.uint8([0, 0, 0, 0, 0, 1, 255, 255])),
    ],
)
def test_casts_from_float_saturate(code, expected, tmp_path):
    case = Case("Cast", [FLOATS], {"to": code})
    assert_same(load(rten_convert(case.model, tmp_path)).run(case.feeds)["y0"], expected)


@pytest.mark.parametrize(("code", "op_type"), [(138, "Scatter"), (129, "ReduceL1")])
def test_codes_newer_than_the_converter(code, op_type, tmp_path):
    stand_in, inputs, attributes = {
        "Scatter": (
            "ScatterElements",
            [normal(2, 3), np.array([[2], [0]]), normal(2, 1)],
            {"axis": 1},
        ),
        "ReduceL1": ("ReduceSum", [normal(2, 3)], {"axes": [1]}),
    }[op_type]

    def recode(model):
        model.graph.nodes[-1].data.type = code

    path = rten_convert(Case(stand_in, inputs, attributes, opset=11).model, tmp_path)
    case = Case(op_type, inputs, attributes, opset=9)
    assert_same(load(edited(path, recode)).run(case.feeds), run_onnxruntime(case.model, case.feeds))
