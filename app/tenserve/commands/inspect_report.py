"""The report of `tenserve inspect`. The tables are drawn from what `--json` prints."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlencode

import numpy as np

from tenserve.commands.inspect_task import (
    NO_TASK,
    post_json,
    records_curl,
    task_curl,
    task_facts,
    task_rows,
)
from tenserve.commands.terminal import (
    print_heading,
    print_line,
    print_table,
    spell_bytes,
)
from tenserve.errors import InvalidRequest
from tenserve.serving.repository.naming import ModelFile
from tenserve.serving.scheduling.joining import packing_of
from tenserve_engine import Description, InputError, LoadError, Model, describe, load

_SERVER = "http://127.0.0.1:8000"
_MAX_INLINE_ELEMENTS = 256
_MAX_TEXT_LENGTH = 200
_MAX_LISTED_NODES = 6


def build_report(file: ModelFile, *, dims: Mapping[str, int], with_nodes: bool) -> dict[str, Any]:
    try:
        model = load(file.path)
    except LoadError:
        description = describe(file.path)
        if description.problem is None:
            raise
        return _facts(file, description) | {
            "problem": description.problem,
            "unsupported_operators": description.unsupported_operators,
        }
    packing = packing_of(model)
    report: dict[str, Any] = _facts(file, model) | {
        "batching": {"safe": model.batching.safe, "reason": model.batching.reason},
        "packing": {"packs": packing.packs, "reason": packing.reason},
        **task_facts(file, model),
    }
    url = f"{_SERVER}/v2/models/{quote(file.name, safe='')}"
    if task := report["task"]:
        report["curl"], *report["more_curl"] = task_curl(task, file.name, _SERVER, url)
    else:
        report["curl"] = _tensor_curl(url, model, dims)
        if report["columns"]:
            report["more_curl"] = records_curl(report["columns"], model, url)
    return report | ({"nodes": [node.to_json() for node in model.nodes]} if with_nodes else {})


def _facts(file: ModelFile, model: Model | Description) -> dict[str, Any]:
    return {
        "name": file.name,
        "path": str(file.path),
        "inputs": [spec.to_json() for spec in model.inputs],
        "outputs": [spec.to_json() for spec in model.outputs],
        "metadata": model.metadata.to_json(),
        "batching": None,
        "packing": None,
        "problem": None,
        "unsupported_operators": [],
        **NO_TASK,
        "curl": None,
        "more_curl": [],
    }


def _tensor_curl(url: str, model: Model, dims: Mapping[str, int]) -> str | None:
    """A curl line for /predict. It spells a small example out, and fetches a large one."""
    post = f"curl {url}/predict -H 'Content-Type: application/json'"
    try:
        inputs = model.example_inputs(dims)
        if sum(np.size(value) for value in inputs.values()) <= _MAX_INLINE_ELEMENTS:
            return post_json(f"{url}/predict", {"inputs": inputs})
    except (InputError, InvalidRequest):
        if dims:
            raise
        return None
    query = urlencode([("dim", f"{dimension}={size}") for dimension, size in dims.items()])
    example = f"{url}/example?{query}".removesuffix("?")
    return f"curl -s {shlex.quote(example)} | {post} -d @-"


def print_report(report: Mapping[str, Any], argument: str) -> None:
    metadata = report["metadata"]
    counts = metadata["operator_counts"]
    print_line(report["name"], "bold")
    print_table("File", _file_rows(report["path"], metadata))
    for side in ("inputs", "outputs"):
        print_table(side.title(), map(_signature_row, report[side]))
    print_heading(f"Operators ({sum(counts.values()):,})")
    print_line("  " + ", ".join(f"{name} {count}" for name, count in counts.items()))
    operators = [node for node in report.get("nodes", ()) if node["kind"] == "operator"]
    print_table(
        "Nodes",
        map(_node_row, operators),
        header=["id", "name", "operator", "in a run", "kernel", "outputs"],
        numeric=[0],
    )
    print_table("Why no kernel runs", _reason_rows(operators, "no_kernel_reason"))
    print_table("Fusions that were declined", _reason_rows(operators, "declined_fusions"))
    print_table("Unsupported operators", ([name] for name in report["unsupported_operators"]))
    if batching := report["batching"]:
        print_heading(f"Batching: {'safe' if batching['safe'] else 'off'}")
        print_line(f"  {batching['reason']}")
    if packing := report["packing"]:
        print_heading(f"Packing of unequal lengths: {'on' if packing['packs'] else 'off'}")
        print_line(f"  {packing['reason']}")
    if task := report["task"]:
        print_table(f"Task: {task['name']}", ((k, _shortened(v)) for k, v in task_rows(task)))
    elif report["task_problem"]:
        print_heading("Task: none")
        print_line(f"  {report['task_problem']}")
    if report["curl"]:
        print_heading("Try it")
        print_line(f"  tenserve serve {shlex.quote(argument)}")
        for line in (*report["more_curl"], report["curl"]):
            print_line(f"  {line}")


def _file_rows(path: str, metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    weights = spell_bytes(metadata["parameter_bytes"])
    rows = [
        ("format", metadata["format"]),
        ("opsets", ", ".join(f"{name} {version}" for name, version in metadata["opsets"].items())),
        ("parameters", f"{metadata['parameter_count']:,} ({weights})"),
        ("producer", metadata["producer"]),
        ("description", metadata["description"]),
        *metadata["properties"].items(),
    ]
    yield "path", path
    yield from ((key, _shortened(text)) for key, text in rows if text)


def _signature_row(spec: Mapping[str, Any]) -> tuple[str, str]:
    labels = ", ".join(map(str, spec.get("labels", ())))
    return spec["name"], spec["type"] + (labels and f" with keys {_shortened(labels)}")


def _node_row(node: Mapping[str, Any]) -> tuple[str, ...]:
    fate = f"fused into {node['fused_into']['op_type']}" if node["fused_into"] else node["fate"]
    outputs = ", ".join(f"{link['name']}: {link['summary']}" for link in node["outputs"])
    return str(node["id"]), node["name"], node["op_type"], fate, node["kernel"] or "", outputs


def _reason_rows(operators: Sequence[Mapping[str, Any]], field: str) -> Iterator[tuple[str, str]]:
    """Each reason once, beside the operators that it is given for."""
    nodes_by_reason = defaultdict(list)
    for node in operators:
        reasons = node[field] or []
        for reason in [reasons] if isinstance(reasons, str) else reasons:
            nodes_by_reason[reason].append(f"{node['op_type']} {node['id']}")
    for reason, nodes in nodes_by_reason.items():
        rest = len(nodes) - _MAX_LISTED_NODES
        yield (
            reason,
            ", ".join(nodes[:_MAX_LISTED_NODES]) + (f" and {rest} more" if rest > 0 else ""),
        )


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}..."
