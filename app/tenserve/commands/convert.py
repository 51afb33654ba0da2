"""`tenserve convert`: write a model as a `.rten` file."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tenserve.commands.arguments import ModelArgument


def convert(
    source: ModelArgument,
    target: Annotated[Path, typer.Argument(help="The .rten file to write.")],
    v1: Annotated[
        bool, typer.Option("--v1", help="Write the older format, which holds at most 2 GB.")
    ] = False,
    metadata: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE|FILE", help="A field such as license, or a JSON file."),
    ] = None,
) -> None:
    """Write a model as a .rten file."""
    import tenserve_engine
    from tenserve.commands.model_file import locate
    from tenserve.commands.terminal import CommandError, print_line, reporting_errors, spell_bytes

    if target.suffix.lower() == ".onnx":
        raise typer.BadParameter("only .rten files can be written", param_hint="TARGET")
    fields = {key: value for item in metadata or () for key, value in _fields(item).items()}
    with reporting_errors():
        path = locate(source).path
        if target.exists() and target.samefile(path):
            raise CommandError(f"{target} is the source; give the new file another name")
        tenserve_engine.load(path).save(target, version=1 if v1 else 2, metadata=fields)
        print_line(f"Wrote {target} ({spell_bytes(target.stat().st_size)})")


def _fields(item: str) -> dict[str, str]:
    key, equals, value = item.partition("=")
    if equals and key.isidentifier():
        return {key: value}
    try:
        fields = json.loads(Path(item).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        problem = f"{item!r} is neither KEY=VALUE nor a JSON file: {error}"
        raise typer.BadParameter(problem, param_hint="--metadata") from None
    if not isinstance(fields, dict) or not all(isinstance(v, str | None) for v in fields.values()):
        problem = f"{item!r} must hold a JSON object of strings"
        raise typer.BadParameter(problem, param_hint="--metadata")
    return {key: value for key, value in fields.items() if value is not None}
