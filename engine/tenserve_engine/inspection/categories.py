"""The texts that a model's encoders know for a text input."""

from tenserve_engine.ir import TensorType, Value, dtypes
from tenserve_engine.signature.catalog import Catalog

_ATTRIBUTES = ("cats_strings", "keys_strings")


def categories(catalog: Catalog, source: Value) -> frozenset[str]:
    """Follows `source` for as long as it stays text. Inputs that are joined share theirs."""
    found: set[str] = set()
    seen, pending = {source}, [source]
    while pending:
        for node in catalog.consumers(pending.pop()):
            for name in _ATTRIBUTES:
                found.update(node.attributes.get(name, ()))
            for value in set(filter(None, node.outputs)) - seen:
                value_type = catalog.type_of(value)
                if isinstance(value_type, TensorType) and value_type.dtype == dtypes.STRING:
                    seen.add(value)
                    pending.append(value)
    return frozenset(found)
