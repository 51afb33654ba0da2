"""The state of sequences, which the server keeps from one step to the next."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tenserve.errors import InvalidRequest, Overloaded, SetupError
from tenserve.serving.budget import size_of
from tenserve.serving.calls import Call, SequenceStep
from tenserve.serving.repository.config import Control, ModelConfig, StateInput
from tenserve.serving.scheduling.lane import Ticket
from tenserve.wire.binary import read_binary
from tenserve.wire.datatypes import TEXT, Array
from tenserve.wire.values import fit_shape
from tenserve_engine import Model, RunResult, ValueSpec

_REMEMBERED_ENDINGS = 4096
_SWEEPS_PER_TIMEOUT = 4


@dataclass(slots=True, eq=False)
class _Sequence:
    state: dict[str, Any] | None = None
    """The next step's inputs; None until a first step has succeeded, and after the last."""
    size: int = 0
    last_used: float = 0.0
    turns: deque[Ticket] = field(default_factory=deque)
    """The step in progress, and those that wait for it."""


class Turn(NamedTuple):
    """A step's place in its sequence. The ticket is settled when those before it are over."""

    step: SequenceStep
    sequence: _Sequence
    ticket: Ticket


class Sequences:
    """One model's sequences. A state changes only when a step has succeeded."""

    def __init__(self, name: str, engine: Model, config: ModelConfig) -> None:
        """Raises `SetupError` if the configured state does not fit the model."""
        self._name, self._config, self._engine = name, config, engine
        self._specs = {spec.name: spec for spec in (*engine.inputs, *engine.defaults)}
        self._live: dict[int | str, _Sequence] = {}
        self._endings: dict[int | str, str] = {}
        """Why each of the most recent sequences that did not end by itself is gone."""
        self._sweep: asyncio.TimerHandle | None = None
        self.bytes_held = 0
        self.inputs = config.state.keys() | config.controls.keys()
        """The inputs that the server supplies."""
        self.outputs = frozenset(state.output for state in config.state.values())
        self._check({spec.name: spec for spec in engine.outputs})

    def __len__(self) -> int:
        return len(self._live)

    def join(self, step: SequenceStep) -> Turn:
        """Queue a step behind the earlier ones of its sequence. `leave` must follow."""
        sequence = self._live.get(step.id)
        if sequence and self._has_expired(sequence, time.monotonic()):
            self._expire(step.id)
            sequence = None
        if sequence is None:
            if not step.start:
                raise self._unknown(step)
            if len(self._live) >= self._config.max_sequences:
                raise Overloaded(f"model {self._name!r} has its limit of {len(self)} sequences")
            sequence = self._live[step.id] = _Sequence()
            self._endings.pop(step.id, None)
            self._sweep = self._sweep or self._sweep_later()
        if len(sequence.turns) >= self._config.max_queue_size:
            raise Overloaded(f"sequence {step.id!r} has {len(sequence.turns)} steps waiting")
        sequence.turns.append(ticket := Ticket())
        if len(sequence.turns) == 1:
            ticket.settle()
        return Turn(step, sequence, ticket)

    def supply(self, turn: Turn, call: Call) -> None:
        """Add the state and the controls to a call's inputs. Those that it has already are kept."""
        if turn.sequence.state is None and not turn.step.start:
            raise self._unknown(turn.step)
        call.inputs = self._completed(call.inputs, turn.step, turn.sequence.state)

    def first_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """These inputs, with the state and the controls of a sequence's first step."""
        return self._completed(inputs, SequenceStep(1, True, False), None)

    def commit(self, turn: Turn, values: RunResult) -> None:
        """Keep a step's outputs for the next step, or end the sequence."""
        sequence, feeds = turn.sequence, self._config.state.items()
        # They are copied, since a part of a merged run's output would keep all of it.
        state = None if turn.step.end else {name: values[s.output].copy() for name, s in feeds}
        growth = size_of((state or {}).values()) - sequence.size
        if growth > 0 and self.bytes_held + growth > self._config.max_state_memory:
            limit = self._config.max_state_memory.human_readable()
            raise Overloaded(f"the sequences of model {self._name!r} hold their limit of {limit}")
        sequence.state = state
        sequence.size += growth
        self.bytes_held += growth

    def leave(self, turn: Turn) -> None:
        step, sequence, ticket = turn
        sequence.turns.remove(ticket)
        sequence.last_used = time.monotonic()
        if sequence.turns:
            sequence.turns[0].settle()
        elif sequence.state is None:
            del self._live[step.id]

    def note_reload(self, old: "Sequences") -> None:
        """Record that the old model's sequences have ended, so that their callers are told why."""
        self._endings = old._endings | dict.fromkeys(old._live, "ended when the model was reloaded")

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()

    def _check(self, outputs: dict[str, ValueSpec]) -> None:
        for name in self.inputs:
            spec = self._specs.get(name)
            if spec is None or spec.kind != "tensor" or spec.dtype is None or spec.shape is None:
                raise SetupError(
                    f"its sequences feed {name!r}, which is no input of a known type and rank"
                )
        for name, state in self._config.state.items():
            if (output := outputs.get(state.output)) is None:
                raise SetupError(
                    f"state {name!r} is fed by {state.output!r}, but the outputs are {[*outputs]}"
                )
            if output.dtype != self._specs[name].dtype:
                raise SetupError(
                    f"state {name!r} is {self._specs[name]}, but {state.output!r} is {output}"
                )
            try:
                first = _initial_value(self._specs[name], state, self._shape(name, 1))
                fit_shape(self._specs[name], first.shape)
            except InvalidRequest as error:
                raise SetupError(f"the initial state does not fit: {error}") from None

    def _completed(
        self, inputs: dict[str, Any], step: SequenceStep, state: dict[str, Any] | None
    ) -> dict[str, Any]:
        rows = self._rows_of(inputs)
        if state is None or step.start:
            state = {
                name: _initial_value(self._specs[name], each, self._shape(name, rows))
                for name, each in self._config.state.items()
            }
        controls = {
            name: _control_value(self._specs[name], control, step, self._shape(name, rows))
            for name, control in self._config.controls.items()
        }
        return state | controls | inputs

    def _rows_of(self, inputs: dict[str, Any]) -> int:
        """The size of the inputs' batch axis, or 1 if they have none."""
        axes = self._engine.batching.input_axes
        shapes = ((np.shape(x), axes.get(name)) for name, x in inputs.items())
        return next((shape[axis] for shape, axis in shapes if axis is not None and shape), 1)

    def _shape(self, name: str, rows: int) -> list[int]:
        """An input's shape for so many rows, with 1 for any other open dimension."""
        batch_axis = self._engine.batching.input_axes.get(name)
        sizes = enumerate(self._specs[name].shape or ())
        return [
            size if isinstance(size, int) else rows if axis == batch_axis else 1
            for axis, size in sizes
        ]

    def _unknown(self, step: SequenceStep) -> InvalidRequest:
        cause = self._endings.get(
            step.id, "is not known to this version on this replica, or has ended"
        )
        return InvalidRequest(
            f"sequence {step.id!r} of model {self._name!r} {cause}; "
            "its first request must have the START flag, sequence_start"
        )

    def _has_expired(self, sequence: _Sequence, now: float) -> bool:
        return not sequence.turns and now > sequence.last_used + self._config.sequence_timeout

    def _expire(self, sequence_id: int | str) -> None:
        self.bytes_held -= self._live.pop(sequence_id).size
        self._endings[sequence_id] = (
            f"expired after {self._config.sequence_timeout:g} s without a request"
        )
        while len(self._endings) > _REMEMBERED_ENDINGS:
            del self._endings[next(iter(self._endings))]

    def _sweep_later(self) -> asyncio.TimerHandle:
        delay = self._config.sequence_timeout / _SWEEPS_PER_TIMEOUT
        return asyncio.get_running_loop().call_later(delay, self._sweep_now)

    def _sweep_now(self) -> None:
        now = time.monotonic()
        for sequence_id, sequence in list(self._live.items()):
            if self._has_expired(sequence, now):
                self._expire(sequence_id)
        self._sweep = self._sweep_later() if self._live else None


def _initial_value(spec: ValueSpec, state: StateInput, default_shape: list[int]) -> Array:
    assert spec.dtype is not None, "it was checked at load"
    shape = tuple(default_shape if state.shape is None else state.shape)
    if state.data is not None:
        return read_binary(spec.name, memoryview(state.data), spec.dtype, shape)
    return np.full(shape, "" if spec.dtype == TEXT else 0, spec.dtype)


def _control_value(spec: ValueSpec, control: Control, step: SequenceStep, shape: list[int]) -> Any:
    if control.kind != "id":
        flag = {"start": step.start, "end": step.end, "ready": True}[control.kind]
        return np.full(shape, control.false_true[flag], spec.dtype)
    try:
        return np.full(shape, np.array(str(step.id) if spec.dtype == TEXT else step.id, spec.dtype))
    except (ValueError, OverflowError):
        raise InvalidRequest(
            f"input {spec.name!r} is {spec}, which cannot hold the sequence's id"
        ) from None
