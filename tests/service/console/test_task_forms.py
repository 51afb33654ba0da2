"""The form of each task, against tiny models whose answers are known."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import button, choose_file, curl, forgive
from tests.support.decoders import Decoder
from tests.support.hostile import HTML
from tests.support.oracle import parse
from tests.support.server import serving
from tests.support.task_folders import write_folders

TEXTS = "Texts, one per line"
SUM = "g (float[n] age, float[n] income) => (float[n] total) { total = Add(age, income) }"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = write_folders(tmp_path_factory.mktemp("tasks"))
    (folder / "sum.onnx").write_bytes(parse(SUM))
    Decoder("genai", context=2**14).write(folder / "chat")
    Decoder().write(folder / "base")
    (folder / "base/tokenizer_config.json").write_text("{}")
    # Neither decoder has an end token, so an answer goes on until its limit.
    for name, file in [("chat", "genai_config.json"), ("base", "generation_config.json")]:
        path = folder / name / file
        path.write_text(path.read_text().replace('"eos_token_id": 2', '"eos_token_id": []'))
    with serving(folder, "--no-kernels") as server:
        yield server


def open_form(page, server, model):
    page.goto(f"{server.url}/#model={model}&tab=run")


def test_texts_get_their_similarities(tasks, page):
    open_form(page, tasks, "embedder")
    page.get_by_label(TEXTS).fill(f"good film\n\nbad cafe\n{HTML}")
    button(page, "Run").click()
    expect(page.locator(".similarities tbody th").last).to_have_text(f"3. {HTML}")
    vectors = np.array([item["embedding"] for item in json.loads(curl(page))["data"]])
    shown = np.array(page.locator(".similarities td").all_text_contents(), float)
    np.testing.assert_allclose(shown.reshape(3, 3), vectors @ vectors.T, atol=5.1e-4)
    expect(page.locator(".results")).to_contain_text("Cut at the limit of 16 tokens: text 3.")
    assert page.locator("main img").count() == 0

    page.get_by_role("radio", name="Tensors").check()
    page.reload()
    expect(page.get_by_label("input_ids")).to_be_visible()
    page.get_by_role("radio", name="Similarity").check()
    expect(page.get_by_label(TEXTS)).to_have_value(f"good film\n\nbad cafe\n{HTML}")


def test_the_overview_gives_the_task_and_says_what_was_assumed(tasks, page):
    page.goto(f"{tasks.url}/#model=embedder")
    card = page.locator(".card", has=page.get_by_role("heading", name="Task"))
    expect(card.locator("dd")).to_contain_text(["embedding", "16 tokens", "4", "mean", "query"])
    expect(card).to_contain_text("does not say how to pool")


def test_documents_are_ranked(tasks, page):
    open_form(page, tasks, "reranker")
    page.get_by_label("Query").fill("film")
    page.get_by_label("Documents").fill("bad\ngood\n<b>a")
    button(page, "Run").click()
    expect(page.locator(".ranking .wrapping")).to_have_text(["good", "<b>a", "bad"])
    scores = [result["relevance_score"] for result in json.loads(curl(page))["results"]]
    shown = [text.removeprefix("≈ ") for text in page.locator(".amount").all_text_contents()]
    assert list(map(float, shown)) == [float(f"{score:.6g}") for score in scores]


def test_texts_get_labelled_scores(tasks, page):
    open_form(page, tasks, "sentiment")
    page.get_by_label(TEXTS).fill("a good film\na bad film")
    page.keyboard.press("Control+Enter")
    labels = ["POSITIVE", "NEGATIVE", "NEGATIVE", "POSITIVE"]
    expect(page.locator(".results .label")).to_have_text(labels)


def test_entities_are_marked_after_emoji_and_markup(tasks, page):
    open_form(page, tasks, "tagger")
    page.get_by_label(TEXTS).fill("😀 <i> Ada Lovelace in Paris")
    button(page, "Run").click()
    expect(page.locator("mark")).to_have_text(["Ada LovelacePER", "ParisLOC"])
    expect(page.locator(".marked")).to_have_text("😀 <i> Ada LovelacePER in ParisLOC")


def test_a_picture_is_chosen_or_dropped(tasks, page, errors, tmp_path):
    def png(colour):
        Image.new("RGB", (16, 16), colour).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    open_form(page, tasks, "colours")
    best = page.locator(".results .label").first
    choose_file(page, button(page, "Choose a picture"), png("blue"), "my sky.png")
    expect(best).to_have_text("blue")
    expect(page.get_by_role("img", name="The chosen picture")).to_be_visible()
    (tmp_path / "my sky.png").write_bytes(png("blue"))
    assert json.loads(curl(page, tmp_path))["results"][0][0]["label"] == "blue"

    drop = """(zone, bytes) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
        zone.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    page.locator(".drop").evaluate(drop, list(png("red")))
    expect(best).to_have_text("red")
    page.locator(".drop").evaluate(drop, list(b"no picture"))
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.locator("canvas")).to_have_count(0)
    forgive(errors, "status of 4")


