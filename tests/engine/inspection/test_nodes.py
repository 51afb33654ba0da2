"""Signature, metadata and node info."""

import json

import numpy as np
import onnx
import pytest

from tenserve_engine import InputError, load
from tests.support.arrays import normal
from tests.support.oracle import parse

TEXT = """g (float[batch, 4] x, bool flag) => (y) {
    [layer_product] product = MatMul(x, w)
    [layer_bias] biased = Add(product, b)
    [negate] minus = Neg(b)
    [spare] spare_out = LeakyRelu<alpha=0.1>(x)
    [choose] y = If(flag) <
        then_branch = a () => (doubled) { [double] doubled = Concat<axis=0>(biased, biased) },
        else_branch = b () => (shifted) { [shift] shifted = Add(biased, minus) }
    >
}"""
DATA = parse(TEXT, w=np.full((4, 3), 1234.5, "f"), b=normal(3))


@pytest.fixture(scope="module")
def nodes():
    return {node.name: node for node in load(DATA).nodes}


def test_ids_are_indices_and_depend_on_the_file_alone(nodes):
    plain = load(DATA, optimize=False).nodes
    assert [node.id for node in nodes.values()] == list(range(18))
    assert [node.name for node in plain] == list(nodes)
    with pytest.raises(IndexError):
        plain[18]


def test_links_cross_into_subgraphs(nodes):
    biased, double = nodes["biased"], nodes["double"]
    assert biased.producer.id == nodes["layer_bias"].id
    assert {link.name for link in biased.consumers} == {"double", "shift"}
    assert [(link.id, link.summary) for link in double.inputs] == [
        (biased.id, "float32[batch, 3]")
    ] * 2
    assert (double.parent.id, double.subgraph) == (nodes["choose"].id, "then_branch")


def test_shapes_use_the_files_dimension_names(nodes):
    assert nodes["doubled"].spec.shape == ("2*batch", 3)
    assert (nodes["w"].kind, nodes["w"].spec.size, nodes["w"].spec.nbytes) == ("constant", 12, 48)
    assert [nodes[name].role for name in ("x", "product", "y")] == ["input", None, "output"]


def test_each_operator_says_what_became_of_it(nodes):
    fates = {name: nodes[name].fate for name in ("layer_product", "negate", "spare", "double")}
    assert fates == {
        "layer_product": "fused",
        "negate": "folded",
        "spare": "unused",
        "double": "runs",
    }
    fusion = nodes["layer_bias"].fused_into
    assert [link.name for link in fusion.nodes] == ["layer_product", "layer_bias"]
    assert {node.fate for node in load(DATA, optimize=False).nodes.find(op="Add")} == {"runs"}


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        ({"kind": "constant"}, {"w", "b"}),
        ({"op": "add"}, {"layer_bias", "shift"}),
        ({"name": "SHIFT"}, {"shift", "shifted"}),
        ({"name": "shift", "kind": "value"}, {"shifted"}),
        ({"op": "Add", "kind": "value"}, set()),
    ],
)
def test_filters(filters, names):
    assert {node.name for node in load(DATA).nodes.find(**filters)[:5]} == names


def test_a_search_covers_names_and_operator_types():
    found = load(DATA).nodes.find(search="CAT")
    assert [node.name for node in found] == ["double"]
    found = load(DATA).nodes.find(search="l", kind="operator")
    assert [node.name for node in found] == ["layer_product", "layer_bias", "spare", "double"]


def test_finds_the_nodes_of_a_subgraph(nodes):
    find, parent = load(DATA).nodes.find, nodes["choose"].id
    assert [node.name for node in find(parent=parent)] == ["double", "doubled", "shift", "shifted"]
    branch = find(parent=parent, subgraph="else_branch")
    assert [node.name for node in branch] == ["shift", "shifted"]
    assert not find(parent=0)


def test_an_unknown_kind_is_refused():
    with pytest.raises(InputError, match="kind must be"):
        load(DATA).nodes.find(kind="weights")


def test_json_reveals_no_weights(nodes):
    assert "1234" not in json.dumps([node.to_json() for node in nodes.values()])
    assert nodes["spare"].to_json()["attributes"] == {"alpha": 0.1}
    text = f"""g (int64[1] n) => (y, z) {{
        filled = ConstantOfShape<value = float[1] {{1234.0}}>(n)
        y = ai.onnx.ml.Scaler<offset=[{",".join(["1234.0"] * 20)}], scale=[2.0]>(filled)
        z = Elu<alpha=inf>(filled)
    }}"""
    operators = load(parse(text, domains={"ai.onnx.ml": 1})).nodes.find(kind="operator")
    assert [node.to_json()["attributes"] for node in operators] == [
        {"value": "<tensor float32[1]>"},
        {"offset": "<list of 20 float>", "scale": [2.0]},
        {"alpha": "inf"},
    ]


def test_outputs_are_completed_by_analysis():
    model = load(parse("g (float[n, 4] x) => (a, float[rows, ?] b) { a = Shape(x) b = Neg(x) }"))
    assert [str(spec) for spec in model.outputs] == ["int64[2]", "float32[rows, 4]"]
    assert str(load(DATA).spec("product")) == "float32[batch, 3]"


def test_a_zipmap_output_has_labels():
    text = 'g (float[n, 2] x) => (y) { y = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b"]>(x) }'
    (output,) = load(parse(text, domains={"ai.onnx.ml": 1})).outputs
    assert (output.kind, output.element.kind, output.labels) == ("sequence", "map", ("a", "b"))


def test_metadata():
    proto = onnx.load_from_string(DATA)
    proto.producer_name, proto.doc_string = "maker", "Says hello."
    onnx.helper.set_model_props(proto, {"licence": "MIT"})
    assert load(proto.SerializeToString()).metadata.to_json() == {
        "format": "onnx",
        "opsets": {"ai.onnx": 17},
        "producer": "maker",
        "description": "Says hello.",
        "properties": {"licence": "MIT"},
        "parameter_count": 15,
        "parameter_bytes": 60,
        "operator_counts": {"Add": 2, "MatMul": 1, "Neg": 1, "LeakyRelu": 1, "If": 1, "Concat": 1},
    }
