"""Random operators. A seed fixes a node's stream, which runs on from one call to the next."""

import struct

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, dtypes
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops.nn.softmax import softmax
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import dtype_attribute, like_input
from tenserve_engine.ops.tensor.operands import positive, require_rank
from tenserve_engine.ops.tensor.precision import widened


class _Sampler:
    def __init__(self, *, dtype: int = 0, seed: float | None = None) -> None:
        self.dtype = dtypes.from_code(dtype) if dtype else None
        entropy = None if seed is None else int.from_bytes(struct.pack("d", seed))
        self.generator = np.random.default_rng(entropy)

    def result_dtype(self, x: Array) -> DType:
        return x.dtype if self.dtype is None else self.dtype


def _precision(dtype: DType) -> type[np.float32 | np.float64]:
    if not dtypes.is_float(dtype):
        raise OperatorError(f"it cannot draw {dtypes.name_of(dtype)}; set dtype to a float type")
    return np.float64 if dtype.itemsize == 8 else np.float32


@op("RandomNormalLike", shape=like_input, dtype=dtype_attribute("dtype"), random=True)
class RandomNormalLike(_Sampler):
    def __init__(
        self, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
    ) -> None:
        super().__init__(dtype=dtype, seed=seed)
        self.mean, self.scale = mean, scale

    def __call__(self, x: Array, /) -> Array:
        dtype = self.result_dtype(x)
        values = self.generator.standard_normal(x.shape, _precision(dtype))
        return np.asarray(values * self.scale + self.mean, dtype)


@op("RandomUniformLike", shape=like_input, dtype=dtype_attribute("dtype"), random=True)
class RandomUniformLike(_Sampler):
    def __init__(
        self, *, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: float | None = None
    ) -> None:
        super().__init__(dtype=dtype, seed=seed)
        self.low, self.high = low, high

    def __call__(self, x: Array, /) -> Array:
        dtype = self.result_dtype(x)
        values = self.generator.random(x.shape, _precision(dtype))
        return np.asarray(values * (self.high - self.low) + self.low, dtype)


def _template(shape: Ints) -> Array:
    if min(shape, default=0) < 0:
        raise OperatorError(f"shape {list(shape)} has a negative size")
    return np.broadcast_to(np.float32(0), shape)


@op("RandomNormal", shape=lambda site: site["shape"], dtype=dtype_attribute("dtype"), random=True)
class RandomNormal:
    def __init__(
        self,
        *,
        shape: Ints,
        dtype: int = 1,
        mean: float = 0.0,
        scale: float = 1.0,
        seed: float | None = None,
    ) -> None:
        self.template = _template(shape)
        self.draw = RandomNormalLike(dtype=dtype, mean=mean, scale=scale, seed=seed)

    def __call__(self) -> Array:
        return self.draw(self.template)


@op("RandomUniform", shape=lambda site: site["shape"], dtype=dtype_attribute("dtype"), random=True)
class RandomUniform:
    def __init__(
        self,
        *,
        shape: Ints,
        dtype: int = 1,
        high: float = 1.0,
        low: float = 0.0,
        seed: float | None = None,
    ) -> None:
        self.template = _template(shape)
        self.draw = RandomUniformLike(dtype=dtype, high=high, low=low, seed=seed)

    def __call__(self) -> Array:
        return self.draw(self.template)


@op("Bernoulli", since=15, shape=like_input, dtype=dtype_attribute("dtype"), random=True)
class Bernoulli(_Sampler):
    def __call__(self, probabilities: Array, /) -> Array:
        drawn = self.generator.random(probabilities.shape) < widened(probabilities)
        return np.asarray(drawn, self.result_dtype(probabilities))


@op(
    "Multinomial",
    since=7,
    shape=lambda site: (site.shape(0)[0], site["sample_size"]),
    dtype=dtype_attribute("dtype"),
    random=True,
)
class Multinomial(_Sampler):
    def __init__(self, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> None:
        super().__init__(dtype=dtype, seed=seed)
        self.sample_size = positive("sample_size", sample_size)

    def __call__(self, logits: Array, /) -> Array:
        require_rank("the input", logits, 2)
        batch, classes = len(logits), positive("the number of classes", logits.shape[1])
        bounds = softmax(logits.astype(np.float64)).cumsum(1)
        if np.isnan(bounds).any():
            raise OperatorError("each row needs a finite largest log-probability, and no NaN")
        # Lifting each row by its index puts all of them in one sorted array.
        row = np.arange(batch)[:, None]
        draws = self.generator.random((batch, self.sample_size)) + row
        found = np.searchsorted((bounds / bounds[:, -1:] + row).ravel(), draws, "right")
        return np.asarray(np.minimum(found - row * classes, classes - 1), self.dtype)
