"""Pack and Unpack: small codes as a stream of bits, lowest first, along one axis."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, DType, Node, Shape, dims, dtypes
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.ops import budget
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.shape_rules import dtype_attribute
from tenserve_engine.ops.site import Site, normalize_axis
from tenserve_engine.ops.tensor.operands import integer, require_choice, require_within
from tenserve_engine.ops.tensor.shared_rules import same_axis_except

_WORDS = (np.dtype(np.uint8), np.dtype(np.uint32))


class _Coding(NamedTuple):
    """Each group of codes is the digits of one number, which takes `width` bits."""

    radix: int
    group: int
    width: int

    @classmethod
    def of(cls, bits: int, radix: int, group_size: int) -> "_Coding":
        if bool(bits) == bool(radix or group_size):
            raise OperatorError("give either bits, or both radix and group_size")
        if bits:
            require_choice("bits", bits, range(1, 9))
            return cls(2**bits, 1, bits)
        if not (2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63):
            raise OperatorError(
                f"radix is {radix} and group_size {group_size}; use a radix from 2 to 256 "
                "and groups that fit in 63 bits"
            )
        return cls(radix, group_size, (radix**group_size - 1).bit_length())

    def words(self, count: Dim, word: DType) -> Dim:
        bits = 8 * word.itemsize
        return ((count + self.group - 1) // self.group * self.width + bits - 1) // bits

    @property
    def powers(self) -> Array:
        return self.radix ** np.arange(self.group, dtype=np.int64)


def _in_runs(x: Array, runs: int, length: int) -> Array:
    """The last axis, cut or filled with zeros, as [runs, length]."""
    y = np.zeros((*x.shape[:-1], runs * length), x.dtype)
    y[..., : x.shape[-1]] = x[..., : runs * length]
    return y.reshape(*x.shape[:-1], runs, length)


def _joined(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _to_bits(numbers: Array, width: int) -> Array:
    budget.reserve(numbers.size * width)
    little = numbers.astype(numbers.dtype.newbyteorder("<"), "C")[..., None].view(np.uint8)
    return _joined(np.unpackbits(little, -1, width, "little"))


def _from_bits(bits: Array, count: int, width: int, dtype: DType) -> Array:
    octets = np.packbits(_in_runs(bits, count, width), -1, "little")
    return _in_runs(octets, 1, dtype.itemsize).view(dtype.newbyteorder("<"))[..., 0, 0]


def _with_size(site: Site, size: Callable[[Dim], Dim]) -> Shape:
    shape = site.shape(0)
    axis = normalize_axis(site["axis"], len(shape))
    return *shape[:axis], size(shape[axis]), *shape[axis + 1 :]


def _packed_shape(site: Site) -> Shape:
    coding = _Coding.of(site["bits"], site["radix"], site["group_size"])
    return _with_size(
        site, lambda count: coding.words(count, dtypes.from_code(site["output_type"]))
    )


_OTHER_AXES = same_axis_except(lambda site: [site["axis"]])


def _check_coding(node: Node) -> None:
    _Coding.of(*(node.attributes.get(name, 0) for name in ("bits", "radix", "group_size")))


@op(
    "Pack",
    since=29,
    shape=_packed_shape,
    dtype=dtype_attribute("output_type"),
    rows=_OTHER_AXES,
    check=_check_coding,
)
def pack(
    x: Array,
    /,
    *,
    axis: int = -1,
    bits: int = 0,
    group_size: int = 0,
    output_type: Literal[2, 12] = 2,
    radix: int = 0,
) -> Array:
    coding, word = _Coding.of(bits, radix, group_size), dtypes.from_code(output_type)
    require_within("the input", x, 0, coding.radix - 1)
    codes = np.moveaxis(x, normalize_axis(axis, x.ndim), -1)
    count = codes.shape[-1]
    if coding.group > 1:
        codes = _in_runs(codes, ceil_divide(count, coding.group), coding.group) @ coding.powers
    words = dims.evaluate(coding.words(count, word), {})
    packed = _from_bits(_to_bits(codes, coding.width), words, 8 * word.itemsize, word)
    return np.moveaxis(packed, -1, axis)


@op(
    "Unpack",
    since=29,
    shape=lambda site: _with_size(site, lambda _: site.dims(1)[0]),
    rows=_OTHER_AXES,
    check=_check_coding,
)
def unpack(
    x: Array, count: Array, /, *, axis: int = -1, bits: int = 0, group_size: int = 0, radix: int = 0
) -> Array:
    coding, wanted = _Coding.of(bits, radix, group_size), integer(count, "count")
    require_choice("the input's type", x.dtype, _WORDS)
    words = np.moveaxis(x, normalize_axis(axis, x.ndim), -1)
    if wanted < 0 or words.shape[-1] != coding.words(wanted, x.dtype):
        raise OperatorError(f"{words.shape[-1]} words are not the packed form of {wanted} codes")
    stream, groups = _to_bits(words, 8 * x.itemsize), ceil_divide(wanted, coding.group)
    numbers = _from_bits(
        stream, groups, coding.width, dtypes.INT64 if coding.group > 1 else _WORDS[0]
    )
    require_within("the packed input", numbers, 0, coding.radix**coding.group - 1)
    if coding.group > 1:
        numbers = _joined(numbers[..., None] // coding.powers % coding.radix)[..., :wanted]
    return np.moveaxis(numbers.astype(np.uint8, copy=False), -1, axis)
