"""`tenserve run`: run a model on files or on generated inputs, with no server."""

import time
from pathlib import Path
from typing import Annotated

import typer

from tenserve.commands.arguments import DimOption, ModelArgument, parse_dims


def run(
    model: ModelArgument,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Files (.npy, .npz, JSON, or - for stdin), NAME=FILE or NAME=JSON. "
            "With none, inputs are generated.",
            show_default=False,
        ),
    ] = None,
    dim: DimOption = None,
    value: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Compute this output or intermediate value only."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write outputs to .npz, .npy or .json.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    repeat: Annotated[
        int, typer.Option(min=1, help="Time this many runs, after one that warms up.")
    ] = 1,
    profile: Annotated[bool, typer.Option("--profile", help="Show the time per node.")] = False,
    trace_nan: Annotated[
        bool, typer.Option("--trace-nan", help="Name the first node that gives NaN or infinity.")
    ] = False,
    threads: Annotated[int | None, typer.Option(min=1, help="By default, all.")] = None,
    optimize: Annotated[bool, typer.Option(help="Fold constants and fuse operators.")] = True,
    kernels: Annotated[
        bool | None, typer.Option(help="Use compiled kernels. By default, for large models.")
    ] = None,
) -> None:
    """Run a model on files or on generated inputs, with no server."""
    from tenserve.commands import run_files, run_report
    from tenserve.commands.model_file import locate
    from tenserve.commands.terminal import reporting_errors
    from tenserve_engine import RunOptions, load

    dims = parse_dims(dim)
    if dims and inputs:
        raise typer.BadParameter("it sizes generated inputs, not given ones", param_hint="--dim")
    if output and output.suffix.lower() not in run_files.WRITERS:
        raise typer.BadParameter("the name must end in .npz, .npy or .json", param_hint="--output")

    with reporting_errors():
        loaded = load(locate(model).path, threads=threads, optimize=optimize, kernels=kernels)
        if inputs:
            given, asked = run_files.read_arguments(loaded, inputs)
        else:
            given, asked = loaded.example_inputs(dims), None
        wanted = value or asked

        is_warm = repeat > 1 or profile
        if is_warm:
            loaded.run(given, outputs=wanted)
        times, profiles = [], []
        for _ in range(repeat):
            start = time.perf_counter()
            result = loaded.run(given, outputs=wanted, options=RunOptions(profile=profile))
            times.append(time.perf_counter() - start)
            profiles.append(result.profile or ())

        report = run_report.Report(given, result, times, is_warm, is_generated=not inputs)
        if profile:
            report.profile = run_report.mean_profile(profiles)
        if trace_nan:
            report.traced = loaded.run(given, outputs=wanted, options=RunOptions(trace_nan=True))
        if output:
            run_files.write_outputs(output, result)
        if as_json:
            report.print_json(with_outputs=output is None)
        else:
            report.print_tables()
