"""What `import tenserve_engine` offers, and how `load` and `describe` treat their arguments."""

import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest

import tenserve_engine
from tenserve_engine import LoadError, UnsupportedOperators, describe, load
from tests.support.arrays import normal
from tests.support.oracle import parse
from tests.support.resources import mappings_under

RELU = parse("g (float[n] x) => (float[n] y) { y = Relu(x) }")


def test_a_star_import_gives_these_names():
    assert tenserve_engine.__all__ == [
        "Batching",
        "Description",
        "EngineError",
        "InputError",
        "LoadError",
        "Metadata",
        "Model",
        "NanOrigin",
        "NodeInfo",
        "NodeTime",
        "Nodes",
        "RunCancelled",
        "RunOptions",
        "RunResult",
        "UnsupportedOperators",
        "ValueSpec",
        "available_threads",
        "backend",
        "describe",
        "load",
    ]
    assert all(hasattr(tenserve_engine, name) for name in tenserve_engine.__all__)


def test_importing_leaves_the_backend_and_the_compiler_for_later():
    code = (
        "import sys, tenserve_engine; print({'tenserve_engine.backend', 'numba'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("model", "keywords", "error", "message"),
    [
        (RELU, {"threads": 0}, ValueError, "threads must be"),
        (RELU, {"threads": "2"}, ValueError, "threads must be"),
        (RELU, {"optimize": "no"}, TypeError, "optimize must be"),
        (RELU, {"kernels": "auto"}, TypeError, "kernels must be"),
        (RELU, {"allowed_ops": "Relu"}, TypeError, r"such as \['Relu'\]"),
        (3, {}, TypeError, "path or bytes, but got int"),
        (onnx.load_from_string(RELU), {}, TypeError, "SerializeToString"),
    ],
    ids=lambda item: "" if isinstance(item, bytes) else None,
)
def test_load_refuses_bad_arguments(model, keywords, error, message):
    with pytest.raises(error, match=message):
        load(model, **keywords)


def test_a_mutable_buffer_is_copied():
    buffer = bytearray(parse("g (float[512] x) => (y) { y = Add(x, w) }", w=np.ones(512, "f")))
    model = load(buffer)
    buffer[:] = bytes(len(buffer))
    assert model.run({"x": np.ones(512, "f")})["y"].tolist() == [2] * 512


def test_describe_lists_every_unsupported_operator():
    text = "g (float[n] x) => (float[n] y) { a = acme.Foo(x) b = Relu(a) y = acme.Bar(b) }"
    data = parse(text, domains={"acme": 1})
    with pytest.raises(UnsupportedOperators) as refusal:
        load(data)
    description = describe(data)
    assert description.problem == str(refusal.value)
    assert description.unsupported_operators == refusal.value.operators
    assert len(description.unsupported_operators) == 2
    assert [str(spec) for spec in description.inputs + description.outputs] == ["float32[n]"] * 2
    assert description.metadata.operator_counts == {"acme.Foo": 1, "Relu": 1, "acme.Bar": 1}


def test_describe_reports_other_problems_and_raises_only_for_unreadable_files():
    assert describe(RELU).problem is None
    assert "slope" in describe(parse("g (float x) => (y) { y = Relu<slope=1>(x) }")).problem
    with pytest.raises(LoadError):
        describe(b"not a model")


def test_dropping_a_model_frees_it_and_its_mapping(tmp_path):
    path = tmp_path / "dropped.onnx"
    path.write_bytes(parse("g (float[n, 99] x) => (y) { y = MatMul(x, w) }", w=normal(99, 99)))
    model = load(path)
    model.run(model.example_inputs())
    assert list(model.nodes) and model.metadata and model.batching and model.outputs
    assert mappings_under(tmp_path)

    reference = weakref.ref(model)
    del model
    assert reference() is None
    assert not mappings_under(tmp_path)
