"""The structure of a graph: names, order, subgraphs, functions and declarations."""

import hashlib

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper, parser

from tenserve_engine import load
from tenserve_engine.formats import assembly, read_model
from tenserve_engine.formats.assembly import MAX_DEPTH
from tenserve_engine.formats.onnx import wire
from tests.support.oracle import assert_agrees_with_onnxruntime, parse
from tests.support.protos import proto, refusal

X = np.float32([-1, 2])


def model_of(body, functions="", **weights):
    text = f"g (float[2] x) => (float[2] y) {{ {body} }} {functions}"
    return proto(text, domains={"f": 1}, **weights)


def function(head, body):
    return f'<domain: "f", opset_import: ["" : 17, "f" : 1]> {head} {{ {body} }}'


def edited(edit, body="[n] y = LeakyRelu<alpha = 0.5>(x)"):
    model = model_of(body)
    edit(model)
    return model


def nested_ifs(depth):
    model = proto("g (bool c, float[2] x) => (float[2] y0) {}")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        otherwise, graph = (
            node.attribute.add(name=name, type=AttributeProto.GRAPH).g
            for name in ("else_branch", "then_branch")
        )
        otherwise.node.append(helper.make_node("Identity", ["x"], [f"y{level + 1}"]))
        for branch in otherwise, graph:
            branch.output.append(helper.make_tensor_value_info(f"y{level + 1}", 1, [2]))
    graph.node.append(helper.make_node("Neg", ["x"], [f"y{depth}"]))
    return model


def test_metadata_and_declarations_are_kept():
    model = proto("g (float[n,-1,?,3] x) => (float[n] y) <int64[n] t> { t = F(x) y = F(t) }")
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    model.producer_name, model.producer_version, model.doc_string = "ORTModule", "1.2", "About."
    helper.set_model_props(model, {"licence": "MIT"})
    data = model.SerializeToString()
    source = read_model(data)
    assert (source.producer, source.description) == ("ORTModule 1.2", "About.")
    assert (source.opsets, source.properties) == ({"": 17}, {"licence": "MIT"})
    assert source.sha256() == hashlib.sha256(data).hexdigest()
    x, t, y = source.graph.values()
    assert (t.producer.domain, t.dtype) == ("", np.int64)
    assert x.shape[0] == t.shape[0] == y.shape[0]
    assert len(set(x.shape)) == 4 and x.shape[3] == 3


def test_branches_share_one_list_of_captures():
    text = """g (bool c, float[2] a, float[2] b) => (y) { y = If(c) <
        then_branch = t () => (z) { z = Add(a, w) }, else_branch = e () => (late) {} >
        late = Neg(b) }"""
    graph = read_model(parse(text, w=X)).graph
    assert [node.op_type for node in graph.nodes] == ["Neg", "If"]
    node = graph.nodes[1]
    assert [value.name for value in node.captures] == ["a", "late"]
    then, otherwise = node.subgraphs.values()
    assert then.nodes[0].inputs == [then.captures[0], graph.constants[0]]
    assert otherwise.outputs == [otherwise.captures[1]]


