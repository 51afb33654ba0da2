"""A prepared graph, and what surrounds each run of it: threads, limits and the results."""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tenserve_engine.errors import (
    EngineError,
    InputError,
    MemoryLimitExceeded,
    OutOfMemory,
    RunCancelled,
)
from tenserve_engine.ir import Array, Node
from tenserve_engine.ir.assumptions import Assumptions
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.ops import Registry
from tenserve_engine.ops.budget import interrupt, memory_limit
from tenserve_engine.runtime import blas
from tenserve_engine.runtime.executor import Run, interruption
from tenserve_engine.runtime.failures import StepFailure, error_for
from tenserve_engine.runtime.footprint import Footprint, Needs
from tenserve_engine.runtime.options import Estimate, RunOptions, RunResult
from tenserve_engine.runtime.reports import Reports
from tenserve_engine.runtime.results import results_of
from tenserve_engine.runtime.shape_cache import Plan, ShapeCache
from tenserve_engine.runtime.steps import Block, Step, steps_needed_for
from tenserve_engine.signature.shared_dims import SharedDim
from tenserve_engine.storage.residency import owned_bytes

if TYPE_CHECKING:
    from tenserve_engine.device.device import Device
    from tenserve_engine.device.workspace import Workspace

_TINY_BYTES = 2**16
_DEFAULT_OPTIONS = RunOptions()
_RUN_WITHOUT_KERNELS = Run(_DEFAULT_OPTIONS, None, None)

# numpy keeps its error handling in a context variable. Setting that to a value made once takes a
# tenth of the time of `np.errstate`.
_quiet = Context()
_quiet.run(np.seterr, all="ignore")
((_NUMPY_ERRORS, _IGNORE_ALL),) = _quiet.items()


