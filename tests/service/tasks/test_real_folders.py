"""Real models, against the libraries that they come from.

Only MiniLM needs no torch. `export_folders.py` makes the others.
"""

import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cohere
import numpy as np
import openai
import pytest

import tenserve
from tests.service.tasks.export_folders import ORACLES
from tests.support.server import serving
from tests.support.task_samples import PAIRS, QUERY, TEXTS, pictures

FOLDERS = os.environ.get("TENSERVE_TEST_FOLDERS")
MINILM = "hf://Xenova/all-MiniLM-L6-v2"
# What sentence-transformers gives for `TEXTS`, with a limit of 512 tokens.
MINILM_VECTORS = Path(__file__).with_name("minilm_vectors.npy")


def embed(server, model, **extra):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        reply = client.embeddings.create(model=model, input=TEXTS, extra_body=extra)
    assert reply.truncated == [len(TEXTS) - 1]
    return [item.embedding for item in reply.data]


@pytest.fixture(scope="module")
def minilm():
    with serving(MINILM) as server:
        yield server


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"])
def test_a_model_on_the_hub_embeds_as_sentence_transformers_does(minilm, name):
    np.testing.assert_allclose(embed(minilm, name), np.load(MINILM_VECTORS), atol=1e-5)


def test_texts_of_mixed_lengths_get_their_solo_answers_under_load(minilm):
    texts = [" ".join(TEXTS[-1].split()[start : start * 4 + 1]) for start in range(24)]
    with tenserve.Client(minilm.url) as client, ThreadPoolExecutor(8) as pool:
        alone = [client.embed("all-MiniLM-L6-v2", text) for text in texts]
        together = list(pool.map(client.embed, ["all-MiniLM-L6-v2"] * len(texts), texts))
        listed = client.embed("all-MiniLM-L6-v2", texts)
    np.testing.assert_allclose([together, listed], [alone, alone], atol=1e-5)


def check_embedder(server, name, oracle):
    found = embed(server, name, prompt_name=oracle["prompt_name"])
    np.testing.assert_allclose(found, oracle["vectors"], atol=1e-3)


def check_reranker(server, name, oracle):
    expected = 1 / (1 + np.exp(-np.array(oracle["logits"])))
    for client in (cohere.Client, cohere.ClientV2):
        reply = client("unused", base_url=server.url).rerank(
            model=name, query=QUERY, documents=TEXTS
        )
        order = [result.index for result in reply.results]
        assert order == np.argsort(-expected[: len(TEXTS)]).tolist()
        scores = np.array([result.relevance_score for result in reply.results])
        np.testing.assert_allclose(scores, expected[order], atol=1e-3)
        # Most scores are below 1e-3. The fused file approximates GELU, which moves them by 0.3%.
        np.testing.assert_allclose(scores, expected[order], rtol=1e-2 if "O3" in name else 1e-3)
    results = classify(server, name, json={"inputs": PAIRS})
    scores = [best["score"] for (best,) in results]
    np.testing.assert_allclose(scores, expected[len(TEXTS) :], atol=1e-3)


def check_sentiment(server, name, oracle):
    results = classify(server, name, json={"inputs": TEXTS + PAIRS})
    assert results == [
        [pytest.approx(each, abs=1e-3) for each in best] for best in oracle["results"]
    ]


def check_entities(server, name, oracle):
    results = classify(server, name, json={"inputs": TEXTS})
    for text, found, expected in zip(TEXTS, results, oracle["results"], strict=True):
        assert found == [
            {
                "label": entity["entity_group"],
                "score": pytest.approx(entity["score"], abs=1e-3),
                "text": text[entity["start"] : entity["end"]],
                "start": entity["start"],
                "end": entity["end"],
            }
            for entity in expected
        ]


def check_images(server, name, oracle):
    files = pictures()
    results = classify(server, name, files=files)
    inputs = [base64.b64encode(files["turned.jpg"]).decode()]
    assert classify(server, name, json={"inputs": inputs})[0][0]["label"] == results[1][0]["label"]
    for found, expected in zip(results, oracle["results"], strict=True):
        assert found == [pytest.approx(each, abs=1e-3) for each in expected[:5]]


def classify(server, name, **content):
    return (
        server.http.post(f"/v2/models/{name}/classify", **content)
        .raise_for_status()
        .json()["results"]
    )


CHECKS = {
    "embedding": check_embedder,
    "rerank": check_reranker,
    "classification": check_sentiment,
    "entities": check_entities,
    "image-classification": check_images,
}


@pytest.mark.skipif(not FOLDERS, reason="TENSERVE_TEST_FOLDERS names no exported folders")
@pytest.mark.parametrize("name", ORACLES)
def test_an_exported_folder_answers_as_its_library_does(name):
    folder = Path(FOLDERS, name)
    with serving(folder) as server:
        task = server.http.get(f"/v2/models/{name}").json()["task"]["name"]
        CHECKS[task](server, name, json.loads((folder / "oracle.json").read_text()))
