"""From the bytes of an ONNX file to a `Source`."""

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.assembly import assemble
from tenserve_engine.formats.onnx import wire
from tenserve_engine.formats.onnx.constants import lift_constants
from tenserve_engine.formats.onnx.external import ExternalData
from tenserve_engine.formats.onnx.functions import inline_functions
from tenserve_engine.formats.onnx.graphs import GraphDecoder, opsets_of
from tenserve_engine.formats.onnx.opsets import choose_undeclared_opsets
from tenserve_engine.formats.onnx.tensors import TensorDecoder
from tenserve_engine.formats.onnx.text import properties, text
from tenserve_engine.formats.onnx.types import TypeDecoder
from tenserve_engine.ir import Source
from tenserve_engine.storage.mapping import Contents

_FIRST_IR_WITH_OPSETS = 3
_FIRST_IR_WITH_DEFAULTS = 4


def read_onnx(contents: Contents, external: ExternalData) -> Source:
    model, payloads = wire.parse(contents.buffer)
    if not model.HasField("graph"):
        raise LoadError("the file has no graph: it is truncated, or is not an ONNX model")
    opsets = opsets_of(model.opset_import)
    if not opsets and not 0 < model.ir_version < _FIRST_IR_WITH_OPSETS:
        raise LoadError("the file declares no opset; it may be truncated")
    decoder = GraphDecoder(TensorDecoder(payloads, external), TypeDecoder(), opsets or {"": 1})
    draft = inline_functions(decoder.graph(model.graph), model.functions, decoder)
    if not draft.outputs:
        raise LoadError("the graph has no outputs")
    lift_constants(draft, set())
    graph = assemble(draft)
    choose_undeclared_opsets(graph)
    # Older files must list every weight as an input, so there it does not mean a default.
    listed = {text(value.name) for value in model.graph.input}
    has_defaults = model.ir_version >= _FIRST_IR_WITH_DEFAULTS
    defaults = [value for value in graph.constants if has_defaults and value.name in listed]
    return Source(
        graph=graph,
        defaults={value: draft.types.get(value.name) for value in defaults},
        format="onnx",
        sha256=contents.sha256,
        opsets=decoder.opsets,
        producer=f"{text(model.producer_name)} {text(model.producer_version)}".strip(),
        description=text(model.doc_string or model.graph.doc_string),
        properties=properties(model.metadata_props),
    )
