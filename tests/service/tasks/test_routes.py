"""The routes of tasks on tiny folders, through the official clients and plain HTTP."""

import asyncio
import base64
import inspect
import json
import math
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import cohere
import numpy as np
import openai
import pytest
from PIL import Image

import tenserve
from tests.support.calls import statistics
from tests.support.pipelines import RECORDS, as_csv
from tests.support.server import serving, wait_until
from tests.support.task_folders import FOLDERS, ID, LIMIT, STATES, modules, write_folder
from tests.support.task_samples import saved

LONG = "good " * 40


def vector_of(*words):
    mean = STATES[[ID[word] for word in ("[CLS]", *words, "[SEP]")]].mean(0)
    return mean / np.linalg.norm(mean)


def flag(top="red", bottom="blue"):
    image = Image.new("RGB", (32, 32), bottom)
    image.paste(top, (0, 0, 32, 20))
    return image


def post(server, path, status=200, **content):
    response = server.http.post(path if path[0] == "/" else f"/v2/models/{path}", **content)
    assert response.status_code == status, response.text
    return response.json()


@pytest.fixture(scope="module")
def openai_client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_openai_embeds(openai_client, options):
    texts = ["A good film", "Café", "🎉", "", LONG]
    reply = openai_client.embeddings.create(model="embedder", input=texts, **options)
    words = [["a", "good", "film"], ["cafe"], ["[UNK]"], [], ["good"] * (LIMIT - 2)]
    found = [item.embedding for item in reply.data]
    np.testing.assert_allclose(found, [vector_of(*each) for each in words], atol=1e-6)
    assert [item.index for item in reply.data] == [0, 1, 2, 3, 4]
    assert (reply.usage.prompt_tokens, reply.truncated) == (5 + 3 + 3 + 2 + LIMIT, [4])


def test_dimensions_prompts_and_the_models_own_ids(openai_client):
    def embed(text, **options):
        return (
            openai_client.embeddings.create(model="embedder", input=text, **options)
            .data[0]
            .embedding
        )

    cut = vector_of("a")[:2]
    assert embed("a", dimensions=2) == pytest.approx(cut / np.linalg.norm(cut))
    prompted = embed("a", extra_body={"prompt_name": "query"})
    assert prompted == pytest.approx(vector_of("query", ":", "a"), abs=1e-6)
    assert embed([ID["[CLS]"], ID["a"], ID["[SEP]"]]) == embed("a")


EMBEDDING_REFUSALS = {
    "check_embedding_ctx_length=False": {"input": [[9, 5, 7]]},
    "input 1 is longer than the model's limit of 16": {"input": ["a", LONG], "truncate": False},
    "input 99 is longer": {"model": "strict", "input": ["a"] * 99 + [LONG]},
    "must hold 1 to 2048 items, but holds 0": {"input": []},
    "but holds 2049": {"input": ["a"] * 2049},
    "mixes the two": {"input": ["a", 1]},
    "the model's vectors have 4": {"dimensions": 5},
    "the model has 'query'": {"prompt_name": "passage"},
    "at `$.input[0]`": {"input": [None]},
    "its task is classification": {"model": "sentiment"},
    "takes tensors": {"model": "churn"},
    "tokenizer.json is not a usable tokenizer": {"model": "broken"},
}