def test_a_table_is_pasted_or_uploaded(tasks, page):
    open_form(page, tasks, "sum")
    totals = page.locator(".values li span:last-child")
    page.get_by_label("Rows").fill("Name\tIncome\tAge\nAda\t1,000.5\t30\nBo\t20\t4\n")
    button(page, "Run").click()
    expect(totals).to_have_text(["1030.5", "24"])
    assert json.loads(curl(page))["predictions"] == [{"total": 1030.5}, {"total": 24}]
    contents = "age;income\r\n1;2\r\n3;4\r\n5;6\r\n".encode("utf-16")
    choose_file(page, button(page, "From file"), contents, "rows.csv")
    button(page, "Run").click()
    expect(totals).to_have_text(["3", "7", "11"])


def test_a_chat_streams_keeps_its_turns_and_stops(tasks, page, errors):
    open_form(page, tasks, "chat")
    page.get_by_label("Max tokens").fill("6")
    page.get_by_label("Message").fill(HTML)
    page.keyboard.press("Enter")
    expect(page.locator(".rate").last).to_contain_text("6 tokens")
    expect(page.get_by_label("Message")).to_have_value("")
    events = [line[6:] for line in curl(page).decode().split("\n") if line.startswith("data: {")]
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    answer = "".join(choice["delta"].get("content") or "" for choice in choices)
    button(page.locator(".results"), "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == answer

    page.get_by_label("Max tokens").fill("99999")
    page.get_by_label("Message").fill("Go on")
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("16,384")
    forgive(errors, "400")

    page.get_by_label("Max tokens").fill("16000")
    button(page, "Send").click()
    expect(page.locator(".rate").last).to_contain_text("tokens/s")
    button(page, "Stop").click()
    expect(page.locator(".rate").last).to_contain_text("unfinished")
    page.reload()
    expect(page.locator("[data-role=user] .text")).to_have_text([HTML, "Go on"])
    assert page.locator("main img").count() == 0
    button(page, "New conversation").click()
    expect(page.locator(".turn")).to_have_count(0)


def test_a_text_is_continued_and_generated_markup_stays_text(tasks, page):
    open_form(page, tasks, "base")
    page.get_by_label("Max tokens").fill("3")
    button(page, "Send").click()
    expect(page.locator(".rate").last).to_contain_text("3 tokens")
    expect(page.locator(".curl")).to_contain_text("/v1/completions")

    # A decoder with random weights writes no HTML, so this stream is scripted.
    chunks = [{"choices": [{"text": HTML[:9]}]}, {"choices": [{"text": HTML[9:]}]}]
    chunks.append({"error": {"message": "the time ran out"}})
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    page.route("**/v1/completions", lambda route: route.fulfill(body=body), times=1)
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_have_text("the time ran out")
    expect(page.locator("[data-role=assistant] .text")).to_have_text(HTML)
    assert page.locator("main img").count() == 0


def test_the_docs_put_required_fields_first_and_unsupported_ones_on_one_line(tasks, page):
    page.goto(f"{tasks.url}/docs#v1_chat_completions")
    body = page.locator("#v1_chat_completions .media").first
    expect(body.locator("li code:first-child")).to_contain_text(["model", "messages", "max_tokens"])
    expect(body.locator("li", has_text="tools")).to_have_count(0)
    expect(body.get_by_text("Not supported")).to_contain_text("tools")
