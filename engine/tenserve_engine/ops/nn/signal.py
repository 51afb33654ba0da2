"""Fourier transforms, windows and mel filters. A last axis of size 2 holds complex numbers."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, Shape, dtypes
from tenserve_engine.ops import batch_rules, budget
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.shape_rules import dtype_attribute
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.operands import (
    integer,
    positive,
    require_min_rank,
    require_rank,
    require_shape,
    scalar,
)
from tenserve_engine.ops.tensor.precision import widened
from tenserve_engine.ops.tensor.shared_rules import same_axis_except


def _as_numbers(x: Array) -> Array:
    require_min_rank(x, 2)
    if x.shape[-1] not in (1, 2):
        raise OperatorError(
            f"the signal has shape {list(x.shape)}; its last size must be 1 (real) or 2 (complex)"
        )
    if x.shape[-1] == 1:
        return widened(x)[..., 0]
    pairs = np.ascontiguousarray(widened(x))
    return pairs.view(np.result_type(pairs, np.complex64))[..., 0]


def _as_pairs(numbers: Array, dtype: DType) -> Array:
    return (
        np.ascontiguousarray(numbers)[..., None].view(numbers.real.dtype).astype(dtype, copy=False)
    )


def _spectrum(numbers: Array, length: int, axis: int, onesided: int) -> Array:
    if not onesided:
        return np.fft.fft(numbers, length, axis)
    if numbers.dtype.kind == "c":
        raise OperatorError("a complex signal has no one-sided spectrum; set onesided to 0")
    return np.fft.rfft(numbers, length, axis)


def _signal_axis(axis: int, rank: int) -> int:
    if normalize_axis(axis, rank) == rank - 1:
        raise OperatorError(f"axis {axis} holds real and imaginary parts; name an earlier one")
    return axis % rank


def _dft_axis(site: Site) -> int:
    axis = site.ints(2)[0] if site.has(2) else site.attributes.get("axis", -2)
    return _signal_axis(axis, site.rank(0))


def _dft_shape(site: Site) -> PartialShape:
    axis, shape = _dft_axis(site), site.shape(0)
    to_real = site["inverse"] and site["onesided"]
    length = site.dims(1)[0] if site.has(1) else 2 * (shape[axis] - 1) if to_real else shape[axis]
    bins = length // 2 + 1 if site["onesided"] and not to_real else length
    return *shape[:axis], bins, *shape[axis + 1 : -1], 1 if to_real else 2


_DFT_ROWS = same_axis_except(lambda site: (_dft_axis(site), -1))


@op("DFT", since=17, until=19, shape=_dft_shape, rows=_DFT_ROWS)
def dft_by_attribute(
    x: Array, length: Array | None = None, /, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    numbers, axis = _as_numbers(x), _signal_axis(axis, x.ndim)
    default = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    count = positive("dft_length", default if length is None else integer(length, "dft_length"))
    budget.reserve(numbers.size // max(1, x.shape[axis]) * count * numbers.itemsize)
    if inverse:
        return _as_pairs((np.fft.irfft if onesided else np.fft.ifft)(numbers, count, axis), x.dtype)
    return _as_pairs(_spectrum(numbers, count, axis, onesided), x.dtype)


@op("DFT", since=20, shape=_dft_shape, rows=_DFT_ROWS)
def dft(
    x: Array,
    length: Array | None = None,
    axis: Array | None = None,
    /,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    along = -2 if axis is None else integer(axis, "axis")
    return dft_by_attribute(x, length, axis=along, inverse=inverse, onesided=onesided)


def _stft_shape(site: Site) -> Shape:
    batch, samples = site.shape(0)[:2]
    length = site.shape(2)[0] if site.has(2) else site.dims(3)[0] if site.has(3) else samples
    frames = (samples - length) // site.dims(1)[0] + 1
    return batch, frames, length // 2 + 1 if site["onesided"] else length, 2


@op("STFT", since=17, shape=_stft_shape, rows=batch_rules.first_axis)
def stft(
    x: Array,
    step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    /,
    *,
    onesided: int = 1,
) -> Array:
    require_rank("the signal", x, 2, 3)
    # PyTorch's exporter leaves out the last axis of a real signal.
    numbers = _as_numbers(x if x.ndim == 3 else x[..., None])
    length = x.shape[1] if window is None else window.size
    length = length if frame_length is None else integer(frame_length, "frame_length")
    if positive("frame_length", length) > x.shape[1]:
        raise OperatorError(f"a signal of {x.shape[1]} samples is shorter than a frame of {length}")
    hop = positive("frame_step", integer(step, "frame_step"))
    frames = sliding_window_view(numbers, length, 1)[:, ::hop]
    budget.reserve(2 * frames.nbytes)
    if window is not None:
        require_shape("the window", window, length)
        # In a silent frame, rounded products often cancel to a bin of exactly 0. Vocoders such
        # as Kokoro's divide a bin's two parts for its phase, and would give nothing but NaN.
        frames = frames * window.astype(np.float64)
    return _as_pairs(_spectrum(frames, length, 2, onesided), x.dtype)


def _cosine_sum(size: Array, periodic: int, datatype: int, *coefficients: float) -> Array:
    count = integer(size, "size")
    if count < 0:
        raise OperatorError(f"size is {count}; it must not be negative")
    budget.reserve(8 * count)
    phase = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
    window = sum(c * np.cos(harmonic * phase) for harmonic, c in enumerate(coefficients))
    return np.asarray(window).astype(dtypes.from_code(datatype))


def _window_shape(site: Site) -> Shape:
    return site.dims(0)


_OUTPUT_DTYPE = dtype_attribute("output_datatype")


@op("HannWindow", since=17, shape=_window_shape, dtype=_OUTPUT_DTYPE)
def hann_window(size: Array, /, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _cosine_sum(size, periodic, output_datatype, 0.5, -0.5)


@op("BlackmanWindow", since=17, shape=_window_shape, dtype=_OUTPUT_DTYPE)
def blackman_window(size: Array, /, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _cosine_sum(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@op("HammingWindow", since=17, until=28, shape=_window_shape, dtype=_OUTPUT_DTYPE)
def exact_hamming_window(size: Array, /, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _cosine_sum(size, periodic, output_datatype, 25 / 46, -21 / 46)


@op("HammingWindow", since=29, shape=_window_shape, dtype=_OUTPUT_DTYPE)
def hamming_window(
    size: Array,
    /,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Array:
    return _cosine_sum(size, periodic, output_datatype, alpha, -beta)


@op(
    "MelWeightMatrix",
    since=17,
    shape=lambda site: (site.dims(1)[0] // 2 + 1, site.dims(0)[0]),
    dtype=_OUTPUT_DTYPE,
)
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge: Array,
    upper_edge: Array,
    /,
    *,
    output_datatype: int = 1,
) -> Array:
    bands = positive("num_mel_bins", integer(num_mel_bins, "num_mel_bins"))
    length = positive("dft_length", integer(dft_length, "dft_length"))
    rate = positive("sample_rate", integer(sample_rate, "sample_rate"))
    low, high = (
        float(scalar(lower_edge, "the lower edge")),
        float(scalar(upper_edge, "the upper edge")),
    )
    if not 0 <= low <= high <= rate / 2:
        raise OperatorError(
            f"the edges are {low} and {high} Hz; they must rise from 0 to {rate / 2}"
        )
    budget.reserve(8 * (length // 2 + 1) * bands)
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = np.where(bins == peak, 1, np.fmax(slopes, 0))
    return weights.astype(dtypes.from_code(output_datatype))
