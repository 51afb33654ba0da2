"""A model's optional TOML file."""

import json
import os
import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StrictBool, ValidationError

from tenserve.errors import SetupError
from tenserve.serving.repository.naming import ModelFile
from tenserve.settings import ModelLimits, explain
from tenserve.tasks.config import TaskConfig


class ModelConfig(ModelLimits, TaskConfig):
    versions: Literal["all", "latest"] | Annotated[list[int], Field(min_length=1)] = "all"
    warmup: StrictBool | Path = True
    """Whether to run made-up inputs at load, or a file with a `/predict` body to run instead."""

    def wanted(self, files: list[ModelFile]) -> list[ModelFile]:
        """Those of a model's files, oldest first, that are to be served."""
        if self.versions == "all":
            return files
        if self.versions == "latest":
            return files[-1:]
        return [file for file in files if file.version in self.versions]


def read_config(file: ModelFile, defaults: ModelLimits) -> ModelConfig:
    """The server's limits, overridden by the nearest TOML file that is named like the model's."""
    values = {name: getattr(defaults, name) for name in ModelLimits.model_fields}
    paths = (folder / f"{file.path.stem}.toml" for folder in file.folders)
    path = next(filter(os.path.isfile, paths), None)
    if path is None:
        return ModelConfig.model_construct(**values)
    try:
        values |= tomllib.loads(_read_text(path))
        if isinstance(labels := values.get("labels"), dict):
            for output, names in labels.items():
                if isinstance(names, str):
                    lines = _read_text(path.parent / names).rstrip().split("\n")
                    labels[output] = [line.strip() for line in lines]
        if isinstance(values.get("warmup"), str):
            values["warmup"] = path.parent / values["warmup"]
        return ModelConfig(**values)
    except ValidationError as error:
        raise SetupError(f"{path}: {explain(error)}") from None
    except (ValueError, OSError) as error:
        raise SetupError(f"{path}: {error}") from None


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise SetupError(f"{path} must be saved as UTF-8: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
