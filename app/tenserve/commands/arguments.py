"""The arguments that the commands on a file share."""

from typing import Annotated

import typer

ModelArgument = Annotated[
    str, typer.Argument(help="An .onnx or .rten file, a folder with one, or hf://OWNER/NAME/PATH.")
]
DimOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=SIZE", help="Size an open dimension of the generated inputs."),
]


def parse_dims(settings: list[str] | None) -> dict[str, int]:
    dims = {}
    for setting in settings or ():
        name, _, size = setting.rpartition("=")
        if not name or not size.strip().isdecimal():
            problem = f"write NAME=SIZE, such as batch=8, not {setting!r}"
            raise typer.BadParameter(problem, param_hint="--dim")
        dims[name.strip()] = int(size)
    return dims
