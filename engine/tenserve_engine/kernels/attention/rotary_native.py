"""Rotary position embeddings."""

from tenserve_engine.device.jit.compiler import implements, inlined
from tenserve_engine.device.jit.pointers import Floats, Ints
from tenserve_engine.device.jit.tracing import Term, loop, traced
from tenserve_engine.device.jit.vectors import spans
from tenserve_engine.kernels.attention.rotary_job import ROTATE, RotaryJob

# Where each operand's strides start: batch, head, token and column.
_X, _OUT, _COS, _SIN = 0, 4, 8, 12


@implements(ROTATE)
def rotate(
    job: RotaryJob,
    task: int,
    scratch: Floats,
    strides: Ints,
    x: Floats,
    cos: Floats,
    sin: Floats,
    out: Floats,
) -> None:
    stop = min((task + 1) * job.task_tokens, job.batch * job.tokens)
    for index in range(task * job.task_tokens, stop):
        item, token = index // job.tokens, index % job.tokens
        own_cos = cos + _place(strides + _COS, item, 0, token)
        own_sin = sin + _place(strides + _SIN, item, 0, token)
        for head in range(job.heads):
            source = x + _place(strides + _X, item, head, token)
            target = out + _place(strides + _OUT, item, head, token)
            if job.interleaved:
                _rotate_neighbours(source, own_cos, own_sin, job.pairs, target)
            else:
                _rotate_halves(source, own_cos, own_sin, job.pairs, target)
            for column in range(2 * job.pairs, job.depth):
                target[column] = source[column]


@inlined
def _place(strides: Ints, item: int, head: int, token: int) -> int:
    return item * strides[0] + head * strides[1] + token * strides[2]


def _rotated(a: Term, b: Term, cos: Term, sin: Term) -> tuple[Term, Term]:
    return a * cos - b * sin, a * sin + b * cos


@traced
def _rotate_halves(x: Term, cos: Term, sin: Term, pairs: Term, out: Term) -> None:
    for span in spans(pairs):
        first, second = _rotated(*(span.load(pointer) for pointer in (x, x + pairs, cos, sin)))
        span.store(out, first)
        span.store(out + pairs, second)


@traced
def _rotate_neighbours(x: Term, cos: Term, sin: Term, pairs: Term, out: Term) -> None:
    with loop(0, pairs) as pair:
        at = 2 * pair
        out[at], out[at + 1] = _rotated(x[at], x[at + 1], cos[pair], sin[pair])
