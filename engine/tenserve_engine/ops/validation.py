"""Checks, at load, that every node is a valid use of an operator that may run."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tenserve_engine.errors import LoadError, UnsupportedOperators
from tenserve_engine.ir import Graph, Node
from tenserve_engine.messages import one_line
from tenserve_engine.ops.contracts import contract_of
from tenserve_engine.ops.custom import CustomOperator
from tenserve_engine.ops.registry import BUILT_IN, FUSED, MICROSOFT, ML, NEWEST, Operator, Registry

NEWEST_OPSETS = {"": NEWEST, ML: 5, MICROSOFT: 1}
"""The newest whose changes have been reviewed. A later one may give any operator a new meaning."""

_WITHOUT_SEARCH = (
    "export the model without its search loop, as `optimum-cli export onnx --task "
    "text-generation-with-past` does"
)
# How to export a model again without one of these operators, or without a whole domain.
_REMEDIES = {
    f"{MICROSOFT}.nchwc": (
        "ONNX Runtime laid this file out for one CPU; use the original model, or save it again "
        "with graph_optimization_level set to ORT_ENABLE_EXTENDED"
    ),
    **{
        f"{MICROSOFT}.{name}": _WITHOUT_SEARCH
        for name in (
            *("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"),
            *("DecoderMaskedMultiHeadAttention", "DecoderMaskedSelfAttention", "NGramRepeatBlock"),
        )
    },
    **{
        f"{MICROSOFT}.{name}": (
            "build the model again with `-e cpu`, and without the options use_paged_attention "
            "and linear_attn_op"
        )
        for name in ("GatedDeltaNet", "PagedAttention", "VarlenCausalConvWithState")
    },
}

# How checks and constructors fail on attributes that make no sense.
_REFUSALS = (ArithmeticError, LookupError, MemoryError, TypeError, ValueError)


def resolve_operators(
    graph: Graph,
    allowed: Collection[str] | None = None,
    custom: Mapping[str, Callable[..., Any]] | None = None,
) -> Registry:
    """The registry in which every node of the graph finds its operator.

    `allowed` and `custom` name operators as `Name` or `domain.Name`.
    """
    nodes = list(graph.all_nodes())
    kinds = {(node.domain, node.op_type, node.version): node for node in nodes}.values()
    registry = BUILT_IN.overridden_by(_custom_operators(kinds, custom)) if custom else BUILT_IN
    _refuse_unavailable(kinds, registry, allowed)
    for node in nodes:
        if problem := problem_with(node, registry[node]):
            raise LoadError(one_line(f"{node}: {problem}")) from problem
    return registry


def problem_with(node: Node, operator: Operator) -> Exception | None:
    """What makes the node an invalid use of the operator, if anything does."""
    try:
        _check(node, operator)
    except _REFUSALS as error:
        return error
    return None


def _check(node: Node, operator: Operator) -> None:
    if not node.outputs:
        raise ValueError("it has no outputs")
    if isinstance(operator, CustomOperator):
        operator.check_call(node)
        return
    contract_of(operator, node.version).check(node)
    if operator.check:
        operator.check(node)
    if isinstance(operator.function, type) and not node.subgraphs:
        operator.bind(node)


def _custom_operators(
    nodes: Iterable[Node], functions: Mapping[str, Callable[..., Any]]
) -> list[Operator]:
    for name, function in functions.items():
        if not isinstance(name, str) or not callable(function):
            raise TypeError(f"custom_ops must map names to functions, not {name!r} to {function!r}")
    operators: list[Operator] = []
    for node in nodes:
        names = [_full_name(node)]
        # A bare name does not displace a built-in operator of some other domain.
        if not node.domain or not BUILT_IN.find(node.domain, node.op_type, node.version):
            names.append(node.op_type)
        chosen = next((name for name in names if name in functions), None)
        if chosen is not None:
            operators.append(CustomOperator.of(node.domain, node.op_type, functions[chosen]))
    return operators


def _refuse_unavailable(
    nodes: Iterable[Node], registry: Registry, allowed: Collection[str] | None
) -> None:
    unsupported: dict[str, str] = {}
    disabled: set[str] = set()
    remedies: set[str] = set()
    for node in nodes:
        operator = registry.find(node.domain, node.op_type, node.version)
        label = _full_name(node) if node.domain else node.op_type
        newest = NEWEST_OPSETS.get(node.domain, node.version)
        if node.version > newest and not isinstance(operator, CustomOperator):
            raise LoadError(
                f"the model uses opset {node.version} of {node.domain or 'ai.onnx'}, and the "
                f"newest that is supported is {newest}; export it with an older opset"
            )
        if operator is None or node.domain == FUSED:
            in_another_opset = node.domain != FUSED and any(
                registry.find(node.domain, node.op_type, version + 1)
                for version in range(NEWEST_OPSETS.get(node.domain, 0))
            )
            unsupported[label] = f"{label} in opset {node.version}" if in_another_opset else label
            remedies.update(_REMEDIES[key] for key in (label, node.domain) if key in _REMEDIES)
        elif allowed is not None and not (node.op_type in allowed or _full_name(node) in allowed):
            disabled.add(label)
    problems = {
        "unsupported operators": unsupported.values(),
        "operators that are not enabled by allowed_ops": disabled,
    }
    message = "; ".join(
        f"{problem}: {', '.join(sorted(labels))}" for problem, labels in problems.items() if labels
    )
    if message:
        message = "; ".join([message, *sorted(remedies)])
        raise UnsupportedOperators(one_line(message), sorted({*unsupported, *disabled}))


def _full_name(node: Node) -> str:
    return f"{node.domain or 'ai.onnx'}.{node.op_type}"
