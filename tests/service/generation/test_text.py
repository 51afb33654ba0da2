"""Chat templates, and tokens to text."""

import pytest
from tokenizers import Tokenizer, decoders, models

from tenserve.errors import InvalidRequest, SetupError
from tenserve.tasks.chat_template import ChatTemplate
from tenserve.tasks.detokenizer import Detokenizer, token_bytes
from tenserve.tasks.folder import Folder
from tenserve.tasks.tokenizer import load_tokenizer
from tests.support.decoders import Decoder

MESSAGES = [{"role": "user", "content": "<b>é</b>"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(Folder(Decoder().write(tmp_path_factory.mktemp("m")) / "model.onnx"))


def pieces(tokenizer, tokens, stops=(), before=()):
    detokenizer = Detokenizer(tokenizer, stops, before)
    return [*filter(None, [*map(detokenizer.add, tokens), detokenizer.flush()])]


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("a😀é", [], ["a", "😀", "é"]),
        ("xENDy", ["END"], ["x"]),
        ("xENy", ["END"], ["x", "ENy"]),
        ("xEN", ["END"], ["x", "EN"]),
        ("EEEND", ["EEND"], ["E"]),
        ("x😀y", ["y", "😀"], ["x"]),
    ],
)
def test_characters_and_stop_strings_are_given_out_whole(tokenizer, text, stops, expected):
    assert pieces(tokenizer, tokenizer.encode(text).ids, stops) == expected


def test_a_character_that_is_never_finished_is_not_lost(tokenizer):
    tokens = tokenizer.encode("a😀").ids
    assert pieces(tokenizer, tokens[:-1]) == ["a", "\ufffd"]
    assert b"".join(token_bytes(tokenizer, token) for token in tokens).decode() == "a😀"


def test_sentencepiece_keeps_its_spaces():
    vocabulary = ["<s>", "▁one", "▁two", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.BPE(dict(zip(vocabulary, range(5), strict=True)), []))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    assert pieces(tokenizer, [1, 0, 2, 3, 4, 1]) == ["one", " two", "é", " one"]
    assert pieces(tokenizer, [2], before=[0, 1]) == [" two"]
    assert [token_bytes(tokenizer, token) for token in (1, 3)] == [b" one", b"\xc3"]


def test_a_text_goes_on_from_a_prompt_that_ends_in_bytes():
    vocabulary = {f"<0x{byte:02X}>": index for index, byte in enumerate("語".encode())}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    assert pieces(tokenizer, [0, 1, 2], before=[0, 1, 2] * 2) == ["語"]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ bos_token }}{{ messages[0] | tojson }}", '^{"role": "user", "content": "<b>é</b>"}'),
        ("  {% for m in messages %}\n{{ m.role }}{% break %}\n{% endfor %}", "user"),
        ("a {%- generation -%} b {%- endgeneration %}", "ab"),
        ("{{ strftime_now('%%') }}{{ add_generation_prompt }}{{ tools is none }}", "%TrueTrue"),
        ("{{ documents is none }}", "True"),
    ],
)
def test_templates_render_as_transformers_renders_them(source, text):
    assert ChatTemplate(source, {"bos_token": "^"}).render(MESSAGES, {}) == text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "limit",
        ),
        ("{{ 'a' * 10 ** 10 }}", "limit"),
        ("{{ 9 ** (9 ** 9) }}", "limit"),
        (
            "{% set n = namespace(s='a') %}"
            "{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "limit",
        ),
    ],
)
def test_a_template_stays_in_its_sandbox(source, words):
    with pytest.raises(InvalidRequest, match=words):
        ChatTemplate(source, {}).render(MESSAGES, {})


def test_a_broken_template_is_found_at_load():
    with pytest.raises(SetupError, match="not valid Jinja"):
        ChatTemplate("{% for %}", {})
