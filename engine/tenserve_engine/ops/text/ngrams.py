"""TfIdfVectorizer."""

import itertools
from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, dtypes
from tenserve_engine.ops.budget import interruptible
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.site import Site


class _Grams:
    """The pool's n-grams of one length, as a tree of prefixes that whole arrays walk down."""

    def __init__(self, words: Array, first_number: int, vocabulary_size: int) -> None:
        self.length = words.shape[1]
        self._base = vocabulary_size
        self._levels = []
        prefixes = np.zeros(len(words), np.int64)
        for column in words.T:
            keys, prefixes = np.unique(prefixes * self._base + column, return_inverse=True)
            self._levels.append(keys)
        self._numbers = np.empty(len(words), np.int64)
        self._numbers[prefixes] = first_number + np.arange(len(words))

    def find(self, words: Array, stride: int) -> tuple[Array, Array]:
        """The row and the number in the pool of each occurrence with words `stride` apart."""
        row, start = np.nonzero(words[:, : words.shape[1] - (self.length - 1) * stride] >= 0)
        prefixes = np.zeros(len(row), np.int64)
        for depth, keys in enumerate(self._levels):
            word = words[row, start + depth * stride]
            wanted = prefixes * self._base + word
            prefixes = keys.searchsorted(wanted)
            known = (word >= 0) & (keys.take(prefixes, mode="clip") == wanted)
            row, start, prefixes = row[known], start[known], prefixes[known]
        return row, self._numbers[prefixes]


def _shape(site: Site) -> PartialShape:
    return (*site.shape(0)[:-1], max(site["ngram_indexes"]) + 1)


def _rows(site: Site, position: int, axis: int) -> int | None:
    return 0 if axis == 0 and site.rank(0) == 2 else None


@op("TfIdfVectorizer", since=9, shape=_shape, rows=_rows)
class TfIdfVectorizer:
    def __init__(
        self,
        *,
        max_gram_length: int,
        max_skip_count: int,
        min_gram_length: int,
        mode: str,
        ngram_counts: tuple[int, ...],
        ngram_indexes: tuple[int, ...],
        pool_int64s: tuple[int, ...] = (),
        pool_strings: tuple[str, ...] = (),
        weights: tuple[float, ...] = (),
    ) -> None:
        if mode not in ("TF", "IDF", "TFIDF"):
            raise OperatorError(f"mode must be TF, IDF or TFIDF, not {mode!r}")
        if bool(pool_int64s) == bool(pool_strings):
            raise OperatorError("it needs exactly one of pool_int64s and pool_strings")
        if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
            raise OperatorError(
                f"n-grams cannot have lengths from {min_gram_length} to {max_gram_length} "
                f"with {max_skip_count} skips"
            )
        pool = pool_strings or pool_int64s
        self._vocabulary: dict[Any, int] = dict(zip(dict.fromkeys(pool), itertools.count()))
        words = self._numbered(pool)
        self._grams, count = [], 0
        for length, (start, stop) in enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1):
            if not 0 <= start <= stop <= len(pool) or (stop - start) % length:
                raise OperatorError(f"ngram_counts does not divide the pool into {length}-grams")
            grams = words[start:stop].reshape(-1, length)
            if len(grams) and min_gram_length <= length <= max_gram_length:
                self._grams.append(_Grams(grams, count, len(self._vocabulary)))
            count += len(grams)
        if len(ngram_indexes) < max(count, 1) or min(ngram_indexes) < 0:
            raise OperatorError(f"ngram_indexes must give a position to each of {count} n-grams")
        if weights and len(weights) != len(ngram_indexes):
            raise OperatorError(f"there are {len(weights)} weights for {count} n-grams")
        self._columns, self._width = np.array(ngram_indexes), max(ngram_indexes) + 1
        weighted = weights and mode != "TF"
        self._weights = np.array(weights if weighted else [1] * len(ngram_indexes), np.float32)
        self._counts, self._max_stride = mode != "IDF", max_skip_count + 1
        self._takes_text = bool(pool_strings)

    def __call__(self, x: Array, /) -> Array:
        if x.ndim not in (1, 2):
            raise OperatorError(f"the input must have shape [C] or [N, C], not {list(x.shape)}")
        if x.dtype.kind not in ("O" if self._takes_text else "iu"):
            wanted = "text" if self._takes_text else "integers"
            raise OperatorError(f"the input must be {wanted}, not {dtypes.name_of(x.dtype)}")
        words = np.atleast_2d(self._numbered(x.ravel().tolist()).reshape(x.shape))
        y = np.zeros((len(words), self._width), np.float32)
        for grams in self._grams:
            fitting = 1 if grams.length == 1 else (words.shape[1] - 1) // (grams.length - 1)
            for stride in interruptible(range(1, min(fitting, self._max_stride) + 1)):
                row, number = grams.find(words, stride)
                if self._counts:
                    np.add.at(y, (row, self._columns[number]), self._weights[number])
                else:
                    y[row, self._columns[number]] = self._weights[number]
        return y.reshape(*x.shape[:-1], self._width)

    def _numbered(self, items: Any) -> Array:
        numbers = map(self._vocabulary.get, items, itertools.repeat(-1))
        return np.fromiter(numbers, np.int64, len(items))
