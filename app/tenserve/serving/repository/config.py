"""A model's own settings, from its TOML file and Triton's `config.pbtxt`."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    model_validator,
)

from tenserve.errors import SetupError
from tenserve.serving.repository.naming import ModelFile
from tenserve.serving.repository.text_files import TRITON_CONFIG, read_labels, read_text
from tenserve.serving.reshapes import Reshape
from tenserve.settings import ModelLimits, Size, explain
from tenserve.tasks.config import TaskConfig


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Latest(_Table):
    """The policy of serving only the highest few versions."""

    latest: int = Field(ge=1)


class StateInput(_Table):
    """An input that each step of a sequence takes from the step before."""

    output: str
    shape: list[Annotated[int, Field(ge=0)]] | None = None
    """Its shape in the first step; by default, 1 for each open dimension."""
    data: bytes | None = None
    """Its elements in the first step; by default, zeros."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"output": given} if isinstance(given, str) else given


class Control(_Table):
    """An input that tells the model where in its sequence a step is."""

    kind: Literal["start", "ready", "end", "id"]
    false_true: tuple[float, float] = (0, 1)


class PipelineStep(_Table):
    """One model of a pipeline. Each table maps the model's names to the pipeline's."""

    model: str
    version: int | None = None
    inputs: dict[str, str] = Field(default_factory=dict)
    outputs: dict[str, str] = Field(min_length=1)

    @property
    def version_name(self) -> str | None:
        return None if self.version is None else str(self.version)


class Sample(_Table):
    """One input of a warm-up request, as Triton describes it."""

    datatype: str
    shape: list[Annotated[int, Field(ge=0)]]
    rows: int | None = None
    data: bytes | None = None
    is_random: bool = False


class ModelConfig(ModelLimits, TaskConfig):
    """All the settings of one model."""

    versions: Literal["all", "latest"] | Annotated[list[int], Field(min_length=1)] | Latest = "all"
    default_version: int | None = None
    """The version that answers when none is named; by default, the highest."""
    warmup: StrictBool | Path | list[dict[str, Sample]] = True
    """Whether to run made-up inputs at load, or the requests to run instead."""
    queue_timeout: float | None = Field(default=None, gt=0)
    """Seconds that a request may wait before its run starts."""

    state: dict[str, StateInput] = Field(default_factory=dict)
    controls: dict[str, Control] = Field(default_factory=dict)
    max_sequences: int = Field(default=4096, ge=1)
    max_state_memory: Size = ByteSize(2**28)
    sequence_timeout: float = Field(default=60, gt=0)

    steps: list[PipelineStep] = Field(default_factory=list, max_length=256)
    outputs: list[str] = Field(default_factory=list)
    """A pipeline's outputs; by default, the values that no step reads."""

    # These come from `config.pbtxt`.
    reshapes: dict[str, Reshape] = Field(default_factory=dict)
    declared: dict[str, str] = Field(default_factory=dict)
    """The datatype of each input and output that it lists."""
    has_batch_axis: bool = False

    def wanted(self, files: list[ModelFile]) -> list[ModelFile]:
        """Those of a model's files, oldest first, that are to be served."""
        if isinstance(self.versions, list):
            return [file for file in files if file.version in self.versions]
        if isinstance(self.versions, Latest):
            return files[-self.versions.latest :]
        return files if self.versions == "all" else files[-1:]


def read_config(file: ModelFile, defaults: ModelLimits) -> ModelConfig:
    """The server's limits, overridden by `config.pbtxt`, and that by the model's TOML file."""
    values = {name: getattr(defaults, name) for name in ModelLimits.model_fields}
    config = ModelConfig.model_construct(**values)
    if file.is_tritons:
        with _blaming(path := file.folders[-1] / TRITON_CONFIG):
            values |= _triton_settings(path, file)
            config = ModelConfig(**values)
    stems = (file.path.stem, "model") if file.is_tritons else (file.path.stem,)
    paths = (folder / f"{stem}.toml" for stem in stems for folder in file.folders)
    if toml := next(filter(os.path.isfile, paths), None):
        with _blaming(toml):
            given = _toml_settings(toml)
            if isinstance(given.get("labels"), dict):
                given["labels"] = values.get("labels", {}) | given["labels"]
            config = ModelConfig(**values | given)
    return config


def _triton_settings(path: Path, file: ModelFile) -> dict[str, Any]:
    from tenserve.serving.repository import triton

    config = triton.parse(path)
    if file.path == path and not config.ensemble_scheduling.step:
        if backend := triton.other_backend(config):
            raise ValueError(f"it is for Triton's {backend!r} backend; export the model to ONNX")
        raise ValueError(f"no version folder holds {config.default_model_filename or 'model.onnx'}")
    return triton.settings_of(config, path.parent)


def _toml_settings(path: Path) -> dict[str, Any]:
    """A TOML file's settings. It names labels files and a warm-up request relative to itself."""
    values = tomllib.loads(read_text(path))
    if isinstance(labels := values.get("labels"), dict):
        for output, names in labels.items():
            if isinstance(names, str):
                labels[output] = read_labels(path.parent / names)
    if isinstance(values.get("warmup"), str):
        values["warmup"] = path.parent / values["warmup"]
    return values


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Turn the errors of reading a file into a `SetupError` that names it."""
    try:
        yield
    except ValidationError as error:
        raise SetupError(f"{path}: {explain(error)}") from None
    except (ValueError, OSError) as error:
        raise SetupError(f"{path}: {error}") from None
