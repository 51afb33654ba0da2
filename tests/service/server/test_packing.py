"""Tensor requests of unequal length share runs, and each caller gets its solo answer."""

import numpy as np
import pytest

import tenserve
from tenserve_engine import load
from tests.support.calls import at_once, predict, statistics
from tests.support.commands import command
from tests.support.encoders import POSITIONS, encoder, request_of
from tests.support.oracle import assert_same
from tests.support.server import PATIENCE, serving
from tests.support.small_models import full_batches
from tests.support.zoo import model_folder

MINILM = {"vocabulary": 30000, "names": ["token_type_ids"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    small = {
        "small": (encoder(mask="relative", embedding="counted"), full_batches(4)),
        "cut": (encoder(head="mean"), "max_batch_size = 4"),
        "whole": (encoder(quantized=True), "max_batch_size = 4"),
        "off": (encoder(), "batching = false"),
    }
    for name, (file, config) in small.items():
        (folder / f"{name}.onnx").write_bytes(file)
        (folder / f"{name}.toml").write_text(config)
    minilms = [model_folder(f"minilm-{kind}") for kind in ("fp32", "int8")]
    # With the kernels at hand, the server does not switch to them between two answers.
    for path in minilms:
        load(path / "model.onnx").prepare(packed=True)
    with serving(folder, *minilms, "--batch-delay-ms", 100, "--run-timeout", PATIENCE) as running:
        yield running


@pytest.fixture
def client(server):
    with tenserve.Client(server.url, timeout=PATIENCE, trust_env=False) as client:
        yield client


def merged(server, client, name, requests):
    """The answers of simultaneous callers, and the number of runs that they took."""
    before = statistics(server, name)["execution_count"]
    answers = at_once(lambda inputs: client.infer(name, inputs), requests)
    return answers, statistics(server, name)["execution_count"] - before


@pytest.mark.parametrize(("name", "rounding"), [("minilm-fp32", 1e-5), ("minilm-int8", 0)])
def test_mixed_lengths_get_their_solo_answers_whatever_their_neighbours(
    server, client, name, rounding
):
    rng = np.random.default_rng(0)
    sizes = [(1 + (length % 5 == 0), length) for length in (2, 3, 5, 8, 13, 20, 34, 55)]
    requests, others = ([request_of(*size, rng, **MINILM) for size in sizes] for _ in range(2))
    alone = [client.infer(name, inputs) for inputs in requests]

    answers, runs = merged(server, client, name, requests)
    assert runs < len(requests)
    assert_same(answers, alone, rtol=0, atol=rounding)
    kept, runs = merged(server, client, name, requests[::2] + others[1::2])
    assert runs < len(requests)
    assert_same(kept[:4], answers[::2], rtol=0, atol=0)


def test_any_lengths_and_rows_make_one_run(server, client):
    rng, engine = np.random.default_rng(0), load(encoder(mask="relative", embedding="counted"))
    requests = [request_of(*size, rng) for size in ((1, 9), (2, 4), (1, 1))]
    answers, runs = merged(server, client, "small", requests)
    assert runs == 1
    assert_same(answers, [dict(engine.run(inputs)) for inputs in requests])


def test_only_the_culprit_gets_the_error(server):
    rng = np.random.default_rng(0)
    requests = [request_of(1, length, rng) for length in (3, POSITIONS + 5, 4, 5)]
    responses = at_once(lambda inputs: predict(server, "small", inputs), requests)
    assert [response.status_code for response in responses] == [200, 400, 200, 200]


@pytest.mark.parametrize(
    ("name", "form", "is_cut"),
    [("cut", {"head": "mean"}, True), ("whole", {"quantized": True}, False)],
)
def test_a_large_request_is_cut_only_if_its_rows_are_apart(server, client, name, form, is_cut):
    rng, engine = np.random.default_rng(0), load(encoder(**form))
    requests = [request_of(*size, rng) for size in ((11, 12), (1, 3))]
    answers, runs = merged(server, client, name, requests)
    assert (runs > 2) == is_cut
    assert_same(answers, [dict(engine.run(inputs)) for inputs in requests])


@pytest.mark.parametrize(
    ("name", "batches", "packs"),
    [("minilm-fp32", True, True), ("minilm-int8", False, True), ("off", False, False)],
)
def test_the_metadata_gives_the_verdict(client, name, batches, packs):
    metadata = client.metadata(name)
    assert (metadata["batching"]["enabled"], metadata["packing"]["enabled"]) == (batches, packs)
    assert metadata["packing"]["packs"] and "each token" in metadata["packing"]["reason"]


def test_inspect_gives_the_verdict(tmp_path):
    (tmp_path / "m.onnx").write_bytes(encoder(quantized=True))
    result = command("inspect", tmp_path / "m.onnx")
    assert result.returncode == 0, result.stderr
    assert "Batching: off" in result.stdout and "Packing of unequal lengths: on" in result.stdout
