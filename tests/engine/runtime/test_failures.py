"""A failed run is blamed on the right party, and a long operator can be stopped."""

import itertools
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import pytest

from tenserve_engine import (
    EngineError,
    InputError,
    LoadError,
    MemoryLimitExceeded,
    OutOfMemory,
    RunCancelled,
    RunOptions,
    load,
)
from tenserve_engine.device.workspace import Workspace
from tenserve_engine.ops import BUILT_IN
from tests.engine.batching.rows_samples import SAMPLES
from tests.engine.ops.nn.sweeps import SWEEPS
from tests.support.arrays import normal
from tests.support.node_tests import node_tests
from tests.support.oracle import case, in_every_mode, microsoft, parse


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (MemoryError(), OutOfMemory, "node 'n' (Sin): out of memory"),
        (IndexError("ours"), EngineError, "node 'n' (Sin) failed: IndexError: ours"),
        (ZeroDivisionError("ours"), EngineError, "node 'n' (Sin) failed: ZeroDivisionError: ours"),
        (ValueError("ours"), EngineError, "node 'n' (Sin) failed: ValueError: ours"),
    ],
)
def test_whose_fault_an_exception_is(monkeypatch, fault, kind, message):
    def fail(x):
        raise fault

    sin = BUILT_IN.find("", "Sin", 17)
    monkeypatch.setitem(BUILT_IN._operators, ("", "Sin"), [replace(sin, function=fail)])
    model = load(parse("g (float[n] x) => (y) { [n] y = Sin(x) }"), optimize=False)
    with pytest.raises(EngineError) as error:
        model.run({"x": normal(2)})
    assert (type(error.value), str(error.value)) == (kind, message)


def test_a_value_error_may_be_caused_by_the_values_of_integers(monkeypatch):
    def fail(x):
        raise ValueError("numpy's")

    neg = BUILT_IN.find("", "Neg", 17)
    monkeypatch.setitem(BUILT_IN._operators, ("", "Neg"), [replace(neg, function=fail)])
    model = load(parse("g (int64[n] x) => (y) { y = Neg(x) }"), optimize=False)
    with pytest.raises(InputError, match=r"it cannot take int64\[2\]: numpy's"):
        model.run({"x": np.arange(2)})


def test_an_exception_in_a_kernel_is_the_engines_fault(monkeypatch):
    def fail(*_, **__):
        raise ValueError("ours")

    model = load(parse("g (float[n, 4] x) => (y) { y = Softmax(x) }"), kernels=True)
    model.prepare()
    monkeypatch.setattr(Workspace, "launch", fail)
    with pytest.raises(EngineError, match="failed: ValueError: ours") as error:
        model.run({"x": normal(2, 4)})
    assert not isinstance(error.value, InputError)


def test_a_result_too_large_for_the_host_is_not_the_callers_fault():
    model = load(parse("g (int64[1] n) => (y) { y = Range(zero, n, one) }", zero=0, one=1))
    with pytest.raises(OutOfMemory, match="Range"):
        model.run({"n": np.array([2**56])})
    with pytest.raises(MemoryLimitExceeded, match="Range"):
        model.run({"n": np.array([2**56])}, options=RunOptions(memory_limit=2**30))


@in_every_mode
def test_inputs_that_disagree_on_a_dimension_are_named(mode):
    text = """g (float[batch, tokens] ids, float[batch, tokens] mask, int64[batch] at) => (y, z) {
        y = Mul(ids, mask)
        z = Gather(table, at)
    }"""
    model = load(parse(text, table=normal(4)), **mode)
    feeds = {"ids": normal(2, 5), "mask": normal(2, 7), "at": np.array([0, 1])}
    expected = "inputs 'ids' and 'mask' disagree on dimension 'tokens', 5 against 7: the Mul node"
    with pytest.raises(InputError, match=expected):
        model.run(feeds)
    with pytest.raises(InputError, match=r"^the Gather node"):
        model.run(feeds | {"mask": normal(2, 5), "at": np.array([9])})


