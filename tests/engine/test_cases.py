import numpy as np
import pytest

from tenserve_engine import load
from tests.support.cases import CASES
from tests.support.oracle import MODES, assert_same, run_onnxruntime


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime_and_plain_arithmetic(name, mode, tmp_path):
    case = CASES[name]
    path = case.write(tmp_path)
    model = load(path, **MODES[mode])
    for request in case.requests * 2:  # The second run of a shape reuses the first one's plan.
        actual, expected = model.run(request), run_onnxruntime(path, request)
        assert_same(actual, expected)
        by_hand = case.by_hand(**request)
        assert_same(actual, {k: np.asarray(v, expected[k].dtype) for k, v in by_hand.items()})
