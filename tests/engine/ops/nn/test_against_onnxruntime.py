"""Neural network operators against ONNX Runtime: a seeded sweep, and what a sweep rarely meets."""

from dataclasses import replace

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from tenserve_engine import load
from tenserve_engine.ops import BUILT_IN
from tenserve_engine.ops.registry import MICROSOFT
from tests.engine.ops.nn.sweeps import SWEEPS, Dice
from tests.support.arrays import floats, ints, scalar
from tests.support.oracle import (
    assert_agrees_with_onnxruntime,
    assert_same,
    case,
    microsoft,
    run_onnxruntime,
)
from tests.support.rule_checks import assert_case_holds

SEEDS = 12
dice = Dice(0)
normal = dice.normal


@pytest.mark.parametrize("name", SWEEPS)
def test_sweep(name, subtests):
    for seed in range(SEEDS):
        drawn = SWEEPS[name](seed)
        with subtests.test(f"{drawn.op_type}-{drawn.opset} {drawn.attributes}", seed=seed):
            assert_case_holds(drawn)


GRIDS = scalar(0.1), scalar(3, np.uint8), scalar(0.1037), scalar(5, np.uint8)
EDGES = {
    "conv-pointwise": case("Conv", [normal(2, 4, 3, 3), normal(6, 2, 1, 1)], group=2),
    "conv-pointwise-padded": case(
        "Conv", [normal(1, 2, 3, 3), normal(2, 2, 1, 1)], pads=[0, 0, 1, 1]
    ),
    "conv-pads-past-kernel": case(
        "Conv", [normal(1, 2, 2), normal(2, 2, 2)], pads=[4, 5], strides=[2]
    ),
    "conv-one-padded-window": case(
        "Conv", [normal(1, 2, 1), normal(2, 2, 1)], pads=[1, 0], strides=[2]
    ),
    "conv-empty-batch": case("Conv", [normal(0, 2, 4, 4), normal(3, 2, 3, 3), normal(3)]),
    "conv-transpose-gaps": case("ConvTranspose", [normal(1, 2, 3), normal(2, 2, 2)], strides=[5]),
    "conv-transpose-same-with-gaps": case(
        "ConvTranspose", [normal(1, 2, 3), normal(2, 2, 2)], strides=[3], auto_pad="SAME_UPPER"
    ),
    "conv-transpose-longer-output": case(
        "ConvTranspose", [normal(1, 1, 3), normal(1, 2, 3)], strides=[3], output_shape=[10]
    ),
    "max-pool-wide": case(
        "MaxPool",
        [normal(1, 2, 20, 9)],
        kernel_shape=[9, 9],
        strides=[9, 2],
        pads=[1, 2, 3, 0],
        dilations=[2, 1],
    ),
    "max-pool-empty-batch": case("MaxPool", [normal(0, 2, 4, 4)], kernel_shape=[2, 2]),
    "average-pool-wide": case(
        "AveragePool",
        [normal(1, 2, 17, 8)],
        kernel_shape=[12, 8],
        strides=[7, 1],
        pads=[3, 0, 1, 0],
    ),
    "average-pool-overhangs": case(
        "AveragePool",
        [normal(1, 1, 11)],
        kernel_shape=[3],
        strides=[4],
        dilations=[2],
        ceil_mode=1,
        count_include_pad=1,
    ),
    "softmax-opset-7": case("Softmax", [normal(2, 3, 4)], 7),
    "softmax-masked": case("Softmax", [floats([0, -np.inf, 1], [-np.inf, -np.inf, 3])]),
    "softmax-empty": case("Softmax", [normal(0, 3)]),
    "log-softmax-ties": case("LogSoftmax", [floats([2, 2, 2], [1, 3, 3])]),
    "batch-norm-matrix": case("BatchNormalization", [normal(3, 2), *dice.uniform(1, 2, 4, 2)]),
    "layer-norm-broadcast-scale": case(
        "LayerNormalization", [normal(2, 3, 4), normal(3, 4), normal(2, 1, 4)]
    ),
    "resize-tie": case(
        "Resize",
        [normal(1, 1, 7), None, None, ints(1, 1, 8)],
        coordinate_transformation_mode="asymmetric",
        nearest_mode="round_prefer_ceil",
    ),
    "resize-seven-tenths": case("Resize", [normal(1, 1, 10, 10), None, floats(1, 1, 0.7, 0.7)]),
    "resize-channels-last": case(
        "Resize", [normal(1, 3, 4, 2), None, floats(1, 2, 1.5, 1)], mode="linear"
    ),
    "resize-volume": case(
        "Resize", [normal(1, 2, 3, 4, 2), None, floats(1, 1, 2, 0.5, 2)], mode="linear"
    ),
    "resize-bytes": case(
        "Resize", [dice.quantized(np.uint8, 1, 2, 3, 3), None, floats(1, 1, 2, 3)]
    ),
    "resize-empty-batch": case("Resize", [normal(0, 1, 2, 2), None, floats(1, 1, 2, 2)]),
    "quantize-halves-to-even": case(
        "QuantizeLinear",
        [floats(0.5, 1.5, 2.5, -0.5, 1e9, -np.inf), scalar(1.0), scalar(3, np.int8)],
    ),
    "quantize-scalar": case("QuantizeLinear", [scalar(2.2), scalar(0.5)]),
    "dequantize-int32": case(
        "DequantizeLinear", [ints(-(2**30), 7, dtype=np.int32), floats(0.5, 2)], axis=0
    ),
    "stft-without-last-axis": case("STFT", [normal(2, 20), scalar(4), normal(8)], 17),
    "roi-align-no-regions": case("RoiAlign", [normal(1, 2, 4, 4), normal(0, 4), ints()]),
    "suppression-no-boxes": case("NonMaxSuppression", [normal(1, 0, 4), normal(1, 2, 0), ints(3)]),
    "mean-variance-of-three-axes": case("MeanVarianceNormalization", [normal(2, 3, 4)], 9),
    "early-mean-variance-of-a-matrix": case(
        "MeanVarianceNormalization", [normal(4, 3)], 8, normalize_variance=0
    ),
    "squeeze-an-axis-twice": case("Squeeze", [normal(1, 3, 1)], 11, axes=[0, -3]),
    "reduce-a-scalar": case("ReduceL1", [scalar(-2.0), ints(0)]),
    **{
        f"fused-gemm-{name}": microsoft(
            "FusedGemm",
            [normal(2, 3), normal(3, 4)],
            activation=name,
            activation_alpha=2.0,
            activation_beta=beta,
        )
        for name, beta in (("Celu", None), ("ParametricSoftplus", 0.5))
    },
    **{
        f"integer-product-scales-{name}": microsoft(
            "MatMulIntegerToFloat", [*dice.quantized(np.uint8, 2, 3, 3), *scales]
        )
        for name, scales in {
            "by-column-first": (dice.scale(3), dice.scale()),
            "by-row-first": (dice.scale(3, 1), dice.scale()),
            "by-row-second": (dice.scale(), dice.scale(3, 1)),
        }.items()
    },
    **{
        f"quantized-average-pool-{name}": microsoft(
            "QLinearAveragePool",
            [dice.quantized(np.uint8, 1, 2, 2, 5), *GRIDS],
            constants=range(1, 5),
            count_include_pad=1,
            **window,
        )
        for name, window in {
            "overhangs": {"kernel_shape": [3, 2], "strides": [3, 2]},
            "ceil-mode": {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1},
            "ceil-mode-padded": {
                "kernel_shape": [3, 3],
                "strides": [2, 2],
                "pads": [1, 1, 1, 1],
                "ceil_mode": 1,
            },
            "ceil-mode-wide": {"kernel_shape": [2, 4], "strides": [1, 2], "ceil_mode": 1},
        }.items()
    },
    "n-bits-reordered": microsoft(
        "MatMulNBits",
        [
            normal(2, 32),
            dice.quantized(np.uint8, 3, 2, 8),
            dice.scale(3, 2),
            None,
            dice.integers(0, 1, 32, dtype=np.int32),
        ],
        K=32,
        N=3,
        block_size=16,
    ),
}


