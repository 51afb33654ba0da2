"""The format's tables. Attributes go by their ONNX names and values, so this maps both ways."""

from struct import Struct
from typing import Any

from onnx import TensorProto

from tenserve_engine.formats.rten.flatbuffer.layout import (
    BOOL,
    F32,
    I32,
    U16,
    U32,
    U64,
    Data,
    Enum,
    Field,
    Table,
    Text,
    Union,
    Vector,
)
from tenserve_engine.ir.dtypes import FLOAT32, INT8, INT32, UINT8

MAGIC = b"RTEN"
HEADER = Struct("<4sIQQQ")
"""Version 2 only: the magic, the version, the model's offset and length, the tensors' offset."""
SCHEMA_VERSION = 1
OPSET = 23
"""The format stores no opset. Its operators mean what they do in this one."""
OTHER_OPSETS = {"AveragePool": 18, "Gemm": 29}
"""The exceptions: an overhang counts as padding, and a Gemm of a vector gives a vector."""

ELEMENT_TYPES = (INT32, FLOAT32, INT8, UINT8)

# An operator's code is its position. Each line of five starts at the code in its margin.
_OPERATOR_LINES = """
      0 Add ArgMin ArgMax AveragePool BatchNormalization
      5 Cast Clip Concat ConstantOfShape Conv
     10 ConvTranspose Cos CumSum Div Equal
     15 Erf Expand Flatten Gather Gemm
     20 GlobalAveragePool Greater GRU Identity LeakyRelu
     25 Less LessOrEqual Log LogSoftmax LSTM
     30 MatMul MaxPool Mod Mul Pad
     35 Pow Range ReduceMean ReduceL2 Relu
     40 Reshape Resize Shape Sigmoid Sin
     45 Slice Split Sqrt Squeeze Softmax
     50 Sub Tanh Transpose Unsqueeze Where
     55 ReduceProd ReduceSum ReduceMin ReduceMax NonZero
     60 ScatterElements Tile Not Abs Max
     65 Mean Min Sum OneHot Round
     70 Floor Ceil Reciprocal TopK Neg
     75 Exp GreaterOrEqual Size Tan Acos
     80 Asin Atan InstanceNormalization HardSigmoid HardSwish
     85 And Or Xor Trilu ScatterND
     90 NonMaxSuppression Sign GatherElements LayerNormalization ReduceSumSquare
     95 RandomUniform Elu RandomUniformLike RandomNormal RandomNormalLike
    100 Softplus GatherND Gelu Einsum If
    105 DequantizeLinear QuantizeLinear DynamicQuantizeLinear MatMulInteger DepthToSpace
    110 ConvInteger CastLike Dropout EyeLike IsNaN
    115 IsInf Loop SequenceEmpty SequenceAt SequenceInsert
    120 ConcatFromSequence SplitToSequence SequenceLength SequenceConstruct SequenceErase
    125 GridSample PRelu STFT GlobalMaxPool ReduceL1
    130 Acosh Asinh Atanh Cosh Sinh
    135 Multinomial ReverseSequence DFT Scatter Upsample
    140 RotaryEmbedding Attention LpNormalization ReduceLogSum ReduceLogSumExp
"""
OPERATORS = tuple(word for word in _OPERATOR_LINES.split() if not word.isdigit())
REDUCTIONS = tuple(name for name in OPERATORS if name.startswith("Reduce"))

GRAPH = Table("Graph")  # Its fields come last, since operators hold graphs too.


def _choice(name: str, *items: Any) -> Field:
    return Field(name, Enum(items), items[0])


def _flag(name: str, omitted: bool = False) -> Field:
    return Field(name, BOOL, omitted)


def _float(name: str) -> Field:
    return Field(name, F32, 0.0)


def _sizes(name: str, *, required: bool = False) -> Field:
    return Field(name, Vector(U32), required=required)


TYPE_CODE = Enum((TensorProto.INT32, TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8))
INT_SCALAR = Table("IntScalar", Field("value", I32, 0))
FLOAT_SCALAR = Table("FloatScalar", _float("value"))

