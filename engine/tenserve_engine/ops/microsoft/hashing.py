"""MurmurHash3, which skl2onnx writes for scikit-learn's FeatureHasher."""

from collections import defaultdict

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, dtypes
from tenserve_engine.ops.registry import MICROSOFT, op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.tensor.shared_rules import same_axis
from tenserve_engine.ops.text.arrays import strings_of


def _hash_dtype(positive: int) -> DType:
    return np.dtype(np.uint32 if positive else np.int32)


@op(
    "MurmurHash3",
    domain=MICROSOFT,
    shape=like_input,
    dtype=lambda site: _hash_dtype(site["positive"]),
    rows=same_axis,
)
def murmur_hash3(x: Array, /, *, positive: int = 1, seed: int = 0) -> Array:
    """The 32-bit hash of each text's UTF-8, or of each number's bytes."""
    if x.dtype == dtypes.STRING:
        hashes = _hash_texts([text.encode() for text in strings_of(x)], seed)
    elif x.itemsize in (4, 8):
        words = np.ascontiguousarray(x).reshape(-1, 1).view("<u4")
        hashes = _hash_words(words, x.itemsize, seed)
    else:
        raise OperatorError(f"it cannot hash {dtypes.name_of(x.dtype)}")
    return hashes.view(_hash_dtype(positive)).reshape(x.shape)


def _hash_texts(texts: list[bytes], seed: int) -> Array:
    by_length = defaultdict(list)
    for position, text in enumerate(texts):
        by_length[len(text)].append(position)
    hashes = np.empty(len(texts), np.uint32)
    for length, positions in by_length.items():
        padding = bytes(-length % 4)
        words = np.frombuffer(b"".join(texts[at] + padding for at in positions), "<u4")
        hashes[positions] = _hash_words(words.reshape(len(positions), -1), length, seed)
    return hashes


def _rotated(words: Array, bits: int) -> Array:
    rotated: Array = words << bits | words >> 32 - bits
    return rotated


def _hash_words(words: Array, length: int, seed: int) -> Array:
    """Each row holds one key of `length` bytes, filled with zeros to a whole word."""
    state = np.full(len(words), seed % 2**32, np.uint32)
    for index, column in enumerate((_rotated(words * 0xCC9E2D51, 15) * 0x1B873593).T):
        state ^= column
        if index < length // 4:
            state = _rotated(state, 13) * 5 + 0xE6546B64
    state ^= length
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return np.asarray(state ^ state >> 16)
