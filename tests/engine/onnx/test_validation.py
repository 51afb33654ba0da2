"""Nodes that are not valid uses of their operators, and the choice of operators."""

import numpy as np
import pytest

from tenserve_engine import InputError, UnsupportedOperators, load
from tenserve_engine.ops import BUILT_IN
from tenserve_engine.ops.contracts import contract_of
from tests.support.oracle import in_every_mode, parse
from tests.support.protos import refusal

DOMAINS = {"ai.onnx.ml": 3, "com.microsoft": 1, "mine": 1, "tenserve": 1}
X = np.float32([[-1, 2]])
BRANCH = "b () => (z) { z = Neg(x) }"


def model_of(body, opset=17, output="y"):
    inputs = "float[n,2] x, double[2] d, int64[1] i, int32[1] j, bool c"
    return parse(f"g ({inputs}) => ({output}) {{ {body} }}", opset, DOMAINS)


BAD_NODES = {
    "y = Relu<alpha = 1.0>(x)": "unknown attribute 'alpha'",
    "y = Split<output_count = 1>(x)": "unknown attribute 'output_count'",
    "y = ReduceSum<axes = [0]>(x, i)": "'axes' is an input and cannot be an attribute",
    "y = Cast<to = 1, saturate = 1>(x)": "unknown attribute 'saturate'; in opset 17",
    "y = Concat(x, x)": "the required attribute 'axis' is missing",
    "y = Softmax<axis = 1.0>(x)": "'axis' must be of type INT, not FLOAT",
    "y = Softmax<axis: ints = []>(x)": "'axis' must be of type INT, not an empty list",
    "y = Transpose<perm = 1>(x)": "'perm' must be of type INTS, not INT",
    "y = Relu(x, x)": "2 inputs, but the most it can have is 1",
    "y, z = Relu(x)": "2 outputs, but the most it can have is 1",
    "y = Add(x)": "the required input 1 (B) is missing",
    'y = Add("", x)': "the required input 0 (A) is missing",
    'y = Sum(x, "", x)': "input 1 is in a list of inputs",
    "y = com.microsoft.QuickGelu<beta = 1.0>(x)": "unknown attribute 'beta'",
    'y = com.microsoft.QuickGelu<alpha = "1">(x)': "'alpha' must be of type FLOAT, not STRING",
    "y = com.microsoft.QuickGelu(x, x)": "2 inputs",
    "y = com.microsoft.FusedMatMul(x)": "the required input 1",
    "y = com.microsoft.MatMulNBits(x, x, x)": "the required attribute 'K' is missing",
    'y = Resize<mode = "sharp">(x, "", x)': "sharp",
    f"y, w = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(c)": "0 inputs and 2 outputs",
    f"y = Loop<body = {BRANCH}>(i, c, x)": "3 inputs and 2 outputs, but has 0 and 1",
    "y = Add(x, d)": "'x' and 'd' must have one type, but are float32 and float64",
    "y = Concat<axis = 0>(d, d, i)": "'d' and 'i' must have one type",
    "y = Mul(x, s) s = Shape(x)": "'x' and 's' must have one type",
    "y = Sqrt(i)": "'i' is int64, but must be floating-point",
    "y = Where(i, x, x)": "'i' is int64, but must be bool",
}


@pytest.mark.parametrize(("body", "cause"), BAD_NODES.items(), ids=BAD_NODES.keys())
def test_a_bad_node_is_refused_by_name(body, cause):
    message = refusal(model_of(f"[culprit] {body}"))
    assert "node 'culprit'" in message and cause in message


@pytest.mark.parametrize("inner", ["Neg<k = 1>(x)", "Add(x, d)"])
def test_nodes_in_subgraphs_are_checked(inner):
    branch = f"b () => (z) {{ [culprit] z = {inner} }}"
    body = f"y = If<then_branch = {BRANCH}, else_branch = {branch}>(c)"
    assert "node 'culprit'" in refusal(model_of(body))


def test_text_attributes_must_be_utf8():
    data = model_of('y = Einsum<equation = "ZZ">(x)').replace(b"ZZ", b"\xff\xff")
    assert "not UTF-8" in refusal(data)


@pytest.mark.parametrize("body", ["y = Add(i, j)", "y = Reshape(x, j)", "y = Pow(x, i)"])
def test_harmless_mixtures_of_types_load(body):
    assert load(model_of(body)).outputs[0].name == "y"


def test_every_operator_takes_the_inputs_that_its_contract_requires():
    for operator in BUILT_IN:
        contract = contract_of(operator, operator.since)
        assert max(contract.required_inputs, default=-1) < contract.max_inputs, operator.name
        assert contract.required_attributes <= contract.attributes.keys(), operator.name