@pytest.mark.parametrize("edge", EDGES.values(), ids=EDGES)
def test_edge(edge):
    assert_case_holds(edge)


IN_BLOCKS = {
    "conv-by-lines": case("Conv", [normal(2, 8, 70, 70), normal(4, 8, 3, 3) / 8], pads=[1] * 4),
    "conv-by-images": case("Conv", [normal(30, 32, 8, 8), normal(4, 32, 3, 3) / 8], pads=[1] * 4),
    "conv-by-groups": case("Conv", [normal(2, 40, 40, 40), normal(40, 1, 3, 3)], group=40),
    "conv-transpose": case("ConvTranspose", [normal(2, 2, 9000), normal(2, 40, 16)], strides=[2]),
    "resize": case("Resize", [normal(1, 3, 256, 256), None, floats(1, 1, 2, 2)], mode="linear"),
    "grid-sample": case("GridSample", [normal(2, 3, 9, 9), normal(2, 100, 100, 2)]),
    "attention": case("Attention", [*normal(3, 1, 8, 600, 4), normal(600, 600)], 23, is_causal=1),
    "n-bits": microsoft(
        "MatMulNBits",
        [normal(2, 512) / 8, dice.quantized(np.uint8, 700, 16, 16), dice.scale(700, 16)],
        K=512,
        N=700,
        block_size=32,
    ),
}


