"""Short ways to write the operands of test cases."""

import zlib

import numpy as np

INT64_MAX = 2**63 - 1

_rng = np.random.default_rng(0)


def reseed(name):
    _rng.bit_generator.state = np.random.PCG64(zlib.crc32(name.encode())).state


def normal(*shape, dtype=np.float32):
    return np.asarray(_rng.standard_normal(shape)).astype(dtype)


def ints(*elements, dtype=np.int64):
    return np.array(elements, dtype)


def floats(*elements, dtype=np.float32):
    return np.array(elements, dtype)


def scalar(element, dtype=None):
    return np.array(element, dtype or (np.float32 if isinstance(element, float) else None))


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def text(*elements):
    return np.array(elements, object)


def strided(x):
    """The same values in reversed axis order in memory, with gaps and negative strides."""
    if not x.ndim:
        return x
    roomy = np.repeat(x[::-1], 2, axis=-1).copy("F")
    return roomy[::-1][..., ::2]


def unaligned(x):
    """The same values at an odd address, as weights often are in a mapped file."""
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
