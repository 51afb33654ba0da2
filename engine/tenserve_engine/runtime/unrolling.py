"""Writes a short block as one Python function, with a call for each step.

For a small model the executor's loop costs as much as the operators do. The function does what
`Run.perform` does in a run with no reports and no values to count. Its source holds only numbers
of slots and steps, never text from a model.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tenserve_engine.runtime.failures import raise_failure
from tenserve_engine.runtime.steps import Block, Segment, Step, as_outputs

_MOST_STEPS = 64
_HELPERS = {"as_outputs": as_outputs, "plain": (np.ndarray, list)}

_TEMPLATE = """
def unrolled(run, frame):
    check, launcher, at = run.check, run.launcher, None
    try:
        {body}
    except Exception as error:
        if at is not None:
            fail(at, locals())
        raise
    return [{outputs}]
"""


def unroll(block: Block) -> Callable[[Any, list[Any]], Sequence[Any]] | None:
    """A function of a run and a frame that returns the outputs, unless the block is long."""
    steps = [step for segment in block.segments for step in segment.steps]
    if not 0 < len(steps) <= _MOST_STEPS:
        return None
    writer = _Writer(block, steps)
    lines = [line for segment in block.segments for line in writer.segment(segment)]
    source = _TEMPLATE.format(body="\n        ".join(lines), outputs=writer.values(block.outputs))
    names: dict[str, Any] = {**_HELPERS, **writer.functions, "fail": partial(_fail, steps)}
    exec(compile(source, "<unrolled steps>", "exec"), names)
    function: Callable[[Any, list[Any]], Sequence[Any]] = names.pop("unrolled")
    return function


class _Writer:
    """Writes lines of source. The value in slot 7 is `v7` if a step makes it, else `frame[7]`."""

    def __init__(self, block: Block, steps: Sequence[Step]) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        """What the lines call, by name."""
        self._numbers = {step: number for number, step in enumerate(steps)}
        self._made = {slot for step in steps for slot in step.targets}
        self._all_slots = list(range(len(block.frame)))
        self._may_have_queued = True

    def values(self, slots: Iterable[int]) -> str:
        return ", ".join(f"v{slot}" if slot in self._made else f"frame[{slot}]" for slot in slots)

    def segment(self, segment: Segment) -> Iterator[str]:
        lines = [line for step in segment.steps for line in self._step(step)]
        if (replay := segment.replay) is None:
            yield from lines
            return
        yield "at = None"
        yield f"played = {self._name(replay.play)}(run, [{self.values(replay.inputs)}])"
        yield "if played is None:"
        yield from (f"    {line}" for line in lines)
        yield "else:"
        yield f"    [{self.values(replay.outputs)}], played = played, None"
        yield from (f"    {line}" for line in self._release(replay.spent))

    def _step(self, step: Step) -> Iterator[str]:
        yield "at = None"
        yield "if check: check()"
        if step.reads_data and self._may_have_queued:
            yield "if launcher: launcher.sync()"
            self._may_have_queued = False
        self._may_have_queued |= bool(step.kernel or step.bodies)
        first = "launcher, " if step.kernel else "run, " if step.bodies else ""
        operands = self.values(step.fetch(self._all_slots))
        yield f"at = {self._numbers[step]}"
        yield from self._store(f"{self._name(step.function)}({first}{operands})", step.targets)
        yield from self._release(step.spent)

    def _store(self, call: str, targets: Sequence[int]) -> Iterator[str]:
        """Lines that store a call's results. Only an unusual one goes through `as_outputs`."""
        names, count = self.values(targets), len(targets)
        if count == 1:
            yield f"{names} = {call}"
            yield f"if type({names}) not in plain: [{names}] = as_outputs({names}, 1)"
            return
        unusual = " or ".join(f"type(got[{index}]) not in plain" for index in range(count))
        yield f"got = {call}"
        yield f"if type(got) is not tuple or len(got) != {count} or {unusual}:"
        yield f"    got = as_outputs(got, {count})"
        yield f"[{names}], got = got, None"

    def _release(self, slots: Iterable[int]) -> Iterator[str]:
        return (f"v{slot} = None" for slot in slots if slot in self._made)

    def _name(self, function: Callable[..., Any]) -> str:
        self.functions[name := f"call{len(self.functions)}"] = function
        return name


def _fail(steps: Sequence[Step], number: int, variables: dict[str, Any]) -> None:
    frame = [variables.get(f"v{slot}", value) for slot, value in enumerate(variables["frame"])]
    step = steps[number]
    raise_failure(step, step.fetch(frame), variables.pop("error"), variables["launcher"])
