"""`tenserve inspect`: what a model wants, what it holds and how it will run."""

from typing import Annotated

import typer

from tenserve.commands.arguments import DimOption, ModelArgument, parse_dims


def inspect(
    model: ModelArgument,
    nodes: Annotated[
        bool, typer.Option("--nodes", help="List the operators too, and what became of each.")
    ] = False,
    dim: DimOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a model's signature, metadata and batching verdict, and a request that works."""
    from tenserve.commands.inspect_report import build_report, print_report
    from tenserve.commands.model_file import locate
    from tenserve.commands.terminal import CommandError, ascii_json, reporting_errors

    dims = parse_dims(dim)
    with reporting_errors():
        report = build_report(locate(model), dims=dims, with_nodes=nodes)
        if as_json:
            print(ascii_json(report))
        else:
            print_report(report, model)
        if report["problem"]:
            raise CommandError(report["problem"])