def unsupported(model, **keywords):
    with pytest.raises(UnsupportedOperators) as caught:
        load(model, **keywords)
    return caught.value.operators, str(caught.value)


def test_all_unsupported_operators_are_reported_at_once():
    branch = "b () => (z) { z = mine.Deep(x) }"
    body = f"""a = Unheard(x) b = Unheard(a) e = tenserve.Linear(b) f = Swish(e)
        y = If<then_branch = {branch}, else_branch = {BRANCH}>(c)"""
    assert unsupported(model_of(body)) == (
        ("Swish", "Unheard", "mine.Deep", "tenserve.Linear"),
        "unsupported operators: Swish in opset 17, Unheard, mine.Deep, tenserve.Linear",
    )


def test_an_opset_from_the_future_is_refused():
    assert "opset 99 of ai.onnx, and the newest" in refusal(model_of("y = Relu(x)", opset=99))


def test_allowed_ops():
    model = model_of("k = Constant<value_float = 1.0>() a = Add(x, k) y = com.microsoft.Gelu(a)")
    for allowed in ["Add", "Gelu"], {"ai.onnx.Add", "com.microsoft.Gelu"}:
        assert load(model, allowed_ops=allowed).run({"x": X})["y"][0, 0] == 0
    assert unsupported(model, allowed_ops=["Add", "ai.onnx.Gelu"]) == (
        ("com.microsoft.Gelu",),
        "operators that are not enabled by allowed_ops: com.microsoft.Gelu",
    )
    assert len(unsupported(model, allowed_ops=[])[0]) == 2


@in_every_mode
class TestCustomOperators:
    @pytest.mark.parametrize("name", ["Scale", "mine.Scale"])
    def test_inputs_go_by_position_and_attributes_by_keyword(self, mode, name):
        def scale(x, skipped, shift, factor, unit="none"):
            assert (skipped, unit) == (None, "none")
            return x * factor + shift, x.sum()

        body = 'a, b = mine.Scale<factor = 3.0>(x, "", x) y = Add(a, b)'
        model = load(model_of(body), custom_ops={name: scale}, **mode)
        np.testing.assert_array_equal(model.run({"x": X})["y"], X * 4 + 1, strict=True)
        assert not model.batching.safe

    def test_it_is_called_on_every_run_and_its_arrays_stay_its_own(self, mode):
        counter = np.zeros(1, np.float32)

        def count():
            counter[0] += 1
            return counter

        body = "a = mine.Count() b = mine.Count() e = Sub(b, a) y = Mul(a, e)"
        model = load(model_of(body), custom_ops={"Count": count}, **mode)
        model.prepare()
        assert [model.run({})["y"].item() for _ in range(3)] == [1, 3, 5]

    @pytest.mark.parametrize("name", ["Relu", "Add", "MatMul"])
    def test_it_replaces_a_built_in_operator(self, mode, name):
        functions = {"MatMul": np.matmul, "Add": np.add, "Relu": lambda x: np.maximum(x, 0)}
        original = functions[name]
        functions[name] = lambda *inputs: original(*inputs) + 100
        w, b = np.ones((2, 64), np.float32), np.ones(64, np.float32)
        text = "g (float[n,2] x) => (y) { p = MatMul(x, w) q = Add(p, b) y = Relu(q) }"
        model = load(parse(text, w=w, b=b), custom_ops={name: functions[name]}, **mode)
        assert model.run({"x": X})["y"].tolist() == [[102] * 64]


def overwrite(x):
    x[...] = 0
    return x


BAD_FUNCTIONS = {
    "returned NoneType, not an array": lambda x: None,
    "returned 0": lambda x: (),
    "returned float64, but the model declares float32": lambda x: x.astype(float),
    "an array of datetime64": lambda x: np.datetime64("2020"),
    "objects that are not strings": lambda x: np.array([{}]),
    "raised ZeroDivisionError": lambda x: 1 / 0,
    "read-only": overwrite,
}


@pytest.mark.parametrize("cause", BAD_FUNCTIONS)
def test_a_custom_function_is_held_to_account(cause):
    data = model_of("[culprit] y = mine.F(x)", output="float[n,2] y")
    model = load(data, custom_ops={"F": BAD_FUNCTIONS[cause]})
    with pytest.raises(InputError, match=f"culprit.*{cause}"):
        model.run({"x": X.copy()})


def test_a_custom_function_must_fit_its_node():
    message = refusal(model_of("[culprit] y = mine.F<k = 1>(x)"), custom_ops={"F": lambda x: x})
    assert "culprit" in message and "'k'" in message
