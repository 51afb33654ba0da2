"""Refuses element types that the standard forbids and that numpy would quietly convert."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from onnx.defs import OpSchema

from tenserve_engine.analysis.shapes import infer_shapes
from tenserve_engine.errors import LoadError
from tenserve_engine.ir import DType, Graph, Node, TensorType, dtypes
from tenserve_engine.messages import one_line
from tenserve_engine.ops import Registry
from tenserve_engine.ops.schemas import schema_of
from tenserve_engine.ops.validation import NEWEST_OPSETS


@dataclass(frozen=True, slots=True)
class _Constraint:
    """What the standard allows for one input of an operator."""

    variable: str | None
    """Inputs with the same variable must have the same element type."""
    kinds: frozenset[str]


def check_types(graph: Graph, operators: Registry) -> None:
    """Raises LoadError, naming the first node whose inputs are known to be of the wrong type."""
    graph = graph.copy()
    for value in graph.inputs:
        if isinstance(value.type, TensorType):
            value.type = TensorType(value.dtype)
    infer_shapes(graph, _without_shape_rules(graph, operators))
    for node in graph.all_nodes():
        problem = None if operators.is_custom(node) else _problem(node)
        if problem:
            raise LoadError(one_line(f"{node}: {problem}; the model needs a Cast there"))
    graph.unlink()


def _without_shape_rules(graph: Graph, operators: Registry) -> Registry:
    """The graph's operators without shape rules, which are slow and decide no element type."""
    registry = Registry()
    for operator in {operators[node] for node in graph.all_nodes()}:
        registry.add(replace(operator, shape=None, values=None))
    return registry


def _problem(node: Node) -> str | None:
    constraints = _constraints(node.domain, node.op_type, node.version)
    first_of: dict[str, tuple[str, DType]] = {}
    for position, value in enumerate(node.inputs if constraints else ()):
        if value is None or value.dtype is None:
            continue
        dtype, constraint = value.dtype, constraints[min(position, len(constraints) - 1)]
        if constraint.kinds and _kind(dtype) not in constraint.kinds:
            wanted = " or ".join(sorted(constraint.kinds))
            return f"its input {value.name!r} is {dtypes.name_of(dtype)}, but must be {wanted}"
        if constraint.variable is not None:
            name, first = first_of.setdefault(constraint.variable, (value.name, dtype))
            if first != dtype and {first, dtype} != {dtypes.INT32, dtypes.INT64}:
                return (
                    f"its inputs {name!r} and {value.name!r} must have one type, "
                    f"but are {dtypes.name_of(first)} and {dtypes.name_of(dtype)}"
                )
    return None


@lru_cache(maxsize=4096)
def _constraints(domain: str, name: str, version: int) -> tuple[_Constraint, ...]:
    schema = schema_of(domain, name, version)
    if schema is None:
        return ()
    variables = {constraint.type_param_str for constraint in schema.type_constraints}
    # Files often use a type that only a later opset allowed, and mean the same by it.
    newest = schema_of(domain, name, NEWEST_OPSETS.get(domain, version)) or schema
    later_types = {formal.name: formal.types for formal in newest.inputs}

    def constraint(formal: OpSchema.FormalParameter) -> _Constraint:
        shared = formal.type_str in variables and formal.is_homogeneous
        kinds = _kinds([*formal.types, *later_types.get(formal.name, ())])
        return _Constraint(formal.type_str if shared else None, kinds)

    return tuple(map(constraint, schema.inputs))


def _kinds(spellings: Iterable[str]) -> frozenset[str]:
    names = (spelling.removeprefix("tensor(").removesuffix(")") for spelling in spellings)
    return frozenset(_kind(d) for d in map(dtypes.from_standard_name, names) if d is not None)


@cache
def _kind(dtype: DType) -> str:
    if dtypes.is_float(dtype):
        return "floating-point"
    return "integer" if dtypes.is_integer(dtype) else dtypes.name_of(dtype).rstrip("0123456789")
