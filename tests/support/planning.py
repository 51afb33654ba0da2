"""What the engine made of a model, and how its kernels treat memory."""

import ctypes
import mmap
from unittest.mock import patch

import numpy as np

from tenserve_engine import load
from tenserve_engine.device.workspace import Workspace
from tenserve_engine.runtime import replay
from tests.support.oracle import assert_same, run_onnxruntime

_VIEWS = {"Reshape", "Transpose", "Unsqueeze", "Squeeze", "Split", "Dimensions"}


def planned_nodes(model):
    """The nodes of an ordinary run that do work, in order."""
    steps = load(model, kernels=False)._runner.planned_steps()
    return [step.node for step in steps if step.node.op_type not in _VIEWS]


def planned_operators(model):
    return [node.op_type for node in planned_nodes(model)]


def kernels_used(model, feeds):
    """The names of the compiled routines that a first run launches."""
    loaded = load(model, kernels=True)
    with patch.object(Workspace, "launch", autospec=True, side_effect=Workspace.launch) as launched:
        loaded.run(feeds)
    return {call.args[1].routine.name for call in launched.call_args_list}


def before_a_guard_page(array):
    """A copy whose last byte is the last that may be read: any overrun kills the process."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(pages.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _reordered(array):
    """The same values, with the second axis innermost and the first running backwards."""
    if array.ndim < 2:
        return array
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array[::-1], 1, -1)), -1, 1)[::-1]


def _other_values(array):
    """An array of the same kind. Short vectors may be sizes or scales, and so stay as they are."""
    if array.ndim < 2 and array.size <= 8:
        return array
    if array.dtype.kind == "f":
        return array * array.dtype.type(0.75)
    return array // 2 if array.dtype in (np.int8, np.uint8) else array


_launch = Workspace.launch


def _launch_within_scratch(workspace, code, job, /, **operands):
    """Launch on one thread, with NaN in scratch memory, and check what lies past the job's part."""
    workspace.sync()
    if job.scratch_bytes > workspace._scratch_bytes:
        workspace._grow_scratch(job.scratch_bytes)
    start = -workspace._scratch.ctypes.data % 64
    scratch = workspace._scratch[start : start + job.scratch_bytes + mmap.PAGESIZE]
    scratch[:] = 0xFF
    _launch(workspace, code, job, **operands)
    workspace.sync()
    assert (scratch[job.scratch_bytes :] == 0xFF).all(), f"{code.routine.name} overran its scratch"


def assert_kernels_agree(model, feeds, expected=None, tolerance=1e-5):
    """Within `tolerance` of the largest value, and to the bit over threads, layouts and replays.

    The tape is recorded in a run on other values, so one that kept any of them fails.
    """
    expected = expected or run_onnxruntime(model, feeds)
    feeds = {name: np.asarray(x) for name, x in feeds.items()}
    first = None
    for threads, arrange in (1, before_a_guard_page), (3, before_a_guard_page), (2, _reordered):
        with patch.object(replay, "_FEWEST_STEPS", 1):
            loaded = load(model, kernels=True, threads=threads)
            loaded.prepare()
        given = {name: arrange(x) for name, x in feeds.items()}
        with patch.object(Workspace, "launch", _launch_within_scratch if threads == 1 else _launch):
            queued = loaded.run(given)
        loaded.run({name: arrange(_other_values(x)) for name, x in feeds.items()})
        for result in queued, loaded.run(given):
            first = first or result
            if arrange is before_a_guard_page:
                assert_same(result, first, rtol=0, atol=0)
            for name, want in expected.items():
                largest = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
                assert_same(result[name], want, rtol=0, atol=tolerance * largest, label=name)
