"""The typed graph that every model format is translated into."""

from tenserve_engine.ir.dims import Dim, Expr, Shape
from tenserve_engine.ir.graph import Graph, Node, Value
from tenserve_engine.ir.source import Source
from tenserve_engine.ir.types import (
    MAX_RANK,
    Array,
    DType,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    ValueType,
)

__all__ = [
    "MAX_RANK",
    "Array",
    "DType",
    "Dim",
    "Expr",
    "Graph",
    "MapType",
    "Node",
    "OptionalType",
    "SequenceType",
    "Shape",
    "Source",
    "TensorType",
    "Value",
    "ValueType",
]
