"""Each way of exporting a decoder generates what ONNX Runtime computes from the whole sequence."""

import re

import numpy as np
import pytest

from tenserve_engine import GenerateOptions, InputError, LoadError, load
from tests.support.decoders import DEPTH, HEADS, STYLES, Decoder
from tests.support.generating import alone, finish, log_softmax, prompt_of
from tests.support.oracle import onnxruntime_session, parse

NOT_CAUSAL = {"And(band, real)": "Identity(real)"}


def styled(style, **settings):
    ungrouped = style in ("multi-head", "shared-buffer")
    return Decoder(style, **{"kv_heads": HEADS if ungrouped else 2, **settings})


def assert_generates_as(generator, logits_of, length=70, count=12):
    """The prompt's scores, and each greedy token with its own."""
    prompt = prompt_of(length)
    generation = generator.add(prompt, GenerateOptions(max_tokens=count, logprobs=0, echo=True))
    (new,) = finish(generator, generation)
    ids = prompt + [token.id for token in new]
    expected = log_softmax(logits_of(ids[:-1]))
    assert ids[length:] == expected[length - 1 :].argmax(1).tolist()
    actual = [token.logprob for token in generation.echoed + new]
    np.testing.assert_allclose(actual, expected[range(len(expected)), ids[1:]], atol=1e-4)


RECOGNISED = {
    **{style: styled(style) for style in STYLES},
    **{f"{style}, window": styled(style, window=20) for style in ("optimum", "no-past", "genai")},
    **{f"{style}, learned": styled(style, learned=True) for style in ("optimum", "genai")},
    "one key head": Decoder(kv_heads=1),
    "4 bits": Decoder("genai", int4=True),
}


@pytest.mark.parametrize("kernels", [False, True], ids=["numpy", "kernels"])
@pytest.mark.parametrize("decoder", RECOGNISED.values(), ids=RECOGNISED)
def test_an_export_is_recognised(decoder, kernels):
    generator = load(decoder.model, kernels=kernels).generator(context=512)
    assert generator.batches, generator.reason
    assert_generates_as(generator, decoder.logits)


@pytest.mark.parametrize("window", [0, 100, 300])
def test_a_long_sequence_spans_pages_and_chunks(window):
    decoder = Decoder("genai", context=1024, window=window)
    assert_generates_as(load(decoder.model).generator(), decoder.logits, length=760, count=20)


def test_a_merged_export_whose_cached_branch_takes_one_token_uses_the_other():
    decoder = Decoder("merged", edit=NOT_CAUSAL)
    generator = load(decoder.model).generator(context=256)
    assert generator.batches
    assert_generates_as(generator, decoder.logits)


def test_a_head_cut_to_the_last_token_scores_every_token():
    cut = """minus_one = Neg(one)
        picked = Gather<axis = 1>(final, minus_one)
        kept = Unsqueeze(picked, ints_1)
        head = MatMul(kept,"""
    decoder = Decoder("genai", edit={"head = MatMul(final,": cut})
    generator = load(decoder.model).generator()
    assert generator.batches
    assert_generates_as(generator, decoder.logits)


def stepwise(decoder, prompt_length):
    """ONNX Runtime's logits from the same file: the prompt at once, then a token at a time."""
    session = onnxruntime_session(decoder.model)
    names = [value.name for value in session.get_inputs()]
    pasts = [name for name in names if name.startswith("past_key")]

    def logits_of(ids):
        past, rows = [np.zeros((1, decoder.kv_heads, 0, DEPTH), np.float32)] * len(pasts), []
        ends = range(prompt_length, len(ids) + 1)
        for start, stop in zip([0, *ends], ends, strict=False):
            feeds = {
                "input_ids": np.array([ids[start:stop]]),
                "attention_mask": np.ones((1, stop), np.int64),
                "position_ids": np.arange(start, stop)[None],
                **dict(zip(pasts, past, strict=True)),
            }
            logits, *past = session.run(None, {name: feeds[name] for name in names})
            rows.append(logits[0])
        return np.concatenate(rows)

    return logits_of


NEAR_MISSES = {
    "mask is not causal": NOT_CAUSAL,
    "is not causal, with a sliding window": {
        "near = Less(behind, the_window)": """size = Constant<value_int = 256>()
            in_block = Mod(rows, size)
            near = LessOrEqual(behind, in_block)"""
    },
    "adds a bias to the scores": {
        "mask = Where(visible, no_bias,": """far = Cast<to = 1>(behind)
            bias = Neg(far)
            mask = Where(visible, bias,"""
    },
    "depends on more than each token's position": {
        "steps = Cast<to = 1>(position_ids)": """limit = Constant<value_int = 400>()
            stretch = Div(total, limit)
            shifted = Add(position_ids, stretch)
            steps = Cast<to = 1>(shifted)"""
    },
    "with a sliding window or without": {  # Only at lengths from 36 to 49.
        "near = Less(behind, the_window)": """since = Constant<value_int = 35>()
            until = Constant<value_int = 50>()
            late = Greater(total, since)
            early = Less(total, until)
            between = And(late, early)
            width = Where(between, one, the_window)
            near = Less(behind, width)"""
    },
    "its mask is not causal": {  # Only in a long prompt.
        "near = Less(behind, the_window)": """many = Constant<value_int = 400>()
            is_long_prompt = Greater(count, many)
            width = Where(is_long_prompt, one, the_window)
            near = Less(behind, width)"""
    },
    "CumSum.* mix": {"x0 = Identity(words)": "x0 = CumSum(words, one)"},
    "depend on 'input_ids'": {
        "spread = Unsqueeze(attention_mask,": """some_id = ReduceMax(input_ids)
            every_id = Mul(attention_mask, some_id)
            spread = Unsqueeze(every_id,"""
    },
    "reads a past that is not its own": {'.1.key", k1_heads': '.0.key", k1_heads'},
    "does not simply join": {
        'k0_spread = Unsqueeze("present.0.key",': """negated = Neg("present.0.key")
            k0_spread = Unsqueeze(negated,"""
    },
}


