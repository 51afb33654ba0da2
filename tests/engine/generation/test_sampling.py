"""The sampler draws from the distribution that its options describe."""

import numpy as np
import pytest

from tenserve_engine import GenerateOptions
from tenserve_engine.generation.sampling import Sampler, scored
from tests.support.arrays import floats, normal
from tests.support.generating import log_softmax

DRAWS = 3000


def described(logits, temperature=1.0, top_k=0, top_p=1.0):
    """The probabilities, by sorting everything."""
    order = np.argsort(-logits)
    shares = np.exp(log_softmax(logits[order[: top_k or None]] / temperature))
    shares = shares[shares.cumsum() - shares < max(top_p, 1e-9)]
    probabilities = np.zeros(len(logits))
    probabilities[order[: len(shares)]] = shares / shares.sum()
    return probabilities


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.6},
        {"top_p": 0.0},
        {"top_k": 10**9},
        {"temperature": 2.0, "top_k": 30, "top_p": 0.8},
        {"temperature": 1e-05},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(options):
    logits = 2.5 * normal(700)
    sampler = Sampler(GenerateOptions(**{"temperature": 1.0, "seed": 0, **options}), [])
    counts = np.bincount([sampler.choose(logits) for _ in range(DRAWS)], minlength=len(logits))
    expected = described(logits, **options)
    assert not counts[expected == 0].any()
    # Kolmogorov's bound, which a right sampler passes 999 times in 1,000.
    for order in np.arange(len(logits)), np.argsort(logits):
        assert np.abs((counts / DRAWS - expected)[order].cumsum()).max() < 1.95 / DRAWS**0.5


@pytest.mark.parametrize(
    ("options", "prompt", "expected"),
    [
        ({}, [], [0, 0, 0, 0]),
        ({"presence_penalty": 0.7}, [0], [0, 1, 0, 0]),
        ({"frequency_penalty": 0.4}, [0], [0, 0, 1, 0]),
        ({"repetition_penalty": 2.0}, [0], [1, 0, 0, 0]),
        ({"logit_bias": {0: -np.inf, 2: 3}}, [], [2, 2, 2, 2]),
    ],
    ids=str,
)
def test_penalties_and_biases_move_the_choice(options, prompt, expected):
    logits, sampler = floats(2, 1.5, -1), Sampler(GenerateOptions(**options), prompt)
    assert [sampler.choose(logits) for _ in expected] == expected
    assert logits.tolist() == [2, 1.5, -1]


def test_a_repeated_token_with_a_negative_logit_becomes_less_likely_too():
    assert Sampler(GenerateOptions(repetition_penalty=2.0), [0]).choose(floats(-1, -1.5)) == 1


def test_seeds_of_any_size_repeat_and_differ():
    def draws(seed):
        sampler = Sampler(GenerateOptions(temperature=1.0, seed=seed), [])
        return tuple(sampler.choose(np.zeros(1000, np.float32)) for _ in range(5))

    assert draws(-1) == draws(-1)
    assert len({draws(seed) for seed in (0, 1, -1, 2**63, None, None)}) == 6


def test_log_probabilities_come_best_first():
    logits = floats(1, 3, 3, -np.inf, 0)
    expected, token = log_softmax(logits), scored(4, logits, 3)
    assert token.logprob == pytest.approx(expected[4])
    assert [index for index, _ in token.top] == [1, 2, 0]
    assert [logprob for _, logprob in token.top] == pytest.approx(expected[[1, 2, 0]])
    assert len(scored(0, logits, 20).top) == 5
