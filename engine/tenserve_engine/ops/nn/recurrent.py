"""RNN, GRU and LSTM. The input's share of every step is one product, taken before the loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops import budget
from tenserve_engine.ops.nn.activations import Activation, named_activation
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import (
    require_choice,
    require_rank,
    require_shape,
    require_within,
)
from tenserve_engine.ops.tensor.precision import widened

_State: TypeAlias = tuple[Array, ...]
Step: TypeAlias = Callable[[Array, _State], _State]
"""From a step's projected input, which it may overwrite, and the state, to the next state."""


def recurrent_shapes(site: Site, hidden_axis: int = 2) -> list[PartialShape | None]:
    if site.rank(0) != 3:
        raise OperatorError(f"the input has {site.rank(0)} axes; it must have 3")
    directions, hidden = site.shape(2)[0], site.shape(2)[hidden_axis]
    first, second, _ = site.shape(0)
    if site.attributes.get("layout"):
        return [(first, second, directions, hidden), *[(first, directions, hidden)] * 2]
    return [(first, directions, second, hidden), *[(directions, second, hidden)] * 2]


def _recurrent_rows(site: Site, position: int, axis: int) -> tuple[int, ...] | None:
    batch = 0 if site["layout"] else 1
    if axis != {0: batch, 4: 0, 5: batch, 6: batch}.get(position):
        return None
    return (2 * batch, batch, batch)[: len(site.node.outputs)]


class _Recurrent(ABC):
    gates: ClassVar[int]
    default_activations: ClassVar[tuple[str, ...]]

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
        require_choice("direction", attributes["direction"], directions)
        require_choice("layout", attributes["layout"], (0, 1))
        self.reversals = directions[attributes["direction"]]
        self.batch_first = bool(attributes["layout"])
        self.hidden_size: int | None = attributes["hidden_size"]
        self.clip: float | None = attributes["clip"]
        each = len(self.default_activations)
        names = attributes["activations"] or self.default_activations * len(self.reversals)
        if len(names) not in (each * len(self.reversals), each * 2):
            raise OperatorError(f"activations is {list(names)}; give {each} for each direction")
        alphas, betas = iter(attributes["activation_alpha"]), iter(attributes["activation_beta"])
        functions = [named_activation(name, alphas, betas) for name in names]
        self.activations = [functions[:each], functions[each:]]

    @abstractmethod
    def _step(
        self, recurrence: Array, bias: Array, peepholes: Array | None, activations: list[Activation]
    ) -> tuple[Step, Array]:
        """One direction's step, and the part of its two biases that can be added beforehand."""

    def _clipped(self, gates: Array) -> Array:
        return gates if self.clip is None else gates.clip(-self.clip, self.clip)

    def _run(
        self,
        x: Array,
        weight: Array,
        recurrence: Array,
        bias: Array | None,
        lengths: Array | None,
        initial: Sequence[Array | None],
        peepholes: Array | None = None,
    ) -> tuple[Array, ...]:
        require_rank("the input", x, 3)
        require_rank("W", weight, 3)
        require_rank("R", recurrence, 3)
        values = widened(x.swapaxes(0, 1) if self.batch_first else x)
        steps, batch, features = values.shape
        directions, hidden = len(self.reversals), self.hidden_size or recurrence.shape[2]
        width = self.gates * hidden
        if features != weight.shape[-1]:
            raise OperatorError(f"the input has {features} features; W takes {weight.shape[-1]}")
        require_shape("W", weight, directions, width, features)
        require_shape("R", recurrence, directions, width, hidden)
        bias = np.zeros((directions, 2 * width), values.dtype) if bias is None else widened(bias)
        require_shape("B", bias, directions, 2 * width)
        if peepholes is not None:
            require_shape("P", peepholes, directions, 3 * hidden)
        live = _live_steps(lengths, steps, batch)
        states = [self._initial(s, (directions, batch, hidden), values.dtype) for s in initial]
        y = np.empty((steps, directions, batch, hidden), values.dtype)
        budget.reserve(steps * batch * width * y.itemsize)
        flat = values.reshape(steps * batch, features)
        for d, reverse in enumerate(self.reversals):
            step, offset = self._step(
                widened(recurrence[d]).T,
                bias[d].reshape(2, width),
                None if peepholes is None else widened(peepholes[d, None]),
                self.activations[d],
            )
            projected = (flat @ widened(weight[d]).T).reshape(steps, batch, width)
            projected += offset
            state = tuple([s[d] for s in states])
            for t in budget.interruptible(range(steps)[:: -1 if reverse else 1]):
                following = step(projected[t], state)
                if live is not None:
                    pairs = zip(following, state, strict=True)
                    following = tuple([np.where(live[t], new, old) for new, old in pairs])
                state = following
                y[t, d] = state[0]
            for final, value in zip(states, state, strict=True):
                final[d] = value
        if live is not None:
            np.copyto(y, 0, where=~live[:, None])
            for final in states:
                np.copyto(final, 0, where=~live[0])
        if self.batch_first:
            y, states = y.transpose(2, 0, 1, 3), [state.swapaxes(0, 1) for state in states]
        return tuple([result.astype(x.dtype, copy=False) for result in (y, *states)])

    def _initial(self, state: Array | None, shape: Ints, dtype: DType) -> Array:
        if state is None:
            return np.zeros(shape, dtype)
        given = (shape[1], shape[0], shape[2]) if self.batch_first else shape
        require_shape("the initial state", state, *given)
        return (state.swapaxes(0, 1) if self.batch_first else state).astype(dtype, "C")


