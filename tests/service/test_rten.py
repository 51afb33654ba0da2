"""One client, unchanged, against a model in either format."""

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.oracle import assert_same, parse
from tests.support.rten import narrowed, rten_convert
from tests.support.server import PATIENCE, serving
from tests.support.silero import assert_follows_stream, silero_pair

MASKED = """g (int64[batch, 2] ids, bool[batch, 2] keep) => (int64[batch, 2] kept) {
    kept = Where(keep, ids, padding)
}"""
FEEDS = {"ids": np.array([[5, -(2**31)], [7, 8]]), "keep": np.array([[True, True], [False, True]])}


@pytest.fixture(scope="module")
def silero(tmp_path_factory):
    return silero_pair(tmp_path_factory.mktemp("silero"))


@pytest.fixture(scope="module")
def client(silero, tmp_path_factory):
    masked = rten_convert(parse(MASKED, padding=-1), tmp_path_factory.mktemp("masked"))
    twin = masked.with_name("source.onnx")
    with (
        serving(f"silero={silero[1]}", f"masked={masked}", f"twin={twin}") as server,
        triton.InferenceServerClient(server.address, network_timeout=PATIENCE) as client,
    ):
        yield client


def infer(client, model, feeds, binary=True):
    inputs = [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in feeds.items()
    ]
    result = client.infer(model, inputs)
    return {
        item["name"]: result.as_numpy(item["name"]) for item in result.get_response()["outputs"]
    }


@pytest.mark.parametrize("rate", [8000, 16000])
def test_silero_over_a_stream(client, silero, rate):
    assert_follows_stream(silero[0], rate, lambda feeds: infer(client, "silero", feeds))


def test_metadata_says_int32(client):
    metadata = client.get_model_metadata("masked")
    assert [item["datatype"] for item in metadata["inputs"] + metadata["outputs"]] == ["INT32"] * 3


@pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])
def test_takes_the_types_of_its_twin_if_they_fit(client, binary):
    expected = narrowed(infer(client, "twin", FEEDS, binary))
    for feeds in FEEDS, narrowed(FEEDS):
        assert_same(infer(client, "masked", feeds, binary), expected)
    with pytest.raises(InferenceServerException, match=r"400.*'ids'.*-2147483649"):
        infer(client, "masked", FEEDS | {"ids": FEEDS["ids"] - 1}, binary)
