"""Attention whose past and present are one buffer of a fixed size, against ONNX Runtime."""

import numpy as np
import pytest
from onnxruntime import OrtValue

from tenserve_engine import InputError, load
from tests.support.arrays import ints, normal
from tests.support.oracle import (
    MODES,
    assert_same,
    in_every_mode,
    microsoft,
    onnxruntime_session,
    run_onnxruntime,
)

WINDOW = 4


def int32(*elements):
    return ints(*elements, dtype=np.int32)


def resident(total, capacity):
    """How many tokens a sliding cache holds, by the operator's own description."""
    step = capacity - WINDOW + 1
    return total if total <= capacity else total - step * -((capacity - total) // step)


@in_every_mode
@pytest.mark.parametrize("capacity", [WINDOW, WINDOW + 3])
def test_a_sliding_cache_evicts_as_onnxruntime_does(capacity, mode):
    past, total = [np.zeros((1, 2, capacity, 16), np.float32)] * 2, 0
    angles = normal(40, 8)
    for count in 3, 1, 1, 1, 9, 1, 2, 1, 1:
        total += count
        operands = [normal(1, count, 64), *normal(2, 1, count, 32), *past]
        operands += [int32(total - 1), int32(total), np.cos(angles), np.sin(angles)]
        step = microsoft(
            "GroupQueryAttention",
            [*operands, None, normal(1, 1, count, total)],
            outputs=3,
            num_heads=4,
            kv_num_heads=2,
            do_rotary=1,
            local_window_size=WINDOW,
            sliding_window_cache=1,
        )
        expected, *expected_past = run_onnxruntime(step.model, step.feeds).values()
        actual, *past = load(step.model, **mode).run(step.feeds).values()
        assert_same(actual, expected)
        for own, theirs in zip(past, expected_past, strict=True):
            assert own.shape == theirs.shape
            held = resident(total, capacity)
            assert_same(own[:, :, :held], theirs[:, :, :held])


def test_each_sequence_of_a_batch_slides_on_its_own():
    operands = [normal(3, 1, 16), *normal(2, 3, 1, 16), *normal(2, 3, 1, 6, 16)]
    step = microsoft(
        "GroupQueryAttention",
        [*operands, int32(2, 6, 13), int32(14)],
        outputs=3,
        num_heads=1,
        kv_num_heads=1,
        local_window_size=WINDOW,
        sliding_window_cache=1,
    )
    expected, actual = run_onnxruntime(step.model, step.feeds), load(step.model).run(step.feeds)
    assert_same(actual["y0"], expected["y0"])
    for row, total in enumerate([3, 7, 14]):
        held = np.s_[row, :, : resident(total, 6)]
        assert_same(actual["y1"][held], expected["y1"][held])


def run_with_shared_buffers(step):
    """ONNX Runtime's answer, with each present bound to the memory of its past."""
    session = onnxruntime_session(step.model)
    binding = session.io_binding()
    values = {k: OrtValue.ortvalue_from_numpy(x.copy()) for k, x in step.feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x6"])
    binding.bind_ortvalue_output("y2", values["x7"])
    session.run_with_iobinding(binding)
    return dict(zip(["y0", "y1", "y2"], binding.copy_outputs_to_cpu(), strict=True))


def shared_buffer_step(rows, count, filled, beams=None):
    operands = [*normal(3, rows, count, 32), None, None, None, *normal(2, rows, 2, 8, 16)]
    return microsoft(
        "MultiHeadAttention",
        [*operands, int32(filled), beams],
        outputs=3,
        num_heads=2,
        unidirectional=1,
    )


@pytest.mark.parametrize(("count", "filled", "beams"), [(3, 0, 1), (1, 5, 1), (1, 5, 2), (2, 6, 1)])
def test_a_shared_buffer_is_filled_in_place(count, filled, beams):
    sources = (normal(2, beams, 8) > 0).astype(np.int32) * (beams - 1)
    step = shared_buffer_step(2 * beams, count, filled, sources)
    expected = run_with_shared_buffers(step)
    for mode in MODES.values():
        assert_same(load(step.model, **mode).run(step.feeds), expected)


def test_a_full_shared_buffer_is_refused():
    step = shared_buffer_step(1, 2, 7)
    with pytest.raises(InputError, match="is 7 with 2 new tokens, but the past has room for 8"):
        load(step.model).run(step.feeds)
