"""A folder's chat template, run in Jinja's sandbox under limits on its work and its size."""

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from datetime import datetime
from types import FrameType
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import Struct

from tenserve.errors import InvalidRequest, SetupError
from tenserve.tasks.folder import Folder
from tenserve.tasks.tokenizer import special_tokens

_MAX_STEPS = 1_000_000
_MAX_LENGTH = 2**23
_MAX_INTEGER_BITS = 2**12
_DEFAULT_VARIABLES = {"tools": None, "documents": None, "add_generation_prompt": True}
# This tag marks the assistant's words for training, and changes no text.
_GENERATION_TAG = re.compile(r"({%[-+]?\s*)(end)?generation\b")


class _NamedTemplate(Struct):
    name: str
    template: str


class _TemplateConfig(Struct):
    chat_template: str | list[_NamedTemplate] | None = None


class _LimitExceeded(Exception):
    pass


class ChatTemplate:
    """Turns messages into a prompt, as transformers' `apply_chat_template` does."""

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source
        )
        try:
            self._template = _Sandbox().from_string(source, dict(variables))
        except (jinja2.TemplateError, RecursionError) as error:
            raise SetupError(f"the chat template is not valid Jinja: {error}") from None

    @classmethod
    def of(cls, folder: Folder) -> "ChatTemplate | None":
        source = folder.parse("tokenizer_config.json", _TemplateConfig).chat_template
        if folder.find("chat_template.jinja"):
            source = folder.read_text("chat_template.jinja")
        elif isinstance(source, list):
            source = next((each.template for each in source if each.name == "default"), None)
        return cls(source, special_tokens(folder)) if source else None

    def render(self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any]) -> str:
        """The prompt for the assistant's next turn. A failure is an `InvalidRequest`."""
        given = {**_DEFAULT_VARIABLES, **variables, "messages": messages}
        parts, length = [], 0
        try:
            with _limited():
                for part in self._template.generate(given):
                    parts.append(part)
                    if (length := length + len(part)) > _MAX_LENGTH:
                        raise _LimitExceeded
        except _LimitExceeded:
            raise InvalidRequest("the chat template passed its limit on work or size") from None
        except Exception as error:  # A template can raise anything that Python can.
            raise InvalidRequest(
                f"the chat template refused the messages: {error!s:.500}"
            ) from None
        return "".join(parts)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "+"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.filters["tojson"] = _to_json
        self.globals |= {"raise_exception": _raise, "strftime_now": _format_now}

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Refuse a result that would be too large, before it is made."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise _LimitExceeded
        elif operator == "*":
            items, times = (left, right) if isinstance(left, Sized) else (right, left)
            if isinstance(items, Sized) and len(items) * times > _MAX_LENGTH:
                raise _LimitExceeded
        return super().call_binop(context, operator, left, right)


@contextmanager
def _limited() -> Iterator[None]:
    """Count this thread's steps and watch its results. The sandbox itself bounds neither."""
    steps = 0

    def trace(frame: FrameType, event: str, result: Any) -> Any:
        nonlocal steps
        steps += 1
        if steps > _MAX_STEPS or (isinstance(result, str | list) and len(result) > _MAX_LENGTH):
            raise _LimitExceeded
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """JSON as it is: Jinja's own filter escapes it for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(form: str) -> str:
    return datetime.now().strftime(form)
