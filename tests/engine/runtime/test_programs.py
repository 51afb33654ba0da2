"""Which calls share a program, what a model holds, and what it lets go of."""

import gc
import itertools
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

from tenserve_engine import EngineError, InputError, RunOptions, load, runner
from tenserve_engine.compile import pipeline
from tests.support.arrays import normal
from tests.support.oracle import assert_same, in_every_mode, parse, run_onnxruntime
from tests.support.zoo import model_folder, read_cases

HEADS = parse(
    """g (float[n, 8] x, float[n, 8] z) => (float[] a, float[] b, float[] c, float[] d) {
        h = MatMul(x, w)
        a = Relu(h)
        soft = Softmax(h)
        b = MatMul(soft, w)
        size = Shape(z)
        ones = ConstantOfShape<value = float[1] {1}>(size)
        c = Add(ones, z)
        d = Mul(b, c)
    }""",
    w=normal(8, 8),
)
DENSE = parse(
    "g (float[n, 512] x) => (float[] y) { h = MatMul(x, w)\n y = Softmax(h) }", w=normal(512, 512)
)


@pytest.fixture
def builds(monkeypatch):
    calls, optimize = [], pipeline.optimize_graph
    for module in pipeline, runner:
        monkeypatch.setattr(module, "optimize_graph", lambda *a: calls.append(1) or optimize(*a))
    return calls


@in_every_mode
def test_every_subset_of_the_outputs_comes_from_one_program(mode, builds):
    model = load(HEADS, **mode)
    subsets = [names for count in (1, 2, 3) for names in itertools.permutations("abcd", count)]
    for rows in 3, 3, 3, 5:
        feeds = {"x": normal(rows, 8), "z": normal(rows, 8)}
        whole = model.run(feeds)
        assert_same(whole, run_onnxruntime(HEADS, feeds))
        for names in subsets:
            result = model.run(feeds, outputs=names)
            assert tuple(result) == names
            assert_same(result, {name: whole[name] for name in names}, rtol=0, atol=0)
        assert_same(model.run({"z": feeds["z"]}, outputs=["c"])["c"], whole["c"])
        assert_same(model.run({"x": feeds["x"]}, outputs=["b"])["b"], whole["b"])
    assert len(builds) == 1


def test_a_subset_runs_only_its_own_steps():
    feeds, options = {"x": normal(2, 8), "z": normal(2, 8)}, RunOptions(profile=True)
    profile = load(HEADS, optimize=False).run(feeds, outputs=["a"], options=options).profile
    assert [step.op_type for step in profile] == ["MatMul", "Relu"]


def test_looking_inside_never_evicts_the_ordinary_program(builds):
    chain = "\n".join(f"v{i + 1} = Sin(v{i})" for i in range(20))
    model, feeds = load(parse(f"g (float[2] v0) => (float[] v20) {{ {chain} }}")), {"v0": normal(2)}
    for i in range(1, 20):
        model.run(feeds, outputs=[f"v{i}"])
        model.run(feeds)
    assert len(builds) == 19 + 1


def test_the_packing_proof_and_both_programs_share_one_optimization(builds):
    folder = model_folder("minilm-fp32")
    path, feeds = folder / "model.onnx", read_cases(folder)["inputs"]
    model, apart = load(path), load(path)
    assert model.packing.packs
    model.prepare(packed=True)
    alone, (packed, _) = model.run(feeds), model.run_many([feeds, feeds])
    assert len(builds) == 1
    assert_same(alone, apart.run(feeds), rtol=0, atol=0)
    assert_same(packed, apart.run_many([feeds, feeds])[0], rtol=0, atol=0)
    assert list(model.nodes) == list(apart.nodes)


def test_an_estimate_never_builds(builds):
    model, feeds = load(HEADS), {"x": normal(10, 8), "z": normal(10, 8)}
    assert model.estimate(feeds) is None
    model.prepare()
    assert model.estimate(feeds).output_bytes == 4 * 320
    assert model.estimate(feeds, ["a"]).output_bytes == 320
    assert model.estimate(feeds, ["a"]).peak_bytes < model.estimate(feeds).peak_bytes
    assert model.estimate(feeds, ["soft"]) is None
    assert model.estimate(feeds | {"z": normal(1, 8)}) is None
    assert len(builds) == 1
    with pytest.raises(InputError, match="must have size 8"):
        model.estimate(feeds | {"z": normal(10, 9)})


