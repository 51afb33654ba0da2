"""`tenserve run`: run a model on texts, images, records or tensors, with no server."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tenserve.commands.arguments import DimOption, ModelArgument, parse_dims


def run(
    model: ModelArgument,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Texts, files (CSV, images, .txt, .npy, .npz, JSON, or - for stdin), "
            "NAME=FILE or NAME=JSON. "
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
        Path | None,
        typer.Option("--output", "-o", help="Write outputs to .csv, .npz, .npy or .json."),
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
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The CSV's column of texts. Give two for pairs."),
    ] = None,
    query: Annotated[str | None, typer.Option(help="Rerank the texts for this query.")] = None,
    prompt_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The prompt to embed the texts with.")
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(min=1, help="Keep this many labels, entities, documents or candidate tokens."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Generate at most this many tokens.")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, help="The sampling temperature; by default, the folder's."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Make sampling repeatable.")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of CSV and text files, such as cp1251.")
    ] = None,
) -> None:
    """Run a model on texts, images, a CSV file, tensors or generated inputs, with no server."""
    from tenserve.commands import run_files, run_report, run_sources
    from tenserve.commands.model_file import locate
    from tenserve.commands.terminal import CommandError, reporting_errors
    from tenserve_engine import available_threads, load

    dims = parse_dims(dim)
    if dims and inputs:
        raise typer.BadParameter("it sizes generated inputs, not given ones", param_hint="--dim")
    suffix = output.suffix.lower() if output else None
    if suffix not in (None, ".csv", *run_files.WRITERS):
        raise _bad_output("the name must end in .csv, .npz, .npy or .json")

    with reporting_errors():
        file = locate(model)
        loaded = load(file.path, threads=threads, optimize=optimize, kernels=kernels)
        stdin = sys.stdin.buffer.read() if any(map(run_files.is_stdin, inputs or ())) else b""
        sources = [run_sources.identify(loaded, argument, stdin) for argument in inputs or ()]
        asked = None
        if any(source.kind != "tensors" for source in sources):
            from tenserve.commands import run_generation, run_tables, run_tasks
            from tenserve.serving.repository.config import read_config
            from tenserve.settings import ModelLimits
            from tenserve.tasks.generation import TextGenerator
            from tenserve.tasks.loading import load_abilities

            config = read_config(file, ModelLimits())
            abilities = load_abilities(loaded, file.path, config, config.max_kv_cache)
            if isinstance(decoder := abilities.task, TextGenerator):
                if repeat > 1 or profile or trace_nan or value:
                    raise CommandError(
                        "--repeat, --profile, --trace-nan and --value look at one run, and a "
                        "prompt takes many; give the decoder tensors, or no inputs"
                    )
                options = {
                    "max_tokens": max_tokens,
                    "temperature": temperature,
                    "top_k": top_k,
                    "seed": seed,
                }
                run_generation.answer(
                    decoder, sources, options, output, encoding=encoding, as_json=as_json
                )
                return
            task_options = run_tasks.TaskOptions(
                columns=column or (),
                query=query,
                prompt_name=prompt_name,
                top_k=top_k,
                encoding=encoding,
                values=value,
                threads=threads or available_threads(),
                shares_terminal=output is None and sys.stdout.isatty(),
            )
            task = run_tasks.TaskRun(loaded, config, abilities, sources, task_options)
            if not (repeat > 1 or profile or trace_nan or (value and not task.is_records)):
                run_tables.write_table(task.table(), output, as_json=as_json)
                return
            given = task.first_inputs()
        elif sources:
            arguments = [(source.name, source.data) for source in sources]
            given, asked = run_files.read_arguments(loaded, arguments, stdin)
        else:
            given = loaded.example_inputs(dims)
        if suffix == ".csv":
            raise _bad_output("tensors go in a .npz, .npy or .json file")

        report = run_report.measure(
            loaded, given, value or asked, repeat=repeat, profile=profile, trace_nan=trace_nan
        )
        if output:
            run_files.write_outputs(output, report.outputs)
        if as_json:
            report.print_json(with_outputs=output is None)
        else:
            report.print_tables(is_generated=not inputs)


def _bad_output(problem: str) -> typer.BadParameter:
    return typer.BadParameter(problem, param_hint="--output")
