"""Pipelines: models whose steps are other models."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tenserve.errors import ServiceError, SetupError
from tenserve.serving.budget import size_of
from tenserve.serving.calls import Answer, Call
from tenserve.serving.repository.config import ModelConfig, PipelineStep
from tenserve.wire.datatypes import datatype_of
from tenserve_engine import RunResult, ValueSpec

RunStep = Callable[[PipelineStep, Call], Awaitable[Answer]]


class Signature(NamedTuple):
    """What a step's model takes and gives."""

    inputs: Mapping[str, ValueSpec]
    required: frozenset[str]
    outputs: Mapping[str, ValueSpec]


class Pipeline:
    """Steps in an order in which they can run, with the type of every value between them."""

    def __init__(self, config: ModelConfig, signatures: Sequence[Signature]) -> None:
        """Raises `SetupError` if the steps do not fit their models or each other."""
        self.steps = config.steps
        self.types: dict[str, ValueSpec] = {}
        self._producers: dict[str, int] = {}
        """The index of the step that makes each value."""
        for index, signature in enumerate(signatures):
            self._add_outputs(index, signature)
        for index, signature in enumerate(signatures):
            self._check_inputs(index, signature)

        read = {value for step in self.steps for value in step.inputs.values()}
        self.inputs = [value for value in self.types if value not in self._producers]
        self.outputs = config.outputs or [value for value in self._producers if value not in read]
        if missing := set(self.outputs) - self._producers.keys():
            raise SetupError(f"no step gives its output {min(missing)!r}")
        self._check_declared(config.declared)
        self.order = self._needed_for(list(self._producers))

    def label(self, index: int) -> str:
        return f"step {index + 1} ({self.steps[index].model})"

    async def run(self, call: Call, run_step: RunStep, *, runs_all: bool) -> tuple[Answer, int]:
        """The answer, and the bytes that are still reserved for the values between steps.

        Without `runs_all`, only the steps that the call's outputs need are run.
        """
        values, answers = dict(call.inputs), list[Answer]()
        tasks: dict[int, asyncio.Task[None]] = {}

        async def run(index: int) -> None:
            step = self.steps[index]
            for earlier in self._before(index):
                await tasks[earlier]
            inputs = {name: values[value] for name, value in step.inputs.items() if value in values}
            try:
                answer = await run_step(
                    step, Call(inputs, frozenset(step.outputs), is_large=call.is_large)
                )
            except ServiceError as error:
                raise type(error)(f"{self.label(index)} failed: {error}") from None
            answers.append(answer)
            values.update({value: answer.values[name] for name, value in step.outputs.items()})

        for index in self.order if runs_all else self._needed_for(sorted(call.outputs)):
            tasks[index] = asyncio.create_task(run(index))
        try:
            await asyncio.gather(*tasks.values())
        finally:
            for task in tasks.values():
                task.cancel()
        names = [*(name for name in self.outputs if name in call.outputs), *call.outputs]
        result = RunResult({name: values[name] for name in names})
        held = sum(answer.size for answer in answers)
        size = min(size_of(result.values()), held)
        return Answer(result, size, sum(answer.seconds for answer in answers)), held - size

    def _add_outputs(self, index: int, signature: Signature) -> None:
        for name, value in self.steps[index].outputs.items():
            if name not in signature.outputs:
                raise SetupError(
                    f"{self.label(index)} has no output {name!r}, only {[*signature.outputs]}"
                )
            if value in self._producers:
                other = self.label(self._producers[value])
                raise SetupError(f"{self.label(index)} and {other} both give {value!r}")
            self._producers[value], self.types[value] = index, signature.outputs[name]

    def _check_inputs(self, index: int, signature: Signature) -> None:
        label, mapping = self.label(index), self.steps[index].inputs
        if missing := signature.required - mapping.keys():
            raise SetupError(f"{label} is not given its input {min(missing)!r}")
        for name, value in mapping.items():
            if (wanted := signature.inputs.get(name)) is None:
                raise SetupError(f"{label} has no input {name!r}, only {[*signature.inputs]}")
            if not _fits(given := self.types.setdefault(value, wanted), wanted):
                raise SetupError(f"{label} takes {name!r} as {wanted}, but {value!r} is {given}")

    def _check_declared(self, declared: Mapping[str, str]) -> None:
        """Check the steps against the inputs, outputs and datatypes that an ensemble lists."""
        if declared and (unlisted := set(self.inputs) - declared.keys()):
            raise SetupError(
                f"a step reads {min(unlisted)!r}, which is no input and no step's output"
            )
        for value, datatype in declared.items():
            if value not in self.types:
                raise SetupError(f"no step reads its input {value!r}")
            dtype = self.types[value].dtype
            if dtype is not None and datatype not in ("INVALID", datatype_of(dtype)):
                raise SetupError(f"{value!r} is declared as {datatype}, but is {self.types[value]}")

    def _before(self, index: int) -> Iterator[int]:
        values = self.steps[index].inputs.values()
        return (self._producers[value] for value in values if value in self._producers)

    def _needed_for(self, values: Sequence[str]) -> list[int]:
        """The steps that make these values, each after those that it waits for."""
        order: dict[int, None] = {}

        def visit(index: int, waiting: tuple[int, ...]) -> None:
            if index in waiting:
                raise SetupError(f"{self.label(index)} waits for its own output")
            if index not in order:
                for earlier in self._before(index):
                    visit(earlier, (*waiting, index))
                order[index] = None

        for value in values:
            if value in self._producers:
                visit(self._producers[value], ())
        return list(order)


def _fits(given: ValueSpec, wanted: ValueSpec) -> bool:
    """Whether a value may suit an input, as far as their types and shapes are known."""
    if wanted.kind == "optional" and given.kind != "optional" and wanted.element:
        return _fits(given, wanted.element)
    if (
        given.dtype is not None
        and wanted.dtype is not None
        and given.dtype not in (wanted.dtype, *wanted.also_accepts)
    ):
        return False
    if given.shape is None or wanted.shape is None:
        return given.kind == wanted.kind
    sizes: Any = zip(given.shape, wanted.shape, strict=False)
    return len(given.shape) == len(wanted.shape) and not any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes
    )
