"""Tiny decoders behind the official `openai` client, with ONNX Runtime as the oracle."""

import json
import socket
from contextlib import ExitStack, contextmanager

import numpy as np
import openai
import pytest
from tokenizers import Tokenizer

from tests.support.calls import at_once, metric, statistics
from tests.support.commands import command
from tests.support.decoders import END_OF_TURN, Decoder
from tests.support.generating import log_softmax
from tests.support.server import PATIENCE, serving, wait_until
from tests.support.small_models import write_models

KEY = "secret"
HELLO = [{"role": "user", "content": "Héllo 😀"}]
HELLO_PROMPT = "<|im_start|>user\nHéllo 😀<|im_end|>\n<|im_start|>assistant\n"
NO_END = {"logit_bias": {str(END_OF_TURN): -100}}
LONG_CONTEXT = 2**14
CACHE_USED = 'tenserve_kv_cache_bytes{model="long",state="used"'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_models(tmp_path_factory.mktemp("models"), "double")
    Decoder("genai").write(folder / "genai")
    Decoder("no-past").write(Decoder("merged").write(folder / "merged"))
    Decoder().write(folder / "base")
    (folder / "base" / "tokenizer_config.json").write_text("{}")
    defaults = {"do_sample": True, "top_k": 2, "max_new_tokens": 7, "eos_token_id": [END_OF_TURN]}
    (folder / "base" / "generation_config.json").write_text(json.dumps(defaults))
    # Its cache holds one sequence of the whole context, at 512 bytes a token.
    Decoder("genai", context=LONG_CONTEXT).write(folder / "long")
    (folder / "long" / "model.toml").write_text('max_kv_cache = "12MiB"')
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--api-key", KEY, "--read-timeout", PATIENCE]
    with serving(folder, *flags, headers={"x-api-key": KEY}) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "genai" / "tokenizer.json"))


@pytest.fixture(scope="module")
def greedy(tokenizer):
    """The prompt's tokens, and the 24 that follow with their log probabilities."""
    tokens, logprobs = tokenizer.encode(HELLO_PROMPT).ids, []
    for _ in range(24):
        logits = Decoder().logits(tokens)[-1].astype(np.float64)
        scores = log_softmax(logits)
        logits[END_OF_TURN] -= 100
        tokens.append(int(logits.argmax()))
        logprobs.append(scores[tokens[-1]])
    return tokens[:-24], tokens[-24:], logprobs


def chat(client, model="genai", **options):
    return client.chat.completions.create(
        model=model, **{"messages": HELLO, "max_tokens": 24, **NO_END, **options}
    )


def events(text):
    return [line.removeprefix("data: ") for line in text.split("\n\n") if line]


@contextmanager
def unread(server, **body):
    """A stream whose caller reads nothing after the status, so that it never ends."""
    asked = {"model": "long", "prompt": "a", "stream": True, "ignore_eos": True, "logprobs": 20}
    data = json.dumps(asked | {"max_tokens": LONG_CONTEXT - 8} | body).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: {len(data)}\r\n\r\n"
    )
    with socket.socket() as caller:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**12)
        caller.settimeout(PATIENCE)
        caller.connect(("127.0.0.1", int(server.address.split(":")[1])))
        caller.sendall(head.encode() + data)
        yield caller


@pytest.mark.parametrize("model", ["genai", "merged"])
def test_greedy_chat_is_the_oracles(client, tokenizer, greedy, model):
    prompt, tokens, logprobs = greedy
    answer = chat(client, model, logprobs=True, top_logprobs=3)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (tokenizer.decode(tokens), "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 24)
    scored = choice.logprobs.content
    np.testing.assert_allclose([token.logprob for token in scored], logprobs, atol=1e-4)
    assert {len(token.top_logprobs) for token in scored} == {3}
    spelled = b"".join(bytes(token.bytes) for token in scored).decode(errors="replace")
    assert spelled == tokenizer.decode(tokens, skip_special_tokens=False)


def test_a_stream_gives_the_same_answer(client):
    options = {"temperature": 1, "seed": 5, "n": 2}
    whole = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    for expected in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == expected.index]
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", "length")
        assert "".join(part.delta.content or "" for part in parts) == expected.message.content
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_seed_keeps_every_bit_alone_in_company_and_on_a_reused_prefix(client, server):
    def ask(seed):
        messages = [{"role": "user", "content": f"{seed} " + "the same story again " * 9}]
        answer = chat(
            client, messages=messages, max_tokens=150, temperature=1, seed=seed, logprobs=True
        )
        return answer.choices[0].logprobs, answer.usage.prompt_tokens_details.cached_tokens

    alone, fresh = ask(0)
    reused, cached = ask(0)
    in_company = at_once(ask, range(8))
    assert alone == reused == in_company[0][0] != in_company[1][0]
    assert cached > fresh + 50
    assert max(batch["batch_size"] for batch in statistics(server, "genai")["batch_stats"]) > 2


