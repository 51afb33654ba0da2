"""Times a run on tensors for `tenserve run`, and prints its report."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tenserve.commands.terminal import (
    ascii_json,
    print_heading,
    print_line,
    print_table,
    spell_seconds,
)
from tenserve_engine import Model, NodeTime, RunOptions, RunResult, ValueSpec

_LISTED_ELEMENTS = 12
_LISTED_STEPS = 15
_BAR_WIDTH = 20


@dataclass
class Report:
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    times: Sequence[float]
    is_warm: bool
    profile: Sequence[NodeTime] | None = None
    traced: RunResult | None = None

    def print_json(self, *, with_outputs: bool) -> None:
        document: dict[str, Any] = {"outputs": self.outputs} if with_outputs else {}
        if self.is_warm:
            document["seconds"] = self.times
        if self.profile is not None:
            document["profile"] = list(map(asdict, self.profile))
        if self.traced is not None:
            document["first_nan"] = self.traced.first_nan and asdict(self.traced.first_nan)
        print(ascii_json(document))

    def print_tables(self, *, is_generated: bool) -> None:
        print_line(self._timing(), "bold")
        inputs = [(name, _type_of(value)) for name, value in self.inputs.items()]
        print_table("Generated inputs" if is_generated else "Inputs", inputs)
        outputs = [(name, _type_of(v), _contents(v)) for name, v in self.outputs.items()]
        print_table("Outputs", outputs)
        if self.profile:
            _print_profile(self.profile)
        if self.traced is not None:
            print_heading("NaN trace")
            if origin := self.traced.first_nan:
                node = f"node {origin.name!r} ({origin.op_type}, id {origin.node_id})"
                kind = "NaN" if origin.kind == "nan" else origin.kind
                print_line(f"  The first {kind} is in {origin.output!r}, from {node}.")
            else:
                print_line("  No node produced NaN or infinity.")

    def _timing(self) -> str:
        median = spell_seconds(statistics.median(self.times))
        if len(self.times) == 1:
            return f"Ran in {median}" + ("" if self.is_warm else ", preparation included")
        extremes = f"{spell_seconds(min(self.times))} to {spell_seconds(max(self.times))}"
        return f"Ran {len(self.times)} times: median {median}, from {extremes}"


def measure(
    model: Model,
    inputs: Mapping[str, Any],
    outputs: Sequence[str] | None,
    *,
    repeat: int,
    profile: bool,
    trace_nan: bool,
) -> Report:
    """Run the model `repeat` times. Repeated or profiled runs follow one that warms up."""
    is_warm = repeat > 1 or profile
    if is_warm:
        model.run(inputs, outputs=outputs)
    times, profiles = [], []
    for _ in range(repeat):
        start = time.perf_counter()
        result = model.run(inputs, outputs=outputs, options=RunOptions(profile=profile))
        times.append(time.perf_counter() - start)
        profiles.append(result.profile or ())

    report = Report(inputs, result, times, is_warm)
    if profile:
        report.profile = _mean_profile(profiles)
    if trace_nan:
        report.traced = model.run(inputs, outputs=outputs, options=RunOptions(trace_nan=True))
    return report


def _mean_profile(profiles: Sequence[Sequence[NodeTime]]) -> list[NodeTime]:
    seconds: defaultdict[NodeTime, float] = defaultdict(float)
    for profile in profiles:
        for step in profile:
            seconds[replace(step, seconds=0)] += step.seconds / len(profiles)
    return [replace(step, seconds=mean) for step, mean in seconds.items()]


def _print_profile(steps: Sequence[NodeTime]) -> None:
    total = sum(step.seconds for step in steps)

    def print_times(title: str, header: list[str], rows: list[tuple[str, str, float]]) -> None:
        rows = sorted(rows, key=lambda row: -row[2])
        if rest := rows[_LISTED_STEPS:]:
            rows[_LISTED_STEPS:] = [(f"{len(rest)} more", "", sum(row[2] for row in rest))]
        shares = [(*row, row[2] / (total or 1)) for row in rows]
        cells = [
            (first, second, spell_seconds(spent), f"{share:.1%}", "#" * round(share * _BAR_WIDTH))
            for first, second, spent, share in shares
        ]
        print_table(title, cells, header=[*header, "time", "share", ""], numeric=[2, 3])

    def print_totals(title: str, header: str, key: Callable[[NodeTime], str]) -> None:
        groups = defaultdict(list)
        for step in steps:
            groups[key(step)].append(step.seconds)
        rows = [(name, str(len(times)), sum(times)) for name, times in groups.items()]
        print_times(title, [header, "steps"], rows)

    print_totals(f"Time by operator ({spell_seconds(total)} in all)", "operator", _operator_of)
    print_totals("Time by kernel", "kernel, or why none ran", _kernel_of)
    print_times(
        "Time by node",
        ["node", "operator"],
        [(_label(step), step.op_type, step.seconds) for step in steps],
    )


def _operator_of(step: NodeTime) -> str:
    return step.op_type


def _kernel_of(step: NodeTime) -> str:
    return step.kernel or f"none: {step.no_kernel_reason}"


def _label(step: NodeTime) -> str:
    return step.name or " ".join(f"#{node_id}" for node_id in step.node_ids)


def _type_of(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return str(ValueSpec("", dtype=value.dtype, shape=value.shape))
    if value is None:
        return "absent"
    return f"{'map' if isinstance(value, dict) else 'sequence'} of {len(value)}"


def _contents(value: Any) -> str:
    """All of a small value, and a summary of a large one."""
    if isinstance(value, list):
        return _contents(value[0]) + ", ..." * (len(value) > 1) if value else ""
    if isinstance(value, dict):
        return _listed([f"{key!r}: {_spell(item)}" for key, item in value.items()])
    if value is None:
        return ""
    if value.size <= _LISTED_ELEMENTS or value.dtype.kind in "Obc":
        return _listed(list(map(_spell, value.ravel()[: _LISTED_ELEMENTS + 1].tolist())))
    is_finite = np.isfinite(value)
    finite = value[is_finite].astype(np.float64)
    parts = [f"{value.size - finite.size} not finite"] * (finite.size < value.size)
    if finite.size:
        parts += [f"{f.__name__} {f(finite):.4g}" for f in (np.min, np.mean, np.max)]
    if value.size == value.shape[-1] and is_finite.all():
        parts[-1] += f" at index {finite.argmax()}"
    return ", ".join(parts)


def _listed(items: list[str]) -> str:
    return ", ".join(items[:_LISTED_ELEMENTS] + ["..."] * (len(items) > _LISTED_ELEMENTS))


def _spell(item: Any) -> str:
    return f"{item:.4g}" if isinstance(item, float | np.floating) else repr(item)
