"""The memory limit holds however a run comes by its values, and is cheap to keep."""

import tracemalloc

import numpy as np
import pytest

from tenserve_engine import InputError, RunOptions, load
from tenserve_engine.runtime import meter
from tests.support.arrays import normal
from tests.support.oracle import in_every_mode, parse


def test_a_refused_run_is_not_rehearsed_without_its_limit():
    model = parse(
        """g (float[n] x) => (int64[] y) {
            found = NonZero(x)
            size = Shape<start = 1>(found)
            area = Mul(size, size)
            many = ConstantOfShape<value = int64[1] {1}>(area)
            y = CumSum(many, zero)
        }""",
        zero=0,
    )
    loaded = load(model, kernels=True)
    loaded.prepare()
    tracemalloc.start()
    try:
        for _ in range(3):
            with pytest.raises(InputError, match="memory limit"):
                loaded.run({"x": np.ones(2000, np.float32)}, options=RunOptions(memory_limit=2**20))
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@in_every_mode
def test_many_values_that_are_each_small_are_refused_together(mode):
    parts = "\n".join(f"c{i} = Expand(k{i}, n)\n s{i} = Sin(c{i})" for i in range(60))
    total = ", ".join(f"s{i}" for i in range(60))
    text = f"g (int64[1] n) => (float[] y) {{ {parts}\n y = Sum({total}) }}"
    model = load(parse(text, **{f"k{i}": np.float32(i) for i in range(60)}), **mode)
    assert model.run({"n": np.array([1000])}, options=RunOptions(memory_limit=10**6))["y"].size
    with pytest.raises(InputError, match="memory limit"):
        model.run({"n": np.array([7000])}, options=RunOptions(memory_limit=10**6))


def test_values_are_not_counted_again_after_every_step(monkeypatch):
    counts, count = [], meter._bytes_held
    monkeypatch.setattr(meter, "_bytes_held", lambda values: counts.append(1) or count(values))
    chain = "\n".join(f"v{i + 1} = Sin(v{i})" for i in range(100))
    text = f"g (float[1] x, int64[1] n) => (float[] v100) {{ v0 = Expand(x, n)\n {chain} }}"
    feeds = {"x": normal(1), "n": np.array([10_000])}
    load(parse(text)).run(feeds, options=RunOptions(memory_limit=10**6))
    assert 1 <= len(counts) <= 6
