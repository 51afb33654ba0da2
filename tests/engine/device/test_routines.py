"""The declaration that a kernel's two halves share, and the key of its machine code."""

import shutil
import struct
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tenserve_engine import EngineError, InputError, RunOptions, load
from tenserve_engine.device import linker
from tenserve_engine.device.routine import POINTER, ROUTINES, Job, Region, Routine, optional
from tenserve_engine.device.target import X86_TARGETS, best_target
from tenserve_engine.ir.dtypes import FLOAT32, INT8, UINT8
from tests.support.arrays import normal
from tests.support.oracle import assert_same, parse


@dataclass(frozen=True, kw_only=True)
class ExampleJob(Job):
    scale: float
    bytes_in: Region
    table: Region


JOB = ExampleJob(tasks=2, cost=9, scale=0.5, bytes_in=Region(65, UINT8), table=Region(8, POINTER))
FLOATS, BYTES = np.zeros(1, np.float32), np.zeros(1, np.int8)


@pytest.fixture
def routine():
    yield Routine("example.run", ExampleJob, x=(INT8, UINT8), bias=optional(FLOAT32), out=FLOAT32)
    del ROUTINES["example.run"]


def test_a_job_is_packed_when_it_is_made_with_its_regions_on_cache_lines():
    # Packing on first use would let two threads each make the bytes, and free the queued ones.
    packed = vars(replace(JOB))["packed"]
    assert struct.unpack("3q f4x 2q", packed) == (2, 9, 0, 0.5, 0, 128 // 4)
    assert JOB.scratch_bytes == 128 + 64


def test_operands_are_put_in_the_declared_order(routine):
    x, bias, out = routine.arrange(JOB, {"out": FLOATS, "x": BYTES})
    assert (x is BYTES, bias, out is FLOATS) == (True, None, True)


@pytest.mark.parametrize(
    ("job", "operands", "problem"),
    [
        (Job(tasks=1, cost=1), {"x": BYTES, "out": FLOATS}, "takes a ExampleJob, not a Job"),
        (JOB, {"x": BYTES}, "needs its operand 'out'"),
        (JOB, {"x": BYTES, "out": FLOATS, "mask": FLOATS}, "has no operand 'mask'"),
        (JOB, {"x": FLOATS, "out": FLOATS}, "takes int8 or uint8 for 'x', not float32"),
        (JOB, {"x": BYTES, "out": FLOATS.astype(">f4")}, "takes float32 for 'out'"),
    ],
)
def test_a_launch_that_breaks_the_declaration_is_refused(routine, job, operands, problem):
    with pytest.raises(EngineError, match=problem):
        routine.arrange(job, operands)


def test_a_compiled_half_that_breaks_the_declaration_is_refused(routine):
    from tenserve_engine.device.jit.compiler import implements
    from tenserve_engine.device.jit.pointers import Bytes, Floats

    def swapped(job: ExampleJob, task: int, _: Floats, x: Bytes, out: Floats, bias: Floats): ...
    def wide(job: ExampleJob, task: int, _: Floats, x: Floats, bias: Floats, out: Floats): ...

    with pytest.raises(TypeError, match="must take the operands"):
        implements(routine)(swapped)
    with pytest.raises(TypeError, match="'x' in elements of the wrong size"):
        implements(routine)(wide)


def outcome(model, kernels, feeds):
    loaded = load(model, kernels=kernels, custom_ops={"Widen": lambda x: x.astype(np.float64)})
    try:
        return [dict(loaded.run(feeds)) for _ in range(3)]
    except InputError as error:
        return str(error)


@pytest.mark.parametrize(
    "node",
    [
        "y = MatMul(x, wide)",
        "y = Concat<axis = 0>(x, wide)",
        "y, last = LSTM<hidden_size = 4>(x, w, w, , , wide)",
        "y, last = GRU<hidden_size = 4, linear_before_reset = 1>(x, v, v, , , wide)",
        "sum = Add(x, wide) y = Softmax(sum)",
        "larger = Max(x, wide) y = MatMul(larger, x)",
        "chosen = Where(flag, x, wide) y = Softmax(chosen)",
        "product = MatMul(x, m) sum = Add(product, wide) y = Relu(sum)",
    ],
)
def test_an_operand_of_unknown_type_gets_the_answer_of_numpy(node):
    text = f"g (float[1, 4, 4] x) => (y) {{ wide = example.Widen(x) {node} }}"
    weights = {"w": normal(1, 16, 4), "v": normal(1, 12, 4), "m": normal(4, 4), "flag": False}
    model, feeds = parse(text, domains={"example": 1}, **weights), {"x": normal(1, 4, 4)}
    got, expected = (outcome(model, kernels, feeds) for kernels in (True, False))
    if isinstance(expected, str):
        assert got == expected
    else:
        assert_same(got, expected)


def test_the_profile_names_each_kernel_or_why_none_ran():
    text = """g (float[1, 32, 12, 12] x, double[4] d) => (a, b, c) {
        a = Conv(x, w)
        b = Softmax<axis = 2>(x)
        c = Softmax(d)
    }"""
    model = load(parse(text, w=normal(32, 32, 3, 3)), kernels=True)
    feeds = {"x": normal(1, 32, 12, 12), "d": np.zeros(4)}
    profile = model.run(feeds, options=RunOptions(profile=True)).profile
    assert [(entry.kernel, entry.no_kernel_reason) for entry in profile] == [
        ("conv.winograd_4x4", None),
        (None, "the axis is neither last nor innermost in memory"),
        (None, "'d' is float64, not float32"),
    ]


def test_the_fingerprint_changes_with_python(monkeypatch):
    """Machine code that was cached by Python 3.13 would crash 3.14."""
    fingerprint = linker.fingerprint.__wrapped__
    before = fingerprint(X86_TARGETS[0])
    monkeypatch.setattr("sys.implementation.cache_tag", "cpython-399")
    after = fingerprint(X86_TARGETS[0])
    monkeypatch.undo()
    assert after != before


def test_the_fingerprint_changes_with_any_source_file(tmp_path, monkeypatch):
    for package in "device", "kernels":
        shutil.copytree(linker.ENGINE_FOLDER / package, tmp_path / package)
    monkeypatch.setattr(linker, "ENGINE_FOLDER", tmp_path)
    fingerprint, sources = linker.fingerprint.__wrapped__, list(tmp_path.rglob("*.py"))
    seen = set(map(fingerprint, X86_TARGETS))
    for path in sources:
        path.write_text(path.read_text() + "\n")
        seen.add(fingerprint(X86_TARGETS[0]))
    assert len(seen) == len(X86_TARGETS) + len(sources) > 50


HASWELL = {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "bmi", "bmi2", "f16c"}
HASWELL |= {"fma", "lzcnt", "movbe"}
SKYLAKE = HASWELL | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@pytest.mark.parametrize(
    ("triple", "features", "name"),
    [
        ("x86_64-linux", set(), "sse2"),
        ("x86_64-linux", HASWELL - {"fma"}, "avx"),
        ("x86_64-linux", HASWELL | {"sse4a", "sha"}, "avx2"),
        ("x86_64-linux", HASWELL | {"avx512f", "avx512cd"}, "avx2"),
        ("x86_64-linux", HASWELL | {"avxvnni"}, "avx2-vnni"),
        ("x86_64-linux", SKYLAKE, "avx512"),
        ("x86_64-linux", SKYLAKE | {"avx512vnni", "avxvnni", "amx-tile"}, "avx512-vnni"),
        ("aarch64-linux", set(), "neon"),
        ("arm64-apple-darwin", {"dotprod"}, "neon-dot"),
        ("riscv64-linux", {"v"}, "portable"),
    ],
)
def test_a_cpu_gets_the_fastest_instruction_set_that_it_has(triple, features, name):
    assert best_target(triple, features).name == name
