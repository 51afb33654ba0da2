"""Brings a product's input into the form that microkernels read: words of four uint8 channels."""

from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.pointers import Bytes, Floats, as_int32s
from tenserve_engine.device.jit.tracing import INT32, Term, traced
from tenserve_engine.device.jit.vectors import spans
from tenserve_engine.kernels.int8.job import STAGE, StagingJob


@traced
def _join_planes(count: Term, a: Term, b: Term, c: Term, d: Term, flips: Term, out: Term) -> None:
    for span in spans(count):
        first, second, third, last = (span.load(x).converted("zext", INT32) for x in (a, b, c, d))
        words = first | (second << 8) | (third << 16) | (last << 24)
        span.store(out, words ^ flips.converted("trunc", INT32))


@implements(STAGE)
def stage(job: StagingJob, task: int, scratch: Floats, x: Bytes, x_zero: Bytes, out: Bytes) -> None:
    """A group's last channel fills out its last word, where the weights are zero."""
    words = job.groups * ((job.depth + 3) // 4)
    flips, padded_width = job.sign_flip * 0x01010101, job.left + job.width + job.right
    for line in range(task * job.task_lines, min((task + 1) * job.task_lines, job.lines)):
        source = x + line // job.height * job.image_stride + line % job.height * job.line_stride
        target = as_int32s(out) + (line * padded_width + job.left) * words
        for index in range(-job.left * words, 0):
            target[index] = x_zero[0] * 0x01010101 ^ flips
        for index in range(job.width * words, (job.width + job.right) * words):
            target[index] = x_zero[0] * 0x01010101 ^ flips
        for group in range(job.groups):
            for channel in range(0, job.depth, 4):
                a = source + (group * job.depth + channel) * job.channel_stride
                b = a + min(1, job.depth - 1 - channel) * job.channel_stride
                c = a + min(2, job.depth - 1 - channel) * job.channel_stride
                d = a + min(3, job.depth - 1 - channel) * job.channel_stride
                if words == 1 and job.pixel_stride == 1:
                    _join_planes(job.width, a, b, c, d, flips, target)
                else:
                    for pixel in range(job.width):
                        at = pixel * job.pixel_stride
                        word = a[at] | b[at] << 8 | c[at] << 16 | d[at] << 24
                        target[pixel * words] = word ^ flips
                target = target + 1
