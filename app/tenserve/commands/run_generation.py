"""Answers a prompt with a decoder, in this process."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tenserve.commands.run_files import replacing
from tenserve.commands.run_sources import Source
from tenserve.commands.terminal import CommandError, ascii_json, note
from tenserve.logs import printable
from tenserve.tasks.generation import TextGenerator


def answer(
    task: TextGenerator,
    sources: Sequence[Source],
    options: Mapping[str, Any],
    output: Path | None,
    *,
    encoding: str | None,
    as_json: bool,
) -> None:
    """Join the sources into one message for a chat model, or one text for another to continue."""
    if output and output.suffix.lower() != ".json":
        raise CommandError("an answer goes in a .json file, or redirect the text with >")
    if other := next((each for each in sources if each.kind in ("image", "tensors")), None):
        raise CommandError(f"a prompt is made of text, but {other.name:.100} is not text")
    text = "\n\n".join(source.read_text(encoding) for source in sources)
    if task.has_chat:
        tokens = task.chat_tokens([{"role": "user", "content": text}], {})
    else:
        tokens = task.completion_tokens(text)
    parts = []
    for delta in task.generate(task.prompt(tokens, options, is_continued=not task.has_chat)):
        parts.append(delta.text)
        if not (as_json or output):
            print(_safe(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
    document = ascii_json({"text": "".join(parts), "finish_reason": delta.finish})
    if output:
        with replacing(output) as file:
            file.write(f"{document}\n".encode())
    else:
        print(document if as_json else "")
    if delta.finish == "length" and not as_json:
        note("note: the answer reached its limit of tokens; --max-tokens sets that")


def _safe(text: str) -> str:
    """Text that cannot drive a terminal."""
    return "".join(char if char in "\n\t\u200d" else printable(char) for char in text)
