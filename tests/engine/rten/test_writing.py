"""What `save` writes, what it rewrites on the way, and what it refuses."""

import hashlib
import os
import resource
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import tenserve
from tenserve_engine import EngineError, load
from tests.support.arrays import INT64_MAX, floats, normal
from tests.support.oracle import MODES, Case, assert_same, microsoft, parse, run_onnxruntime
from tests.support.rten import decode_upstream, describe, narrowed, rten_convert, save, verify

IMAGE, LINE = normal(1, 2, 6, 7), normal(1, 2, 9)


REWRITTEN = {
    "softmax-default-axis": Case("Softmax", [normal(2, 3, 4)], opset=13),
    "softmax-flattens": Case("Softmax", [normal(2, 3, 4)], opset=11),
    "log-softmax-flattens": Case("LogSoftmax", [normal(2, 3, 4)], {"axis": -3}, opset=11),
    "argmax-default-axis": Case("ArgMax", [normal(3, 4)]),
    "constant-of-shape-default": Case("ConstantOfShape", [np.array([2, 3])]),
    "clip-max-only": Case("Clip", [normal(9)], {"max": 0.1}, opset=7),
    "slice": Case(
        "Slice", [normal(4, 5)], {"starts": [1], "ends": [INT64_MAX], "axes": [1]}, opset=9
    ),
    "pad": Case("Pad", [normal(2, 2)], {"pads": [0, 1, 2, 0], "value": 3.0}, opset=9),
    "top-k": Case("TopK", [normal(2, 5)], {"k": 2}, opset=9, outputs=2),
    "split": Case("Split", [normal(5)], {"split": [2, 3]}, opset=11, outputs=2),
    "split-evenly": Case("Split", [normal(6)], opset=11, outputs=3),
    "squeeze": Case("Squeeze", [normal(1, 3, 1)], {"axes": [0]}, opset=11),
    "reduce": Case("ReduceSum", [normal(2, 3)], {"axes": [1]}, opset=11),
    "one-hot": Case("OneHot", [np.array([0, 2]), np.array(3), floats(0, 1)], opset=9),
    "dft": Case("DFT", [normal(1, 4, 3, 1)], opset=17),
    "upsample": Case("Upsample", [IMAGE], {"scales": [1.0, 1.0, 1.5, 2.0]}, opset=7),
    "resize-nearest": Case("Resize", [IMAGE, floats(1, 1, 0.6, 1.7)], opset=10),
    "resize-linear": Case("Resize", [IMAGE, floats(1, 1, 2, 0.6)], {"mode": "linear"}, opset=10),
    "cast-to-bool": Case("Cast", [floats(0.5, 0, -2, np.nan)], {"to": 9}),
    "cast-like-bool": Case("CastLike", [np.array([2, 0]), np.array(True)]),
    "same-lower": Case("Conv", [IMAGE, normal(3, 2, 2, 4)], {"auto_pad": "SAME_LOWER"}),
    "same-lower-strided": Case(
        "Conv", [IMAGE, normal(3, 2, 3, 2)], {"auto_pad": "SAME_LOWER", "strides": [2, 2]}
    ),
    "same-lower-transposed": Case(
        "ConvTranspose", [IMAGE, normal(2, 3, 3, 3)], {"auto_pad": "SAME_LOWER", "strides": [2, 2]}
    ),
    "valid": Case("MaxPool", [IMAGE], {"auto_pad": "VALID", "kernel_shape": [2, 2]}),
    "one-dimension": Case("Conv", [LINE, normal(3, 2, 3)]),
    "selu": Case("Selu", [normal(9)], opset=13),
    "lrn": Case("LRN", [normal(2, 7, 3, 2)], {"size": 3, "alpha": 0.5}),
    "space-to-depth": Case("SpaceToDepth", [normal(2, 3, 4, 6)], {"blocksize": 2}, opset=13),
    "simplified-norm": Case("SimplifiedLayerNormalization", [normal(2, 8), normal(8)], opset=17),
    "bias-gelu": microsoft("BiasGelu", [normal(2, 4), normal(4)]),
    "fast-gelu": microsoft("FastGelu", [normal(2, 4)]),
}


@pytest.mark.parametrize("weights", [False, True], ids=["inputs", "weights"])
@pytest.mark.parametrize("case", REWRITTEN.values(), ids=REWRITTEN)
def test_rewrites_keep_the_answers(case, weights, tmp_path):
    case = Case(**vars(case) | {"constants": tuple(range(1, len(case.inputs))) if weights else ()})
    expected = narrowed(run_onnxruntime(case.model, case.feeds))
    assert_same(load(save(case.model, tmp_path)).run(case.feeds), expected)


def test_a_cast_to_float16_still_rounds(tmp_path):
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((halves[:-2] + halves[1:-1]) / 2, floats(65520, 3e38, np.nan))
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    case = Case("Cast", [np.concatenate([x, -x])], {"to": 10})
    with np.errstate(over="ignore"):
        expected = case.inputs[0].astype(np.float16).astype(np.float32)
    for mode in MODES.values():
        model = load(save(case.model, tmp_path), **mode)
        assert_same(model.run(case.feeds)["y0"], expected, rtol=0, atol=0)


