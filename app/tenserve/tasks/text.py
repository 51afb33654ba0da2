"""Turns a text, or a pair of texts, into an encoder's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct

from tenserve.errors import InvalidRequest, SetupError
from tenserve.tasks.architecture import Architecture
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.folder import Folder
from tenserve.tasks.steps import Outputs, Step
from tenserve.tasks.tokenizer import TokenizerConfig, load_tokenizer, special_tokens
from tenserve_engine import Model, ValueSpec

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

T = TypeVar("T")

_DEFAULT_MAX_LENGTH = 512
_UNSET_LENGTH = 10**9  # transformers writes 1e30 for a tokenizer that has no limit.
_CHARACTERS_PER_TOKEN = 8
_MAX_CHARACTERS_PER_TOKEN = 256
# A word that is cut in two may split differently, but WordPiece gives up on words this long.
_UNSETTLED_TOKENS = 100

_ROLES = {
    "input_ids": "ids",
    "attention_mask": "mask",
    "input_mask": "mask",
    "token_type_ids": "types",
    "segment_ids": "types",
    "position_ids": "positions",
}


class Tokens(NamedTuple):
    """A text's tokens without special ones: all of them, or more than the model takes."""

    ids: list[int]
    encoding: "Encoding | None" = None
    start: int = 0
    """The first character that was tokenized, from which the encoding's offsets count."""
    characters: int = 0
    """How many characters were tokenized."""
    is_partial: bool = False


