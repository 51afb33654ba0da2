"""One version of a model in service: the engine's model, its configuration and its lanes."""

import asyncio
import time
from typing import TypeVar

from tenserve.errors import InvalidRequest
from tenserve.serving.pipelines import Pipeline, Signature
from tenserve.serving.repository.config import ModelConfig
from tenserve.serving.repository.naming import ModelFile
from tenserve.serving.reshapes import outer_spec
from tenserve.serving.scheduling.compute_lane import ComputeLane
from tenserve.serving.scheduling.generation_lane import GenerationLane
from tenserve.serving.scheduling.joining import Pack, joiners_for, packing_of
from tenserve.serving.scheduling.lane import Lane
from tenserve.serving.scheduling.row_lane import RowLane
from tenserve.serving.sequences import Sequences
from tenserve.serving.statistics import Statistics
from tenserve.tasks.generation import TextGenerator
from tenserve.tasks.loading import Abilities
from tenserve_engine import Memory, Model, Packing

T = TypeVar("T")

_GENERATES = Packing(False, "it generates, and its sequences share passes there")


class ServedModel:
    """A loaded model. Requests lease it, so those in flight during a reload finish on it."""

    def __init__(
        self,
        file: ModelFile,
        engine: Model,
        abilities: Abilities,
        config: ModelConfig,
        statistics: Statistics,
        *,
        threads: int,
        revision: str = "",
        pipeline: Pipeline | None = None,
    ) -> None:
        self.file = file
        self.name = file.name
        self.version = str(file.version)
        self.revision = revision
        """A token that changes when the model's files do."""
        self.engine = engine
        self.abilities = abilities
        self.config = config
        self.threads = threads
        self.loaded_at = time.time()
        self.statistics = statistics
        self.warnings: list[str] = []
        """Problems that do not keep it from serving."""

        self.metadata = engine.metadata
        self.memory = Memory(0, 0)
        """The bytes that it held when it was last measured."""
        self.last_used = time.monotonic()
        self.pipeline = pipeline
        is_stateful = config.state or config.controls
        self.sequences = Sequences(self.name, engine, config) if is_stateful else None

        inputs, defaults, outputs = (
            [outer_spec(spec, config.reshapes) for spec in specs]
            for specs in (engine.inputs, engine.defaults, engine.outputs)
        )
        self.settable_inputs = (*inputs, *defaults)
        self.required_inputs = frozenset(spec.name for spec in inputs if spec.kind != "optional")
        self.takes_only_tensors = all(spec.kind == "tensor" for spec in inputs)
        self.outputs = {spec.name: spec for spec in outputs}
        self.output_names = frozenset(self.outputs)
        self.inputs = inputs
        """The inputs that callers send, without those that the server supplies to a sequence."""
        self.stateless_outputs = self.output_names
        """The outputs that a step of a sequence gets by default."""
        if self.sequences is not None:
            self.inputs = [spec for spec in inputs if spec.name not in self.sequences.inputs]
            hidden = self.sequences.outputs - config.declared.keys()
            self.stateless_outputs = self.output_names - hidden or self.output_names

        generates = isinstance(abilities.task, TextGenerator)
        self.packing = _GENERATES if generates else packing_of(engine)
        joiners = joiners_for(engine, self.packing) if config.batching else []
        self.rows = RowLane(self.name, engine, joiners, config, statistics, threads)
        self.computations = ComputeLane()
        self.lanes: list[Lane] = [self.rows, self.computations]
        self.generations: GenerationLane | None = None
        if isinstance(task := abilities.task, TextGenerator):
            self.generations = GenerationLane(
                self.name, task.generator, config, statistics, threads
            )
            self.lanes.append(self.generations)

        self._leases = 0
        self._unleased: asyncio.Future[None] | None = None

    def task_of(self, kind: type[T] | tuple[type[T], ...], action: str) -> T:
        """The model's task, which must be of this kind for the action."""
        task, problem = self.abilities.task, self.abilities.problem
        if isinstance(task, kind):
            return task
        if task:
            problem = f"its task is {task.name}"
        cause = problem or "its folder gives it no task, so it takes tensors on /predict"
        raise InvalidRequest(f"model {self.name!r} cannot {action}: {cause}")

    @property
    def max_batch_size(self) -> int:
        """Triton's `max_batch_size`: 0 unless the batch is the first axis of every tensor."""
        if self.config.has_batch_axis:
            return self.config.max_batch_size
        batching = self.engine.batching
        axes = {*batching.input_axes.values(), *batching.output_axes.values()}
        return self.config.max_batch_size if self.rows.joiners and axes == {0} else 0

    @property
    def signature(self) -> Signature:
        """The model as a step of a pipeline."""
        required = self.required_inputs & {spec.name for spec in self.inputs}
        return Signature({spec.name: spec for spec in self.settable_inputs}, required, self.outputs)

    def measure(self) -> Memory:
        """Count what it holds now: its weights, its sequences' state and its key/value cache."""
        private, mapped = self.engine.memory()
        if self.sequences is not None:
            private += self.sequences.bytes_held
        if self.generations is not None:
            cache = self.generations.generator.cache
            private += cache.used + cache.reusable
        self.memory = Memory(private, mapped)
        return self.memory

    @property
    def packs(self) -> bool:
        """Whether its calls of unequal length share runs."""
        return any(isinstance(joiner, Pack) for joiner in self.rows.joiners)

    @property
    def waiting(self) -> int:
        return sum(map(len, self.lanes))

    @property
    def running(self) -> int:
        return sum(lane.running for lane in self.lanes)

    @property
    def is_leased(self) -> bool:
        return self._leases > 0

    def acquire(self) -> None:
        self._leases += 1
        self.last_used = time.monotonic()

    def release(self) -> None:
        self._leases -= 1
        if not self._leases and self._unleased and not self._unleased.done():
            self._unleased.set_result(None)

    async def wait_until_unleased(self) -> None:
        if self._leases:
            self._unleased = asyncio.get_running_loop().create_future()
            await self._unleased