def test_stop_strings_and_end_tokens(client):
    text = chat(client, temperature=1, seed=1).choices[0].message.content
    (cut,) = chat(client, temperature=1, seed=1, stop=["never", text[9:13]]).choices
    assert (cut.message.content, cut.finish_reason) == (text[: text.index(text[9:13])], "stop")
    ended = chat(client, logit_bias={str(END_OF_TURN): 100})
    assert (ended.choices[0].message.content, ended.choices[0].finish_reason) == ("", "stop")
    assert ended.usage.completion_tokens == 1


def test_a_special_token_can_be_a_stop_string(client, tokenizer):
    forced = {str(tokenizer.token_to_id("<|im_start|>")): 100}
    answer = chat(client, logit_bias=forced, stop="<|im_start|>")
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 1)


def test_completions_take_texts_and_ids_and_score_their_prompts(client, tokenizer, greedy):
    prompt, tokens, logprobs = greedy
    create = client.completions.create
    for given in (HELLO_PROMPT, prompt, [HELLO_PROMPT] * 2, [prompt] * 2):
        answer = create(model="genai", prompt=given, max_tokens=24, **NO_END)
        assert {choice.text for choice in answer.choices} == {tokenizer.decode(tokens)}
    parts = create(model="genai", prompt=prompt, max_tokens=24, stream=True, **NO_END)
    assert "".join(part.choices[0].text for part in parts) == tokenizer.decode(tokens)

    (echo,) = create(
        model="genai", prompt=prompt + tokens, max_tokens=0, echo=True, logprobs=1
    ).choices
    assert (echo.text, echo.logprobs.token_logprobs[0]) == (tokenizer.decode(prompt + tokens), None)
    np.testing.assert_allclose(echo.logprobs.token_logprobs[-24:], logprobs, atol=1e-4)


def test_defaults_come_from_the_folder(client):
    answer = client.completions.create(model="base", prompt="a", n=8, seed=0, logprobs=3, **NO_END)
    assert answer.usage.completion_tokens == 8 * 7
    assert len({choice.text for choice in answer.choices}) > 1
    assert len({choice.logprobs.tokens[0] for choice in answer.choices}) <= 2


def test_tritons_generate(server, tokenizer, greedy):
    body = {"id": "a", "text_input": HELLO_PROMPT, "max_tokens": 24, "parameters": NO_END}
    text = tokenizer.decode(greedy[1])
    answer = server.http.post("/v2/models/genai/generate", json=body).json()
    assert answer == {"model_name": "genai", "model_version": "1", "text_output": text, "id": "a"}
    stream = server.http.post("/v2/models/genai/versions/1/generate_stream", json=body)
    assert stream.headers["content-type"].startswith("text/event-stream")
    assert "".join(json.loads(event)["text_output"] for event in events(stream.text)) == text


TOOL = {"type": "function", "function": {"name": "f"}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [TOOL]}, "tools is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "'image_url' is not supported"),
        ({"messages": [{"role": "user", "content": "\x01" * 600}]}, "614 tokens.*holds 512"),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, "1000000 characters.*512"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "'user' has no content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "has no text"),
        ({"extra_body": {"guided_choice": ["a", "b"]}}, "guided_choice is not supported"),
        ({"max_tokens": 510}, "510 more.*holds 512"),
        ({"temperature": -1}, "temperature"),
        ({"messages": []}, "messages"),
        ({"model": "base"}, "no chat template; use /v1/completions"),
        ({"model": "double"}, "cannot generate"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, options, words, stream):
    with pytest.raises(openai.BadRequestError, match=words):
        chat(client, stream=stream, **options)