@dataclass(frozen=True, slots=True)
class Encoded:
    """One input of the model."""

    inputs: dict[str, np.ndarray]
    length: int
    """Its tokens, with the special ones and without padding."""
    kept: range
    """Which of the first text's tokens it holds."""
    truncated: bool
    characters: int

    def step(self, finish: Callable[[Outputs], T]) -> Step[T]:
        size = max(self.length, self.characters // _CHARACTERS_PER_TOKEN)
        return Step(self.inputs, finish, size, self.length, self.truncated)


class _Part(NamedTuple):
    """A stretch of a template: special tokens, or the place of a text."""

    text: int | None
    ids: list[int]
    type_id: int


class _SentenceConfig(Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False


class TextEncoder:
    """A folder's tokenizer, fitted to the model's inputs and its limit.

    It truncates and adds special tokens itself. The library's truncation is a setting that
    threads would share, and it also encodes every combination of the parts that it cuts off.
    """

    def __init__(self, model: Model, folder: Folder, config: TaskConfig) -> None:
        self.tokenizer = load_tokenizer(folder)
        self._truncates = config.truncate
        self._keeps_end = TokenizerConfig.of(folder).truncation_side == "left"
        self._lowers = folder.parse("sentence_bert_config.json", _SentenceConfig).do_lower_case
        self._templates = {count: _template(self.tokenizer, count) for count in (1, 2)}
        self._roles = [(spec, _ROLES[spec.name]) for spec in model.inputs if spec.name in _ROLES]
        self._constants = {
            spec.name: _empty_past(spec)
            for spec in model.inputs
            if spec.name not in _ROLES and spec.kind != "optional"
        }
        self._first_position = Architecture.of(folder).first_position
        self._fixed_length = _fixed_length(model)
        if self._fixed_length and "mask" not in dict(self._roles).values():
            raise SetupError("the model takes one length of text, but has no attention_mask")
        self._pad_id = self.tokenizer.token_to_id(special_tokens(folder).get("pad_token", "")) or 0
        self.max_length = _max_length(folder, config, self._fixed_length)
        if self.max_length <= self._special_count(1):
            raise SetupError(f"a limit of {self.max_length} tokens leaves no room for text")

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before and after a single text."""
        parts = self._templates[1]
        place = [part.text for part in parts].index(0)
        before, after = parts[:place], parts[place + 1 :]
        return [i for p in before for i in p.ids], [i for p in after for i in p.ids]

    def tokenize(self, text: str) -> Tokens:
        """A text's tokens. Of a long text, only as much is read as can reach the model."""
        count = (self.max_length + _UNSETTLED_TOKENS) * _CHARACTERS_PER_TOKEN
        most = self.max_length * _MAX_CHARACTERS_PER_TOKEN
        while True:
            start = max(len(text) - count, 0) if self._keeps_end else 0
            part = text[start : start + count]
            # Unlike `encode`, this lets other threads run meanwhile.
            (encoding,) = self.tokenizer.encode_batch(
                [part.lower() if self._lowers else part], add_special_tokens=False
            )
            is_partial = len(part) < len(text)
            has_enough = len(encoding) > self.max_length + _UNSETTLED_TOKENS
            if not is_partial or has_enough or count >= most:
                return Tokens(encoding.ids, encoding, start, len(part), is_partial)
            count = min(count * 4, most)

    def cut(self, tokens: Tokens, count: int) -> Tokens:
        """At most `count` tokens. A cut that the caller asks for is not reported."""
        if len(tokens.ids) <= count:
            return tokens
        kept = self._kept(len(tokens.ids), count)
        return Tokens(tokens.ids[kept.start : kept.stop], characters=tokens.characters)

    def encode(self, texts: Sequence[Tokens], index: int, truncate: bool | None) -> Encoded:
        """The inputs for one text or a pair, which is the request's input number `index`."""
        lengths = [len(text.ids) for text in texts]
        counts = _shares(lengths, max(self.max_length - self._special_count(len(texts)), 0))
        truncated = counts != lengths or any(text.is_partial for text in texts)
        if truncated and not (self._truncates if truncate is None else truncate):
            raise InvalidRequest(
                f"input {index} is longer than the model's limit of {self.max_length} tokens; "
                'shorten it, or send "truncate": true'
            )
        kept = list(map(self._kept, lengths, counts))
        ids: list[int] = []
        types: list[int] = []
        for text, part, type_id in self._templates[len(texts)]:
            if text is not None:
                part = texts[text].ids[kept[text].start : kept[text].stop]
            ids += part
            types += [type_id] * len(part)
        if not ids:
            raise InvalidRequest(f"input {index} is empty, and this model needs at least one token")
        characters = sum(text.characters for text in texts)
        return Encoded(self._inputs(ids, types), len(ids), kept[0], truncated, characters)

    def _special_count(self, texts: int) -> int:
        return sum(len(part.ids) for part in self._templates[texts])

    def _kept(self, length: int, count: int) -> range:
        return range(length - count, length) if self._keeps_end else range(count)

    def _inputs(self, ids: list[int], types: list[int]) -> dict[str, np.ndarray]:
        padding = (self._fixed_length or len(ids)) - len(ids)
        rows: dict[str, Sequence[int]] = {
            "ids": ids + [self._pad_id] * padding,
            "types": types + [0] * padding,
            "mask": [1] * len(ids) + [0] * padding,
            "positions": range(self._first_position, self._first_position + len(ids) + padding),
        }
        inputs = {spec.name: np.array([rows[role]], spec.dtype) for spec, role in self._roles}
        return inputs | self._constants


def _template(tokenizer: "Tokenizer", count: int) -> list[_Part]:
    """How the tokenizer frames `count` texts, learnt from a sample."""
    try:
        sample = tokenizer.encode("a", "a" if count == 2 else None)
    except Exception as error:
        raise SetupError(f"the tokenizer cannot encode text: {error}") from None
    tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
    parts = [
        _Part(text, [token[2] for token in group] if text is None else [], type_id)
        for (text, type_id), group in groupby(tokens, lambda token: token[:2])
    ]
    if sum(part.text is not None for part in parts) != count:
        raise SetupError("the tokenizer gives no token for the text 'a'")
    return parts


def _shares(lengths: list[int], room: int) -> list[int]:
    """How many tokens each text keeps. Of a pair, the longer one is cut first."""
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _fixed_length(model: Model) -> int | None:
    shape = next((spec.shape for spec in model.inputs if spec.name == "input_ids"), ())
    match shape:
        case None:
            return None
        case (1 | str() | None, length):
            return length if isinstance(length, int) else None
    raise SetupError("a text model needs an input named input_ids, of shape [batch, tokens]")


def _empty_past(spec: ValueSpec) -> np.ndarray:
    """An empty key/value cache, which decoders that embed or classify are often exported with."""
    match spec.shape:
        case (_, int(heads), _, int(size)) if spec.name.startswith("past_key_values."):
            return np.zeros((1, heads, 0, size), spec.dtype)
    raise SetupError(f"a tokenizer cannot supply the input {spec.name!r}")


def _max_length(folder: Folder, config: TaskConfig, fixed_length: int | None) -> int:
    possible = min(filter(None, [Architecture.of(folder).positions, fixed_length]), default=None)
    if config.max_length:
        if possible and config.max_length > possible:
            raise SetupError(f"max_length is {config.max_length}, but the model takes {possible}")
        return config.max_length
    stated = (
        folder.parse("sentence_bert_config.json", _SentenceConfig).max_seq_length
        or TokenizerConfig.of(folder).model_max_length
    )
    limits = [int(limit) for limit in (stated, possible) if limit and limit < _UNSET_LENGTH]
    return min(limits, default=_DEFAULT_MAX_LENGTH)