def test_a_limit_beyond_int32_is_clamped(tmp_path):
    source = parse("""g (float[n] x) => (float[?] y) {
        one = Constant<value_ints = [1]>()
        zero = Constant<value_ints = [0]>()
        end = Constant<value_int = 9223372036854775807>()
        ends = Unsqueeze(end, zero)
        y = Slice(x, one, ends)
    }""")
    assert load(save(source, tmp_path)).run({"x": floats(1, 2, 3)})["y"].tolist() == [2, 3]


def test_unnamed_nodes_and_sizes_get_names_of_their_own(tmp_path):
    body = "u = Unsqueeze<axes = [0]>(x) y = Unsqueeze<axes = [0]>(u)"
    path = save(parse(f"g (float[?, ?, size_0] x) => (float[] y) {{ {body} }}", opset=11), tmp_path)
    [(_, x)] = describe(path.read_bytes())["graph"]["inputs"]
    assert [size["name"] for size in x["shape"]] == [b"size_1", b"size_2", b"size_0"]
    assert load(path).run({"x": normal(2, 3, 4)})["y"].shape == (1, 1, 2, 3, 4)


def test_subgraphs_own_their_outputs_and_capture_no_unnamed_value(tmp_path):
    source = parse(
        """g (bool c, float[2] x) => (float[2] a, float[2] b, float[2] w) {
            a, b = If(c) <
                then_branch = t () => (float[2] r, float[2] r) { r = Clip(x, "", top) },
                else_branch = e () => (float[2] x, float[2] w) { }>
        }""",
        w=floats(5, 6),
        top=np.float32(1),
    )
    path = save(source, tmp_path)
    branches = describe(path.read_bytes())["graph"]["operators"][0]["attributes"][1]
    assert branches["thenBranch"]["captures"] == [b"top", b"x"]
    for branch in branches.values():
        produced = {name for node in branch["operators"] for name in node["outputs"]}
        assert set(branch["outputs"]) == produced
        assert len(produced) == 2
    for condition in True, False:
        feeds = {"c": np.array(condition), "x": floats(0, 2)}
        assert_same(load(path).run(feeds), load(source).run(feeds))


@pytest.mark.parametrize("version", [1, 2])
def test_agrees_with_the_converter_field_for_field(sample, feeds, version, tmp_path):
    ours = save(sample, tmp_path, version=version)
    theirs = rten_convert(sample, tmp_path, *["--v1"] * (version == 1))
    assert describe(ours.read_bytes()) == describe(theirs.read_bytes())
    assert_same(load(ours).run(feeds), narrowed(run_onnxruntime(sample, feeds)))


def test_a_file_can_be_saved_over_itself_and_keeps_its_metadata(sample, feeds, tmp_path):
    path = save(sample, tmp_path, metadata={"license": "MIT", "description": "naïve"})
    model = load(path)
    model.save(path, version=1, metadata={"commit": "abc"})
    assert_same(load(path).run(feeds), model.run(feeds), rtol=0, atol=0)
    metadata = decode_upstream(path.read_bytes())[0].metadata
    assert metadata.onnxHash.decode() == hashlib.sha256(sample).hexdigest()
    assert (metadata.license, metadata.commit) == (b"MIT", b"abc")
    assert load(path).metadata.description == "naïve"


def test_saving_leaves_the_model_as_it_was(tmp_path):
    case = REWRITTEN["pad"]
    model = load(case.model)
    model.save(tmp_path / "model.rten")
    assert_same(model.run(case.feeds), run_onnxruntime(case.model, case.feeds))


@pytest.fixture
def heavy():
    text = "g (int64[n] i) => (float16[n, 1024] y) { y = Gather(table, i) }"
    return load(parse(text, table=np.ones((4096, 1024), np.float16)))


@pytest.mark.parametrize("version", [1, 2])
def test_weights_are_streamed_and_aligned(heavy, version, tmp_path):
    path = tmp_path / "model.rten"
    tracemalloc.start()
    try:
        heavy.save(path, version=version)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    assert path.read_bytes().index(floats(1, 1).tobytes()) % 64 == 0


def test_a_failed_write_leaves_the_old_file_and_nothing_else(heavy, tmp_path):
    path = tmp_path / "model.rten"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 23, limits[1]))
    try:
        with pytest.raises(EngineError, match=r"cannot write .*model\.rten: File too large"):
            heavy.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def one_node(node, x="float[1, 1, h, w]", y="float[]", **weights):
    return parse(f"g ({x} x) => ({y} y) {{ [culprit] {node} }}", opset=19, **weights)


