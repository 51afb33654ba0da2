"""What a file says about itself, and what it holds."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tenserve_engine.ir import Source


@dataclass(frozen=True, kw_only=True, slots=True)
class Metadata:
    """Facts about a model's file. Counts include subgraphs."""

    format: str
    """`onnx` or `rten`."""
    opsets: Mapping[str, int]
    """Versions by domain. The default domain is `ai.onnx`."""
    producer: str
    description: str
    properties: Mapping[str, str]
    """The file's own keys and values."""
    parameter_count: int
    """The elements in all constants."""
    parameter_bytes: int
    operator_counts: Mapping[str, int]
    """Most frequent first. A name outside the default domain starts with its domain."""

    @classmethod
    def of(cls, source: Source) -> "Metadata":
        nodes = list(source.graph.all_nodes())
        graphs = [source.graph, *(graph for node in nodes for graph in node.subgraphs.values())]
        constants = {value for graph in graphs for value in graph.constants}
        weights = [value.constant for value in constants if value.constant is not None]
        operators = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes)
        return cls(
            format=source.format,
            opsets={domain or "ai.onnx": version for domain, version in source.opsets.items()},
            producer=source.producer,
            description=source.description,
            properties=dict(source.properties),
            parameter_count=sum(weight.size for weight in weights),
            parameter_bytes=sum(weight.nbytes for weight in weights),
            operator_counts=dict(operators.most_common()),
        )

    def to_json(self) -> dict[str, Any]:
        """The fields, in JSON's types."""
        return asdict(self)