@pytest.mark.parametrize("cause", EMBEDDING_REFUSALS)
def test_openai_is_told_what_is_wrong(openai_client, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        openai_client.embeddings.create(
            model="embedder", input="a", extra_body=EMBEDDING_REFUSALS[cause]
        )
    assert cause in caught.value.body["message"]
    assert caught.value.type == "invalid_request_error"


def test_openai_lists_models(openai_client):
    assert {"embedder", "churn"} <= {model.id for model in openai_client.models.list()}
    assert openai_client.models.retrieve("strict").id == "model_quantized"
    with pytest.raises(openai.NotFoundError) as caught:
        openai_client.embeddings.create(model="text-embedding-3-small", input="a")
    assert caught.value.code == "model_not_found"


def test_many_texts_keep_their_order(server):
    counts = [index % 17 for index in range(2048)]
    asked = {"model": "embedder", "input": ["good " * count for count in counts]}
    reply = post(server, "/v1/embeddings", json=asked)
    expected = [vector_of(*["good"] * min(count, LIMIT - 2)) for count in counts]
    np.testing.assert_allclose([item["embedding"] for item in reply["data"]], expected, atol=1e-6)
    assert reply["truncated"] == [index for index, count in enumerate(counts) if count > LIMIT - 2]


def test_a_long_request_is_queued_a_window_at_a_time_and_short_ones_go_between(folders):
    """Were it queued whole, the queue would be full, and a short request refused."""
    options = ("--threads", 1, "--max-queue-size", 20, "--batch-delay-ms", 5)
    with serving(folders / "embedder", *options) as server, ThreadPoolExecutor(1) as pool:
        asked = {"model": "embedder", "input": [LONG] * 2048}
        long = pool.submit(post, server, "/v1/embeddings", json=asked)
        wait_until(lambda: statistics(server, "embedder")["execution_count"], "the first window")
        while not long.done():
            post(server, "/v1/embeddings", json=asked | {"input": "a"})
        assert len(long.result()["data"]) == 2048
        batches = statistics(server, "embedder")["batch_stats"]
        assert max(batch["batch_size"] for batch in batches) <= 20


def test_cohere_reranks(server):
    documents = ["bad", "love", "a", "love love", "good"]
    first = cohere.Client("unused", base_url=server.url)
    reply = first.rerank(
        query="a", documents=[{"text": x} for x in documents], return_documents=True
    )
    # The two best scores are both 1.0, so only their logits can order them.
    assert [result.document.text for result in reply.results] == [
        "love love",
        "love",
        "good",
        "a",
        "bad",
    ]
    scores = [result.relevance_score for result in reply.results]
    assert scores == pytest.approx([1, 1, 1 / (1 + math.exp(-2)), 0.5, 1 / (1 + math.exp(2))])

    second = cohere.ClientV2("unused", base_url=server.url)
    asked = {"model": "reranker", "query": "a", "documents": ["bad love", "good"], "top_n": 1}
    assert [result.index for result in second.rerank(**asked).results] == [0]
    assert [result.index for result in second.rerank(**asked, max_tokens_per_doc=1).results] == [1]
    assert "document" not in post(server, "/v2/rerank", json=asked)["results"][0]
    with pytest.raises(cohere.BadRequestError) as caught:
        second.rerank(**asked | {"model": "embedder"})
    assert caught.value.body == {"message": "model 'embedder' cannot rerank: its task is embedding"}


def test_texts_and_pairs_are_classified(server):
    reply = post(server, "sentiment/classify", json={"inputs": ["good", ["good", "bad"], LONG]})
    sure = 1 / (1 + math.exp(-1))
    assert reply["results"][:2] == [
        [
            {"label": "POSITIVE", "score": pytest.approx(sure)},
            {"label": "NEGATIVE", "score": pytest.approx(1 - sure)},
        ],
        [
            {"label": "NEGATIVE", "score": pytest.approx(sure)},
            {"label": "POSITIVE", "score": pytest.approx(1 - sure)},
        ],
    ]
    assert reply["truncated"] == [2]
    one = post(server, "sentiment/versions/1/classify", json={"inputs": "bad", "top_k": 1})
    assert one == {"results": [[{"label": "NEGATIVE", "score": pytest.approx(sure)}]]}


def test_entities_are_whole(server):
    reply = post(server, "tagger/classify", json={"inputs": ["🎉 Ada  Lovelace, in PARÍS", "a"]})
    ada, love, paris = (math.exp(logit) / (math.exp(logit) + 3) for logit in (4, 2, 3))
    assert reply["results"] == [
        [
            {
                "label": "PER",
                "score": pytest.approx((ada + love) / 2),
                "text": "Ada  Lovelace",
                "start": 2,
                "end": 15,
            },
            {
                "label": "LOC",
                "score": pytest.approx(paris),
                "text": "PARÍS",
                "start": 20,
                "end": 25,
            },
        ],
        [],
    ]


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 3
    return saved(flag().rotate(180), kind, exif=exif)


RED_ON_TOP = {
    **{f"{kind} turned by its EXIF": turned(kind) for kind in ("JPEG", "PNG", "WEBP")},
    "CMYK": saved(flag().convert("CMYK"), "JPEG"),
    "alpha": saved(flag().convert("RGBA"), "PNG"),
    "palette": saved(flag().convert("P"), "PNG", transparency=bytes(range(200))),
    "animation": saved(flag(), "WEBP", save_all=True, append_images=[flag("blue", "red")]),
}


@pytest.mark.parametrize("file", RED_ON_TOP.values(), ids=RED_ON_TOP)
def test_a_picture_is_the_body(server, file):
    ((best,),) = post(server, "colours/classify?top_k=1", content=file)["results"]
    assert best == {
        "label": "red",
        "score": pytest.approx(math.exp(2) / (math.exp(2) + 2), abs=0.02),
    }


def test_pictures_come_as_a_form_or_in_base64(server):
    red, blue = saved(flag(), "PNG"), saved(flag("blue", "red"), "JPEG")
    texts = [
        base64.encodebytes(red).decode(),
        f"data:image/jpeg;base64,{base64.b64encode(blue).decode()}",
    ]
    for content in (
        {"files": [("file", ("a.png", red)), ("other", (None, blue))], "data": {"top_k": "1"}},
        {"json": {"inputs": texts, "top_k": 1}},
    ):
        results = post(server, "colours/classify", **content)["results"]
        assert [[best["label"] for best in result] for result in results] == [["red"], ["blue"]]


def huge_png():
    return saved(Image.new("1", (9000, 9000)), "PNG")


FORM = {"content-type": "multipart/form-data; boundary=x"}
CLASSIFY_REFUSALS = {
    "is a URL, which is never fetched": (
        "colours",
        {"json": {"inputs": ["http://127.0.0.1:9/a.png"]}},
    ),
    "must be an image in base64": ("colours", {"json": {"inputs": ["a cat!"]}}),
    "is not a JPEG, PNG or WebP file": ("colours", {"files": {"file": saved(flag(), "GIF")}}),
    "image 0 is not a JPEG": ("colours", {"content": saved(flag(), "BMP")}),
    "image 0 is damaged": ("colours", {"content": saved(flag(), "PNG")[:60]}),
    "is cut short": ("colours", {"content": b"--x\r\n", "headers": FORM}),
    "form cannot be read": ("colours", {"content": b"--x\r\nno header\r\n", "headers": FORM}),
    "it looks like a PNG image": ("sentiment", {"content": saved(flag(), "PNG")}),
    "at `$.inputs[0]`": ("sentiment", {"json": {"inputs": [["a", "b", "c"]]}}),
    "at `$.top_k`": ("sentiment", {"json": {"inputs": ["a"], "top_k": 0}}),
    "entities are found in one text": ("tagger", {"json": {"inputs": [["a", "b"]]}}),
    "its task is embedding": ("embedder", {"json": {"inputs": ["a"]}}),
}


@pytest.mark.parametrize("cause", CLASSIFY_REFUSALS)
def test_classify_names_what_is_wrong(server, cause):
    model, content = CLASSIFY_REFUSALS[cause]
    assert cause in post(server, f"{model}/classify", 400, **content)["error"]


def test_limits_hold_for_tasks(server):
    assert "max_image_pixels" in post(server, "colours/classify", 413, content=huge_png())["error"]
    post(
        server,
        "sentiment/classify",
        504,
        json={"inputs": [LONG] * 99, "parameters": {"timeout": 1}},
    )


def test_records_give_scikit_learns_scores(server, pipeline):
    _, labels, scores = pipeline
    for content, repeats in (
        ({"json": {"instances": RECORDS}}, 1),
        ({"json": {"instances": RECORDS * 500}}, 500),
        ({"content": as_csv().encode("utf-8-sig"), "headers": {"content-type": "text/csv"}}, 1),
        (
            {
                "content": as_csv().encode("cp850"),
                "headers": {"content-type": "Text/CSV; charset=cp850"},
            },
            1,
        ),
    ):
        predictions = post(server, "churn/predict", **content)["predictions"]
        assert [row["output_label"] for row in predictions] == labels * repeats
        found = [list(row["output_probability"].values()) for row in predictions]
        np.testing.assert_allclose(found, np.tile(scores, (repeats, 1)), atol=1e-6)
    asked = {"instances": RECORDS[:1], "outputs": ["output_label"], "id": "7"}
    assert post(server, "churn/predict", json=asked) == {
        "predictions": [{"output_label": labels[0]}],
        "id": "7",
    }
    slip = post(server, "churn/predict", json={"instances": [RECORDS[0] | {"plan": "Gold."}]})
    assert slip["warning"].endswith("column 'plan': the model knows 'gold', but not 'Gold.'")
    assert post(server, "churn/predict", json={"instances": []}) == {"predictions": []}
    assert (
        "not both"
        in post(server, "churn/predict", 400, json={"instances": [], "inputs": {}})["error"]
    )
    assert (
        "takes no records"
        in post(server, "colours/predict", 400, json={"instances": [[1]]})["error"]
    )


def test_the_metadata_the_index_and_the_log_say_what_a_folder_gives(server):
    task = server.http.get("/v2/models/embedder").json()["task"]
    assert (task["name"], task["pooling"], task["pooling_assumed"]) == ("embedding", "mean", True)
    assert "folder of embedder does not say how to pool" in server.log
    assert server.http.get("/v2/models/churn").json()["columns"][3] == {
        "name": "Home_City",
        "type": "text",
    }

    (entry,) = [
        entry for entry in post(server, "/v2/repository/index") if entry["name"] == "broken"
    ]
    assert (entry["state"], "tokenizer.json" in entry["reason"]) == ("READY", True)
    tensors = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], ((1,),))
    outputs = post(server, "broken/predict", json={"inputs": tensors})["outputs"]
    np.testing.assert_allclose(outputs["last_hidden_state"], [STATES[1:2]])