@pytest.mark.parametrize(("reason", "edit"), NEAR_MISSES.items(), ids=list(NEAR_MISSES))
def test_a_near_miss_generates_as_it_was_exported(reason, edit):
    decoder = Decoder(edit=edit)
    generator = load(decoder.model).generator(context=512)
    assert not generator.batches
    assert re.search(reason, generator.reason), generator.reason
    assert_generates_as(generator, stepwise(decoder, 30), length=30)
    assert generator.cache.used == 0


LAST_TOKEN_READ_BY_ALL = {
    "x0 = Identity(words)": """minus_one = Neg(one)
        latest = Gather<axis = 1>(words, minus_one)
        hint = Unsqueeze(latest, ints_1)
        x0 = Add(words, hint)""",
    "head = MatMul(final,": """picked = Gather<axis = 1>(final, minus_one)
        kept = Unsqueeze(picked, ints_1)
        head = MatMul(kept,""",
}


def test_a_last_token_that_earlier_ones_read_is_not_taken_for_a_cut_head():
    decoder, prompt = Decoder(edit=LAST_TOKEN_READ_BY_ALL), prompt_of(9)
    (token,) = alone(load(decoder.model).generator(context=64), prompt, max_tokens=1, logprobs=0)
    (expected,) = log_softmax(stepwise(decoder, len(prompt))(prompt))
    assert (token.id, token.logprob) == (expected.argmax(), pytest.approx(expected.max(), abs=1e-4))


def test_a_rotation_whose_tables_are_wider_than_it_needs_still_generates():
    rotation = """turned = com.microsoft.RotaryEmbedding<num_heads = 4, rotary_embedding_dim = 8>
            (words, position_ids, cos_cache, sin_cache)
        x0 = Identity(turned)"""
    decoder = Decoder(edit={"x0 = Identity(words)": rotation})
    generator = load(decoder.model).generator(context=64)
    assert_generates_as(generator, stepwise(decoder, 9), length=9, count=3)


@pytest.mark.parametrize("custom_ops", [{}, {"Neg": np.negative}], ids=["paged", "serial"])
def test_a_cache_with_no_room_for_a_prompt_is_refused(custom_ops):
    with pytest.raises(LoadError, match="cache of 1,000 bytes is too small"):
        load(Decoder().model, custom_ops=custom_ops).generator(cache_bytes=1000)


@pytest.mark.parametrize("style", STYLES)
def test_every_style_generates_one_sequence_at_a_time_too(style):
    decoder = styled(style, window=20 if style == "genai" else 0)
    model = load(decoder.model, custom_ops={"Sigmoid": lambda x: 1 / (1 + np.exp(-x))})
    generator = model.generator(context=512)
    assert not generator.batches
    assert_generates_as(generator, decoder.logits, length=30)


def test_a_sequence_that_fails_alone_spares_the_others():
    decoder = Decoder(learned=True, context=40, edit=NOT_CAUSAL)
    generator = load(decoder.model).generator(context=100)
    short, long = (generator.add(prompt_of(n), GenerateOptions(max_tokens=5)) for n in (5, 39))
    fine, failed = finish(generator, short, long)
    assert fine == alone(generator, prompt_of(5), max_tokens=5)
    assert len(failed) == 3 and isinstance(failed[-1], InputError)


@pytest.mark.parametrize(
    ("decoder", "asked", "expected"),
    [
        (Decoder(learned=True, context=200), {}, 200),
        (Decoder("genai", context=300), {"context": 5000}, 300),
        (Decoder(), {}, 8192),
        (Decoder(), {"context": 100}, 100),
        (Decoder(), {"cache_bytes": 100_000}, 192),
    ],
)
def test_the_context_is_the_least_of_its_limits(decoder, asked, expected):
    generator = load(decoder.model).generator(**asked)
    assert generator.context == expected
    if expected < 1000:
        tokens = alone(generator, prompt_of(expected - 3))
        assert [token.finish for token in tokens] == [None, None, "length"]


NOT_DECODERS = {
    "no input takes token ids": parse("g (float[n] x) => (float[n] logits) {logits = Neg(x)}"),
    "no output named 'logits'": parse("g (int64[b, n] x) => (int64[b, n] y) {y = Neg(x)}"),
    "input 'encoder_hidden_states'": parse(
        """g (int64[b, n] input_ids, float[b, m, 4] encoder_hidden_states) => (float[b] logits)
        {logits = Neg(encoder_hidden_states)}"""
    ),
    "input 'attention_mask' has rank 4": parse(
        """g (int64[b, n] input_ids, float[b, 1, n, m] attention_mask) => (logits, present)
        {logits = Neg(attention_mask) present = Neg(input_ids)}"""
    ),
    "no past, and .* not causal": Decoder("no-past", edit=NOT_CAUSAL, gives_cache=False).model,
}


@pytest.mark.parametrize(("cause", "model"), NOT_DECODERS.items(), ids=list(NOT_DECODERS))
def test_what_is_no_decoder_is_refused(cause, model):
    with pytest.raises(LoadError, match=f"cannot generate: .*{cause}"):
        load(model).generator()
