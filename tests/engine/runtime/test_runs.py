import gc
import itertools
import weakref

import numpy as np
import pytest

from tenserve_engine import InputError, RunCancelled, RunOptions, load
from tenserve_engine.device import tape
from tenserve_engine.runtime import blas
from tests.support.arrays import normal
from tests.support.oracle import assert_same, in_every_mode, parse, run_onnxruntime

LAYERS = parse(
    """g (float[n, 16] x, float[n, 16] other) => (float[] y, float[] turned, float[] sized) {
        h = MatMul(x, w)
        soft = Softmax(h)
        size = Shape(soft)
        ones = ConstantOfShape<value = float[1] {1}>(size)
        sized = CumSum(ones, zero)
        joined = Concat<axis = 1>(soft, other)
        flat = Reshape(joined, rows)
        y = MatMul(flat, w)
        turned = Transpose(other)
    }""",
    w=normal(16, 16),
    zero=0,
    rows=[-1, 16],
)
ENDLESS = parse(
    """g (float[2] x) => (float[2] y) {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[2] a) => (bool more, float[2] z) {
            more = Identity(go)
            z = Neg(a)
        }>
    }""",
    yes=True,
)


@in_every_mode
def test_results_are_the_callers_own_whatever_ran_before_or_after(mode):
    model = load(LAYERS, **mode)
    feeds = [{"x": normal(n, 16), "other": normal(n, 16)} for n in (3, 3, 3, 5, 3, 5, 5, 1, 3)]
    shared = normal(3, 16)
    feeds += [{"x": shared, "other": shared}] * 2 + feeds[:1]
    results = [model.run(feed) for feed in feeds]
    for feed, result in zip(feeds, results, strict=True):
        assert_same(result, run_onnxruntime(LAYERS, feed))
        for array in result.values():
            assert array.flags.c_contiguous
            assert not any(np.shares_memory(array, given) for given in feed.values())
            array[...] = np.nan


def test_a_repeated_layout_is_replayed_and_a_new_one_is_not(monkeypatch):
    plays, play = [], tape.Tape.play
    monkeypatch.setattr(tape.Tape, "play", lambda *given: plays.append(1) or play(*given))
    model = load(LAYERS, kernels=True)
    counts = []
    for n in (3, 3, 4, 3):
        model.run({"x": normal(n, 16), "other": normal(n, 16)})
        counts.append(len(plays))
    assert counts == [0, 1, 1, 2]


@in_every_mode
def test_dimensions_of_one_name_may_still_differ(mode):
    text = """g (float[n, 2] a, float[n, 2] b) => (float[] y, bool[] same, float[] z) {
        rows = Shape<end = 1>(a)
        other_rows = Shape<end = 1>(b)
        same = Equal(rows, other_rows)
        size = Shape(b)
        y = Expand(a, size)
        z = Concat<axis = 0>(a, b)
    }"""
    model = load(parse(text), **mode)
    for rows, other_rows in (3, 3), (1, 4), (3, 3), (4, 1), (1, 1):
        feeds = {"a": normal(rows, 2), "b": normal(other_rows, 2)}
        assert_same(model.run(feeds), run_onnxruntime(parse(text), feeds))


@pytest.mark.parametrize(("kernels", "blas_threads"), [(True, 1), (False, 2)])
def test_blas_gets_threads_only_if_it_does_the_products(monkeypatch, kernels, blas_threads):
    asked, enter = [], blas.enter
    monkeypatch.setattr(blas, "enter", lambda threads: asked.append(threads) or enter(threads))
    model = parse("g (float[n, 300] x) => (float[] y) { y = MatMul(x, w) }", w=normal(300, 300))
    load(model, kernels=kernels, threads=2).run({"x": normal(9, 300)})
    assert asked == [blas_threads]


def test_the_plans_that_are_kept_are_bounded():
    model = load(LAYERS, kernels=False)
    for n in range(300):
        model.run({"x": normal(n, 16), "other": normal(n, 16)})
    assert 0 < len(model._runner.program(model._runner.whole).plans) < 300


@in_every_mode
def test_an_endless_loop_can_be_cancelled(mode):
    model, asked = load(ENDLESS, **mode), itertools.count()
    with pytest.raises(RunCancelled):
        model.run({"x": normal(2)}, options=RunOptions(cancelled=lambda: next(asked) > 50))
    with pytest.raises(RunCancelled, match=r"time limit of 0\.01 s"):
        model.run({"x": normal(2)}, options=RunOptions(timeout=0.01))


@in_every_mode
@pytest.mark.parametrize(
    ("nodes", "culprit"),
    [
        ("t = Transpose(x)\n y = Add(x, t)", "Add"),
        ("t = Transpose(x)\n y = MatMul(x, t)", "MatMul"),
        ("y = Expand(x, size)", "Expand"),
        ("wide = ConstantOfShape(size)\n y = Add(wide, x)", "ConstantOfShape"),
        (
            "n = ReduceProd<keepdims = 0>(size)\n r = Range(zero, n, one)\n y = Cast<to = 1>(r)",
            "Range",
        ),
    ],
)
def test_a_huge_result_is_refused_before_it_is_made(nodes, culprit, mode):
    text = f"g (float[n, 1] x, int64[2] size) => (float[] y) {{ {nodes} }}"
    model, options = load(parse(text, zero=0, one=1), **mode), RunOptions(memory_limit=2**24)
    for _ in range(3):
        assert (
            model.run({"x": normal(9, 1), "size": np.array([9, 9])}, options=options)["y"].size
            == 81
        )
        with pytest.raises(InputError, match=rf"{culprit}.*memory limit of a run is 16,777,216"):
            model.run({"x": normal(10**6, 1), "size": np.array([10**6, 10**6])}, options=options)


def test_values_that_fit_the_limit_alone_but_not_together_are_refused():
    copies = "\n".join(
        f"c{i} = {name}(big)" for i, name in enumerate(["Sin", "Cos", "Tan", "Atan"])
    )
    nodes = f"big = ConstantOfShape(n)\n {copies}\n y = Sum(c0, c1, c2, c3)"
    text = f"g (int64[1] n) => (float[] y) {{ {nodes} }}"
    with pytest.raises(InputError, match="memory limit"):
        load(parse(text)).run({"n": np.array([100_000])}, options=RunOptions(memory_limit=10**6))


def test_a_failed_run_leaves_nothing_queued_for_the_next():
    text = "g (float[n, 8] x, float[m, 8] r) => (float[] y) { s = Softmax(x)\n y = Mul(s, r) }"
    model, good = load(parse(text), kernels=True), {"x": normal(2, 8), "r": normal(2, 8)}
    for _ in range(3):
        with pytest.raises(InputError, match=r"\[3, 8\].*\[2, 8\]"):
            model.run({"x": normal(3, 8), "r": normal(2, 8)})
        assert_same(model.run(good), run_onnxruntime(parse(text), good))


def test_a_dropped_model_frees_its_packed_weights():
    text = (
        "g (float[n, 300] x) => (float[] y) { a = MatMul(x, w)\n b = Softmax(a)\n y = Mul(a, b) }"
    )
    model = load(parse(text, w=normal(300, 300)), kernels=True)
    for _ in range(3):
        model.run({"x": normal(2, 300)})
    kernel = weakref.ref(next(model._runner.planned_steps()).function)
    del model
    gc.collect()
    assert kernel() is None
