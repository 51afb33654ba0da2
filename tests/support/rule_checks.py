"""Holds operators' shape, type, values and rows rules against what their functions really do."""

from collections import defaultdict

import numpy as np

from tenserve_engine.analysis.shapes import (
    RULE_FAILURES,
    free_input_dimensions,
    infer_shapes,
    site_of,
)
from tenserve_engine.formats import read_model
from tenserve_engine.ir import Expr, OptionalType, SequenceType, TensorType, Value, dims
from tenserve_engine.ops import BUILT_IN
from tenserve_engine.ops.batch_rules import in_element_order
from tests.support.arrays import strided, unaligned
from tests.support.oracle import assert_agrees_with_onnxruntime, assert_same


def assert_case_holds(case):
    """A one-node case agrees with ONNX Runtime and with its rules, however its inputs lie."""
    inputs = list(case.feeds.values())
    is_half = any(x.dtype == np.float16 for x in inputs)
    tolerance = {"rtol": 1e-3} if is_half else {}
    assert_agrees_with_onnxruntime(case.model, case.feeds, **tolerance)
    assert_rules_hold(case.model, inputs)
    graph = read_model(case.model, None).graph
    expected = _Body(graph, [])(*inputs)
    for arrange in (strided, unaligned):
        moved = [x if x.dtype == object else arrange(x) for x in inputs]
        assert_same(_Body(graph, [])(*moved), expected, label=arrange.__name__, **tolerance)


def assert_rules_hold(model, inputs):
    """With the inputs' sizes known, with all of them symbolic, and with the inputs constant."""
    graph = read_model(model, None).graph
    free_input_dimensions(graph)
    tensors = [(v, x) for v, x in zip(graph.inputs, inputs, strict=True) if type(x) is np.ndarray]
    for value, array in tensors:
        value.type = TensorType(array.dtype, array.shape)
    infer_shapes(graph, BUILT_IN)
    frame = trace(graph, inputs)
    assert_predicted(graph, frame, {}, "known sizes")

    sizes = {}
    for value, array in tensors:
        value.type = TensorType(array.dtype, tuple(dims.symbol("n") for _ in array.shape))
        sizes.update(zip(map(dims.as_symbol, value.shape), array.shape, strict=True))
    infer_shapes(graph, BUILT_IN)
    assert_predicted(graph, frame, sizes, "symbolic sizes")

    for value, array in tensors:
        constant = Value.of(array)
        value.type, value.constant = constant.type, constant.constant
    infer_shapes(graph, BUILT_IN)
    assert_predicted(graph, frame, {}, "constant inputs")
    if len(graph.nodes) == 1:
        _assert_rows_kept_apart(graph.nodes[0], frame)


class _Body:
    def __init__(self, graph, captured):
        self.input_types = [value.type for value in graph.inputs]
        self.output_types = [value.type for value in graph.outputs]
        self._graph, self._captured = graph, captured

    def __call__(self, *inputs):
        frame = trace(self._graph, [*inputs, *self._captured])
        return [frame.get(value, value.constant) for value in self._graph.outputs]


def _run_node(node, frame):
    captured = [frame.get(value, value.constant) for value in node.captures]
    bodies = {name: _Body(graph, captured) for name, graph in node.subgraphs.items()}
    operands = [value and frame.get(value, value.constant) for value in node.inputs]
    with np.errstate(all="ignore"):
        results = BUILT_IN[node].bind(node, bodies)(*operands)
    results = results if isinstance(results, tuple) else (results,)
    results = results[: len(node.outputs)]
    if BUILT_IN[node].view:
        # The planner runs such a node while queued kernels are still to write its input.
        views = [not x.size or np.shares_memory(x, operands[0]) for x in results]
        assert all(views), f"{node} is declared a view, but made a copy"
    return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]


def trace(graph, inputs):
    """Every value, from the functions alone: the real runtime leans on the rules under test."""
    frame = dict(zip(graph.inputs + graph.captures, inputs, strict=True))
    for node in graph.nodes:
        frame.update(zip(node.outputs, _run_node(node, frame), strict=True))
    return frame


def assert_predicted(graph, frame, sizes, stage):
    for node in graph.nodes:
        for value in (output for output in node.outputs if output.name):
            label, actual = f"{stage}: {node}", frame[value]
            _assert_type(value.type, actual, sizes, label)
            if value.elements is None:
                continue
            if value.elements.dtype != object:
                assert_same(value.elements, actual, label=label)
                continue
            for predicted, element in zip(value.elements.flat, actual.flat, strict=True):
                _assert_size(predicted, element, sizes, label)


def _assert_type(predicted, actual, sizes, label):
    match predicted:
        case TensorType(dtype, shape):
            assert isinstance(actual, np.ndarray), label
            assert dtype is None or dtype == actual.dtype, label
            if shape is not None:
                assert len(shape) == actual.ndim, (label, shape, actual.shape)
                for size, actual_size in zip(shape, actual.shape, strict=True):
                    _assert_size(size, actual_size, sizes, (label, shape, actual.shape))
        case SequenceType(element):
            assert isinstance(actual, list), label
            for item in actual:
                _assert_type(element, item, sizes, label)
        case OptionalType(element) if actual is not None:
            _assert_type(element, actual, sizes, label)


def _assert_size(predicted, actual, sizes, label):
    if not isinstance(predicted, Expr) or dims.is_determined(predicted):
        assert dims.evaluate(predicted, sizes) == actual, label


def _walks(node):
    """The input axes that the rows rule says are walked together, by the output axes they reach."""
    rule, site = BUILT_IN[node].rows, site_of(node, BUILT_IN)
    walks = defaultdict(dict)
    for position in site.given if rule not in (None, in_element_order) else ():
        for axis in range(node.inputs[position].rank or 0):
            try:
                reached = rule(site, position, axis)
            except RULE_FAILURES:
                continue
            if reached is not None:
                several = reached if isinstance(reached, tuple) else (reached,) * len(node.outputs)
                walks[several[: len(node.outputs)]][node.inputs[position]] = axis
    return walks


def _assert_rows_kept_apart(node, frame):
    """With its last slice in every place on a kept axis, a node must give that slice's result."""

    def last_everywhere(x, axis):
        return x.take([-1] * x.shape[axis], axis) if x.size else x

    for reached, walked in _walks(node).items():
        changed = {v: last_everywhere(frame.get(v, v.constant), a) for v, a in walked.items()}
        results = _run_node(node, frame | changed)
        for value, axis, result in zip(node.outputs, reached, results, strict=True):
            if value.name and axis is not None and isinstance(result, np.ndarray):
                expected = last_everywhere(frame[value], axis)
                tolerance = 1e-4 if result.itemsize >= 4 else 1e-2
                label = f"{node} mixes the rows of output axis {axis}"
                assert_same(result, expected, rtol=tolerance, atol=tolerance, label=label)
