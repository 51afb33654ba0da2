"""The operators whose form in the file is not their form in the standard."""

from collections.abc import Callable, Container

import numpy as np

from tenserve_engine.formats.assembly import Key, NodeDraft
from tenserve_engine.formats.rten import schema
from tenserve_engine.ir import Array

_NEUTRAL = {"pads": 0, "output_padding": 0, "strides": 1, "dilations": 1}


def standardize(
    node: NodeDraft, constant: Callable[[str, Array], Key], empty: Container[Key | None]
) -> None:
    """Rewrite the node in place. `constant` adds one to the graph; `empty` has no elements."""
    attributes = node.attributes
    data, second, *rest = (*node.inputs, None, None)
    match node.op_type:
        case "AveragePool" | "Conv" | "ConvInteger" | "ConvTranspose" | "MaxPool":
            _drop_neutral_window(node)
        case "ConstantOfShape":
            table, scalar = attributes["value"]
            dtype = np.int32 if table is schema.INT_SCALAR else np.float32
            attributes["value"] = np.broadcast_to(dtype(scalar["value"]), (1,))
        case "Resize":
            targets = (None if key in empty else key for key in rest)
            node.inputs = [data, None, *targets]
        case "Scatter":
            node.op_type = "ScatterElements"
        case "Split" if second is not None:
            attributes.pop("num_outputs", None)
        case "Split":
            attributes.setdefault("num_outputs", len(node.outputs))
        case "Upsample":
            node.op_type, node.inputs = "Resize", [data, None, second, *rest]
            attributes.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        case reduction if reduction in schema.REDUCTIONS:
            axes = attributes.pop("axes", None)
            if axes and second is None:
                name = f"{node.name or next(iter(node.outputs), '')}:rten-axes"
                node.inputs = [data, constant(name, np.array(axes, np.int64)), *rest]


def _drop_neutral_window(node: NodeDraft) -> None:
    """rten-convert fills in the defaults for two dimensions even where there is only one."""
    attributes = node.attributes
    if attributes["auto_pad"] == "NOTSET":
        del attributes["auto_pad"]
    else:
        attributes.pop("pads", None)
    for name, neutral in _NEUTRAL.items():
        if all(item == neutral for item in attributes.get(name, ())):
            attributes.pop(name, None)
