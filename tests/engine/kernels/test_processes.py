"""Kernels in other processes: other CPUs, other caches, many threads, and forks."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tenserve_engine import RunOptions, load
from tests.support.arrays import normal
from tests.support.oracle import parse

PRELUDE = """
import os, sys, numpy as np, onnx.parser, tenserve_engine
text = '<ir_version: 10, opset_import: ["" : 17]> g (float[n, 64] x) => (float[n, 64] y) {'
model = onnx.parser.parse_model(text + "y = Softmax(x) }").SerializeToString()
def check(threads=2):
    x = np.random.default_rng(0).standard_normal((900, 64), np.float32)
    y = tenserve_engine.load(model, kernels=True, threads=threads).run({"x": x})["y"]
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
"""


def start(program, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def output_of(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0
    return output.strip()


def test_the_kernel_cache_is_filled_at_once_reused_and_mended(tmp_path):
    def compiles():
        return start("check(); print('numba' in sys.modules)", TENSERVE_CACHE_DIR=str(tmp_path))

    assert "True" in [output_of(process) for process in (compiles(), compiles())]
    assert output_of(compiles()) == "False"
    smallest = min(tmp_path.rglob("blob-*"), key=lambda path: path.stat().st_size)
    smallest.chmod(0o600)
    os.truncate(smallest, smallest.stat().st_size // 2)
    assert output_of(compiles()) == "True"


def test_a_forked_child_gets_threads_of_its_own():
    program = """
        import warnings
        warnings.simplefilter("ignore")
        check()
        if not os.fork():
            check()
            os._exit(0)
        print(os.wait()[1])
    """
    assert output_of(start(program)) == "0"


def test_many_threads_run_one_model_at_once():
    model = load(
        parse(
            """g (float[n, 200] x) => (float[n, 200] y) {
                hidden = MatMul(x, w)
                soft = Softmax(hidden)
                y = MatMul(soft, w)
            }""",
            w=normal(200, 200),
        ),
        kernels=True,
        threads=4,
    )
    inputs = [normal(1 + 13 * (index % 7), 200) for index in range(300)]
    alone = [model.run({"x": x}, options=RunOptions(threads=1))["y"] for x in inputs]

    def run(index):
        return model.run({"x": inputs[index]}, options=RunOptions(threads=1 + index % 4))["y"]

    with ThreadPoolExecutor(8) as pool:
        for got, want in zip(pool.map(run, range(len(inputs))), alone, strict=True):
            np.testing.assert_array_equal(got, want)


GENERIC = {"NUMBA_CPU_NAME": "generic", "NUMBA_THREADING_LAYER": "workqueue"}
# LLVM splits wide vectors, so any CPU can check the tiles that AVX-512 and NEON get.
TILES = {"generic": None, "avx512": (16, 6, 4), "neon": (4, 6, 4)}


@pytest.mark.parametrize("name", os.environ.get("TENSERVE_TEST_TILES", "generic").split(","))
def test_every_kernel_on_another_cpu(name):
    program = f"""
        import dataclasses, pytest
        from tenserve_engine.device import target
        if tile := {TILES[name]}:
            lanes, rows, vectors = target.LANES, target.TILE_ROWS, target.TILE_VECTORS = tile
            sizes = dict(lanes=lanes, tile_rows=rows, tile_vectors=vectors)
            target.TARGET = dataclasses.replace(target.TARGET, **sizes)
            target.PANEL = target.TARGET.panel
        arguments = ["-q", "-p", "no:cacheprovider", "--ignore", {__file__!r}]
        print(pytest.main([*arguments, {str(Path(__file__).parent)!r}]).name)
    """
    report = output_of(start(program, **(GENERIC if name == "generic" else {})))
    assert report.endswith("OK"), report
