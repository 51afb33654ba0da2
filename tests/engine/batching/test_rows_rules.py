"""Every operator's `rows` rule is tried: whatever axis it claims to keep apart is joined and run.

The samples are onnx's node tests and the operators' own sweeps, replayed under each of the
operator's declarations, and `rows_samples.py` for what those leave out.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import onnx
import pytest

from tenserve_engine import EngineError
from tenserve_engine.analysis.batching import prove_batching
from tenserve_engine.analysis.shapes import RULE_FAILURES, infer_node, site_of
from tenserve_engine.errors import OperatorError
from tenserve_engine.formats import read_model
from tenserve_engine.ir import Graph, Node, TensorType, Value, dims
from tenserve_engine.ops import BUILT_IN
from tenserve_engine.ops.batch_rules import broadcasting, in_element_order
from tests.engine.batching.rows_samples import SAMPLES
from tests.engine.ops.nn.sweeps import SWEEPS
from tests.support.arrays import normal
from tests.support.batching import assert_rows_kept_apart
from tests.support.node_tests import node_tests
from tests.support.oracle import Case

# The proof works out reshapes by itself. AffineGrid must be told the number of rows by other nodes,
# so it is among the graphs of `test_verdicts.py`.
RULED = {
    f"{operator.name}-{operator.since}{operator.domain and '-'}{operator.domain}": operator
    for operator in BUILT_IN
    if operator.rows not in (None, in_element_order) and operator.name != "AffineGrid"
}
MAX_ELEMENTS = 5000
SEEDS = 6
ROUNDING = {np.dtype(np.float16): 2e-3}


@pytest.fixture(scope="module")
def samples(pytestconfig):
    found = defaultdict(list)
    for test in node_tests(pytestconfig.cache.mkdir("node-tests")):
        small = all(isinstance(x, np.ndarray) and x.size <= MAX_ELEMENTS for x in test.inputs)
        if not small or "expanded" in test.name:
            continue
        with suppress(EngineError):
            graph = read_model(test.model).graph
            if len(graph.nodes) == 1 and not graph.nodes[0].subgraphs:
                (node,) = graph.nodes
                given = dict(zip(graph.inputs, test.inputs, strict=True))
                inputs = [given.get(value) for value in node.inputs]
                case = Case(node.op_type, inputs, node.attributes, node.version, node.domain)
                found[node.domain, node.op_type].append(replace(case, outputs=len(node.outputs)))
    for case in (*SAMPLES, *(make(seed) for make in SWEEPS.values() for seed in range(SEEDS))):
        found[case.domain, case.op_type].append(case)
    return found


def in_the_form_of(operator, case):
    """Older opsets take as attributes what newer ones take as inputs."""
    inputs, attributes = list(case.inputs), dict(case.attributes)
    with suppress(onnx.defs.SchemaError):
        names = [i.name for i in onnx.defs.get_schema(case.op_type, case.opset, case.domain).inputs]
        while inputs and (name := names[: len(inputs)][-1]) in operator.attribute_parameters:
            if (array := inputs.pop()) is not None:
                attributes[name] = tuple(array.tolist()) if array.ndim else array.item()
    version = min(max(case.opset, operator.since), operator.until or 99)
    return replace(case, inputs=inputs, attributes=attributes, opset=version)


def node_of(case, axes):
    """Inputs with an axis are open on it, and the others are weights."""

    def value(position, array):
        if position not in axes:
            return None if array is None else Value.of(array)
        shape = list(array.shape)
        shape[axes[position]] = dims.symbol()
        return Value(f"x{position}", TensorType(array.dtype, tuple(shape)))

    inputs = [value(position, array) for position, array in enumerate(case.inputs)]
    outputs = [Value(f"y{index}") for index in range(case.outputs)]
    attributes = {k: tuple(a) if isinstance(a, list) else a for k, a in case.attributes.items()}
    return Node(case.op_type, inputs, outputs, attributes, case.opset, case.domain)


def run(case, feeds):
    node = node_of(case, {})
    inputs = [feeds.get(f"x{position}", array) for position, array in enumerate(case.inputs)]
    with np.errstate(all="ignore"):
        results = BUILT_IN[node].bind(node)(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    return {
        f"y{index}": result if isinstance(result, list) else np.asarray(result)
        for index, result in enumerate(results[: case.outputs])
    }


def runs(case, feeds):
    try:
        run(case, feeds)
    except (ValueError, TypeError):
        return False
    return True


def claims(case):
    """For each output axis that the rule names: the output, and the input axes that lead to it."""
    node = node_of(case, {})
    with np.errstate(all="ignore"):
        infer_node(node, BUILT_IN)
    site = site_of(node, BUILT_IN)
    walked = defaultdict(dict)
    for position in site.given:
        for axis in range(site.rank(position)):
            with suppress(*RULE_FAILURES):
                found = BUILT_IN[node].rows(site, position, axis)
                each = found if isinstance(found, tuple) else (found,) * case.outputs
                for index, target in enumerate(each[: case.outputs]):
                    if target is not None:
                        walked[index, target][position] = axis
    for (index, _), axes in walked.items():
        sizes = {position: site.shape(position)[axis] for position, axis in axes.items()}
        longest = max(sizes.values())
        if longest:
            yield index, {p: axis for p, axis in axes.items() if sizes[p] == longest}


def requests_for(case, axes):
    """The sample itself, its last row alone, and its elements in another order."""
    rng = np.random.default_rng(0)
    whole = {f"x{p}": case.inputs[p] for p in axes}
    last = {f"x{p}": case.inputs[p].take([-1], axis) for p, axis in axes.items()}
    shuffled = {name: rng.permutation(x.ravel()).reshape(x.shape) for name, x in whole.items()}
    return [whole, last, shuffled if runs(case, shuffled) else whole]


def audit(case):
    """The number of claims that the proof accepted, and that held."""
    checked = 0
    for index, axes in claims(case):
        node = node_of(case, axes)
        graph = Graph([node.inputs[p] for p in axes], [node.outputs[index]], [node])
        batching = prove_batching(graph, BUILT_IN)
        if batching.safe and None not in batching.input_axes.values():
            requests = requests_for(case, axes)
            try:
                assert_rows_kept_apart(
                    lambda feeds: run(case, feeds),
                    batching,
                    requests,
                    rounding=ROUNDING.get(case.inputs[0].dtype, 1e-5),
                    may_refuse=ValueError,
                )
            except Exception as error:
                shapes = [x if x is None else x.shape for x in case.inputs]
                error.add_note(f"{shapes}, {case.attributes}, {batching}")
                raise
            checked += 1
    return checked


def test_no_shape_rule_refuses_sizes_that_it_merely_cannot_compare(samples):
    """The proof drops a branch that a shape rule refuses, so a refusal must be certain."""
    for case in chain.from_iterable(samples.values()):
        node = node_of(case, {})
        operator = BUILT_IN.find(node.domain, node.op_type, node.version)
        if operator is None or operator.shape is None or not runs(case, {}):
            continue
        for position, value in enumerate(node.inputs):
            if value and value.dtype != np.int64:
                shape = tuple(dims.symbol() for _ in value.shape)
                node.inputs[position] = Value(type=TensorType(value.dtype, shape))
        try:
            operator.shape(site_of(node, BUILT_IN))
        except RULE_FAILURES as error:
            assert not isinstance(error, OperatorError), (case.op_type, error)


def test_the_audit_catches_a_wrong_rule(monkeypatch):
    case = Case("Softmax", [normal(3, 4)], {"axis": 0})
    monkeypatch.setitem(vars(BUILT_IN[node_of(case, {})]), "rows", broadcasting)
    with pytest.raises(AssertionError):
        audit(case)


@pytest.mark.parametrize("operator", RULED.values(), ids=RULED)
def test_axes_claimed_apart_are_apart(operator, samples):
    cases = [in_the_form_of(operator, case) for case in samples[operator.domain, operator.name]]
    assert sum(audit(case) for case in cases if runs(case, {})), "add a sample to rows_samples.py"
