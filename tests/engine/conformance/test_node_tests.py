"""Every node test of the onnx package, in every mode. Select some with `-k`."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from tenserve_engine import backend
from tests.support.oracle import MODES, assert_same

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

EXPECTED_FAILURES = OTHER_RANDOM_STREAM | FINER_THAN_THE_GRAPH


def run(node_test, mode):
    model = onnx.load_from_string(node_test.model)
    return list(backend.run_model(model, node_test.inputs, **MODES[mode]))


def assert_passes(node_test, outputs, mode):
    for got, want in zip(outputs, node_test.outputs, strict=True):
        # As in onnx's own runner, which allows bfloat16 two units in the last place.
        is_coarse = getattr(want, "dtype", None) == ml_dtypes.bfloat16
        rtol = max(node_test.rtol, 2**-6) if is_coarse else node_test.rtol
        assert_same(got, want, rtol=rtol, atol=node_test.atol, label=mode)


def assert_fails_harmlessly(node_test, outputs, mode):
    with pytest.raises(AssertionError):
        assert_passes(node_test, outputs, mode)
    for got, want in zip(outputs, node_test.outputs, strict=True):
        if node_test.name in OTHER_RANDOM_STREAM:
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            assert np.isin(got, (0, 1)).all()
        else:
            assert_same(got, want, rtol=0, atol=np.spacing(abs(want).max()), label=mode)


def test_node(node_test):
    reason = EXPECTED_FAILURES.get(node_test.name)
    check = assert_fails_harmlessly if reason else assert_passes
    for mode in MODES:
        check(node_test, run(node_test, mode), mode)
    if reason:
        pytest.xfail(reason)


def test_expected_failures_are_real_and_few(node_test_names):
    assert EXPECTED_FAILURES.keys() <= node_test_names
    assert len(EXPECTED_FAILURES) <= 0.02 * len(node_test_names)
