"""Loads what a model takes besides tensors: its task, and records."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from tenserve.errors import SetupError
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.detection import build_task
from tenserve.tasks.folder import Folder
from tenserve.tasks.generation import TextGenerator
from tenserve.tasks.records import Records
from tenserve.tasks.steps import Task
from tenserve_engine import Model


class TaskMetadata(TypedDict):
    task: dict[str, Any] | None
    task_problem: str | None
    columns: list[dict[str, str]] | None


@dataclass(frozen=True, slots=True)
class Abilities:
    """A model's task and its way of taking records. No side file is read after it is built."""

    records: Records
    task: Task | None = None
    problem: str = ""
    """Why there is no task, if the side files are unusable."""

    def describe(self) -> TaskMetadata:
        return {
            "task": self.task.describe() if self.task else None,
            "task_problem": self.problem or None,
            "columns": self.records.describe(),
        }


def load_abilities(
    model: Model, path: Path, config: TaskConfig, cache_bytes: int | None = None
) -> Abilities:
    """Raises `SetupError` only if the TOML file's columns do not fit the model.

    A decoder is compiled only if `cache_bytes` is given. Without it, it can only be described.
    """
    records = Records(model, config)
    try:
        task = build_task(model, Folder(path), config)
        if isinstance(task, TextGenerator) and cache_bytes:
            task.start(cache_bytes)
        return Abilities(records, task)
    except SetupError as error:
        return Abilities(records, problem=str(error))
