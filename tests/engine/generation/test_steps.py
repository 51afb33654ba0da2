"""Steps that serve many sequences: each keeps its own bits, its room and its progress."""

import gc
import itertools
import threading
import weakref

import numpy as np
import pytest

from tenserve_engine import (
    EngineError,
    GenerateOptions,
    InputError,
    LoadError,
    RunCancelled,
    RunOptions,
    load,
)
from tenserve_engine.generation.pacing import Pacer
from tests.support.decoders import VOCABULARY, Decoder
from tests.support.generating import alone, finish, prompt_of

PAGE_BYTES = 64 * 2 * 2 * 2 * 16 * 4
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "logprobs": 3}
DECODERS = {
    "optimum": Decoder(context=1024),
    "genai, 4 bits, window": Decoder("genai", context=1024, int4=True, window=280),
}


@pytest.fixture(scope="module")
def model():
    return load(Decoder("genai").model, threads=2)


@pytest.mark.parametrize("decoder", DECODERS.values(), ids=DECODERS)
def test_a_seeded_generation_keeps_every_bit(decoder):
    fresh = load(decoder.model, threads=3).generator
    prompt, settings = prompt_of(500), {"max_tokens": 30, "seed": 7, **SAMPLED}
    options = GenerateOptions(**settings)
    generator = fresh(context=1024)
    (expected,) = finish(generator, generator.add(prompt, options), options=RunOptions(threads=1))
    assert len({token.id for token in expected}) > 10

    again = generator.add(prompt, options)
    assert finish(generator, again) == [expected], "on a reused prefix, with more threads"
    assert again.reused == len(prompt) - 1

    generator = fresh(context=1024)
    others = [
        generator.add(prompt_of(n, seed=n), GenerateOptions(max_tokens=20 + n % 50, **SAMPLED))
        for n in (1, 3, 17, 40, 64, 65, 130)
    ]
    own = generator.add(prompt, options)
    assert finish(generator, *others, own)[-1] == expected, "in small pieces, among seven others"
    assert own.reused == 0


def test_the_next_turn_reuses_the_last_and_keeps_every_bit(model):
    generator, first = model.generator(), prompt_of(100)
    reply = [token.id for token in alone(generator, first, max_tokens=50)]
    second, options = (
        first + reply + prompt_of(20, seed=1),
        GenerateOptions(max_tokens=9, logprobs=2),
    )
    turn = generator.add(second, options)
    assert finish(generator, turn) == [alone(model.generator(), second, max_tokens=9, logprobs=2)]
    assert turn.reused == 149


def test_sequences_join_and_leave_at_random_in_a_small_cache(model):
    """Their prompts share prefixes, so pages are shared, copied, merged and evicted."""
    random = np.random.default_rng(0)
    stems = [prompt_of(200, seed) for seed in range(3)]
    prompts = [[*stem[:n], n] for stem in stems for n in (5, 63, 64, 127, 150)]
    settings = {"max_tokens": 12, "logprobs": 1}
    roomy = model.generator()
    expected = [alone(roomy, prompt, echo=True, **settings) for prompt in prompts]
    generator = model.generator(cache_bytes=8 * PAGE_BYTES)
    live, reused, refusals = {}, 0, 0
    for _ in range(600):
        index = random.integers(len(prompts))
        if generation := generator.add(prompts[index], GenerateOptions(**settings)):
            live[generation] = iter(expected[index])
        refusals += generation is None
        for generation, token in generator.step(g for g in live if random.random() < 0.8).items():
            assert token == next(live[generation])
        for generation in list(live):
            if generation.finished or random.random() < 0.05:
                generator.drop(generation)
                reused += generation.reused
                del live[generation]
        assert generator.cache.used <= generator.cache.capacity
    for generation in live:
        generator.drop(generation)
    assert reused > 2000 and refusals > 100
    assert generator.cache.used == 0


def test_room_is_reserved_up_front_and_freed_at_once(model):
    generator = model.generator(cache_bytes=4 * PAGE_BYTES)
    first = generator.add([5], GenerateOptions(max_tokens=190))
    assert generator.cache == (3 * PAGE_BYTES, 0, 4 * PAGE_BYTES)
    assert generator.add([5], GenerateOptions(max_tokens=65)) is None
    second = generator.add([5], GenerateOptions(max_tokens=64))
    assert len(finish(generator, second)[0]) == 64
    generator.drop(first)
    generator.drop(first)
    assert generator.cache == (0, PAGE_BYTES, 4 * PAGE_BYTES)
    assert generator.step([first, second]) == {}


def test_a_cache_too_small_for_one_page_is_refused(model):
    with pytest.raises(LoadError, match=f"1,000 bytes is too small; .* needs {PAGE_BYTES:,}"):
        model.generator(cache_bytes=1000)


def test_a_long_prompt_never_keeps_another_from_its_token(model):
    generator = model.generator()
    talking = generator.add([5], GenerateOptions(max_tokens=200))
    generator.step([talking])
    long, steps = generator.add(prompt_of(400), GenerateOptions(max_tokens=1)), 0
    while not long.finished:
        assert talking in generator.step([long, talking])
        steps += 1
    assert steps > 3


