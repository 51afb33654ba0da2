"""Everything that a program can rely on, one fact a line: python -m tests.support.surface"""

import dataclasses
import inspect
import re
import tomllib
from importlib import import_module
from pathlib import Path

import typer

import tenserve
import tenserve_engine
from tests.support.server import serving

# Only the engine makes these, so their constructors are not for callers.
_NOT_CONSTRUCTED = {"Model", "Nodes", "Settings"}
_COMMANDS = ("serve", "prepare", "inspect", "run", "convert")


def facts():
    return sorted({*_library(), *_commands(), *_settings(), *_server(), *_distribution()})


def _library():
    for package in (tenserve, tenserve_engine, tenserve_engine.backend):
        for name in getattr(package, "__all__", ["prepare", "run_model", "supports_device"]):
            yield from _object(f"{package.__name__}.{name}", getattr(package, name))


def _object(name, thing):
    yield name
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        yield from _parameters(name, thing)
    elif inspect.isclass(thing):
        for base in thing.__mro__[1:-1]:
            if not base.__name__.startswith("_"):
                yield f"{name} is a {base.__name__}"
        if inspect.isfunction(thing.__init__) and thing.__name__ not in _NOT_CONSTRUCTED:
            yield from _parameters(name, thing)
        ours = [base for base in thing.__mro__ if base.__module__.startswith("tenserve")]
        members = {member for base in ours for member in vars(base)}
        if dataclasses.is_dataclass(thing):
            members |= {field.name for field in dataclasses.fields(thing)}
        for member in members - {"model_config", "model_post_init"}:
            if not member.startswith("_") or member in ("__enter__", "__len__", "__getitem__"):
                yield from _object(f"{name}.{member}", getattr(thing, member, None))


def _parameters(name, function):
    required = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name.startswith("_"):
            continue
        yield f"{name} takes {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} in place {place}"
        if parameter.default is not parameter.empty:
            yield f"{name} defaults {parameter.name} to {parameter.default!r}"
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            required.append(parameter.name)
    yield f"{name} requires only ({', '.join(required)})"


def _commands():
    for name in _COMMANDS:
        application = typer.Typer(add_completion=False)
        application.command()(getattr(import_module(f"tenserve.commands.{name}"), name))
        for parameter in typer.main.get_command(application).params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"tenserve {name} {flag}"


def _settings():
    for name, field in tenserve.Settings.model_fields.items():
        yield f"setting {name}" + ("" if field.default_factory else f" is {field.default!r}")


def _server():
    with serving() as server:
        for path, operations in server.http.get("/openapi.json").json()["paths"].items():
            for method, operation in operations.items():
                yield f"{method.upper()} {path}"
                queries = (each for each in operation["parameters"] if each["in"] == "query")
                yield from (f"{method.upper()} {path}?{each['name']}" for each in queries)
        for route in ("", "/config", "/stats", "/nodes", "/example"):
            yield from _keys(f"M{route}", server.http.get(f"/v2/models/digits{route}").json())
        yield from _keys("/v2", server.http.get("/v2").json())
        yield from _keys("index", server.http.post("/v2/repository/index").json())
        yield from (f"model {name}" for name in server.http.get("/v2/models").json()["models"])
        server.http.get("/no/such/route")
        text = server.http.get("/metrics").text
    for name, labels in re.findall(r"^(tenserve_\w+)(\S*)", text, re.MULTILINE):
        yield f"metric {name} by ({', '.join(re.findall(r'([a-z]+)=', labels))})"
    yield from re.findall(r"^# (TYPE tenserve_.*)", text, re.MULTILINE)


def _keys(path, document):
    if isinstance(document, list):
        for item in document:
            yield from _keys(path, item)
    elif isinstance(document, dict):
        for key, value in document.items():
            yield f"reply of {path}.{key}"
            yield from _keys(f"{path}.{key}", value)


def _distribution():
    root = Path(tenserve.__file__).parents[2]
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    yield from (f"script {name} = {target}" for name, target in project["scripts"].items())


if __name__ == "__main__":
    print(*facts(), sep="\n")