def test_subgraphs_nest_to_the_stated_depth():
    model = load(nested_ifs(MAX_DEPTH).SerializeToString())
    assert model.run({"c": np.array(True), "x": X})["y0"].tolist() == [1, -2]


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 40, 2000])
def test_deeper_nesting_is_refused(depth):
    def block(tag, payload):
        size = len(payload)
        return bytes([tag, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + payload

    graph = b""
    for _ in range(depth):
        attribute = AttributeProto(name="body", type=5).SerializeToString() + block(0x32, graph)
        graph = block(
            0x0A, helper.make_node("If", [], []).SerializeToString() + block(0x2A, attribute)
        )
    data = model_of("y = Neg(x)").SerializeToString() + block(0x3A, graph)
    assert f"nested more than {MAX_DEPTH} deep" in refusal(data)


@pytest.mark.parametrize("counter", [wire, assembly], ids=["in-the-file", "once-assembled"])
def test_too_many_nodes_are_refused(monkeypatch, counter):
    monkeypatch.setattr(counter, "MAX_NODES", 2)
    assert "more than 1,000,000 nodes" in refusal(
        model_of("a = Neg(x) b = Neg(a) y = Neg(b)", w=np.ones(999))
    )


def test_a_long_chain_in_reverse_order_is_sorted():
    steps = " ".join(f"v{i + 1} = Neg(v{i})" for i in reversed(range(5000)))
    nodes = read_model(parse(f"g (float v0) => (v5000) {{ {steps} }}")).graph.nodes
    assert [node.inputs[0].name for node in nodes] == [f"v{i}" for i in range(5000)]


def test_a_nameless_last_output_still_counts():
    model = edited(lambda m: m.graph.node[0].output.append(""), "y = Split(x)")
    model.graph.output[0].ClearField("type")
    assert load(model.SerializeToString()).run({"x": X})["y"].tolist() == [-1]


def test_a_weight_may_be_repeated_but_not_contradicted():
    model = model_of("y = Add(x, w)", w=X)
    model.graph.initializer.append(model.graph.initializer[0])
    assert load(model.SerializeToString()).run({"x": X})["y"].tolist() == [-2, 4]
    model.graph.initializer[1].raw_data = bytes(8)
    assert "two different weights are named 'w'" in refusal(model)


def test_names_need_not_be_utf8():
    data = model_of("ZZ = Neg(x) y = Abs(ZZ)").SerializeToString().replace(b"ZZ", b"\xe9\xff")
    assert load(data).run({"x": X})["y"].tolist() == [1, 2]


OLD_ATTRIBUTES = {
    "no-type": lambda m: m.graph.node[0].attribute[0].ClearField("type"),
    "zeros-in-other-fields": lambda m: (
        m.graph.node[0].attribute[0].MergeFrom(AttributeProto(i=0, s=b""))
    ),
    "a-tool's-note": lambda m: m.graph.node[0].attribute.append(helper.make_attribute("__a", 1)),
}


@pytest.mark.parametrize("edit", OLD_ATTRIBUTES.values(), ids=OLD_ATTRIBUTES.keys())
def test_attributes_as_other_writers_leave_them(edit):
    assert load(edited(edit).SerializeToString()).run({"x": X})["y"].tolist() == [-0.5, 2]


CALLS = {
    "same-names-as-the-caller": ("t = f.F(x) y = f.F(t)", "F (t) => (x)", "y = Exp(t) x = Neg(y)"),
    "input-left-out": ("y = f.F(x)", "F (a, low) => (b)", "b = Clip(a, low)"),
    "output-left-out": ('y, "" = f.F(x)', "F (a) => (b, c)", "c = Neg(a) b = Exp(c)"),
    "attribute-left-out": ("y = f.F(x)", "F <k> (a) => (b)", "b = Elu<alpha: float = @k>(a)"),
    "constant-by-reference": (
        "y = f.F<k = 3.0>(x)",
        "F <k> (a) => (b)",
        "c = Constant<value_float: float = @k>() b = Mul(a, c)",
    ),
    "subgraph": (
        "y = f.F<k = 3.0>(x)",
        "F <k> (a) => (b)",
        """c = Constant<value = bool {1}>() b = If(c) <
           then_branch = t () => (float[2] z) { z = Elu<alpha: float = @k>(a) },
           else_branch = e () => (float[2] z) { z = Neg(a) }>""",
    ),
}


@pytest.mark.parametrize(("call", "head", "body"), CALLS.values(), ids=CALLS.keys())
def test_functions_agree_with_onnxruntime(call, head, body):
    model = model_of(call, function(head, body))
    assert_agrees_with_onnxruntime(model.SerializeToString(), {"x": X})


def test_a_function_may_return_its_input_or_one_value_twice():
    functions = function("F (a) => (a, b, b)", "b = Exp(a)")
    model = model_of("p, q, r = f.F(x) s = Sub(q, r) y = Add(p, s)", functions)
    assert load(model.SerializeToString()).run({"x": X})["y"].tolist() == [-1, 2]


def test_a_constant_that_is_also_listed_as_an_input_need_not_be_supplied():
    model = model_of("w = Constant<value_floats = [1.0, 2.0]>() y = Add(x, w)")
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [2]))
    assert_agrees_with_onnxruntime(model.SerializeToString(), {"x": X})


def test_overloads_are_told_apart():
    functions = "".join(function("F (a) => (b)", f"b = {op}(a)") for op in ("Abs", "Neg"))
    model = model_of("t = f.F(x) y = f.F(t)", functions)
    model.functions[1].overload = model.graph.node[1].overload = "negating"
    assert load(model.SerializeToString()).run({"x": X})["y"].tolist() == [-1, -2]


def chain_of_functions(length, body):
    functions = [function(f"F{i} (a) => (b)", body.format(f"f.F{i + 1}")) for i in range(length)]
    return model_of("y = f.F0(x)", "".join(functions))