def damaged(x):
    """Versions of an input with another rank, another size, or extreme integers."""
    yield x[None]
    if x.ndim and x.size:
        yield from (x[0, ...], x.ravel()[0, ...], x[:0], x[..., :0], x[..., 1:], x.repeat(2, 0))
    if x.dtype.kind == "i" and x.itemsize >= 4:
        yield from (np.full_like(x, n) for n in (0, -100, 100, np.iinfo(x.dtype).max))


def one_model_for_each_operator(config):
    cases = [*SAMPLES, *(make(0) for make in SWEEPS.values())]
    models = [(c.model, list(c.feeds.values())) for c in cases if c.domain != "tenserve"]
    models += [(test.model, test.inputs) for test in node_tests(config.cache.mkdir("node-tests"))]
    found = {}
    for data, inputs in models:
        if all(isinstance(x, np.ndarray) and x.size < 5000 for x in inputs):
            proto = onnx.load_from_string(data)
            node, *others = proto.graph.node
            if not others and node.op_type != "Loop":
                found.setdefault((node.domain, node.op_type), (proto, inputs))
    return found.values()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_inputs_to_any_operator_are_the_callers_fault(pytestconfig):
    options, faults, refusals = RunOptions(memory_limit=2**24), set(), 0
    for proto, inputs in one_model_for_each_operator(pytestconfig):
        for value in proto.graph.input:
            value.type.tensor_type.ClearField("shape")
        with suppress(LoadError):
            model = load(proto.SerializeToString(), kernels=False)
            feeds = {spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}
            for name, x in feeds.items():
                for bad in damaged(x):
                    try:
                        model.run(feeds | {name: bad}, options=options)
                    except InputError:
                        refusals += 1
                    except EngineError as error:
                        faults.add(f"{name} of {bad.shape}: {error}")
    assert not faults
    assert refusals > 2000


def spread_boxes(count):
    corners = np.arange(count, dtype=np.float32)[None, :, None] * 2
    return corners + np.float32([0, 0, 1, 1])


WORDS = np.array(["a b"] * 200, object)
LONG_LOOPS = [
    case("NonMaxSuppression", [spread_boxes(100_000), normal(1, 1, 100_000), np.array([10**6])]),
    case("RoiAlign", [normal(1, 1, 4, 4), np.ones((200, 4), "f"), np.zeros(200, np.int64)]),
    case("MaxRoiPool", [normal(1, 1, 4, 4), np.zeros((200, 5), "f")], pooled_shape=[1, 1]),
    case("RNN", [normal(200, 1, 2), normal(1, 2, 2), normal(1, 2, 2)], hidden_size=2),
    case("ConvTranspose", [normal(1, 1, 20, 20), normal(1, 1, 15, 15)]),
    case("MaxPool", [normal(1, 1, 30, 30)], outputs=2, kernel_shape=[15, 15]),
    case("LRN", [normal(1, 400, 1, 1)], size=399),
    case("RegexFullMatch", [WORDS], pattern="a.*"),
    case("StringSplit", [WORDS], outputs=2),
    case("StringNormalizer", [WORDS], case_change_action="UPPER"),
    microsoft("Tokenizer", [WORDS], mark=0, mincharnum=1, pad_value="", separators=[" "]),
]


@pytest.mark.parametrize("long", LONG_LOOPS, ids=lambda long: long.op_type)
def test_an_operators_own_loop_notices_cancellation(long):
    asked = itertools.count()
    with pytest.raises(RunCancelled):
        load(long.model, kernels=False).run(
            long.feeds, options=RunOptions(cancelled=lambda: next(asked) > 20)
        )


def test_suppression_of_many_boxes_stops_at_the_deadline():
    with pytest.raises(RunCancelled, match="time limit"):
        load(LONG_LOOPS[0].model).run(LONG_LOOPS[0].feeds, options=RunOptions(timeout=0.05))
