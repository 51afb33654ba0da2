"""A node's attributes as the format stores them. None is lost without a refusal."""

import struct
from functools import cache
from typing import Any

from onnx import helper

from tenserve_engine.formats.rten import schema
from tenserve_engine.formats.rten.flatbuffer.layout import Enum, Field, Member, Record, Vector
from tenserve_engine.formats.rten.writing.builder import Refusal
from tenserve_engine.formats.rten.writing.narrowing import clamped, stored_dtype
from tenserve_engine.ir import Node, dtypes
from tenserve_engine.ops.schemas import schema_of

# With the types, modes and outputs that the format has, these change no answer.
_WITHOUT_EFFECT = frozenset(
    {
        *("consumed_inputs", "is_test"),  # Before opset 7.
        *("dtype", "output_dtype", "round_mode", "saturate"),
        *("cubic_coeff_a", "exclude_outside", "extrapolation_value"),
        *("kernel_shape", "momentum", "qk_matmul_output_mode", "storage_order"),
    }
)


@cache
def defaults_of(op_type: str, version: int) -> dict[str, Any]:
    definition = schema_of("", op_type, version)
    declared = definition.attributes.items() if definition else ()
    defaults = {
        name: helper.get_attribute_value(attribute.default_value)
        for name, attribute in declared
        if attribute.default_value.type
    }
    return {name: x.decode() if isinstance(x, bytes) else x for name, x in defaults.items()}


def stored_attributes(node: Node) -> Member | None:
    """With every default filled in, since an omitted field does not mean ONNX's default."""
    defaults = defaults_of(node.op_type, schema.OPSET) | defaults_of(node.op_type, node.version)
    remaining = defaults | node.attributes
    if node.op_type == "CumSum" and remaining == defaults:
        return None  # Its table is newer than most releases of RTen.
    if node.op_type == "Shape":
        remaining = dict(node.attributes)  # Its omitted fields do mean the defaults.
    table = schema.ATTRIBUTE_TABLES.get(node.op_type)
    record: Record = {}
    for field in table.fields if table else ():
        if field.name in remaining:
            record[field.name] = _stored(field, remaining.pop(field.name))
    for name, item in remaining.items():
        if name not in _WITHOUT_EFFECT and item != defaults.get(name):
            raise Refusal(f"the format has no place for {name}={item!r}")
    return Member(table, record) if table else None


def _stored(field: Field, item: Any) -> Any:
    try:
        match field.kind:
            case schema.TYPE_CODE:
                return dtypes.to_code(stored_dtype(dtypes.from_code(item))) if item else None
            case Enum(items):
                items.index(item)
            case struct.Struct() as number:
                number.pack(item)
            case Vector(struct.Struct() as number):
                struct.pack(f"<{len(item)}{number.format[1]}", *item)
            case _ if field.name == "value":
                floating = dtypes.is_float(item.dtype)
                fill = clamped(item).astype(stored_dtype(item.dtype)).item()
                return Member(
                    schema.FLOAT_SCALAR if floating else schema.INT_SCALAR, {"value": fill}
                )
    except (ValueError, struct.error):
        raise Refusal(f"the format cannot store {field.name}={item!r}") from None
    return item
