"""Samples for the operators, and the forms of them, that no other source of samples batches."""

import numpy as np

from tenserve_engine.ops.fused.formula import Formula, Operation
from tenserve_engine.ops.fused.quantized import Addition, Levels, Term
from tenserve_engine.ops.registry import FUSED, MICROSOFT, ML
from tests.support.arrays import normal
from tests.support.oracle import Case, microsoft

X = normal(3, 4)
BYTES = np.arange(3 * 4 * 4, dtype=np.uint8).reshape(3, 4, 4) * 5
SCALE, ZERO = np.array(0.1, np.float32), np.array(100, np.uint8)
QUANTIZED = [BYTES, SCALE, ZERO]
SOFTMAX = [*QUANTIZED, np.array(SCALE / 10), ZERO]
CLASSES = {"classlabels_int64s": (3, 8)}
STUMP = {
    "nodes_treeids": (0, 0, 0),
    "nodes_nodeids": (0, 1, 2),
    "nodes_featureids": (1, 0, 0),
    "nodes_modes": ("BRANCH_LEQ", "LEAF", "LEAF"),
    "nodes_values": (0.0, 0.0, 0.0),
    "nodes_truenodeids": (1, 0, 0),
    "nodes_falsenodeids": (2, 0, 0),
}
LEAVES = {"treeids": (0, 0), "nodeids": (1, 2), "ids": (0, 1), "weights": (0.7, 0.4)}


def numbers(count):
    return tuple(normal(count).tolist())


def leaves(prefix):
    return STUMP | {f"{prefix}_{name}": values for name, values in LEAVES.items()}


def ml(name, x=X, outputs=1, **attributes):
    return Case(name, x if isinstance(x, list) else [x], attributes, 1, ML, outputs)


def fused(name, *inputs, **attributes):
    return Case(name, list(inputs), attributes, 1, FUSED)


TOKENS, HEADS = normal(3, 2, 16), normal(3, 2, 4, 4)
NIBBLES = {"K": 16, "N": 2, "bits": 4, "block_size": 16}
SVM = {"kernel_type": "RBF", "kernel_params": (0.5, 0.0, 3.0), "support_vectors": numbers(8)}
SVM |= {"coefficients": numbers(2), "rho": numbers(1)}

IMAGES, FILTERS, MATRIX = BYTES.reshape(3, 4, 2, 2), BYTES[0, :2, :, None, None], BYTES[0]
TERM, LEVELS = Term(0.5, 100), Levels(128)
ADDITION = Addition(TERM, TERM, LEVELS)
ADDING = {"levels": LEVELS, "addition": ADDITION}
REQUANTIZING = ZERO, None, None, np.float32([0.002]), np.int32([9])

