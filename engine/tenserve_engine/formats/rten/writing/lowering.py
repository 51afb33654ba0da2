"""Rewrites a graph until each of its nodes is one that the format can store as it is."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from tenserve_engine.analysis.shapes import free_input_dimensions, infer_shapes
from tenserve_engine.errors import EngineError, LoadError, OperatorError
from tenserve_engine.formats.rten import schema
from tenserve_engine.formats.rten.writing import upgrades, windows  # noqa: F401  They register.
from tenserve_engine.formats.rten.writing.attributes import stored_attributes
from tenserve_engine.formats.rten.writing.builder import REWRITES, Builder, Refusal, Rewrite
from tenserve_engine.formats.rten.writing.decompositions import expand_standard_body
from tenserve_engine.formats.rten.writing.narrowing import overflows, require_storable
from tenserve_engine.ir import Graph, Node, Value
from tenserve_engine.messages import one_line
from tenserve_engine.ops import Registry

# Where the format has fewer than the standard.
_MAX_INPUTS = {"Attention": 6, "LSTM": 7, "Pad": 3}
_MAX_OUTPUTS = {"Attention": 3, "BatchNormalization": 1, "LayerNormalization": 1, "MaxPool": 1}


def lowered(source: Graph, operators: Registry) -> Graph:
    """A copy in the format's terms, or an error that names every node that stands in the way."""
    graph = source.copy()
    free_input_dimensions(graph)
    infer_shapes(graph, operators)
    obstacles = [*_lower_graph(graph, operators), *overflows(graph)]
    if obstacles:
        lines = (f"\n  {one_line(obstacle)}" for obstacle in dict.fromkeys(obstacles))
        raise EngineError(f"the .rten format cannot express this model:{''.join(lines)}")
    return graph


def _unstorable(role: str, values: Sequence[Value]) -> Iterator[str]:
    for value in values:
        try:
            require_storable(value)
        except Refusal as refusal:
            yield f"{role} {value.name!r}: {refusal}"


def _lower_graph(graph: Graph, operators: Registry) -> Iterator[str]:
    yield from _unstorable("input", graph.inputs)
    yield from _unstorable("output", [value for value in graph.outputs if not value.producer])
    needed = graph.nodes_needed_for(graph.outputs)
    used = {*graph.outputs, *(value for node in needed for value in node.operands)}
    graph.nodes = []
    for node in needed:
        for subgraph in node.subgraphs.values():
            yield from _lower_graph(subgraph, operators)
        # How many outputs BatchNormalization has decides whether it trains.
        if node.op_type in _MAX_OUTPUTS and node.op_type != "BatchNormalization":
            while len(node.outputs) > _MAX_OUTPUTS[node.op_type] and node.outputs[-1] not in used:
                node.outputs.pop()
        try:
            if operators.is_custom(node):
                raise Refusal("it is a custom operator")
            graph.nodes += _lower(node)
        except (Refusal, OperatorError) as refusal:
            graph.nodes.append(node)  # So that what leads to it is checked for overflows too.
            yield f"{node}: {refusal}"
    graph.nodes = graph.nodes_needed_for(graph.outputs)


def _lower(node: Node) -> list[Node]:
    for value in (*node.operands, *node.outputs):
        require_storable(value)
    inputs, attributes = list(node.inputs), dict(node.attributes)
    try:
        return _rewritten(node, REWRITES.get((node.domain, node.op_type), lambda *_: None))
    except Refusal:
        node.inputs, node.attributes = inputs, attributes
        with suppress(Refusal, LoadError):
            return _rewritten(node, expand_standard_body)
        raise


def _rewritten(node: Node, rewrite: Rewrite) -> list[Node]:
    build = Builder(node)
    results = rewrite(build, node)
    if results is None:
        _require_expressible(node)
    else:
        build.replace_with([results] if isinstance(results, Value) else results)
    added = [final for new in build.nodes for final in _lower(new)]
    return [*added, node] if results is None else added


def _require_expressible(node: Node) -> None:
    if node.domain or node.op_type not in schema.OPERATORS:
        raise Refusal("the format has no such operator")
    while node.inputs and node.inputs[-1] is None:
        node.inputs.pop()
    for role, values, limits in (
        ("inputs", node.inputs, _MAX_INPUTS),
        ("outputs", node.outputs, _MAX_OUTPUTS),
    ):
        if len(values) > limits.get(node.op_type, len(values)):
            raise Refusal(
                f"it has {len(values)} {role}, and the format only {limits[node.op_type]}"
            )
    stored_attributes(node)