@pytest.mark.parametrize("large", IN_BLOCKS.values(), ids=IN_BLOCKS)
def test_work_that_is_split_into_blocks(large):
    assert_agrees_with_onnxruntime(large.model, large.feeds)


HALVED = [
    *(
        "conv",
        "conv_transpose",
        "deform_conv",
        "max_pool",
        "average_pool",
        "lp_pool",
        "global_pool",
    ),
    *("softmax", "channel_normalization", "axis_normalization", "grid_sample", "recurrent", "loss"),
    *("attention", "rotary_embedding", "projected_attention", "multi_head_attention"),
    *("group_query_attention", "skip_normalization", "embed_normalization", "fused_matmul"),
]


@pytest.mark.parametrize("name", HALVED)
def test_float16_is_computed_in_float32_and_rounded(name):
    def converted(drawn, dtype):
        inputs = [
            x.astype(dtype) if x is not None and x.dtype.kind == "f" else x for x in drawn.inputs
        ]
        return replace(drawn, inputs=inputs)

    for seed in range(4):
        half = converted(SWEEPS[name](seed), np.float16)
        full = converted(half, np.float32)
        expected = run_onnxruntime(full.model, full.feeds)["y0"]
        actual = load(half.model).run(half.feeds)["y0"]
        rounded = expected.astype(np.float16) if expected.dtype.kind == "f" else expected
        assert_same(actual, rounded, rtol=2e-3, atol=2e-3, label=f"seed {seed}")


def test_a_constant_frame_has_no_bin_of_exactly_zero():
    """Kokoro's vocoder divides the parts of each bin, also where its source is silent."""
    levels = np.linspace(0.01, 0.05, 200, dtype=np.float32)[:, None].repeat(20, 1)
    window = np.hanning(21)[:20].astype(np.float32)
    silence = case("STFT", [levels, scalar(5), window], 17)
    for answer in (
        run_onnxruntime(silence.model, silence.feeds),
        load(silence.model).run(silence.feeds),
    ):
        assert answer["y0"].any(-1).all()


def test_every_attribute_that_onnxruntime_defines_is_known():
    """It writes each one's default into the models that it optimizes and saves."""
    declared = {operator.name for operator in BUILT_IN if operator.domain == MICROSOFT}
    lacking = [
        (schema.name, name)
        for schema in get_all_operator_schema()
        if schema.domain == MICROSOFT and schema.name in declared
        for name in schema.attributes
        if name not in BUILT_IN.find(MICROSOFT, schema.name, 1).attribute_parameters
    ]
    assert not lacking
