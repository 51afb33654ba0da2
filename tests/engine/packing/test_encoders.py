import gc
from itertools import product

import numpy as np
import pytest

from tenserve_engine import InputError, MemoryLimitExceeded, RunCancelled, RunOptions, load
from tests.support.encoders import POSITIONS, VOCABULARY, encoder, request_of
from tests.support.oracle import MODES, assert_same, in_every_mode, parse, run_onnxruntime
from tests.support.packing import assert_solo_answers, packed_steps
from tests.support.resources import mappings_under
from tests.support.zoo import model_folder

SIZES = [(1, 5), (3, 4), (1, 1), (2, 2), (1, 70), (2, 131), (1, 9)]
FORMS = {
    "bert": {},
    "distilbert": {"mask": "expanded", "embedding": "ranged", "head": "classifier"},
    "mpnet": {"mask": "relative", "embedding": "counted", "head": "mean"},
    "causal": {"mask": "causal", "head": "tagger"},
    "unmasked": {"mask": "none"},
    "fused": {"attention": "vendor", "head": "classifier"},
    "fused-causal": {"attention": "vendor", "mask": "causal"},
    "standard": {"attention": "standard", "mask": "expanded", "head": "mean"},
    "unfused": {"attention": "capped", "head": "tagger"},
    "one-row": {"rows": 1, "mask": "relative", "head": "mean"},
}


def requests_of(sizes, seed, **keywords):
    rng = np.random.default_rng(seed)
    return [request_of(rows, length, rng, **keywords) for rows, length in sizes]


def sizes_for(form):
    return [(form.get("rows", rows), length) for rows, length in SIZES]


@in_every_mode
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_request_gets_its_solo_answer(form, mode):
    file, sizes = encoder(**form), sizes_for(form)
    model, requests = load(file, **mode), requests_of(sizes, 0)
    assert model.packing.packs, model.packing.reason
    assert_solo_answers(model, requests, requests_of(sizes, 1))
    assert_same(model.run_many(requests)[1], run_onnxruntime(file, requests[1]), atol=1e-4)


@pytest.mark.parametrize("name", [name for name in FORMS if name != "unfused"])
def test_layers_run_once_for_all_requests(name):
    model = load(encoder(**FORMS[name]))
    kinds = [step.op_type for step in packed_steps(model, requests_of(sizes_for(FORMS[name]), 0))]
    first, last = (index for index, kind in enumerate(kinds) if kind == "PackedAttention")
    assert {"ForEachRequest", "PackRequests"}.isdisjoint(kinds[first:last])


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("head", ["states", "mean"])
@pytest.mark.parametrize("attention", ["plain", "quantized"])
def test_dynamic_quantization_keeps_each_requests_own_range(attention, head, kernels):
    model = load(encoder(attention=attention, head=head, quantized=True), kernels=kernels)
    assert model.packing.packs and not model.batching.safe
    requests = requests_of(SIZES, 0)
    assert_solo_answers(model, requests, requests_of(SIZES, 1))
    assert "DynamicQuantizeSpans" in {step.op_type for step in packed_steps(model, requests)}


def test_answers_keep_their_bits_over_threads_replays_and_places_in_the_pass():
    model = load(encoder(mask="expanded"), kernels=True, threads=3)
    (kept,), expected = requests_of([(1, 150)], 0), None
    for threads, before, _ in product((1, 3), (1, 49, 99), range(3)):
        first, last = requests_of([(1, before), (1, 100 - before)], before)
        answer = model.run_many([first, kept, last], options=RunOptions(threads=threads))[1]
        expected = expected or model.run(kept)
        assert_same(answer, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "rounding"), [("minilm-fp32", 1e-5), ("minilm-int8", 0)])
def test_minilm(name, rounding):
    model = load(model_folder(name) / "model.onnx")
    assert model.packing.token_axes == dict.fromkeys((spec.name for spec in model.inputs), 1)
    sizes = [(1, 7), (2, 12), (1, 2), (1, 60)]
    real = {"vocabulary": 30000, "names": ["token_type_ids"]}
    requests = requests_of(sizes, 0, **real)
    assert_solo_answers(model, requests, requests_of(sizes, 1, **real), rounding)
    assert [step.op_type for step in packed_steps(model, requests)].count("PackedAttention") == 6


def test_tokens_are_counted_unless_a_request_must_run_alone():
    model = load(encoder())
    request, other = requests_of([(3, 4), (1, 6)], 0)
    broadcast = request | {"attention_mask": np.ones((1, 4), np.int64)}
    empty = {name: x[:0] for name, x in request.items()}
    requests = [request, broadcast, empty, other]
    assert list(map(model.packing.tokens, requests)) == [12, None, None, 6]
    assert model.packing.tokens({"input_ids": request["input_ids"]}) is None
    for answer, alone in zip(model.run_many(requests), map(model.run, requests), strict=True):
        assert_same(answer, alone)


