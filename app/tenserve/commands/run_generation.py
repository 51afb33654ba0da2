"""Answers a prompt with a decoder, in this process."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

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
    as_json: bool,
) -> None:
    """The sources make one message to a chat model, or one text for any other to continue."""
    if output and output.suffix.lower() != ".json":
        raise CommandError("an answer goes in a .json file, or redirect the text with >")
    text = "\n\n".join(map(_text_of, sources))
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
        output.write_text(f"{document}\n")
    else:
        print(document if as_json else "")
    if delta.finish == "length" and not as_json:
        note("note: the answer reached its limit of tokens; --max-tokens sets that")


def _text_of(source: Source) -> str:
    data = source.read()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise CommandError(f"{source.name:.100} is not UTF-8 text: {error}") from None


def _safe(text: str) -> str:
    """Text that cannot drive a terminal."""
    return "".join(char if char in "\n\t\u200d" else printable(char) for char in text)