_AXIS = Field("axis", I32, 0)
_PADDING = Enum(("SAME_UPPER", "NOTSET"))
_AUTO_PAD = Field("auto_pad", _PADDING, "SAME_UPPER")
_PADS, _STRIDES, _DILATIONS = _sizes("pads"), _sizes("strides"), _sizes("dilations")
_WINDOW = (_sizes("kernel_shape", required=True), _AUTO_PAD, _PADS, _STRIDES)
_RECURRENCE = (
    _choice("direction", "forward", "reverse", "bidirectional"),
    Field("hidden_size", U32, 0),
)
_RESIZE_MODE = _choice("mode", "nearest", "linear")
_SCATTER_REDUCTION = _choice("reduction", "none", "add", "mul", "min", "max")
_SEED = Field("seed", F32)

# By union tag. A table's name lists the operators that it serves.
_ATTRIBUTES = {
    1: Table("ArgMax/ArgMin", _AXIS, _flag("keepdims")),
    2: Table("AveragePool", *_WINDOW, _flag("count_include_pad"), _flag("ceil_mode")),
    3: Table("BatchNormalization/InstanceNormalization", _float("epsilon")),
    4: Table("Cast", Field("to", TYPE_CODE, TensorProto.INT32)),
    5: Table("Concat", _AXIS),
    6: Table(
        "ConstantOfShape", Field("value", Union({1: INT_SCALAR, 2: FLOAT_SCALAR}), required=True)
    ),
    7: Table("Conv/ConvInteger", _AUTO_PAD, _PADS, Field("group", U32, 0), _STRIDES, _DILATIONS),
    8: Table(
        "ConvTranspose",
        _STRIDES,
        Field("auto_pad", _PADDING, "NOTSET"),
        _PADS,
        Field("group", U32, 1),
        _sizes("output_padding"),
        _DILATIONS,
    ),
    9: Table("Flatten", _AXIS),
    10: Table("Gather/GatherElements", _AXIS),
    11: Table("Gemm", _float("alpha"), _float("beta"), _flag("transA"), _flag("transB")),
    12: Table("GRU", *_RECURRENCE, _flag("linear_before_reset")),
    13: Table("LeakyRelu", _float("alpha")),
    14: Table("LSTM", *_RECURRENCE),
    15: Table("MaxPool", *_WINDOW, _flag("ceil_mode")),
    16: Table(
        "/".join(REDUCTIONS),
        Field("axes", Vector(I32)),
        _flag("keepdims"),
        _flag("noop_with_empty_axes"),
    ),
    17: Table("Reshape", _flag("allowzero")),
    18: Table(
        "Resize",
        _RESIZE_MODE,
        _choice(
            "coordinate_transformation_mode",
            *("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"),
        ),
        _choice("nearest_mode", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    ),
    19: Table("Split", _AXIS, Field("num_outputs", I32)),
    20: Table("Softmax/LogSoftmax", _AXIS),
    21: Table("Transpose", _sizes("perm")),
    22: Table("Mod", _flag("fmod")),
    23: Table("ScatterElements/Scatter", _AXIS, _SCATTER_REDUCTION),
    24: Table("OneHot", _AXIS),
    25: Table("TopK", _AXIS, _flag("largest"), _flag("sorted")),
    26: Table("HardSigmoid", _float("alpha"), _float("beta")),
    27: Table("Trilu", _flag("upper")),
    28: Table("ScatterND", _SCATTER_REDUCTION),
    29: Table("NonMaxSuppression", _choice("center_point_box", 0, 1)),
    30: Table("LayerNormalization", _AXIS, _float("epsilon")),
    31: Table("RandomUniform", _sizes("shape"), _float("high"), _float("low"), _SEED),
    32: Table("Elu", _float("alpha")),
    33: Table("RandomUniformLike", _float("high"), _float("low"), _SEED),
    34: Table("RandomNormal", _float("mean"), _float("scale"), _SEED, _sizes("shape")),
    35: Table("RandomNormalLike", _float("mean"), _float("scale"), _SEED),
    36: Table("GatherND", Field("batch_dims", I32, 0)),
    37: Table("Gelu", _choice("approximate", "none", "tanh")),
    38: Table("Einsum", Field("equation", Text())),
    39: Table(
        "If", Field("then_branch", GRAPH, required=True), Field("else_branch", GRAPH, required=True)
    ),
    40: Table("Pad", _choice("mode", "constant", "reflect", "edge", "wrap")),
    41: Table("DequantizeLinear", _AXIS),
    42: Table("QuantizeLinear", _AXIS, Field("output_dtype", TYPE_CODE)),
    43: Table("DepthToSpace", _choice("mode", "DCR", "CRD"), Field("blocksize", U32, 0)),
    44: Table("CastLike"),
    45: Table("Shape", Field("start", I32), Field("end", I32)),
    46: Table("Dropout", Field("seed", I32)),
    47: Table("EyeLike", Field("dtype", TYPE_CODE), Field("k", I32, 0)),
    48: Table("IsInf"),
    49: Table("Loop", Field("body", GRAPH, required=True)),
    50: Table("SequenceEmpty", Field("dtype", TYPE_CODE)),
    51: Table("ConcatFromSequence", _AXIS, _flag("new_axis")),
    52: Table("SplitToSequence", _AXIS, _flag("keepdims", True)),
    53: Table("GridSample", _flag("align_corners")),
    54: Table("STFT", _flag("onesided", True)),
    55: Table("Multinomial", Field("sample_size", I32, 0), _SEED),
    56: Table("ReverseSequence", Field("batch_axis", I32, 1), Field("time_axis", I32, 0)),
    57: Table("DFT", _flag("inverse"), _flag("onesided")),
    58: Table("Upsample", _RESIZE_MODE),
    59: Table(
        "RotaryEmbedding",
        _flag("interleaved"),
        Field("num_heads", U32, 0),
        Field("rotary_embedding_dim", U32, 0),
    ),
    60: Table(
        "Attention",
        _flag("is_causal"),
        Field("q_num_heads", U32),
        Field("kv_num_heads", U32),
        Field("scale", F32),
        _float("softcap"),
    ),
    61: Table("CumSum", _flag("exclusive"), _flag("reverse")),
    62: Table("LpNormalization", Field("axis", I32, -1), Field("p", U32, 2)),
}
ATTRIBUTE_TABLES = {name: t for t in _ATTRIBUTES.values() for name in t.name.split("/")}
"""By operator."""
ATTRIBUTES_OPTIONAL = frozenset({"CumSum", "Pad", "Shape"})
"""These gained their tables late, so older files lack them."""

INLINE_DATA = {
    dtype: Table(f"{dtype} data", Field("elements", Data(dtype), required=True))
    for dtype in (FLOAT32, INT32, INT8, UINT8)
}
OPERATOR_NODE = Table(
    "OperatorNode",
    _choice("operator", *OPERATORS),
    Field("attributes", Union(_ATTRIBUTES)),
    Field("inputs", Vector(I32)),
    Field("outputs", Vector(I32)),
)
CONSTANT_NODE = Table(
    "ConstantNode",
    _sizes("shape", required=True),
    Field("data", Union(dict(enumerate(INLINE_DATA.values(), start=1)))),
    Field("dtype", Enum(ELEMENT_TYPES, U16)),
    Field("data_offset", U64),
)
VALUE_NODE = Table(
    "ValueNode",
    Field("shape", Vector(Table("Dim", Field("value", U32, 0), Field("name", Text())))),
    Field("dtype", Enum(ELEMENT_TYPES)),
)
_NODE = Table(
    "Node",
    Field("name", Text()),
    Field("node", Union({1: OPERATOR_NODE, 2: CONSTANT_NODE, 3: VALUE_NODE}), required=True),
)
GRAPH.fields = (
    Field("nodes", Vector(_NODE)),
    Field("inputs", Vector(U32)),
    Field("outputs", Vector(U32)),
    Field("captures", Vector(U32)),
)

METADATA_KEYS = (
    *("onnx_hash", "description", "license", "commit"),
    *("code_repository", "model_repository", "run_id", "run_url"),
)
MODEL = Table(
    "Model",
    Field("schema_version", I32, 0),
    Field("graph", GRAPH, required=True),
    Field("metadata", Table("Metadata", *(Field(key, Text()) for key in METADATA_KEYS))),
)
