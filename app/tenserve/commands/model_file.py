"""Finds the one model that a command's argument stands for, as the server would."""

from tenserve.commands.terminal import CommandError
from tenserve.serving.repository.discovery import discover
from tenserve.serving.repository.naming import ModelFile
from tenserve.serving.repository.sources import resolve


def locate(argument: str) -> ModelFile:
    """The model's file: its newest version, and `model.onnx` rather than a `model_*` variant."""
    found = discover([source := resolve(argument)])
    if not found:
        raise CommandError(f"there is no .onnx or .rten file in {argument!r}")
    files = [file for versions in found.values() for file in versions]
    plain = [file for file in files if file.path.stem == "model"]
    variants = [file for file in files if file.path.stem.startswith("model_")]
    if len(plain) == 1 and len(files) == 1 + sum(f.folders == plain[0].folders for f in variants):
        return plain[0]
    # Of a decoder's several files, one answers to the folder's name.
    if main := [
        file
        for file in files
        if source.path.name in file.aliases and file.path.stem.startswith("decoder_")
    ]:
        return main[-1]
    if len(found) > 1:
        examples = " or ".join(str(file.path) for file in files[:2])
        raise CommandError(f"{argument!r} holds {len(files)} models; name one, such as {examples}")
    return files[-1]