NEGATE = function("F (a) => (b)", "b = Neg(a)")
BAD_GRAPHS = {
    "cycle": (model_of("[n] t = Add(x, y) y = Neg(t)"), "is in a cycle"),
    "own-output": (model_of("[n] y = Neg(y)"), "node 'n' (Neg) is in a cycle"),
    "cycle-through-a-subgraph": (
        model_of("y = If<then_branch = t () => (y) {}>(x)"),
        "the If node that produces 'y' is in a cycle",
    ),
    "undefined": (model_of("[n] y = Neg(z)"), "node 'n' (Neg) needs 'z'"),
    "undefined-output": (model_of("z = Neg(x)"), "an output needs 'y'"),
    "defined-twice": (model_of("y = Neg(x) [n] y = Abs(x)"), "node 'n' (Abs) defines 'y'"),
    "weight-and-result": (model_of("[n] y = Neg(x)", y=X), "node 'n' (Neg) defines 'y'"),
    "input-twice": (edited(lambda m: m.graph.input.add(name="x")), "an input defines 'x'"),
    "nameless-input": (edited(lambda m: m.graph.input.add()), "input 1 of the graph has no name"),
    "no-outputs": (edited(lambda m: m.graph.ClearField("output")), "no outputs"),
    "repeated-attribute": (
        edited(lambda m: m.graph.node[0].attribute.append(helper.make_attribute("alpha", 1.0))),
        "node 'n' (LeakyRelu): the attribute 'alpha' is repeated",
    ),
    "value-in-the-wrong-field": (
        edited(lambda m: setattr(m.graph.node[0].attribute[0], "i", 2)),
        "node 'n' (LeakyRelu): attribute 'alpha': its value should be in the field 'f'",
    ),
    "undeclared-opset": (model_of("y = ai.onnx.ml.Scaler(x)"), "needs an opset of 'ai.onnx.ml'"),
    "constant-twice": (model_of("y = Constant<value_int = 1, value_float = 1.0>()"), "one value"),
    "constant-mistyped": (model_of("y = Constant<value_int = 1.5>()"), "wrong type"),
    "stray-reference": (model_of("y = Elu<alpha: float = @k>(x)"), "outside a function"),
    "call-inputs": (model_of("y = f.F(x, x)", NEGATE), "2 inputs, but its function has 1"),
    "call-attribute": (model_of("y = f.F<k = 1>(x)", NEGATE), "its function does not take"),
    "caller's-names": (model_of("y = f.F(x)", function("F (a) => (b)", "b = Neg(x)")), "needs"),
    "function-twice": (
        model_of("y = f.F(x)", NEGATE + NEGATE.replace("Neg", "Abs")),
        "defined twice",
    ),
    "recursion": (model_of("y = f.F(x)", function("F (a) => (b)", "b = f.F(a)")), "calls itself"),
    "deep-calls": (chain_of_functions(60, "b = {}(a)"), "nested more than 50 deep"),
    "doubling-calls": (chain_of_functions(40, "t = {0}(a) b = {0}(t)"), "functions expand to more"),
}


@pytest.mark.parametrize(("model", "cause"), BAD_GRAPHS.values(), ids=BAD_GRAPHS.keys())
def test_bad_graphs_are_refused(model, cause):
    assert cause in refusal(model)


@pytest.mark.parametrize("body", ["y = Neg(z)", "y = Neg<k = 1>(x)", "y = Unheard(x)"])
@pytest.mark.parametrize("field", ["name", "op_type"])
def test_the_files_text_is_escaped_and_shortened(body, field):
    hostile = "\x1b[2J\n" + "long " * 10_000
    message = refusal(edited(lambda m: setattr(m.graph.node[0], field, hostile), body))
    assert "\\x1b[2J\\n" in message or message.endswith("Unheard")


@pytest.mark.parametrize(
    ("imports", "node", "expected"),
    [
        ('"ai.onnx.ml" : 1', "y = Neg(x)", [1, -2]),
        ('"ai.onnx.ml" : 1', "y = Clip<max = 0.5>(x)", [-1, 0.5]),  # Only old opsets have `max`.
        ('"" : 17', "y = ai.onnx.ml.Binarizer(x)", [0, 1]),
    ],
)
def test_a_domain_that_is_not_imported_gets_the_newest_opset_that_fits(imports, node, expected):
    text = f"<ir_version: 8, opset_import: [{imports}]> g (float[2] x) => (y) {{ {node} }}"
    model = load(parser.parse_model(text).SerializeToString())
    assert model.run({"x": X})["y"].tolist() == expected


def test_a_constant_may_repeat_a_weight_but_not_contradict_it():
    body = "w = Constant<value = float[2] {-1, 2}>() y = Add(x, w)"
    assert load(model_of(body, w=X).SerializeToString()).run({"x": X})["y"].tolist() == [-2, 4]
    assert "two different weights are named 'w'" in refusal(model_of(body, w=-X))
