"""Runs a graph."""

from typing import Any

import numpy as np

from tenserve_engine.errors import InputError
from tenserve_engine.ir import Graph
from tenserve_engine.ops import Registry


class _Body:
    def __init__(self, graph: Graph, operators: Registry, captured: list[Any]) -> None:
        self.output_types = [value.type for value in graph.outputs]
        self._parts = graph, operators, captured

    def __call__(self, *inputs: Any) -> list[Any]:
        graph, operators, captured = self._parts
        return execute(graph, operators, [*inputs, *captured])


def execute(graph: Graph, operators: Registry, inputs: list[Any]) -> list[Any]:
    frame = dict(zip(graph.inputs + graph.captures, inputs, strict=True))
    for node in graph.nodes:
        captured = [frame.get(value, value.constant) for value in node.captures]
        bodies = {name: _Body(g, operators, captured) for name, g in node.subgraphs.items()}
        operands = [value and frame.get(value, value.constant) for value in node.inputs]
        try:
            results = operators[node].bind(node, bodies)(*operands)
        except (ValueError, IndexError) as error:
            raise InputError(f"{node}: {error}") from error
        results = results if isinstance(results, tuple) else (results,)
        for value, result in zip(node.outputs, results, strict=False):
            frame[value] = np.asarray(result) if isinstance(result, np.generic) else result
    return [frame.get(value, value.constant) for value in graph.outputs]
