"""Runs several requests: in one packed pass where they can share it, and else one by one."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tenserve_engine.errors import InputError
from tenserve_engine.ops.fused.packed import sequences_of
from tenserve_engine.runner import BoundCall, Runner
from tenserve_engine.runtime.options import RunOptions, RunResult


class _Request(NamedTuple):
    """A request whose inputs have been checked."""

    call: BoundCall
    values: list[Any]
    extent: tuple[int, int] | None
    """Its rows and their length, if it can share a pass."""


def run_many(
    runner: Runner,
    requests: Sequence[Mapping[str, Any]],
    outputs: Sequence[str] | None,
    options: RunOptions | None,
) -> list[RunResult]:
    if not isinstance(requests, Sequence):
        raise InputError(f"requests must be a list of dicts, but got {type(requests).__name__}")
    options, started = options or RunOptions(), time.monotonic()
    may_pack = len(requests) > 1 and not options.trace_nan
    admitted = [_admitted(runner, inputs, outputs, options, may_pack) for inputs in requests]
    sharing = [request for request in admitted if request.extent]
    shared = iter(_run_packed(runner, sharing, options)) if len(sharing) > 1 else None

    results = []
    for call, values, extent in admitted:
        if shared and extent:
            result = next(shared)
        else:
            own = _with_time_left(options, started)
            result = call.program.run(values, own, call.plan, runner.catalog.id_of)
        for name in call.reordered:
            result[name] = result.pop(name)
        results.append(result)
    return results


def _admitted(
    runner: Runner,
    inputs: Mapping[str, Any],
    outputs: Sequence[str] | None,
    options: RunOptions,
    may_pack: bool,
) -> _Request:
    call = runner.bind(inputs, outputs, options.trace_nan, True)
    assert call is not None
    values = [admit(inputs.get(name)) for name, admit in call.admitters]
    measure = runner.packing._measure if may_pack and call.is_whole else None
    return _Request(call, values, measure(call.plan.shapes) if measure else None)


def _run_packed(runner: Runner, requests: list[_Request], options: RunOptions) -> list[RunResult]:
    calls, values, extents = zip(*requests, strict=True)
    program, sizes = runner.packed_program(calls[0].program.output_names), np.array(extents)
    inputs = [*map(list, zip(*values, strict=True)), sizes, sequences_of(sizes)]
    lists = program.run(inputs, options, None, runner.catalog.id_of)
    results = [RunResult(zip(lists, own, strict=True)) for own in zip(*lists.values(), strict=True)]
    for result in results if lists.profile else ():
        result.profile = lists.profile
    return results


def _with_time_left(options: RunOptions, started: float) -> RunOptions:
    if options.timeout is None:
        return options
    return replace(options, timeout=max(options.timeout - (time.monotonic() - started), 0))