def test_an_estimate_is_the_limit_at_which_a_run_is_refused():
    model = load(DENSE, kernels=False, threads=2)
    model.prepare()
    feeds = {"x": np.broadcast_to(np.float32(0), (100, 512))}
    estimate = model.estimate(feeds)
    model.run(feeds, options=RunOptions(memory_limit=estimate.peak_bytes))
    with pytest.raises(InputError, match="memory limit"):
        model.run(feeds, options=RunOptions(memory_limit=estimate.peak_bytes - 1))
    assert estimate.threads == 2


def test_an_estimate_counts_only_the_outputs_that_shapes_show():
    model = load(parse("g (float[n] x) => (y, found) { y = Neg(x)\n found = NonZero(x) }"))
    model.prepare()
    estimate = model.estimate({"x": normal(100)})
    assert (estimate.output_bytes, estimate.threads) == (400, 1)


def test_an_input_with_a_default_may_be_given(builds):
    text = "g (float[n] x, float[m] gain) => (float[] y) { y = Mul(x, gain) }"
    data = parse(text, gain=np.float32([2]))
    model, x = load(data), normal(3)
    assert [(spec.name, str(spec)) for spec in model.defaults] == [("gain", "float32[m]")]
    assert [spec.name for spec in model.inputs] == ["x"]
    assert_same(model.run({"x": x})["y"], 2 * x)
    for gain in normal(1), normal(3):
        assert_same(model.run({"x": x, "gain": gain})["y"], gain * x)
    assert len(builds) == 2

    old = onnx.load_from_string(data)
    old.ir_version = 3
    assert load(old.SerializeToString()).defaults == ()


def test_memory_counts_the_file_and_the_packed_weights(tmp_path):
    (path := tmp_path / "dense.onnx").write_bytes(DENSE)
    model, weight = load(path, kernels=True), 512 * 512 * 4
    assert model.memory() == (0, len(DENSE))
    model.prepare()
    assert 2 * weight < model.memory().mapped < 2.2 * weight
    assert model.memory().private < weight / 10
    assert load(DENSE).memory() == (len(DENSE), 0)
    model.close()
    assert model.memory() == (0, 0)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
@pytest.mark.parametrize("name", ["minilm-fp32", "silero-vad"])
def test_closing_unmaps_everything_without_a_collection(name, tmp_path):
    def mapped_files():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line for line in lines if "/array-" in line or str(tmp_path) in line}

    folder, path = model_folder(name), tmp_path / "model.onnx"
    path.write_bytes((folder / "model.onnx").read_bytes())
    feeds = read_cases(folder)["inputs"]
    gc.collect()
    gc.disable()
    try:
        before = mapped_files()
        model = load(path)
        assert model.packing.reason
        for _ in range(3):
            result = model.run(feeds, options=RunOptions(memory_limit=2**30))
        assert model.batching.reason and model.nodes[-1] and model.outputs
        model.run(feeds, outputs=list(result)[:1], options=RunOptions(profile=True))
        assert mapped_files() - before
        model.close()
        assert not mapped_files() - before
    finally:
        gc.enable()


def test_a_run_in_progress_outlives_closing():
    started, closed, results = threading.Event(), threading.Event(), []

    def pause():
        started.set()
        return not closed.wait(60)

    model, feeds = load(DENSE, kernels=True), {"x": normal(2, 512)}
    options = RunOptions(cancelled=pause, profile=True)
    thread = threading.Thread(target=lambda: results.append(model.run(feeds, options=options)))
    thread.start()
    assert started.wait(120)
    model.close()
    model.close()
    closed.set()
    thread.join()
    assert_same(results[0], run_onnxruntime(DENSE, feeds))
    assert repr(model) == "<Model, closed>"
    with pytest.raises(EngineError, match="the model is closed"):
        model.run(feeds)
