"""First starts: compiling in the background or ahead of time, and hosts that cannot compile."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import logging, pathlib, shutil, sys, time, numpy as np, onnx.parser, tenserve_engine
logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message)s")
text = '<ir_version: 10, opset_import: ["" : 17]> g (float[n, 64] x) => (y) { y = Softmax(x) }'
model = tenserve_engine.load(onnx.parser.parse_model(text).SerializeToString(), kernels=True)
x = np.random.default_rng(0).standard_normal((9, 64), np.float32)
def run():
    result = model.run({"x": x}, options=tenserve_engine.RunOptions(profile=True))
    np.testing.assert_allclose(result["y"], np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    return result.profile[0].kernel or result.profile[0].no_kernel_reason
"""


def output_of(program, cache=None):
    environment = os.environ | ({"TENSERVE_CACHE_DIR": str(cache)} if cache else {})
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def test_numpy_answers_while_a_child_compiles(tmp_path):
    program = """
        from tenserve_engine.compile import background
        with background._one_at_a_time:
            model.prepare(wait=False)
            print(run())
        while run() != "normalization.softmax":
            assert model.estimate({"x": x}) is not None
            time.sleep(0.05)
        print("numba" in sys.modules)
    """
    assert output_of(program, tmp_path) == ["its kernels are still being compiled", "False"]
    assert output_of("model.prepare(wait=False); print(run())", tmp_path) == [
        "normalization.softmax"
    ]


def test_a_child_that_dies_leaves_the_model_on_numpy(tmp_path):
    program = """
        sys.executable = shutil.which("false")
        model.prepare(wait=False)
        model.prepare()
        print(run())
    """
    lines = output_of(program, tmp_path)
    assert lines[0].startswith("WARNING cannot compile the kernel")
    assert lines[-1].startswith("compiling device.jit.thread_pool.enqueue failed")


def test_a_host_where_compiling_fails_warns_and_uses_numpy(tmp_path):
    lines = output_of("sys.modules['numba'] = None; print(run())", tmp_path)
    assert lines[-2].startswith("WARNING the model runs in numpy")
    assert lines[-1].endswith("failed with ModuleNotFoundError")


@pytest.mark.skipif(sys.platform != "linux", reason="it uses prctl")
def test_a_host_that_denies_executable_memory_warns_and_uses_numpy():
    program = """
        import ctypes
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1  # What systemd's MemoryDenyWriteExecute sets.
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0) == 0:
            print(run())
    """
    assert output_of("print(run())") == ["normalization.softmax"]
    lines = output_of(program)
    if not lines:
        pytest.skip("Linux has PR_SET_MDWE from version 6.3")
    assert lines[0].startswith("WARNING the model runs in numpy")
    assert lines[1] == "this process may not make memory executable"


def test_kernels_compiled_ahead_of_time_need_no_compiler_and_no_cache(tmp_path):
    in_folder = f"""
        from tenserve_engine.device import linker
        linker.PREBUILT_FOLDER = pathlib.Path({str(tmp_path / "prebuilt")!r})
    """
    build = """
        from tenserve_engine.kernels import precompile
        needed = [name for name in precompile.ROUTINES if name.endswith((".softmax", ".evaluate"))]
        precompile.write_archive([*precompile.POOL_ROUTINES, *needed])
    """
    output_of(in_folder + build)
    lines = output_of(in_folder + "    print(run(), 'numba' in sys.modules)", tmp_path / "cache")
    assert lines == ["normalization.softmax False"]
    assert not list(tmp_path.rglob("blob-*"))