def test_inputs_whose_dimensions_have_no_shared_names():
    text = "g (float[?, ?, 4] x, float[?, ?, 1] mask) => (y) { h = MatMul(x, w) y = Mul(h, mask) }"
    model = load(parse(text, w=np.eye(4, dtype=np.float32)))
    assert model.packing.token_axes == {"x": 1, "mask": 1}
    requests = [{"x": np.ones((1, n, 4), "f"), "mask": np.full((1, n, 1), n, "f")} for n in (2, 3)]
    assert "ForEachRequest" not in {step.op_type for step in packed_steps(model, requests)}


def test_any_values_can_be_asked_for_and_are_the_callers_own():
    model, requests = load(encoder(mask="relative")), requests_of([(1, 3), (2, 5), (1, 3)], 0)
    names = ["y", "scores1", "steps", "input_ids", "gain"]
    results = model.run_many(requests, outputs=names)
    for request, result in zip(requests, results, strict=True):
        assert list(result) == names
        assert_same(result, model.run(request, outputs=names))
        for value in result.values():
            value[...] = 0
    assert_same(model.run_many(requests, outputs=names)[2], model.run(requests[2], outputs=names))


def test_no_requests_and_one():
    model, (request,) = load(encoder()), requests_of([(1, 3)], 0)
    assert model.run_many([]) == []
    assert_same(model.run_many([request]), [model.run(request)], rtol=0, atol=0)
    with pytest.raises(InputError, match="a list of dicts"):
        model.run_many(request)


@in_every_mode
def test_a_bad_request_fails_the_call_as_it_would_fail_alone(mode):
    model = load(encoder(), **mode)
    good, long = requests_of([(1, 3), (1, POSITIONS + 1)], 0)
    with pytest.raises(InputError, match="broadcast"):
        model.run_many([good, long])
    with pytest.raises(InputError, match=f"Gather.*{VOCABULARY}"):
        model.run_many([good, good | {"input_ids": np.full((1, 3), VOCABULARY)}])
    with pytest.raises(InputError, match="attention_mask"):
        model.run_many([good, {"input_ids": good["input_ids"]}])


def test_options_hold_for_the_whole_pass():
    model, requests = load(encoder(), **MODES["optimized"]), requests_of([(1, 100)] * 20, 0)
    limited = RunOptions(memory_limit=1_000_000)
    model.run(requests[0], options=limited)
    with pytest.raises(MemoryLimitExceeded):
        model.run_many(requests, options=limited)
    with pytest.raises(RunCancelled):
        model.run_many(requests, options=RunOptions(cancelled=lambda: True))
    traced = model.run_many(requests[:2], options=RunOptions(trace_nan=True))
    assert [result.first_nan for result in traced] == [None, None]


REFUSALS = {
    "no operator multiplies by weights": "y = Relu(x)",
    "Conv node that produces 'y' may mix tokens": """
        channels = Transpose<perm = [0, 2, 1]>(x)
        y = Conv<pads = [1, 1]>(channels, filters)""",
    "Compress node that produces 'some' gives sizes that are known only at run time": """
        sums = ReduceSum<keepdims = 0>(x, outer)
        wanted = Cast<to = 9>(sums)
        some = Compress<axis = 1>(x, wanted)
        y = MatMul(some, w)""",
    "MatMul node that produces 'y' gives a result of fixed size": """
        sums = ReduceSum(x, leading)
        y = MatMul(sums, w)""",
}


@pytest.mark.parametrize(("reason", "body"), REFUSALS.items(), ids=REFUSALS)
def test_a_model_that_does_not_pack_says_why_and_runs_one_by_one(reason, body):
    weights = {"w": np.eye(4, dtype="f"), "filters": np.ones((2, 4, 3), "f")}
    weights |= {"outer": np.array([0, 2]), "leading": np.array([0, 1])}
    model = load(parse(f"g (float[b, s, 4] x) => (y) {{ {body} }}", **weights))
    assert not model.packing.packs and reason in model.packing.reason
    requests = [{"x": np.full((1, n, 4), n, "f")} for n in (3, 5)]
    assert model.packing.tokens(requests[0]) is None
    assert_same(model.run_many(requests), list(map(model.run, requests)), rtol=0, atol=0)


@pytest.mark.parametrize("packs", [True, False])
def test_closing_unmaps_the_file_without_a_collection(tmp_path, packs):
    convolution = "g (float[b, 32, s] x) => (y) { y = Conv(x, w) }"
    other = parse(convolution, w=np.ones((64, 32, 3), np.float32))
    (path := tmp_path / "m.onnx").write_bytes(encoder(mask="relative") if packs else other)
    gc.disable()
    try:
        model = load(path)
        model.prepare(packed=True)
        assert model.packing.packs == packs and mappings_under(tmp_path)
        model.close()
        assert not mappings_under(tmp_path)
    finally:
        gc.enable()