def _live_steps(lengths: Array | None, steps: int, batch: int) -> Array | None:
    """Whether each sequence has each step, as [step, batch, 1]; None if all have all."""
    if lengths is None:
        return None
    require_shape("sequence_lens", lengths, batch)
    require_within("sequence_lens", lengths, 0, steps)
    return None if (lengths == steps).all() else (np.arange(steps)[:, None] < lengths)[..., None]


@op("RNN", since=7, shape=recurrent_shapes, rows=_recurrent_rows)
class RNN(_Recurrent):
    gates = 1
    default_activations: ClassVar[tuple[str, ...]] = ("Tanh",)

    def __init__(
        self,
        *,
        activation_alpha: tuple[float, ...] = (),
        activation_beta: tuple[float, ...] = (),
        activations: tuple[str, ...] = ("Tanh", "Tanh"),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
    ) -> None:
        super().__init__(locals())

    def __call__(
        self,
        x: Array,
        weight: Array,
        recurrence: Array,
        bias: Array | None = None,
        lengths: Array | None = None,
        hidden: Array | None = None,
        /,
    ) -> tuple[Array, ...]:
        return self._run(x, weight, recurrence, bias, lengths, [hidden])

    def _step(
        self, recurrence: Array, bias: Array, peepholes: Array | None, activations: list[Activation]
    ) -> tuple[Step, Array]:
        def step(projected: Array, state: _State) -> _State:
            projected += state[0] @ recurrence
            return (activations[0](self._clipped(projected)),)

        return step, bias[0] + bias[1]


@op("GRU", since=7, shape=recurrent_shapes, rows=_recurrent_rows)
class GRU(RNN):
    gates = 3
    default_activations = ("Sigmoid", "Tanh")

    def __init__(
        self,
        *,
        activation_alpha: tuple[float, ...] = (),
        activation_beta: tuple[float, ...] = (),
        activations: tuple[str, ...] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> None:
        _Recurrent.__init__(self, locals())
        self.linear_before_reset = bool(linear_before_reset)

    def _step(
        self, recurrence: Array, bias: Array, peepholes: Array | None, activations: list[Activation]
    ) -> tuple[Step, Array]:
        gate, squash = activations
        n = len(recurrence)
        offset = bias[0] + bias[1]
        if self.linear_before_reset:
            offset[2 * n :] = bias[0, 2 * n :]
        early = recurrence if self.linear_before_reset else recurrence[:, : 2 * n]

        def step(projected: Array, state: _State) -> _State:
            (hidden,) = state
            carried = hidden @ early
            gates = gate(self._clipped(projected[:, : 2 * n] + carried[:, : 2 * n]))
            update, reset = gates[:, :n], gates[:, n:]
            if self.linear_before_reset:
                remembered = reset * (carried[:, 2 * n :] + bias[1, 2 * n :])
            else:
                remembered = (reset * hidden) @ recurrence[:, 2 * n :]
            candidate = squash(self._clipped(projected[:, 2 * n :] + remembered))
            return (candidate + update * (hidden - candidate),)

        return step, offset


@op("LSTM", since=7, shape=recurrent_shapes, rows=_recurrent_rows)
class LSTM(_Recurrent):
    gates = 4
    default_activations = ("Sigmoid", "Tanh", "Tanh")

    def __init__(
        self,
        *,
        activation_alpha: tuple[float, ...] = (),
        activation_beta: tuple[float, ...] = (),
        activations: tuple[str, ...] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
    ) -> None:
        super().__init__(locals())
        self.couples_gates = bool(input_forget)

    def __call__(
        self,
        x: Array,
        weight: Array,
        recurrence: Array,
        bias: Array | None = None,
        lengths: Array | None = None,
        hidden: Array | None = None,
        cell: Array | None = None,
        peepholes: Array | None = None,
        /,
    ) -> tuple[Array, ...]:
        return self._run(x, weight, recurrence, bias, lengths, [hidden, cell], peepholes)

    def _step(
        self, recurrence: Array, bias: Array, peepholes: Array | None, activations: list[Activation]
    ) -> tuple[Step, Array]:
        gate, squash, emit = activations
        n = len(recurrence)
        into, out, forget, fresh = (np.s_[:, i * n : (i + 1) * n] for i in range(4))

        def step(projected: Array, state: _State) -> _State:
            hidden, cell = state
            projected += hidden @ recurrence
            if peepholes is not None:
                projected[into] += peepholes[into] * cell
                projected[forget] += peepholes[forget] * cell
            clipped = self._clipped(projected)
            gates = gate(clipped[:, : 3 * n])
            cell = cell * (1 - gates[into] if self.couples_gates else gates[forget])
            cell += gates[into] * squash(clipped[fresh])
            if peepholes is not None:
                gates[out] = gate(self._clipped(projected[out] + peepholes[out] * cell))
            return gates[out] * emit(cell), cell

        return step, bias[0] + bias[1]
