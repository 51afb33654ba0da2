"""Runs float16 arithmetic in float32, which CPUs have, rounding only where a value leaves it."""

from tenserve_engine.ir import Value
from tenserve_engine.ir.dtypes import FLOAT16, FLOAT32, to_code
from tenserve_engine.ops.fused.formula import STANDARD_OPERATIONS
from tenserve_engine.ops.registry import FUSED, MICROSOFT
from tenserve_engine.passes.patterns import kind_of, ops
from tenserve_engine.passes.queries import input_of
from tenserve_engine.passes.rewriter import Editor, Replacement, Rule, rule

_ARITHMETIC = {
    *(("", name) for name in STANDARD_OPERATIONS | {"Clip", "Pow", "Softmax", "MatMul", "Gemm"}),
    *(("", name) for name in ("Conv", "ConvTranspose", "AveragePool", "GlobalAveragePool")),
    *(("", f"{kind}Normalization") for kind in ("Batch", "Instance", "Layer", "RMS")),
    *(("", name) for name in ("SimplifiedLayerNormalization", "ReduceMean", "ReduceSum")),
    ("", "Attention"),
    *((MICROSOFT, f"{kind}Gelu") for kind in ("", "Bias", "Fast", "Quick")),
    *((MICROSOFT, f"Skip{kind}LayerNormalization") for kind in ("", "Simplified")),
    *((MICROSOFT, name) for name in ("MatMulNBits", "FusedMatMul", "FusedConv", "FusedGemm")),
    *((MICROSOFT, name) for name in ("MatMulBnb4", "Attention", "MultiHeadAttention")),
}
# These only move elements, so they follow their input: an embedding table stays narrow.
_MOVEMENT = {
    *(("", name) for name in ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand")),
    *(("", name) for name in ("Concat", "Split", "Slice", "Gather", "Pad", "Where", "MaxPool")),
}


def _wide_source(value: Value) -> Value | None:
    is_rounded = value.producer and kind_of(value.producer) == (FUSED, "Narrow")
    return input_of(value, 0) if is_rounded else None


def _widened(edit: Editor, value: Value | None) -> Value | None:
    if value is None or value.dtype != FLOAT16:
        return value
    return _wide_source(value) or edit.add("Cast", value, to=to_code(FLOAT32))


def _compute_wide(edit: Editor) -> Replacement:
    node = edit.root
    if node.outputs[0].dtype != FLOAT16 or any(value.dtype is None for value in node.operands):
        return None
    if kind_of(node) in _MOVEMENT and not any(map(_wide_source, node.operands)):
        return None
    inputs = [_widened(edit, value) for value in node.inputs]
    results = edit.add_node(
        node.op_type, node.domain, node.version, inputs, node.attributes, len(node.outputs)
    )
    pairs = zip(node.outputs, results, strict=True)
    return [edit.fuse("Narrow", new) if old.dtype == FLOAT16 else new for old, new in pairs]


@rule(lambda x: ops.Cast(x))
def skip_rounding(edit: Editor, x: Value) -> Replacement:
    return _wide_source(x) if edit.result.dtype == FLOAT32 else None


@rule(lambda x: ops.IsNaN(x))
def find_nan_before_rounding(edit: Editor, x: Value) -> Replacement:
    wide = _wide_source(x)
    return wide and edit.add("IsNaN", wide)


RULES = [
    Rule(frozenset(_ARITHMETIC | _MOVEMENT), _compute_wide),
    skip_rounding,
    find_nan_before_rounding,
]
