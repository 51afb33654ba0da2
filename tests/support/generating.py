"""Drives a generator to the end."""

import numpy as np

from tenserve_engine import GenerateOptions


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(3, 320, length).tolist()


def finish(generator, *generations, options=None):
    """Step until all have ended, and give each one's tokens."""
    tokens = {generation: [] for generation in generations}
    while not all(generation.finished for generation in generations):
        for generation, token in generator.step(generations, options=options).items():
            tokens[generation].append(token)
    return list(tokens.values())


def alone(generator, prompt, **options):
    (tokens,) = finish(generator, generator.add(prompt, GenerateOptions(**options)))
    return tokens


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
