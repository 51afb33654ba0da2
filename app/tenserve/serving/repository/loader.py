"""Turns a model's files into a model that is ready to serve. It runs off the event loop."""

import hashlib
import logging
import math
import runpy
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from tenserve.errors import SetupError
from tenserve.serving.model import ServedModel
from tenserve.serving.pipelines import Pipeline, Signature
from tenserve.serving.repository.config import ModelConfig
from tenserve.serving.repository.discovery import Fingerprint, Listing
from tenserve.serving.repository.naming import ModelFile
from tenserve.serving.repository.warm_up import warm_up
from tenserve.serving.statistics import Statistics
from tenserve.settings import Settings
from tenserve.tasks.embedding import Embedder
from tenserve.tasks.loading import load_abilities
from tenserve_engine import (
    Model,
    ValueSpec,
    available_threads,
    load,
)

_log = logging.getLogger(__name__)


class Loader:
    def __init__(self, settings: Settings, *, waits_for_kernels: bool = False) -> None:
        """Raises `SetupError` if the module of custom operators cannot be used."""
        self._settings, self._waits_for_kernels = settings, waits_for_kernels
        self._threads = settings.threads or available_threads()
        self._custom_ops = _custom_ops(settings.custom_ops) if settings.custom_ops else None

    def build(
        self,
        file: ModelFile,
        config: ModelConfig,
        fingerprint: Hashable,
        statistics: Statistics,
        steps: Sequence[Signature],
        *,
        is_alone: bool,
    ) -> ServedModel:
        """Load and warm a model. The warm-up uses one thread, or all of them if it `is_alone`.

        For a pipeline, `steps` holds the signature of each step's model.
        """
        pipeline = Pipeline(config, steps) if config.steps else None
        engine = _graph_of(pipeline) if pipeline else self._load(file)
        try:
            label_warnings = _check_labels(engine, config.labels)
            abilities = load_abilities(engine, file.path, config, config.max_kv_cache)
            if (current := Listing().fingerprint(file)) != fingerprint:
                raise SetupError(f"{file.path} changed while it was being read")
            model = ServedModel(
                file,
                engine,
                abilities,
                config,
                statistics,
                threads=self._threads,
                revision=_revision(current),
                pipeline=pipeline,
            )
            model.warnings += label_warnings
            _report_task(model)
            if not pipeline:
                self._prepare(model, None if is_alone else 1)
            model.measure()
        except BaseException:
            engine.close()
            raise
        for warning in model.warnings:
            _log.warning("%s version %d: %s", file.name, file.version, warning)
        return model

    def _load(self, file: ModelFile) -> Model:
        settings = self._settings
        return load(
            file.path,
            threads=settings.threads,
            kernels=None if settings.kernels else False,
            cache_dir=settings.cache_dir,
            allowed_ops=settings.allowed_ops or None,
            custom_ops=self._custom_ops,
            snapshot=settings.snapshot,
        )

    def _prepare(self, model: ServedModel, threads: int | None) -> None:
        # A decoder's program for tensors is seldom wanted, so its first such request builds it.
        if model.generations is None:
            model.engine.prepare(packed=model.packs, wait=self._waits_for_kernels)
        if problem := warm_up(model, threads):
            if self._settings.strict_readiness:
                raise SetupError(problem)
            model.warnings.append(problem)


def _graph_of(pipeline: Pipeline) -> Model:
    from tenserve.serving.repository.pipeline_graph import pipeline_graph

    return pipeline_graph(pipeline)


def _revision(fingerprint: Fingerprint) -> str:
    """A digest of the files' names, sizes and times, which replicas of one volume agree on."""
    marks = sorted((Path(path).name, size, modified) for path, size, modified, *_ in fingerprint)
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:12]


def _report_task(model: ServedModel) -> None:
    task, problem = model.abilities.task, model.abilities.problem
    if problem:
        model.warnings.append(f"it takes only tensors, since its folder is unusable: {problem}")
    elif isinstance(task, Embedder) and task.pooling_assumed:
        _log.warning(
            "the folder of %s does not say how to pool, so the mean is used; "
            "if that is wrong, set pooling in %s.toml",
            model.name,
            model.file.path.stem,
        )


def _check_labels(engine: Model, labels: dict[str, list[str]]) -> list[str]:
    """Warn of labels that do not match their output's classes. Too many cannot be right."""
    outputs, warnings = {spec.name: spec for spec in engine.outputs}, []
    for name, given in list(labels.items()):
        if name not in outputs:
            raise SetupError(f"labels are given for {name!r}, but the outputs are {[*outputs]}")
        counts = _class_counts(outputs[name])
        if counts and len(given) not in counts:
            problem = f"output {name!r} has {counts[0]} classes but {len(given)} labels"
            if len(given) > counts[0]:
                del labels[name]
                problem += f", so they are not used; is {given[0]!r:.60} a header?"
            warnings.append(problem)
    return warnings


def _class_counts(output: ValueSpec) -> list[int]:
    """The sizes that an output's classes may number, likeliest first; none if it cannot tell."""
    shape = output.shape or ()
    sizes = shape[1:] or shape
    if output.dtype is None or output.dtype.kind not in "fV" or not sizes:
        return []
    known = [size for size in sizes if isinstance(size, int) and size > 1]
    if not isinstance(sizes[-1], int) or not known:
        return []
    return [known[-1], *known, math.prod(known)]


def _custom_ops(module: str) -> Mapping[str, Callable[..., Any]]:
    """The `CUSTOM_OPS` of a module, which is given by its name or as a `.py` file."""
    try:
        names = runpy.run_path(module) if module.endswith(".py") else vars(import_module(module))
    except Exception as error:
        raise SetupError(f"cannot import the custom operators in {module!r}: {error!r}") from None
    operators = names.get("CUSTOM_OPS")
    if not isinstance(operators, Mapping) or not all(map(callable, operators.values())):
        raise SetupError(f"{module!r} must define CUSTOM_OPS, a dict of functions by operator name")
    return operators
