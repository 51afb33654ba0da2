"""Gives a command one flag for each setting, so that the two cannot drift apart."""

import logging
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from tenserve.errors import SetupError
from tenserve.logs import configure_logging, printable
from tenserve.settings import ModelLimits, Settings, Size, explain

_METAVARS: dict[object, str] = {
    int: "N",
    float: "N",
    int | None: "N",
    ByteSize: "SIZE",
    Size | None: "SIZE",
}
_LISTS = {"allowed_ops", "cors_origins"}


def with_settings(run: Callable[[Settings], None]) -> Callable[..., None]:
    """A typer command that reads the settings, starts the log and reports a failure in one line."""

    def command(**flags: Any) -> None:
        given = {name: value for name, value in flags.items() if value not in (None, [], ())}
        for name in given.keys() & _LISTS:
            given[name] = ",".join(given[name])
        try:
            settings = Settings(**given)
        except ValidationError as error:
            typer.echo(f"error: {printable(explain(error))}", err=True)
            raise typer.Exit(2) from None
        configure_logging(settings.log_level, settings.log_format)
        try:
            run(settings)
        except SetupError as error:
            logging.getLogger("tenserve").error("%s", error)
            raise typer.Exit(1) from None

    fields = sorted(Settings.model_fields.items(), key=lambda f: f[0] in ModelLimits.model_fields)
    annotations = {name: _annotation(name, field) for name, field in fields}
    parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    command.__name__, command.__doc__ = run.__name__, run.__doc__
    command.__annotations__ = annotations
    command.__dict__["__signature__"] = Signature(parameters)
    return command


def _annotation(name: str, field: FieldInfo) -> Any:
    """A setting as a typer parameter. It is passed on as text, and the settings check it."""
    if name == "models":
        return Annotated[list[str] | None, typer.Argument(metavar="PATH", help=field.description)]
    flag, default = name.replace("_", "-"), field.default
    if field.annotation is bool:
        flags = f"--{flag}/--no-{flag}"
        note = " On by default." if default else ""
        return Annotated[bool | None, typer.Option(flags, help=f"{field.description}{note}")]
    if field.default_factory or default in (None, []):
        default = None
    elif isinstance(default, ByteSize):
        default = default.human_readable()
    text = field.description if default is None else f"{field.description} Default: {default}."
    if name in _LISTS:
        return Annotated[list[str] | None, typer.Option(f"--{flag}", help=text, metavar="A,B")]
    metavar = _METAVARS.get(field.annotation, "VALUE")
    return Annotated[str | None, typer.Option(f"--{flag}", help=text, metavar=metavar)]