@dataclass(frozen=True, kw_only=True, eq=False)
class Program:
    """A graph that is ready to run, from `compile_program`. Many threads may run it at once."""

    block: Block
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    shared_dims: tuple[SharedDim, ...]
    assumes_shared_dims: bool
    assumptions: Assumptions
    threads: int
    """The most that one run uses."""
    serial_elements: int
    """The number of input elements up to which a run is too small for BLAS to use threads."""
    needs_blas: bool
    """Whether BLAS gets threads. With little to do, they would only spin on the kernels' cores."""
    operators: Registry

    @cached_property
    def plans(self) -> ShapeCache:
        return ShapeCache()

    @cached_property
    def has_kernels(self) -> bool:
        return any(step.kernel for step in self.block.all_steps())

    @cached_property
    def _is_repeatable(self) -> bool:
        """Whether a failed run can simply be repeated: no subgraph, random or custom operator."""
        return not any(step.bodies or self.operators[step.node].random for step in self.block.steps)

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint(self.block)

    @cached_property
    def _device(self) -> "Device":
        from tenserve_engine.device.device import default_device  # It loads LLVM.

        return default_device()

    def accepts(self, shapes: Sequence[Ints]) -> bool:
        """Whether inputs of these shapes bear out all that was assumed when it was compiled."""
        return self.accepts_shared_dims(shapes) and self.assumptions.hold(shapes)

    def accepts_shared_dims(self, shapes: Sequence[Ints]) -> bool:
        return not self.assumes_shared_dims or all(dim.holds(shapes) for dim in self.shared_dims)

    def plan_for(self, shapes: tuple[Ints, ...]) -> Plan:
        if plan := self.plans.get(shapes):
            return plan
        return Plan(shapes, is_serial=sum(map(math.prod, shapes)) <= self.serial_elements)

    def estimate(self, plan: Plan) -> Estimate:
        needs = self._needs(plan)
        threads = 1 if plan.is_serial and not self.has_kernels else self.threads
        return Estimate(needs.peak, needs.outputs, threads)

    def constants(self) -> list[Array]:
        """The arrays that its frames start with, those of subgraphs included."""
        blocks = [self.block, *(body for step in self.block.all_steps() for body in step.bodies)]
        return [x for block in blocks for x in block.frame if x is not None]

    def run(
        self,
        inputs: list[Any],
        options: RunOptions | None = None,
        plan: Plan | None = None,
        node_id: Callable[[Node], int] = id,
    ) -> RunResult:
        """Run on inputs that have the graph's types and that the program `accepts`.

        Nothing checks or copies them. An output may view an input that is writeable.
        `node_id` numbers the nodes in the reports that `options` ask for.
        """
        options = options or _DEFAULT_OPTIONS
        plan = plan or self.plan_for(shapes_of(inputs))
        limit = options.memory_limit
        if limit is not None and (needs := plan.needs or self._needs(plan)).peak > limit:
            raise MemoryLimitExceeded(
                f"{needs.peak_node}: inputs of these shapes need {needs.peak:,} bytes, "
                f"and the memory limit of a run is {limit:,}"
            )
        reports = Reports(options, node_id) if options.profile or options.trace_nan else None
        run = self._run if plan.is_serial else self._run_with_blas
        if not self.has_kernels:
            return copy_context().run(run, inputs, plan, options, reports, None)
        workspace = self._device.acquire(self._threads_for(options), options.share)
        try:
            return copy_context().run(run, inputs, plan, options, reports, workspace)
        finally:
            self._device.release(workspace)

    def run_directly(
        self, inputs: list[Any], plan: Plan, options: RunOptions | None
    ) -> RunResult | None:
        """A shortcut for a small run: its unrolled steps, with next to nothing around them.

        Only a tiny run may have options. It is checked for cancellation at its start and in
        operators' own loops, but not between steps. The answer is None if `run` is needed, as it
        is to explain a failure.
        """
        unrolled, start = self.block.unrolled, plan.frame
        if not (unrolled and start and plan.is_serial and self._is_repeatable):
            return None
        context, check = _quiet.copy(), None
        if options:
            peak, limit = (plan.needs or self._needs(plan)).peak, options.memory_limit
            if peak > _TINY_BYTES or self.block.has_guards or options.profile or options.trace_nan:
                return None
            if limit is not None and peak > limit:
                return None
            check = interruption(options.cancelled, options.timeout)
            check()
            context.run(interrupt.set, check)
            context.run(memory_limit.set, limit)
        run, workspace = _RUN_WITHOUT_KERNELS, None
        if self.has_kernels:
            options = options or _DEFAULT_OPTIONS
            workspace = self._device.acquire(self._threads_for(options), options.share)
            run, workspace.check = Run(_DEFAULT_OPTIONS, None, workspace), check
        try:
            outputs = context.run(unrolled, run, inputs + start[len(inputs) :])
            if workspace:
                workspace.sync()
            return results_of(self.output_names, outputs)
        except RunCancelled:
            raise
        except (EngineError, MemoryError):
            return None
        finally:
            if workspace:
                self._device.release(workspace)

    def _threads_for(self, options: RunOptions) -> int:
        return min(options.threads, self.threads) if options.threads else self.threads

    def _run_with_blas(
        self,
        inputs: list[Any],
        plan: Plan,
        options: RunOptions,
        reports: Reports | None,
        workspace: "Workspace | None",
    ) -> RunResult:
        """`_run` with BLAS held to the run's threads, which costs too much for a serial run."""
        threads = self._threads_for(options) if self.needs_blas else 1
        blas.enter(min(threads, options.share.threads) if options.share else threads)
        try:
            return self._run(inputs, plan, options, reports, workspace)
        finally:
            blas.leave()

    def _run(
        self,
        inputs: list[Any],
        plan: Plan,
        options: RunOptions,
        reports: Reports | None,
        workspace: "Workspace | None",
    ) -> RunResult:
        _NUMPY_ERRORS.set(_IGNORE_ALL)
        run, block = Run(options, reports, workspace), self.block
        if workspace:
            workspace.check = run.check
        try:
            frame = (plan.frame or self._frame_after_prologue(inputs, plan, run)).copy()
            frame[: len(inputs)] = inputs
            outputs = run.perform(block, frame)
            if workspace:
                workspace.sync()
            result = results_of(self.output_names, outputs)
        except StepFailure as failure:
            raise self._explained(failure, plan) from failure.cause
        except MemoryError as error:
            raise OutOfMemory(str(error) or "out of memory") from error
        if reports:
            reports.fill(result)
        return result

    def _needs(self, plan: Plan) -> Needs:
        if plan.needs is None:
            plan.needs = self._footprint.needs(plan.shapes)
        return plan.needs

    def _frame_after_prologue(self, inputs: list[Any], plan: Plan, run: Run) -> list[Any]:
        frame, nbytes = self.block.frame, 0
        if prologue := self.block.prologue:
            frame = inputs + frame[len(inputs) :]
            run.execute(prologue, frame)
            frame[: len(inputs)] = [None] * len(inputs)
            slots = (slot for step in prologue for slot in step.targets)
            results = [frame[slot] for slot in slots if frame[slot] is not None]
            for result in results:
                result.setflags(write=False)
            nbytes = sys.getsizeof(frame) + sum(map(owned_bytes, results))
        self.plans.keep(plan, frame, nbytes)
        return frame

    def _explained(self, failure: StepFailure, plan: Plan) -> EngineError:
        error = error_for(failure, self.operators)
        if type(error) is InputError and (conflict := self._conflict(failure.outermost, plan)):
            return InputError(f"{conflict}: {error}")
        return error

    def _conflict(self, step: Step, plan: Plan) -> str | None:
        """Names two inputs that the step depends on and that disagree on a shared dimension."""
        steps = steps_needed_for(step.targets, self.block.steps)
        read = {slot for each in steps for slot in each.sources}
        for dim in self.shared_dims:
            sizes = [(p, size) for p, size in dim.sizes(plan.shapes).items() if p in read]
            for (first, size), (second, other) in itertools.pairwise(sizes):
                if size != other:
                    return (
                        f"inputs {self.input_names[first]!r} and {self.input_names[second]!r} "
                        f"disagree on dimension {dim.name!r}, {size} against {other}"
                    )
        return None


def shapes_of(inputs: Sequence[Any]) -> tuple[Ints, ...]:
    """A sequence, a map or an absent optional counts as a scalar."""
    return tuple([getattr(value, "shape", ()) for value in inputs])
