"""ONNX's node tests, through rten-convert and through our own writer."""

import re

import pytest

from tenserve_engine import EngineError, load
from tests.support.node_tests import node_tests
from tests.support.oracle import assert_same
from tests.support.rten import describe, narrowed, rten_convert, save

# Each is a pattern for the names of node tests.
CONVERTER_CHANGES_THE_MEANING = {
    "(log)?softmax_(example|large_number|default_axis)": "it stores a missing axis as 0",
    "(average|max)pool_2d_same_lower": "it stores SAME_LOWER as SAME_UPPER",
    "averagepool_[12]d_dilations": "it drops dilations",
    "convtranspose_output_shape": "it drops output_shape",
    "(de)?quantizelinear_blocked": "it drops block_size",
    "gru_batchwise": "it drops layout",
    "reduce_max_empty_set_bool": "the largest of no int32 values is not 0",
    "resize_.*_cubic(_align_corners|_asymmetric)?$": "it replaces cubic with linear",
    "resize_.*_axes_2_3": "it drops axes",
}
WE_REFUSE_WHAT_IT_WRITES = {
    "convtranspose_3d|maxpool_with_argmax|identity_opt|gridsample_volumetric": "RTen cannot run it",
    "lstm_with_peepholes": "RTen ignores sequence_lens and peepholes",
}
WE_WRITE_OTHER_FIELDS = {
    "(averagepool|maxpool|convtranspose)_1d": "it stores defaults for two dimensions",
    "conv_with_autopad_same": "it stores SAME_LOWER as SAME_UPPER",
    "cast(like)?_FLOAT_to_FLOAT16": "it leaves out the rounding",
    ".*pad_(negative_)?axes": "it keeps an input that the format lacks",
    "layer_normalization": "it keeps outputs that the format lacks",
    "dropout_random_old": "it drops the ratio",
}
RANDOM = "bernoulli"


def pytest_generate_tests(metafunc):
    tests = node_tests(metafunc.config.cache.mkdir("node-tests"))
    # The expanded ones repeat the others as long chains of operators that are tested here too.
    tests = [test for test in tests if not re.search(f"_expanded|{RANDOM}", test.name)]
    metafunc.parametrize("test", tests, ids=[test.name for test in tests])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("node-tests")


def listed(test, patterns):
    return any(re.match(pattern, test.name) for pattern in patterns)


def assert_answers(path, test):
    model = load(path, kernels=False)
    names = [spec.name for spec in model.inputs]
    results = model.run(dict(zip(names, narrowed(test.inputs), strict=True)))
    outputs = [results[spec.name] for spec in model.outputs]
    # The file computes in float32, so it lacks the rounding in answers that were float16.
    was_half = any(getattr(output, "dtype", None) == "float16" for output in test.outputs)
    rtol = max(test.rtol, 2**-9) if was_half else test.rtol
    assert_same(outputs, narrowed(test.outputs), rtol=rtol, atol=test.atol)


def test_node(test, folder):
    theirs = None
    if not listed(test, CONVERTER_CHANGES_THE_MEANING):
        theirs = rten_convert(test.model, folder, *["--v1"] * (len(test.name) % 2))
    if theirs:
        assert_answers(theirs, test)
    try:
        ours = save(test.model, folder, version=2 - len(test.name) % 2)
    except EngineError as error:
        assert not theirs or listed(test, WE_REFUSE_WHAT_IT_WRITES), error
        assert "cannot express" in str(error) or "unsupported" in str(error).lower()
        return
    assert_answers(ours, test)
    if theirs and not listed(test, WE_WRITE_OTHER_FIELDS):
        assert describe(ours.read_bytes()) == describe(theirs.read_bytes())