REFUSED = {
    "no such operator": one_node("y = Det(x)"),
    "no float64 values": one_node("y = Cast<to = 11>(x)", y="double[]"),
    "mode='cubic'": one_node('y = Resize<mode = "cubic">(x, "", s)', s=floats(1, 1, 2, 2)),
    "dilations": one_node("y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(x)"),
    "SAME_LOWER": one_node(
        'y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], auto_pad = "SAME_LOWER">(x)'
    ),
    "sequence_lens": one_node(
        'y = GRU<hidden_size = 1>(x, w, w, "", n)',
        "float[3, 1, 1]",
        w=normal(1, 3, 1),
        n=np.int32([2]),
    ),
    "1099511627776, beyond int32": one_node("y = Add(x, big)", "int64[2]", "int64[2]", big=2**40),
    "beyond int32": one_node("y = Max(x, big)", "int64[2]", "int64[2]", big=INT64_MAX),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refuses_what_the_format_cannot_say(reason, tmp_path):
    with pytest.raises(EngineError, match=f"'culprit'.*{reason}"):
        load(REFUSED[reason]).save(tmp_path / "model.rten")
    assert not list(tmp_path.iterdir())


def test_a_refusal_names_every_node_that_matters(tmp_path):
    source = parse("""g (float[2, 2] x, bool c) => (float a, float b) {
        [first] a = Det(x)
        [unused] u = Det(x)
        b = If(c) <then_branch = t () => (float r) { [second] r = Det(x) },
                   else_branch = e () => (float r) { r = Identity(a) }>
    }""")
    with pytest.raises(EngineError, match=r"(?s)'first'.*'second'") as caught:
        load(source).save(tmp_path / "model.rten")
    assert "unused" not in str(caught.value)


def test_refuses_an_operator_that_the_caller_replaced(tmp_path):
    model = load(one_node("y = Relu(x)"), custom_ops={"Relu": np.abs})
    with pytest.raises(EngineError, match=r"'culprit'.*custom operator"):
        model.save(tmp_path / "model.rten")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"version": 3}, "versions 1 and 2"),
        ({"metadata": {"licence": "MIT"}}, "'licence'.*license"),
        ({"metadata": {"run_id": 7}}, "must be text"),
        ({"metadata": {"run_id": "\udcff"}}, "UTF-8"),
    ],
)
def test_bad_arguments(sample, keywords, message, tmp_path):
    with pytest.raises(EngineError, match=message):
        load(sample).save(tmp_path / "model.rten", **keywords)


def test_only_a_file_is_replaced(sample, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path, tmp_path / "pipe":
        with pytest.raises(EngineError, match="not a regular file"):
            load(sample).save(path)


def test_the_verifier_notices_a_misaligned_buffer(sample, tmp_path):
    data = save(sample, tmp_path, version=1).read_bytes()
    root = int.from_bytes(data[:4], "little")
    with pytest.raises(AssertionError, match="4 bytes"):
        verify((root + 2).to_bytes(4, "little") + bytes(2) + data[4:])


@pytest.mark.parametrize("version", [1, 2])
def test_files_that_we_once_wrote_still_open(version):
    folder = Path(__file__).with_name("files")
    feeds = {"x": normal(2, 4), "ids": np.array([[1, 2], [7, 0]]), "go": np.array(True)}
    feeds["keep"] = np.array([[True], [False]])
    model = load(folder / f"sample-v{version}.rten")
    assert_same(model.run(feeds), narrowed(run_onnxruntime(folder / "sample.onnx", feeds)))
    assert model.metadata.properties["license"] == "CC0-1.0"


def test_the_demo_is_the_same_model_in_both_formats():
    demo = Path(tenserve.__file__).with_name("demo")
    source, twin = (demo / "digits.onnx").read_bytes(), load(demo / "digits-rten.rten")
    assert twin.metadata.properties["onnx_hash"] == hashlib.sha256(source).hexdigest()
    assert twin.metadata.description == onnx.load_from_string(source).doc_string
    feeds = {"pixels": abs(normal(20, 64)) * 5}
    assert_same(twin.run(feeds), narrowed(run_onnxruntime(source, feeds)))


@pytest.mark.parametrize(("opset", "shape"), [(13, (1, 2)), (29, (2,))])
def test_a_gemm_of_a_vector_keeps_its_opsets_rank(tmp_path, opset, shape):
    text = "g (float[3] x) => (y) { y = Gemm(x, w) }"
    load(parse(text, opset, w=np.ones((3, 2), np.float32))).save(tmp_path / "m.rten")
    assert load(tmp_path / "m.rten").run({"x": np.ones(3, np.float32)})["y"].shape == shape


@pytest.mark.parametrize("opset", [18, 19])
@pytest.mark.parametrize("top", [0, 1])
def test_an_average_that_overhangs_keeps_its_opsets_divisor(tmp_path, opset, top):
    source = parse(
        f"""g (float[1, 2, h, w] x) => (float[1, 2, ?, ?] y) {{
            y = AveragePool<kernel_shape = [4, 2], strides = [3, 2], pads = [{top}, 0, 0, 0],
                            count_include_pad = 1>(x)
        }}""",
        opset,
    )
    converted = load(save(source, tmp_path))
    for height in (2, 7):
        feeds = {"x": normal(1, 2, height, 4)}
        assert_same(converted.run(feeds), run_onnxruntime(source, feeds))
