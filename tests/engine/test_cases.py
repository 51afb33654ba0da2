import numpy as np
import pytest

from tenserve_engine import load
from tests.support.cases import CASES
from tests.support.oracle import assert_same, in_every_mode, run_onnxruntime


@in_every_mode
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime_and_plain_arithmetic(name, mode, tmp_path):
    case = CASES[name]
    path = case.write(tmp_path)
    model = load(path, **mode)
    for request in case.requests * 2:  # The second run of a shape reuses the first one's plan.
        actual, expected = model.run(request), run_onnxruntime(path, request)
        assert_same(actual, expected)
        by_hand = case.by_hand(**request)
        assert_same(actual, {k: np.asarray(v, expected[k].dtype) for k, v in by_hand.items()})


@in_every_mode
@pytest.mark.parametrize(
    "name",
    [
        "integer_shrink",
        "backward_slice_to_largest",
        "concat_skips_empty",
        "gemm_of_vector",
        "pool_window_overhangs_input",
        "shape_of_empty_reshape",
    ],
)
def test_gives_the_same_answer_once_converted(name, mode, tmp_path):
    case = CASES[name]
    load(case.data).save(tmp_path / "model.rten")
    actual = load(tmp_path / "model.rten", **mode).run(case.inputs)
    by_hand = case.by_hand(**case.inputs)
    assert_same(actual, {k: np.asarray(v, actual[k].dtype) for k, v in by_hand.items()})
