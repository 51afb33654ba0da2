"""Seeded draws of operands and attributes, and the registry of sweeps."""

import random

import numpy as np

SWEEPS = {}


def sweep(function):
    """Register a function from `Dice` to a case, as one from a seed to a case."""
    SWEEPS[function.__name__] = lambda seed: function(Dice(seed))
    return function


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numpy = np.random.default_rng(seed)

    def pick(self, *options):
        return self.choice(options)

    def flip(self):
        return self.randint(0, 1)

    def maybe(self, value):
        return self.pick(value, None)

    def sizes(self, count, low=1, high=4):
        return [self.randint(low, high) for _ in range(count)]

    def normal(self, *shape):
        return np.asarray(self.numpy.standard_normal(shape), np.float32)

    def uniform(self, low, high, *shape):
        return np.asarray(self.numpy.uniform(low, high, shape), np.float32)

    def integers(self, low, high, *shape, dtype=np.int64):
        return np.asarray(self.numpy.integers(low, high, shape, endpoint=True), dtype)

    def quantized(self, dtype, *shape):
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)

    def scale(self, *shape, times=1):
        return self.uniform(0.01 * times, 0.05 * times, *shape)

    def weights(self, dtype, *shape):
        """Seven bits if signed, since ONNX Runtime's products of larger ones saturate on AVX2."""
        return self.quantized(dtype, *shape) // (2 if dtype == np.int8 else 1)
