"""What the engine made of a model, and how its kernels treat memory."""

import ctypes
import mmap
from unittest.mock import patch

import numpy as np

from tenserve_engine import load
from tenserve_engine.device import linker
from tenserve_engine.device.workspace import Workspace
from tests.support.oracle import assert_same, run_onnxruntime

_VIEWS = {"Reshape", "Transpose", "Unsqueeze", "Squeeze", "Split", "Dimensions"}


def planned_nodes(model):
    """The nodes of an ordinary run that do work, in order."""
    nodes = load(model, kernels=False)._runner.planned_nodes()
    return [node for node in nodes if node.op_type not in _VIEWS]


def planned_operators(model):
    return [node.op_type for node in planned_nodes(model)]


def kernels_used(model, feeds):
    """The names of the compiled routines that a first run launches."""
    loaded = load(model, kernels=True)
    with (
        patch.object(linker, "address_of", wraps=linker.address_of) as linked,
        patch.object(Workspace, "launch", autospec=True, side_effect=Workspace.launch) as launched,
    ):
        loaded.run(feeds)
    codes = {call.args[1] for call in launched.call_args_list}
    return {
        call.args[0] for call in linked.call_args_list if linker.address_of(*call.args) in codes
    }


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


def assert_kernels_agree(model, feeds, expected=None, tolerance=1e-5):
    """Within `tolerance` of the largest value, and to the bit over threads, layouts and replays."""
    expected = expected or run_onnxruntime(model, feeds)
    first = None
    for threads, arrange in (1, before_a_guard_page), (3, before_a_guard_page), (2, _reordered):
        loaded = load(model, kernels=True, threads=threads)
        for _ in range(3):
            result = loaded.run({name: arrange(np.asarray(x)) for name, x in feeds.items()})
            first = first or result
            if arrange is before_a_guard_page:
                assert_same(result, first, rtol=0, atol=0)
            for name, want in expected.items():
                largest = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
                assert_same(result[name], want, rtol=0, atol=tolerance * largest, label=name)