def test_pieces_of_prompts_hold_others_up_for_a_few_steps():
    pacer = Pacer()
    pacer.record(3, 0, 0.005)
    for cost in 1e-4, 4e-4, 2e-3:
        for _ in range(8):
            tokens = pacer.prompt_tokens(3)
            pacer.record(3, tokens, 0.005 + cost * tokens)
        assert 1 < cost * tokens / 0.005 < 4


def test_a_cancelled_step_may_be_repeated(model):
    settings = {"max_tokens": 5, "seed": 1, **SAMPLED}
    expected = alone(model.generator(), prompt_of(300), **settings)
    generator, tokens, cancelled = model.generator(), [], 0
    generation = generator.add(prompt_of(300), GenerateOptions(**settings))
    for patience in itertools.cycle([0, 1, 3, 6, 20, 10**6]):
        checks = itertools.count()
        options = RunOptions(cancelled=lambda checks=checks, most=patience: next(checks) >= most)
        try:
            tokens += generator.step([generation], options=options).values()
        except RunCancelled:
            cancelled += 1
        if generation.finished:
            break
    assert tokens == expected and cancelled > 5


def test_a_generation_dropped_during_its_step_keeps_its_room_until_the_end(model):
    generator, used = model.generator(), []
    generation = generator.add(prompt_of(10), GenerateOptions(max_tokens=5))

    def drop():
        generator.drop(generation)
        used.append(generator.cache.used)

    assert generator.step([generation], options=RunOptions(cancelled=drop)) == {}
    assert set(used) == {PAGE_BYTES} and generator.cache.used == 0


def test_a_stop_token_is_delivered_and_ends_the_generation(model):
    generator = model.generator()
    ids = [token.id for token in alone(generator, [5, 6], max_tokens=8)]
    stopped = alone(generator, [5, 6], stop_tokens=[ids[3]])
    assert [token.id for token in stopped] == ids[: ids.index(ids[3]) + 1]
    assert stopped[-1].finish == "stop"


def test_a_prompt_can_be_scored_without_generating(model):
    generator = model.generator()
    generation = generator.add(prompt_of(512), GenerateOptions(max_tokens=0, echo=True))
    assert finish(generator, generation) == [[]]
    assert [token.id for token in generation.echoed] == prompt_of(512)[1:]


def test_logits_that_are_not_numbers_end_only_their_own_generation():
    poison = """ids = Cast<to = 1>(input_ids)
        nan_at_zero = Div(ids, ids)
        factor = Unsqueeze(nan_at_zero, ints_m1)
        x0 = Mul(words, factor)"""
    edit = {"x0 = Identity(words)": "ints_m1 = Constant<value_ints = [-1]>()\n" + poison}
    generator = load(Decoder("genai", edit=edit).model).generator()
    options = GenerateOptions(max_tokens=3, logprobs=0, logit_bias={0: -100})
    (failed,), fine = finish(generator, *(generator.add(p, options) for p in ([5, 0, 5], [5, 6])))
    assert isinstance(failed, EngineError) and "nan" in str(failed)
    assert finish(generator, generator.add([5, 6], options)) == [fine]


BAD_REQUESTS = {
    "the prompt is empty": ([], {}),
    "holds the token id 320, but the model's ids are from 0 to 319": ([1, VOCABULARY], {}),
    "holds the token id -1": ([-1], {}),
    "flat list of token ids": ([[1, 2]], {}),
    "must be a flat list": ("text", {}),
    "has 512 tokens, but the context holds 512": ([1] * 512, {}),
    "has 500 tokens and 13 more .* holds 512": ([1] * 500, {"max_tokens": 13}),
    "max_tokens must be at least 0": ([1], {"max_tokens": -1}),
    "temperature must be a number from 0": ([1], {"temperature": float("nan")}),
    "top_p must be a number from 0 to 1": ([1], {"top_p": 1.5}),
    "top_k must be a whole number": ([1], {"top_k": 0.5}),
    "repetition_penalty must be": ([1], {"repetition_penalty": 0}),
    "an id in logit_bias must be from 0 to 319": ([1], {"logit_bias": {320: 1}}),
}


@pytest.mark.parametrize(("message", "bad"), BAD_REQUESTS.items(), ids=list(BAD_REQUESTS))
def test_a_bad_request_is_refused_with_its_cause(model, message, bad):
    with pytest.raises(InputError, match=message):
        next(model.generate(bad[0], **bad[1]))


def test_threads_may_generate_from_one_model(model):
    expected = [list(model.generate(prompt_of(20, seed), max_tokens=30)) for seed in range(4)]
    results = {}

    def work(seed):
        results[seed] = list(model.generate(prompt_of(20, seed), max_tokens=30))

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [results[seed] for seed in range(4)] == expected


def test_abandoned_iterators_give_their_room_back(model):
    assert len({next(model.generate([5])) for _ in range(300)}) == 1


def test_a_generator_outlives_its_model_and_closes_without_the_collector():
    model = load(Decoder("genai").model)
    generator = model.generator()
    model.close()
    assert len(alone(generator, [5], max_tokens=4)) == 4
    pool = weakref.ref(generator._decoder._cache.pool.base)
    unfinished = generator.add([5])
    gc.disable()
    try:
        generator.close()
        assert pool() is None
    finally:
        gc.enable()
    assert unfinished.finished and generator.step([unfinished]) == {}
    with pytest.raises(EngineError, match="the generator is closed"):
        generator.add([5])