def test_the_documented_examples_work(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    for path in ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/v2/models/{name}/classify"):
        operation = paths[path]["post"]
        names = {each["name"]: each.get("example") for each in operation["parameters"]}
        example = operation["requestBody"]["content"]["application/json"]["example"]
        post(server, path.format(**names), json=example)


def test_side_files_are_watched_and_the_key_guards_tasks(tmp_path):
    model, files = FOLDERS["embedder"]
    pooling = {"modules.json": modules("Pooling"), "1_Pooling/config.json": {"pooling_mode": "cls"}}
    write_folder(tmp_path / "m", model, files | pooling, "onnx/model.onnx")
    options = ("--watch", "--watch-interval", 0.05, "--api-key", "secret")
    with (
        serving(tmp_path, *options) as server,
        tenserve.Client(server.url, api_key="secret") as client,
    ):
        np.testing.assert_equal(client.embed("m", "a"), STATES[ID["[CLS]"]])
        (tmp_path / "m/1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "lasttoken"}))
        wait_until(lambda: (client.embed("m", "a") == STATES[ID["[SEP]"]]).all(), "the new pooling")
        for path in ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/v2/models/m/classify"):
            post(server, path, 401, json={})
        with pytest.raises(openai.AuthenticationError) as caught:
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="wrong").models.list()
        assert caught.value.code == "invalid_api_key"


@pytest.mark.parametrize("kind", [tenserve.Client, tenserve.AsyncClient])
def test_both_clients_do_every_task(server, pipeline, tmp_path, kind):
    (tmp_path / "rows.csv").write_text(as_csv(), "utf-8")
    (tmp_path / "flag.png").write_bytes(saved(flag(), "PNG"))

    async def done(result):
        return await result if inspect.isawaitable(result) else result

    async def check(client):
        with pytest.warns(UserWarning, match=r"inputs \[300\] were cut"):
            vectors = await done(client.embed("embedder", ["a"] * 300 + [LONG]))
        np.testing.assert_allclose(vectors[:300], [vector_of("a")] * 300, atol=1e-6)
        ranking = await done(client.rerank("reranker", "a", ["bad", "good"], top_n=1))
        assert [result["index"] for result in ranking] == [1]
        assert (await done(client.classify("sentiment", "good")))[0]["label"] == "POSITIVE"
        pictures = [tmp_path / "flag.png", saved(flag("blue"), "WEBP")]
        labelled = await done(client.classify("colours", pictures, top_k=1))
        assert [best["label"] for (best,) in labelled] == ["red", "blue"]
        from_database = [row | {"seen": date(2024, 5, 1), "paid": Decimal(5)} for row in RECORDS]
        for records in (RECORDS, from_database, tmp_path / "rows.csv"):
            with pytest.warns(UserWarning, match="knows 'basic', but not '=basic'"):
                predictions = await done(client.predict("churn", records))
            assert [row["output_label"] for row in predictions] == pipeline[1]
        inputs = {"pixel_values": np.ones((1, 3, 8, 8), np.float32)}
        assert (await done(client.infer("colours", inputs)))["logits"].tolist() == [[1, 1, 1]]
        with pytest.raises(tenserve.NotFound, match=r"^there is no model 'absent'"):
            await done(client.embed("absent", "a"))
        await done(client.close())

    asyncio.run(check(kind(server.url)))
