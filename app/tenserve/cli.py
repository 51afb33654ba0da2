"""The `tenserve` command."""

import sys
from importlib import import_module

import typer

_COMMANDS = ("serve", "prepare", "inspect", "run", "convert")


def main() -> None:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    # Only the command that is asked for is imported.
    for name in [name for name in _COMMANDS if name in sys.argv[1:2]] or _COMMANDS:
        app.command()(getattr(import_module(f"tenserve.commands.{name}"), name))
    app(prog_name="tenserve")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"tenserve {version('tenserve')}")
        raise typer.Exit


def _options(
    version: bool = typer.Option(
        False, "--version", help="Show the version.", callback=_show_version, is_eager=True
    ),
) -> None:
    """Serve, inspect, run and convert ONNX and RTen models."""
