"""Every node test of the onnx package, in every mode. Select some with `-k`."""

import ml_dtypes
import onnx
import pytest

from tenserve_engine import EngineError, backend
from tests.support.oracle import MODES, assert_same

# These must be refused, so one that starts to pass, or to give a wrong answer, fails the build.
REFUSED = {}

# These must give the right types and shapes, and other values.
OTHER_RANDOM_STREAM = {}


def run(node_test, mode):
    model = onnx.load_from_string(node_test.model)
    return list(backend.run_model(model, node_test.inputs, **MODES[mode]))


def assert_passes(node_test, outputs, mode):
    for got, want in zip(outputs, node_test.outputs, strict=True):
        # As in onnx's own runner, which allows bfloat16 two units in the last place.
        is_coarse = getattr(want, "dtype", None) == ml_dtypes.bfloat16
        rtol = max(node_test.rtol, 2**-6) if is_coarse else node_test.rtol
        assert_same(got, want, rtol=rtol, atol=node_test.atol, label=mode)


def test_node(node_test):
    for mode in MODES:
        if node_test.name in REFUSED:
            with pytest.raises(EngineError):
                run(node_test, mode)
        elif node_test.name in OTHER_RANDOM_STREAM:
            outputs = run(node_test, mode)
            for got, want in zip(outputs, node_test.outputs, strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape)
            with pytest.raises(AssertionError):
                assert_passes(node_test, outputs, mode)
        else:
            assert_passes(node_test, run(node_test, mode), mode)
    if reason := (REFUSED | OTHER_RANDOM_STREAM).get(node_test.name):
        pytest.xfail(reason)


def test_expected_failures_are_real_and_few(node_test_names):
    failures = REFUSED.keys() | OTHER_RANDOM_STREAM.keys()
    assert failures <= node_test_names
    assert len(failures) <= 0.02 * len(node_test_names)