SAMPLES = [
    Case("GroupNormalization", [normal(3, 4, 2), normal(2), normal(2)], {"num_groups": 2}, 18),
    Case("Mish", [X]),
    Case("SimplifiedLayerNormalization", [X, normal(4)], opset=1),
    Case("Slice", [X], {"starts": (1,), "ends": (3,), "axes": (1,)}, 1),
    Case("Tile", [X, np.array([1, 2])]),
    Case("TopK", [X], {"k": 2}, 1, outputs=2),
    # A rule must not forget a second input that may have one entry for each row.
    Case("Gemm", [X, normal(4, 2), normal(3, 2)]),
    Case("Gemm", [X.T, normal(3, 4), normal(3, 1)], {"transA": 1, "transB": 1}),
    Case("LayerNormalization", [X, normal(3, 4), normal(3, 1)]),
    Case("RMSNormalization", [X, normal(3, 4)], opset=23),
    Case("PRelu", [X, normal(3, 1)]),
    Case("QuantizeLinear", [X, np.float32([0.1, 0.2, 0.3])], {"axis": 0}),
    Case("DequantizeLinear", [BYTES[0], np.float32([0.1, 0.2, 0.3, 0.4])], {"axis": 0}),
    Case("MatMulInteger", [BYTES[0], BYTES[1], BYTES[2, 0], BYTES[2, 1]]),
    microsoft("BiasGelu", [X, normal(4)]),
    microsoft("CDist", [X, normal(5, 4)]),
    microsoft("QuantizeLinear", [X, SCALE, ZERO]),
    microsoft("QGemm", [BYTES[:, 0], SCALE, ZERO, BYTES[0], SCALE, ZERO]),
    microsoft("QLinearAdd", [*QUANTIZED * 2, SCALE, ZERO]),
    microsoft("QLinearMul", [*QUANTIZED * 2, np.array(SCALE * 20), ZERO]),
    Case("QLinearSoftmax", SOFTMAX, {"opset": 13}, 1, MICROSOFT),
    Case("QLinearSoftmax", SOFTMAX, {"opset": 11, "axis": 1}, 1, MICROSOFT),
    microsoft("QLinearAveragePool", [*QUANTIZED, SCALE, ZERO], kernel_shape=(2,)),
    microsoft("QLinearConcat", [SCALE, ZERO, *QUANTIZED * 2], axis=1),
    fused("Attention", HEADS, HEADS, HEADS, normal(3, 1, 1, 4), scale=0.5),
    fused("Attention", HEADS, HEADS[:, :1], HEADS[:, :1], normal(4, 4), scale=0.5, group=2),
    fused("BestLabel", X, np.array([5, 6, 7, 8])),
    fused("BlockLinear", TOKENS, BYTES[0].reshape(2, 1, 8), normal(2), **NIBBLES),
    fused("Formula", X, normal(3, 1), formula=Formula(2, (Operation("Mul", (0, 1)),))),
    fused("IntegerConv", IMAGES, FILTERS, ZERO, ZERO, SCALE, SCALE, None, normal(3, 2, 2, 2)),
    fused("IntegerLinear", BYTES, MATRIX, BYTES[..., :1], None, normal(3, 4, 1), SCALE),
    fused("Linear", TOKENS, normal(16, 2), normal(2), normal(3, 2, 2)),
    fused("Linear", X, normal(4, 2), None, normal(2, 3, 2)),
    fused("Lookup", BYTES, np.arange(256, dtype=np.uint8)[::-1]),
    fused("Narrow", X),
    fused("Normalize", TOKENS, normal(16), normal(16), epsilon=1e-5, centered=True),
    fused("QuantizedAdd", BYTES, BYTES[:, :1], addition=ADDITION),
    fused("QuantizedAveragePool", IMAGES, term=TERM, levels=LEVELS),
    fused("QuantizedConv", IMAGES, FILTERS, *REQUANTIZING, IMAGES[:, :2], **ADDING),
    fused("QuantizedLinear", BYTES, MATRIX, *REQUANTIZING, BYTES, **ADDING),
    ml("CategoryMapper", np.array([1, 2, 5]), cats_int64s=(1, 2), cats_strings=("a", "b")),
    ml("LabelEncoder", np.array([1, 0, 5]), classes_strings=("a", "b")),
    ml("OneHotEncoder", np.array([[1, 2], [5, 1]]), cats_int64s=(1, 2)),
    *(ml("Scaler", x, offset=numbers(4), scale=numbers(4)) for x in (X, X[0])),
    *(ml("Imputer", x, imputed_value_floats=numbers(4)) for x in (X, X[0])),
    *(ml("Normalizer", x, norm="L2") for x in (X, X[0])),
    *(ml("FeatureVectorizer", [x, x], inputdimensions=(4, 4)) for x in (X, X[0])),
    *(ml("LinearRegressor", x, coefficients=numbers(8), targets=2) for x in (X, X[0])),
    ml("LinearClassifier", outputs=2, coefficients=numbers(8), classlabels_ints=(3, 8)),
    ml("ZipMap", X[:, :2], **CLASSES),
    ml("SVMRegressor", n_supports=2, **SVM),
    ml("SVMClassifier", outputs=2, vectors_per_class=(1, 1), classlabels_ints=(3, 8), **SVM),
    ml("TreeEnsembleRegressor", n_targets=2, **leaves("target")),
    ml("TreeEnsembleClassifier", outputs=2, **CLASSES, **leaves("class")),
]
