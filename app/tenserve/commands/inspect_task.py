"""What `tenserve inspect` says of a model's task and columns, and requests that use them."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from tenserve.commands.terminal import ascii_json
from tenserve.errors import SetupError
from tenserve.protocol.task_examples import example_request, generation_request
from tenserve.serving.repository.config import read_config
from tenserve.serving.repository.naming import ModelFile
from tenserve.settings import ModelLimits
from tenserve.tasks.images import ImageClassifier
from tenserve.tasks.loading import TaskMetadata, load_abilities
from tenserve_engine import Model

NO_TASK: TaskMetadata = {"task": None, "task_problem": None, "columns": None}

_CELLS = {"number": 0.5, "integer": 1, "boolean": True}


def task_facts(file: ModelFile, model: Model) -> TaskMetadata:
    try:
        return load_abilities(model, file.path, read_config(file, ModelLimits())).describe()
    except SetupError as error:
        return NO_TASK | {"task_problem": str(error)}


def task_curl(task: Mapping[str, Any], name: str, server: str, model_url: str) -> list[str]:
    """curl lines for a task. The first works as it is, and any other needs a file."""
    if "chat" in task:
        path, body = generation_request(name, chat=task["chat"])
    else:
        path, body = example_request(task["name"], name)
    url = model_url + path[1:] if path.startswith("M") else server + path
    uploads = (
        [f"curl {url} --data-binary @photo.jpg"] if task["name"] == ImageClassifier.name else []
    )
    return [post_json(url, body), *uploads]


def records_curl(columns: list[dict[str, str]], model: Model, model_url: str) -> list[str]:
    inputs = {spec.name for spec in model.inputs}

    def cell(name: str, kind: str) -> object:
        known = model.categories(name) if kind == "text" and name in inputs else ()
        return _CELLS.get(kind) or min(filter(None, known), default="text")

    record = {column["name"]: cell(column["name"], column["type"]) for column in columns}
    url = f"{model_url}/predict"
    return [
        post_json(url, {"instances": [record]}),
        f"curl {url} -H 'Content-Type: text/csv' --data-binary @rows.csv",
    ]


def post_json(url: str, document: object) -> str:
    return f"curl {url} -H 'Content-Type: application/json' -d {shlex.quote(ascii_json(document))}"


def task_rows(task: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in task.items():
        if key == "pooling" and task["pooling_assumed"]:
            yield key, f"{value}, since the folder does not say; set pooling in a TOML file if not"
        elif key not in ("name", "pooling_assumed") and value not in (None, [], {}):
            yield key, ", ".join(map(str, value if isinstance(value, list | dict) else [value]))
