"""Every node test of the onnx package, in every mode. Select some with `-k`."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from tenserve_engine import backend
from tests.support.oracle import MODES, assert_same, run_onnxruntime

# These must still give the right types and shapes, and only zeros and ones.
OTHER_RANDOM_STREAM = {
    f"bernoulli{variant}{form}": "it expects numpy's global random stream"
    for variant in ("", "_double", "_seed")
    for form in ("", "_expanded")
}

# These must still be within a unit in the last place of the largest value.
FINER_THAN_THE_GRAPH = {
    f"logsoftmax_small_log_probability_{dtype}_axis_{axis}_{form}": (
        "it expects log(1 + tiny) from a graph whose ReduceSum rounds 1 + tiny to 1"
    )
    for dtype in ("float16", "float32", "float64")
    for axis in (0, 1, -1)
    for form in ("expanded", "expanded_ver18")
} | {"attention_4d_causal_fp16_expanded": "it expects Softmax to round each step to float16"}

# These must give ONNX Runtime's answer instead.
DISPUTED = {
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts as padding the overhang that ceil_mode adds, which ONNX Runtime does not"
    )
}

EXPECTED_FAILURES = OTHER_RANDOM_STREAM | FINER_THAN_THE_GRAPH | DISPUTED


def run(node_test, mode):
    model = onnx.load_from_string(node_test.model)
    return list(backend.run_model(model, node_test.inputs, **MODES[mode]))


def assert_passes(node_test, outputs, mode):
    for got, want in zip(outputs, node_test.outputs, strict=True):
        # As in onnx's own runner, which allows bfloat16 two units in the last place.
        is_coarse = getattr(want, "dtype", None) == ml_dtypes.bfloat16
        rtol = max(node_test.rtol, 2**-6) if is_coarse else node_test.rtol
        assert_same(got, want, rtol=rtol, atol=node_test.atol, label=mode)


def assert_harmless(node_test, outputs, mode):
    for got, want in zip(outputs, node_test.outputs, strict=True):
        if node_test.name in OTHER_RANDOM_STREAM:
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            assert np.isin(got, (0, 1)).all()
        elif node_test.name in DISPUTED:
            peer = run_onnxruntime(node_test.model, {"x": node_test.inputs[0]})
            assert_same(got, peer["y"], label=mode)
        else:
            assert_same(got, want, rtol=0, atol=np.spacing(abs(want).max()), label=mode)


def test_node(node_test):
    results = {mode: run(node_test, mode) for mode in MODES}

    def check_every_mode(check):
        for mode, outputs in results.items():
            check(node_test, outputs, mode)

    if node_test.name in EXPECTED_FAILURES:
        check_every_mode(assert_harmless)
        with pytest.raises(AssertionError):
            check_every_mode(assert_passes)
        pytest.xfail(EXPECTED_FAILURES[node_test.name])
    check_every_mode(assert_passes)


def test_expected_failures_are_real_and_few(node_test_names):
    assert EXPECTED_FAILURES.keys() <= node_test_names
    assert len(EXPECTED_FAILURES) <= 0.02 * len(node_test_names)
