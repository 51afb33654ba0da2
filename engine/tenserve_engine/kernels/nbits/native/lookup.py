"""Looks up rows of a block-quantized table."""

from tenserve_engine.device.jit.compiler import implements, inlined
from tenserve_engine.device.jit.pointers import Bytes, Floats, Ints, address_of
from tenserve_engine.kernels.elementwise.native.copies import fill
from tenserve_engine.kernels.nbits.job import LOOK_UP, LookupJob


@implements(LOOK_UP)
def look_up(
    job: LookupJob,
    task: int,
    scratch: Floats,
    indices: Ints,
    codes: Bytes,
    scales: Floats,
    zero_points: Bytes,
    out: Floats,
) -> None:
    """An index outside the table gives zeros, as the operator defines."""
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        index, line = indices[row], out + row * job.width
        if not -job.height <= index < job.height:
            fill(line, job.width, 0.0)
            continue
        index += job.height if index < 0 else 0
        own = codes + index * (job.width * job.bits >> 3)
        for block in range(job.blocks):
            zero = 1 << job.bits - 1
            if address_of(zero_points):
                zeros = zero_points + index * (job.blocks * job.bits + 7 >> 3)
                zero = _field(zeros, block, job.bits)
            scale, start = scales[index * job.blocks + block], block * job.block_size
            for column in range(start, min(start + job.block_size, job.width)):
                line[column] = (_field(own, column, job.bits) - zero) * scale


@inlined
def _field(packed: Bytes, index: int, bits: int) -> int:
    """One of the numbers that are packed into bytes, lowest bits first."""
    return packed[index * bits >> 3] >> (index * bits & 7) & (1 << bits) - 1
