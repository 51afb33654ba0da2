"""Arranges steps into a block: frees each value after its last reader, and finds the segments."""

from collections.abc import Sequence
from dataclasses import replace

from tenserve_engine.runtime.replay import segments_of
from tenserve_engine.runtime.steps import Block, Segment, Step, steps_needed_for


def arranged(block: Block, prologue: Sequence[Step], body: Sequence[Step]) -> Block:
    """The block with these steps. It sets what each of them frees."""
    _mark_spent([*prologue, *body], block.outputs)
    segments: tuple[Segment, ...] = (Segment(tuple(body), None),)
    if any(map(_launches_kernels, body)):
        segments = tuple(segments_of(body, block))
    guards = any(step.predict or any(inner.has_guards for inner in step.bodies) for step in body)
    return replace(block, prologue=tuple(prologue), segments=segments, has_guards=guards)


def pruned(block: Block, positions: Sequence[int]) -> Block:
    """A block that computes only the outputs at these positions, with the same kernels."""
    outputs = tuple(block.outputs[position] for position in positions)
    types = [block.output_types[position] for position in positions]
    steps, early = steps_needed_for(outputs, block.steps), set(block.prologue)
    prologue = [replace(step) for step in steps if step in early]
    body = [replace(step) for step in steps if step not in early]
    return arranged(replace(block, outputs=outputs, output_types=types), prologue, body)


def _mark_spent(steps: Sequence[Step], outputs: Sequence[int]) -> None:
    live = {slot for step in steps for slot in step.targets}.difference(outputs)
    for step in reversed(steps):
        step.spent = tuple(live.intersection(step.sources + step.targets))
        live.difference_update(step.spent)


def _launches_kernels(step: Step) -> bool:
    inner = (each for body in step.bodies for each in body.all_steps())
    return any(each.kernel for each in (step, *inner))
