"""Opsets for the nodes of a standard domain that the file uses but does not import."""

from tenserve_engine.errors import LoadError
from tenserve_engine.ir import Graph, Node
from tenserve_engine.ops import BUILT_IN
from tenserve_engine.ops.validation import NEWEST_OPSETS, problem_with

UNDECLARED = 2**31
"""The version of such a node until one is chosen. No file can declare it."""


def choose_undeclared_opsets(graph: Graph) -> None:
    """Give each such node the newest opset in which it is valid."""
    for node in graph.all_nodes():
        if node.version == UNDECLARED:
            _choose(node)


def _choose(node: Node) -> None:
    problems = []
    for version in range(NEWEST_OPSETS[node.domain], 0, -1):
        node.version = version
        if operator := BUILT_IN.find(node.domain, node.op_type, version):
            problem = problem_with(node, operator)
            if problem is None:
                return
            problems.append(problem)
    if problems:
        raise LoadError(
            f"{node} needs an opset of {node.domain or 'ai.onnx'!r}, which the file does not "
            f"declare, and it fits none: {problems[0]}"
        )