def test_what_asks_for_nothing_is_accepted(client):
    parts = [{"type": "text", "text": "Héllo 😀"}]
    plain = {"tools": [], "response_format": {"type": "text"}, "user": "u", "stop": None}
    answer = chat(client, messages=[{"role": "user", "content": parts}], **plain)
    assert answer.choices == chat(client).choices


def test_a_pretty_printers_empty_list_asks_for_nothing(server):
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": []}, *HELLO]
    body = json.dumps({"model": "genai", "messages": messages, "max_tokens": 1})
    assert server.http.post("/v1/chat/completions", content=body.replace("[]", "[ ]")).is_success


def test_every_route_needs_the_key(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    ours = [path for path in paths if path.endswith(("completions", "generate", "generate_stream"))]
    assert len(ours) == 6
    for template in ours:
        path = template.format(name="genai", version=1)
        assert server.http.post(path, json={}, headers={"x-api-key": "guess"}).status_code == 401


def test_the_cache_is_shared_out_and_a_hang_up_or_a_timeout_frees_it(server):
    late = {"model": "long", "prompt": "a", "max_tokens": 9000, "parameters": {"timeout": 200_000}}
    with ExitStack() as stack:
        first = stack.enter_context(unread(server))
        assert first.recv(12).endswith(b"200")
        assert server.http.post("/v1/completions", json=late).status_code == 504
        assert server.http.post(
            "/v1/completions", json=late | {"max_tokens": 2, "parameters": {}}
        ).is_success
        second = stack.enter_context(unread(server))
        wait_until(lambda: metric(server, 'tenserve_queue_depth{model="long"') == 1)
        first.close()
        assert second.recv(12).endswith(b"200")
    wait_until(lambda: metric(server, CACHE_USED) == 0, "an empty cache")

    stream = server.http.post("/v1/completions", json=late | {"stream": True, "ignore_eos": True})
    assert "timeout expired" in (events(stream.text)[-1] if stream.is_success else stream.text)
    wait_until(lambda: metric(server, CACHE_USED) == metric(server, "tenserve_pending_bytes") == 0)
    assert metric(server, 'tenserve_time_to_first_token_seconds_count{model="long"') >= 3
    assert metric(server, 'tenserve_time_per_output_token_seconds_count{model="long"') > 0


def test_a_slow_reader_pauses_only_its_own_answer(server, client):
    def steps():
        return statistics(server, "long")["execution_count"]

    def is_paused():
        before = steps()
        chat(client)
        return steps() == before

    start = steps()
    with unread(server, n=16, max_tokens=1000) as caller:
        assert caller.recv(12).endswith(b"200")
        wait_until(is_paused, "the answer to pause")
        assert metric(server, CACHE_USED) > 0 and steps() - start < 1000


def test_a_stream_finishes_on_the_old_model_and_within_the_grace_period(tmp_path):
    Decoder("genai").write(tmp_path / "m")
    asked = {"model": "m", "prompt": "a", "max_tokens": 200, "ignore_eos": True, "logprobs": 20}
    with serving(tmp_path, "--grace-period", PATIENCE) as server:
        expected = server.http.post("/v1/completions", json=asked).json()["choices"][0]["text"]
        with server.http.stream(
            "POST", "/v1/completions", json=asked | {"stream": True, "n": 32}
        ) as stream:
            Decoder("genai", seed=1).write(tmp_path / "m")
            assert server.http.post("/v2/repository/models/m/load").is_success
            newer = server.http.post("/v1/completions", json=asked | {"max_tokens": 20}).json()
            server.process.terminate()
            *chunks, done = events(stream.read().decode())
        choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
        assert "".join(choice["text"] for choice in choices if not choice["index"]) == expected
        assert (done, expected.startswith(newer["choices"][0]["text"])) == ("[DONE]", False)
        assert server.process.wait(PATIENCE) == 0


def test_the_command_answers_a_prompt(folder, client):
    flags = ["--max-tokens", 9, "--temperature", 5, "--top-k", 1]
    done = command("run", folder / "merged", "Héllo 😀", *flags, text=False)
    expected = chat(client, max_tokens=9, logit_bias={}).choices[0].message.content
    assert done.stdout.decode() == expected + "\n", done.stderr


def test_the_command_refuses_to_profile_a_prompt(folder):
    done = command("run", folder / "merged", "Hello", "--profile")
    assert done.returncode and "a prompt takes many" in done.stderr
